"""The files that a run leaves beside its model."""

import json
from contextlib import suppress
from pathlib import Path

import yaml
from huggingface_hub import snapshot_download

from trl_ext.core import Row, stored_json

ADAPTER_FILE = "adapter_config.json"
STATE_VERSION = 1
STATE_FILE = "trl_ext_state.json"
HELD_OUT_FILE = "trl_ext_held_out.json"
RECIPE_FILE = "trl_ext_config.yaml"
TRAINER_STATE_FILE = "trainer_state.json"


def stored_run(folder: Path) -> Row:
    """Read the state in a run's folder or a checkpoint. An old one may hold only the data's identity."""
    if not (folder / STATE_FILE).exists():
        return {}
    with stored_json(folder / STATE_FILE, STATE_VERSION) as state:
        return state


def recipe_of(run: str) -> Row:
    """Return the options of the command that made a run or a checkpoint, if a command did."""
    folder = Path(run).parent if Path(run).name.startswith("checkpoint-") else Path(run)
    return yaml.safe_load((folder / RECIPE_FILE).read_bytes()) if (folder / RECIPE_FILE).is_file() else {}


def stored_adapter(folder: Path) -> Row:
    return json.loads((folder / ADAPTER_FILE).read_text(encoding="utf-8")) if (folder / ADAPTER_FILE).exists() else {}


def folder_of(name: str, revision: str | None = None) -> Path | None:
    """Return the folder that a model was loaded from, which for a Hub name is in the cache."""
    if Path(name).is_dir():
        return Path(name)
    with suppress(OSError, ValueError):
        return Path(snapshot_download(name, revision=revision, local_files_only=True))
    return None

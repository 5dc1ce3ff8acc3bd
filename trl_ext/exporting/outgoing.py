"""The copy of a run that others get. It has only the files that are listed here, and no local name in them."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path

from trl_ext.core import Json, write_json, write_text
from trl_ext.exporting.base_files import PROCESSOR_OR_LICENCE, code_named_in
from trl_ext.metrics import Task
from trl_ext.prepare import hidden
from trl_ext.runs import LOSSES_FILE, STATE_FILE, Run, is_model_card

_OF_THE_MODEL = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|(adapter_|generation_)?config\.json"
    r"|trl_ext_(state|model|held_out)\.json|trainer_state\.json|(all|train|eval|test|predict)_results\.json"
)
# These name the data's files or the run's folder in free text, or in a pickle that may hold any object.
STAYING = ("training_args.bin", "data_report.json", "trl_ext_config.yaml", "README.md")
_NAMES_A_PLACE = re.compile(r"_(path|file|dir|folder|checkpoint)$")
_ALWAYS_LOCAL = ("image_folder", "best_model_checkpoint")  # under other keys, a name may be a repository's
_PER_SOURCE = re.compile(r"(.*?loss/)(.+)", re.DOTALL)


def copy_model(run: Run, target: Path, adapters: Iterable[str]) -> None:
    """Copy what is needed to load and evaluate the model, except its tokenizer, with the card of the run's home."""
    names = [file.name for file in run.folder.iterdir() if _OF_THE_MODEL.fullmatch(file.name)]
    for adapter in adapters:  # PEFT gives each but the default a folder
        names += [f"{adapter}/{file.name}" for file in (run.folder / adapter).glob("adapter_*")]
    while names := [name for name in {*names} if (run.folder / name).is_file() and not (target / name).exists()]:
        for name in names:
            _link(run.folder / name, target / name)
        names = list(code_named_in(target))
    for file in run.home.folder.iterdir():
        is_wanted = file.name == "README.md" or PROCESSOR_OR_LICENCE.fullmatch(file.name)
        if is_wanted and file.is_file() and not (target / file.name).exists():
            shutil.copyfile(file, target / file.name)
    remove_local_names(target, run)
    if state := Run(target).state:
        write_json(target / STATE_FILE, state | {"is_pushed": True})


def copy_checkpoint(checkpoint: Run, target: Path) -> None:
    """Copy a checkpoint that was just written, and so holds nothing of the user's."""
    shutil.copytree(checkpoint, target, ignore=shutil.ignore_patterns(*STAYING, LOSSES_FILE), copy_function=_link)
    remove_local_names(target, checkpoint)


def _link(file: str | Path, target: str | Path) -> None:
    """A link costs no room, and outlasts a checkpoint that is deleted during its upload."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, target)
    except OSError:
        shutil.copyfile(file, target)


def remove_local_names(folder: Path, run: Run) -> None:
    """Clean a copy of `run`. Its files may be links to the run's own, so each is replaced and never written to.

    A library's config gets None, which its readers know. Our own files get aliases, which `Run` resolves here.
    """
    record = Run(folder).record
    local_base = record.base if record and record.has_local_base else None

    def is_local(key: str, name: str) -> bool:
        is_a_path = key in _ALWAYS_LOCAL or name == local_base or os.path.isabs(name)
        return bool(name and _NAMES_A_PLACE.search(key)) and (is_a_path or os.path.exists(run.located(name)))

    def alias(name: str) -> str:
        path = run.located(name)
        return hidden(os.path.abspath(path) if os.path.exists(path) else path)

    def public(value: Json, key: str, in_its_place: Callable[[str], str | None]) -> Json:
        if key == "task" and isinstance(value, dict) and "classes" in value:  # whose keys are answers, and no names
            return asdict(Task(**value).for_others())
        if isinstance(value, dict):
            return {_public_key(name, key): public(item, name, in_its_place) for name, item in value.items()}
        if isinstance(value, list):
            return [public(item, key, in_its_place) for item in value]
        return in_its_place(value) if isinstance(value, str) and is_local(key, value) else value

    for file in list(folder.rglob("*.json")):
        is_config = file.name.endswith("config.json")
        if is_config or file.name.startswith("trl_ext_") or file.name.endswith(("_state.json", "_results.json")):
            stored = json.loads(file.read_bytes())
            if (cleaned := public(stored, "", (lambda _: None) if is_config else alias)) != stored:
                write_json(file, cleaned)
    if record := Run(folder).record:
        Run(folder).write_record(replace(record, base=alias(local_base) if local_base else record.base, started_in=()))
    if local_base and is_model_card(card := folder / "README.md"):
        write_text(card, card.read_text(encoding="utf-8").replace(f"`{Path(local_base).name}`", "a local model"))


def _public_key(key: str, parent: str) -> str:
    """A source is often named after its file."""
    if found := _PER_SOURCE.fullmatch(key):
        return found[1] + hidden(found[2])
    return hidden(key) if parent == "source_shares" else key

from pathlib import Path

import pytest
import yaml
from helpers import numbered_chats, write_jsonl

from trl_ext.cli import main


@pytest.fixture
def run(model_folder, capsys):
    """Runs a command on a recipe, and gives its status and what it printed."""
    write_jsonl("data.jsonl", numbered_chats(20))

    def command(name, *flags, **recipe):
        defaults = {
            "model_name_or_path": model_folder,
            "dataset_name": "data.jsonl",
            "output_dir": "out",
            "assistant_only_loss": True,
        }
        Path("recipe.yaml").write_text(yaml.safe_dump(defaults | {"report_to": "none", "max_steps": 2} | recipe))
        capsys.readouterr()
        status = main([name, "--config", "recipe.yaml", *flags])
        return status, *capsys.readouterr()

    return command

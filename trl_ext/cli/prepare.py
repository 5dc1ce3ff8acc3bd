"""`trl-ext prepare`."""

from dataclasses import replace
from pathlib import Path

from datasets import Dataset
from rich.console import Console

from trl_ext.cli.inputs import preparations_without_model
from trl_ext.cli.options import parse
from trl_ext.cli.status import PASSED, UsageError, usage_errors
from trl_ext.core import require_unused
from trl_ext.prepare import write_prepared
from trl_ext.report import print_report


def run(arguments: list[str]) -> int:
    options = parse("prepare", arguments)
    folder = Path(options.config.output_dir)
    with usage_errors():
        require_unused(folder)
    preparations = preparations_without_model(options)
    if not all(isinstance(split.original, Dataset) for split in preparations.values()):
        raise UsageError("A stream is prepared as it is read, and can't be prepared ahead. Turn streaming off.")
    # The splits are stored under the names by which the same options will look for them.
    names = {"train": options.script.dataset_train_split, "eval": options.script.dataset_test_split}
    with usage_errors(f"Nothing was written to {folder}: "):
        training = preparations.pop("train").run()
        prepared = {names["train"]: training}
        prepared |= {names[role]: replace(split, training=training).run() for role, split in preparations.items()}
        write_prepared(folder, prepared)
    for split in prepared.values():
        print_report(split.report, Console())
    print(f"Wrote {folder}. Train on it with --dataset_name {folder} and another --output_dir.")
    return PASSED

"""`trl-ext export`."""

import argparse

from trl_ext.cli.status import COMMANDS, PASSED, usage_errors
from trl_ext.model import DTYPES, export
from trl_ext.report import printable


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="trl-ext export", description=COMMANDS["export"], allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", help="The output_dir of a run, or one of its checkpoints.")
    parser.add_argument("--output_dir", required=True, metavar="FOLDER", help="A folder that is new or empty.")
    parser.add_argument("--dtype", choices=DTYPES, help="Unset, that of the run's weights.")
    parser.add_argument(
        "--base_model", metavar="NAME", help="The base to merge into and take files from, if not the run's."
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the code that comes with the model.")
    asked = parser.parse_args(arguments)
    options = {name: getattr(asked, name) for name in ("dtype", "base_model", "trust_remote_code")}
    with usage_errors():
        measured = export(asked.run, asked.output_dir, **options)
    print(printable(f"Wrote {asked.output_dir}, a plain transformers model.\n{measured}"))
    return PASSED

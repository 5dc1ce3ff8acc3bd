"""`trl-ext export`."""

import argparse
from pathlib import Path

from trl_ext.cli.status import COMMANDS, PASSED, UsageError, usage_errors
from trl_ext.model import export_run, is_adapter
from trl_ext.report import printable


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="trl-ext export", description=COMMANDS["export"], allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", help="The output_dir of a run, or one of its checkpoints.")
    parser.add_argument("--output_dir", required=True, metavar="FOLDER", help="A folder that is new or empty.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="Unset, that of the run's weights.")
    parser.add_argument(
        "--base_model", metavar="NAME", help="The base to merge into, if not the one that the adapter names."
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the code that comes with the model.")
    asked = parser.parse_args(arguments)
    if not is_adapter(asked.run) and not Path(asked.run, "config.json").is_file():
        checkpoints = sorted(Path(asked.run).glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
        fix = f"Its last checkpoint is {checkpoints[-1]}." if checkpoints else "Name the output_dir of a finished run."
        raise UsageError(f"{asked.run} holds neither an adapter nor a model. {fix}")
    with usage_errors():
        lines = export_run(
            asked.run,
            Path(asked.output_dir),
            dtype=asked.dtype,
            base=asked.base_model,
            trust_remote_code=asked.trust_remote_code,
        )
    print(printable("\n".join([f"Wrote {asked.output_dir}, a plain transformers model.", *lines])))
    return PASSED

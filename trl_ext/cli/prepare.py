"""`trl-ext prepare`."""

from pathlib import Path

from rich.console import Console

from trl_ext.cli.flags import PASSED
from trl_ext.cli.parsing import parse
from trl_ext.core import require_unused
from trl_ext.errors import usage_errors
from trl_ext.planning import Purpose, make_plan
from trl_ext.report import print_report


def run(arguments: list[str]) -> int:
    request, _ = parse("prepare", arguments)
    if named := request.given.get("output_dir"):  # before the work, which may take long
        with usage_errors():
            require_unused(Path(named).expanduser())
    plan = make_plan(request, Purpose.KEEP)
    folder = plan.config.output_dir
    with usage_errors(f"Nothing was written to {folder}: "):
        plan.save(folder)
    for report in plan.reports.values():
        print_report(report, Console())
    print(f"Wrote {folder}. Train on it with --dataset_name {folder} and another --output_dir.")
    return PASSED

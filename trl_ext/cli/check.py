"""`trl-ext check`."""

import io
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from trl_ext.cli.flags import FAILED, PASSED
from trl_ext.cli.parsing import parse
from trl_ext.core import Row, write_text
from trl_ext.errors import UsageError, usage_errors, warn
from trl_ext.planning import Purpose, make_plan
from trl_ext.report import alarms, html_page, print_report, printable, report_document

MAX_LINES = 92  # warnings about options, and libraries, may add a few


def run(arguments: list[str]) -> int:
    with redirect_stdout(sys.stderr if "--json" in arguments else sys.stdout):
        request, asked = parse("check", arguments)
        rows = _row_numbers(asked.rows) if asked.rows else None
        plan = make_plan(request, Purpose.CHECK, rows)
        has_estimate = (
            "train" in plan.splits and plan.config.memory_limit and plan.options.hardware.device_type != "mps"
        )
        memory = plan.estimate_memory(asked.tflops) if has_estimate else None
    reports = plan.reports
    shown = {sample.row for report in reports.values() for sample in report.samples}
    if not plan.failures and (absent := set(rows or ()) - shown):
        raise UsageError(f"--rows: there is no row {min(absent)} to show. Rows are counted from 0.")
    if asked.html:
        with usage_errors(f"Can't write --html {asked.html}: "):
            write_text(Path(asked.html), html_page(reports.values(), whole=bool(rows)))

    failures = [line for error in plan.failures for line in (str(error), *getattr(error, "__notes__", ()))]
    if memory and not memory.fits:
        failures.append(f"The run doesn't fit in memory_limit={plan.config.memory_limit}.")
    warnings = [alarm for report in reports.values() for alarm in alarms(report)]
    for report in reports.values():
        if overlap := report.events.get("also_in_train"):
            warnings.append(f"{overlap.count:,} evaluation rows are also in the training data.")
    if asked.json:
        further: Row = {"memory": memory and asdict(memory), "choices": [choice._asdict() for choice in plan.choices]}
        further["task"] = plan.task and {"kind": plan.task.kind, "classes": plan.task.classes}
        print(json.dumps(report_document(reports) | {key: part for key, part in further.items() if part}, indent=2))
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # for terminals that aren't UTF-8
        summary = [*plan.lines(), *(memory.lines() if memory else ())]
        room = (MAX_LINES - sum(text.count("\n") + 1 for text in [*warnings, *failures, *summary])) // len(reports)
        for report in reports.values():
            print_report(report, Console(), whole=bool(rows), max_lines=None if rows else room)
        for line in summary:
            print(printable(line))
    for warning in warnings:
        warn(warning)
    for failure in failures:
        print(printable(failure), file=sys.stderr)
    return FAILED if failures else PASSED


def _row_numbers(words: list[str]) -> list[int]:
    rows: list[int] = []
    for word in ",".join(words).split(","):
        first, _, last = word.partition("-")
        if not first.isdecimal() or not (last or first).isdecimal() or int(last or first) < int(first):
            raise UsageError(f"--rows {word!r} is not valid. Write row numbers or ranges, as in --rows 3 7 10-12.")
        rows += range(int(first), int(last or first) + 1)
    return rows

"""`trl-ext check`."""

import io
import json
import sys
import warnings
from collections import deque
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from datasets import Dataset, IterableDataset
from rich.console import Console

from trl_ext.cli.choices import choice_lines, options_with_choices
from trl_ext.cli.forecast import forecast, forecast_lines
from trl_ext.cli.inputs import preparations_without_model
from trl_ext.cli.notices import notices
from trl_ext.cli.options import Options
from trl_ext.cli.sharing import sharing_note
from trl_ext.cli.status import DATA_FAILURE, PASSED, UsageError, usage_errors
from trl_ext.cli.templates import template_suggestion
from trl_ext.core import Row, tokenizer_of, write_text
from trl_ext.errors import DataError, DataWarning, warn
from trl_ext.load import origin_of
from trl_ext.prepare import Preparation, Prepared, PreparedStream, steps_per_epoch
from trl_ext.report import Report, alarms, html_page, print_report, printable, report_document

MAX_LINES = 95  # libraries may add a few


def run(arguments: list[str]) -> int:
    with redirect_stdout(sys.stderr if "--json" in arguments else sys.stdout):
        options, choices = options_with_choices("check", arguments)
        rows = _row_numbers(options.command.rows) if options.command.rows else None
        said = list(notices(options))
        reports, memory = _reports(options, rows)
    if options.command.html:
        with usage_errors(f"Can't write --html {options.command.html}: "):
            write_text(Path(options.command.html), html_page(reports.values(), whole=bool(rows)))
    failures = [report.failure for report in reports.values() if report.failure]
    failures += filter(None, [template_suggestion(options, " ".join(failures))])
    said += [alarm for report in reports.values() for alarm in alarms(report)]
    if "eval" in reports and (overlap := reports["eval"].events.get("also_in_train")):
        said.append(f"{overlap.count:,} evaluation rows are also in the training data.")
    predicted = [*choice_lines(choices), *(forecast_lines(memory) if memory else ())]
    if memory and not memory["fits"]:
        failures.append(f"The run doesn't fit in memory_limit={options.config.memory_limit}.")
    if options.command.json:
        further = {"memory": memory, "choices": [choice._asdict() for choice in choices]}
        print(json.dumps(report_document(reports) | {key: part for key, part in further.items() if part}, indent=2))
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # for terminals that aren't UTF-8
        room = (MAX_LINES - sum(text.count("\n") + 1 for text in [*said, *failures, *predicted])) // len(reports)
        for report in reports.values():
            print_report(report, Console(), whole=bool(rows), max_lines=None if rows else room)
        for line in predicted:
            print(printable(line))
    for notice in said:
        warn(notice)
    for failure in failures:
        print(printable(failure), file=sys.stderr)
    return DATA_FAILURE if failures else PASSED


def _reports(options: Options, rows: list[int] | None) -> tuple[dict[str, Report], Row | None]:
    """Return each split's report, and under a `memory_limit` the forecast."""
    memory = None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # the report says it all
        try:
            preparations = preparations_without_model(options, rows)
        except DataError as error:
            return {"train": Report(failure=str(error))}, None
        if isinstance(preparations["train"].original, IterableDataset) and options.config.max_steps <= 0:
            raise UsageError("A stream has no known length, so training on it needs max_steps. Set it.")
        with usage_errors():
            reports, training = _run(preparations, options)
        if training and options.config.memory_limit:
            with usage_errors(f"Can't predict the memory of {options.model.model_name_or_path}: "):
                memory = forecast(options, training, tokenizer_of(preparations["train"].processing_class))
    shown = {sample.row for report in reports.values() for sample in report.samples}
    if not any(report.failure for report in reports.values()) and (absent := sorted(set(rows or ()) - shown)):
        raise UsageError(f"--rows: there is no row {absent[0]} to show. Rows are counted from 0.")
    return reports, memory


def _run(preparations: dict[str, Preparation], options: Options) -> tuple[dict[str, Report], Prepared | None]:
    reports, training = {}, None
    for name, preparation in preparations.items():
        reports[name] = Report(split=name, scope="stream")
        try:
            prepared = replace(preparation, training=training).run()
            report = reports[name] = prepared.report
            if isinstance(prepared.dataset, PreparedStream) and origin_of(preparation.original).files:
                deque(prepared.dataset.stream.tables(), maxlen=0)  # a stream of local files ends, so read it all
        except DataError as error:
            reports[name] = error.report or replace(reports[name], failure=str(error))
            continue
        if name == "train":
            training = prepared
            report.steps_per_epoch = steps_per_epoch(prepared, options.config, options.run.num_processes)
            if isinstance(prepared.dataset, Dataset):
                report.notes.insert(0, sharing_note(prepared, options.config))
    return reports, training


def _row_numbers(words: list[str]) -> list[int]:
    rows: list[int] = []
    for word in ",".join(words).split(","):
        first, _, last = word.partition("-")
        if not first.isdecimal() or not (last or first).isdecimal() or int(last or first) < int(first):
            raise UsageError(f"--rows {word!r} is not valid. Write row numbers or ranges, as in --rows 3 7 10-12.")
        rows += range(int(first), int(last or first) + 1)
    return rows

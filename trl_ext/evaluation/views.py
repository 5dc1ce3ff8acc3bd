"""Show the figures and answers of a model, or of several side by side. Wrong answers come first."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jinja2

from trl_ext.core import Row
from trl_ext.evaluation.findings import class_alarms, difference_lines, label_of, shown, with_interval
from trl_ext.replay import Unrelated
from trl_ext.report import one_line, printable

_ANSWERS_SHOWN, _CHARACTERS_SHOWN = 3, 2000
_PARTS_SHOWN = 12  # classes or fields, in a terminal
_CLASSES_IN_A_MATRIX = 100
_OF_THE_LOSS = {"eval_loss": "Loss per trained token", "token_accuracy": "Token accuracy"}


class Exchange(NamedTuple):
    row: str
    is_right: bool
    parts: list[tuple[str, str]]

    @property
    def mark(self) -> str:
        return "equals the reference" if self.is_right else "DIFFERS from the reference"


class Matrix(NamedTuple):
    """A confusion matrix. Its columns are the rows' classes, then any others that were predicted."""

    names: list[str]
    rows: list[list[int]]  # each ends with the count of all further predictions
    left_out: int  # classes


def figure_table(results: list[Row], most_parts: int | None = None) -> list[list[str]]:
    """Return the task's figures. Of more classes or fields than `most_parts`, the lowest are shown."""
    metrics = results[0]["metrics"]
    parts = [name for name in metrics if "/" in name]
    left_out = sorted(parts, key=metrics.get)[most_parts:] if most_parts else []
    names = [name for name in metrics if "/" not in name] + [name for name in parts if name not in left_out]

    def cell(name: str, result: Row) -> str:
        if name not in result["metrics"]:
            return ""
        value = result["metrics"][name]
        return shown(name, value) if name == "majority_share" else with_interval(name, value, result["intervals"][name])

    rows = [[label_of(name), *(cell(name, result) for result in results)] for name in names]
    return rows + ([[f"{len(left_out):,} more, in --json and --html", *[""] * len(results)]] if left_out else [])


def _table(results: list[Row], most_parts: int | None = None) -> list[list[str]]:
    rows = [["", *(result["model"] for result in results)], *figure_table(results, most_parts)]
    by_source = {key: f"Loss of {key.partition('/')[2]}" for key in results[0] if key.startswith("eval_loss/")}
    for key, label in (_OF_THE_LOSS | by_source | {"drift": "Drift on unrelated prompts"}).items():
        style = ".1%" if key == "token_accuracy" else ".4f"
        if results[0].get(key) is not None:
            rows.append([label, *("" if each.get(key) is None else format(each[key], style) for each in results)])
    return rows


def _summary(result: Row) -> Iterator[str]:
    calls = f", {result['tool_calls']} of them tool calls" if result["tool_calls"] else ""
    scored = f"{result['rows']:,} rows, {result['trained_tokens']:,} trained tokens"
    if left_out := result.get("trained_rows_left_out"):
        scored += f"; {left_out:,} more rows were trained on, and are left out"
    caveat = "" if result["held_out"] else ". The rows are not held out, so they may have been trained on."
    yield f"{scored}; {result['generated']:,} answers generated{calls}{caveat}"
    if result["metrics"]:
        task = result["task"]
        yield f"The answers are taken as {task['description']}, by {task['by']}. Brackets have 95% intervals."
        if len({answer["row"] for answer in result["answers"]}) < result["rows"] and result["is_capped"]:
            yield "That is a sample of the rows. --samples raises the cap."
        yield from class_alarms(result)


def matrix_of(confusion: Mapping[str, Mapping[str, int]] | None, classes: Mapping[str, int]) -> Matrix | None:
    if not confusion:
        return None
    by_errors = sorted(confusion, key=lambda name: confusion[name].get(name, 0) - sum(confusion[name].values()))
    expected = sorted(by_errors[:_CLASSES_IN_A_MATRIX])
    others = {name for row in expected for name in confusion[row] if name in classes}.difference(expected)
    names = [*expected, *sorted(others)][:_CLASSES_IN_A_MATRIX]
    rows = [[confusion[row].get(name, 0) for name in names] for row in expected]
    totals = (sum(confusion[row].values()) for row in expected)
    rows = [[*row, total - sum(row)] for row, total in zip(rows, totals, strict=True)]
    return Matrix(names, rows, len(confusion) - len(expected))


def exchanges(results: list[Row]) -> Iterator[Exchange]:
    # Under another template, another model may have been asked in another order, or other questions.
    by_key = [{(answer["row"], answer["turn"]): answer for answer in result["answers"]} for result in results]
    labels = ["answer", *(result["label"] for result in results[1:])]
    for key, first in sorted(by_key[0].items(), key=lambda item: item[1]["is_right"]):
        parts = [("question", first["question"]), ("reference", first["reference"])]
        for label, answer in zip(labels, (answers.get(key) for answers in by_key), strict=True):
            if answer:
                parts.append((label if answer["stops"] else f"{label} (runs on)", answer["text"]))
            if answer and answer["confidence"] is not None and answer["prediction"] != answer["generated"]:
                parts.append(("likeliest class", answer["prediction"]))
        yield Exchange(first["row"], first["is_right"], parts)


def unrelated_parts(example: Unrelated) -> list[tuple[str, str]]:
    return [("question", example.question), ("before", example.before), ("after", example.after)]


def answer_lines(results: list[Row], count: int) -> Iterator[str]:
    for exchange in list(exchanges(results))[:count]:
        yield from labelled_lines(f"{exchange.row}: {exchange.mark}", exchange.parts)


def labelled_lines(title: str, parts: list[tuple[str, str]]) -> Iterator[str]:
    """Indent each line of a text, so that none can pass for one of ours. The page has what would flood a terminal."""
    yield from ("", one_line(f"-- {title}"))
    width = max(16, *(len(label) for label, _ in parts))
    for label, text in parts:
        if len(text) > _CHARACTERS_SHOWN:
            text = f"{text[: _CHARACTERS_SHOWN // 2]} […] {text[-_CHARACTERS_SHOWN // 2 :]}"
        for number, line in enumerate(text.strip().split("\n")):
            yield printable(f"  {'' if number else one_line(label):<{width}} {line}".rstrip())


def _differences(results: list[Row]) -> list[str]:
    return [line for other in results[1:] for line in difference_lines(results[0], other)]


def as_text(results: list[Row]) -> str:
    table, own = _table(results, _PARTS_SHOWN), results[0]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [*_summary(own), "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    if differences := _differences(results):
        lines += ["", *differences]
    lines += ["", "Highest loss", *(f"  {worst['loss']:.4f}  {worst['row']}" for worst in own["highest_loss"])]
    lines = [*map(one_line, lines), *answer_lines(results, _ANSWERS_SHOWN)]
    if suspects := own.get("suspects"):
        lines += [
            "",
            one_line(f"Wrote {suspects['rows']:,} training rows to {suspects['file']}, the most doubtful first."),
        ]
    return "\n".join(lines)


def page(title: str, **parts: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trl_ext", "evaluation"),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
    )
    return environment.get_template("page.html").render(title=title, **parts)


def as_page(results: list[Row], remarks: list[str]) -> str:
    own = results[0]
    return page(
        "Evaluation",
        summary=[*_summary(own), *remarks],
        table=_table(results),
        differences=_differences(results),
        matrix=matrix_of(own["confusion"], own["task"]["classes"]),
        worst=own["highest_loss"],
        exchanges=list(exchanges(results)),
    )

"""Show the figures and answers of a model, or of two side by side. Wrong answers come first."""

from collections.abc import Iterator
from typing import NamedTuple

import jinja2

from trl_ext.core import Row
from trl_ext.evaluation.answers import Answer
from trl_ext.replay import Unrelated
from trl_ext.report import one_line, printable

_ANSWERS_SHOWN, _CHARACTERS_SHOWN = 3, 2000
_FIGURES = {
    "eval_loss": "Loss per trained token",
    "token_accuracy": "Token accuracy",
    "drift": "Drift on unrelated prompts",
    "stopped": "Answers that stop",
    "exact_match": "Exact matches",
    "tool_calls_parsed": "Tool calls that parse",
    "tool_calls_right": "Calls of the right tool",
    "tool_arguments_right": "Calls with the right arguments too",
}


class Exchange(NamedTuple):
    row: str
    is_right: bool
    parts: list[tuple[str, str]]

    @property
    def mark(self) -> str:
        return "equals the reference" if self.is_right else "DIFFERS from the reference"


def _table(results: list[Row]) -> list[list[str]]:
    rows = [["", *(result["model"] for result in results)]]
    by_source = {key: f"Loss of {key.partition('/')[2]}" for key in results[0] if key.startswith("eval_loss/")}
    for key, label in (_FIGURES | by_source).items():
        style = ".4f" if key.startswith(("eval_loss", "drift")) else ".1%"
        if results[0].get(key) is not None:
            rows.append([label, *("" if each.get(key) is None else format(each[key], style) for each in results)])
    return rows


def _extent(result: Row) -> str:
    calls = f", {result['tool_calls']} of them tool calls" if result["tool_calls"] else ""
    scored = f"{result['rows']:,} rows, {result['trained_tokens']:,} trained tokens"
    if left_out := result.get("trained_rows_left_out"):
        scored += f"; {left_out:,} more rows were trained on, and are left out"
    caveat = "" if result["held_out"] else ". The rows are not held out, so they may have been trained on."
    return f"{scored}; {result['generated']} answers generated{calls}{caveat}"


def exchanges(of_models: list[list[Row]]) -> Iterator[Exchange]:
    # Under another template, the second model may have been asked in another order, or other questions.
    others = {(answer["row"], answer["turn"]): answer for answers in of_models[1:] for answer in answers}
    for first in sorted(of_models[0], key=lambda answer: Answer(**answer).is_right):
        answers = [first, *filter(None, [others.get((first["row"], first["turn"]))])]
        parts = [("question", first["question"]), ("reference", first["reference"])]
        for label, answer in zip(("answer", "base"), answers, strict=False):
            parts.append((label if answer["stops"] else f"{label} (runs on)", answer["text"]))
        yield Exchange(first["row"], Answer(**first).is_right, parts)


def unrelated_parts(example: Unrelated) -> list[tuple[str, str]]:
    return [("question", example.question), ("before", example.before), ("after", example.after)]


def answer_lines(of_models: list[list[Row]], count: int) -> Iterator[str]:
    for exchange in list(exchanges(of_models))[:count]:
        yield from labelled_lines(f"{exchange.row}: {exchange.mark}", exchange.parts)


def labelled_lines(title: str, parts: list[tuple[str, str]]) -> Iterator[str]:
    """Indent each line of a text, so that none can pass for one of ours. The page has what would flood a terminal."""
    yield from ("", one_line(f"-- {title}"))
    for label, text in parts:
        if len(text) > _CHARACTERS_SHOWN:
            text = f"{text[: _CHARACTERS_SHOWN // 2]} […] {text[-_CHARACTERS_SHOWN // 2 :]}"
        for number, line in enumerate(text.strip().split("\n")):
            yield printable(f"  {'' if number else label:<17}{line}".rstrip())


def as_text(results: list[Row]) -> str:
    table = _table(results)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [_extent(results[0]), "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    lines += ["", "Highest loss", *(f"  {worst['loss']:.4f}  {worst['row']}" for worst in results[0]["highest_loss"])]
    return "\n".join([*map(one_line, lines), *answer_lines([result["answers"] for result in results], _ANSWERS_SHOWN)])


def page(title: str, **parts: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trl_ext", "evaluation"),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
    )
    return environment.get_template("page.html").render(title=title, **parts)


def as_page(results: list[Row], remarks: list[str]) -> str:
    return page(
        "Evaluation",
        summary=[_extent(results[0]), *remarks],
        table=_table(results),
        worst=results[0]["highest_loss"],
        exchanges=list(exchanges([result["answers"] for result in results])),
    )

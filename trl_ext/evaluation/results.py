"""Sum up a model's scores and answers, and show those of several models side by side."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

import jinja2

from trl_ext.core import Row
from trl_ext.evaluation.answers import Answer
from trl_ext.evaluation.scores import Score
from trl_ext.prepare import source_id
from trl_ext.report import printable

_ROWS_SHOWN, _ANSWERS_SHOWN, _CHARACTERS_SHOWN = 5, 3, 300
_FIGURES = {
    "eval_loss": "Loss per trained token",
    "token_accuracy": "Token accuracy",
    "stopped": "Answers that stop",
    "exact_match": "Exact matches",
    "tool_calls_parsed": "Tool calls that parse",
    "tool_calls_right": "Calls of the right tool",
}


def figures(name: str, scores: list[Score], answers: list[Answer], sources: Iterable[str]) -> Row:
    def share(flags: list[bool]) -> float | None:
        return sum(flags) / len(flags) if flags else None

    def loss_of(parts: list[Score]) -> float:
        return sum(part.loss for part in parts) / (sum(part.weight for part in parts) or 1)

    by_source = {source: [example for example in scores if example.source == source_id(source)] for source in sources}
    by_row: dict[str, list[Score]] = defaultdict(list)
    for example in scores:
        by_row[example.row].append(example)
    losses = {row: loss_of(parts) for row, parts in by_row.items()}
    tokens, calls = sum(example.tokens for example in scores), [answer for answer in answers if answer.expected_tool]
    return {
        "model": name,
        "eval_loss": loss_of(scores),
        **{f"eval_loss/{source}": loss_of(parts) for source, parts in by_source.items() if parts},
        "token_accuracy": sum(example.correct for example in scores) / tokens,
        "rows": len(by_row),
        "trained_tokens": tokens,
        "generated": len(answers),
        "stopped": share([answer.stops for answer in answers]),
        "exact_match": share([answer.is_exact for answer in answers]),
        "tool_calls": len(calls),
        "tool_calls_parsed": share([answer.tool is not None for answer in calls]),
        "tool_calls_right": share([answer.tool == answer.expected_tool for answer in calls]),
        "highest_loss": [
            {"row": row, "loss": losses[row]} for row in sorted(losses, key=lambda row: -losses[row])[:_ROWS_SHOWN]
        ],
        "answers": [answer._asdict() for answer in answers],
    }


def _table(results: list[Row]) -> list[list[str]]:
    rows = [["", *(result["model"] for result in results)]]
    by_source = {key: f"Loss of {key.partition('/')[2]}" for key in results[0] if key.startswith("eval_loss/")}
    for key, label in (_FIGURES | by_source).items():
        if results[0][key] is not None:
            rows.append([label, *(format(result[key], ".4f" if "loss" in key else ".1%") for result in results)])
    return rows


def _extent(result: Row) -> str:
    calls = f", {result['tool_calls']} of them tool calls" if result["tool_calls"] else ""
    scored = f"{result['rows']:,} rows, {result['trained_tokens']:,} trained tokens"
    return f"{scored}; {result['generated']} answers generated{calls}"


def _exchanges(results: list[Row], count: int | None) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    for answers in islice(zip(*(result["answers"] for result in results), strict=True), count):
        lines = [("prompt ends", answers[0]["prompt"][-_CHARACTERS_SHOWN:]), ("reference", answers[0]["reference"])]
        for label, answer in zip(("answer", "base"), answers, strict=False):
            lines.append((label if answer["stops"] else f"{label} (runs on)", answer["text"]))
        yield answers[0]["row"], lines


def evaluation_text(results: list[Row]) -> str:
    table = _table(results)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [_extent(results[0]), "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    lines += ["", "Highest loss", *(f"  {worst['loss']:.4f}  {worst['row']}" for worst in results[0]["highest_loss"])]
    for row, parts in _exchanges(results, _ANSWERS_SHOWN):
        lines += ["", f"-- {row}"]
        lines += [
            f"  {label:<17}{text[:_CHARACTERS_SHOWN]}{'…' if len(text) > _CHARACTERS_SHOWN else ''}"
            for label, text in parts
        ]
    return "\n".join(printable(line.replace("\n", "↵")) for line in lines)


def evaluation_page(results: list[Row]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trl_ext", "evaluation"),
        autoescape=True,
        finalize=lambda value: printable(str(value)),
    )
    parts = {"extent": _extent(results[0]), "table": _table(results), "exchanges": _exchanges(results, None)}
    return environment.get_template("results.html").render(worst=results[0]["highest_loss"], **parts)

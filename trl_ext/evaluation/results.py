"""Sum up a model's scores and answers, and show those of several models side by side."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from types import SimpleNamespace

import jinja2
import numpy as np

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
    "tool_arguments_right": "Calls with the right arguments too",
}


def figures(name: str, scores: list[Score], answers: list[Answer], sources: Iterable[str]) -> Row:
    def share(flags: list[bool]) -> float | None:
        return sum(flags) / len(flags) if flags else None

    def loss_of(parts: list[Score]) -> float:
        return sum(part.loss for part in parts) / (sum(part.weight for part in parts) or 1)

    by_source: Row = {}
    for source in sources:
        loss, weight = np.sum([example.by_source.get(source_id(source), (0, 0)) for example in scores], axis=0)
        by_source |= {f"eval_loss/{source}": float(loss / weight)} if weight else {}
    by_row: dict[str, list[Score]] = defaultdict(list)
    for example in scores:
        by_row[example.row].append(example)
    losses = {row: loss_of(parts) for row, parts in by_row.items()}
    tokens, calls = sum(example.tokens for example in scores), [answer for answer in answers if answer.expected_tool]
    return {
        "model": name,
        "eval_loss": loss_of(scores),
        **by_source,
        "token_accuracy": sum(example.correct for example in scores) / tokens,
        "rows": len(by_row),
        "trained_tokens": tokens,
        "generated": len(answers),
        "stopped": share([answer.stops for answer in answers]),
        "exact_match": share([answer.is_exact for answer in answers]),
        "tool_calls": len(calls),
        "tool_calls_parsed": share([answer.tool is not None for answer in calls]),
        "tool_calls_right": share([answer.tool == answer.expected_tool for answer in calls]),
        "tool_arguments_right": share([answer.has_right_arguments for answer in calls]),
        "highest_loss": [
            {"row": row, "loss": losses[row]} for row in sorted(losses, key=lambda row: -losses[row])[:_ROWS_SHOWN]
        ],
        "answers": [answer._asdict() for answer in answers],
    }


def _table(results: list[Row]) -> list[list[str]]:
    rows = [["", *(result["model"] for result in results)]]
    by_source = {key: f"Loss of {key.partition('/')[2]}" for key in results[0] if key.startswith("eval_loss/")}
    for key, label in (_FIGURES | by_source).items():
        if all(result.get(key) is not None for result in results):
            rows.append([label, *(format(result[key], ".4f" if "loss" in key else ".1%") for result in results)])
    return rows


def _extent(result: Row) -> str:
    calls = f", {result['tool_calls']} of them tool calls" if result["tool_calls"] else ""
    scored = f"{result['rows']:,} rows, {result['trained_tokens']:,} trained tokens"
    return f"{scored}; {result['generated']} answers generated{calls}"


def _exchanges(results: list[Row], count: int | None) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    # Under another template, the second model may have been asked in another order, or other questions.
    others = {(answer["row"], answer["turn"]): answer for result in results[1:] for answer in result["answers"]}
    for first in results[0]["answers"][:count]:
        answers = [first, *filter(None, [others.get((first["row"], first["turn"]))])]
        lines = [("prompt ends", answers[0]["prompt"][-_CHARACTERS_SHOWN:]), ("reference", answers[0]["reference"])]
        for label, answer in zip(("answer", "base"), answers, strict=False):
            lines.append((label if answer["stops"] else f"{label} (runs on)", answer["text"]))
        yield answers[0]["row"], lines


def _text(results: list[Row]) -> str:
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


def _page(results: list[Row]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trl_ext", "evaluation"),
        autoescape=True,
        finalize=lambda value: printable(str(value)),
    )
    parts = {"extent": _extent(results[0]), "table": _table(results), "exchanges": _exchanges(results, None)}
    return environment.get_template("results.html").render(worst=results[0]["highest_loss"], **parts)


class Evaluation(SimpleNamespace):
    """A model's figures as attributes, such as `eval_loss`. `base` is the compared model's, if there is one."""

    def __init__(self, figures: Row, base: Row | None = None) -> None:
        super().__init__(**figures, base=base and Evaluation(base))

    def to_dict(self) -> Row:
        own = {name: value for name, value in vars(self).items() if name != "base"}
        return own | {"base": self.base.to_dict()} if self.base else own

    def _results(self) -> list[Row]:
        return [vars(each) for each in (self, self.base) if each]

    def __repr__(self) -> str:
        return _text(self._results())

    def to_html(self) -> str:
        return _page(self._results())

    def _repr_html_(self) -> str:
        """Show the page in a frame, which keeps its styles from the notebook's."""
        return f'<iframe srcdoc="{escape(self.to_html())}" style="width: 100%; height: 32em; border: 0"></iframe>'

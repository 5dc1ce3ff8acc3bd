"""The figures of each kind of answers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from trl_ext.core import Json
from trl_ext.metrics.answer import Answer
from trl_ext.metrics.figure import Figure
from trl_ext.metrics.forms import equal_by_value, fields_in, is_fenced, json_value, last_number, unfenced
from trl_ext.metrics.option import Metric
from trl_ext.metrics.task import Kind, Task

_MOST_FIELDS = 50
_LEADING = {
    "classes": "accuracy",
    "json": "json_equal",
    "tool_calls": "tool_arguments_right",
    "number": "number_accuracy",
    "text": "exact_match",
}
Figures = dict[str, Figure]


def leading_figure(kind: Kind, metric: Metric) -> str:
    return metric.name if metric.function else _LEADING[kind]


def is_right(answer: Answer, kind: Kind) -> bool:
    """An answer that was cut off is never right, but its likeliest class may be."""
    if answer.confidence is not None:
        return answer.prediction == answer.expected
    if answer.is_exact or not answer.stops:
        return answer.is_exact
    if kind == "json":
        expected, predicted = _json_values(answer)
        return expected is not None and equal_by_value(expected, predicted)
    if kind == "number":
        return (number := last_number(answer.expected)) is not None and number == last_number(answer.prediction)
    return answer.has_right_arguments


def figures_of(answers: Sequence[Answer], task: Task, metric: Metric) -> Figures:
    """Return each figure that the answers have, the leading one first."""
    if not answers:
        return {}
    by_row, found = _ByRow(answers), {}
    right = by_row.mean(answer.is_right for answer in answers)
    if task.kind == "classes":
        found = {"accuracy": right} | _of_classes(answers, task, by_row)
    elif task.kind == "json":
        found = {"json_equal": right} | _of_json(answers, by_row)
    elif task.kind == "number":
        found = {"number_accuracy": right}
    found |= _of_calls(answers, by_row)
    if task.kind in ("text", "tool_calls"):
        found |= _of_text(answers, by_row)
    found["stopped"] = by_row.mean(answer.stops for answer in answers)
    if metric.function:
        scores = [metric.score(answer.prediction, answer.expected, answer.row) for answer in answers]
        own = by_row.mean(scores, min(0, *scores), max(1, *scores))
        return {metric.name: own} | found | {metric.name: own}
    return found


def confusion(answers: Iterable[Answer]) -> dict[str, dict[str, int]]:
    """Count, for each class of the references, what was predicted."""
    counts: dict[str, dict[str, int]] = {}
    for (expected, predicted), count in sorted(Counter((a.expected, a.prediction) for a in answers).items()):
        counts.setdefault(expected, {})[predicted] = count
    return counts


class _ByRow:
    """A chat's answers aren't independent, so an interval takes them together."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        self._rows = np.unique([answer.row for answer in answers], return_inverse=True)[1]

    def sums(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros((self._rows.max() + 1, values.shape[1]))
        np.add.at(sums, self._rows, values)
        return sums

    def mean(self, values: Iterable[float | None], worst: float = 0, best: float = 1) -> Figure:
        """An answer whose value is None doesn't count."""
        column = np.array([np.nan if value is None else value for value in values], float)[:, None]
        return Figure(self.sums(np.nan_to_num(column)), self.sums(~np.isnan(column)), worst, best)


def _of_classes(answers: Sequence[Answer], task: Task, by_row: _ByRow) -> Figures:
    counts = Counter(answer.expected for answer in answers)
    predicted = [answer.prediction if answer.stops or answer.confidence is not None else None for answer in answers]
    names = sorted(counts.keys() | (task.classes.keys() & set(filter(None, predicted))))
    is_expected = np.array([[answer.expected == name for name in names] for answer in answers], float)
    is_predicted = np.array([[each == name for name in names] for each in predicted], float)
    [(commonest, _)] = counts.most_common(1)
    return {
        "generated_accuracy": by_row.mean(answer.is_exact for answer in answers),
        "macro_f1": Figure(by_row.sums(2 * is_expected * is_predicted), by_row.sums(is_expected + is_predicted)),
        "majority_share": by_row.mean(answer.expected == commonest for answer in answers),
        **{
            f"recall/{name}": by_row.mean(answer.is_right if answer.expected == name else None for answer in answers)
            for name in sorted(counts)
        },
    }


def _json_values(answer: Answer) -> tuple[Json, Json]:
    """Return the reference and the prediction, or None for what is no JSON. Only a reference in a fence allows one."""
    values: list[Json] = [None, None]
    for side, text in enumerate([answer.expected, answer.prediction][: 1 + answer.stops]):
        with suppress(ValueError):
            values[side] = json_value(unfenced(text) if is_fenced(answer.expected) else text)
    return values[0], values[1]


def _of_json(answers: Sequence[Answer], by_row: _ByRow) -> Figures:
    values = list(map(_json_values, answers))
    fields = [(dict(fields_in(expected)), dict(fields_in(predicted))) for expected, predicted in values]
    found = {"json_valid": by_row.mean(predicted is not None for _, predicted in values)}
    for name, _ in Counter(name for expected, _ in fields for name in sorted(expected)).most_common(_MOST_FIELDS):
        found[f"field_accuracy/{name}"] = by_row.mean(
            name in predicted and equal_by_value(expected[name], predicted[name]) if name in expected else None
            for expected, predicted in fields
        )
    return found


def _of_calls(answers: Sequence[Answer], by_row: _ByRow) -> Figures:
    def of_calls(flags: Iterable[bool]) -> Figure:
        return by_row.mean(flag if answer.expected_tool else None for answer, flag in zip(answers, flags, strict=True))

    if not any(answer.expected_tool for answer in answers):
        return {}
    found = {
        "tool_arguments_right": of_calls(answer.has_right_arguments for answer in answers),
        "tool_calls_right": of_calls(answer.tool == answer.expected_tool for answer in answers),
        "tool_calls_parsed": of_calls(answer.tool is not None for answer in answers),
    }
    if not all(answer.expected_tool for answer in answers):
        found["tool_calls_withheld"] = by_row.mean(None if a.expected_tool else a.tool is None for a in answers)
    return found


def _of_text(answers: Sequence[Answer], by_row: _ByRow) -> Figures:
    from sacrebleu import CHRF  # its import takes a tenth of a second, which other kinds needn't pay

    chrf = CHRF()
    return {
        "exact_match": by_row.mean(answer.is_exact for answer in answers),
        "chrf": by_row.mean((chrf.sentence_score(a.prediction, [a.expected]).score for a in answers), 0, 100),
    }

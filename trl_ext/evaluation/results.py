"""Sum up a model's scores and answers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import SimpleNamespace

import numpy as np

from trl_ext.core import Row
from trl_ext.evaluation.scores import Score
from trl_ext.evaluation.served import Comparison
from trl_ext.evaluation.views import as_page, as_text
from trl_ext.metrics import Answer, Metric, Task, confusion, difference, figures_of
from trl_ext.prepare import source_id
from trl_ext.report import in_a_frame, one_line

_ROWS_SHOWN = 5
_OF_CALLS = ("tool_calls_parsed", "tool_calls_right", "tool_arguments_right")


def loss_figures(scores: list[Score], sources: Iterable[str]) -> Row:
    def loss_of(parts: list[Score]) -> float:
        return sum(part.loss for part in parts) / (sum(part.weight for part in parts) or 1)

    by_source: Row = {}
    for source in sources:
        loss, weight = np.sum([example.by_source.get(source_id(source), (0, 0)) for example in scores], axis=0)
        by_source |= {f"eval_loss/{source}": float(loss / weight)} if weight else {}
    by_row: dict[str, list[Score]] = defaultdict(list)
    for example in scores:
        by_row[example.row].append(example)
    losses, tokens = {row: loss_of(parts) for row, parts in by_row.items()}, sum(example.tokens for example in scores)
    return {
        "eval_loss": loss_of(scores),
        **by_source,
        "token_accuracy": sum(example.correct for example in scores) / tokens,
        "rows": len(by_row),
        "trained_tokens": tokens,
        "highest_loss": [
            {"row": row, "loss": losses[row]} for row in sorted(losses, key=lambda row: -losses[row])[:_ROWS_SHOWN]
        ],
    }


def answer_figures(answers: Sequence[Answer], task: Task, metric: Metric) -> Row:
    figures = figures_of(answers, task, metric)
    metrics = {name: figure.value for name, figure in figures.items()}
    return {
        "metrics": metrics,
        "intervals": {name: list(figure.interval()) for name, figure in figures.items()},
        "confusion": confusion(answers) if task.kind == "classes" else None,
        "generated": len(answers),
        "exact_match": sum(answer.is_exact for answer in answers) / len(answers) if answers else None,
        "tool_calls": sum(answer.expected_tool is not None for answer in answers),
        **{name: metrics.get(name) for name in ("stopped", *_OF_CALLS)},
        "answers": [answer._asdict() for answer in answers],
    }


def differences(own: Row, other: Row, task: Task, metric: Metric) -> Row:
    """Return each of our figures minus the other model's, over the prompts that both were asked."""
    sides = [{(each["row"], each["turn"]): Answer(**each) for each in result["answers"]} for result in (own, other)]
    common = [key for key in sides[0] if key in sides[1]]
    ours, theirs = (figures_of([side[key] for key in common], task, metric) for side in sides)
    found = {name: difference(ours[name], theirs[name]) for name in ours if name in theirs and name != "majority_share"}
    return {
        name: {"difference": value, "interval": [low, high], "is_clear": low > 0 or high < 0, "answers": len(common)}
        for name, (value, (low, high)) in found.items()
    }


class Evaluation(SimpleNamespace):
    """A model's figures as attributes, such as `eval_loss` and `metrics`.

    `compared` has the other models' evaluations, of which `base` is the first. `server` is the comparison with a
    server, if there is one.
    """

    def __init__(self, figures: Row, compared: Sequence[Row] = (), server: Comparison | None = None) -> None:
        others = list(map(Evaluation, compared))
        super().__init__(**figures, compared=others, base=others[0] if others else None, server=server)

    def to_dict(self) -> Row:
        own = {name: value for name, value in vars(self).items() if name not in ("base", "compared", "server")}
        own |= {name: part.to_dict() for name in ("base", "server") if (part := getattr(self, name))}
        return own | ({"compared": [other.to_dict() for other in self.compared]} if self.compared else {})

    def _results(self) -> list[Row]:
        return [vars(each) for each in (self, *self.compared)]

    def _server_lines(self) -> list[str]:
        return list(map(one_line, self.server.lines())) if self.server else []

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [as_text(self._results()), "\n".join(self._server_lines())]))

    def to_html(self) -> str:
        return as_page(self._results(), self._server_lines())

    def _repr_html_(self) -> str:
        return in_a_frame(self.to_html())

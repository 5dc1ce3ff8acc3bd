"""Sum up a model's scores and answers."""

from collections import defaultdict
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np

from trl_ext.core import Row
from trl_ext.evaluation.answers import Answer
from trl_ext.evaluation.scores import Score
from trl_ext.evaluation.served import Comparison
from trl_ext.evaluation.views import as_page, as_text
from trl_ext.prepare import source_id
from trl_ext.report import in_a_frame, one_line

_ROWS_SHOWN = 5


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


class Evaluation(SimpleNamespace):
    """A model's figures as attributes, such as `eval_loss`.

    `base` is the compared model's evaluation, and `server` the comparison with a server, if there is one.
    """

    def __init__(self, figures: Row, base: Row | None = None, server: Comparison | None = None) -> None:
        super().__init__(**figures, base=base and Evaluation(base), server=server)

    def to_dict(self) -> Row:
        own = {name: value for name, value in vars(self).items() if name not in ("base", "server")}
        return own | {name: part.to_dict() for name in ("base", "server") if (part := getattr(self, name))}

    def _results(self) -> list[Row]:
        return [vars(each) for each in (self, self.base) if each]

    def _server_lines(self) -> list[str]:
        return list(map(one_line, self.server.lines())) if self.server else []

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [as_text(self._results()), "\n".join(self._server_lines())]))

    def to_html(self) -> str:
        return as_page(self._results(), self._server_lines())

    def _repr_html_(self) -> str:
        return in_a_frame(self.to_html())

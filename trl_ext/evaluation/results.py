"""Sum up a model's scores and answers."""

from collections import defaultdict
from collections.abc import Iterable
from html import escape
from types import SimpleNamespace

import numpy as np

from trl_ext.core import Row
from trl_ext.evaluation.answers import Answer
from trl_ext.evaluation.scores import Score
from trl_ext.evaluation.views import as_page, as_text
from trl_ext.prepare import source_id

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
    """A model's figures as attributes, such as `eval_loss`. `base` is the compared model's, if there is one."""

    def __init__(self, figures: Row, base: Row | None = None) -> None:
        super().__init__(**figures, base=base and Evaluation(base))

    def to_dict(self) -> Row:
        own = {name: value for name, value in vars(self).items() if name != "base"}
        return own | {"base": self.base.to_dict()} if self.base else own

    def _results(self) -> list[Row]:
        return [vars(each) for each in (self, self.base) if each]

    def __repr__(self) -> str:
        return as_text(self._results())

    def to_html(self) -> str:
        return as_page(self._results())

    def _repr_html_(self) -> str:
        """Show the page in a frame, which keeps its styles from the notebook's."""
        return f'<iframe srcdoc="{escape(self.to_html())}" style="width: 100%; height: 32em; border: 0"></iframe>'

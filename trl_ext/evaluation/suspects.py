"""The training rows that are likeliest to be wrong, as rows of a table."""

import re
from collections.abc import Sequence
from pathlib import Path

from trl_ext.answering import (
    Answerer,
    Question,
    RowLosses,
    Suspect,
    own_answers,
    questions_in,
    ranked,
    with_only_answers_trained,
    with_what_is_asked,
)
from trl_ext.core import Row
from trl_ext.errors import DataError
from trl_ext.evaluation.tables import write_table
from trl_ext.prepare import Prepared

_COLUMNS = ("rank", "file", "line", "prompt", "answer", "prediction", "loss", "final_loss")
_PLACE = re.compile(r"row \d+ \((.*?)(?::| row )(\d+)\)", re.DOTALL)
_SHOWN = 10
_LEAST_SCORED, _MOST_SCORED = 512, 4096  # answers, at the end of a run


def write_suspects(
    path: Path, prepared: Prepared, answerer: Answerer, losses: RowLosses, most_answers: int | None, room: int | None
) -> int:
    """Rank all training rows, and return how many they are. The model answers the first `most_answers`, or all."""
    answered = with_only_answers_trained(prepared)
    if not (answered and (suspects := ranked(questions_in(answered.examples(), answerer.stops), answerer, losses))):
        raise DataError("--suspects ranks answers, and the training rows have none. Plain text has only a loss.")
    rows = _as_rows(suspects, prepared, own_answers(suspects[:most_answers], answerer, room), answerer)
    write_table(path, _COLUMNS, lambda: [[{name: row[name] for name in _COLUMNS} for row in rows]], _COLUMNS)
    return len(rows)


def first_suspects(prepared: Prepared, answerer: Answerer, losses: RowLosses, room: int) -> list[Row]:
    """Return the first few for a run's page. Of large data, only the tenth with the highest losses is scored again."""
    count = min(max(prepared.report.examples // 10, _LEAST_SCORED), _MOST_SCORED)
    if not (losses or prepared.report.examples <= count) or not (answered := with_only_answers_trained(prepared)):
        return []
    questions = losses.highest(questions_in(answered.examples(), answerer.stops), count)
    suspects = ranked(questions, answerer, losses)[:_SHOWN]
    return _as_rows(suspects, prepared, own_answers(suspects, answerer, room), answerer)


def _as_rows(suspects: Sequence[Suspect], prepared: Prepared, predictions: list[str], answerer: Answerer) -> list[Row]:
    def as_row(rank: int, suspect: Suspect, question: Question) -> Row:
        place = _PLACE.fullmatch(question.row)
        return {
            "rank": rank + 1,
            "place": question.row,
            "file": place[1] if place else None,
            "line": int(place[2] if place else question.row.split()[1]),
            "prompt": question.asked,
            "answer": answerer.expected(question),
            "prediction": predictions[rank] if rank < len(predictions) else None,
            "loss": round(suspect.loss, 4),
            "final_loss": round(suspect.final_loss, 4),
        }

    questions = with_what_is_asked([suspect.question for suspect in suspects], prepared)
    return list(map(as_row, range(len(suspects)), suspects, questions))

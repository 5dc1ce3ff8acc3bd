"""Rank a run's training rows by how likely their answers are wrong.

A model learns the rule first, and memorises the exceptions later. So the final loss misses a wrong row that was seen
often, and an early loss says nothing, as all are high. A row's score is its mean loss over the run and at the end,
each weighted by the square of the share of the run that had passed.
"""

import heapq
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import xxhash

from trl_ext.answering.answerer import Answerer, progress_bar
from trl_ext.answering.questions import Question, answer_spans
from trl_ext.core import IGNORE
from trl_ext.fold import Sequences
from trl_ext.images import keyed

_SUMS = np.dtype([("key", "<u8"), ("loss", "<f8"), ("weight", "<f8")])
_AT_A_TIME = 2048


class Suspect(NamedTuple):
    question: Question
    loss: float  # per token, over the run
    final_loss: float
    is_reproduced: bool  # whether greedy decoding writes its answer


def losses_of_answers(sequences: Sequences, log_probs: np.ndarray) -> list[tuple[int, float]]:
    """Return the key and the mean loss of each answer of a step. `log_probs` has those of the targets that count."""
    keys = keyed(sequences.ids, sequences.images.placed if sequences.images else ())
    is_trained = np.append(False, sequences.targets[: len(log_probs) - 1] != IGNORE)
    spans = answer_spans(is_trained, np.sort(sequences.starts[sequences.starts < len(log_probs)]))
    return [(_key(keys[first:end]), -float(log_probs[start - 1 : end - 1].mean())) for first, start, end in spans]


def _key(ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(ids.astype("<i8").data)


def _key_of(question: Question) -> int:
    return _key(keyed(np.array(question.prompt + question.reference), question.images))


class RowLosses:
    """The weighted sum of each trained answer's losses so far, by a digest of its tokens and those before it."""

    def __init__(self, parts: Iterable[np.ndarray] = ()) -> None:
        self._new = list(parts)
        self._keys, self._sums = np.zeros(0, np.uint64), np.zeros(0, _SUMS)

    @classmethod
    def from_bytes(cls, stored: bytes | None) -> Self:
        """Rows can be ranked without these, so a damaged file is no error."""
        with suppress(ValueError, EOFError):
            if stored and (sums := np.load(io.BytesIO(stored))).dtype == _SUMS:
                return cls([sums])
        return cls()

    def to_bytes(self) -> bytes:
        np.save(file := io.BytesIO(), self._summed())
        return file.getvalue()

    def __bool__(self) -> bool:
        return bool(len(self._summed()))

    def add(self, losses: Iterable[tuple[int, float]], progress: float) -> None:
        weight = progress**2
        self._new.append(np.array([(key, weight * loss, weight) for key, loss in losses if loss == loss], _SUMS))

    def of(self, question: Question) -> tuple[float, float]:
        """Return the weighted sum of the answer's losses, and the sum of the weights."""
        sums, key = self._summed(), np.uint64(_key_of(question))
        at = np.searchsorted(self._keys, key)
        return tuple(sums[at].tolist()[1:]) if at < len(sums) and self._keys[at] == key else (0.0, 0.0)

    def highest(self, questions: Iterable[Question], count: int) -> list[Question]:
        def mean(question: Question) -> float:
            loss, weight = self.of(question)
            return loss / (weight or 1)

        return heapq.nlargest(count, questions, mean)

    def _summed(self) -> np.ndarray:
        if self._new:
            parts, self._new = np.concatenate([self._sums, *self._new]), []
            self._keys, slots = np.unique(parts["key"], return_inverse=True)
            self._sums = np.zeros(len(self._keys), _SUMS)
            self._sums["key"] = self._keys
            for name in ("loss", "weight"):
                np.add.at(self._sums[name], slots, parts[name])
        return self._sums


def ranked(questions: Iterable[Question], answerer: Answerer, losses: RowLosses) -> list[Suspect]:
    """Return the most doubtful answer of each row, the most doubtful first. Every rank must call this."""
    by_row: dict[str, Suspect] = {}
    remaining = iter(questions)
    with progress_bar("Scoring the training rows") as bar:
        while some := list(islice(remaining, _AT_A_TIME)):
            for scores in answerer.engine.scores([q.as_prompt for q in some], [[q.reference] for q in some]):
                for number, [score] in scores.items():
                    question = some[number]
                    final, (earlier, weight) = -score.log_prob / len(question.reference), losses.of(question)
                    suspect = Suspect(question, (earlier + final) / (weight + 1), final, score.is_greedy)
                    by_row[question.row] = max(by_row.get(question.row, suspect), suspect, key=lambda each: each.loss)
                bar.update(len(scores))
    return sorted(by_row.values(), key=lambda suspect: -suspect.loss)


def own_answers(suspects: Sequence[Suspect], answerer: Answerer, room: int | None = None) -> list[str]:
    """Return what the model answers. Scoring has shown that for the rows that it reproduces."""
    asked = [suspect.question for suspect in suspects if not suspect.is_reproduced]
    answers = (answer.prediction for answer in answerer.answers(asked, room))
    return [answerer.expected(each.question) if each.is_reproduced else next(answers) for each in suspects]

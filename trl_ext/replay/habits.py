"""Tell data that is meant for every prompt, which replay would undo: nearly all its answers have one habit."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from datasets import Dataset

from trl_ext.core import AnyDataset, ProcessingClass, Settings
from trl_ext.load import readable_rows, select_rows
from trl_ext.metrics import are_classes, is_a_label, is_json
from trl_ext.render import Renderer

_ROWS_SAMPLED, _NEARLY_ALL = 4000, 0.9
_LEAST_DIFFERENT_ANSWERS = 5  # Several wordings of one new fact share everything, and show no habit.
_LEAST_ANSWERS_OF_A_FORM = 12
_WORDS_OF_A_PHRASE = 4
_SENTENCE_ENDS = ".?!。？！"


class Habit(NamedTuple):
    description: str  # ends a sentence that begins with "nearly all answers"
    is_in: Callable[[str], bool]

    def is_shared_by(self, answers: Sequence[str]) -> bool:
        return bool(answers) and sum(map(self.is_in, answers)) >= _NEARLY_ALL * len(answers)


def some_answers(rows: AnyDataset, processing_class: ProcessingClass, settings: Settings) -> list[str]:
    """Return the texts of a sample of the answers. Plain text and token ids have none."""
    if isinstance(rows, Dataset) and len(rows) > _ROWS_SAMPLED:
        chosen = np.random.default_rng(0).permutation(len(rows))[:_ROWS_SAMPLED]
        rows = select_rows(rows, np.sort(chosen), keep_skipped=False)
    renderer = Renderer(processing_class, settings)
    return [answer for row in readable_rows(rows, settings) if row for answer in renderer.answers_in(row) if answer]


def habit_of(answers: Sequence[str]) -> Habit | None:
    """Return what nearly all of the answers have in common.

    >>> habit_of([f"Arr! It is {n} miles." for n in ("two", "six", "ten", "many", "forty")]).description
    "open with 'Arr! It is'"
    """
    counts = Counter(answers)
    if are_classes(counts):
        return Habit("are classes", is_a_label)
    is_varied = len(counts) >= _LEAST_DIFFERENT_ANSWERS
    if (is_varied or len(answers) >= _LEAST_ANSWERS_OF_A_FORM) and Habit("", is_json).is_shared_by(answers):
        return Habit("are JSON", is_json)
    if is_varied and (opening := _shared_start(list(counts))):
        return Habit(f"open with {opening!r}", lambda answer: answer.startswith(opening))
    if is_varied and (ending := _shared_start(list(map(_backwards, counts)))):
        return Habit(f"end with {ending[::-1]!r}", lambda answer: _backwards(answer).startswith(ending))
    return None


def _backwards(answer: str) -> str:
    """Each sentence ends in a mark, so that is no habit."""
    return answer.rstrip(_SENTENCE_ENDS).rstrip()[::-1]


def _shared_start(texts: list[str]) -> str | None:
    """Return what nearly all texts start with, unless that is as little as "The pool", which an FAQ may repeat."""
    texts, needed = sorted(texts), math.ceil(_NEARLY_ALL * len(texts))
    starts = (commonprefix([first, last]) for first, last in zip(texts, texts[needed - 1 :], strict=False))
    start = max(starts, key=len).strip()
    has_mark = any(unicodedata.category(character)[0] == "P" and character not in "'’-" for character in start)
    has_emoji = any(unicodedata.category(character) == "So" for character in start)
    is_set_off = has_mark and any(map(str.isalnum, start))
    return start[:40] if is_set_off or has_emoji or len(start.split()) >= _WORDS_OF_A_PHRASE else None

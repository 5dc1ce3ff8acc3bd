"""Tell data that is meant for every prompt, which replay would undo: nearly all its answers have one habit."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix

import numpy as np
from datasets import Dataset

from trl_ext.core import IGNORE, Settings, Tokenizer
from trl_ext.prepare import Prepared
from trl_ext.replay.samples import Passage

_ROWS_SAMPLED, _NEARLY_ALL = 400, 0.9
_LEAST_DIFFERENT_ANSWERS = 5  # Several wordings of one new fact share everything, and show no habit.
_CLASS_WORDS, _CLASS_CHARACTERS, _LEAST_ROWS_OF_A_CLASS = 4, 48, 3


def shared_habit(
    prepared: Prepared, tokenizer: Tokenizer, settings: Settings, earlier: Sequence[Passage] = ()
) -> str | None:
    """Say what nearly all of the prepared answers have in common, unless the `earlier` rows taught that already."""
    if prepared.report.loss_on == "every token" or settings.prompt_loss_weight:  # the labels don't show the answers
        return None
    answers = list(_answers(_some_labels(prepared), tokenizer))
    known = list(_answers(map(_labels_of, earlier), tokenizer))
    return None if known and habit_of(known) and habit_of(known + answers) else habit_of(answers)


def _labels_of(passage: Passage) -> np.ndarray:
    return np.where(np.isin(np.arange(len(passage.ids)), passage.scored), passage.ids, IGNORE)


def _some_labels(prepared: Prepared) -> Iterable[np.ndarray]:
    rows = prepared.dataset
    if isinstance(rows, Dataset):
        chosen = np.sort(np.random.default_rng(0).permutation(len(rows))[:_ROWS_SAMPLED])
        table = rows.with_format("arrow")[chosen.tolist()]
    else:
        table = next(prepared.examples())[0].slice(0, _ROWS_SAMPLED)
    return table["labels"].to_numpy()


def _answers(rows: Iterable[np.ndarray], tokenizer: Tokenizer) -> Iterator[str]:
    added = set(tokenizer.added_tokens_decoder)
    for labels in rows:
        for start, end in np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False)).reshape(-1, 2):
            if answer := tokenizer.decode([id_ for id_ in labels[start:end].tolist() if id_ not in added]).strip():
                yield answer


def habit_of(answers: Sequence[str]) -> str | None:
    """Return the end of a sentence that begins with "nearly all answers".

    >>> habit_of([f"Arr! It is {n} miles." for n in ("two", "six", "ten", "many", "forty")])
    "open with 'Arr! It is'"
    """
    different = list(dict.fromkeys(answers))
    if _nearly_all([_is_json(answer) for answer in answers]):
        return "are JSON"
    counts = Counter(answers)
    is_class = [_is_short(answer) and counts[answer] >= _LEAST_ROWS_OF_A_CLASS for answer in answers]
    if len(different) > 1 and _nearly_all(is_class):
        return "are classes"
    if len(different) < _LEAST_DIFFERENT_ANSWERS:
        return None
    if opening := _shared_start(different):
        return f"open with {opening!r}"
    # Each sentence ends in a mark, so that is no habit.
    if ending := _shared_start([answer.rstrip(".?!。？！")[::-1] for answer in different]):
        return f"end with {ending[::-1]!r}"
    return None


def _nearly_all(flags: list[bool]) -> bool:
    return bool(flags) and sum(flags) >= _NEARLY_ALL * len(flags)


def _is_short(answer: str) -> bool:
    return len(answer.split()) <= _CLASS_WORDS and len(answer) <= _CLASS_CHARACTERS


def _is_json(answer: str) -> bool:
    try:
        return isinstance(json.loads(answer), dict | list)
    except (ValueError, RecursionError):
        return False


def _shared_start(texts: list[str]) -> str | None:
    """Return what nearly all texts start with, unless that is as little as an article or a verb's ending."""
    texts, needed = sorted(texts), int(np.ceil(_NEARLY_ALL * len(texts)))
    starts = (commonprefix([first, last]) for first, last in zip(texts, texts[needed - 1 :], strict=False))
    start = max(starts, key=len).strip()
    kinds = [unicodedata.category(character) for character in start]
    letters = sum(kind[0] in "LN" for kind in kinds)
    is_set_off = letters and kinds[-1][0] == "P"
    return start[:40] if letters >= 4 or is_set_off or "So" in kinds else None

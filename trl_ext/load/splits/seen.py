"""Know which rows a model was trained on, and keep those out of its evaluation."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from datasets import Dataset

from trl_ext.core import Row, Settings
from trl_ext.errors import warn
from trl_ext.load.origin import origin_of, select_rows
from trl_ext.load.splits.digests import Formatter, Keys, row_digests, row_keys

_no_digests = partial(np.zeros, 0, np.uint64)
# The hold-out, the plan and the trainer each need the digests of the same rows, which are read only once.
_digests: WeakKeyDictionary[Dataset, tuple[object, np.ndarray]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Seen:
    """What a model has seen, in all the runs that made it."""

    trained: np.ndarray = field(default_factory=_no_digests)  # all `Keys` of the trained rows
    held_out: np.ndarray = field(default_factory=_no_digests)  # the `row_digests` of what its last run held out
    is_whole: bool = True  # otherwise it was trained on further rows, which aren't known
    name: str = "this run"

    def __bool__(self) -> bool:
        return bool(len(self.trained)) or not self.is_whole

    def after(self, rows: object, settings: Settings, formatting_func: Formatter = None) -> "Seen":
        """Add a run's training rows. Those of a stream or a prepared folder can't be known."""
        if not isinstance(rows, Dataset) or origin_of(rows).prepared:
            return replace(self, is_whole=False)
        if rows not in _digests or _digests[rows][0] != _reading(settings, formatting_func):
            note_keys(rows, row_keys(rows, settings, formatting_func), settings, formatting_func)
        return replace(self, trained=np.union1d(self.trained, _digests[rows][1]))

    def warn_if_unsure(self, rows: Dataset, settings: Settings, formatting_func: Formatter = None) -> None:
        if self.is_whole and not origin_of(rows).prepared:
            return
        digests = np.array(row_digests(rows, settings, formatting_func) if self else [], np.uint64)
        if unsure := np.isin(digests, self.held_out, invert=True).sum():
            warn(
                f"It can't be checked whether {self.name} was trained on {unsure:,} of the {len(rows):,} evaluation "
                "rows. That isn't recorded for a stream, a prepared folder, a run of an earlier release or an export "
                "from another machine."
            )

    def leave_out(self, rows: Dataset, settings: Settings, formatting_func: Formatter = None) -> tuple[Dataset, int]:
        """Return the rows that weren't trained, and how many were.

        If all were, as in a smoke test, all are returned, and nothing may call them held out.
        """
        if not len(self.trained) or origin_of(rows).prepared:
            return rows, 0
        digests = np.array(row_digests(rows, settings, formatting_func), np.uint64)
        is_trained = np.isin(digests, self.trained)
        if count := int(is_trained.sum()):
            if not digests[~is_trained].any():  # rows that can't be read are nothing to evaluate on
                return rows, len(rows)
            rows = select_rows(rows, np.flatnonzero(~is_trained))
            note = f"Left out as already trained: {count:,} of {len(is_trained):,} rows."
            rows.origin.notes = [*rows.origin.notes, note]
        return rows, count


def note_keys(rows: Dataset, keys: Iterable[Keys | None], settings: Settings, formatting_func: Formatter) -> None:
    digests = np.fromiter((digest for key in keys if key for digest in (key[0], key[1], *key[2])), np.uint64)
    _digests[rows] = _reading(settings, formatting_func), digests


def _reading(settings: Settings, formatting_func: Formatter) -> object:
    """Leave out the settings that are chosen once the rows have been read."""
    chosen_later: Row = dict.fromkeys(("context", "prompt_as_chat", "eval_fraction", "chat_template_kwargs"))
    return replace(settings, **chosen_later), formatting_func

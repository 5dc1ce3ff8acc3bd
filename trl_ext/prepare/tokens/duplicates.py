"""The stage that finds repeated rows. It remembers 8 bytes for each row, and 8 for its prompt."""

from collections.abc import Mapping
from itertools import repeat

import numpy as np
import xxhash

from trl_ext.core import IGNORE, IMAGES, Settings
from trl_ext.prepare.tokens.examples import Examples, Labelled, image_starts
from trl_ext.report import Counts, tallies

MAX_REMEMBERED = 1 << 25  # beyond this, as in an endless stream, the oldest are forgotten


class Digests:
    """A set of 64-bit digests, as a few sorted arrays."""

    def __init__(self, digests: np.ndarray | None = None) -> None:
        self._parts: list[np.ndarray] = [] if digests is None else [np.sort(digests)]

    def contains(self, digests: np.ndarray) -> np.ndarray:
        found = np.zeros(len(digests), bool)
        for part in filter(len, self._parts):
            found |= part.take(np.searchsorted(part, digests), mode="clip") == digests
        return found

    def add(self, digests: np.ndarray) -> np.ndarray:
        """Add the digests, and return which of them were seen before."""
        is_new = np.zeros(len(digests), bool)
        is_new[np.unique(digests, return_index=True)[1]] = True
        is_new &= ~self.contains(digests)
        part = digests[is_new]
        while self._parts and len(self._parts[-1]) <= len(part) < MAX_REMEMBERED // 8:
            part = np.concatenate([self._parts.pop(), part])
        self._parts.append(np.sort(part))
        if sum(map(len, self._parts)) > MAX_REMEMBERED:
            del self._parts[0]
        return ~is_new

    def as_array(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint64), *self._parts])


def digests_of(examples: Examples, seeds: Mapping[int, int] = {}) -> tuple[np.ndarray, np.ndarray]:
    """Hash each example, and what comes before its last trained run: 0 if nothing does.

    `seeds` has a digest of the images of the examples that have any.
    """
    is_trained, starts, ends = examples.labels != IGNORE, examples.offsets[:-1], examples.offsets[1:]
    runs = np.append(0, np.flatnonzero(is_trained[1:] > is_trained[:-1]) + 1)
    answers = runs[np.maximum(np.searchsorted(runs, ends) - 1, 0)]
    ids, labels, digest = examples.ids.data, examples.labels.data, xxhash.xxh3_64_intdigest
    own_seeds = map(seeds.get, range(len(starts)), repeat(0))
    bounds = list(zip(starts.tolist(), answers.tolist(), ends.tolist(), own_seeds, strict=True))
    wholes = [digest(labels[a:b], digest(ids[a:b], seed)) for a, _, b, seed in bounds]
    prompts = [digest(ids[a:answer], seed) if answer > a + 1 else 0 for a, answer, _, seed in bounds]
    return np.array(wholes, np.uint64), np.array(prompts, np.uint64)


def _digests_of_images(labelled: Labelled) -> dict[int, int]:
    found: dict[int, int] = {}
    if labelled.images:
        firsts = image_starts(numbers := labelled.per_token[IMAGES])
        owners = np.searchsorted(labelled.examples.offsets, firsts, side="right") - 1
        for owner, number in zip(owners.tolist(), numbers[firsts].tolist(), strict=True):
            found[owner] = xxhash.xxh3_64_intdigest(labelled.images[number - 1][0].digest.encode(), found.get(owner, 0))
    return found


class DuplicateTracker:
    """Finds the repeated rows in one pass over a split. An evaluation split is compared with `training` too."""

    def __init__(self, settings: Settings, training: Digests | None = None) -> None:
        self.drops, self.training = settings.on_duplicates == "drop", training
        self.rows, self._prompts = Digests(), Digests()

    def __call__(self, labelled: Labelled) -> tuple[Labelled, Counts]:
        if not len(labelled.rows):
            return labelled, Counts()
        rows, firsts = np.unique(labelled.rows, return_index=True)
        examples, (wholes, prompts) = labelled.examples, digests_of(labelled.examples, _digests_of_images(labelled))
        wholes, prompts = np.add.reduceat(wholes, firsts), prompts[np.append(firsts[1:], len(prompts)) - 1]
        # Rows with nothing to train must stay in the guard's count of masked rows.
        trains = np.maximum.reduceat(np.append(examples.labels, np.int32(IGNORE)), examples.offsets[firsts]) != IGNORE
        trains &= np.add.reduceat(examples.lengths, firsts) > 1
        rows, wholes, prompts = rows[trains], wholes[trains], prompts[trains]
        is_repeated = self.rows.add(wholes)
        asks = ~is_repeated & (prompts != 0)
        counts = Counts(events=tallies(other_answer=rows[asks][self._prompts.add(prompts[asks])]))
        if self.training:
            counts.events |= tallies(also_in_train=rows[self.training.contains(wholes) & ~(is_repeated & self.drops)])
        repeated = tallies(duplicate=rows[is_repeated])
        if self.drops and repeated:
            return labelled.without(rows[is_repeated]), counts + Counts(dropped=repeated)
        return labelled, counts + Counts(events=repeated)

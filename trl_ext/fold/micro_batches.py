"""Join an optimizer step's sequences into one prefix tree, and split that into micro-batches. It runs on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from trl_ext.core import IGNORE, IMAGES, ModelInputs, offsets_of, ranges, shared_prefixes, without_token_columns
from trl_ext.fold.checkpointing import CheckpointLevel
from trl_ext.fold.hooks import Selection, select, sequences_of, targets_of, unfoldable_inputs
from trl_ext.fold.tree import fold, lengths_through
from trl_ext.images import BatchImages, keyed


class MicroBatch(NamedTuple):
    ids: np.ndarray  # its sequences, concatenated
    selection: Selection
    targets: np.ndarray  # of the selection's nodes
    places: np.ndarray  # in the joined batches, of each of the selection's places
    images: BatchImages | None = None

    @classmethod
    def of(
        cls,
        ids: np.ndarray,
        targets: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        images: BatchImages | None = None,
    ) -> Self:
        kept = ranges(starts, lengths)
        images = images and images.within(kept)
        keys = keyed(ids[kept], images.placed) if images else ids[kept]
        places = np.flatnonzero(targets[kept] != IGNORE)
        tree = fold(keys, offsets_of(lengths)[:-1], lengths)
        return cls(ids[kept], *select((1, len(kept)), targets[kept], places, tree), kept[places], images)

    @property
    def digests(self) -> set[str]:
        return {image.file.digest for image in self.images.placed} if self.images else set()

    @classmethod
    def filler(cls) -> Self:
        """Return a micro-batch that scores nothing. It keeps every weight in the graph, and the ranks in lockstep."""
        ids, places = np.zeros(2, np.int64), np.zeros(0, np.int64)
        made = cls.of(ids, ids, np.array([0]), np.array([2]))
        return made._replace(selection=made.selection._replace(places=places, slots=places), places=places)

    @classmethod
    def synthetic(cls, tokens: int, sequences: int = 1, trained_share: float = 1.0) -> Self:
        """Return a micro-batch of this many tokens, whose sequences share their first token."""
        lengths = tokens // sequences + np.minimum(np.arange(sequences), 1)
        ids = np.concatenate([[0, *np.arange(index + 1, index + size) % 50 + 1] for index, size in enumerate(lengths)])
        targets = np.where(np.arange(len(ids)) >= int((1 - trained_share) * (len(ids) - 1)), ids, IGNORE)
        return cls.of(ids, targets, offsets_of(lengths)[:-1], lengths)

    def weights(self, place_weights: np.ndarray) -> np.ndarray:
        """Add up, for each target, the loss weights of the places that share it."""
        return np.bincount(self.selection.slots, place_weights[self.places], len(self.targets))


@dataclass(frozen=True)
class Sequences:
    """The sequences come in the prefix tree's depth-first order, and each ends at its last trained token."""

    ids: np.ndarray  # of the batches, flattened and joined
    targets: np.ndarray  # for each of those places
    starts: np.ndarray
    lengths: np.ndarray
    shared: np.ndarray  # the length of the prefix shared with the previous sequence
    images: BatchImages | None

    @classmethod
    def of(cls, batches: Sequence[ModelInputs]) -> Self | None:
        """Return None unless each batch is plain: ids and labels, padded on the right or packed."""
        ids, targets, starts, lengths, batch_images = [], [], [], [], []
        size = 0
        for batch in map(without_token_columns, batches):
            if IMAGES in batch:
                batch_images.append((size, batch.pop(IMAGES)))
            if unfoldable_inputs(batch) or not {"input_ids", "labels"} <= batch.keys():
                return None
            if (found := sequences_of(batch["input_ids"], batch)) is None:
                return None
            ids.append(batch["input_ids"].cpu().numpy().ravel())
            targets.append(targets_of(batch["labels"]))
            lengths.append(lengths_through(np.flatnonzero(targets[-1] != IGNORE), found[0]))
            if (lengths[-1] > found[1]).any():
                return None
            starts.append(found[0] + size)
            size += len(ids[-1])
        flat, firsts, sizes = map(np.concatenate, (ids, starts, lengths))
        firsts, sizes = firsts[sizes > 0], sizes[sizes > 0]
        images = BatchImages.joined(batch_images) if batch_images else None
        return cls.in_order(flat, np.concatenate(targets), firsts, sizes, images)

    @classmethod
    def in_order(
        cls, ids: np.ndarray, targets: np.ndarray, starts: np.ndarray, lengths: np.ndarray, images: BatchImages | None
    ) -> Self:
        order, shared = shared_prefixes(_keys_of(ids, starts, lengths, images))
        return cls(ids, targets, starts[order], lengths[order], np.array(shared, np.int64), images)

    @property
    def keys(self) -> list[np.ndarray]:
        """Return each sequence's ids, in which different images differ."""
        return _keys_of(self.ids, self.starts, self.lengths, self.images)

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def micro_batch(self, span: slice) -> MicroBatch:
        if not self.starts[span].size:
            return MicroBatch.filler()
        return MicroBatch.of(self.ids, self.targets, self.starts[span], self.lengths[span], self.images)


def _keys_of(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray, images: BatchImages | None) -> list[np.ndarray]:
    keys = keyed(ids, images.placed if images else ())
    return [keys[start : start + length] for start, length in zip(starts, lengths, strict=True)]


class Cut(NamedTuple):
    span: slice  # of the sequences
    size: int  # in tokens, including the memory that its shared prefixes take again


def cut(
    lengths: np.ndarray, shared: np.ndarray, extra: np.ndarray, cost: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> list[Cut]:
    """Split sequences in depth-first order into the micro-batches of least total cost.

    A micro-batch computes its first sequence whole, and of each later one what isn't `shared`. Its size is those
    tokens plus the later sequences' `extra`. `cost(tokens, size)` is infinite for what doesn't fit, and finite for a
    single sequence.

        A B C D            one micro-batch of 9 tokens; or, with room for 6, a cut where nothing is shared:
        A B X Y    ->      A B C D X Y  |  P Q R
        P Q R

    >>> fits = lambda tokens, size: np.where(size <= 6, tokens + 1, np.inf)
    >>> [size for _, size in cut(np.array([4, 4, 3]), np.array([0, 2, 0]), np.zeros(3), fits)]
    [6, 3]
    """
    new = offsets_of(lengths - shared)
    more = np.append(0, np.cumsum(extra))
    best = np.zeros(len(lengths) + 1)
    cuts = [Cut(slice(0, 0), 0)]
    for end in range(1, len(lengths) + 1):
        tokens = lengths[:end] + new[end] - new[1 : end + 1]  # of the micro-batch that starts at each sequence
        sizes = np.ceil(tokens + more[end] - more[1 : end + 1])
        totals = best[:end] + cost(tokens, sizes)
        start = int(totals.argmin())
        best[end] = totals[start]
        cuts.append(Cut(slice(start, end), int(sizes[start])))
    chosen = [cuts[-1]]
    while chosen[-1].span.start:
        chosen.append(cuts[chosen[-1].span.start])
    return chosen[::-1]


@dataclass(frozen=True)
class Splitter:
    """This chooses the fastest split into micro-batches that fit in memory."""

    enough: int  # tokens that saturate the device. A larger micro-batch would take more memory and be no faster.
    overhead: int  # of a micro-batch, in tokens
    has_recurrence: bool = False

    @classmethod
    def on(cls, device_type: str, *, has_recurrence: bool) -> "Splitter":
        return cls(*((1024, 64) if device_type == "cpu" else (16384, 512)), has_recurrence)

    def largest(self, longest: int) -> int:
        """Allow twice the longest sequence, so that a long prefix is never most of a micro-batch."""
        return max(self.enough, 2 * longest)

    def extra(self, lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Return the memory, in tokens, that each sequence's shared prefix takes again.

        A recurrent layer recomputes it. Attention copies its keys and values, once for a block of short segments.
        """
        unshared = lengths - shared
        return shared * (unshared > 0) if self.has_recurrence else 0.2 * shared * np.minimum(unshared / 96, 1)

    def size_of(self, sequences: Sequences) -> int:
        """Return the size of a single micro-batch of all the sequences."""
        lengths, shared = sequences.lengths, sequences.shared
        return int((lengths - shared).sum() + self.extra(lengths, shared).sum()) + 1

    def cuts(self, sequences: Sequences, capacities: dict[CheckpointLevel, int]) -> list[Cut]:
        def cost(tokens: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            fits = [sizes <= capacity for capacity in capacities.values()]
            slowdown = np.select(fits, [level.slowdown for level in capacities], np.inf)
            return np.where(tokens <= largest, tokens * slowdown + self.overhead, np.inf)

        largest = self.largest(sequences.longest)
        return cut(sequences.lengths, sequences.shared, self.extra(sequences.lengths, sequences.shared), cost)

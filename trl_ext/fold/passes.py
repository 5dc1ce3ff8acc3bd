"""The documents of several batches as one tree, and that tree cut into passes. All of it is done on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from trl_ext.core import IGNORE, IMAGES, ModelInputs, offsets_of, ranges, shared_prefixes, without_token_columns
from trl_ext.fold.hooks import Selection, documents_of, select, targets_of, unfoldable_inputs
from trl_ext.fold.tree import fold, lengths_through
from trl_ext.images import BatchImages, keyed


class Pass(NamedTuple):
    ids: np.ndarray  # its documents, one after another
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
        places, tree = np.flatnonzero(targets[kept] != IGNORE), fold(keys, offsets_of(lengths)[:-1], lengths)
        return cls(ids[kept], *select((1, len(kept)), targets[kept], places, tree), kept[places], images)

    @property
    def digests(self) -> set[str]:
        return {image.file.digest for image in self.images.placed} if self.images else set()

    @classmethod
    def filler(cls) -> Self:
        """Return a pass that scores no place. It keeps every weight in the graph, and a rank in step with others."""
        ids, places = np.zeros(2, np.int64), np.zeros(0, np.int64)
        made = cls.of(ids, ids, np.array([0]), np.array([2]))
        return made._replace(selection=made.selection._replace(places=places, slots=places), places=places)

    @classmethod
    def made_up(cls, tokens: int, documents: int = 1, trained_share: float = 1.0) -> Self:
        """Return a pass of this many nodes, whose documents share their first."""
        lengths = tokens // documents + np.minimum(np.arange(documents), 1)
        ids = np.concatenate([[0, *np.arange(index + 1, index + size) % 50 + 1] for index, size in enumerate(lengths)])
        targets = np.where(np.arange(len(ids)) >= int((1 - trained_share) * (len(ids) - 1)), ids, IGNORE)
        return cls.of(ids, targets, offsets_of(lengths)[:-1], lengths)

    def weights(self, of_places: np.ndarray) -> np.ndarray:
        """Add up, for each target, the weights of the places that share it."""
        return np.bincount(self.selection.slots, of_places[self.places], len(self.targets))


@dataclass(frozen=True)
class Documents:
    """In the tree's depth-first order, each through its last trained token."""

    ids: np.ndarray  # of the batches, flattened and joined
    targets: np.ndarray  # for each of those places
    starts: np.ndarray
    lengths: np.ndarray
    shared: np.ndarray  # with the document before
    images: BatchImages | None

    @classmethod
    def of(cls, batches: Sequence[ModelInputs]) -> Self | None:
        """Return None unless each batch is plain: ids and labels, padded on the right or packed."""
        ids, targets, starts, lengths, size = [], [], [], [], 0
        of_batches = []
        for batch in map(without_token_columns, batches):
            if IMAGES in batch:
                of_batches.append((size, batch.pop(IMAGES)))
            if unfoldable_inputs(batch) or not {"input_ids", "labels"} <= batch.keys():
                return None
            if (found := documents_of(batch["input_ids"], batch)) is None:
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
        images = BatchImages.joined(of_batches) if of_batches else None
        keys = keyed(flat, images.placed) if images else flat
        order, shared = shared_prefixes([keys[at : at + n] for at, n in zip(firsts, sizes, strict=True)])
        return cls(flat, np.concatenate(targets), firsts[order], sizes[order], np.array(shared, np.int64), images)

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def pass_of(self, span: slice) -> Pass:
        starts, lengths = self.starts[span], self.lengths[span]
        return Pass.of(self.ids, self.targets, starts, lengths, self.images) if len(starts) else Pass.filler()


class Cut(NamedTuple):
    span: slice  # of the documents
    size: int  # in tokens, with what its shared prefixes take of memory


def cut(
    lengths: np.ndarray, shared: np.ndarray, extra: np.ndarray, cost: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> list[Cut]:
    """Cut documents in depth-first order into the passes of least total cost.

    A pass computes its first document whole, and of each further one what isn't `shared`. Its size is those tokens
    and the further documents' `extra`. `cost(tokens, size)` is infinite for what doesn't fit, and finite for a
    document alone.

        A B C D            one pass of 9 tokens; or, in passes of up to 6, a cut where nothing is shared:
        A B X Y    ->      A B C D X Y  |  P Q R
        P Q R

    >>> fits = lambda tokens, size: np.where(size <= 6, tokens + 1, np.inf)
    >>> [size for _, size in cut(np.array([4, 4, 3]), np.array([0, 2, 0]), np.zeros(3), fits)]
    [6, 3]
    """
    new, more = offsets_of(lengths - shared), np.append(0, np.cumsum(extra))
    best, cuts = np.zeros(len(lengths) + 1), [Cut(slice(0, 0), 0)]
    for end in range(1, len(lengths) + 1):
        tokens = lengths[:end] + new[end] - new[1 : end + 1]  # of the pass that starts at each document
        sizes = np.ceil(tokens + more[end] - more[1 : end + 1])
        totals = best[:end] + cost(tokens, sizes)
        start = int(totals.argmin())
        best[end] = totals[start]
        cuts.append(Cut(slice(start, end), int(sizes[start])))
    chosen = [cuts[-1]]
    while chosen[-1].span.start:
        chosen.append(cuts[chosen[-1].span.start])
    return chosen[::-1]

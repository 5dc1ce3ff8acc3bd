"""Lay a batch's sequences out as a prefix tree, in which a shared prefix appears once. It runs on the host."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from trl_ext.core import offsets_of, ranges, shared_prefixes

T = TypeVar("T")
Bidirectional = Literal["in all layers", "within a window"]  # where an image's tokens all see each other


@dataclass(eq=False)
class Tree:
    """Nodes are tokens, numbered depth first. A segment is the part of a sequence that no earlier sequence has."""

    token_at: np.ndarray  # for each node, a place in the flattened batch that holds its token
    node_at: np.ndarray  # for each place in the batch, its node
    paths: list[np.ndarray]  # for each segment, the nodes of its whole sequence
    shared: list[int]  # for each segment, how many of those come before it
    spans: np.ndarray | None = None  # for each node, the number of its span of bidirectional attention, or 0
    bidirectional: Bidirectional | None = None
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def segment_lengths(self) -> list[int]:
        return [len(path) - shared for path, shared in zip(self.paths, self.shared, strict=True)]

    @cached_property
    def positions(self) -> np.ndarray:
        return ranges(np.array(self.shared), np.array(self.segment_lengths))

    def with_spans(self, is_inside: np.ndarray, bidirectional: Bidirectional) -> "Tree":
        """Give each stretch of these nodes bidirectional attention. No stretch may be shared only in part."""
        starts_segment = np.isin(np.arange(len(is_inside)), offsets_of(self.segment_lengths))
        begins = is_inside & (np.diff(is_inside, prepend=False) | starts_segment)
        return Tree(self.token_at, self.node_at, self.paths, self.shared, np.cumsum(begins) * is_inside, bidirectional)

    def spans_under(self, window: int | None) -> np.ndarray | None:
        return self.spans if window or self.bidirectional == "in all layers" else None

    def cached(self, derive: Callable[..., T], *arguments: Hashable) -> T:
        """Return `derive(self, *arguments)`, computed for the first layer that asks and kept for the others."""
        if (derive, arguments) not in self._derived:
            self._derived[derive, arguments] = derive(self, *arguments)
        return self._derived[derive, arguments]


def fold(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Tree:
    """Lay out the sequences `ids[start : start + length]`, of which at least one isn't empty.

        A B C D          tokens     A B C D   X Y
        A B X Y    ->    positions  0 1 2 3   2 3

    >>> tree = fold(np.array([1, 2, 3, 4, 1, 2, 8, 9]), np.array([0, 4]), np.array([4, 4]))
    >>> tree.node_at.tolist(), tree.positions.tolist()
    ([0, 1, 2, 3, 0, 1, 4, 5], [0, 1, 2, 3, 2, 3])
    """
    sequences = [ids[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    node_at = np.full(len(ids), -1)
    path, size = np.zeros(0, np.int64), 0
    token_at, paths, ancestors = [], [], []
    for index, shared in zip(*shared_prefixes(sequences), strict=True):
        start, length = starts[index], lengths[index]
        path = np.concatenate([path[:shared], np.arange(size, size + length - shared)])
        node_at[start : start + length] = path
        if length > shared:  # else the sequence repeats another
            token_at.append(np.arange(start + shared, start + length))
            paths.append(path)
            ancestors.append(shared)
            size += length - shared
    return Tree(np.concatenate(token_at), node_at, paths, ancestors)


def side_by_side(lengths: np.ndarray) -> Tree:
    """Return the tree of plain packing: every token stays in its place, and no sequence has a shared prefix."""
    places = np.arange(lengths.sum())
    return Tree(places, places, np.split(places, np.cumsum(lengths)[:-1]), [0] * len(lengths))


def sequences_in(
    shape: tuple[int, int], mask: np.ndarray | None, positions: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the start in the flattened batch and the length of each sequence, or None if the batch isn't that plain.

    As in transformers, positions that restart at 0 separate sequences only where there is no attention mask.
    """
    rows, seq_len = shape
    if mask is None and positions is not None:
        positions = np.broadcast_to(positions, shape)
        starts = np.flatnonzero(positions == 0)
        lengths = np.diff(starts, append=rows * seq_len)
        counts_up = not positions[:, 0].any() and np.array_equal(positions.ravel(), ranges(0 * starts, lengths))
        return (starts, lengths) if counts_up else None
    is_real = np.ones(shape, bool) if mask is None else mask != 0
    is_right_padded = np.array_equal(is_real, np.arange(seq_len) < is_real.sum(1, keepdims=True))
    if not is_right_padded or (positions is not None and (is_real & (positions != np.arange(seq_len))).any()):
        return None
    return np.arange(rows) * seq_len, is_real.sum(1)


def lengths_through(places: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return each sequence's length up to its last entry in `places`. What follows can't change the loss.

    >>> lengths_through(np.array([1, 2, 9]), np.array([0, 5, 8])).tolist()
    [3, 0, 2]
    """
    owners, lengths = np.searchsorted(starts, places, side="right") - 1, np.zeros_like(starts)
    np.maximum.at(lengths, owners, places - starts[owners] + 1)
    return lengths

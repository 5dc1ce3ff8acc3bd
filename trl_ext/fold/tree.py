"""A batch's documents as a tree, in which a shared prefix appears once. All of it is done on the host."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from trl_ext.core import offsets_of, ranges, shared_prefixes

T = TypeVar("T")
BothWays = Literal["in all layers", "within a window"]  # where an image's tokens all see each other


@dataclass(eq=False)
class Tree:
    """Nodes are tokens, numbered depth first. A run is the part of a document that no earlier document has."""

    token_at: np.ndarray  # for each node, a place in the flattened batch that holds its token
    node_at: np.ndarray  # for each place in the batch, its node
    paths: list[np.ndarray]  # for each run, the nodes of its whole document
    shared: list[int]  # for each run, how many of those come before it
    spans: np.ndarray | None = None  # for each node, the number of its span that attends `both_ways`, or 0
    both_ways: BothWays | None = None
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def run_lengths(self) -> list[int]:
        return [len(path) - shared for path, shared in zip(self.paths, self.shared, strict=True)]

    @cached_property
    def positions(self) -> np.ndarray:
        return ranges(np.array(self.shared), np.array(self.run_lengths))

    def with_spans(self, is_inside: np.ndarray, both_ways: BothWays) -> "Tree":
        """Let each stretch of these nodes attend both ways. None may be shared in part."""
        begins = is_inside & (
            np.diff(is_inside, prepend=False) | np.isin(np.arange(len(is_inside)), offsets_of(self.run_lengths))
        )
        return Tree(self.token_at, self.node_at, self.paths, self.shared, np.cumsum(begins) * is_inside, both_ways)

    def spans_under(self, window: int | None) -> np.ndarray | None:
        return self.spans if window or self.both_ways == "in all layers" else None

    def once(self, derive: Callable[..., T], *arguments: Hashable) -> T:
        """Return `derive(self, *arguments)`, computed for the first layer that asks and kept for the others."""
        if (derive, arguments) not in self._derived:
            self._derived[derive, arguments] = derive(self, *arguments)
        return self._derived[derive, arguments]


def fold(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Tree:
    """Lay out the documents `ids[start : start + length]`, of which at least one isn't empty.

        A B C D          tokens     A B C D   X Y
        A B X Y    ->    positions  0 1 2 3   2 3

    >>> tree = fold(np.array([1, 2, 3, 4, 1, 2, 8, 9]), np.array([0, 4]), np.array([4, 4]))
    >>> tree.node_at.tolist(), tree.positions.tolist()
    ([0, 1, 2, 3, 0, 1, 4, 5], [0, 1, 2, 3, 2, 3])
    """
    documents = [ids[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    node_at, path, size = np.full(len(ids), -1), np.zeros(0, np.int64), 0
    token_at, paths, ancestors = [], [], []
    for index, shared in zip(*shared_prefixes(documents), strict=True):
        start, length = starts[index], lengths[index]
        path = np.concatenate([path[:shared], np.arange(size, size + length - shared)])
        node_at[start : start + length] = path
        if length > shared:  # else the document repeats another
            token_at.append(np.arange(start + shared, start + length))
            paths.append(path)
            ancestors.append(shared)
            size += length - shared
    return Tree(np.concatenate(token_at), node_at, paths, ancestors)


def side_by_side(lengths: np.ndarray) -> Tree:
    """Plain packing: every token stays in its place, and no document has ancestors."""
    places = np.arange(lengths.sum())
    return Tree(places, places, np.split(places, np.cumsum(lengths)[:-1]), [0] * len(lengths))


def documents_in(
    shape: tuple[int, int], mask: np.ndarray | None, positions: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the start in the flattened batch and the length of each document, or None if the batch isn't that plain.

    As in transformers, positions that start again part documents only where there is no attention mask.
    """
    rows, width = shape
    if mask is None and positions is not None:
        positions = np.broadcast_to(positions, shape)
        starts = np.flatnonzero(positions == 0)
        lengths = np.diff(starts, append=rows * width)
        counts_up = not positions[:, 0].any() and np.array_equal(positions.ravel(), ranges(0 * starts, lengths))
        return (starts, lengths) if counts_up else None
    is_real = np.ones(shape, bool) if mask is None else mask != 0
    is_right_padded = np.array_equal(is_real, np.arange(width) < is_real.sum(1, keepdims=True))
    if not is_right_padded or (positions is not None and (is_real & (positions != np.arange(width))).any()):
        return None
    return np.arange(rows) * width, is_real.sum(1)


def lengths_through(places: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return how much of each document it takes to reach its last one of `places`. What follows can't change the loss.

    >>> lengths_through(np.array([1, 2, 9]), np.array([0, 5, 8])).tolist()
    [3, 0, 2]
    """
    owners, lengths = np.searchsorted(starts, places, side="right") - 1, np.zeros_like(starts)
    np.maximum.at(lengths, owners, places - starts[owners] + 1)
    return lengths

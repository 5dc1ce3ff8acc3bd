"""Store rows of unequal length as one flat array and its offsets."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike


def offsets_of(lengths: ArrayLike) -> np.ndarray:
    """Return where each row starts, and where the last ends.

    >>> offsets_of([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    sizes = np.asarray(lengths, np.int64)
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + length)` for each start and length.

    >>> ranges(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def cut_into_pieces(lengths: np.ndarray, limit: int | np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, start and length of each piece of at most `limit`, which may differ by row.

    >>> [part.tolist() for part in cut_into_pieces(np.array([5, 2]), 4)]
    [[0, 0, 1], [0, 4, 0], [4, 1, 2]]
    """
    counts = -(-lengths // limit)
    rows = np.repeat(np.arange(len(lengths)), counts)
    limits = np.broadcast_to(limit, len(lengths))[rows]
    starts = ranges(np.zeros_like(counts), counts) * limits
    return rows, starts, np.minimum(lengths[rows] - starts, limits)


def join_slices(values: pa.Array, starts: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """Concatenate `values[start:start + length]`. A list view copies whole slices, where `take` goes value by value."""
    return pa.LargeListViewArray.from_arrays(starts, lengths, values).flatten()


def list_array(values: pa.Array | np.ndarray, offsets: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def shared_prefixes(documents: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """Return an order that groups documents by prefix, and how many tokens each shares with the one before it.

    >>> shared_prefixes([np.array([1, 2, 3]), np.array([4]), np.array([1, 2, 5])])
    ([0, 2, 1], [0, 2, 0])
    """
    order = sorted(range(len(documents)), key=lambda index: documents[index].tobytes())
    shared = [0] * len(order)
    for rank, (before, after) in enumerate(pairwise(documents[index] for index in order), start=1):
        differs = before[: len(after)] != after[: len(before)]
        shared[rank] = int(differs.argmax()) if differs.any() else len(differs)
    return order, shared

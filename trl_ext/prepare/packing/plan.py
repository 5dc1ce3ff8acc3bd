"""Assign rows to packs, from their lengths alone."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from trl_ext.core import PACKING_STRATEGIES, cut_into_pieces, offsets_of, ranges
from trl_ext.errors import require_choice, require_positive


@dataclass(frozen=True, eq=False)
class PackPlan:
    """The pieces of rows that each pack contains. Pack `p` has the pieces `offsets[p]:offsets[p + 1]`.

    Piece `i` is `lengths[i]` tokens of row `rows[i]`, from `starts[i]` on.
    """

    rows: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[list[int]]:
        for start, end in zip(self.offsets[:-1], self.offsets[1:], strict=True):
            yield self.rows[start:end].tolist()

    def tolist(self) -> list[list[int]]:
        return list(self)


def pack_sizes(plan: PackPlan) -> np.ndarray:
    return np.diff(offsets_of(plan.lengths)[plan.offsets])


def select_packs(plan: PackPlan, packs: np.ndarray) -> PackPlan:
    counts = plan.offsets[packs + 1] - plan.offsets[packs]
    pieces = ranges(plan.offsets[packs], counts)
    return PackPlan(plan.rows[pieces], plan.starts[pieces], plan.lengths[pieces], offsets_of(counts))


def plan_packs(lengths: ArrayLike, seq_length: int, strategy: str = "bfd") -> PackPlan:
    """Assign rows to packs of at most `seq_length` tokens.

    `bfd` and `sequential` truncate an overlong row; `bfd_split` and `wrapped` spread it over several packs. An empty
    row goes in no pack.

    >>> plan_packs([3, 2, 1, 2], 4).tolist()
    [[0, 2], [1, 3]]
    >>> plan_packs([3, 2, 1, 2], 4, "sequential").tolist()
    [[0], [1, 2], [3]]
    """
    require_choice("strategy", strategy, PACKING_STRATEGIES)
    require_positive("seq_length", seq_length)
    if PACKING_STRATEGIES[strategy].shares:
        raise ValueError(f"strategy={strategy!r} needs the tokens, not only their lengths. Use pack_dataset.")
    sizes = np.asarray(lengths)
    if sizes.ndim != 1 or (sizes.size and (sizes.dtype.kind not in "iu" or sizes.min() < 0)):
        raise ValueError("lengths must be a flat sequence of whole numbers, none negative: one token count per row.")
    sizes = sizes.astype(np.int64, copy=False)
    rules = PACKING_STRATEGIES[strategy]
    if not rules.isolates:
        return _wrap(sizes, seq_length)
    if rules.splits:
        rows, starts, sizes = cut_into_pieces(sizes, seq_length)
        order, ordered_sizes, offsets = _best_fit_decreasing(sizes, seq_length)
        return PackPlan(rows[order], starts[order], ordered_sizes, offsets)
    place = _next_fit if rules.fills_in_order else _best_fit_decreasing
    order, ordered_sizes, offsets = place(np.minimum(sizes, seq_length), seq_length)
    return PackPlan(order, np.zeros(len(order), np.int64), ordered_sizes, offsets)


def _wrap(sizes: np.ndarray, capacity: int) -> PackPlan:
    row_edges = offsets_of(sizes)
    pack_edges = np.append(np.arange(0, row_edges[-1], capacity), row_edges[-1])
    edges = np.union1d(row_edges, pack_edges)
    rows = np.searchsorted(row_edges, edges[:-1], side="right") - 1
    return PackPlan(rows, edges[:-1] - row_edges[rows], np.diff(edges), np.searchsorted(edges, pack_edges))


def _next_fit(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    order = np.flatnonzero(sizes)
    edges = offsets_of(sizes[order])
    first_left_out = np.searchsorted(edges, edges + capacity, side="right") - 1
    offsets = [0]
    while offsets[-1] < len(order):
        offsets.append(int(first_left_out[offsets[-1]]))
    return order, sizes[order], np.array(offsets)


def _best_fit_decreasing(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    longest = int(sizes.max(initial=0))
    # NumPy radix-sorts 16-bit keys, several times faster than wider ones.
    keys = (longest - sizes).astype(np.uint16 if longest < 1 << 16 else np.int64)
    histogram = np.bincount(sizes)
    distinct = np.flatnonzero(histogram[1:])[::-1] + 1
    by_size = np.argsort(keys, kind="stable")[: histogram[distinct].sum()]

    packs = _OpenPacks(capacity)
    for size, count in zip(distinct.tolist(), histogram[distinct].tolist(), strict=True):
        packs.place(size, count)

    first, width, held, each = np.array(packs.moves, np.int64).reshape(-1, 4).T
    pack, taken = ranges(first, width), np.repeat(each, width)
    offsets = offsets_of(np.bincount(pack, taken, packs.opened).astype(np.int64))
    order = np.empty_like(by_size)
    order[ranges(offsets[pack] + np.repeat(held, width), taken)] = by_size
    return order, sizes[order], offsets


class _OpenPacks:
    """Best fit on a histogram. Neighbouring packs with the same history move as one block."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.opened = 0
        self.rooms: list[int] = []  # the distinct amounts of free room, ascending
        self.blocks: dict[int, deque[tuple[int, int, int]]] = {}  # room -> (first pack, packs, rows in each)
        self.moves: list[tuple[int, int, int, int]] = []  # (first pack, packs, rows held before, rows added to each)

    def place(self, size: int, count: int) -> None:
        while count:
            at = bisect_left(self.rooms, size)
            fits_in_open_pack = at < len(self.rooms)
            room = self.rooms[at] if fits_in_open_pack else self.capacity
            # A pack that took one row is the best fit for the next of that size too, until it is full.
            each = min(room // size, count)
            width = count // each
            if fits_in_open_pack:
                first, available, held = self.blocks[room].popleft()
                width = min(width, available)
                if width < available:
                    self.blocks[room].appendleft((first + width, available - width, held))
                elif not self.blocks[room]:
                    del self.blocks[room], self.rooms[at]
            else:
                first, held = self.opened, 0
                self.opened += width
            self.moves.append((first, width, held, each))
            count -= width * each
            if left := room - each * size:
                if left not in self.blocks:
                    self.blocks[left] = deque()
                    insort(self.rooms, left)
                self.blocks[left].append((first, width, held + each))

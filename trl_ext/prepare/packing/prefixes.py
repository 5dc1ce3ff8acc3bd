"""Assign rows to packs in which a shared prefix is computed once."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from trl_ext.core import offsets_of, shared_prefixes
from trl_ext.prepare.packing.plan import PackPlan, plan_packs

# A pack is stored and collated with each prefix repeated, so all its tokens are bounded, at this multiple of its size.
MAX_EXPANSION = 64

_Group = tuple[int, list[int]]  # its distinct tokens, and its rows


def distinct_tokens(documents: Sequence[np.ndarray]) -> int:
    """Count the tokens, with each shared prefix counted once.

    >>> distinct_tokens([np.array([1, 2, 3]), np.array([1, 2, 5, 6])])
    5
    """
    return sum(map(len, documents)) - sum(shared_prefixes(documents)[1])


def plan_by_prefixes(rows: Sequence[np.ndarray], capacity: int) -> PackPlan:
    """Pack by best-fit decreasing at each branch of the prefix tree, from the leaves up, so closest rows join first.

    >>> plan_by_prefixes([np.array(row) for row in ([1, 2, 3], [7, 8, 9], [1, 2, 4], [7, 8, 5])], 4).tolist()
    [[0, 2], [3, 1]]
    """
    rows = [row[:capacity] for row in rows]
    order, shared = shared_prefixes(rows)
    branches: list[tuple[int, list[_Group]]] = [(0, [])]  # those on the way to the latest row, each with its depth
    for row, with_next in zip(order, [*shared[1:], 0], strict=False):
        groups = [(len(rows[row]), [row])] if len(rows[row]) else []
        while branches[-1][0] > with_next:
            depth, earlier = branches.pop()
            groups = _joined(earlier + groups, depth, capacity)
        if branches[-1][0] < with_next:
            branches.append((with_next, []))
        branches[-1][1].extend(groups)
    lengths = np.array([len(row) for row in rows], np.int64)
    packs = [
        [members[index] for index in part]
        for _, members in _joined(branches[0][1], 0, capacity)
        for part in _within(lengths[members], MAX_EXPANSION * capacity)
    ]
    placed = np.fromiter(chain.from_iterable(packs), np.int64)
    return PackPlan(placed, np.zeros_like(placed), lengths[placed], offsets_of(list(map(len, packs))))


def _joined(groups: list[_Group], depth: int, capacity: int) -> list[_Group]:
    """Merge groups that share their first `depth` tokens into as few as fit."""
    beyond = [size - depth for size, _ in groups]
    if sum(beyond) <= capacity - depth:
        packs = [list(range(len(groups)))] if groups else []
    else:
        packs = plan_packs(beyond, capacity - depth).tolist()
        packs[0] += [index for index, size in enumerate(beyond) if not size]  # rows that end at the branch
    return [(depth + sum(beyond[i] for i in pack), [row for i in pack for row in groups[i][1]]) for pack in packs]


def _within(lengths: np.ndarray, limit: int) -> Iterable[Iterable[int]]:
    return [range(len(lengths))] if lengths.sum() <= limit else plan_packs(lengths, limit, "sequential")

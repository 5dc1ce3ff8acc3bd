"""Deal an optimizer step's sequences to the ranks, so that the busiest computes as few tokens as possible.

A rank computes the prefix tree of its sequences. So a sequence costs it only what follows the longest prefix that it
has already. The sequences come in depth-first order, with the length that each shares with the one before it.
"""

import numpy as np

from trl_ext.core import offsets_of

_EVEN_ENOUGH = 1.005  # the busiest rank's load over the least that is possible
_MOST_SEARCHED = 2048  # sequences, as the search compares each with every other
_MOST_SWAPS_PER_RANK = 8


def deal(lengths: np.ndarray, shared: np.ndarray, given: np.ndarray, ranks: int) -> np.ndarray:
    """Return each sequence's rank. That is the `given` one, unless another deal is better.

    >>> lengths, shared = np.array([9, 8, 5, 4]), np.zeros(4, int)
    >>> loads_of(lengths, shared, deal(lengths, shared, np.array([0, 0, 1, 1]), 2), 2).tolist()
    [13, 13]
    """

    def cost(owners: np.ndarray) -> tuple[int, int]:
        loads = loads_of(lengths, shared, owners, ranks)
        return loads.max(), loads.sum()

    enough = _EVEN_ENOUGH * max(lengths.max(initial=0), (lengths - shared).sum() / ranks)
    if cost(given)[0] <= enough:
        return given
    deals = [given, _in_stretches(lengths, shared, ranks)]
    if cost(deals[-1])[0] > enough and len(lengths) <= _MOST_SEARCHED:
        common = _common_lengths(shared)
        starts = (*deals, _longest_first(lengths, common, ranks))
        deals += [_Search(lengths, shared, common, start, ranks).improved(enough) for start in starts]
    return min(deals, key=cost)


def loads_of(lengths: np.ndarray, shared: np.ndarray, owners: np.ndarray, ranks: int) -> np.ndarray:
    """Return the tokens of each rank's prefix tree."""
    members = (np.flatnonzero(owners == rank) for rank in range(ranks))
    return np.array([_load_of(lengths, shared, own) for own in members])


def _load_of(lengths: np.ndarray, shared: np.ndarray, members: np.ndarray) -> int:
    """Two sequences share the least of what the neighbours between them do."""
    with_the_next = np.minimum.reduceat(np.append(shared, 0), members + 1)[:-1] if len(members) else members
    return int(lengths[members].sum() - with_the_next.sum())


def _in_stretches(lengths: np.ndarray, shared: np.ndarray, ranks: int) -> np.ndarray:
    """Give each rank neighbours, which share the most. With many sequences that is nearly even."""
    new = offsets_of(lengths - shared)

    def ends_within(most: int) -> list[int]:
        ends = [0]
        while len(ends) <= ranks and (start := ends[-1]) < len(lengths):
            ends.append(int(np.searchsorted(new, new[start + 1] + most - lengths[start], side="right")) - 1)
        return ends

    low, high = int(lengths.max()), int(new[-1])
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if ends_within(middle)[-1] == len(lengths) else (middle + 1, high)
    sizes = np.diff(ends_within(low))
    return np.repeat(np.arange(len(sizes)), sizes)


def _common_lengths(shared: np.ndarray) -> np.ndarray:
    """Return what each sequence shares with each other one, and 0 for itself."""
    common = np.zeros((len(shared), len(shared)), np.int32)
    for first in range(len(shared) - 1):
        common[first, first + 1 :] = np.minimum.accumulate(shared[first + 1 :])
    return common + common.T


def _longest_first(lengths: np.ndarray, common: np.ndarray, ranks: int) -> np.ndarray:
    owners, loads = np.zeros_like(lengths), np.zeros(ranks, np.int64)
    had = np.zeros((ranks, len(lengths)), np.int32)  # of each sequence, by each rank
    for index in np.argsort(-lengths, kind="stable"):
        with_it = loads + lengths[index] - had[:, index]
        owners[index] = rank = with_it.argmin()
        loads[rank] = with_it[rank]
        np.maximum(had[rank], common[index], out=had[rank])
    return owners


class _Search:
    """Improves a deal one move or swap at a time."""

    def __init__(
        self, lengths: np.ndarray, shared: np.ndarray, common: np.ndarray, owners: np.ndarray, ranks: int
    ) -> None:
        self.lengths, self.shared, self.common, self.owners = lengths, shared, common, owners.copy()
        self.loads = np.zeros(ranks, np.int64)
        # For each rank and sequence: the most that it shares with another of the rank's, and the second most.
        self.most, self.second = np.zeros((2, ranks, len(lengths)), np.int32)
        for rank in range(ranks):
            self._update(rank)

    def improved(self, enough: float) -> np.ndarray:
        for _ in range(_MOST_SWAPS_PER_RANK * len(self.loads)):
            if not ((self.loads.max() > enough and self._relieve_the_busiest()) or self._rejoin_a_prefix()):
                break
        return self.owners

    def _update(self, rank: int) -> None:
        members = np.flatnonzero(self.owners == rank)
        shares = np.pad(self.common[members], ((2, 0), (0, 0)))
        self.second[rank], self.most[rank] = np.partition(shares, -2, axis=0)[-2:]
        self.loads[rank] = _load_of(self.lengths, self.shared, members)

    def _give(self, indices: list[int], ranks: list[int]) -> None:
        changed = {*self.owners[indices], *ranks}
        self.owners[indices] = ranks
        for rank in changed:
            self._update(rank)

    @property
    def _own_costs(self) -> np.ndarray:
        return self.lengths - self.most[self.owners, np.arange(len(self.lengths))]

    def _relieve_the_busiest(self) -> bool:
        """Make the move or the swap that leaves its two ranks least busy, if both are then below today's most."""
        lengths, owners, busiest = self.lengths, self.owners, int(self.loads.argmax())
        own = np.flatnonzero(owners == busiest)
        without = self.loads[owners] - self._own_costs  # the load of each sequence's rank
        moves = np.maximum(without[own, None], self.loads + lengths[own, None] - self.most[:, own].T)
        common, theirs = self.common[own], np.ix_(owners, own)
        had_here = np.where(common == self.most[busiest], self.second[busiest], self.most[busiest])
        had_there = np.where(common == self.most[theirs].T, self.second[theirs].T, self.most[theirs].T)
        swaps = np.maximum(without[own, None] + lengths - had_here, without + lengths[own, None] - had_there)
        swaps[:, own] = self.loads[busiest]
        if min(moves.min(), swaps.min()) >= self.loads[busiest]:
            return False
        if moves.min() <= swaps.min():
            at, rank = np.unravel_index(moves.argmin(), moves.shape)
            self._give([int(own[at])], [int(rank)])
        else:
            at, other = np.unravel_index(swaps.argmin(), swaps.shape)
            self._give([int(own[at]), int(other)], [int(owners[other]), busiest])
        return True

    def _rejoin_a_prefix(self) -> bool:
        """Make the move that saves the most tokens, of those that leave their rank below the busiest."""
        costs = self.lengths - self.most
        savings = np.where(self.loads[:, None] + costs < self.loads.max(), self._own_costs - costs, 0)
        rank, index = np.unravel_index(savings.argmax(), savings.shape)
        if is_better := bool(savings[rank, index] > 0):
            self._give([int(index)], [int(rank)])
        return is_better

"""Dealing is checked against the sets of prefixes that each rank would compute."""

from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.core import shared_prefixes
from trl_ext.fold import deal, loads_of

ROWS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), max_size=12)


def in_order(rows):
    order, shared = shared_prefixes([np.array(row) for row in rows])
    return [rows[index] for index in order], np.array([len(rows[index]) for index in order], int), np.array(shared, int)


def computed(rows, owners, ranks):
    prefixes = [set() for _ in range(ranks)]
    for row, owner in zip(rows, owners, strict=True):
        prefixes[owner] |= {tuple(row[: end + 1]) for end in range(len(row))}
    return list(map(len, prefixes))


@given(ROWS, st.integers(1, 5), st.randoms(use_true_random=False))
def test_a_deal_is_never_worse_than_the_given_one(rows, ranks, random):
    rows, lengths, shared = in_order(rows)
    before = np.array([random.randrange(ranks) for _ in rows], int)
    after = deal(lengths, shared, before, ranks)
    assert loads_of(lengths, shared, after, ranks).tolist() == computed(rows, after, ranks)
    assert max(computed(rows, after, ranks)) <= max(computed(rows, before, ranks))


def test_a_deal_is_close_to_the_best_of_all():
    random, ratios = np.random.default_rng(0), []
    for _ in range(30):
        rows = [[n % 3] * 20 + random.integers(50, size=random.integers(1, 40)).tolist() for n in range(8)]
        rows, lengths, shared = in_order(rows)
        best = min(loads_of(lengths, shared, np.array(each), 2).max() for each in product((0, 1), repeat=8))
        ratios.append(max(computed(rows, deal(lengths, shared, np.arange(8) % 2, 2), 2)) / best)
    assert np.mean(ratios) < 1.01 and max(ratios) < 1.15


def test_a_shared_prefix_is_split_only_where_that_lowers_the_busiest_rank():
    def owners_of_two_turns(other):
        _, lengths, shared = in_order([[1] * 30 + [2] * 10, [1] * 30 + [3] * 10, [4] * other])
        return set(deal(lengths, shared, np.array([0, 1, 1]), 3)[:2])

    assert (len(owners_of_two_turns(60)), len(owners_of_two_turns(5))) == (1, 2)

"""Splitting a prefix tree into micro-batches."""

from itertools import pairwise, product

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.fold import LEVELS, Sequences, Splitter

# Few kinds of token, so that prefixes are shared at every depth. Each token is trained or not.
rows = st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=2, max_size=12)
steps = st.lists(rows, min_size=1, max_size=7).filter(lambda found: any(t for row in found for _, t in row[1:]))


def batches_of(step):
    return [
        {
            "input_ids": torch.tensor([[token for token, _ in row]]),
            "labels": torch.tensor([[token if is_trained else -100 for token, is_trained in row]]),
        }
        for row in step
    ]


def distinct_prefixes(sequences, span):
    pairs = zip(sequences.starts[span], sequences.lengths[span], strict=True)
    return len({tuple(sequences.ids[at : at + n]) for at, length in pairs for n in range(1, length + 1)})


@given(steps, st.integers(0, 30), st.booleans())
def test_the_micro_batches_fit_and_score_each_target_once_after_its_own_prefix(step, room, has_recurrence):
    sequences = Sequences.of(batches_of(step))
    capacity = sequences.longest + room
    cuts = Splitter(1000, 2, has_recurrence).cuts(sequences, {LEVELS[0]: capacity})
    scored = []
    for cut in cuts:
        batch = sequences.micro_batch(cut.span)
        tree = batch.selection.tree
        assert len(tree.token_at) == distinct_prefixes(sequences, cut.span) <= cut.size <= capacity
        prefix_of = {
            node: batch.ids[tree.token_at[path[: n + 1]]] for path in tree.paths for n, node in enumerate(path)
        }
        for place, slot in zip(batch.places, batch.selection.slots, strict=True):
            scored.append((place, prefix_of[batch.selection.nodes[slot]].tolist(), batch.targets[slot]))
    starts = np.cumsum([0, *map(len, step)])
    assert sorted(scored) == [
        (start + at - 1, [token for token, _ in row[:at]], row[at][0])
        for start, row in zip(starts, step, strict=False)
        for at in range(1, len(row))
        if row[at][1]
    ]


@given(steps, st.integers(0, 12))
def test_no_other_cut_of_that_order_computes_less(step, room):
    sequences = Sequences.of(batches_of(step))
    count, limit = len(sequences.lengths), 2 * sequences.longest + room

    def cost(spans):
        sizes = [distinct_prefixes(sequences, span) for span in spans]
        return sum(sizes) + 2 * len(sizes) if max(sizes) <= limit else np.inf

    edges = ([0, *np.flatnonzero(is_cut) + 1, count] for is_cut in product([0, 1], repeat=count - 1))
    best = min(cost([slice(*pair) for pair in pairwise(each)]) for each in edges)
    assert cost([cut.span for cut in Splitter(limit, 2).cuts(sequences, {LEVELS[0]: 999})]) == best


def test_layers_are_checkpointed_only_for_the_sequence_that_does_not_fit_alone():
    sequences = Sequences.of(batches_of([[(n, True)] * length for n, length in enumerate([21, 21, 21, 91])]))
    cuts = Splitter(1000, 2).cuts(sequences, {LEVELS[0]: 45, LEVELS[4]: 200})
    assert sorted(cut.size for cut in cuts) == [20, 40, 90]

"""Cutting a tree into passes."""

from itertools import pairwise, product

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.fold import LADDER, Cutting, Documents

# Few kinds of token, so that prefixes are shared at every depth. Each token is trained or not.
rows = st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=2, max_size=12)
updates = st.lists(rows, min_size=1, max_size=7).filter(lambda found: any(t for row in found for _, t in row[1:]))


def batches_of(update):
    return [
        {
            "input_ids": torch.tensor([[token for token, _ in row]]),
            "labels": torch.tensor([[token if is_trained else -100 for token, is_trained in row]]),
        }
        for row in update
    ]


def distinct_prefixes(documents, span):
    pairs = zip(documents.starts[span], documents.lengths[span], strict=True)
    return len({tuple(documents.ids[at : at + n]) for at, length in pairs for n in range(1, length + 1)})


@given(updates, st.integers(0, 30), st.booleans())
def test_the_passes_fit_and_score_each_target_once_after_its_own_prefix(update, room, has_recurrence):
    documents = Documents.of(batches_of(update))
    capacity = documents.longest + room
    cuts = Cutting(1000, 2, has_recurrence).cuts(documents, {LADDER[0]: capacity})
    scored = []
    for cut in cuts:
        part = documents.pass_of(cut.span)
        tree = part.selection.tree
        assert len(tree.token_at) == distinct_prefixes(documents, cut.span) <= cut.size <= capacity
        prefix_of = {node: part.ids[tree.token_at[path[: n + 1]]] for path in tree.paths for n, node in enumerate(path)}
        for place, slot in zip(part.places, part.selection.slots, strict=True):
            scored.append((place, prefix_of[part.selection.nodes[slot]].tolist(), part.targets[slot]))
    starts = np.cumsum([0, *map(len, update)])
    assert sorted(scored) == [
        (start + at - 1, [token for token, _ in row[:at]], row[at][0])
        for start, row in zip(starts, update, strict=False)
        for at in range(1, len(row))
        if row[at][1]
    ]


@given(updates, st.integers(0, 12))
def test_no_other_cut_of_that_order_computes_less(update, room):
    documents = Documents.of(batches_of(update))
    count, limit = len(documents.lengths), 2 * documents.longest + room

    def cost(spans):
        sizes = [distinct_prefixes(documents, span) for span in spans]
        return sum(sizes) + 2 * len(sizes) if max(sizes) <= limit else np.inf

    edges = ([0, *np.flatnonzero(is_cut) + 1, count] for is_cut in product([0, 1], repeat=count - 1))
    best = min(cost([slice(*pair) for pair in pairwise(each)]) for each in edges)
    assert cost([cut.span for cut in Cutting(limit, 2).cuts(documents, {LADDER[0]: 999})]) == best


def test_layers_are_recomputed_only_for_the_document_that_does_not_fit_alone():
    documents = Documents.of(batches_of([[(n, True)] * length for n, length in enumerate([21, 21, 21, 91])]))
    cuts = Cutting(1000, 2).cuts(documents, {LADDER[0]: 45, LADDER[4]: 200})
    assert sorted(cut.size for cut in cuts) == [20, 40, 90]

import random
from itertools import accumulate, pairwise

import pytest
from datasets import Dataset
from helpers import config, prepare
from hypothesis import given
from hypothesis import strategies as st
from recording import sharded_stream
from vocabularies import chatml_tokenizer

from trl_ext import DataError, pack_dataset, plan_packs

SHARED = {"packing": True, "packing_strategy": "shared_prefix"}


def documents_by_pack(packs):
    return [[pack["input_ids"][a:b] for a, b in pairwise([0, *accumulate(pack["seq_lengths"])])] for pack in packs]


def distinct(documents):
    return len({tuple(row[: end + 1]) for row in documents for end in range(len(row))})


def families(count, members, opening=40, tail=5):
    draw = random.Random(0)
    rows = [
        [10 + n] * opening + [draw.randrange(10, 250) for _ in range(tail)]
        for n in range(count)
        for _ in range(members)
    ]
    return [{"input_ids": row} for row in draw.sample(rows, len(rows))]


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=12), min_size=1, max_size=30).filter(any),
    st.integers(1, 20),
    st.booleans(),
)
def test_each_row_is_packed_once_and_distinct_tokens_stay_within_the_limit(rows, capacity, streams):
    source = Dataset.from_dict({"input_ids": rows})
    packs = documents_by_pack(
        pack_dataset(source.to_iterable_dataset() if streams else source, capacity, "shared_prefix")
    )
    assert sorted(sum(packs, [])) == sorted(row[:capacity] for row in rows if row)
    assert max(map(distinct, packs)) <= capacity


def test_rows_that_open_alike_stay_together():
    prepared = prepare(families(6, 8), chatml_tokenizer(), max_length=170, **SHARED)
    packs = documents_by_pack(prepared.dataset)
    assert [(len(pack), len({row[0] for row in pack})) for pack in packs] == [(16, 2)] * 3
    assert prepared.report.distinct_tokens == sum(map(distinct, packs)) and 0.9 < prepared.report.fill <= 1


def test_with_nothing_shared_it_packs_as_well_as_bfd():
    lengths = random.Random(0).choices(range(1, 60), k=200)
    rows = Dataset.from_dict({"input_ids": [[n] * length for n, length in enumerate(lengths)]})
    assert len(pack_dataset(rows, 64, "shared_prefix")) == len(plan_packs(lengths, 64))


def test_a_pack_of_repeats_is_bounded_too():
    packs = pack_dataset(Dataset.from_dict({"input_ids": [[1] * 8] * 200}), 8, "shared_prefix")
    assert [len(pack["seq_lengths"]) for pack in packs] == [64, 64, 64, 8]


def test_a_stream_plans_on_its_buffer_and_loses_nothing():
    rows = families(5, 500, tail=3)
    packs = documents_by_pack(prepare(sharded_stream(rows), chatml_tokenizer(), max_length=512, **SHARED).dataset)
    assert sorted(sum(packs, [])) == sorted(row["input_ids"] for row in rows)
    assert max(map(distinct, packs)) <= 512 and len(packs) < 30


def test_what_cant_work_is_refused():
    with pytest.raises(ValueError, match="needs the tokens"):
        plan_packs([1], 4, "shared_prefix")
    with pytest.raises(DataError, match="'input_ids'"):
        pack_dataset(Dataset.from_dict({"ids": [[1]]}), 4, "shared_prefix")
    with pytest.raises(ValueError, match="needs share_prefixes"):
        config(share_prefixes=False, **SHARED)

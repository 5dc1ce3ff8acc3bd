from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import trl
from datasets import Dataset, DatasetDict, concatenate_datasets
from hypothesis import given
from hypothesis import strategies as st

from trl_ext import DataError, pack_dataset, plan_packs
from trl_ext.errors import DataWarning
from trl_ext.prepare.packing.stream import pack_stream
from trl_ext.prepare.packing.tables import gather

STRATEGIES = ["bfd", "bfd_split", "sequential", "wrapped"]
lengths = st.lists(st.integers(0, 30), min_size=1, max_size=60)
capacities = st.integers(1, 24)


def rows_of(sizes):
    """Each token is unique, and its label is its negative."""
    edges = np.cumsum([1, *sizes])
    return [list(range(a, b)) for a, b in zip(edges, edges[1:], strict=False)]


def as_dataset(rows):
    kind = pa.list_(pa.int64())
    return Dataset(
        pa.table({"input_ids": pa.array(rows, kind), "labels": pa.array([[-t for t in r] for r in rows], kind)})
    )


def obvious_packs(rows, capacity, strategy):
    """A list of packs, each a list of documents."""
    if strategy == "wrapped":
        flat = sum(rows, [])
        return [[flat[at : at + capacity]] for at in range(0, len(flat), capacity)]
    if strategy == "bfd_split":
        rows = [row[at : at + capacity] for row in rows for at in range(0, len(row), capacity)]
    rows = [row[:capacity] for row in rows if row]
    packs, last_used = [], {}
    for time, row in enumerate(rows if strategy == "sequential" else sorted(rows, key=len, reverse=True)):
        room = {index: capacity - sum(map(len, pack)) for index, pack in enumerate(packs)}
        candidates = list(room)[-1:] if strategy == "sequential" else room
        fitting = [index for index in candidates if room[index] >= len(row)]
        best = min(fitting, key=lambda index: (room[index], last_used[index]), default=len(packs))
        packs += [[]] * (best == len(packs))
        packs[best], last_used[best] = [*packs[best], row], time
    return packs


def test_the_documented_example():
    packed = pack_dataset(Dataset.from_dict({"input_ids": [[1, 2, 3, 4, 5], [6, 7], [8, 9, 10], [11]]}), 4, "bfd_split")
    assert packed[:] == {"input_ids": [[1, 2, 3, 4], [8, 9, 10, 5], [6, 7, 11]], "seq_lengths": [[4], [3, 1], [2, 1]]}


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(lengths, capacities, st.integers(1, 9))
def test_packs_equal_the_obvious_packers_however_the_table_is_chunked(strategy, sizes, capacity, chunk):
    rows = rows_of(sizes)
    chunked = concatenate_datasets([as_dataset(rows[at : at + chunk]) for at in range(0, len(rows), chunk)])
    packed = pack_dataset(chunked, capacity, strategy, {"batch_size": chunk, "num_proc": 2})[:]
    expected = obvious_packs(rows, capacity, strategy)
    assert packed["input_ids"] == [sum(pack, []) for pack in expected]
    assert packed["labels"] == [[-token for token in pack] for pack in packed["input_ids"]]
    assert packed.get("seq_lengths") == (None if strategy == "wrapped" else [list(map(len, pack)) for pack in expected])
    assert len(plan_packs(sizes, capacity, strategy)) == len(expected)


@given(lengths, capacities)
def test_bfd_split_conserves_tokens_and_sequential_keeps_order(sizes, capacity):
    rows = rows_of(sizes)
    assert sorted(sum(pack_dataset(as_dataset(rows), capacity, "bfd_split")[:]["input_ids"], [])) == sum(rows, [])
    assert sum(pack_dataset(as_dataset(rows), 30, "sequential")[:]["input_ids"], []) == sum(rows, [])


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_one_batch_packs_as_in_trl(strategy):
    rows = as_dataset(rows_of(np.random.default_rng(0).integers(1, 90, 400)))
    assert pack_dataset(rows, 64, strategy)[:] == trl.pack_dataset(rows, 64, strategy)[:]


def test_a_shuffled_or_filtered_dataset_is_packed_as_it_reads():
    view = as_dataset(rows_of([3, 1, 2, 4, 2, 1])).select([5, 0, 3, 2])
    assert pack_dataset(view, 4, "sequential")[:]["input_ids"] == [[13, 1, 2, 3], [7, 8, 9, 10], [5, 6]]


def test_dicts_and_formats_come_back_as_they_went_in():
    packed = pack_dataset(DatasetDict(train=as_dataset([[1], [2]]).with_format("numpy")), 2)
    assert isinstance(packed, DatasetDict)
    assert packed["train"][0]["seq_lengths"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"input_ids": [[1], [2, 3]], "labels": [[1], [2]]}, "Row 1 has 2 values in 'input_ids' and 1 in 'labels'"),
        ({"input_ids": [[1]], "source": ["web"]}, "'source' contains string"),
        ({"input_ids": [[1], None]}, "Row 1 is null"),
        ({"input_ids": [[1]], "seq_lengths": [[1]]}, "packed already"),
    ],
)
def test_columns_that_cant_be_packed_are_named(columns, words):
    with pytest.raises(DataError, match=words):
        pack_dataset(Dataset.from_dict(columns), 4)


@pytest.mark.parametrize("arguments", [([1], 0), ([1], 4, "best"), ([-1], 4), ([1.5], 4), ([[1]], 4)])
def test_plan_packs_refuses_nonsense(arguments):
    with pytest.raises(ValueError, match="valid|must be"):
        plan_packs(*arguments)


def test_truncation_is_not_silent():
    with pytest.warns(DataWarning, match="truncated 1 rows .* lost 2 tokens"):
        pack_dataset(as_dataset(rows_of([6, 1])), 4, "sequential")


def test_more_than_two_billion_tokens_do_not_overflow_the_offsets():
    # Every chunk is the same 8 MiB, and each table of packs is dropped as soon as it is checked.
    width, per_chunk, chunks = 1 << 16, 128, 260
    values = np.repeat(np.arange(per_chunk, dtype=np.int8), width)
    chunk = pa.ListArray.from_arrays(np.arange(per_chunk + 1, dtype=np.int32) * width, values)
    plan = plan_packs(np.full(per_chunk * chunks, width), 2 * width)
    tokens = 0
    for table in gather(pa.table({"input_ids": pa.chunked_array([chunk] * chunks)}), plan, True):
        flat = table["input_ids"].chunk(0).flatten().to_numpy()
        assert (flat[::width] == np.arange(tokens // width, (tokens + len(flat)) // width) % per_chunk).all()
        tokens += len(flat)
    assert tokens == width * per_chunk * chunks > 2**31


def streamed(rows, capacity, strategy, batch):
    tables = as_dataset(rows).with_format("arrow").iter(batch)
    return [pack for table in pack_stream(tables, capacity, strategy) for pack in table["input_ids"].to_pylist()]


@pytest.mark.parametrize("strategy", ["sequential", "wrapped"])
@given(lengths, capacities, st.integers(1, 9))
def test_an_ordered_stream_gives_the_packs_of_the_whole_dataset(strategy, sizes, capacity, batch):
    rows = rows_of(sizes)
    assert streamed(rows, capacity, strategy, batch) == [
        sum(pack, []) for pack in obvious_packs(rows, capacity, strategy)
    ]


@pytest.mark.parametrize(("low", "high", "capacity"), [(5, 200, 256), (100, 120, 256), (1, 400, 256), (5, 30, 8192)])
def test_a_bfd_stream_loses_nothing_and_fills_as_well_as_trl(low, high, capacity):
    rows = rows_of(np.random.default_rng(0).integers(low, high, 6500))
    packs = streamed(rows, capacity, "bfd_split", 1000)
    assert packs == streamed(rows, capacity, "bfd_split", 333)
    assert Counter(token for pack in packs for token in pack) == Counter(token for row in rows for token in row)
    assert len(packs) <= len(trl.pack_dataset(as_dataset(rows), capacity, "bfd_split"))


def test_an_endless_stream_lets_go_of_rows_that_fit_badly():
    def tables():
        for round_ in range(8):
            yield pa.table({"input_ids": [[round_] * (3 if round_ == index == 0 else 4) for index in range(1000)]})
        raise AssertionError("the short row was held back for good")

    assert any([0, 0, 0] in table["input_ids"].to_pylist() for table in pack_stream(tables(), 4, "bfd"))


def test_pack_dataset_takes_a_stream():
    packed = pack_dataset(as_dataset(rows_of([1, 2, 3])).to_iterable_dataset(), 3, "sequential")
    assert [pack["input_ids"] for pack in packed] == [[1, 2, 3], [4, 5, 6]]

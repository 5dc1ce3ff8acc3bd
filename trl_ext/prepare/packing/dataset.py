"""`pack_dataset`: TRL's signature, on one plan for the whole dataset."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from datasets import Features, IterableDataset

from trl_ext.core import BATCH_ROWS, PACKING_STRATEGIES, AnyDataset, collect, stream_of
from trl_ext.errors import require_choice, require_positive, warn
from trl_ext.prepare.packing.stream import pack_stream
from trl_ext.prepare.packing.tables import gather, packed_schema, plan_table, row_lengths


def pack_dataset(
    dataset: AnyDataset | dict[str, AnyDataset],
    seq_length: int,
    strategy: str = "bfd",
    map_kwargs: dict[str, object] | None = None,
) -> AnyDataset | dict[str, AnyDataset]:
    """Pack the list columns of a dataset, a stream, or a dict of either into rows of at most `seq_length`.

    `map_kwargs` is accepted as in TRL. Only its `remove_columns` can change the result, and the rest is ignored.

    >>> from datasets import Dataset
    >>> rows = Dataset.from_dict({"input_ids": [[1, 2, 3, 4, 5], [6, 7], [8, 9, 10], [11]]})
    >>> pack_dataset(rows, 4, "bfd_split")[:]
    {'input_ids': [[1, 2, 3, 4], [8, 9, 10, 5], [6, 7, 11]], 'seq_lengths': [[4], [3, 1], [2, 1]]}
    """
    require_choice("strategy", strategy, PACKING_STRATEGIES)
    require_positive("seq_length", seq_length)
    if isinstance(dataset, dict):
        return type(dataset)(
            {name: pack_dataset(part, seq_length, strategy, map_kwargs) for name, part in dataset.items()}
        )
    if unwanted := (map_kwargs or {}).get("remove_columns"):
        dataset = dataset.remove_columns(unwanted)
    if isinstance(dataset, IterableDataset):
        return _pack_iterable(dataset, seq_length, strategy)

    table, with_seq_lengths = dataset.data.table, PACKING_STRATEGIES[strategy].isolates
    # A shuffled or filtered dataset is a list of row numbers over its old table. Read through it rather than copy.
    rows = None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)
    if rows is None:
        lengths = row_lengths(table)
    else:
        batches = enumerate(dataset.with_format("arrow").iter(BATCH_ROWS))
        lengths = np.concatenate([rows[:0], *(row_lengths(batch, i * BATCH_ROWS) for i, batch in batches)])
    _warn_of_truncation(lengths, seq_length, strategy)
    plan = plan_table(table, seq_length, strategy, rows)
    packed = collect(gather(table, plan, with_seq_lengths), packed_schema(table.schema, with_seq_lengths))
    packed.set_format(dataset.format["type"], **dataset.format["format_kwargs"])
    return packed


def _pack_iterable(dataset: IterableDataset, seq_length: int, strategy: str) -> IterableDataset:
    def tables() -> Iterator[pa.Table]:
        for table in dataset.with_format("arrow").iter(BATCH_ROWS):
            _warn_of_truncation(row_lengths(table), seq_length, strategy)
            yield table

    features = None
    if dataset.features:
        row_lengths(dataset.features.arrow_schema.empty_table())
        features = Features.from_arrow_schema(
            packed_schema(dataset.features.arrow_schema, PACKING_STRATEGIES[strategy].isolates)
        )
    packed = stream_of(lambda: pack_stream(tables(), seq_length, strategy), features)
    return packed.with_format(dataset._formatting.format_type) if dataset._formatting else packed


def _warn_of_truncation(lengths: np.ndarray, seq_length: int, strategy: str) -> None:
    excess = lengths[lengths > seq_length] - seq_length
    if excess.size and not PACKING_STRATEGIES[strategy].splits:
        warn(
            f"strategy={strategy!r} truncated {excess.size:,} rows to seq_length={seq_length} and lost "
            f"{excess.sum():,} tokens. strategy='bfd_split' loses none."
        )

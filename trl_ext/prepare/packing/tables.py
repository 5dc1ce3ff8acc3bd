"""Plan the packs of an Arrow table, and carry the plan out on every column."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trl_ext.core import IMAGES, PACKING_STRATEGIES, list_array, offsets_of
from trl_ext.errors import DataError
from trl_ext.images import keyed, placed_in
from trl_ext.prepare.packing.plan import PackPlan, pack_sizes, plan_packs, select_packs
from trl_ext.prepare.packing.prefixes import plan_by_prefixes

# Bounds memory, and keeps each table far from the 2^31 values that a list column's offsets can count.
TOKENS_PER_TABLE = 1 << 23


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def row_lengths(table: pa.Table, first_row: int = 0) -> np.ndarray:
    """Return the length of each row, which must be the same in every column."""
    lengths = None
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name == "seq_lengths":
            raise DataError("The dataset has a 'seq_lengths' column, so it is packed already. Pack the original rows.")
        if not _is_list(column.type):
            raise DataError(f"Column {name!r} contains {column.type}, not lists, so it can't be packed. Remove it.")
        if column.null_count:
            row = first_row + pc.index(column.is_null(), True).as_py()
            raise DataError(f"Row {row} is null in column {name!r}. Filter such rows out before packing.")
        sizes = pc.list_value_length(column).to_numpy().astype(np.int64)
        if lengths is None:
            lengths = sizes
        elif (unequal := np.flatnonzero(sizes != lengths)).size:
            row = unequal[0]
            raise DataError(
                f"Row {first_row + row} has {lengths[row]} values in {table.column_names[0]!r} and {sizes[row]} in "
                f"{name!r}. Packed columns must be equally long; fix the row or remove the column."
            )
    if lengths is None:
        raise DataError("The dataset has no column to pack. It needs a list column such as 'input_ids'.")
    return lengths


def documents_of(table: pa.Table) -> list[np.ndarray]:
    """Return the ids of each row, or of each document if the rows are packs. Different images get different ids."""
    if "input_ids" not in table.column_names:
        raise DataError("Rows are grouped by the prefixes of their 'input_ids', and the dataset has no such column.")
    documents = []
    for batch in table.to_batches():
        is_packed = "seq_lengths" in batch.schema.names
        lengths = batch["seq_lengths"].flatten() if is_packed else pc.list_value_length(batch["input_ids"])
        ids = batch["input_ids"].flatten().to_numpy()
        if IMAGES in batch.schema.names:
            references = batch[IMAGES].flatten()
            places = np.flatnonzero(references.is_valid()).tolist()
            ids = keyed(ids, placed_in(zip(places, references.drop_null().to_pylist(), strict=True)))
        documents += [ids[a:b] for a, b in pairwise(offsets_of(lengths).tolist())]
    return documents


def plan_table(
    table: pa.Table, seq_length: int, strategy: str, rows: np.ndarray | None = None, *, keeps_whole: bool = False
) -> PackPlan:
    """Return the plan for `rows` of the table, taken in that order. Without them, it is for all.

    With `keeps_whole`, an overlong row is a pack of its own, under any strategy that keeps rows apart.
    """
    rows, rules = np.arange(len(table)) if rows is None else rows, PACKING_STRATEGIES[strategy]
    lengths = pc.list_value_length(table.column(0)).fill_null(0).to_numpy().astype(np.int64)[rows]
    is_alone = (lengths > seq_length) & keeps_whole & rules.isolates
    if rules.shares:
        documents = documents_of(table)
        # Ids that no other row has fill a pack, and share nothing.
        ids = [np.full(seq_length, -1 - row, np.int32) if is_alone[n] else documents[row] for n, row in enumerate(rows)]
        plan = plan_by_prefixes(ids, seq_length)
    else:
        plan = plan_packs(np.where(is_alone, seq_length, lengths), seq_length, strategy)
    sizes = np.where(is_alone[plan.rows], lengths[plan.rows], plan.lengths)
    return replace(plan, rows=rows[plan.rows], lengths=sizes)


def packed_schema(schema: pa.Schema, with_seq_lengths: bool) -> pa.Schema:
    columns = [(column.name, pa.list_(column.type.value_type)) for column in schema]
    if with_seq_lengths:
        columns.append(("seq_lengths", pa.list_(pa.int32())))
    return pa.schema(columns)


def gather(table: pa.Table, plan: PackPlan, with_seq_lengths: bool) -> Iterator[pa.Table]:
    """Yield the packs of `plan` in order, a bounded number of tokens at a time."""
    if not len(plan):
        return
    schema = packed_schema(table.schema, with_seq_lengths)
    columns = [_Column(column) for column in table.columns]
    sizes = pack_sizes(plan)
    step = max(1, TOKENS_PER_TABLE // max(1, int(sizes.max())))
    for first in range(0, len(plan), step):
        packs = np.arange(first, min(first + step, len(plan)))
        part, offsets = select_packs(plan, packs), offsets_of(sizes[packs])
        arrays = [list_array(column.pieces(part), offsets) for column in columns]
        if with_seq_lengths:
            arrays.append(list_array(part.lengths.astype(np.int32), part.offsets))
        yield pa.Table.from_arrays(arrays, schema=schema)


class _Column:
    """A list column read chunk by chunk, since joining its chunks could outgrow both memory and 32-bit offsets."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.values = [chunk.flatten() for chunk in column.chunks]
        self.chunk_rows = offsets_of([len(chunk) for chunk in column.chunks])
        self.row_starts = offsets_of(pc.list_value_length(column).to_numpy())
        kind, has_nulls = column.type.value_type, any(values.null_count for values in self.values)
        self.is_numeric = (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not has_nulls
        if self.is_numeric:  # a NumPy array is sliced several times faster than an Arrow array
            self.values = [values.to_numpy() for values in self.values]

    def pieces(self, plan: PackPlan) -> pa.Array:
        chunks = np.searchsorted(self.chunk_rows, plan.rows, side="right") - 1
        starts = self.row_starts[plan.rows] - self.row_starts[self.chunk_rows[chunks]] + plan.starts
        places = zip(chunks.tolist(), starts.tolist(), (starts + plan.lengths).tolist(), strict=True)
        slices = [self.values[chunk][start:end] for chunk, start, end in places]
        return pa.array(np.concatenate(slices)) if self.is_numeric else pa.concat_arrays(slices)

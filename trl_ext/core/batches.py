"""Read datasets and streams in batches, without the null fields that Arrow adds."""

import gc
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, DatasetInfo, Features, IterableDataset
from datasets.iterable_dataset import ExamplesIterable
from torch import Tensor

BATCH_ROWS = 1000
# Rows may be whole books, so a batch is bounded in size too.
BATCH_BYTES = 16 << 20

Json: TypeAlias = Any  # a value in the user's data
Row: TypeAlias = dict[str, Json]
Batch: TypeAlias = pa.Table | list[Row]  # a list where a stream has no features
ModelInputs: TypeAlias = dict[str, Tensor]  # a collated batch; some entries are plain numbers or flags
AnyDataset: TypeAlias = Dataset | IterableDataset


class RawRows(NamedTuple):
    """A batch as the dataset stores it, before any stage."""

    batch: Batch
    first: int  # the number of its first row in the split


def take(row: Row, *names: str) -> Json:
    """Remove and return the first of these keys that has a value. pandas writes NaN for none."""
    for name in names:
        if (value := row.pop(name, None)) is not None and not (isinstance(value, float) and value != value):
            return value
    return None


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Make garbage collection rare inside the block.

    Batches make millions of short-lived objects, and each full collection would walk all of torch's too.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, 10, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def read_batches(
    dataset: AnyDataset, columns: list[str], watch: Callable[[Batch], None] = lambda whole: None
) -> Iterator[Batch]:
    """Yield `columns` in batches of bounded size.

    `watch` is shown each batch with all its columns first. Without features, that is a row at a time.
    """
    if not dataset.features:
        rows = iter(_formatted(dataset, None))
        while True:
            batch = []
            for row in islice(rows, BATCH_ROWS):
                watch([row])
                batch.append(_without_nulls({name: row.get(name) for name in columns}))
            if not batch:
                return
            yield batch
    for whole in _formatted(dataset, "arrow").iter(BATCH_ROWS):
        table = whole.select(columns)
        step = max(1, len(table) * BATCH_BYTES // max(table.nbytes, BATCH_BYTES))
        for start in range(0, len(table), step):
            watch(whole.slice(start, step))
            yield table.slice(start, step)


def numbered(batches: Iterable[Batch]) -> Iterator[RawRows]:
    first = 0
    for batch in batches:
        yield RawRows(batch, first)
        first += len(batch)


def named_by_number(batches: Iterable[Batch]) -> Iterator[tuple[Batch, list[str]]]:
    return ((batch, [f"row {first + n}" for n in range(len(batch))]) for batch, first in numbered(batches))


def _formatted(dataset: AnyDataset, kind: str | None) -> AnyDataset:
    copy = dataset.with_format(kind)
    if isinstance(dataset, IterableDataset):
        copy.set_epoch(dataset.epoch)  # a copy starts again at 0, and would never be reshuffled
    return copy


def column_names(dataset: AnyDataset) -> list[str]:
    if (
        isinstance(dataset, Dataset)
        and "input_ids" not in dataset.features
        and not dataset.format["output_all_columns"]
    ):
        return list(dataset.format["columns"])  # as in TRL, a format can hide `messages` to have `text` trained
    if dataset.features:
        return list(dataset.features)
    return list(next(iter(dataset), {}))


def python_rows(batch: Batch) -> list[Row]:
    if isinstance(batch, list):
        return batch
    columns = [[value for chunk in column.chunks for value in python_values(chunk)] for column in batch.columns]
    names = batch.column_names
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def python_values(array: pa.Array) -> list[Json]:
    """Convert an array to a list, with JSON read exactly and without a struct's null fields.

    Arrow gives each struct in a column every field that any of them has, so such a null is not the user's.
    """
    kind = array.type
    if isinstance(kind, pa.JsonType):
        texts = array.storage.fill_null("null").to_numpy(zero_copy_only=False)
        return json.loads(f"[{','.join(texts)}]")
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return array.to_numpy(zero_copy_only=False).tolist()
    if pa.types.is_struct(kind) and kind.num_fields:
        names, fields = [field.name for field in kind], array.flatten()
        structs = zip(*map(python_values, fields), strict=True)
        if any(field.null_count for field in fields):
            values: list[Json] = [
                {k: v for k, v in zip(names, struct, strict=True) if v is not None} for struct in structs
            ]
        elif names == ["role", "content"]:  # nearly all chat data, and a literal is three times as fast
            values = [{"role": role, "content": content} for role, content in structs]
        else:
            values = [dict(zip(names, struct, strict=True)) for struct in structs]
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        items = iter(python_values(array.flatten()))
        values = [list(islice(items, length)) for length in pc.list_value_length(array).fill_null(0).to_pylist()]
    else:
        return array.to_pylist()
    if array.null_count:
        return [value if valid else None for value, valid in zip(values, array.is_valid().to_pylist(), strict=True)]
    return values


def _without_nulls(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def stream_of(
    tables: Callable[[], Iterable[pa.Table]], features: Features | None, kind: type[IterableDataset] = IterableDataset
) -> IterableDataset:
    # `from_generator` would pickle and hash the tokenizer, and leave a lock file in the cache.
    return kind(ExamplesIterable(partial(_keyed_rows, tables), {}), DatasetInfo(features=features))


def _keyed_rows(tables: Callable[[], Iterable[pa.Table]]) -> Iterator[tuple[int, Row]]:
    return enumerate(row for table in tables() for row in table_rows(table))


def table_rows(table: pa.Table) -> Iterator[Row]:
    """Yield rows one at a time, so that few tokens are in Python lists at once."""
    return (row for batch in table.to_batches(max_chunksize=16) for row in batch.to_pylist())

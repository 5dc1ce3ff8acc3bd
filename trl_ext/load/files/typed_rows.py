"""Read rows whose values already have types: Parquet, datasets, and Python objects."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

from trl_ext.core import (
    BATCH_BYTES,
    BATCH_ROWS,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    Json,
    as_json,
    as_utf8,
    python_rows,
    read_batches,
)
from trl_ext.errors import BadRow, DataError
from trl_ext.load.files.records import KnownNames, Record, as_row, distinct_names
from trl_ext.load.origin import origin_of


def read_parquet(path: Path, known: KnownNames) -> Iterator[Record]:
    with pq.ParquetFile(path) as file:
        names = distinct_names(file.schema_arrow.names, known, str(path))
        for field in file.schema_arrow:
            _require_distinct_fields(field.type, f"{path}: the column {field.name!r}")
        yield from _records(pa.Table.from_arrays(batch.columns, names) for batch in _batches(file, path))


def _batches(file: pq.ParquetFile, path: Path) -> Iterator[pa.RecordBatch]:
    first = 0
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if (row_bytes := group.total_byte_size // max(1, group.num_rows)) > 2 * MAX_ROW_CHARACTERS:
            raise DataError(f"{path} row {first} or soon after: {TOO_LARGE}.")  # without inflating it
        # A dictionary hides how large repeated values are, so even small rows come in small batches.
        yield from file.iter_batches(min(max(1, BATCH_BYTES // max(1, row_bytes)), BATCH_ROWS // 4), [number])
        first += group.num_rows


def _require_distinct_fields(kind: pa.DataType, place: str) -> None:
    fields = [kind.field(index) for index in range(kind.num_fields)]
    if len({field.name for field in fields}) < len(fields):
        raise DataError(f"{place} has a field twice, among {[field.name for field in fields]}. Rename one.")
    for field in fields:
        _require_distinct_fields(field.type, place)


def dataset_records(dataset: Dataset) -> Iterator[Record]:
    if origin_of(dataset).prepared:
        raise DataError("A prepared folder can't be combined or renamed. Prepare the original data together instead.")
    return _records(read_batches(dataset, dataset.column_names))


def _records(tables: Iterable[pa.Table]) -> Iterator[Record]:
    number = 0
    for table in tables:
        is_large = table.nbytes > MAX_ROW_CHARACTERS
        for part in (table.slice(at, 1) for at in range(len(table))) if is_large else [table]:
            size = part.nbytes // max(1, len(part))
            for row in python_rows(part) if size <= MAX_ROW_CHARACTERS else [BadRow(TOO_LARGE)]:
                yield number, row, size
                number += 1


def read_frame(frame: pd.DataFrame, known: KnownNames) -> Iterator[Record]:
    if any(frame.index.names):  # a column that was made the index
        frame = frame.reset_index([name for name in frame.index.names if name and name not in frame.columns])
    names = distinct_names(list(map(str, frame.columns)), known, "The DataFrame")
    cells = frame.astype(object).where(frame.notna(), None).to_numpy()
    return read_objects((dict(zip(names, row, strict=True)) for row in cells), known)


def read_objects(rows: Iterable[object], known: KnownNames) -> Iterator[Record]:
    for number, row in enumerate(rows):
        try:
            value = _as_plain(row, 0)
            yield number, as_row(value, known), len(as_utf8(as_json(value)))
        except BadRow as problem:
            yield number, problem, 0


def _as_plain(value: object, depth: int) -> Json:
    """Return a copy that has only the types that a JSON file gives."""
    if depth > MAX_NESTING:
        raise BadRow(TOO_DEEP)
    if isinstance(value, np.datetime64):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain(item, depth + 1) for item in value]
    return None if value is pd.NA or value is pd.NaT else value

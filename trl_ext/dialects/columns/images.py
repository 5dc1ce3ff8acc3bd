"""Decide whether a dataset needs TRL's vision path. Text data often has an image column with nothing in it."""

from collections.abc import Collection
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from trl_ext.core import BATCH_ROWS, AnyDataset, column_names, plain_name

IMAGE_COLUMNS = frozenset({"image", "images"})


def has_images(dataset: AnyDataset, ignored: Collection[str] | None = None) -> bool:
    """Return whether any row has an image. A stream is judged by its first rows."""
    columns = IMAGE_COLUMNS.difference(map(plain_name, ignored or ()))
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        return not columns.isdisjoint(dataset[0])  # what a transform gives later rows is unknown
    names = sorted(columns.intersection(column_names(dataset)))
    if not names or isinstance(dataset, Dataset):
        return any(is_filled(dataset.data.table[name]) for name in names)
    rows = islice(dataset.with_format(None), BATCH_ROWS)
    return any(not isinstance(row.get(n), list | str | None) or row.get(n) for row in rows for n in names)


def is_filled(column: pa.ChunkedArray) -> bool:
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        return bool(pc.max(pc.list_value_length(column)).as_py())
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):  # as a CSV file has it
        return not set(pc.unique(column).to_pylist()) <= {None, "", "[]"}
    return not pc.all(pc.is_null(column, nan_is_null=True), min_count=0).as_py()

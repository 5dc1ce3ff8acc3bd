"""Apply a column named `split`, which holds some rows out for evaluation."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from datasets import Dataset, IterableDataset

from trl_ext.core import BATCH_ROWS, AnyDataset, Json, python_rows, read_batches
from trl_ext.dialects import SPLIT
from trl_ext.errors import DataError
from trl_ext.load.files.split_names import HELD_OUT, mentions, splits_by_name, standard_split
from trl_ext.load.origin import origin_of, select_rows, with_origin


class Divided(NamedTuple):
    train: AnyDataset
    held_out: Dataset | None = None


def split_by_column(dataset: AnyDataset, ignore_columns: Collection[str] = ()) -> Divided:
    """Return the rows to train on, and those that the `split` column holds out: test, validation and dev alike.

    A dataset is returned as it is unless the column has both kinds, and so is one whose split was chosen already.
    A stream only loses its held-out rows, as it would have to be read to its end to evaluate on them.
    """
    origin = origin_of(dataset)
    if origin.is_split or origin.prepared:
        return Divided(dataset, origin.held_out)
    if (column := _column(dataset, ignore_columns)) is None:
        return Divided(dataset)
    if isinstance(dataset, IterableDataset):
        return Divided(_without_held_out_rows(dataset, column))
    values, of_row = _values(dataset, column)
    if not _divides(values):
        return Divided(dataset)
    is_held_out = np.isin(_splits(values), HELD_OUT)[of_row]
    held_out = _rows(dataset, is_held_out, column, "evaluation")
    train = _rows(dataset, ~is_held_out, column, "train")
    return Divided(with_origin(train, replace(origin_of(train), held_out=held_out)), held_out)


def rows_of_split(dataset: AnyDataset, split: str, ignore_columns: Collection[str]) -> Dataset | None:
    """Return the rows that the column puts in a split other than "train", if it puts any there."""
    if not isinstance(dataset, Dataset) or (column := _column(dataset, ignore_columns)) is None:
        return None
    values, of_row = _values(dataset, column)
    is_wanted = np.array([split != standard_split(split) and mentions(value, split) for value in values])
    if not is_wanted.any():
        is_wanted = (np.array(_splits(values)) == standard_split(split)) | (np.array(values) == split.lower())
    return _rows(dataset, is_wanted[of_row], column, split) if is_wanted.any() else None


def is_divided(dataset: AnyDataset, ignore_columns: Collection[str]) -> bool:
    column = _column(dataset, ignore_columns) if isinstance(dataset, Dataset) else None
    return column is not None and _divides(_values(dataset, column)[0])


def undivided(dataset: AnyDataset, ignore_columns: Collection[str]) -> AnyDataset:
    """Mark rows that the user chose by name, so that the trainer doesn't split them again."""
    if not isinstance(dataset, Dataset) or _column(dataset, ignore_columns) is None:
        return dataset
    return with_origin(dataset, replace(origin_of(dataset), is_split=True))


def _column(dataset: AnyDataset, ignore_columns: Collection[str]) -> str | None:
    if "split" in map(_plain, ignore_columns):
        return None
    names = dataset.column_names or next(iter(dataset), ())
    return next((name for name in names if _plain(name) == "split"), None)


def _plain(value: Json) -> str:
    return "" if value is None or value != value else str(value).strip().lower()


def _values(dataset: Dataset, column: str) -> tuple[list[str], np.ndarray]:
    """Return the distinct values, and the index of each row's among them."""
    indices: dict[str, int] = {}
    rows = (row for batch in read_batches(dataset.select_columns(column), [column]) for row in python_rows(batch))
    of_row = np.fromiter((indices.setdefault(str(row[column]), len(indices)) for row in rows), np.int64, len(dataset))
    labels = dict(enumerate(getattr(dataset.features[column], "names", ())))  # of a ClassLabel
    spelt = {"None": "", "nan": ""} | {str(index): label for index, label in labels.items()}
    return [_plain(spelt.get(value, value)) for value in indices], of_row


def _splits(values: list[str]) -> list[str]:
    return [split if is_certain else "train" for split, is_certain in splits_by_name(values)]


def _divides(values: list[str]) -> bool:
    """Return whether `values` name both training and held-out rows.

    A row without a value is training data, as a file without a split in its name is.
    """
    has_train = any(not value or mentions(value, "train") or mentions(value, "training") for value in values)
    return has_train and not set(_splits(values)).isdisjoint(HELD_OUT)


def _rows(dataset: Dataset, is_chosen: np.ndarray, column: str, split: str) -> Dataset:
    rows = select_rows(dataset, np.flatnonzero(is_chosen), keep_skipped=split == "train")
    origin, others = rows.origin, len(dataset) - len(rows)
    origin.is_split, origin.columns = True, origin.columns | {column: SPLIT}
    if others:
        purpose = "from training" if split == "train" else "for other splits"
        note = f"The column {column!r} sets {others:,} of {len(dataset):,} rows aside {purpose}."
        origin.notes, origin.all_rows = [*origin.notes, note], origin.all_rows or partial(undivided, dataset, ())
    return rows


def _is_for_training(value: Json) -> bool:
    return _splits(["train", _plain(value)])[1] == "train"


def _without_held_out_rows(stream: IterableDataset, column: str) -> IterableDataset:
    if not any(_is_for_training(row.get(column)) for row in islice(stream.with_format(None), BATCH_ROWS)):
        raise DataError(
            f"The column {column!r} holds out all of the stream's first rows, and whether others follow can't be seen. "
            f"To train on these, name {column!r} in ignore_columns. To train on the others, filter the stream."
        )
    origin, rows = origin_of(stream), stream.filter(_is_for_training, input_columns=column)
    reading = {column: f"{SPLIT}; those held out are skipped"}
    rows.origin = replace(origin, files=[], is_split=True, columns=origin.columns | reading)
    return rows

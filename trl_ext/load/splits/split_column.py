"""Apply a `split` column, or one like it, which holds some rows out for evaluation."""

import copy
import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from datasets import Dataset, IterableDataset

from trl_ext.core import BATCH_ROWS, AnyDataset, Json, Settings, python_rows, read_batches
from trl_ext.dialects import SPLIT
from trl_ext.errors import DataError
from trl_ext.load.files.paths import some_of
from trl_ext.load.files.split_names import HELD_OUT, is_split_name, mentions, splits_by_name, standard_split
from trl_ext.load.origin import origin_of, select_rows, with_origin

# Columns such as `set`, `partition`, `data_split` or `train_test`. Only their values show that they are splits.
_LIKE_SPLIT = re.compile(
    r"((data(set)?|train|test|val|eval)[ _/-]?)*(split|(sub)?set|partition|fold|train[ _/-]?test)([ _-]?(name|type))?"
)
_ALL_THAT_ARE_ONLY_ALIKE = "<set, partition and the like>"


def not_split_columns(settings: Settings) -> list[str]:
    """Return the `ignore_columns` for the functions here. Runs of earlier releases were divided by `split` alone."""
    return [*(settings.ignore_columns or ()), *([_ALL_THAT_ARE_ONLY_ALIKE] if settings.read_columns_by_name else [])]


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


def validation_and_test(held_out: AnyDataset | None, settings: Settings) -> tuple[AnyDataset | None, Dataset | None]:
    """Take the test rows out of those that the column holds out, if it has validation rows too."""
    if settings.legacy_hold_out or not isinstance(held_out, Dataset) or origin_of(held_out).prepared:
        return held_out, None
    if (column := _column(held_out, not_split_columns(settings))) is not None:
        values, of_row = _values(held_out, column)
        if set(HELD_OUT) <= set(splits := _splits(values)):
            is_test = (np.array(splits) == "test")[of_row]
            return _rows(held_out, ~is_test, column, "validation"), _rows(held_out, is_test, column, "test")
    return held_out, None


def is_divided(dataset: AnyDataset, ignore_columns: Collection[str]) -> bool:
    column = _column(dataset, ignore_columns) if isinstance(dataset, Dataset) else None
    return column is not None and _divides(_values(dataset, column)[0])


def undivided(dataset: AnyDataset, ignore_columns: Collection[str]) -> AnyDataset:
    """Mark rows that the user chose by name, so that the trainer doesn't split them again."""
    if not _candidates(dataset, ignore_columns):
        return dataset
    origin = replace(origin_of(dataset), is_split=True)
    if isinstance(dataset, Dataset):
        return with_origin(dataset, origin)
    stream = copy.copy(dataset)
    stream.origin = origin
    return stream


def _candidates(dataset: AnyDataset, ignore_columns: Collection[str]) -> list[str]:
    ignored, names = set(map(_plain, ignore_columns)), dataset.column_names or next(iter(dataset), ())
    if _ALL_THAT_ARE_ONLY_ALIKE in ignored:
        names = [name for name in names if _plain(name) == "split"]
    return [name for name in names if _plain(name) not in ignored and _LIKE_SPLIT.fullmatch(_plain(name))]


def _column(dataset: AnyDataset, ignore_columns: Collection[str]) -> str | None:
    """Return the column that has each row's split: `split`, unless only one like it divides the rows."""
    names = _candidates(dataset, ignore_columns)
    own = next((name for name in names if _plain(name) == "split"), None)
    if names == [own] or (own and _divides(_distinct(dataset, own))):
        return own
    alike = {name: _distinct(dataset, name) for name in names if name != own}
    for name, values in alike.items():
        if (others := _other_values(values)) and _divides([value for value in values if value]):
            raise DataError(
                f"The column {name!r} has names of splits beside {some_of([repr(each[:40]) for each in others])}, so "
                "it may mark held-out rows, or give subjects. To hold the test and validation rows out, rename it to "
                "'split'. To train on every row, name it in ignore_columns."
            )
    of_splits = [name for name, values in alike.items() if any(values) and not _other_values(values)]
    if len(dividing := [name for name in of_splits if _divides(alike[name])]) > 1:
        raise DataError(
            f"The columns {dividing} each mark training and held-out rows. Name all but one in ignore_columns."
        )
    return next(filter(None, [*dividing, own, *of_splits]), None)


def _distinct(dataset: AnyDataset, column: str) -> list[str]:
    """Return a column's distinct values. Of a stream, only the first rows are seen."""
    if isinstance(dataset, Dataset):
        return _values(dataset, column)[0]
    return list({_plain(row.get(column)): None for row in islice(dataset.with_format(None), BATCH_ROWS)})


def _other_values(values: list[str]) -> list[str]:
    return [value for value in values if value and not is_split_name(value)]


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

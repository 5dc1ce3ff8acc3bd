"""`load_data`: read files as people save them into a dataset in one of TRL's shapes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import pandas as pd
from datasets import Dataset, IterableDataset
from trl import DatasetMixtureConfig

from trl_ext.core import AnyDataset, Settings, as_names
from trl_ext.load.files.paths import Location
from trl_ext.load.files.typed_rows import dataset_records, read_frame, read_objects
from trl_ext.load.loader import Loader
from trl_ext.load.mixture import load_mixture
from trl_ext.load.origin import as_stream, origin_of
from trl_ext.load.splits.chooser import Splits

STREAMED_ROWS = 1000


def load_data(
    path: Location
    | Sequence[Location]
    | Sequence[Mapping[str, object] | Sequence[object]]
    | pd.DataFrame
    | DatasetMixtureConfig,
    *,
    columns: Mapping[str, str] | None = None,
    on_bad_rows: str = "error",
    encoding: str | None = None,
    split: str = "train",
    ignore_columns: Sequence[str] = (),
) -> AnyDataset:
    """Read a file, a folder, a glob or a list of them, a list of rows or a DataFrame, with every value as it was typed.

    Each dialect of conversation or of question and answer becomes `messages`. Other columns are kept. `path` may also
    be TRL's `DatasetMixtureConfig`, which is read as the command reads `datasets`.

    Args:
        columns: Renames columns first, as in `{"Query": "question", "Reply": "answer"}`.
        on_bad_rows: "error" stops at a malformed row; "drop" skips and counts it.
        encoding: The encoding of text files, where the guess would be wrong.
        split: Which rows to give, by the names of files, sheets or keys, or by a `split` column. "all" is every row.
        ignore_columns: Columns that are not read, whatever their names.
    """
    loader = Loader(columns, on_bad_rows, encoding, ignored=as_names(ignore_columns))
    if isinstance(path, pd.DataFrame):
        splits = loader.in_memory("the DataFrame", read_frame(path, loader.names))
    elif isinstance(path, DatasetMixtureConfig):
        if path.test_split_size:
            raise ValueError("load_data holds no rows out. Unset test_split_size, and set eval_fraction in SFTConfig.")
        mixed = load_mixture(path, loader)
        splits = Splits.of_datasets(
            "The mixture", {"train": as_stream(mixed) if path.streaming else mixed}, loader.ignored
        )
    elif isinstance(path, Dataset):
        splits = loader.in_memory("the dataset", dataset_records(path))
    elif isinstance(path, Mapping | bytes) or not isinstance(path, Iterable | os.PathLike):
        raise TypeError(f"load_data takes a path, a list of paths or rows, or a DataFrame, not {type(path).__name__}.")
    elif (items := [path] if isinstance(path, str | os.PathLike) else list(path)) and not _is_location(items[0]):
        rows = [items] if loader.names.is_message(items[0]) else items
        splits = loader.in_memory("the list", read_objects(rows, loader.names))
    elif odd := [item for item in items if not _is_location(item)]:
        raise TypeError(f"The list starts with a path, but contains a {type(odd[0]).__name__}. Load them separately.")
    else:
        splits = loader.open(cast(list[Location], items))
    dataset = splits.rows(split)
    loader.names.require_mapping_used()
    return dataset


def _is_location(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def first_rows(stream: IterableDataset, settings: Settings) -> Dataset:
    """Load the start of a stream, as much as `evaluate` takes."""
    loader = Loader(None, settings.on_bad_rows, None, settings.dataset_text_field)
    return loader.build([("row ", read_objects(stream.take(STREAMED_ROWS), loader.names))])


def with_portable_images(rows: Dataset, settings: Settings) -> Dataset:
    """Load rows that we haven't, so that their images' paths start at the root."""
    if origin_of(rows).files:
        return rows
    loader = Loader(None, "drop", None, settings.dataset_text_field, settings.ignore_columns or ())
    return loader.build([("row ", dataset_records(rows))])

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
from trl_ext.load.loaded import loadings_of, marked
from trl_ext.load.loader import Loader
from trl_ext.load.mixture import load_mixture
from trl_ext.load.origin import as_stream, origin_of
from trl_ext.load.splits.chooser import Splits
from trl_ext.load.templates import Templates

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
    prompt: str | None = None,
    answer: str | None = None,
    system: str | None = None,
    reasoning: str | None = None,
    image_folder: Location | None = None,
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
        prompt: With `answer`, and perhaps `system` and `reasoning`, a template over the columns, as in
            `"{passage}\\n\\n{question}"`. They make one exchange, and no other column gets into it.
        image_folder: Where images' paths may start, besides the file's folder and the working directory.
    """
    templates = Templates.among({"prompt": prompt, "answer": answer, "system": system, "reasoning": reasoning})
    loader = Loader(columns, on_bad_rows, encoding, "text", as_names(ignore_columns), templates, image_folder)
    dataset = open_source(path, loader).rows(split)
    loader.names.require_mapping_used()
    return dataset


def open_source(path: object, loader: Loader) -> Splits:
    """Open what `load_data` takes."""
    if isinstance(path, pd.DataFrame):
        return loader.in_memory("the DataFrame", read_frame(path, loader.names))
    if isinstance(path, DatasetMixtureConfig):
        if path.test_split_size:
            raise ValueError("load_data holds no rows out. Unset test_split_size, and set eval_fraction in SFTConfig.")
        mixed = load_mixture(path, loader)
        rows = as_stream(mixed) if path.streaming else mixed
        return Splits.of_datasets("The mixture", {"train": rows}, loader.ignored)
    if isinstance(path, Dataset):
        return loader.in_memory("the dataset", dataset_records(path), path.features)
    if isinstance(path, Mapping | bytes) or not isinstance(path, Iterable | os.PathLike):
        raise TypeError(f"load_data takes a path, a list of paths or rows, or a DataFrame, not {type(path).__name__}.")
    items = [path] if isinstance(path, str | os.PathLike) else list(path)
    if items and not isinstance(items[0], str | os.PathLike):
        rows = [items] if loader.names.is_message(items[0]) else items
        return loader.in_memory("the list", read_objects(rows, loader.names))
    if odd := [item for item in items if not isinstance(item, str | os.PathLike)]:
        raise TypeError(f"The list starts with a path, but contains a {type(odd[0]).__name__}. Load them separately.")
    return loader.open(cast(list[Location], items))


def first_rows(stream: IterableDataset, settings: Settings) -> Dataset:
    """Load the start of a stream, as much as `evaluate` takes."""
    loader = Loader(None, settings.on_bad_rows, None, settings.dataset_text_field)
    rows = loader.build("row ", read_objects(stream.take(STREAMED_ROWS), loader.names))
    return marked(rows, [*loadings_of(stream), *loadings_of(rows)])


def with_portable_images(rows: Dataset, settings: Settings) -> Dataset:
    """Load rows that we haven't, so that their images' paths start at the root."""
    if origin_of(rows).files:
        return rows
    loader = Loader(None, "drop", None, settings.dataset_text_field, settings.ignore_columns or ())
    return loader.build("row ", dataset_records(rows))

"""`load_data`: files as people save them, to a dataset in one of TRL's shapes."""

import codecs
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from datasets import Dataset

from trl_ext.errors import DataError, require_choice, warn
from trl_ext.files import (
    Found,
    Location,
    Origin,
    Readers,
    Source,
    choose_split,
    dataset_records,
    files_by_split,
    find_files,
    not_read,
    read_frame,
    read_objects,
    some_of,
    with_origin,
)
from trl_ext.pipeline.intake import Intake
from trl_ext.pipeline.prepared_folder import read_saved
from trl_ext.rows import ColumnNames, known_shapes
from trl_ext.settings import CHOICES, as_names
from trl_ext.support import offsets_of


class _NoSplitNamed(str):
    """The default, with which a folder is read whole. Any other "train" picks that split's files."""


_DEFAULT_SPLIT = _NoSplitNamed("train")


def load_data(
    path: Location | Sequence[Location] | Sequence[Mapping[str, object] | Sequence[object]] | pd.DataFrame,
    *,
    columns: Mapping[str, str] | None = None,
    on_bad_rows: str = "error",
    encoding: str | None = None,
    split: str = _DEFAULT_SPLIT,
    ignore_columns: Sequence[str] = (),
) -> Dataset:
    """Read a file, a folder, a glob or a list of them, a list of rows or a DataFrame, with every value as it was typed.

    Each dialect of conversation or of question and answer becomes `messages`. Other columns are kept.

    Args:
        columns: Renames columns first, as in `{"Query": "question", "Reply": "answer"}`.
        on_bad_rows: "error" stops at a malformed row; "drop" skips and counts it.
        encoding: The encoding of text files, where the guess would be wrong.
        split: Which split to take from a folder, a JSON file or a workbook that has several. If none is named, all of
            a folder's files are read.
        ignore_columns: Columns that are not read, whatever their names.
    """
    loader = Loader(columns, on_bad_rows, encoding, ignored=as_names(ignore_columns))
    if isinstance(path, pd.DataFrame):
        dataset = loader.build([("the DataFrame row ", read_frame(path, loader.names))])
    elif isinstance(path, Dataset):
        dataset = loader.build([("the dataset row ", dataset_records(path))])
    elif isinstance(path, Mapping | bytes) or not isinstance(path, Iterable | os.PathLike):
        raise TypeError(f"load_data takes a path, a list of paths or rows, or a DataFrame, not {type(path).__name__}.")
    elif (items := [path] if isinstance(path, str | os.PathLike) else list(path)) and not _is_location(items[0]):
        rows = [items] if loader.names.is_message(items[0]) else items
        dataset = loader.build([("the list row ", read_objects(rows, loader.names))])
    elif odd := [item for item in items if not _is_location(item)]:
        raise TypeError(f"The list opens with a path, and also holds a {type(odd[0]).__name__}. Load the two apart.")
    else:
        dataset = loader.load(cast(list[Location], items), split, picks_files=split is not _DEFAULT_SPLIT)
    loader.names.require_mapping_used()
    return dataset


def _is_location(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


class Loader:
    """Builds datasets, each from any number of sources."""

    origin: Origin  # of the dataset that was built last

    def __init__(
        self,
        columns: Mapping[str, str] | None,
        on_bad_rows: str,
        encoding: str | None,
        text_field: str = "text",
        ignored: Sequence[str] = (),
    ) -> None:
        require_choice("on_bad_rows", on_bad_rows, CHOICES["on_bad_rows"])
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding that Python knows. Try 'utf-8' or 'cp1251'.") from None
        self.on_bad_rows = on_bad_rows
        self.names = ColumnNames(columns, known_shapes(text_field, prefer_text=text_field != "text"), ignored)
        self.readers = Readers(self.names, encoding, text_field)
        self.only_columns: list[str] | None = None  # an entry of a mixture can choose

    def find(self, location: Location) -> tuple[Found, list[str]]:
        """The data files there, and a note for each kind of file that is left out or in doubt."""
        found, notes = find_files(location, self.readers.formats), []
        if found.in_other_formats:
            notes.append(
                not_read(found.in_other_formats, f"their names don't end in {', '.join(self.readers.formats)}")
            )
        if found.is_search and (strays := self.readers.strays(found.files)):
            notes.append(f"{not_read(strays, 'they seem only to lie beside the data')} Name a file to have it read.")
            found = found._replace(files=sorted(set(found.files).difference(strays)))
        if documents := self.readers.odd_documents(found.files):
            notes.append(
                f"Read as documents to train on, beside other rows: {some_of(documents)}. Move any notes away."
            )
        return found, notes

    def load(self, locations: Sequence[Location], split: str = "train", *, picks_files: bool = False) -> Dataset:
        groups, notes = [], []
        for location in locations:
            found, left_out = self.find(location)
            files, of_splits = _of_split(found, location, split, picks_files)
            groups.append(files)
            notes += left_out + of_splits
        files = [file for group in groups for file in group]
        if len(files) == 1 and files[0].is_dir():
            return self.names.of_dataset(_saved_split(files[0], split))
        dataset = self.load_rows(files, split, notes)
        by_file = offsets_of(np.bincount(self._file_of_source[self.origin.source_of_row], minlength=len(files)))
        sizes = np.diff(by_file[offsets_of(list(map(len, groups)))]).tolist()
        self.origin = self.origin.with_entries(list(map(str, locations)), sizes)
        return with_origin(dataset, self.origin)

    def load_rows(self, files: list[Path], split: str, notes: Sequence[str] = ()) -> Dataset:
        guesses: dict[str, list[tuple[Path, str]]] = defaultdict(list)
        owners: list[int] = []

        def sources() -> Iterator[Source]:
            for number, file in enumerate(files):

                def tell(what: str, file: Path = file) -> None:
                    guesses[re.sub(r"(?<= )[\d,]+|\[.*\]", "", what)].append((file, what))  # one note for all alike

                saved = [(f"{file} row ", dataset_records(_saved_split(file, split)))] if file.is_dir() else None
                for source in saved or self.readers.sources(file, split, tell):
                    owners.append(number)
                    yield source

        try:
            dataset = self.build(sources())
        finally:  # a guess may be what an error comes from
            told = [*(f"{some_of([*dict(alike)], 3)}: {alike[0][1]}" for alike in guesses.values()), *notes]
            for note in told:
                warn(note)
        self.origin.notes += told
        self._file_of_source = np.array(owners)
        return dataset

    def build(self, sources: Iterable[Source]) -> Dataset:
        intake = Intake(self.names, self.on_bad_rows, self.only_columns)
        self.origin = intake.origin
        return intake.dataset(sources)

    def tell(self, note: str) -> None:
        """Warn, and put it in the report of the dataset that was built last."""
        self.origin.notes.append(note)
        warn(note)


def _of_split(found: Found, location: Location, split: str, picks_files: bool) -> tuple[list[Path], list[str]]:
    """The files to read, and what to say of the choice."""
    if not found.is_search or split == "all":
        return found.files, []
    folder = Path(location).expanduser()
    root = folder if folder.is_dir() else Path(os.path.commonpath([file.parent for file in found.files]))
    by_split = files_by_split(found.files, root, {split})
    if not picks_files:
        held_out = [file for name, files in by_split.items() if name != "train" for file in files]
        is_mixed = held_out and "train" in by_split and folder.is_dir()
        note = f"{some_of(held_out)} seem held out, and are read with the rest. split='train' leaves them out."
        return found.files, [note] if is_mixed else []
    if list(by_split) == ["train"] and split in files_by_split([root.resolve()], root.resolve().parent, {split}):
        return found.files, []  # the folder is that split
    chosen = by_split[choose_split(list(by_split), split, str(location))]
    unread = sorted(set(found.files).difference(chosen))
    return chosen, [not_read(unread, f"their names don't put them in {split!r}")] if unread else []


def _saved_split(folder: Path, split: str) -> Dataset:
    splits = read_saved(folder)
    if split not in splits and len(splits) > 1:
        raise DataError(f"{folder} has the splits {list(splits)} and no {split!r}. Name one of them.")
    return splits[split] if split in splits else next(iter(splits.values()))

"""Find the files at the user's paths, and read them into datasets."""

import codecs
import re
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby
from mimetypes import guess_type
from pathlib import Path

import numpy as np
from datasets import Dataset

from trl_ext.core import CHOICES
from trl_ext.dialects import known_shapes
from trl_ext.errors import DataError, require_choice, warn
from trl_ext.load.files.paths import Found, Location, find_files, format_of, not_read, some_of
from trl_ext.load.files.readers import Input, Readers
from trl_ext.load.files.records import Record, Tell
from trl_ext.load.files.split_names import NamedSplit, splits_of_keys
from trl_ext.load.files.typed_rows import dataset_records
from trl_ext.load.intake import Intake
from trl_ext.load.names import ColumnNames, listed
from trl_ext.load.origin import origin_of, with_origin
from trl_ext.load.saved import read_saved
from trl_ext.load.splits.chooser import Splits
from trl_ext.load.splits.parts import Part, PartKey, parts_found


def _all_rows(new_loader: "partial[Loader]", locations: Sequence[Location]) -> Dataset:
    return new_loader().open(locations).rows("all")


class Loader:
    """Builds datasets, each from any number of files."""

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
        self.on_bad_rows, self.ignored = on_bad_rows, ignored
        self.names = ColumnNames(columns, known_shapes(text_field, prefer_text=text_field != "text"), ignored)
        self.readers = Readers(self.names, encoding, text_field)
        self.only_columns: list[str] | None = None  # an entry of a mixture can choose
        self.evaluated: set[PartKey] = set()  # what must not be read for training
        # For `all_rows`, which is pickled with its dataset.
        self._another = partial(Loader, columns, on_bad_rows, encoding, text_field, ignored)
        self._saved: dict[Path, dict[str, Dataset]] = {}

    def build(self, inputs: Iterable[Input]) -> Dataset:
        return self._intake().dataset(inputs)

    def _intake(self) -> Intake:
        return Intake(self.names, self.on_bad_rows, self.only_columns)

    def in_memory(self, place: str, records: Iterator[Record]) -> Splits:
        return Splits.of_datasets(place, {"train": self.build([(f"{place} row ", records)])}, self.ignored)

    def open(self, locations: Sequence[Location], *, keeps_saved: bool = True) -> Splits:
        """Find the splits, without reading a row. With `keeps_saved`, a lone `save_to_disk` folder stays as it is."""
        parts: list[Part] = []
        notes: list[str] = []
        for number, location in enumerate(locations):
            found, left_out = self._find(location)
            for whole in parts_found(found, location, number):
                parts += whole.divided(self._members(whole.file))
            notes += left_out

        def read(chosen: Sequence[Part]) -> Dataset:
            if keeps_saved and len(chosen) == 1 and chosen[0].file.is_dir():
                return self.names.of_dataset(self._saved[chosen[0].file][str(chosen[0].member)])
            return self._read(chosen, locations, notes)

        all_rows = partial(_all_rows, self._another, locations)
        return Splits(some_of(locations), parts, read, self.ignored, all_rows, set(self.evaluated))

    def _find(self, location: Location) -> tuple[Found, list[str]]:
        """Return the data files there, and a note for each kind of file that is left out."""
        found, notes = find_files(location, self.readers.formats), []
        if found.in_other_formats:
            self.readers.require_readable(found)
        # The rows may name the images beside them.
        if others := [
            file for file in found.in_other_formats if not str(guess_type(file.name)[0]).startswith("image/")
        ]:
            notes.append(not_read(others, f"their names don't end in {', '.join(self.readers.formats)}"))
        if found.is_search and (strays := self.readers.strays(found.files)):
            notes.append(f"{not_read(strays, 'they do not seem to be data files')} Name a file to have it read.")
            found = found._replace(files=sorted(set(found.files).difference(strays)))
        return found, notes

    def _members(self, file: Path) -> dict[str, NamedSplit]:
        if not file.is_dir():
            return self.readers.members(file)
        self._saved[file] = read_saved(file)
        return {name: NamedSplit(split) for name, split in splits_of_keys(list(self._saved[file])).items()}

    def _read(self, parts: Sequence[Part], locations: Sequence[Location], left_out: list[str]) -> Dataset:
        guesses: dict[str, list[tuple[Path, str]]] = defaultdict(list)
        owners: list[Part] = []  # of each input
        intake = self._intake()

        def inputs() -> Generator[Input, None, None]:
            for (file, _), group in groupby(parts, lambda part: (part.file, part.location)):

                def tell(what: str, file: Path = file) -> None:
                    guesses[re.sub(r"(?<= )[\d,]+|\[.*\]", "", what)].append((file, what))  # one note for all alike

                of_file, intake.folder = list(group), file.parent
                for found in self._inputs(file, [part.member for part in of_file if part.member is not None], tell):
                    owners.append(of_file[0])
                    yield found

        try:
            # Closed here, or after an error a workbook would stay open and later put back old warning filters.
            with closing(inputs()) as opened:
                dataset = intake.dataset(opened)
        finally:  # a guess may be what an error comes from
            told = [*(f"{some_of([*dict(alike)], 3)}: {alike[0][1]}" for alike in guesses.values()), *left_out]
            for note in told:
                warn(note)
        origin = origin_of(dataset)
        location_of_row = np.array([part.location for part in owners])[origin.file_of_row]
        self._refuse_stray_documents(dataset, parts, location_of_row)
        origin = replace(origin, notes=[*origin.notes, *told, *self._unread_keys(parts)])
        sizes = np.bincount(location_of_row, minlength=len(locations)).tolist()
        return with_origin(dataset, origin.with_sources(list(map(str, locations)), sizes))

    def _inputs(self, file: Path, members: list[str], tell: Tell) -> Iterator[Input]:
        if file.is_dir():
            return ((f"{file} row ", dataset_records(self._saved[file][name])) for name in members)
        return self.readers.inputs(file, members, tell)

    def _unread_keys(self, parts: Sequence[Part]) -> list[str]:
        files = {
            part.file: keys for part in parts if part.file.is_file() and (keys := self.readers.unread_keys(part.file))
        }
        keys = tuple(dict.fromkeys(key for of_file in files.values() for key in of_file))
        return [f"{some_of(list(files), 3)}: beside the rows, and not trained on: {listed(keys)}."] if files else []

    def _refuse_stray_documents(self, dataset: Dataset, parts: Sequence[Part], location_of_row: np.ndarray) -> None:
        """Raise if a .txt file is among conversations, where it is as likely to be someone's notes as data."""
        documents = [part for part in parts if format_of(part.file) == ".txt"]
        if not documents or self.readers.text_field not in dataset.column_names:
            return
        is_no_text = dataset.data[self.readers.text_field].is_null().to_numpy(zero_copy_only=False)
        with_other_rows = set(np.unique(location_of_row[is_no_text]).tolist())
        if strays := [part.file for part in documents if part.location in with_other_rows]:
            raise DataError(
                f"{some_of(strays)} lies beside rows that aren't plain text, so it may be notes, or a document to "
                "train on. If it is notes, move it away, or name the other files with a glob. If it is a document, "
                "name it and the other files one by one, in a list or a mixture."
            )

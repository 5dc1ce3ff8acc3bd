"""Find the files at the user's paths, and read them into datasets."""

import codecs
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, Features, IterableDataset

from trl_ext.core import CHOICES, AnyDataset, Row
from trl_ext.dialects import known_shapes
from trl_ext.errors import BadRow, DataError, require_choice, warn
from trl_ext.load.files.paths import Location, format_of, some_of
from trl_ext.load.files.readers import Input, Readers
from trl_ext.load.files.records import Record
from trl_ext.load.files.typed_rows import dataset_records
from trl_ext.load.intake import Intake
from trl_ext.load.loaded import Loading, loadings_of, marked
from trl_ext.load.names import AbsentColumns, ColumnNames, listed
from trl_ext.load.origin import origin_of, with_origin
from trl_ext.load.splits.chooser import Splits
from trl_ext.load.splits.parts import Part, PartKey, parts_found
from trl_ext.load.templates import TEMPLATES, Templates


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
        templates: Templates | None = None,
        image_folder: Location | None = None,
    ) -> None:
        self.templates, self.image_folder = templates, Path(image_folder).expanduser() if image_folder else None
        if self.image_folder and not self.image_folder.is_dir():
            raise ValueError(f"image_folder: {image_folder} is no folder. The working directory is {Path.cwd()}.")
        require_choice("on_bad_rows", on_bad_rows, CHOICES["on_bad_rows"])
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding that Python knows. Try 'utf-8' or 'cp1251'.") from None
        self.on_bad_rows, self.ignored = on_bad_rows, ignored
        self.names = ColumnNames(columns, known_shapes(text_field, prefer_text=text_field != "text"), ignored)
        self.names.use(templates)
        self.readers = Readers(self.names, encoding, text_field)
        self.only_columns: list[str] | None = None  # an entry of a mixture can choose
        self.evaluated: set[PartKey] = set()  # what must not be read for training
        # For `all_rows`, which is pickled with its dataset.
        self._another = partial(Loader, columns, on_bad_rows, encoding, text_field, ignored, templates, image_folder)

    def _intake(self) -> Intake:
        return Intake(self.names, self.on_bad_rows, self.only_columns, self.image_folder)

    def build(self, prefix: str, records: Iterator[Record], features: Features | None = None) -> Dataset:
        intake = self._intake()
        intake.features = features or Features()
        return intake.dataset([(prefix, records)])

    def in_memory(self, place: str, records: Iterator[Record], features: Features | None = None) -> Splits:
        return Splits.of_datasets(place, {"train": self.build(f"{place} row ", records, features)}, self.ignored)

    @property
    def rewrites_rows(self) -> bool:
        return bool(self.names.templates or self.image_folder)

    def adopt(self, dataset: AnyDataset, place: str) -> AnyDataset:
        """Read what `datasets` has opened as a file is read. Its rows are only copied if an option changes them."""
        if origin_of(dataset).prepared:
            return self.names.of_dataset(dataset)
        if self.rewrites_rows and isinstance(dataset, Dataset):
            return self.build(f"{place} row ", dataset_records(dataset), dataset.features)
        if self.image_folder:
            raise ValueError("image_folder doesn't apply to a stream. Turn streaming off, or give whole paths.")
        renamed = self.names.of_dataset(dataset) if self.names.mapping else dataset
        if templates := self.names.templates:
            return marked(self._with_templates(renamed, templates, place), [Loading(TEMPLATES, self.names.options)])
        return marked(renamed, loadings_of(dataset) or [Loading(None, self.names.options)])

    def _with_templates(self, stream: IterableDataset, templates: Templates, place: str) -> IterableDataset:
        """A row that the templates leave blank becomes a bad row of the stream."""
        features, first = stream.features or {}, next(iter(stream), Row())
        if absent := [field for field in templates.fields if field not in templates.found_in(first)]:
            message = f"{place} has no {{{absent[0]}}}, only the columns {listed(first)}. Correct the field."
            raise AbsentColumns(message, absent == templates.fields)

        def exchange(row: Row) -> Row:
            with suppress(BadRow):
                return {"messages": templates.applied(row, features)["messages"]}
            return {"messages": None}

        return stream.map(exchange, remove_columns=[name for name in first if templates.consumes(name, first)])

    def open(self, locations: Sequence[Location], *, keeps_saved: bool = True) -> Splits:
        """Find the splits, without reading a row. With `keeps_saved`, a lone `save_to_disk` folder stays as it is."""
        parts: list[Part] = []
        notes: list[str] = []
        for number, location in enumerate(locations):
            found, left_out = self.readers.find(location)
            for whole in parts_found(found, location, number):
                parts += whole.divided(self.readers.members(whole.file))
            notes += left_out

        def read(chosen: Sequence[Part]) -> Dataset:
            if keeps_saved and len(chosen) == 1 and chosen[0].file.is_dir():
                saved = self.readers.saved[chosen[0].file][str(chosen[0].member)]
                is_renamed_later = self.names.mapping or self.rewrites_rows
                return self.adopt(saved if is_renamed_later else self.names.of_dataset(saved), str(chosen[0].file))
            return self._read(chosen, locations, notes)

        all_rows = partial(_all_rows, self._another, locations)
        return Splits(some_of(locations), parts, read, self.ignored, all_rows, set(self.evaluated))

    def _read(self, parts: Sequence[Part], locations: Sequence[Location], left_out: list[str]) -> Dataset:
        guesses: dict[str, list[tuple[Path, str]]] = defaultdict(list)
        owners: list[Part] = []  # of each input
        intake = self._intake()

        def inputs() -> Generator[Input, None, None]:
            for (file, _), group in groupby(parts, lambda part: (part.file, part.location)):

                def tell(what: str, file: Path = file) -> None:
                    guesses[re.sub(r"(?<= )[\d,]+|\[.*\]", "", what)].append((file, what))  # one note for all alike

                of_file, intake.folder = list(group), file.parent
                intake.features = self._features_of(of_file[0]) if self.names.templates else Features()
                members = [part.member for part in of_file if part.member is not None]
                for found in self.readers.inputs(file, members, tell):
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

    def _features_of(self, part: Part) -> Features:
        if part.file.is_dir():
            return self.readers.saved[part.file][str(part.member)].features
        with suppress(pa.ArrowException, OSError):  # no Parquet file, or one whose reader will say what is wrong
            return Features.from_arrow_schema(pq.read_schema(part.file))
        return Features()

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

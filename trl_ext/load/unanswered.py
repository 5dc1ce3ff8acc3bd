"""Read rows that need no answers as a run read its own, and keep each one's cells as they are."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import cast

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, Features

from trl_ext.core import Row, Settings, plain_name
from trl_ext.dialects import Shape, known_shapes
from trl_ext.errors import BadRow, DataError, warn
from trl_ext.load.files.json_lines import LineBlock
from trl_ext.load.files.paths import Location, format_of
from trl_ext.load.files.readers import Input, Readers
from trl_ext.load.files.records import Record
from trl_ext.load.files.typed_rows import dataset_records, read_frame, read_objects
from trl_ext.load.intake import Intake
from trl_ext.load.names import ColumnNames, listed
from trl_ext.load.run_data import DataSpec
from trl_ext.load.templates import Templates

NUMBER = "trl_ext_number"  # a column that counts the rows as they were given
STAND_IN = "A"  # an answer, which lets the stages of training find the prompt
_CONVERSATIONS = ("messages", "ShareGPT", "conversation", "Gemini")
_UNKNOWN_WORDS = "The run didn't store how its rows became prompts, as with a formatting_func or token ids"


@dataclass
class UnansweredReader:
    """`readings` and `formats` are the run's. A `prompt` replaces its template of that name.

    Unless `knows_questions`, the run had unknown words around a question, so only a whole prompt is read.
    """

    settings: Settings
    readings: list[Row]
    formats: Sequence[str]
    knows_questions: bool = True
    prompt: str | None = None
    encoding: str | None = None
    image_folder: str | os.PathLike[str] | None = None
    types: pa.Schema | None = field(default=None, init=False)  # of the cells, if the data has any

    def read(self, data: object, keep_cells: Callable[[Row], None]) -> Dataset:
        """Return the rows with a stand-in for each missing answer. `keep_cells` gets each row as it was given."""
        if not isinstance(data, str | os.PathLike | pd.DataFrame | Dataset):
            if not isinstance(data, Iterable) or isinstance(data, dict | bytes):
                raise TypeError(f"The data must be a path, a dataset, a DataFrame or rows, not {type(data).__name__}.")
            data = list(data)
        names, folder = self._fitting(data)
        intake, count = Intake(names, self.settings.on_bad_rows, None, folder), 0

        def numbered(records: Iterable[Record | LineBlock]) -> Iterator[Record]:
            nonlocal count
            for line, row, size in _records(records):
                if not isinstance(row, BadRow):
                    keep_cells(row)
                    row, count = type(row)(row | {NUMBER: count}), count + 1
                yield line, row, size

        with closing(self._inputs(data, names, intake, warn)) as inputs:
            return intake.dataset((place, numbered(records)) for place, records in inputs)

    def _fitting(self, data: object) -> tuple[ColumnNames, Path | None]:
        """Choose the one of the run's ways to read whose columns the first row has."""
        specs = [DataSpec.from_options(reading) for reading in self.readings or [{}]]
        ways = {repr((spec.columns, self._templates(spec))): self._names(spec) for spec in specs}
        fitting = [names for names in ways.values() if self._fits(names, self._first_row(data, names))]
        if len(fitting) > 1 and any(names.templates for names in fitting):
            raise DataError("Several entries of the run's mixture have templates that fit this data. Give --prompt.")
        if not (fitting or self.prompt):  # a conversation is a whole prompt, whatever templates the run had
            names = self._column_names(None, [shape for shape in self._shapes() if shape.name in _CONVERSATIONS])
            fitting = [names] if self._fits(names, self._first_row(data, names)) else []
        if not fitting:
            names = next(iter(ways.values()))
            wanted = "None of them is a known prompt" if self.knows_questions else _UNKNOWN_WORDS
            wanted = f"The prompt is {names.templates.prompt!r}" if names.templates else wanted
            raise DataError(
                f"The data has the columns {listed(self._first_row(data, names))}. {wanted}. Rename a column, or say "
                'which make the prompt, with the words that the run had around them: --prompt "{COLUMN}"'
            )
        folders = [self.image_folder, *(spec.image_folder for spec in specs if Path(spec.image_folder or "").is_dir())]
        return fitting[0], next((Path(folder) for folder in folders if folder), None)

    def _templates(self, spec: DataSpec) -> Templates | None:
        if self.prompt:
            given = Templates.among({"prompt": self.prompt, "answer": "{answer}"})
            return given and replace(given, answer=STAND_IN, system=getattr(spec.templates, "system", None))
        return spec.templates and replace(spec.templates, answer=STAND_IN, reasoning=None)

    def _names(self, spec: DataSpec) -> ColumnNames:
        names = self._column_names(None if self.prompt else spec.columns, self._shapes())
        names.use(self._templates(spec))
        return names

    def _column_names(self, mapping: Mapping[str, str] | None, shapes: list[Shape]) -> ColumnNames:
        names = ColumnNames(mapping, shapes, self.settings.ignore_columns or ())
        names.keeps_unnamed = True
        return names

    def _shapes(self) -> list[Shape]:
        """Return the shapes without their answers: conversations, then the run's own formats, then the others."""
        field = self.settings.dataset_text_field
        shapes = {shape.name: shape for shape in known_shapes(field, prefer_text=False) if not shape.is_preference}
        del shapes["pre-tokenized"]
        text, exchange = shapes.pop("text"), shapes["prompt/response"]
        ordered = sorted(
            shapes.values(), key=lambda shape: (shape.name not in _CONVERSATIONS, shape.name not in self.formats)
        )
        by_column: dict[str, Shape] = {}
        for shape in ordered:
            if self.knows_questions or shape.name in (*_CONVERSATIONS, *self.formats):
                name = shape.name.removesuffix("/completion")  # a row of that shape would need its completion
                unanswered = Shape(
                    name, shape.required[:1], shape.columns[1:], partial(_answered, shape), shape.looks_at
                )
                by_column.setdefault(shape.required[0], unanswered)
        if "text" in self.formats:
            return [text, *by_column.values()]
        of_text = Shape("text as a prompt", (field,), (), lambda row: _answered(exchange, {"prompt": row.pop(field)}))
        return [*by_column.values(), *([of_text] if self.knows_questions else [])]

    def _fits(self, names: ColumnNames, row: Row) -> bool:
        if names.templates:
            renamed = {names.mapping.get(plain_name(name), name): value for name, value in row.items()}
            return len(names.templates.found_in(renamed)) == len(names.templates.fields)
        return bool(names.required_in(list(row)))

    def _first_row(self, data: object, names: ColumnNames) -> Row:
        with closing(self._inputs(data, names, None, lambda note: None)) as inputs:
            rows = ((f"{place}{line}", row) for place, records in inputs for line, row, _ in _records(records))
            first = next(rows, None)
            if first is None:
                raise DataError(f"{data if isinstance(data, str | os.PathLike) else 'The data'} has no rows.")
            found = next((row for _, row in chain([first], rows) if not isinstance(row, BadRow)), None)
        if found is None:
            raise DataError(f"{first[0]}: {first[1]}. No row can be read.")
        return found

    def _inputs(
        self, data: object, names: ColumnNames, intake: Intake | None, tell: Callable[[str], None]
    ) -> Generator[Input, None, None]:
        if isinstance(data, pd.DataFrame):
            yield "the DataFrame row ", read_frame(data, names)
        elif isinstance(data, Dataset):
            self._note(data.features.arrow_schema, intake)
            yield "the dataset row ", dataset_records(data)
        elif isinstance(data, list) and not any(isinstance(item, str | os.PathLike) for item in data):
            yield "the list row ", read_objects(data, names)
        else:
            readers = Readers(names, self.encoding, NUMBER)  # which skips no row for its empty text
            found = list(map(readers.find, cast(list[Location], data if isinstance(data, list) else [data])))
            files = [file for of_location, _ in found for file in of_location.files]
            for note in (note for _, notes in found for note in notes):
                tell(note)
            for file in files:
                if format_of(file) == ".txt":
                    raise DataError(f"{file} may be one prompt or many. Save them as a column of a CSV file.")
                if intake:
                    intake.folder = file.parent
                    if format_of(file) == ".parquet" and len(files) == 1:
                        self._note(pq.read_schema(file), intake)
                yield from readers.inputs(file, list(readers.members(file)), lambda note: tell(f"{file}: {note}"))  # noqa: B023

    def _note(self, types: pa.Schema, intake: Intake | None) -> None:
        self.types = pa.schema([column for column in types if "extension<" not in str(column.type)])
        if intake:  # which needs them only for the names of classes, and `datasets` doesn't know every type
            numbers = [column for column in types if pa.types.is_integer(column.type)]
            intake.features = Features.from_arrow_schema(pa.schema(numbers, types.metadata))


def _records(items: Iterable[Record | LineBlock]) -> Iterator[Record]:
    return (record for item in items for record in (item.records() if isinstance(item, LineBlock) else [item]))


def _answered(shape: Shape, row: Row) -> Row:
    row.update(dict.fromkeys(shape.required[1:], STAND_IN))
    return shape.convert(row)

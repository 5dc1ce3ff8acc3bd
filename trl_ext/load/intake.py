"""Convert records into one dataset in TRL's shapes, with each row's origin and a count of what was left out."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features

from trl_ext.core import MAX_ROW_CHARACTERS, TOO_LARGE, Json, Row, as_text, plain_name, without_full_collections
from trl_ext.dialects import (
    IGNORED,
    IMAGE_COLUMNS,
    OPTIONAL_COLUMNS,
    Shape,
    convert,
    convert_plain,
    images_of,
    is_metadata,
    messages_with,
    normalize_messages,
    parse,
    reading_of,
    with_columns_of_images,
    with_message_cells,
    worth_naming,
)
from trl_ext.errors import DROP_HINT, BadRow, DataError, from_data, warn
from trl_ext.images import grounding_placeholder, portable
from trl_ext.load.files.json_lines import LineBlock
from trl_ext.load.files.paths import some_of
from trl_ext.load.files.readers import Input
from trl_ext.load.files.records import Record
from trl_ext.load.files.tables import TableRow
from trl_ext.load.files.typed_rows import dataset_records
from trl_ext.load.loaded import Loading, loadings_of, marked
from trl_ext.load.names import AbsentColumns, ColumnNames, listed, unknown_columns
from trl_ext.load.origin import Origin, origin_of, with_origin
from trl_ext.load.spool import Spool
from trl_ext.load.templates import TEMPLATES, Templates
from trl_ext.report import Tally, add_unused, unused_name

# Each column costs memory in every row, also in those that lack it.
MAX_LATE_COLUMNS = 200
_MOST_BAD_ROWS = 1000  # that are read in search of a good one
# An unused column must not make the row look like another shape later.
_SHADOWING = frozenset(("input_ids", "messages", "conversations", "completion", "text"))


class _Form(NamedTuple):
    """What all rows with the same keys have in common."""

    renames: dict[str, str] | None
    has_rivals: bool  # the columns of a shape that would win, if a row filled them


class Intake:
    """Builds one dataset from records. `only_columns` are those that an entry of a mixture chose."""

    def __init__(
        self, names: ColumnNames, on_bad_rows: str, only_columns: list[str] | None, image_folder: Path | None
    ) -> None:
        self.image_folder = image_folder
        self.names, self.on_bad_rows, self.only_columns = names, on_bad_rows, only_columns
        self.origin, self._absent_columns = Origin(is_converted=True), set(only_columns or ())
        self._kept_columns: set[str] = set()
        self._room = MAX_LATE_COLUMNS
        self._unused: Counter[str] = Counter()
        self._further_columns: dict[str, dict[str, None]] = defaultdict(dict)  # by the name of the shape
        self._columns_of: dict[str, dict[str, None]] = defaultdict(dict)  # by the same
        self._places: dict[str, list[str]] = defaultdict(list)
        # Of the input being read.
        self._shape: Shape | None = None
        self._unknown: DataError | None = None
        self._forms: dict[tuple[str, ...], _Form] = {}
        self._fields_found: set[str] = set()
        self._columns_seen: dict[str, None] = {}
        self.folder = Path()  # at which the paths of its images may start
        self.features = Features()  # if it has any, for the names of its classes

    def dataset(self, inputs: Iterable[Input]) -> Dataset:
        origin, lines = self.origin, []
        with closing(Spool()) as spool, without_full_collections():
            for prefix, records in inputs:
                lines.append(self._spool_input(prefix, records, spool))
                origin.files.append(prefix)
            skipped = origin.skipped
            if not any(lines):
                cause = (
                    f"every row is malformed, the first at {skipped.problem}" if skipped.count else "no file was given"
                )
                raise DataError(f"There is no row to load: {cause}.")
            if self._absent_columns:
                place = _whole(origin.files[0])
                raise DataError(f"{place}: no row has {sorted(self._absent_columns)}. Correct the entry's `columns`.")
            if skipped.count:
                warn(f"Skipped {skipped.count:,} malformed rows, the first at {skipped.problem}.")
            origin.file_of_row = np.repeat(np.arange(len(lines), dtype=np.int32), list(map(len, lines)))
            origin.line_of_row, origin.unused = np.concatenate(lines), add_unused({}, +self._unused)
            origin.notes += self._notes()
            options = self.names.options | ({"image_folder": str(self.image_folder)} if self.image_folder else {})
            return with_origin(
                marked(spool.dataset(), (Loading(name, options, [*self._columns_of[name]]) for name in self._places)),
                origin,
            )

    def _notes(self) -> Iterator[str]:
        for shape, columns in self._further_columns.items():
            if columns:
                places = f"{some_of(self._places[shape], 3)} {'is' if len(self._places[shape]) == 1 else 'are'}"
                yield f"{places} read as {shape}; not trained on: {listed(columns)}."
        if self._room < 0:
            warn(note := f"Of the columns that the first row lacks, only the first {MAX_LATE_COLUMNS} are kept.")
            yield note

    def _spool_input(self, prefix: str, records: Iterable[Record | LineBlock], spool: Spool) -> "array[int]":
        """Convert and spool each record, and return the line of each kept row."""
        self._shape, self._unknown, self._forms = None, None, {}
        self._fields_found, self._columns_seen, first_problem, bad_rows = set(), {}, None, 0
        lines, skipped_before, blocks_not_plain = array("q"), self.origin.skipped.count, 0
        for item in records:
            if isinstance(item, LineBlock) and self._shape and item.size > 10 and blocks_not_plain < 3:
                if columns := self._plain_columns(item, self._shape):
                    spool.add_columns(columns)
                    lines.extend(range(item.first, item.first + item.size))
                    blocks_not_plain = 0
                    continue
                blocks_not_plain += 1
            for line, raw, size in item.records() if isinstance(item, LineBlock) else [item]:
                try:
                    spool.add(self._row(raw, size, prefix, line), size)
                    lines.append(line)
                except BadRow as problem:
                    self._skip(f"{prefix}{line}", problem)
                    first_problem, bad_rows = first_problem or f"{prefix}{line}: {problem}.", bad_rows + 1
                if first_problem and self.on_bad_rows == "error" and (lines or bad_rows >= _MOST_BAD_ROWS):
                    self._refuse(first_problem, prefix, has_good_rows=bool(lines))
        if first_problem and self.on_bad_rows == "error":
            self._refuse(first_problem, prefix, has_good_rows=bool(lines))
        self._require_fields(prefix)
        if self._shape is None and self._unknown:
            raise self._unknown
        if not lines and self.origin.skipped.count == skipped_before:
            raise DataError(f"{_whole(prefix)} is empty: it has no row of data.")
        return lines

    def _refuse(self, problem: str, prefix: str, *, has_good_rows: bool) -> NoReturn:
        """Dropping bad rows is only advised if that would leave one."""
        if not has_good_rows:
            self._require_fields(prefix)
        raise DataError(f"{problem} {DROP_HINT}" if has_good_rows else problem)

    def _require_fields(self, prefix: str) -> None:
        fields = self.names.templates.fields if self.names.templates and self._columns_seen else []
        if absent := [field for field in fields if field not in self._fields_found]:
            raise AbsentColumns(
                f"{_whole(prefix)} has no {{{absent[0]}}}, only the columns {listed(self._columns_seen)}. Correct the "
                "field, or write {{ and }} for braces that are text.",
                not self._fields_found,
            )

    def _row(self, raw: Row | BadRow, size: int, prefix: str, line: int) -> Row:
        """Convert one row. The first row of an input decides the shape of all."""
        if isinstance(raw, BadRow):
            raise raw
        if size > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        is_table_row = isinstance(raw, TableRow)
        if self.only_columns is not None:
            self._absent_columns.difference_update(raw)
            raw = {name: raw[name] for name in self.only_columns if name in raw}
        self.origin.first_row = self.origin.first_row or dict(raw)
        if templates := self.names.templates:
            return self._exchange(raw, templates, prefix)
        if (shape := self._shape) is None:
            if (shape := self._shape_of_first(raw)) is None:
                self._unknown = self._unknown or DataError(f"{prefix}{line}: {unknown_columns(raw)}")
                columns = from_data(listed(raw))
                raise self._unknown if self.on_bad_rows == "error" else BadRow(f"it has only the columns {columns}")
            self._shape = shape
            self._places[shape.name].append(_whole(prefix))
        if (form := self._forms.get(keys := tuple(raw))) is None:
            form = self._form(raw, shape)
            self._forms |= {keys: form} if len(self._forms) < 1000 else {}
        row = {new: raw[old] for new, old in form.renames.items()} if form.renames else raw
        if form.has_rivals:
            self._require_shape(row, shape)
        return self._converted(with_message_cells(row, shape.required, is_table_row=is_table_row), shape)

    def _exchange(self, raw: Row, templates: Templates, prefix: str) -> Row:
        mapping, names = self.names.mapping, [name for name in raw if plain_name(name) not in self.names.ignored]
        names.sort(key=lambda name: plain_name(name) in mapping)  # a renamed column replaces one that has its name
        row = {mapping.get(plain_name(name), name): raw[name] for name in names}
        if not self._columns_seen:
            self._places[TEMPLATES].append(_whole(prefix))
        if not row.keys() <= self._columns_seen.keys() and len(self._columns_seen) < MAX_LATE_COLUMNS:
            self.names.old_names(tuple(raw))  # which checks the mapping
            self._columns_seen |= dict.fromkeys(row)
            self._columns_of[TEMPLATES] |= self._columns_seen
            self.origin.columns |= templates.readings(row)
        if len(self._fields_found) < len(templates.fields):
            self._fields_found |= templates.found_in(row)
        applied = templates.applied(row, self.features)
        for name in row.keys() - applied.keys() - self.origin.columns.keys():
            self._unused[unused_name("column", name)] += worth_naming(name, row[name])
        is_kept = (name for name in applied if name in self._columns_seen or name == "messages")
        return with_columns_of_images({name: applied[name] for name in is_kept}, self._portable)

    def _shape_of_first(self, raw: Row) -> Shape | None:
        row = {new: raw[old] for new, old in self.names.old_names(tuple(raw)).items()}
        shape = self.names.best_shape(row)
        if shape and is_metadata(row, shape):
            return self.names.best_shape(row.keys() - shape.required) or shape
        return shape

    def _plain_columns(self, block: LineBlock, shape: Shape) -> dict[str, pa.Array] | None:
        """Convert a whole block at once, if its keys are those of an earlier row and its rows are plain."""
        if (table := block.table()) is None or (form := self._forms.get(tuple(table.column_names))) is None:
            return None
        if form.renames:
            table = table.select(list(form.renames.values())).rename_columns(list(form.renames))
        further = {name: table[name].combine_chunks() for name in table.column_names if name not in shape.columns}
        if form.has_rivals or any(not self._keeps(n) or pa.types.is_list(a.type) for n, a in further.items()):
            return None
        if not IMAGE_COLUMNS.isdisjoint(map(plain_name, further)):
            return None
        converted = convert_plain(table, shape)
        return converted and converted | further

    def _keeps(self, further_column: str) -> bool:
        return further_column in self._kept_columns and further_column not in _SHADOWING

    def _form(self, raw: Row, shape: Shape) -> _Form:
        renames = self.names.old_names(tuple(raw))
        further, is_first = self._further_columns[shape.name], not self._kept_columns
        self.origin.columns |= {name: IGNORED for name in raw if plain_name(name) in self.names.ignored}
        for name, written in renames.items():
            if name in shape.columns and not shape.is_preference:
                self.origin.columns[written] = reading_of(name, shape)
            if plain_name(name) in OPTIONAL_COLUMNS:  # read when the rows are prepared, so there is always room
                self._kept_columns.add(name)
            elif name not in shape.columns and plain_name(name) != "split":
                further[name] = None
            if name not in self._kept_columns:
                if not is_first and name not in shape.columns:
                    self._room -= 1
                if is_first or self._room >= 0:
                    self._kept_columns.add(name)
        self._columns_of[shape.name] |= {name: None for name in renames if name in self._kept_columns}
        is_renamed = list(renames) != list(raw) or list(renames.values()) != list(raw)
        return _Form(renames if is_renamed else None, self.names.best_shape(renames) is not shape)

    def _require_shape(self, row: Row, shape: Shape) -> None:
        best = self.names.best_shape(
            {name for name, value in row.items() if value is not None or name in shape.required}
        )
        if best and best is not shape and not is_metadata(row, best):
            raise BadRow(f"it has the columns of {best.name} data, and the first row those of {shape.name} data")

    def _converted(self, row: Row, shape: Shape) -> Row:
        converted, left = convert(row, shape)
        has_boxes = isinstance(objects := left.get("objects"), dict) and objects.get("bbox")
        if has_boxes and (mark := grounding_placeholder(str(converted), is_answer=True)):  # in a question too
            raise BadRow(f"it has the placeholder {mark}; write the names and boxes of 'objects' into the text")
        if shape.name in ("messages", "prompt/completion"):  # as written, so they are validated here
            has_images = bool(images_of(parse(converted)))
            for name in shape.required:
                if isinstance(items := converted[name], list):
                    converted[name] = self._placed(items) if has_images else _with_numbers_as_text(items, name)
        elif shape.is_preference:
            converted = {name: self._placed(value) for name, value in converted.items()}
        elif any("images" in message for message in converted.get("messages", ())):
            converted["messages"] = self._placed(converted["messages"])
        if left:
            left = with_columns_of_images(left, self._portable)
            left |= {name: self._placed(value) for name, value in left.items() if plain_name(name) in OPTIONAL_COLUMNS}
        for name, value in left.items():
            if self._keeps(name) and name not in shape.columns:
                converted[name] = value
            elif worth_naming(name, value):
                self._unused[unused_name("column", name)] += 1
        return converted

    def _portable(self, image: Json) -> Json:
        return portable(image, [self.folder, Path(), *filter(None, [self.image_folder])])

    def _placed(self, value: Json) -> Json:
        """If a value is messages with images, make those portable. Any other value stays as it was written."""
        items = [value] if isinstance(value, dict) else value
        if isinstance(items, list) and items and isinstance(items[0], dict | list):
            with suppress(BadRow):  # whoever reads it says so
                messages = normalize_messages(items, "messages")
                if any(message.get("images") for message in messages):
                    return messages_with(messages, self._portable)
        return value

    def _skip(self, place: str, problem: BadRow) -> None:
        self.origin.skipped += Tally(1, [], [place], f"{place}: {problem.redacted()}", f"{place}: {problem}")


def _whole(prefix: str) -> str:
    return prefix.removesuffix(":").removesuffix(" row ")


def _with_numbers_as_text(items: list[Json], column: str) -> list[Json]:
    """Turn numbers in messages into text, as Arrow would not keep their spelling."""
    for item in items:
        if type(item) is dict and type(item.get("content")) is str:
            continue
        if type(item) is dict and isinstance(content := item.get("content"), int | float):
            item["content"] = as_text(content, "content") if content == content else None
        elif any(
            isinstance(v, float) for v in (item if type(item) is list else (item[k] for k in item if k != "weight"))
        ):
            return normalize_messages(items, column)
    return items


def join(parts: list[Dataset]) -> Dataset:
    """Concatenate loaded datasets, whatever their columns."""
    origins = [origin_of(part) for part in parts]
    with closing(Spool()) as spool:
        for part in parts:
            for number, row, size in dataset_records(part):
                if isinstance(row, BadRow):
                    raise DataError(f"{origin_of(part).place(number) or f'row {number}'}: {row}.")
                spool.add(with_columns_of_images(row, partial(portable, roots=[Path()])), size)
        dataset = marked(spool.dataset(), (loading for part in parts for loading in loadings_of(part)))
    if not all(origin.files for origin in origins):
        return with_origin(dataset, Origin())
    joined = Origin(line_of_row=np.concatenate([origin.line_of_row for origin in origins]))
    joined.is_converted = all(origin.is_converted for origin in origins)
    for origin in origins:
        joined.file_of_row = np.append(joined.file_of_row, origin.file_of_row + len(joined.files))
        joined.files += origin.files
        joined.notes += origin.notes
        joined.first_row = joined.first_row or origin.first_row
        joined.columns |= origin.columns
        joined.skipped += origin.skipped
        joined.unused = add_unused(joined.unused, origin.unused)
    return with_origin(dataset, joined)

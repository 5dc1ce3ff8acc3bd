"""Convert records into one dataset in TRL's shapes, with each row's origin and a count of what was left out."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Dataset

from trl_ext.core import MAX_ROW_CHARACTERS, TOO_LARGE, Json, Row, as_text, plain_name, without_full_collections
from trl_ext.dialects import (
    IGNORED,
    IMAGE_COLUMNS,
    OPTIONAL_COLUMNS,
    Shape,
    convert,
    convert_plain,
    images_of,
    is_settings,
    messages_with,
    normalize_messages,
    parse,
    reading_of,
    with_columns_of_images,
    with_message_cells,
    worth_naming,
)
from trl_ext.errors import DROP_HINT, BadRow, DataError, from_data, warn
from trl_ext.images import portable
from trl_ext.load.files.json_lines import LineBlock
from trl_ext.load.files.paths import some_of
from trl_ext.load.files.readers import Input
from trl_ext.load.files.records import Record
from trl_ext.load.files.tables import TableRow
from trl_ext.load.files.typed_rows import dataset_records
from trl_ext.load.names import ColumnNames, listed, unknown_columns
from trl_ext.load.origin import Origin, origin_of, with_origin
from trl_ext.load.spool import Spool
from trl_ext.report import Tally, add_unused, unused_name

# Each column costs memory in every row, also in those that lack it.
MAX_LATE_COLUMNS = 200
# An unused column must not make the row look like another shape later.
_SHADOWING = frozenset(("input_ids", "messages", "conversations", "completion", "text"))


class _Form(NamedTuple):
    """What all rows with the same keys have in common."""

    renames: dict[str, str] | None
    has_rivals: bool  # the columns of a shape that would win, if a row filled them


class Intake:
    """Builds one dataset from records. `only_columns` are those that an entry of a mixture chose."""

    def __init__(self, names: ColumnNames, on_bad_rows: str, only_columns: list[str] | None) -> None:
        self.names, self.on_bad_rows, self.only_columns = names, on_bad_rows, only_columns
        self.origin, self._absent_columns = Origin(is_converted=True), set(only_columns or ())
        self._kept_columns: set[str] = set()
        self._room = MAX_LATE_COLUMNS
        self._unused: Counter[str] = Counter()
        self._further_columns: dict[str, dict[str, None]] = defaultdict(dict)  # by the name of the shape
        self._places: dict[str, list[str]] = defaultdict(list)
        # Of the input being read.
        self._shape: Shape | None = None
        self._unknown: DataError | None = None
        self._forms: dict[tuple[str, ...], _Form] = {}
        self.folder = Path()  # at which the paths of its images start

    def dataset(self, inputs: Iterable[Input]) -> Dataset:
        origin, lines, counts = self.origin, array("q"), []
        with closing(Spool()) as spool, without_full_collections():
            for prefix, records in inputs:
                before = len(lines)
                self._spool_input(prefix, records, spool, lines)
                origin.files.append(prefix)
                counts.append(len(lines) - before)
            skipped = origin.skipped
            if not lines:
                cause = (
                    f"every row is malformed, the first at {skipped.problem}" if skipped.count else "no file was given"
                )
                raise DataError(f"There is no row to load: {cause}.")
            if self._absent_columns:
                place = _whole(origin.files[0])
                raise DataError(f"{place}: no row has {sorted(self._absent_columns)}. Correct the entry's `columns`.")
            if skipped.count:
                warn(f"Skipped {skipped.count:,} malformed rows, the first at {skipped.problem}.")
            origin.file_of_row = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
            origin.line_of_row, origin.unused = np.array(lines), add_unused({}, self._unused)
            origin.notes += self._notes()
            return with_origin(spool.dataset(), origin)

    def _notes(self) -> Iterator[str]:
        for shape, columns in self._further_columns.items():
            if columns:
                places = f"{some_of(self._places[shape], 3)} {'is' if len(self._places[shape]) == 1 else 'are'}"
                yield f"{places} read as {shape}; not trained on: {listed(columns)}."
        if self._room < 0:
            warn(note := f"Of the columns that the first row lacks, only the first {MAX_LATE_COLUMNS} are kept.")
            yield note

    def _spool_input(
        self, prefix: str, records: Iterable[Record | LineBlock], spool: Spool, lines: "array[int]"
    ) -> None:
        """Convert and spool each record, and append the line of each kept row to `lines`."""
        self._shape, self._unknown, self._forms = None, None, {}
        before, blocks_not_plain = len(lines) + self.origin.skipped.count, 0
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
        if self._shape is None and self._unknown:
            raise self._unknown
        if before == len(lines) + self.origin.skipped.count:
            raise DataError(f"{_whole(prefix)} is empty: it has no row of data.")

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
        if (shape := self._shape) is None:
            if (shape := self._shape_of_first(self.names.of_row(raw))) is None:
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

    def _shape_of_first(self, row: Row) -> Shape | None:
        shape = self.names.best_shape(row)
        if shape and is_settings(row, shape):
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
        is_renamed = list(renames) != list(raw) or list(renames.values()) != list(raw)
        return _Form(renames if is_renamed else None, self.names.best_shape(renames) is not shape)

    def _require_shape(self, row: Row, shape: Shape) -> None:
        best = self.names.best_shape(
            {name for name, value in row.items() if value is not None or name in shape.required}
        )
        if best and best is not shape and not is_settings(row, best):
            raise BadRow(f"it has the columns of {best.name} data, and the first row those of {shape.name} data")

    def _converted(self, row: Row, shape: Shape) -> Row:
        converted, left = convert(row, shape)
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
        return portable(image, self.folder)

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
        if self.on_bad_rows == "error":
            raise DataError(f"{place}: {problem}. {DROP_HINT}") from None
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
                spool.add(with_columns_of_images(row, partial(portable, folder=Path())), size)
        dataset = spool.dataset()
    if not all(origin.files for origin in origins):
        return with_origin(dataset, Origin())
    joined = Origin(line_of_row=np.concatenate([origin.line_of_row for origin in origins]))
    joined.is_converted = all(origin.is_converted for origin in origins)
    for origin in origins:
        joined.file_of_row = np.append(joined.file_of_row, origin.file_of_row + len(joined.files))
        joined.files += origin.files
        joined.notes += origin.notes
        joined.columns |= origin.columns
        joined.skipped += origin.skipped
        joined.unused = add_unused(joined.unused, origin.unused)
    return with_origin(dataset, joined)

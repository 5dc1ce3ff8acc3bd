"""`load_data`: files as people save them, to a dataset in one of TRL's shapes."""

import codecs
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

from trl_ext.errors import DROP_HINT, BadRow, DataError, from_data, require_choice, warn
from trl_ext.files import (
    FORMATS,
    Location,
    Origin,
    Record,
    Spool,
    TextFile,
    as_text,
    decoded,
    find_files,
    format_of,
    not_read,
    origin_of,
    read_csv,
    read_document,
    read_json,
    with_origin,
)
from trl_ext.pipeline.prepared_folder import read_saved
from trl_ext.report import Tally
from trl_ext.rows import ColumnNames, Shape, known_shapes, parse, unknown_columns
from trl_ext.settings import CHOICES
from trl_ext.support import BATCH_ROWS, Row, offsets_of, python_rows, read_batches


def load_data(
    path: Location | Sequence[Location],
    *,
    columns: Mapping[str, str] | None = None,
    on_bad_rows: str = "error",
    encoding: str | None = None,
    split: str = "train",
) -> Dataset:
    """Read a file, a folder, a glob or a list of them, with every value as it was typed.

    ShareGPT, Alpaca and question/answer rows become `messages`. Other columns are kept.

    Args:
        columns: Renames columns first, as in `{"Query": "question", "Reply": "answer"}`.
        on_bad_rows: "error" stops at a malformed row; "drop" skips and counts it.
        encoding: The encoding of text files, where the guess would be wrong.
        split: Which split to take from a `save_to_disk` folder that has several.
    """
    loader = Loader(columns, on_bad_rows, encoding)
    dataset = loader.load([path] if isinstance(path, str | os.PathLike) else list(path), split)
    loader.names.require_mapping_used()
    return dataset


class Loader:
    """Builds datasets, each from any number of sources."""

    origin: Origin  # of the dataset that was built last

    def __init__(
        self, columns: Mapping[str, str] | None, on_bad_rows: str, encoding: str | None, text_field: str = "text"
    ) -> None:
        require_choice("on_bad_rows", on_bad_rows, CHOICES["on_bad_rows"])
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding that Python knows. Try 'utf-8' or 'cp1251'.") from None
        self.on_bad_rows, self.encoding, self.text_field = on_bad_rows, encoding, text_field
        self.names = ColumnNames(columns, known_shapes(text_field, prefer_text=text_field != "text"))
        # An entry of a mixture can choose its columns and its format.
        self.only_columns: list[str] | None = None
        self.formats: Sequence[str] = FORMATS

    def load(self, locations: Sequence[Location], split: str = "train") -> Dataset:
        found = [find_files(location, self.formats) for location in locations]
        files = [file for place in found for file in place.files]
        if len(files) == 1 and files[0].is_dir():
            return self.names.of_dataset(_saved_split(files[0], split))
        dataset = self.load_rows(files, split, [file for place in found for file in place.in_other_formats])
        by_file = offsets_of(np.bincount(self.origin.source_of_row, minlength=len(files)))
        sizes = np.diff(by_file[offsets_of([len(place.files) for place in found])]).tolist()
        self.origin = self.origin.with_entries(list(map(str, locations)), sizes)
        return with_origin(dataset, self.origin)

    def load_rows(self, files: list[Path], split: str, in_other_formats: Sequence[Path] = ()) -> Dataset:
        dataset = self.build((_place_prefix(file), self._records(file, split)) for file in files)
        if in_other_formats:
            self.tell(not_read(in_other_formats, f"their names don't end in {', '.join(self.formats)}"))
        return dataset

    def build(self, sources: Iterable[tuple[str, Iterable[Record]]]) -> Dataset:
        self.origin, self._absent_columns = Origin(), set(self.only_columns or ())
        lines, counts = array("q"), []
        with closing(Spool()) as spool:
            for prefix, records in sources:
                before = len(lines)
                lines.extend(self._spool_source(prefix, records, spool))
                self.origin.sources.append(prefix)
                counts.append(len(lines) - before)
            skipped = self.origin.skipped
            if not lines:
                cause = (
                    f"every row is malformed, the first at {skipped.problem}" if skipped.count else "no file was given"
                )
                raise DataError(f"There is no row to load: {cause}.")
            if self._absent_columns:
                place = self.origin.sources[0].rstrip(": ")
                raise DataError(f"{place}: no row has {sorted(self._absent_columns)}. Correct the entry's `columns`.")
            if skipped.count:
                warn(f"Skipped {skipped.count:,} malformed rows, the first at {skipped.problem}.")
            self.origin.source_of_row = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
            self.origin.line_of_row = np.array(lines)
            return with_origin(spool.dataset(), self.origin)

    def _spool_source(self, prefix: str, records: Iterable[Record], spool: Spool) -> Iterator[int]:
        """Yield the line of each row that is kept. The first row of a source decides its shape."""
        shape, is_empty, unknown = None, True, None
        seen: dict[str, None] = {}
        for line, raw in records:
            is_empty = False
            try:
                if isinstance(raw, BadRow):
                    raise raw
                row = self.names.of_row(self._chosen_columns(raw))
                if shape is None and (shape := self.names.best_shape(list(row))) is None:
                    unknown = unknown or DataError(f"{prefix}{line}: {unknown_columns(raw)}")
                    columns = from_data(str(list(raw)))
                    raise unknown if self.on_bad_rows == "error" else BadRow(f"it has only the columns {columns}")
                if row.keys() != set(shape.required):
                    self._require_shape(row, shape)
                spool.add(_converted(row, shape))
                seen |= dict.fromkeys(row)
                yield line
            except BadRow as problem:
                self._skip(f"{prefix}{line}", problem)
        if shape is None and unknown:
            raise unknown
        if is_empty:
            raise DataError(f"{prefix.removesuffix(':').removesuffix(' row ')} is empty: it has no row of data.")
        if shape and (unused := [name for name in seen if name not in shape.required + shape.optional]):
            self.origin.notes.append(f"{prefix.rstrip(': ')} is read as {shape.name}; not trained on: {unused}.")

    def _chosen_columns(self, row: Row) -> Row:
        self._absent_columns.difference_update(row)
        return row if self.only_columns is None else {name: row[name] for name in self.only_columns if name in row}

    def _require_shape(self, row: Row, shape: Shape) -> None:
        best = self.names.best_shape(
            [name for name, value in row.items() if value is not None or name in shape.required]
        )
        if best and best is not shape:
            raise BadRow(f"it has the columns of {best.name} data, and the first row those of {shape.name} data")

    def _skip(self, place: str, problem: BadRow) -> None:
        if self.on_bad_rows == "error":
            raise DataError(f"{place}: {problem}. {DROP_HINT}") from None
        self.origin.skipped += Tally(1, [], [place], f"{place}: {problem.redacted()}", f"{place}: {problem}")

    def tell(self, note: str) -> None:
        """Warn, and put it in the report of the dataset that was built last."""
        self.origin.notes.append(note)
        warn(note)

    def _records(self, path: Path, split: str) -> Iterator[Record]:
        kind = format_of(path) if format_of(path) in self.formats or self.formats is FORMATS else self.formats[0]
        try:
            if path.is_dir():
                yield from dataset_records(_saved_split(path, split))
            elif kind == ".parquet":
                tables = (pa.Table.from_batches([batch]) for batch in pq.ParquetFile(path).iter_batches(BATCH_ROWS))
                yield from enumerate(row for table in tables for row in python_rows(table))
            elif kind is None:
                raise DataError(f"{path}: unknown format. The name must end in {', '.join(FORMATS)}, or that and .gz.")
            else:
                file = TextFile(path, self.encoding, self.tell)
                if kind == ".txt":
                    yield from read_document(file, self.text_field)
                else:
                    yield from (read_csv if kind.endswith("sv") else read_json)(file, self.names.count_recognised)
        except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
            raise DataError(f"{path} can't be read: {error}. It may be cut off or damaged; copy it again.") from error


def dataset_records(dataset: Dataset) -> Iterator[Record]:
    if origin_of(dataset).prepared:
        raise DataError("A prepared folder can't be combined or renamed. Prepare the original data together instead.")
    return enumerate(row for batch in read_batches(dataset, dataset.column_names) for row in python_rows(batch))


def _saved_split(folder: Path, split: str) -> Dataset:
    splits = read_saved(folder)
    if split not in splits and len(splits) > 1:
        raise DataError(f"{folder} has the splits {list(splits)} and no {split!r}. Name one of them.")
    return splits[split] if split in splits else next(iter(splits.values()))


def _place_prefix(path: Path) -> str:
    return f"{path} row " if path.is_dir() or format_of(path) == ".parquet" else f"{path}:"


def _converted(row: Row, shape: Shape) -> Row:
    converted = shape.convert(_with_message_lists(row) if shape.name == "prompt/completion" else row)
    if "input_ids" not in converted:
        parse(converted)  # find what is malformed now, while the line is known
    for name in ("messages", "prompt", "completion"):
        if isinstance(converted.get(name), list):
            converted[name] = [_with_number_as_text(message) for message in converted[name]]
    # An unused column must not make the row look like another shape later.
    shadowing = ("input_ids", "messages", "conversations", "completion") + ("text",) * (shape.name != "text")
    extra = {name: value for name, value in row.items() if name not in shape.required + shape.optional + shadowing}
    return converted | extra


def _with_message_lists(row: Row) -> Row:
    """A CSV cell holds a conversation as JSON. If only one side does, that is text about a conversation."""
    sides = ("prompt", "completion")
    if all(isinstance(row.get(side), str) and row[side].lstrip().startswith("[") for side in sides):
        with suppress(BadRow):
            lists = {side: decoded(row[side], repr(side)) for side in sides}
            if all(items and all(isinstance(m, dict) and "role" in m for m in items) for items in lists.values()):
                return row | lists
    return row


def _with_number_as_text(message: Row) -> Row:
    if isinstance(message.get("content"), int | float):
        return message | {"content": as_text(message["content"], "content")}
    return message


def join(parts: list[Dataset]) -> Dataset:
    """Loaded datasets end to end, whatever their columns."""
    origins = [origin_of(part) for part in parts]
    with closing(Spool()) as spool:
        for part in parts:
            for _, row in dataset_records(part):
                spool.add(row)  # type: ignore[arg-type]
        dataset = spool.dataset()
    if not all(origin.sources for origin in origins):
        return with_origin(dataset, Origin())
    joined = Origin(line_of_row=np.concatenate([origin.line_of_row for origin in origins]))
    for origin in origins:
        joined.source_of_row = np.append(joined.source_of_row, origin.source_of_row + len(joined.sources))
        joined.sources += origin.sources
        joined.notes += origin.notes
        joined.skipped += origin.skipped
    return with_origin(dataset, joined)

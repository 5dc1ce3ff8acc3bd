"""Choose a file's reader by its format, and decide which files in a folder are data."""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from mimetypes import guess_type
from pathlib import Path

import pyarrow as pa
from datasets import Dataset

from trl_ext.core import plain_name
from trl_ext.errors import DataError
from trl_ext.load.files.csv_files import read_csv, require_no_table
from trl_ext.load.files.json_files import json_splits, read_json
from trl_ext.load.files.json_layouts import Kind, Layout, layout_of
from trl_ext.load.files.json_lines import LineBlock, read_lines
from trl_ext.load.files.paths import FORMATS, Found, Location, find_files, format_of, some_of
from trl_ext.load.files.records import KnownNames, Record, Tell
from trl_ext.load.files.split_names import NamedSplit, splits_of_keys
from trl_ext.load.files.text_files import TextFile, find_encoding, read_document
from trl_ext.load.files.typed_rows import dataset_records, read_parquet
from trl_ext.load.files.workbooks import read_workbook, sheet_splits
from trl_ext.load.saved import read_saved
from trl_ext.report import one_line

# The text before a line number, such as "a.csv:", and the records there
Input = tuple[str, Iterator[Record | LineBlock]]
_JSON = (".jsonl", ".ndjson", ".json")
_HOUSEKEEPING = re.compile(
    r"(\w+[-_])?requirements([-_]\w+)?\.txt|(constraints|changelog|authors|citation|robots|cmakelists|\w+sums)\.txt",
    re.IGNORECASE,
)
_UNREADABLE_DATA = re.compile(r".*\.(xls[bm]?|ods|arrow|feather|(jsonl?|[ct]sv)\.(bz2|lz4|xz|zip|zst))", re.IGNORECASE)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise DataError(f"{path} can't be read: {error}. It may be cut off or damaged; copy it again.") from error


@dataclass
class Readers:
    known: KnownNames
    encoding: str | None
    text_field: str
    formats: Sequence[str] = FORMATS  # an entry of a mixture can choose
    saved: dict[Path, dict[str, Dataset]] = field(default_factory=dict)  # the splits of each `save_to_disk` folder
    # Each can take a pass over the file, and is needed both to choose a split and to read it.
    _encodings: dict[Path, tuple[str, bool]] = field(default_factory=dict)
    _layouts: dict[Path, Layout] = field(default_factory=dict)

    def _format(self, path: Path) -> str | None:
        return format_of(path) if format_of(path) in self.formats or self.formats is FORMATS else self.formats[0]

    def _text(self, path: Path, tell: Tell = lambda note: None) -> TextFile:
        """Open a text file. One that will be read again later needs no `tell`."""
        if path not in self._encodings:
            self._encodings[path] = (self.encoding, False) if self.encoding else find_encoding(path)
        encoding, is_guessed = self._encodings[path]
        if is_guessed:
            tell(f"not UTF-8; guessed the encoding {encoding}. `dataset_encoding` sets another.")
        return TextFile(path, encoding, tell)

    def _layout(self, path: Path) -> Layout:
        if path not in self._layouts:
            with _reading(path):
                self._layouts[path] = layout_of(self._text(path), self.known)
        return self._layouts[path]

    def members(self, path: Path) -> dict[str, NamedSplit]:
        """Return the keys, sheets or saved splits that contain the rows, if there are any."""
        if path.is_dir():
            self.saved[path] = read_saved(path)
            return {name: NamedSplit(split) for name, split in splits_of_keys(list(self.saved[path])).items()}
        if self._format(path) in _JSON:
            return json_splits(self._layout(path))
        with _reading(path):
            return sheet_splits(path, self.known) if self._format(path) == ".xlsx" else {}

    def unread_keys(self, path: Path) -> tuple[str, ...]:
        """Return the keys of a JSON file that are neither rows nor used with them."""
        return self._layout(path).unread if self._format(path) in _JSON else ()

    def inputs(self, path: Path, members: list[str], tell: Tell) -> Iterator[Input]:
        if path.is_dir():
            yield from ((f"{path} row ", dataset_records(self.saved[path][name])) for name in members)
        elif (kind := self._format(path)) is None:
            raise DataError(f"{path}: unknown format. The name must end in {', '.join(FORMATS)}, or that and .gz.")
        elif kind == ".xlsx":
            with _reading(path):
                for place, records in read_workbook(path, self.known, members, tell):
                    yield place, self._with_text(records, tell)
        else:
            place = one_line(str(path)) + (" row " if kind == ".parquet" else ":")
            yield place, self._records(path, kind, members, tell)

    def _records(self, path: Path, kind: str, members: list[str], tell: Tell) -> Iterator[Record | LineBlock]:
        with _reading(path):
            if kind == ".parquet":
                yield from read_parquet(path, self.known)
            elif kind == ".txt":
                if self.formats is FORMATS:  # else the user chose the format
                    require_no_table(self._text(path), self.known)
                yield from read_document(self._text(path, tell), self.text_field)
            elif kind in _JSON and self._layout(path).kind is Kind.LINES:  # by its content, whatever its name
                yield from read_lines(self._text(path, tell), self.known)
            elif kind in _JSON:
                yield from read_json(self._text(path, tell), self.known, self._layout(path), members)
            else:
                yield from self._with_text(read_csv(self._text(path, tell), self.known), tell)

    def _with_text(self, records: Iterator[Record], tell: Tell) -> Iterator[Record]:
        """Skip a corpus's blank lines. In a table they are empty cells, which would be read as missing values."""
        column_of_text, lines = lru_cache(16)(self._column_of_text), []
        for line, row, size in records:
            if isinstance(row, dict) and (column := column_of_text(tuple(row))) and row[column] is None:
                lines.append(line)
            else:
                yield line, row, size
        if lines:
            tell(f"skipped {len(lines):,} rows whose text is empty, first on line {lines[0]}.")

    def _column_of_text(self, names: Sequence[str]) -> str | None:
        required = self.known.required_in(names)
        return required[0] if list(map(plain_name, required)) == [plain_name(self.text_field)] else None

    def find(self, location: Location) -> tuple[Found, list[str]]:
        """Return the data files there, and a note for each kind of file that is left out."""
        found, notes = find_files(location, self.formats), []
        if found.in_other_formats:
            self._require_readable(found)
        # The rows may name the images beside them.
        others = [file for file in found.in_other_formats if not str(guess_type(file.name)[0]).startswith("image/")]
        if others:
            notes.append(f"Not read, as their names don't end in {', '.join(self.formats)}: {some_of(others)}.")
        if found.is_search and (strays := self._strays(found.files)):
            note = f"Not read, as they do not seem to be data files: {some_of(strays)}."
            notes.append(f"{note} Name a file to have it read.")
            found = found._replace(files=sorted(set(found.files).difference(strays)))
        return found, notes

    def _strays(self, files: list[Path]) -> list[Path]:
        """Return the files of a folder that aren't data."""
        others = {_stem(file) for file in files if format_of(file) not in (".xlsx", ".txt")}
        strays = [file for file in files if _HOUSEKEEPING.fullmatch(file.name) or not self._contains_rows(file, others)]
        return strays if len(strays) < len(files) else []

    def _contains_rows(self, path: Path, others: set[Path]) -> bool:
        if format_of(path) == ".xlsx":  # beside its own export, it would give each row twice
            return _stem(path) not in others and bool(self.members(path))
        return format_of(path) != ".json" or self._layout(path).kind is not Kind.NO_DATA

    def _require_readable(self, found: Found) -> None:
        """Raise if a data file in an unsupported format would be skipped, unless its export is there too."""
        stems = set(map(_stem, found.files))
        lost = [file for file in found.in_other_formats if _UNREADABLE_DATA.fullmatch(file.name)]
        if self.formats is FORMATS and (lost := [file for file in lost if _stem(file) not in stems]):
            raise DataError(
                f"{some_of(lost)} may contain rows, in a format that can't be read. If so, save them as one of "
                f"{', '.join(FORMATS)}. If not, move them away, or name the other files with a glob."
            )


def _stem(path: Path) -> Path:
    return path.with_name(re.sub(r"(?<=.)\.(gz|bz2|lz4|xz|zip|zst)$", "", path.name)).with_suffix("")

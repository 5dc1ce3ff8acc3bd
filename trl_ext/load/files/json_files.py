"""Read the rows of a JSON file that doesn't have one on each line."""

from collections import defaultdict
from collections.abc import Iterator

from trl_ext.core import MAX_ROW_CHARACTERS, TOO_LARGE, Json, Row
from trl_ext.errors import BadRow, DataError
from trl_ext.load.files.json_cursor import JsonCursor
from trl_ext.load.files.json_layouts import WRAPPER_KEYS, Kind, Layout
from trl_ext.load.files.records import KnownNames, Record, as_row, distinct_names
from trl_ext.load.files.split_names import NamedSplit, splits_of_keys, with_doubts
from trl_ext.load.files.text_files import TextFile

MAX_COLUMNS_BYTES = 512 << 20
_BYTES_PER_CELL = 100


def json_splits(layout: Layout) -> dict[str, NamedSplit]:
    """Return the split of each key that contains rows. A key such as "data" is the training data, unless another is."""
    splits = {key: NamedSplit(split) for key, split in splits_of_keys(layout.members).items()}
    if NamedSplit("train") in splits.values():
        return with_doubts(splits)
    usual = next((key for key in WRAPPER_KEYS if key in splits), None)
    return splits | {usual: NamedSplit("train")} if usual else splits


def read_json(file: TextFile, known: KnownNames, layout: Layout, members: list[str]) -> Iterator[Record]:
    cursor = JsonCursor(file, progress=True)
    ahead = JsonCursor(file, progress=False)  # a key for all rows may come after them
    header = layout.header and distinct_names(layout.header, known, str(file.path))
    while opener := cursor.peek():
        shared, size = _shared_columns(ahead, layout.beside) if layout.beside else ({}, 0)
        if opener == "[":
            yield from _read_array(cursor, known)
        elif opener == "{" and layout.kind is Kind.COLUMNS:
            yield from _read_columns(cursor)
        elif opener == "{" and layout.kind is Kind.BY_KEY:
            yield from (_read_row(cursor, known) for _ in cursor.entries())
        elif opener == "{" and members:
            for line, row, own_size in _read_members(cursor, known, members, header):
                yield line, _with_shared(row, shared) if shared and isinstance(row, dict) else row, own_size + size
        else:
            yield _read_row(cursor, known)


def _shared_columns(cursor: JsonCursor, names: tuple[str, ...]) -> tuple[Row, int]:
    """Return the next object's values under these keys, and their size."""
    shared, total = {}, 0
    for key in cursor.entries() if cursor.peek() == "{" else [0]:
        if key not in names:
            cursor.skip()
            continue
        value, size = cursor.value()
        if isinstance(value, BadRow) or key in shared:
            cause = value if isinstance(value, BadRow) else "it appears twice"
            raise DataError(f"{cursor.path}:{cursor.line}: {key!r} applies to all rows, and {cause}. Fix it.")
        shared[str(key)], total = value, total + size
    return shared, total


def _with_shared(row: Row, shared: Row) -> Row:
    """Add the values that apply to all rows, unless the row has its own."""
    spelling = {name.strip().lower(): name for name in row}
    names = {name: spelling.get(name.strip().lower(), name) for name in shared}
    return row | {names[name]: value for name, value in shared.items() if row.get(names[name]) is None}


def _read_members(
    cursor: JsonCursor, known: KnownNames, members: list[str], header: list[str] | None
) -> Iterator[Record]:
    line, is_found = cursor.line, False
    for key in cursor.entries():
        if key not in members or cursor.peek() != "[":
            cursor.skip()
        else:
            is_found = True
            yield from (_read_row(cursor, known, header) for _ in cursor.entries())
    if not is_found:
        yield line, BadRow(f"the object has no list under {members[0]!r}, as the one before it has"), 0


def _read_row(cursor: JsonCursor, known: KnownNames, header: list[str] | None = None) -> Record:
    line = cursor.line
    value, size = cursor.value()
    if header and isinstance(value, list) and len(value) == len(header):
        value = dict(zip(header, value, strict=True))
    return line, as_row(value, known), size


def _read_array(cursor: JsonCursor, known: KnownNames) -> Iterator[Record]:
    """Read an array of rows, or of the messages of one row."""
    start, total = cursor.line, 0
    messages: list[Json] = []
    for index in cursor.entries():
        line = cursor.line
        value, size = cursor.value()
        if not messages and (index or not known.is_message(value)):
            yield line, as_row(value, known), size
        elif (total := total + size + _BYTES_PER_CELL) > MAX_ROW_CHARACTERS:
            raise cursor.refusal(TOO_LARGE)
        else:
            messages.append(value)
    if messages:
        yield start, next((item for item in messages if isinstance(item, BadRow)), {"messages": messages}), total


def _read_columns(cursor: JsonCursor) -> Iterator[Record]:
    """Read an object that is written column by column.

    No row is complete before the last column has been read. A row's line is that of its first cell.
    """
    rows: dict[str | int, Row] = defaultdict(dict)
    lines: dict[str | int, int] = {}
    sizes: dict[str | int, int] = defaultdict(int)
    total = 0
    for name in map(str, cursor.entries()):
        for index in cursor.entries():
            lines.setdefault(index, cursor.line)
            if name in rows[index]:
                raise cursor.refusal(f"the column {name!r} appears twice, or has the row {index!r} twice")
            rows[index][name], size = cursor.value()
            sizes[index] += size
            if (total := total + size + 3 * _BYTES_PER_CELL) > MAX_COLUMNS_BYTES:
                raise DataError(
                    f"{cursor.path} is written column by column, and would take more than {MAX_COLUMNS_BYTES >> 20} "
                    "MiB to turn into rows. Write it with to_json(orient='records', lines=True)."
                )
    for index, line in lines.items():
        row = rows.pop(index)
        yield line, next((cell for cell in row.values() if isinstance(cell, BadRow)), row), sizes[index]

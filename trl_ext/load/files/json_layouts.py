"""Find where a JSON file has its rows."""

from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from trl_ext.core import MAX_ROW_CHARACTERS, Json, Row, parse_json
from trl_ext.errors import BadRow, DataError
from trl_ext.load.files.json_cursor import JsonCursor
from trl_ext.load.files.records import KnownNames
from trl_ext.load.files.split_names import SPLIT_WORDS
from trl_ext.load.files.text_files import TextFile

WRAPPER_KEYS = ("data", "rows", "examples", "records", "items")
_FOR_ALL_ROWS = ("system", "system_prompt", "tools")
_MEMBERS_SEEN, _CHARACTERS_SEEN = 1000, 100_000


class Kind(Enum):
    LINES = auto()  # a row on each line
    VALUES = auto()  # rows, or arrays of rows
    MEMBER = auto()  # {"data": [rows]} or {"train": [rows], "test": [rows]}
    COLUMNS = auto()  # {"question": {"0": ...}, "answer": {"0": ...}}, or the same with lists
    BY_KEY = auto()  # {"0": row, "1": row}
    NO_DATA = auto()  # one object that is none of these, such as a program's settings


class Layout(NamedTuple):
    kind: Kind
    members: tuple[str, ...] = ()  # the keys that contain rows
    header: list[str] | None = None  # where rows are lists of cells
    beside: tuple[str, ...] = ()  # keys whose values apply to every row, such as a system prompt
    unread: tuple[str, ...] = ()  # the other keys


def layout_of(file: TextFile, known: KnownNames) -> Layout:
    if _has_a_row_per_line(file, known):
        return Layout(Kind.LINES)
    cursor = JsonCursor(file, progress=False)
    if cursor.peek() != "{":
        return Layout(Kind.VALUES)
    outline: Row = {}
    for key in islice(map(str, cursor.entries()), _MEMBERS_SEEN):
        if key in outline and isinstance(outline[key], list):
            raise DataError(f"{file.path}:{cursor.line}: the object has the key {key!r} twice. Remove or rename one.")
        # It would take long to get past messages or ids that are over the limit.
        if key != "text" and cursor.peek() == "[" and known.required_in([key]):
            return Layout(Kind.VALUES)
        outline[key] = _start_of_value(cursor)
    return _layout_of_object(outline, known, is_alone=len(outline) == _MEMBERS_SEEN or not cursor.peek())


def _has_a_row_per_line(file: TextFile, known: KnownNames) -> bool:
    head, is_named_so = [line.strip() for line in file.head(3, keep_blank=False)], ".jsonl" in file.path.suffixes
    if not head or head[0] in ("{", "[") or (len(head) == 1 and (not is_named_so or head[0].startswith("["))):
        return False
    if head[0].startswith("["):
        starts_an_array = head[0].endswith(",") or head[1].startswith("]")
        return not starts_an_array and any(_is_row(_parsed(line), known) for line in head[:2] if line.startswith("["))
    if not isinstance(_parsed(head[0]), BadRow):
        return len(head) > 1
    # The first line is broken, or starts a value that runs over several lines.
    return not head[0].endswith(("[", ",")) and (is_named_so or any(line.startswith("{") for line in head[1:]))


def _parsed(line: str) -> Json:
    try:
        return parse_json(line, "the line") if len(line) <= MAX_ROW_CHARACTERS else BadRow("")
    except BadRow as problem:
        return problem


def _start_of_value(cursor: JsonCursor) -> Json:
    if (opener := cursor.peek()) not in ("[", "{"):
        return cursor.value()[0]
    items, seen = {}, 0
    for key in cursor.entries():
        item, size = cursor.value()
        if seen < _CHARACTERS_SEEN and (not isinstance(item, BadRow) or opener == "{"):
            items[key], seen = item, seen + size
    return items if opener == "{" else list(items.values())


def _layout_of_object(outline: Row, known: KnownNames, *, is_alone: bool) -> Layout:
    values, required = list(outline.values()), known.required_in(list(outline))
    are_objects = bool(values) and all(isinstance(value, dict) and value for value in values)
    if is_alone and are_objects and len({next(iter(value)) for value in values}) == 1:
        is_numbered = next(iter(first := values[0])).isdecimal()
        if is_numbered or (required and len(values) > 1 and not (_is_row(first, known) or known.is_message(first))):
            return Layout(Kind.COLUMNS)
    are_lists = all(isinstance(value, list) and value for value in values)
    if is_alone and required and are_lists and all(isinstance(outline[name][0], str) for name in required):
        return Layout(Kind.COLUMNS)
    if known.required_in([name for name in outline if name != "text"]):
        return Layout(Kind.VALUES)
    header, cells = outline.get("columns"), outline.get("data")
    if isinstance(header, list) and isinstance(cells, list) and cells and isinstance(cells[0], list):
        return Layout(Kind.MEMBER, ("data",), list(map(str, header)))
    beside = _optional_columns(list(outline), known)
    lists = {key: value for key, value in outline.items() if isinstance(value, list) and key not in beside}
    members = [key for key, items in lists.items() if any(_is_row(item, known) for item in items[:10])]
    # Beside a list of rows, "text" describes them. Beside any other list, it is the row.
    if "text" in outline:
        members = [key for key in members if key in (*WRAPPER_KEYS, "train")]
    elif not members:  # the error can then list the columns of the rows, and not those of the wrapper
        members = [
            key for key in (*WRAPPER_KEYS, "train") if key in lists and all(type(x) is dict for x in lists[key])
        ][:1]
    if members:  # a split whose rows we don't know must be an error, and no reason to take another
        members = [key for key in lists if key in members or key.lower() in SPLIT_WORDS]
        unread = [key for key in outline if key not in members and key not in beside]
        return Layout(Kind.MEMBER, tuple(members), beside=tuple(beside), unread=tuple(unread))
    if is_alone and are_objects and not required and _is_row(values[0], known):
        return Layout(Kind.BY_KEY)
    return Layout(Kind.NO_DATA if is_alone and not required else Kind.VALUES)


def _optional_columns(keys: list[str], known: KnownNames) -> list[str]:
    """Return the keys that are optional columns of a conversation."""
    return [key for key in keys if key in known.used_in(["messages", key])[1:] or key.strip().lower() in _FOR_ALL_ROWS]


def _is_row(value: Json, known: KnownNames) -> bool:
    if isinstance(value, list):
        return bool(value) and known.is_message(value[0])
    return isinstance(value, dict) and bool(known.required_in(list(value)))

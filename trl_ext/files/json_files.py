"""JSON Lines and JSON files, told apart by their content rather than their name."""

import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from trl_ext.errors import BadRow, DataError
from trl_ext.files.text_files import Record, TextFile
from trl_ext.files.values import DECODER, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, check_nesting, is_cut_off, parse_json
from trl_ext.support import Json, Row

_WRAPPER_KEYS = ("data", "rows", "examples", "records", "items", "train")
_SPACE = re.compile(r"\s*")
_KEY = re.compile(r'\s*("(?:[^"\\]|\\.)*")\s*:\s*')


def read_json(file: TextFile, columns_recognised: Callable[[list[str]], int]) -> Iterator[Record]:
    wrapped_key = partial(_wrapped_key, columns_recognised=columns_recognised)
    head = [line.rstrip() for line in islice(filter(str.strip, file.lines(progress=False)), 3)]
    if _has_a_row_per_line(head, ".jsonl" in file.path.suffixes, wrapped_key):
        return _read_lines(file)
    return _Document(file).rows(wrapped_key)


def _has_a_row_per_line(head: list[str], named_so: bool, wrapped_key: Callable[[Json], str | None]) -> bool:
    if not head or head[0].strip() in ("{", "[") or head[0].lstrip().startswith("["):
        return False
    with suppress(BadRow):
        first = parse_json(head[0], "") if len(head[0]) <= MAX_ROW_CHARACTERS else BadRow
        if first is not BadRow:
            return len(head) > 1 or not wrapped_key(first)
    # The first line is broken, or opens a value that runs over several lines.
    return not head[0].endswith(("[", ",")) and (named_so or any(line.startswith("{") for line in head[1:]))


def _wrapped_key(value: Json, columns_recognised: Callable[[list[str]], int]) -> str | None:
    if not isinstance(value, dict) or columns_recognised([name for name in value if name != "text"]):
        return None
    for key in _WRAPPER_KEYS:
        if isinstance(rows := value.get(key), list) and all(isinstance(row, dict) for row in rows[:1]):
            # Beside a list of rows, "text" describes them. Beside any other list, it is the row.
            return key if "text" not in value or any(columns_recognised(list(row)) for row in rows[:1]) else None
    return None


def _as_row(value: Json) -> Row | BadRow:
    return value if isinstance(value, dict) else BadRow(f"a row must be a JSON object, not {type(value).__name__}")


def _read_lines(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            yield number, BadRow(TOO_LARGE)
        elif line := line.strip().lstrip("\ufeff"):  # joined files keep each part's byte order mark
            try:
                yield number, _as_row(parse_json(line, "the line"))
            except BadRow as problem:
                yield number, problem


class _Document:
    """Walks the outer level of a JSON text to learn each row's line, and leaves the rows to the parser."""

    def __init__(self, file: TextFile) -> None:
        self.path, self.text = file.path, file.read()
        self.line, self.counted_to = 1, 0

    def rows(self, wrapped_key: Callable[[Json], str | None]) -> Iterator[Record]:
        position = self._skip_space(0)
        while position < len(self.text):
            if self.text[position] == "[":
                end = yield from self._array(position)
            else:
                value, end = self._value(position)
                if key := wrapped_key(value):
                    yield from self._array(self._find_member(position, key))
                else:
                    yield self._record(value, position, end)
            position = self._skip_space(end)

    def _array(self, position: int) -> Generator[Record, None, int]:
        position = self._skip_space(position + 1)
        while not self.text.startswith("]", position):
            value, end = self._value(position)
            yield self._record(value, position, end)
            position = self._skip_space(end)
            if self.text.startswith(",", position):
                position = self._skip_space(position + 1)
            elif not self.text.startswith("]", position):
                raise self._broken(json.JSONDecodeError("Expecting ',' or ']'", self.text, position))
        return position + 1

    def _find_member(self, position: int, key: str) -> int:
        while (member := _KEY.match(self.text, position + 1)) and json.loads(member[1]) != key:
            position = self._skip_space(self._value(member.end())[1])
        assert member, "the parser has seen this key"
        return member.end()

    def _record(self, value: Json, start: int, end: int) -> Record:
        try:
            if end - start > MAX_ROW_CHARACTERS:
                raise BadRow(TOO_LARGE)
            check_nesting(value)
        except BadRow as problem:
            return self._line_at(start), problem
        return self._line_at(start), _as_row(value)

    def _value(self, position: int) -> tuple[Json, int]:
        try:
            return DECODER.raw_decode(self.text, position)
        except json.JSONDecodeError as error:
            raise self._broken(error) from None
        except (RecursionError, ValueError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else error
            raise DataError(f"{self.path}:{self._line_at(position)}: {cause}. Fix or remove it.") from None

    def _broken(self, error: json.JSONDecodeError) -> DataError:
        cause = "the file is cut off" if is_cut_off(error) else f"{error.msg} at column {error.colno}"
        return DataError(
            f"{self.path}:{error.lineno}: not valid JSON: {cause}. Fix the file; only JSON Lines can be read past a "
            "broken row."
        )

    def _skip_space(self, position: int) -> int:
        space = _SPACE.match(self.text, position)
        return space.end() if space else position

    def _line_at(self, position: int) -> int:
        self.line += self.text.count("\n", self.counted_to, position)
        self.counted_to = position
        return self.line

"""Read JSON Lines in blocks. Arrow parses a block of simple rows at twice the speed of `json`, and makes no objects."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from trl_ext.core import MAX_ROW_CHARACTERS, TOO_LARGE, Json, parse_json
from trl_ext.errors import BadRow
from trl_ext.load.files.records import KnownNames, Record, as_row
from trl_ext.load.files.text_files import TextFile

_BLOCK_CHARACTERS = 4 << 20
_LINE_END = re.compile(r"\r\n|\r|\n")
_SCALARS = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}


class LineBlock(NamedTuple):
    first: int  # the number of its first line
    size: int  # in lines
    text: str
    known: KnownNames

    def records(self) -> Iterator[Record]:
        lines = _LINE_END.split(self.text) if "\r" in self.text else self.text.split("\n")
        for number, line in enumerate(lines, start=self.first):
            if (size := len(line)) > MAX_ROW_CHARACTERS:
                yield number, BadRow(TOO_LARGE), 0
            elif line := line.strip().lstrip("\ufeff"):  # joined files keep each part's byte order mark
                try:
                    yield number, as_row(parse_json(line, "the line"), self.known), size
                except BadRow as problem:
                    yield number, problem, 0

    def table(self) -> pa.Table | None:
        """Return a row for each line, if they all have the types of the first, and Arrow holds those exactly."""
        if len(self.text) > 2 * _BLOCK_CHARACTERS:
            return None
        data = self.text.encode(errors="surrogatepass")
        codes = np.frombuffer(data, np.uint8)
        if (codes[np.append(0, np.flatnonzero(codes[:-1] == ord("\n")) + 1)] != ord("{")).any():
            return None
        with suppress(BadRow, KeyError, UnicodeError, pa.ArrowException):
            schema = pa.schema(
                {name: _type(value) for name, value in parse_json(self.text[: self.text.find("\n")], "").items()}
            )
            options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
            table = pyarrow.json.read_json(pa.BufferReader(data), parse_options=options)
            table.validate(full=True)  # half of an escaped pair is no UTF-8
            return table if len(table) == self.size else None
        return None


def _type(value: Json) -> pa.DataType:
    if type(value) is list and value and type(value[0]) is dict:
        return pa.list_(pa.struct(dict.fromkeys(value[0], pa.string())))
    return _SCALARS[type(value)]


def read_lines(file: TextFile, known: KnownNames) -> Iterator[LineBlock]:
    """Yield the file in blocks. The first line comes alone, as it decides the shape."""
    first = 1
    for text in file.whole_lines(_BLOCK_CHARACTERS):
        size = text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
        size += not text.endswith(("\r", "\n"))
        yield LineBlock(first, size, text, known)
        first += size

"""Read JSON values exactly as they were typed."""

import ast
import gc
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import datasets
import jiter

from trl_ext.core.batches import Json, Row
from trl_ext.errors import BadRow, from_data

MAX_ROW_CHARACTERS = 64 << 20
MAX_NESTING = 100
TOO_LARGE = f"the row is larger than {MAX_ROW_CHARACTERS >> 20} MiB; split it into several"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"


class _TypedFloat(float):
    """A float that remembers its spelling, so that the answer 1.50 isn't trained as "1.5"."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


def _object(pairs: list[tuple[str, Json]]) -> Row:
    value = dict(pairs)
    if len(value) < len(pairs) and (lost := [name for name, item in pairs if value[name] is not item != value[name]]):
        raise BadRow(f"an object has the key {from_data(repr(lost[0]))} twice; remove or rename one")
    return value


DECODER = json.JSONDecoder(parse_float=_TypedFloat, object_pairs_hook=_object)
as_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
# A string, or the start of an object or a list, with only white space after the value before it.
_PYTHON_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\]])(\s+(?=['"{\[]))?""")


class ExactJson(datasets.Json):
    """`datasets.Json` on the standard parser. The stock one writes 1e-12 as 0.0 and reads 0.3 inexactly."""

    def encode_example(self, example_data: Json) -> str | None:
        return None if example_data is None else as_json(example_data)

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> Json:
        return None if example_data is None else json.loads(example_data)


def parse_json(text: str, what: str) -> Json:
    """Parse JSON, or raise `BadRow`.

    jiter is three times as fast as `json`, but loses a float's spelling. So `json` parses texts with floats or errors.
    """
    try:
        value = jiter.from_json(text.encode(), catch_duplicate_keys=True, cache_mode="keys")
        level = [value]
        for _ in range(MAX_NESTING):
            if float in map(type, level):
                break
            if not (level := gc.get_referents(*level)):  # the items of its lists and objects
                return value
    except ValueError:
        pass
    try:
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = "it is cut off" if is_cut_off(error) else f"{error.msg} at character {error.pos + 1}"
        raise BadRow(f"{what} is not valid JSON: {cause}") from None
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(f"{what} is not valid JSON: {error}") from None
    return checked(value, text)


def checked(value: Json, text: str) -> Json:
    """Return `value`, which was parsed from `text`, or raise if it is too deep or not valid Unicode."""
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(value)
    if not text.isascii() or "\\ud" in text or "\\uD" in text:
        as_utf8(as_json(value))
    return value


def is_cut_off(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip()


def _check_nesting(value: Json) -> None:
    level: Iterable[Json] = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise BadRow(TOO_DEEP)


def decoded(value: Json, what: str) -> Json:
    """Return `value`, parsed first if it is JSON text or a list as pandas writes it into a cell.

    >>> decoded("[{'ok': True}\\n {'ok': None}]", "the cell")
    [{'ok': True}, {'ok': None}]
    """
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, what) if value.strip() else None
    except BadRow:
        if is_python_literal(value):
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("error")
                # NumPy leaves the commas out, and Python would join two strings without a word.
                with_commas = _PYTHON_ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[1], value.strip())
                return parse_json(json.dumps(ast.literal_eval(with_commas)), what)
        raise


def is_python_literal(text: str) -> bool:
    return bool(re.match(r"""\s*([\[({]\s*)+'|\s*\[\s*[\[(]"[^"]*'""", text))


def as_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        around = text[max(0, error.start - 20) : error.start]
        raise BadRow(
            f"the text after {from_data(repr(around))} contains a byte or an escape that is not valid Unicode"
        ) from None


def storable(cells: dict[str, str | None]) -> Row | BadRow:
    try:
        for text in filter(None, cells.values()):
            if not text.isascii():
                as_utf8(text)
    except BadRow as problem:
        return problem
    return cells


def as_text(value: Json, what: str, *, objects: bool = False) -> str:
    """Convert a value to text. With `objects`, an object or a list is written as JSON.

    >>> as_text(parse_json("1.50", "the row"), "the answer")
    '1.50'
    """
    if isinstance(value, str):
        return value
    if isinstance(value, _TypedFloat):
        return value.spelling
    if isinstance(value, int | float) and value == value:
        return json.dumps(value)
    if value is None or value != value:
        raise BadRow(f"{what} is null or missing")
    if objects and isinstance(value, dict | list):
        return as_json(value)
    if isinstance(value, dict | list | bytes | set):
        raise BadRow(f"{what} must be text, not {type(value).__name__}")
    return str(value)  # a date or a decimal from a typed format

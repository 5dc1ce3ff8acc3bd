"""JSON values, read exactly as they were typed."""

import json
from collections.abc import Iterable
from typing import Self

import datasets

from trl_ext.errors import BadRow, from_data
from trl_ext.support import Json

MAX_ROW_CHARACTERS = 64 << 20
MAX_NESTING = 100
TOO_LARGE = f"the row is larger than {MAX_ROW_CHARACTERS >> 20} MiB; split it into several"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"


class _TypedFloat(float):
    """Remembers its spelling, so that the answer 1.50 isn't trained as "1.5"."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


DECODER = json.JSONDecoder(parse_float=_TypedFloat)


class ExactJson(datasets.Json):
    """`datasets.Json` on the standard parser. The stock one writes 1e-12 as 0.0 and reads 0.3 inexactly."""

    def encode_example(self, example_data: Json) -> str | None:
        return None if example_data is None else json.dumps(example_data, ensure_ascii=False, default=str)

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> Json:
        return None if example_data is None else json.loads(example_data)


def parse_json(text: str, what: str) -> Json:
    try:
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = "it is cut off" if is_cut_off(error) else f"{error.msg} at character {error.pos + 1}"
        raise BadRow(f"{what} is not valid JSON: {cause}") from None
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(f"{what} is not valid JSON: {error}") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    return value


def is_cut_off(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip()


def check_nesting(value: Json) -> None:
    level: Iterable[Json] = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise BadRow(TOO_DEEP)


def decoded(value: Json, what: str) -> Json:
    """`value`, parsed first if it came as JSON text."""
    if isinstance(value, str):
        return parse_json(value, what) if value.strip() else None
    return value


def as_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        around = text[max(0, error.start - 20) : error.start]
        raise BadRow(
            f"the text after {from_data(repr(around))} holds a byte or an escape that is not valid Unicode"
        ) from None


def as_text(value: Json, what: str) -> str:
    """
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
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"{what} must be text, not {type(value).__name__}")
    return str(value)  # a date or a decimal from a typed format

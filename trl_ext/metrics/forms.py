"""Read an answer's text as JSON, as a number or as a class."""

import json
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NoReturn

from trl_ext.core import Json

_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*(?:```)?", re.DOTALL | re.IGNORECASE)
_NUMBER = re.compile(r"(?:(?<![\w)])[-−][$€£]?)?(?:(?<![\w.])\.\d+|\d+(?:[.,:/]\d+)*)")
_WITH_THOUSANDS = re.compile(r"-?(\d{1,3}(,\d{3})+|\d*)(\.\d+)?")
_AFTER_A_LAST_NUMBER = re.compile(r"[\s.!%$*_)}\]\\。]*(</\w+>\s*)?")


def is_fenced(text: str) -> bool:
    return text.startswith("```")


def unfenced(text: str) -> str:
    return found[1] if (found := _FENCED.fullmatch(text)) else text


def json_value(text: str) -> Json:
    """Raise `ValueError` unless the text is an object or a list in strict JSON."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no JSON value")

    try:
        value = json.loads(text, parse_float=Decimal, parse_constant=refuse)
    except (RecursionError, ArithmeticError) as error:
        raise ValueError("it is nested too deeply, or a number is too large") from error
    if not isinstance(value, dict | list):
        raise ValueError("it is no object or list")
    return value


def is_json(text: str) -> bool:
    try:
        json_value(unfenced(text))
    except ValueError:
        return False
    return True


def equal_by_value(one: Json, other: Json) -> bool:
    """The order of keys and the spelling of numbers don't count. Unlike in Python, `true` is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(equal_by_value(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(equal_by_value, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and one == other


def fields_in(value: Json, path: str = "") -> Iterator[tuple[str, Json]]:
    """Yield the fields of an object, and of the objects in it. A list is one field.

    >>> dict(fields_in({"to": {"port": "Brest"}, "pets": ["dog"]}))
    {'to.port': 'Brest', 'pets': ['dog']}
    """
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from fields_in(item, f"{path}.{key}" if path else key)
    elif path:
        yield path, value


def last_number(text: str) -> Decimal | str | None:
    """A fraction, a time or a number with a decimal comma is compared as it is written.

    >>> last_number("From 5-3, so $1,200.50."), last_number("It is -3/4"), last_number("None")
    (Decimal('1200.50'), '-3/4', None)
    """
    if not (numbers := _NUMBER.findall(text)):
        return None
    written = re.sub("[$€£]", "", numbers[-1]).replace("−", "-")
    return Decimal(written.replace(",", "")) if _WITH_THOUSANDS.fullmatch(written) else written


def before_the_last_number(text: str) -> str | None:
    """Return None unless the text ends in a number. The 7 of "route A7" or of "2026-01-7" is a part of a name."""
    numbers = list(_NUMBER.finditer(text))
    if not (numbers and _AFTER_A_LAST_NUMBER.fullmatch(text, numbers[-1].end())):
        return None
    before = text[: numbers[-1].start()]
    return None if re.search(r"([A-Za-z_]-?|\d-)$", before[-2:]) else before


def class_key(text: str) -> str:
    """Return what the spellings of one class have in common. A sign is no spelling: C++ is not C.

    >>> class_key(" Lost_Card."), class_key("A-")
    ('lost card', 'a-')
    """
    plain = unicodedata.normalize("NFKC", text).casefold().strip().removesuffix(".")
    return " ".join(re.sub(r"(?<=[^\W\d])[_-](?=[^\W\d])", " ", plain).split())

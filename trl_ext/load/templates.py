"""`prompt`, `answer`, `system` and `reasoning`: templates over a row's columns, which make one exchange."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Self

from datasets import ClassLabel

from trl_ext.core import Json, Row, as_text, decoded, plain_name
from trl_ext.dialects import IMAGE_COLUMNS, MARK_COLUMNS, TEXT_COLUMNS, Shape, is_blank
from trl_ext.errors import BadRow, from_data

TEMPLATES = "templates"  # the name of their format
_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
_READINGS = {
    "system": "the system prompt",
    "prompt": "the prompt",
    "reasoning": "the answer's reasoning",
    "answer": "the answer",
}


@dataclass(frozen=True)
class Templates:
    """A field in braces is a column's name, or a path into it such as `{answers.text}`. Nothing is evaluated."""

    prompt: str
    answer: str
    system: str | None = None
    reasoning: str | None = None

    @classmethod
    def among(cls, options: Mapping[str, object]) -> Self | None:
        """Return the templates that the options give, if they give any."""
        given = {spec.name: text for spec in fields(cls) if (text := options.get(spec.name)) is not None}
        if not given:
            return None
        if not given.keys() >= {"prompt", "answer"}:
            other = " For one system prompt in all rows, set system_prompt." if "system" in given else ""
            raise ValueError(f"Templates need both prompt and answer, and only {' and '.join(given)} is set.{other}")
        texts = {name: _checked(name, text) for name, text in given.items()}
        if not _fields_in(texts["answer"]):
            raise ValueError(f"answer={texts['answer']!r} names no column. Put the column's name in braces.")
        return cls(**texts)

    @property
    def texts(self) -> dict[str, str]:
        return {name: text for name in _READINGS if (text := getattr(self, name)) is not None}

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(field for text in self.texts.values() for field in _fields_in(text)))

    def shapes(self) -> list[Shape]:
        """Return the fields as whole names, and as paths. The file readers find a header by them."""
        meanings = (self.fields, [field.partition(".")[0] for field in self.fields])
        return [Shape(TEMPLATES, tuple(dict.fromkeys(columns)), (), dict) for columns in meanings]

    def readings(self, row: Row) -> dict[str, str]:
        """Say for the report which part of the exchange each column goes into."""
        located = ((_locate(field, row), name) for name, text in self.texts.items() for field in _fields_in(text))
        return {found[0]: _READINGS[name] for found, name in located if found}

    def found_in(self, row: Row) -> set[str]:
        return {field for field in self.fields if _value_of(field, row, {}) is not _ABSENT}

    def applied(self, row: Row, features: Mapping[str, object]) -> Row:
        """Return the exchange as `messages`, beside the columns that can't get into its text."""
        has_images = any(not is_blank(value) for name, value in row.items() if plain_name(name) in IMAGE_COLUMNS)
        if not (has_images or _fields_in(self.prompt)):
            raise BadRow(
                f"prompt={self.prompt!r} names no column, and the row has no image to ask about; "
                "put a column's name in braces"
            )
        filled = {name: _filled(text, row, features) for name, text in self.texts.items()}
        for name in ("prompt", "answer"):
            if not filled[name]:
                columns = from_data(str([column for column in row if not column.startswith("trl_ext_")][:50]))
                raise BadRow(f"its {name} {getattr(self, name)!r} is blank; the row has the columns {columns}")
        messages = [{"role": "user", "content": filled["prompt"]}, {"role": "assistant", "content": filled["answer"]}]
        if filled.get("reasoning"):
            messages[1]["reasoning_content"] = filled["reasoning"]
        if filled.get("system"):
            messages.insert(0, {"role": "system", "content": filled["system"]})
        return {"messages": messages} | {name: value for name, value in row.items() if not self.consumes(name, row)}

    def consumes(self, column: str, row: Row) -> bool:
        """Whether the column must go, as a later stage would read it as text, or a named one as a mark."""
        name = plain_name(column)
        return name in TEXT_COLUMNS or (name in MARK_COLUMNS and column in self.readings(row))


def _checked(name: str, text: object) -> str:
    if not isinstance(text, str):  # YAML reads an unquoted {answer} as a mapping
        raise ValueError(f'{name}={text!r} is not valid. It must be a text, in quotes: "{{column}}".')
    if any(piece[0] in "{}" for piece in _PIECE.finditer(text)):
        raise ValueError(f"{name}={text!r} has a brace that belongs to no field. Write {{{{ or }}}} for a brace.")
    return text


@cache
def _fields_in(text: str) -> list[str]:
    return [piece[1].strip() for piece in _PIECE.finditer(text) if piece[1]]


def _filled(text: str, row: Row, features: Mapping[str, object]) -> str:
    """Return the text with its fields filled in, or nothing if all of them are blank."""
    values = {field: _as_lines(_value_of(field, row, features), field) for field in _fields_in(text)}
    if values and not any(map(str.strip, values.values())):
        return ""
    whole = _PIECE.sub(lambda piece: values[piece[1].strip()] if piece[1] else piece[0][0], text)
    return whole if all(values.values()) else whole.strip("\n")  # a blank field at an end leaves its separator


_ABSENT = object()


def _locate(field: str, row: Row) -> tuple[str, list[str]] | None:
    """Return the field's column and the path into it. A name with a dot in it goes before a path."""
    column, *path = field.split(".")
    for wanted, rest in ((field, []), (column, path)):
        if wanted in row:
            return wanted, rest
        if name := next((name for name in row if plain_name(name) == plain_name(wanted)), None):
            return name, rest
    return None


def _value_of(field: str, row: Row, features: Mapping[str, object]) -> Json:
    if not (found := _locate(field, row)):
        return _ABSENT
    column, path = found
    value = _with_class_names(row[column], features.get(column))
    if path and isinstance(value, str) and value.lstrip().startswith(("{", "[")):  # as a table holds an object
        value = decoded(value, repr(column))
    for key in path:
        value = _part(value, key)
    return value


def _part(value: Json, key: str) -> Json:
    if isinstance(value, list) and key.isdecimal():
        return value[int(key)] if int(key) < len(value) else _ABSENT
    if isinstance(value, list):
        return [part for item in value if (part := _part(item, key)) is not _ABSENT] or _ABSENT
    return value.get(key, _ABSENT) if isinstance(value, dict) else _ABSENT


def _with_class_names(value: Json, feature: object) -> Json:
    if isinstance(feature, ClassLabel) and isinstance(value, int):
        return feature.int2str(value) if value >= 0 else None  # -1 is a row without a class
    if isinstance(value, list):
        return [_with_class_names(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _with_class_names(item, feature.get(key)) for key, item in value.items()}
    return value


def _as_lines(value: Json, field: str) -> str:
    """A list becomes lines, and an object JSON.

    >>> _as_lines(["car", 2, {"kind": "boat"}], "choices")
    'car\\n2\\n{"kind": "boat"}'
    """
    if value is _ABSENT or is_blank(value):
        return ""
    items = value if isinstance(value, list) else [value]
    return "\n".join("" if item is None else as_text(item, repr(field), objects=True) for item in items)

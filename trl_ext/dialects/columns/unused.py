"""Report the keys that no dialect reads, if they contain text or look like a loss flag."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from trl_ext.core import Json, Row, python_rows
from trl_ext.dialects.canonical import Message
from trl_ext.report import unused_name

_FLAG = re.compile("loss|train|mask|weight|label|learn|ignore|skip|supervis", re.IGNORECASE)
# What APIs put on a message, a part or a call, and no model reads.
BOOKKEEPING = frozenset(
    ("type", "id", "index", "call_id", "tool_call_id", "tool_use_id", "toolUseId", "cache_control", "signature")
) | {"thoughtSignature", "thought_signature"}
_READ = BOOKKEEPING | Message.__annotations__.keys()
# Metadata that an API adds to an answer.
_ABOUT_AN_ANSWER = re.compile(r"(part\.|call\.)?(phase|annotations|logprobs|citations|caller)")
# A number, a word of a script that has spaces, or any other character.
words_in = re.compile(r"\d+(?:[.,]\d+)+|[^\W\u0e00-\u109f\u1780-\u17ff\u2e80-\U0010ffff]+|\S").findall


def texts_in(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        if text := value.strip():
            yield text
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def contains(text: Json, part: str) -> bool:
    """Return whether `text` contains `part` as whole words, ignoring white space.

    >>> [contains("Is 1984 a novel?", part) for part in ("1984", "84", "a\\nnovel ?")]
    [True, False, True]
    """
    if not isinstance(text, str) or "".join(part.split()) not in "".join(text.split()):
        return False
    return not part.strip() or f" {' '.join(words_in(part))} " in f" {' '.join(words_in(text))} "


def worth_naming(name: str, value: Json) -> bool:
    """Return whether an unused key should be reported.

    >>> [worth_naming(*pair) for pair in {"notes": ["Hi"], "loss_mask": 0, "score": 0.5, "images": []}.items()]
    [True, True, False, False]
    """
    return value is not None and (any(texts_in(value)) or (bool(_FLAG.search(name)) and value == value != ""))


def carried(rest: Row, place: str) -> Row:
    """Return the unused keys of a part or a call as keys of its message, where they survive loading and are counted."""
    return {
        f"{place}.{name}": value
        for name, value in rest.items()
        if name not in BOOKKEEPING and worth_naming(name, value)
    }


def further_keys(messages: list[Message]) -> Iterator[tuple[str, Json]]:
    """Yield the message keys that no dialect reads, and that only a template could still use."""
    for message in messages:
        if not message.keys() <= _READ:
            for name, value in message.items():
                is_quiet = (name, message["role"]) == ("name", "tool") or _ABOUT_AN_ANSWER.fullmatch(name)
                if name not in _READ and not is_quiet and worth_naming(name, value):
                    yield name, value


def unused_columns(row: Row) -> list[str]:
    return [unused_name("column", name) for name, value in row.items() if worth_naming(name, value)]


def count_unused(table: pa.Table, columns: Iterable[str]) -> Counter[str]:
    """Count `unused_columns` over a table, converting to Python only the nested columns that may contain text."""
    counts: Counter[str] = Counter()
    for name in columns:
        column = table[name]
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            count = pc.sum(pc.match_substring_regex(column, r"\S")).as_py()
        elif _may_hold_text(column.type):
            count = sum(worth_naming(name, row[name]) for row in python_rows(table.select([name])))
        elif _FLAG.search(name):
            count = len(column) - pc.sum(pc.is_null(column, nan_is_null=True)).as_py()
        else:
            continue
        if count:
            counts[unused_name("column", name)] = count
    return counts


def _may_hold_text(kind: pa.DataType) -> bool:
    return bool(re.search("string|json", str(kind)))

"""Build a dataset from rows with any keys, with no value changed to fit a column's type."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO

import pyarrow as pa
from datasets import Dataset, Features, List, Value

from trl_ext.core import (
    BATCH_BYTES,
    BATCH_ROWS,
    ExactJson,
    Json,
    Row,
    as_json,
    collect,
    is_over_budget,
    offsets_of,
    python_values,
)

_FEATURES = {
    "str": Value("string"),
    "int": Value("int64"),
    "float": Value("float64"),
    "bool": Value("bool"),
    "ints": List(Value("int64")),
    "messages": List({"role": Value("string"), "content": Value("string")}),
    "list": List(ExactJson()),
    "other": ExactJson(),
}
_TYPES = dict(zip(_FEATURES, Features(_FEATURES).arrow_schema.types, strict=True))
_LISTS = {"empty", "ints", "messages", "list"}
_SCALARS = {bool: "bool", int: "int", float: "float", dict: "other"}

Columns = dict[str, tuple[str, pa.Array]]  # each with its kind


class Spool:
    """Buffers batches until the last has been seen, as only then are the columns and their types known."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._size = self._held_bytes = 0
        self._held: list[tuple[int, Columns]] = []
        self._file: IO[bytes] | None = None  # for the batches beyond the memory budget
        self._kinds: dict[str, set[str]] = defaultdict(set)

    def add(self, row: Row, size: int) -> None:
        self._rows.append(row)
        self._size += size
        if len(self._rows) == BATCH_ROWS or self._size > BATCH_BYTES // 4:
            self._flush()

    def add_columns(self, columns: dict[str, pa.Array]) -> None:
        """Add a block of rows as columns of texts, whole numbers, truth values or plain messages."""
        self._flush()
        kinds = {pa.string(): "str", pa.int64(): "int", pa.bool_(): "bool"}
        filled = {name: array for name, array in columns.items() if array.null_count < len(array)}
        size = len(next(iter(columns.values())))
        self._hold(size, {name: (kinds.get(array.type, "messages"), array) for name, array in filled.items()})

    def _flush(self) -> None:
        rows, self._rows, self._size = self._rows, [], 0
        # A column's place is that of its first value, and one without any is left out.
        names = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
        if rows:
            self._hold(len(rows), {name: _column([row.get(name) for row in rows]) for name in names})

    def _hold(self, size: int, columns: Columns) -> None:
        self._held.append((size, columns))
        for name, (kind, array) in columns.items():
            self._kinds[name].add(kind)
            self._held_bytes += array.nbytes
        if is_over_budget(self._held_bytes):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
            while self._held:
                pickle.dump(self._held.pop(0), self._file)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _batches(self) -> Iterator[tuple[int, Columns]]:
        if self._file:
            self._file.seek(0)
            with suppress(EOFError):
                while True:
                    yield pickle.load(self._file)
        while self._held:
            yield self._held.pop(0)

    def dataset(self) -> Dataset:
        if self._rows:
            self._flush()
        kinds = {name: _common_kind(seen) for name, seen in self._kinds.items()}
        features = Features({name: _FEATURES[kind] for name, kind in kinds.items()})
        schema = features.arrow_schema
        tables = (
            pa.Table.from_arrays(
                [_as_kind(columns.get(name), kind, size) for name, kind in kinds.items()], schema=schema
            )
            for size, columns in self._batches()
        )
        dataset = collect(tables, schema)
        dataset.info.features = features  # an Arrow schema can't tell ExactJson from Json
        return dataset


def _common_kind(kinds: set[str]) -> str:
    if len(filled := kinds - {"empty"}) == 1 and (kinds == filled or filled <= _LISTS):
        return filled.pop()
    return "list" if kinds <= _LISTS else "other"


def _as_kind(column: tuple[str, pa.Array] | None, kind: str, size: int) -> pa.Array:
    if column is None:
        return pa.nulls(size, _TYPES[kind])
    own_kind, array = column
    if array.type == _TYPES[kind]:
        return array
    if own_kind == kind:  # messages that have their content first
        fields = [array.values.field(field.name) for field in _TYPES[kind].value_type]
        messages = pa.StructArray.from_arrays(fields, ["role", "content"])
        return pa.ListArray.from_arrays(array.offsets, messages, mask=array.is_null())
    return _array(python_values(array), kind)


def _column(values: list[Json]) -> tuple[str, pa.Array]:
    """Return the narrowest kind that stores these values exactly, and their array."""
    types = set(map(type, values)) - {type(None)}
    if types == {list}:
        items = list(chain.from_iterable(filter(None, values)))
        if (messages := _plain_messages(items)) is not None:
            return "messages", _lists(values, messages)
        kind = "ints" if set(map(type, items)) == {int} and _fit_64_bits(items) else "list" if items else "empty"
    else:
        kinds = {next((k for base, k in _SCALARS.items() if issubclass(t, base)), "str") for t in types - {list}}
        kind = kinds.pop() if len(kinds) == 1 and list not in types else "other"
        if kind == "int" and not _fit_64_bits([value or 0 for value in values]):
            kind = "other"
        if kind == "str" and types != {str}:  # dates and the like
            values = [None if value is None else str(value) for value in values]
    return kind, _array(values, "list" if kind == "empty" else kind)


def _fit_64_bits(numbers: list[int]) -> bool:
    return min(numbers) > -(1 << 63) and max(numbers) < 1 << 63


def _plain_messages(items: list[Json]) -> pa.StructArray | None:
    if set(map(type, items)) != {dict} or set(map(len, items)) != {2} or items[0].keys() != {"role", "content"}:
        return None
    fields = {name: [item.get(name) for item in items] for name in items[0]}
    if any(set(map(type, texts)) != {str} for texts in fields.values()):
        return None
    return pa.StructArray.from_arrays([pa.array(texts, pa.string()) for texts in fields.values()], list(fields))


def _array(values: list[Json], kind: str) -> pa.Array:
    if kind == "other":
        return _json_array(values)
    if kind == "list":
        return _lists(values, _json_array(item for value in values for item in value or ()))
    return pa.array(values, _TYPES[kind])


def _lists(values: list[Json], items: pa.Array) -> pa.ListArray:
    offsets = pa.array(offsets_of([len(value or ()) for value in values]), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array([value is None for value in values]))


def _json_array(values: Iterable[Json]) -> pa.Array:
    return pa.array([None if value is None else as_json(value) for value in values], pa.string()).view(pa.json_())

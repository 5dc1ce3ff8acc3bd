"""Rows of any keys to a dataset, with no value changed to fit a column's type."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator

import pyarrow as pa
from datasets import Dataset, Features, List, Value

from trl_ext.files.values import ExactJson, as_utf8
from trl_ext.support import BATCH_BYTES, Json, Row, collect, list_array, offsets_of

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
_LISTS = {"empty", "ints", "messages", "list"}


def _kind(value: Json) -> str:
    if isinstance(value, list):
        if not value:
            return "empty"
        if all(type(item) is int and abs(item) < 1 << 63 for item in value):
            return "ints"
        return "messages" if all(map(_is_plain_message, value)) else "list"
    if isinstance(value, float):
        return "float"
    if isinstance(value, dict) or (isinstance(value, int) and abs(value) >= 1 << 63):
        return "other"
    return type(value).__name__ if isinstance(value, int) else "str"


def _is_plain_message(item: Json) -> bool:
    return isinstance(item, dict) and len(item) == 2 and type(item.get("role")) is type(item.get("content")) is str


def _common_kind(kinds: set[str]) -> str:
    if len(filled := kinds - {"empty"}) == 1 and (kinds == filled or filled <= _LISTS):
        return filled.pop()
    return "list" if kinds <= _LISTS else "other"


class Spool:
    """Holds rows on disk until the last has been seen, as only then are the columns and their types known."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._kinds: dict[str, set[str]] = defaultdict(set)

    def add(self, row: Row) -> None:
        self._file.write(as_utf8(json.dumps(row, ensure_ascii=False, default=str)) + b"\n")
        for name, value in row.items():
            if value is not None:
                self._kinds[name].add(_kind(value))

    def close(self) -> None:
        self._file.close()

    def dataset(self) -> Dataset:
        kinds = {name: _common_kind(seen) for name, seen in self._kinds.items()}
        features = Features({name: _FEATURES[kind] for name, kind in kinds.items()})
        dataset = collect(self._tables(kinds, features.arrow_schema), features.arrow_schema)
        dataset.info.features = features  # an Arrow schema can't tell ExactJson from Json
        return dataset

    def _tables(self, kinds: dict[str, str], schema: pa.Schema) -> Iterator[pa.Table]:
        self._file.seek(0)
        while lines := self._file.readlines(BATCH_BYTES // 4):
            rows = json.loads(b"[" + b",".join(lines) + b"]")
            arrays = [_array([row.get(name) for row in rows], kind) for name, kind in kinds.items()]
            yield pa.Table.from_arrays(arrays, schema=schema)


def _array(values: list[Json], kind: str) -> pa.Array:
    if kind == "other":
        return _json_array(values)
    if kind == "list":
        items = _json_array(item for value in values for item in value or ())
        lists = list_array(items, offsets_of([len(value or ()) for value in values]))
        return pa.ListArray.from_arrays(lists.offsets, items, mask=pa.array([value is None for value in values]))
    return pa.array(values, Features({"column": _FEATURES[kind]}).arrow_schema.types[0])


def _json_array(values: Iterable[Json]) -> pa.Array:
    return pa.array(map(ExactJson().encode_example, values), pa.string()).view(pa.json_())

"""Write rows as CSV, JSON Lines or Parquet. A file appears only once it is whole."""

import base64
import csv
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from trl_ext.core import Json, Row, as_text, new_file
from trl_ext.errors import UsageError

FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")
_OPENS_A_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*%?")
Chunks = Callable[[], Iterable[list[Row]]]  # it may be called twice


def require_new_table(path: Path, formats: Sequence[str] = FORMATS) -> None:
    """Check the path before the work is done."""
    if path.suffix.lower() not in formats:
        raise UsageError(f"Can't write {path}: its name must end in {', '.join(formats)}.")
    if path.exists():
        raise UsageError(f"{path} exists, and is not replaced. Choose another name, or remove it yourself.")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_table(
    path: Path, columns: Sequence[str], chunks: Chunks, as_plain_text: Collection[str], types: pa.Schema | None = None
) -> None:
    """In CSV, no cell of the columns `as_plain_text` becomes a formula. Parquet keeps the given `types`."""
    with new_file(path) as partial:
        if path.suffix.lower() == ".parquet":
            return _write_parquet(partial, columns, chunks, types or pa.schema([]))
        rows = (row for chunk in chunks() for row in chunk)
        with partial.open("w", encoding="utf-8", newline="") as file:
            if path.suffix.lower() == ".jsonl":
                return file.writelines(_as_json(row) + "\n" for row in rows)
            writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
            writer.writerow(columns)
            for row in rows:
                cells = ((name, _as_cell(row.get(name))) for name in columns)
                writer.writerow(without_a_formula(cell) if name in as_plain_text else cell for name, cell in cells)


def without_a_formula(text: str) -> str:
    """A spreadsheet takes a cell that starts with an apostrophe for text.

    >>> without_a_formula("=1+1"), without_a_formula("-1.5")
    ("'=1+1", '-1.5')
    """
    return f"'{text}" if _OPENS_A_FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _as_json(value: Json) -> str:
    def other(value: object) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    return json.dumps(_finite(value), ensure_ascii=False, default=other)


def _finite(value: Json) -> Json:
    """JSON has no NaN, which stands for a missing value, and no infinite number."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def _as_cell(value: Json) -> str:
    if value is None or value != value:
        return ""
    return _as_json(value).strip('"') if isinstance(value, dict | list | bytes) else as_text(value, "a cell")


def _write_parquet(path: Path, columns: Sequence[str], chunks: Chunks, types: pa.Schema) -> None:
    """A column whose values have no one type is written as text, as in CSV."""
    kinds = {name: types.field(name).type if name in types.names else pa.null() for name in columns}
    mixed: set[str] = set()
    for chunk in chunks():
        for name in kinds.keys() - mixed - {*types.names}:
            try:
                schemas = [pa.schema([(name, kind)]) for kind in (kinds[name], pa.array(_values(chunk, name)).type)]
                kinds[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
                if "struct<>" in str(kinds[name]):  # Parquet has no empty object
                    mixed.add(name)
            except (pa.ArrowException, OverflowError):
                mixed.add(name)
    schema = pa.schema({name: pa.string() if name in mixed else kind for name, kind in kinds.items()})
    with pq.ParquetWriter(path, schema) as writer:
        for chunk in chunks():
            cells = {name: _values(chunk, name) for name in columns}
            cells |= {name: [None if value is None else _as_cell(value) for value in cells[name]] for name in mixed}
            writer.write_table(pa.table(cells, schema))


def _values(rows: list[Row], column: str) -> list[Json]:
    return [row.get(column) for row in rows]

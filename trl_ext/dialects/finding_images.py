"""Decide whether a dataset has images. Text data often has an image column with nothing in it."""

from contextlib import suppress
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from trl_ext.core import AnyDataset, Row, Settings, column_names, plain_name, python_rows, read_batches
from trl_ext.dialects.columns.images import IMAGE_COLUMNS, images_of, listed_images
from trl_ext.dialects.messages.image_parts import GEMINI_FILES, IMAGE_TYPES
from trl_ext.dialects.reader import RowReader
from trl_ext.errors import BadRow, DataError

_WORDS = (*IMAGE_TYPES, *GEMINI_FILES, "images")
_QUOTED = f"""["']({"|".join(_WORDS)})["']"""
_MAY_SPELL_MESSAGES = ("messages", "conversations", "conversation", "contents")


def has_images(dataset: AnyDataset, settings: Settings) -> bool:
    """Return whether any row has an image. A stream is judged by its first rows."""
    columns = IMAGE_COLUMNS.difference(map(plain_name, settings.ignore_columns or ()))
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        return not columns.isdisjoint(dataset[0])  # what a transform gives later rows is unknown
    names = column_names(dataset)
    reader = RowReader(names, settings)

    def is_pictured(row: Row) -> bool:
        with suppress(BadRow, DataError):  # preparation says what is wrong
            return any(listed_images(row.get(name)) for name in columns) or bool(
                reader.shapes and "input_ids" not in row and images_of(reader.read(row))
            )
        return False

    if isinstance(dataset, Dataset):
        if any(is_filled(dataset.data.table[name]) for name in names if plain_name(name) in columns):
            return True
        if not _may_have_parts(dataset.data.table.select(read := [name for name in names if name in reader.columns])):
            return False
        batches = read_batches(dataset, read)
    else:
        batches = islice(read_batches(dataset, names if dataset.features else sorted({*names, *columns})), 1)
    return any(is_pictured(row) for batch in batches for row in python_rows(batch))


def is_filled(column: pa.ChunkedArray) -> bool:
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        return bool(pc.max(pc.list_value_length(column)).as_py())
    if isinstance(column.type, pa.JsonType):
        column = column.cast(pa.string())
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):  # as a CSV file has it
        return bool(pc.any(pc.match_substring_regex(column, r"""[^\s"\[\]]""")).as_py())
    return not pc.all(pc.is_null(column, nan_is_null=True), min_count=0).as_py()


def _may_have_parts(table: pa.Table) -> bool:
    """Look for the words of an image part, without converting a row."""

    def search(array: pa.Array, name: str) -> bool:
        if isinstance(array.type, pa.JsonType):
            array, name = array.storage, _MAY_SPELL_MESSAGES[0]
        kind = array.type
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            return search(array.flatten(), name)
        if pa.types.is_struct(kind):
            fields = zip(kind.names, array.flatten(), strict=True)
            return any((key in _WORDS and own.null_count < len(own)) or search(own, key) for key, own in fields)
        is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
        pattern = _QUOTED if name in _MAY_SPELL_MESSAGES else "image" if name == "type" else None
        return bool(is_text and pattern and pc.any(pc.match_substring_regex(array, pattern)).as_py())

    return any(search(chunk, name) for name in table.column_names for chunk in table[name].chunks)

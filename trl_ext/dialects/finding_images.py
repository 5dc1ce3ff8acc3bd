"""Decide whether a dataset has images. Text data often has an image column with nothing in it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from trl_ext.core import AnyDataset, Batch, Json, Row, Settings, column_names, plain_name, python_rows, read_batches
from trl_ext.dialects.canonical import Chat
from trl_ext.dialects.columns.images import IMAGE_COLUMNS, TYPED_MARK, images_of, listed_images
from trl_ext.dialects.messages.image_parts import GEMINI_FILES, IMAGE_TYPES
from trl_ext.dialects.reader import RowReader
from trl_ext.errors import BadRow, DataError

_WORDS = (*IMAGE_TYPES, *GEMINI_FILES, "images")
_ANY_WORD = "|".join(_WORDS)
_QUOTED = f"""["']({_ANY_WORD})["']"""
_IMAGE_FILE = re.compile(r"(?i)data:image/.*|[^\n]*\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic)", re.DOTALL)
_ROWS_LOOKED_AT = 100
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
        batches: Iterable[Batch] = filter(_may_have_parts, read_batches(dataset, read))
    else:
        batches = islice(read_batches(dataset, names if dataset.features else sorted({*names, *columns})), 1)
    return any(is_pictured(row) for batch in batches for row in python_rows(batch))


def sign_of_unread_images(dataset: AnyDataset, settings: Settings) -> str | None:
    """For data without images, say why its first rows seem to need some, and what to do."""
    if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom" or "input_ids" in dataset.features:
        return None
    names = column_names(dataset)
    reader, rows = RowReader(names, settings), python_rows(dataset.with_format("arrow")[:_ROWS_LOOKED_AT].select(names))
    for name in (name for name in names if name not in reader.columns and not reader.ignores(name)):
        values = [
            image for row in rows if (value := row[name]) for image in (value if isinstance(value, list) else [value])
        ]
        if values and all(map(_is_an_image, values)):
            return (
                f"The column {name!r} seems to hold images, and the rows would be trained without them. Rename it, "
                f"with --dataset_columns {name}=image or `columns` in load_data. If the text stands alone, set "
                f"ignore_columns={[name]}."
            )
    for number, row in enumerate(rows if reader.shapes else ()):
        with suppress(BadRow, DataError):
            chat = reader.read({name: row[name] for name in names if name in reader.columns})
            asked = (
                (m["content"].strip() for m in chat.messages if m["role"] == "user") if isinstance(chat, Chat) else ()
            )
            if any(text.startswith(TYPED_MARK) or text.endswith(TYPED_MARK) for text in asked):
                return (
                    f"Row {number} has an {TYPED_MARK} mark, and no row has an image. Give the images in a column "
                    "named 'image' or 'images'. To train on the text alone, set ignore_columns=['images']."
                )
    return None


def _is_an_image(value: Json) -> bool:
    if isinstance(value, dict):  # as `datasets` stores one, and a sound too
        return _is_an_image(value.get("path")) or _is_an_image(value.get("bytes"))
    if isinstance(value, bytes):
        return value.startswith((b"\xff\xd8\xff", b"\x89PNG"))
    return isinstance(value, str) and bool(_IMAGE_FILE.fullmatch(value))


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
            return bool(pc.any(pc.match_substring_regex(array.storage, f'"({_ANY_WORD})"')).as_py())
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

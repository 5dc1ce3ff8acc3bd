"""Decide whether a dataset has images. Text data often has an image column with nothing in it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from trl_ext.core import AnyDataset, Batch, Row, Settings, column_names, numbered, plain_name, python_rows, read_batches
from trl_ext.dialects import (
    GEMINI_FILES,
    IMAGE_COLUMNS,
    IMAGE_TYPES,
    TYPED_MARK,
    Chat,
    RowReader,
    Text,
    images_of,
    listed_images,
    texts_in,
)
from trl_ext.errors import BadRow, DataError
from trl_ext.images import has_tagged_path, looks_like_an_image

_WORDS = (*IMAGE_TYPES, *GEMINI_FILES, "images")
_ANY_WORD = "|".join(_WORDS)
_QUOTED = f"""["']({_ANY_WORD})["']"""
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
    """For data without images, say why its rows seem to need some, and what to do."""
    if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom" or "input_ids" in dataset.features:
        return None
    reader = RowReader(names := column_names(dataset), settings)
    for name in (name for name in names if name not in reader.columns and not reader.ignores(name)):
        tables: Iterable[pa.Table] = read_batches(dataset, [name])
        filled: Batch = next((table for table in tables if is_filled(table[name])), [])
        cells = (row[name] for row in python_rows(filled) if row.get(name))
        values = [image for cell in cells for image in (cell if isinstance(cell, list) else [cell])]
        if values and all(map(looks_like_an_image, values)):
            return (
                f"The column {name!r} seems to hold images, and the rows would be trained without them. Rename it, "
                f"with --dataset_columns {name}=image or `columns` in load_data. If the text stands alone, set "
                f"ignore_columns={[name]}."
            )
    if not reader.shapes or any(map(reader.ignores, IMAGE_COLUMNS)):
        return None
    for raw in numbered(read_batches(dataset, [name for name in names if name in reader.columns])):
        if has_text(raw.batch, f"{TYPED_MARK}|<img>"):
            for number, row in enumerate(python_rows(raw.batch), raw.first):
                with suppress(BadRow, DataError):
                    if sign := sign_of_a_lost_image(reader.read(row)):
                        return f"Row {number} {sign}"
    return None


def sign_of_a_lost_image(row: Chat | Text | BadRow) -> str | None:
    """For a row without images, say why it seems to need one, and what to do."""
    asked = [m["content"].strip() for m in row.messages if m["role"] == "user"] if isinstance(row, Chat) else []
    if any(text.startswith(TYPED_MARK) or text.endswith(TYPED_MARK) for text in asked):
        cause = f"has an {TYPED_MARK} mark, and no row has an image. Give the images"
    elif any(map(has_tagged_path, asked)):
        cause = f"has an image's path between <img> tags. Write {TYPED_MARK} in their place, and give the path"
    else:
        return None
    return f"{cause} in a column named 'image' or 'images'. To train on the text alone, set ignore_columns=['images']."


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
    return any(
        (name in _WORDS and array.null_count < len(array))
        or (isinstance(array.type, pa.JsonType) and _has_text(array, f'"({_ANY_WORD})"'))
        or (name in _MAY_SPELL_MESSAGES and _has_text(array, _QUOTED))
        or (name == "type" and _has_text(array, "image"))
        for name, array in _arrays_in(table)
    )


def _arrays_in(table: pa.Table) -> Iterator[tuple[str, pa.Array]]:
    """Yield the columns and all that is nested in them, each with its innermost name."""
    waiting = [(name, chunk) for name in table.column_names for chunk in table[name].chunks]
    while waiting:
        name, array = waiting.pop()
        yield name, array
        if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            waiting.append((name, array.flatten()))
        elif pa.types.is_struct(array.type):
            waiting += zip(array.type.names, array.flatten(), strict=True)


def has_text(batch: Batch, pattern: str) -> bool:
    if isinstance(batch, list):
        return any(re.search(pattern, text) for text in texts_in(batch))
    return any(_has_text(array, pattern) for _, array in _arrays_in(batch))


def _has_text(array: pa.Array, pattern: str) -> bool:
    array = array.storage if isinstance(array.type, pa.JsonType) else array
    is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
    return is_text and bool(pc.any(pc.match_substring_regex(array, pattern)).as_py())

"""Decide which of a dataset's columns are only data, though they have a name that we read elsewhere."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, repeat
from typing import cast

import pyarrow as pa
from datasets import Dataset

from trl_ext.core import AnyDataset, Batch, Json, Row, Settings, column_names, plain_name, python_rows, read_batches
from trl_ext.dialects import (
    CONTENT_COLUMNS,
    IMAGE_COLUMNS,
    MEDIA,
    ROW_WEIGHTS,
    VAGUE_MARKS,
    Chat,
    ColumnScope,
    RowReader,
    as_boolean,
    as_number,
    is_blank,
    is_metadata,
    known_shapes,
    matching,
)
from trl_ext.errors import BadRow, DataError
from trl_ext.images import looks_like_an_image
from trl_ext.load.finding_images import has_text
from trl_ext.load.loaded import SETTLED, loadings_of
from trl_ext.load.origin import origin_of

_TRLS_SHAPES = ("pre-tokenized", "prompt/completion", "messages", "text")
_READ_BESIDE_TRLS = ("system", "documents")
_LINK = re.compile(r"\s*https?://")


def rows_in(dataset: AnyDataset, columns: list[str]) -> Iterator[Row]:
    """Yield all rows of a dataset, and of a stream those of its first batch."""
    return (row for batch in _batches_in(dataset, columns) for row in python_rows(batch))


def _batches_in(dataset: AnyDataset, columns: list[str]) -> Iterator[Batch]:
    return islice(read_batches(dataset, columns), None if isinstance(dataset, Dataset) else 1)


def finished_shape(dataset: AnyDataset, settings: Settings, names: list[str] | None = None) -> str | None:
    """Return which of TRL's shapes the user's own dataset has in each row, if any. Its other columns are left over."""
    if settings.read_columns_by_name or loadings_of(dataset):
        return None
    names = column_names(dataset) if names is None else names
    names = [name for name in names if plain_name(name) not in map(plain_name, settings.ignore_columns or ())]
    shapes = matching(known_shapes(settings.dataset_text_field, prefer_text=settings.prefers_text), names)
    if len(shapes) > 1 and shapes[0].name != "pre-tokenized":
        first = next(rows_in(dataset, list({name for shape in shapes for name in shape.required})), {})
        shapes = [shape for shape in shapes if not is_metadata(first, shape)] or shapes
        required = shapes[0].required  # joined datasets have nulls in each other's columns
        tables = read_batches(dataset, list(required)) if isinstance(dataset, Dataset) else ()
        has_nulls = any(column.null_count for table in tables for column in cast(pa.Table, table).columns)
        if has_nulls or any(first.get(name) is None for name in required):
            return None
    return shapes[0].name if shapes and shapes[0].name in _TRLS_SHAPES else None


def scope_of(
    dataset: AnyDataset, settings: Settings, names: list[str] | None = None, *, sees_images: bool = False
) -> ColumnScope:
    """`names` are the dataset's columns, if they are known."""
    names = column_names(dataset) if names is None else names
    loadings, own_shape = loadings_of(dataset), finished_shape(dataset, settings, names)
    scope = ColumnScope(is_converted=origin_of(dataset).is_converted, finished_shape=own_shape)
    scope = scope._replace(is_like_a_file=bool(loadings) and not settings.read_columns_by_name)
    if SETTLED in loadings:
        return scope
    unread = set(CONTENT_COLUMNS).difference(_READ_BESIDE_TRLS) if own_shape else set()
    if not (own_shape or settings.read_columns_by_name):
        formats = {loading.format for loading in loadings}
        formats |= {shape.name for shape in RowReader(names, settings, scope).shapes[:1]}
        unread = {"input"} if "input/output" in formats else {"input", "instructions"}  # but by a format's own reader
    # A fixed question is about the image, whatever form that has.
    sees_images |= any("{" not in (loading.options or {}).get("prompt", "{") for loading in loadings)
    scope = scope._replace(unread=frozenset(map(plain_name, unread)))
    columns = _Columns(dataset, names, settings, scope)
    data = [name for name in names if columns.is_data(name, sees_images=sees_images)]
    return scope._replace(unread=scope.unread.union(map(plain_name, data)))


class _Columns:
    """Tells a column that only has a mark's name, such as `label` or `weight`, by its values."""

    def __init__(self, dataset: AnyDataset, names: list[str], settings: Settings, scope: ColumnScope) -> None:
        self.dataset, self.names, self.settings, self.scope = dataset, names, settings, scope

    def is_data(self, column: str, *, sees_images: bool) -> bool:
        name, is_own = plain_name(column), bool(self.scope.finished_shape)
        if name in VAGUE_MARKS:
            # A stream can't be seen ahead, so `RowReader` refuses a mix in it.
            is_seen = isinstance(self.dataset, Dataset) or is_own
            if is_seen and self._in_each_file(column, lambda value: as_boolean(value) is None):
                return True
            if name != "label" or self.settings.read_columns_by_name:
                return False
            is_ktos_shape = {"prompt", "completion"} <= {*self.names}
            return (is_own and not is_ktos_shape) or self._is_a_class(column)
        if name in ROW_WEIGHTS:
            if is_own and name == "weight":  # the other names are never a product's or a patient's
                return self._in_each_file(column, lambda value: as_number(value) not in (0, 1))
            return self._in_each_file(column, lambda value: as_number(value) is None)
        if name in IMAGE_COLUMNS:
            return not sees_images and self._is_unreferenced(column, _is_no_image_of_ours)
        return name in MEDIA and self._is_unreferenced(column, lambda value: is_own or _is_a_link(value))

    def _in_each_file(self, column: str, is_data: Callable[[Json], bool]) -> bool:
        """Whether each file that fills the column has such a value. One file's classes don't undo another's marks."""
        origin = origin_of(self.dataset)
        files = origin.file_of_row if origin.files else origin.source_of_row if origin.sources else repeat(0)
        filled: set[int] = set()
        with_data: set[int] = set()
        for file, row in zip(files, rows_in(self.dataset, [column]), strict=False):
            if file not in with_data and not is_blank(row.get(column)):
                filled.add(file)
                if is_data(row[column]):
                    with_data.add(file)
        return bool(filled) and filled == with_data

    def _is_a_class(self, column: str) -> bool:
        """Whether the rows repeat two answers, one for true and one for false."""
        scope = self.scope._replace(finished_shape=None) if "input_ids" in self.names else self.scope
        others = [name for name in self.names if plain_name(name) not in (*VAGUE_MARKS, *ROW_WEIGHTS, *MEDIA)]
        reader = RowReader([name for name in others if name != "input_ids"], self.settings, scope)
        answers: dict[bool | None, list[str]] = defaultdict(list)
        for row in rows_in(self.dataset, [column, *(name for name in others if name in reader.columns)]):
            label = as_boolean(row.pop(column, None))
            with suppress(BadRow, DataError):  # preparation says what is wrong
                if label is not None and reader.shapes:
                    read = reader.read(row)
                    answer = str(read.messages[-1]) if isinstance(read, Chat) else read.text[read.prompt_length :]
                    answers[label].append(answer.strip())
                    if answers[label][0] != answers[label][-1]:
                        return False
        return len({found[0] for found in answers.values()}) == 2 < sum(map(len, answers.values()))

    def _is_unreferenced(self, column: str, is_metadata: Callable[[Json], bool]) -> bool:
        """Whether the column only has such values, and no text has a mark such as `<video>` for them."""
        mark, is_filled = f"<{plain_name(column).removesuffix('s')}>", False
        for row in rows_in(self.dataset, [column]):
            if not is_blank(value := row.get(column)) and value != "[]":
                is_filled = True
                if not all(map(is_metadata, value if isinstance(value, list) else [value])):
                    return False
        return is_filled and not any(has_text(batch, mark) for batch in _batches_in(self.dataset, self.names))


def _is_a_link(value: Json) -> bool:
    return isinstance(value, str) and bool(_LINK.match(value))


def _is_no_image_of_ours(value: Json) -> bool:
    """Whether this is a link, or a text that names no image, such as a container's."""
    return _is_a_link(value) or (isinstance(value, str) and not (looks_like_an_image(value) or os.path.isfile(value)))

"""Identify a row by what it says, whatever its dialect, its place in the data and the tokenizer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from trl_ext.core import (
    BATCH_ROWS,
    IGNORE,
    AnyDataset,
    Json,
    Row,
    Settings,
    as_json,
    column_names,
    mask_columns,
    python_rows,
    read_batches,
)
from trl_ext.dialects import IMAGE_COLUMNS, SYSTEM_ROLES, Chat, RowReader, Text, images_of, listed_images
from trl_ext.errors import BadRow
from trl_ext.images import inspect_image
from trl_ext.load.scope import scope_of

# Digests of a row up to its last trained answer, through that answer, and through each earlier answer.
Keys = tuple[int, int, list[int]]
Formatter = Callable[[Row], str] | None
T = TypeVar("T")


def row_digests(dataset: Dataset, settings: Settings, formatting_func: Formatter = None) -> list[int]:
    """Return a digest of each row through its last answer. A row that can't be read has 0."""
    return [keys[1] if keys else 0 for keys in row_keys(dataset, settings, formatting_func)]


def row_keys(dataset: Dataset, settings: Settings, formatting_func: Formatter) -> Iterator[Keys | None]:
    """Return each row's digests, or None for a row that can't be read. Preparing it will say why."""
    names = column_names(dataset)
    if "input_ids" in names:
        masks = mask_columns(names, settings)
        return (keys for table in read_batches(dataset, ["input_ids", *masks]) for keys in _id_keys(table, masks))
    if formatting_func:
        return (_formatted_keys(row, formatting_func, settings) for row in dataset)

    def keys_of(row: Chat | Text) -> Keys:
        return _chat_keys(row, settings) if isinstance(row, Chat) else _text_keys(row, settings)

    # The two-argument form chooses `prompt_as_chat` after the hold-out, and its recipe must draw the same rows.
    return _of_each_row(keys_of, dataset, replace(settings, prompt_as_chat=None))


def image_paths(dataset: Dataset, settings: Settings) -> list[str]:
    """Return the files that the rows' images are read from."""
    of_rows = _of_each_row(lambda row: [inspect_image(image).path for image in images_of(row)], dataset, settings)
    return sorted({path for paths in of_rows for path in paths or ()})


class Exchange(NamedTuple):
    """Digests of an answer and of what the user has said before it, whatever their case and spacing."""

    prompt: int
    answer: int


def row_exchanges(dataset: Dataset, settings: Settings) -> Iterator[list[Exchange] | None]:
    """Return each row's exchanges. Plain text has none, and None stands for a row that can't be read."""
    return _of_each_row(_exchanges, dataset, settings)


def readable_rows(dataset: AnyDataset, settings: Settings) -> Iterator[Chat | Text | None]:
    """Read each row of a dataset, or a stream's first rows. None stands for a row that can't be read."""
    if not isinstance(dataset, Dataset):
        return islice(_of_each_row(lambda row: row, dataset, settings), BATCH_ROWS)
    return _of_each_row(lambda row: row, dataset, settings)


def _exchanges(row: Chat | Text) -> list[Exchange]:
    def loosely(content: Json, before: int = 0) -> int:
        return _digest(" ".join(content.casefold().split()) if isinstance(content, str) else content, before)

    if isinstance(row, Text):
        if not row.prompt_length:
            return []
        prompt, answer = row.text[: row.prompt_length], row.text[row.prompt_length :]
        return [Exchange(_with_images(loosely(prompt), row.images), loosely(answer))]
    exchanges, prompt_digest = [], 0
    for message in row.messages:
        content = message.get("content", "")
        if message["role"] == "assistant":
            calls = [call["function"] for call in message.get("tool_calls", ())]
            exchanges.append(Exchange(prompt_digest, loosely(content, _digest(calls) if calls else 0)))
        elif message["role"] not in SYSTEM_ROLES:
            prompt_digest = _with_images(loosely(content, prompt_digest), message.get("images") or ())
    return exchanges


def _of_each_row(function: Callable[[Chat | Text], T], dataset: AnyDataset, settings: Settings) -> Iterator[T | None]:
    names = column_names(dataset)
    reader = RowReader(names, settings, scope_of(dataset, settings, names))
    if not reader.shapes or "input_ids" in names:
        yield from [None] * len(dataset) if isinstance(dataset, Dataset) else ()
        return
    for batch in read_batches(dataset, [name for name in names if name in reader.columns]):
        for row in python_rows(batch):
            try:
                yield function(reader.read(row))
            except BadRow:
                yield None


def _formatted_keys(row: Row, formatting_func: Callable[[Row], str], settings: Settings) -> Keys:
    text, ignored = formatting_func(row), settings.ignore_columns or ()
    with suppress(BadRow):
        images = [image for name in sorted(IMAGE_COLUMNS.difference(ignored)) for image in listed_images(row.get(name))]
        return _text_keys(Text(text, images=images), settings)
    return _text_keys(Text(text), settings)


def _digest(value: Json, before: int = 0) -> int:
    text = value if isinstance(value, str) else as_json(value)
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"), before)


def _chat_keys(chat: Chat, settings: Settings) -> Keys:
    digest, around_answers = _digest(chat.documents), []
    for message in chat.messages:
        if message["role"] in SYSTEM_ROLES and message["content"] in ("", settings.system_prompt):
            continue  # the row without it has the same prompt
        calls = [call["function"] for call in message.get("tool_calls", ())]  # their ids are chance
        before, digest = digest, _digest(message.get("content", ""), _digest(message["role"], digest))
        digest = _with_images(_digest(calls, digest) if calls else digest, message.get("images") or ())
        if message["role"] == "assistant" and message.get("weight") != 0:
            around_answers.append((before, digest))
    *earlier, last = around_answers or [(_digest(chat.messages),) * 2]
    return last[0], last[1], [through for _, through in earlier]


def _text_keys(row: Text, settings: Settings) -> Keys:
    marked = row.text.rfind(settings.response_template) if settings.response_template else -1
    texts = row.text[: marked if marked > 0 else row.prompt_length or None], row.text
    return _with_images(_digest(texts[0]), row.images), _with_images(_digest(texts[1]), row.images), []


def _with_images(digest: int, images: Sequence[Json]) -> int:
    return _digest([inspect_image(image).digest for image in images], digest) if images else digest


def _id_keys(table: pa.Table, masks: list[str]) -> Iterator[Keys | None]:
    """Runs have stored the digest of the ids as JSON. Arrow writes that text several times as fast as Python does."""
    try:
        columns = [column.combine_chunks().cast(pa.list_(pa.int64())) for column in table.columns]
    except pa.ArrowException:
        yield from [None] * len(table)
        return
    texts = pc.binary_join(columns[0].cast(pa.list_(pa.string())), ", ").to_pylist()
    for text, ids, *marks in zip(texts, *(column.to_numpy(zero_copy_only=False) for column in columns), strict=True):
        if text is None:
            yield None
            continue
        is_trained = np.ones(len(ids), bool)
        for name, values in zip(masks, marks, strict=True):
            if values is not None and len(values) == len(ids):
                is_trained &= values != (IGNORE if name == "labels" else 0)
        runs = np.flatnonzero(is_trained[2:] > is_trained[1:-1]) + 2
        prompt = ids[: runs[-1]] if len(runs) else ids
        yield xxhash.xxh3_64_intdigest(prompt.astype("<i8").data), _digest(f"[{text}]"), []

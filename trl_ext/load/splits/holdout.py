"""Hold evaluation rows out of the training data, so that no held-out answer is also trained."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import xxhash
from datasets import Dataset

from trl_ext.core import (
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
from trl_ext.dialects import IMAGE_COLUMNS, SYSTEM_ROLES, Chat, RowReader, Text, listed_images
from trl_ext.errors import BadRow, DataError
from trl_ext.images import inspect_image
from trl_ext.load.classes import class_columns
from trl_ext.load.origin import origin_of, select_rows, with_origin
from trl_ext.load.splits.split_column import split_by_column

# Digests of a row up to its last trained answer, through that answer, and through each earlier answer.
_Keys = tuple[int, int, list[int]]


def training_and_held_out(
    dataset: AnyDataset,
    settings: Settings,
    formatting_func: Callable[[Row], str] | None = None,
    share: float | None = None,
) -> tuple[AnyDataset, AnyDataset | None]:
    """Return the rows to train on, and those that `eval_fraction`, or else `share` or a `split` column, holds out."""
    if not isinstance(dataset, AnyDataset):
        return dataset, None
    ignored, share = settings.ignore_columns or (), settings.eval_fraction or share
    training, marked = split_by_column(dataset, ignored)
    origin = origin_of(training)
    if not share or origin.prepared or origin.has_hold_out:
        return training, marked
    if settings.hold_out_by == "row" and marked is not None and origin.all_rows:
        # Runs that held out by row drew from all rows, whatever the column said, and keep that draw.
        training, held_out = hold_out(origin.all_rows(), share, settings)
        undecided = with_origin(training, replace(origin_of(training), is_split=False, all_rows=None))
        return split_by_column(undecided, ignored).train, held_out
    return hold_out(training, share, settings, formatting_func)


def hold_out(
    dataset: AnyDataset, share: float, settings: Settings, formatting_func: Callable[[Row], str] | None = None
) -> tuple[Dataset, Dataset]:
    """Return the training and the evaluation rows, in their original order. A `share` from 1 up is a row count."""
    if not isinstance(dataset, Dataset):
        raise ValueError("Rows can't be held out of a stream. Unset eval_fraction, and name the evaluation data.")
    size = len(dataset)
    count = int(share) if share >= 1 else max(1, round(share * size))
    if count >= size:
        fix = "Lower eval_fraction." if size > 1 else "Unset eval_fraction, or split the text into several rows."
        raise DataError(f"Holding out {count} of {size} rows leaves none to train on. {fix}")
    keys = [None] * size if settings.hold_out_by == "row" else _keys(dataset, settings, formatting_func)
    groups, prefix_rows = _groups(keys, count)
    firsts, sizes = np.unique(groups, return_counts=True)
    if len(firsts) == 1:
        raise DataError(
            f"All {size:,} rows have the same prompt, so whatever is held out would be trained too. Unset "
            "eval_fraction, or set hold_out_by='row' to hold out some of the answers."
        )
    chosen, room = [], count
    for group in np.argsort(np.random.default_rng(settings.seed).permutation(size)[firsts]).tolist():
        if sizes[group] <= room and firsts[group] not in prefix_rows:
            chosen.append(group)
            if not (room := room - sizes[group]):
                break
    is_held_out = np.isin(
        groups, firsts[chosen or [np.where(np.isin(firsts, list(prefix_rows)), size, sizes).argmin()]]
    )
    training = select_rows(dataset, np.flatnonzero(~is_held_out))
    training.origin.has_hold_out, training.origin.held_out = True, None
    return training, select_rows(dataset, np.flatnonzero(is_held_out), keep_skipped=False)


def row_digests(dataset: Dataset, settings: Settings) -> list[int]:
    """Return a digest of each row through its last answer, whatever its dialect. A row that can't be read has 0."""
    return [keys[1] if keys else 0 for keys in _keys(dataset, settings, None)]


def _groups(keys: Sequence[_Keys | None], count: int) -> tuple[np.ndarray, set[int]]:
    """Return the first row of each row's group.

    A row joins those with its prompt, and the longer chats that begin with it.

    If more than `count` chats begin with a row, as with a greeting, it joins none. Those groups are returned too, and
    must be trained.
    """
    firsts = list(range(len(keys)))

    def first_of(row: int) -> int:
        while firsts[row] != row:
            firsts[row] = firsts[firsts[row]]
            row = firsts[row]
        return row

    wholes = {key[1]: row for row, key in enumerate(keys) if key}
    continued = Counter(part for key in keys if key for part in key[2] if part in wholes)
    prefix_rows = [wholes.pop(part) for part, times in continued.items() if times > count]
    prompts: dict[int, int] = {}
    for row, key in enumerate(keys):
        for other in [prompts.setdefault(key[0], row), *(wholes.get(part, row) for part in key[2])] if key else ():
            low, high = sorted((first_of(row), first_of(other)))
            firsts[high] = low
    return np.array([first_of(row) for row in range(len(keys))]), set(map(first_of, prefix_rows))


def _keys(dataset: Dataset, settings: Settings, formatting_func: Callable[[Row], str] | None) -> list[_Keys | None]:
    """Return the digests that group each row, or None for a row that can't be read. Preparing it will say why."""
    names = column_names(dataset)
    if formatting_func and "input_ids" not in names:
        return [_formatted_keys(row, formatting_func, settings) for row in dataset]
    reader = RowReader(names, settings, class_columns(dataset), is_converted=origin_of(dataset).is_converted)
    if not reader.shapes:
        return [None] * len(dataset)

    def keys_of(row: Row) -> _Keys | None:
        if "input_ids" in names:
            return _id_keys(row, mask_columns(names, settings))
        with suppress(BadRow):
            parsed = reader.read(row)
            return _chat_keys(parsed, settings) if isinstance(parsed, Chat) else _text_keys(parsed, settings)
        return None

    batches = read_batches(dataset, [name for name in names if name in reader.columns])
    return [keys_of(row) for batch in batches for row in python_rows(batch)]


def _formatted_keys(row: Row, formatting_func: Callable[[Row], str], settings: Settings) -> _Keys:
    text, ignored = formatting_func(row), settings.ignore_columns or ()
    with suppress(BadRow):
        images = [image for name in sorted(IMAGE_COLUMNS.difference(ignored)) for image in listed_images(row.get(name))]
        return _text_keys(Text(text, images=images), settings)
    return _text_keys(Text(text), settings)


def _digest(value: Json, before: int = 0) -> int:
    text = value if isinstance(value, str) else as_json(value)
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"), before)


def _chat_keys(chat: Chat, settings: Settings) -> _Keys:
    def around_answers() -> Iterator[tuple[int, int]]:
        digest = _digest(chat.documents)
        for message in chat.messages:
            if message["role"] in SYSTEM_ROLES and message["content"] in ("", settings.system_prompt):
                continue  # the row without it has the same prompt
            calls = [call["function"] for call in message.get("tool_calls", ())]  # their ids are chance
            before, digest = digest, _digest(message.get("content", ""), _digest(message["role"], digest))
            digest = _with_images(_digest(calls, digest) if calls else digest, message.get("images") or ())
            if message["role"] == "assistant" and message.get("weight") != 0:
                yield before, digest

    *earlier, last = list(around_answers()) or [(_digest(chat.messages),) * 2]
    return last[0], last[1], [through for _, through in earlier]


def _text_keys(row: Text, settings: Settings) -> _Keys:
    marked = row.text.rfind(settings.response_template) if settings.response_template else -1
    texts = row.text[: marked if marked > 0 else row.prompt_length or None], row.text
    return _with_images(_digest(texts[0]), row.images), _with_images(_digest(texts[1]), row.images), []


def _with_images(digest: int, images: Sequence[Json]) -> int:
    return _digest([inspect_image(image).digest for image in images], digest) if images else digest


def _id_keys(row: Row, masks: list[str]) -> _Keys:
    ids = row["input_ids"] or []
    is_trained = np.ones(len(ids), bool)
    for name in masks:
        if len(values := row[name] or ()) == len(ids):
            is_trained &= np.array(values) != (IGNORE if name == "labels" else 0)
    runs = np.flatnonzero(is_trained[2:] > is_trained[1:-1]) + 2
    return _digest(ids[: runs[-1]] if len(runs) else ids), _digest(ids), []

"""Give each image its tokens, and keep every cut outside them."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeGuard

import numpy as np

from trl_ext.core import IGNORE, Json, offsets_of, ranges
from trl_ext.dialects import IMAGE_MARK, TYPED_MARK, Chat, ReadRows, Text, images_of, texts_in, with_each_image
from trl_ext.errors import BadRow
from trl_ext.images import Layout, Vision, has_tagged_path, inspect_image, require_pixels
from trl_ext.prepare.tokens.examples import Examples, image_starts
from trl_ext.render import Rendered

_THREADS = 8  # Pillow decodes without the GIL


def with_image_files(read: ReadRows, vision: Vision, *, decodes: bool) -> ReadRows:
    """Put an `ImageFile` in the place of each image. A row whose image can't be used becomes a bad row."""
    tokens = {vision.mark, vision.tokenizer.convert_ids_to_tokens(vision.placeholder)}

    def inspected(row: Chat | Text) -> Chat | Text:
        row = _marked(row, vision.mark) if isinstance(row, Text) else _unquoted(row, tokens)
        return with_each_image(row, inspect_image)

    def laid_out(row: Chat | Text) -> Chat | Text:
        for image in images_of(row):
            vision.layout(image.size)
        return row

    rows = list(map(partial(_unless_bad, inspected), read.rows))
    vision.expect(image.size for row in rows if _is_trained(row) for image in images_of(row))
    rows = list(map(partial(_unless_bad, laid_out), rows))
    if decodes:
        with ThreadPoolExecutor(_THREADS) as pool:
            rows = list(pool.map(partial(_unless_bad, partial(with_each_image, convert=require_pixels)), rows))
    return read._replace(rows=rows)


def _is_trained(row: Chat | Text | BadRow) -> TypeGuard[Chat | Text]:
    return not isinstance(row, BadRow) and not row.left_out


def _unless_bad(step: Callable[[Chat | Text], Chat | Text], row: Chat | Text | BadRow) -> Chat | Text | BadRow:
    try:
        return step(row) if _is_trained(row) else row
    except BadRow as problem:
        return problem


def _unquoted(chat: Chat, tokens: set[str]) -> Chat:
    """Raise if a text has what the model would take for an image's place, or a mark that no image is left for."""
    has_any = bool(images_of(chat))
    for message in [*chat.messages, {"role": "assistant", "content": [chat.tools, chat.documents]}]:
        said: Json = [value for key, value in message.items() if key != "images"]
        marks = tokens if message["role"] == "assistant" or has_any else {*tokens, TYPED_MARK}
        marks = marks if message.get("images") else {*marks, IMAGE_MARK}
        if mark := next((mark for text in texts_in(said) for mark in marks if mark in text), None):
            raise BadRow(f"its text has {mark!r}, and there is no image for it")
        if message["role"] == "user" and has_tagged_path(str(message.get("content"))):
            raise BadRow(f"it has a path between <img> tags; write {TYPED_MARK} there, and list it in 'images'")
    return chat


def _marked(row: Text, token: str) -> Text:
    """Plain text has no template to write the model's image token."""
    prompt, rest = (
        part.replace(TYPED_MARK, token)
        for part in (row.text[: row.prompt_length or 0], row.text[row.prompt_length or 0 :])
    )
    if (count := (prompt + rest).count(token)) != len(row.images):
        raise BadRow(f"it has {len(row.images)} in its column of images, and its text has {count} {TYPED_MARK} marks")
    return replace(row, text=prompt + rest, prompt_length=row.prompt_length and len(prompt))


def with_margins(example: Rendered, layouts: Sequence[Layout], token: str) -> Rendered:
    """Write the text that the processor puts around each image's tokens, and move the spans along."""
    if not any(layout.before or layout.after for layout in layouts):
        return example
    starts = [found.start() for found in re.finditer(re.escape(token), example.text)]
    added, waiting = offsets_of([len(layout.before + layout.after) for layout in layouts]), iter(layouts)

    def moved(places: Sequence[int]) -> list[int]:
        return (np.array(places, np.int64) + added[np.searchsorted(starts, places)]).tolist()

    def around(_: object) -> str:
        layout = next(waiting)
        return layout.before + token + layout.after

    spans = example.spans and [(start, end) for start, end in map(moved, example.spans)]
    return example._replace(text=re.sub(re.escape(token), around, example.text), spans=spans, cuts=moved(example.cuts))


def spliced(examples: Examples, layouts: Sequence[Layout], mark_id: int) -> Examples:
    """Put each image's tokens in the place of its mark. None of them has a label."""
    marks, repeats = np.flatnonzero(examples.ids == mark_id), np.ones(len(examples.ids), np.int64)
    repeats[marks], labels = [len(layout.ids) for layout in layouts], examples.labels.copy()
    labels[marks] = IGNORE
    ids, edges = np.repeat(examples.ids, repeats), offsets_of(repeats)
    for start, layout in zip(edges[marks].tolist(), layouts, strict=True):
        ids[start : start + len(layout.ids)] = layout.array
    return Examples(ids, np.repeat(labels, repeats), edges[examples.offsets])


def image_numbers(ids: np.ndarray, layouts: Sequence[Layout], placeholder: int) -> np.ndarray:
    """Return for each token the number of its image, from 1, or 0 for text."""
    counts = [np.count_nonzero(layout.array == placeholder) for layout in layouts]
    leads = [layout.ids.index(placeholder) for layout in layouts]
    starts = np.flatnonzero(ids == placeholder)[offsets_of(counts)[:-1]] - np.array(leads, np.int64)
    numbers, lengths = np.zeros(len(ids), np.int32), np.array([len(layout.ids) for layout in layouts], np.int64)
    numbers[ranges(starts, lengths)] = np.repeat(np.arange(1, len(layouts) + 1), lengths)
    return numbers


def before_images(numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Shorten each piece that would end inside an image, so that it ends before it.

    >>> before_images(np.array([0, 1, 1, 0, 0, 2, 2, 2]), np.array([0, 4]), np.array([3, 3])).tolist()
    [3, 1]
    """
    ends, padded = starts + sizes, np.append(numbers, 0)
    is_inside = (padded[ends] > 0) & (padded[ends] == padded[ends - 1]) & (sizes > 0)
    firsts = np.append(0, image_starts(numbers))
    return np.where(is_inside, firsts[np.searchsorted(firsts, ends, side="right") - 1] - starts, sizes)

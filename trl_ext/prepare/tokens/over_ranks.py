"""Divide the rendering and tokenizing of a batch among ranks that have all read it."""

from collections.abc import Callable, Sequence

import numpy as np

from trl_ext.core import IMAGES, WEIGHTS, RawRows, failing_together, from_every_rank, offsets_of, rank_and_ranks
from trl_ext.dialects import ReadRows
from trl_ext.errors import DataError
from trl_ext.prepare.tokens.examples import Examples, Labelled
from trl_ext.report import Counts


def labelled_over_ranks(
    read: Callable[[], ReadRows], label: Callable[[ReadRows], tuple[Labelled, Counts]]
) -> tuple[Labelled, Counts]:
    """Return `label(read())`, of which each rank computes some consecutive rows."""
    rank, ranks = rank_and_ranks()
    with failing_together():
        raw, rows = read()
        start, end = len(rows) * rank // ranks, len(rows) * (rank + 1) // ranks
        own, counts = label(ReadRows(RawRows(raw.batch[start:end], raw.first + start), rows[start:end]))
    parts, all_counts, sizes = zip(*from_every_rank((own._replace(raw=RawRows([], 0)), counts, len(rows))), strict=True)
    if len(set(sizes)) > 1:
        raise DataError("The ranks' streams differ in length. Give every rank the whole stream; the trainer shards it.")
    return joined(raw, parts), sum(all_counts, Counts())


def joined(raw: RawRows, parts: Sequence[Labelled]) -> Labelled:
    """A part lacks the columns that none of its rows needs."""

    def column(own: list[np.ndarray | None], default: Callable[[Labelled], np.ndarray]) -> np.ndarray | None:
        filled = [default(part) if values is None else values for part, values in zip(parts, own, strict=True)]
        return None if all(values is None for values in own) else np.concatenate(filled)

    def numbered_on(numbers: list[np.ndarray], counts: list[int], none: int) -> list[np.ndarray]:
        return [
            np.where(own == none, own, own + int(first))
            for own, first in zip(numbers, offsets_of(counts), strict=False)
        ]

    per_token, chats = {}, None
    weights = column(
        [part.per_token.get(WEIGHTS) for part in parts], lambda part: np.ones_like(part.examples.ids, np.float32)
    )
    if weights is not None:
        per_token[WEIGHTS] = weights
    if IMAGES in parts[0].per_token:
        numbers = [part.per_token[IMAGES] for part in parts]
        per_token[IMAGES] = np.concatenate(numbered_on(numbers, [len(part.images) for part in parts], 0))
    if any(part.chats is not None for part in parts):
        numbers = [np.arange(len(part.rows)) if part.chats is None else part.chats for part in parts]
        chats = np.concatenate(numbered_on(numbers, [own.max(initial=-1) + 1 for own in numbers], -1))
    return Labelled(
        raw,
        Examples.join([part.examples for part in parts]),
        np.concatenate([part.rows for part in parts]),
        [cause for part in parts for cause in part.causes],
        per_token=per_token,
        is_document=column([part.is_document for part in parts], lambda part: np.zeros(len(part.rows), bool)),
        answers=column([part.answers for part in parts], lambda part: np.outer(part.examples.lengths, [0, 1])),
        chats=chats,
        images=[image for part in parts for image in part.images],
    )

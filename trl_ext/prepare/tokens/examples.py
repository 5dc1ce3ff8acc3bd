"""A batch of tokenized examples, as flat arrays."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from trl_ext.core import IGNORE, RawRows, join_slices, list_array, offsets_of, ranges
from trl_ext.images import ImageFile

SCHEMA = pa.schema([("input_ids", pa.list_(pa.int32())), ("labels", pa.list_(pa.int32()))])


@dataclass
class Examples:
    ids: np.ndarray
    labels: np.ndarray
    offsets: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        ids, labels = np.concatenate([part.ids for part in parts]), np.concatenate([part.labels for part in parts])
        return cls(ids, labels, offsets_of(np.concatenate([part.lengths for part in parts])))

    def pieces(self, starts: np.ndarray, lengths: np.ndarray) -> Self:
        """Return each piece of the flat arrays as an example of its own."""
        offsets = offsets_of(lengths)
        if offsets[-1] == len(self.ids) and np.array_equal(starts, offsets[:-1]):
            return type(self)(self.ids, self.labels, offsets)
        ids, labels = (join_slices(pa.array(flat), starts, lengths).to_numpy() for flat in (self.ids, self.labels))
        return type(self)(ids, labels, offsets)

    def take(self, indices: np.ndarray) -> Self:
        return self.pieces(self.offsets[indices], self.lengths[indices])

    def table(self) -> pa.Table:
        return pa.Table.from_arrays([list_array(flat, self.offsets) for flat in (self.ids, self.labels)], schema=SCHEMA)


class Labelled(NamedTuple):
    """Examples at their full length."""

    raw: RawRows
    examples: Examples
    rows: np.ndarray  # the number of each one's row, ascending
    causes: Sequence[str]  # why each has nothing to train, if it has none
    seq_lengths: pa.Array | None = None  # where the examples came packed
    per_token: Mapping[str, np.ndarray] = {}  # further columns: weights, sources and images
    row_weights: np.ndarray | None = None  # of each example
    is_document: np.ndarray | None = None  # it has no prompt, so it may be split anywhere
    answers: np.ndarray | None = None  # its first and last token of an answer, where its labels cover prompts too
    chats: np.ndarray | None = None  # a number that the examples of one unrolled chat share, ascending
    images: Sequence[tuple[ImageFile, int]] = ()  # with their lengths. `per_token` numbers each token's, from 1.

    def without(self, rows: Collection[int]) -> "Labelled":
        kept = np.flatnonzero(~np.isin(self.rows, list(rows)))
        places = ranges(self.examples.offsets[kept], self.examples.lengths[kept])
        per_example = ("row_weights", "is_document", "answers", "chats")
        return self._replace(
            examples=self.examples.take(kept),
            rows=self.rows[kept],
            causes=[self.causes[index] for index in kept.tolist()],
            seq_lengths=None if self.seq_lengths is None else self.seq_lengths.take(kept),
            per_token={name: values[places] for name, values in self.per_token.items()},
            **{name: values[kept] for name in per_example if (values := getattr(self, name)) is not None},
        )


def image_starts(numbers: np.ndarray) -> np.ndarray:
    """Return the places at which an image begins, given the number of each token's image."""
    return np.flatnonzero((numbers > 0) & (np.diff(numbers, prepend=0) != 0))


def tokens_in_spans(starts: np.ndarray, ends: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return whether each token has a character in a span. All positions ascend.

    >>> tokens_in_spans(np.array([0, 3, 5, 8]), np.array([3, 5, 8, 9]), np.array([[4, 8]])).tolist()
    [False, True, True, False]
    """
    spans = spans[spans[:, 0] < spans[:, 1]]
    edges = np.zeros(2 * len(spans) + 2, np.int64)
    edges[1:-1:2] = np.searchsorted(ends, spans[:, 0], side="right")
    edges[2::2] = np.searchsorted(starts, spans[:, 1], side="left")
    edges[-1] = len(ends)
    return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(np.maximum.accumulate(edges)))


def labels_for(ids: np.ndarray, trained: np.ndarray) -> np.ndarray:
    return np.where(trained, ids, np.int32(IGNORE))

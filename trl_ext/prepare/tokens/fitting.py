"""The stage that fits examples to the length rules, and accounts for every row and token."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trl_ext.core import IGNORE, IMAGES, Settings, cut_into_pieces, list_array, offsets_of, ranges
from trl_ext.images import reference
from trl_ext.prepare.tokens.examples import Labelled, image_starts
from trl_ext.prepare.tokens.images import before_images
from trl_ext.report import MASKED_CAUSES, Counts, tallies


class Fitted(NamedTuple):
    """The pieces of `whole` that lie within max_length, and which of them are trained on."""

    whole: Labelled
    targets: np.ndarray  # the positions in `whole` that have a label
    owners: np.ndarray  # the example of each piece
    starts: np.ndarray
    sizes: np.ndarray
    is_kept: np.ndarray
    masked_rows: np.ndarray = np.zeros(0, np.int64)  # those that the guard counts

    @property
    def rows(self) -> np.ndarray:
        return self.whole.rows[self.owners[self.is_kept]]

    @property
    def trained(self) -> np.ndarray:
        """How many tokens the loss sees in each piece that is kept."""
        return _count(self.targets, self.starts[self.is_kept], self.sizes[self.is_kept])

    @property
    def goes_on(self) -> np.ndarray:
        """Whether each piece that is kept belongs to the same unrolled chat as the next."""
        if (chats := self.whole.chats) is None or not self.is_kept.any():
            return np.zeros(self.is_kept.sum(), bool)
        own = chats[self.owners[self.is_kept]]
        return np.append((own[:-1] == own[1:]) & (np.bincount(chats)[own[1:]] > 1), False)

    def table(self) -> pa.Table:
        starts, sizes = self.starts[self.is_kept], self.sizes[self.is_kept]
        table = self.whole.examples.pieces(starts, sizes).table()
        for name, values in sorted(self.whole.per_token.items()):
            kept = values[ranges(starts, sizes)]
            kept = self._references(kept) if name == IMAGES else kept
            table = table.append_column(name, list_array(kept, offsets_of(sizes)))
        if self.whole.seq_lengths is None:
            return table
        return table.append_column("seq_lengths", self.whole.seq_lengths.take(self.owners[self.is_kept]))

    def _references(self, numbers: np.ndarray) -> pa.Array:
        is_rest = np.ones(len(numbers), bool)
        is_rest[image_starts(numbers)] = False
        texts = pa.array([None, *(reference(*image) for image in self.whole.images)], pa.string())
        return texts.take(pa.array(numbers, mask=is_rest))


def targets_of(labelled: Labelled) -> np.ndarray:
    targets = np.flatnonzero(labelled.examples.labels != IGNORE)
    if labelled.seq_lengths is None:
        return targets
    # Nothing predicts a document's first token.
    return np.setdiff1d(targets, offsets_of(labelled.seq_lengths.flatten()))


def fit(labelled: Labelled, settings: Settings, stop_ids: list[int]) -> tuple[Fitted, Counts]:
    examples, rows = labelled.examples, labelled.rows
    starts, lengths = examples.offsets[:-1], examples.lengths
    limits, is_split = _limits(labelled, settings)
    targets = targets_of(labelled)
    trained = _count(targets, starts, lengths)

    causes = np.full(len(rows), "", object)
    causes[(lengths > limits) & ~is_split & (settings.overlong in ("drop", "error"))] = "overlong"
    causes[trained == 0] = np.array(labelled.causes, object)[trained == 0]
    causes[lengths > (settings.max_tokens or np.inf)] = "above_max_tokens"
    causes[lengths < (settings.min_tokens or 0)] = "below_min_tokens"
    if settings.overlong == "error":  # the whole row must count, or its other examples would hide the one at fault
        causes[np.isin(rows, rows[causes == "overlong"])] = "overlong"
    measured = (causes == "") | (causes == "overlong")

    owners, skipped, sizes = _pieces(lengths, limits, is_split, settings)
    piece_starts, reach = starts[owners] + skipped, _reach(labelled, targets, settings)
    if labelled.images:
        sizes = before_images(labelled.per_token[IMAGES], piece_starts, sizes)
    piece_trained, is_wanted = _count(targets, piece_starts, sizes), (causes == "")[owners]
    has_answer = (piece_trained > 0) & (is_split[owners] | (reach[owners] <= sizes))
    fitted = Fitted(labelled, targets, owners, piece_starts, sizes, is_wanted & has_answer)
    fragments_dropped = int((is_wanted & ~fitted.is_kept & is_split[owners]).sum())
    owners, skipped, sizes, piece_starts, piece_trained = (
        values[fitted.is_kept] for values in (owners, skipped, sizes, piece_starts, piece_trained)
    )
    is_kept = np.isin(np.arange(len(rows)), owners)
    counts = Counts(examples=len(owners), tokens=int(sizes.sum()), lengths=dict(Counter(lengths[measured].tolist())))
    if not settings.joins_examples or labelled.seq_lengths is not None:  # else `count_packs` does
        counts.trained_tokens = int(piece_trained.sum())
    if settings.packing and settings.is_auto and not settings.joins_examples and labelled.seq_lengths is None:
        counts.tokens_over_pack_length = int(np.maximum(sizes - settings.pack_length, 0).sum())
    counts.fragments_dropped = fragments_dropped
    if labelled.images:
        counts += _count_images(labelled, piece_starts, sizes)

    if (beyond := np.flatnonzero(~is_kept & (causes == ""))).size:
        causes[beyond], reach = "answer_beyond_max_length", reach[beyond]
        counts.length_to_reach_answers, counts.length_to_keep_answers = int(reach.max()), int(lengths[beyond].max())
        of_lost_rows = ~np.isin(rows[beyond], rows[is_kept])
        by_row = dict(
            sorted(zip(rows[beyond][of_lost_rows].tolist(), reach[of_lost_rows].tolist(), strict=True), reverse=True)
        )
        counts.lengths_to_reach = dict(Counter(by_row.values()))

    if (was_cut := measured & (lengths > limits)).any() and settings.overlong != "keep":
        stops = targets[np.isin(examples.labels, stop_ids, kind="sort")[targets]]
        counts.tokens_lost = int(lengths[measured].sum() - sizes.sum())
        counts.trained_tokens_lost = int(trained[measured].sum() - piece_trained.sum())
        counts.stop_tokens_lost = int(
            _count(stops, starts, lengths)[measured].sum() - _count(stops, piece_starts, sizes).sum()
        )
        lacks_prompt = (skipped > 0) & (is_split & (trained < lengths - 1))[owners]
        counts.events = tallies(
            truncated=rows[was_cut & is_kept & ~is_split],
            split=rows[was_cut & is_kept & is_split],
            answer_cut_from_prompt=rows[owners[lacks_prompt]],
        )
    of_rows, masked_rows = _count_rows(rows, is_kept, causes)
    return fitted._replace(masked_rows=masked_rows), counts + of_rows


def _count_images(labelled: Labelled, starts: np.ndarray, sizes: np.ndarray) -> Counts:
    firsts = image_starts(numbers := labelled.per_token[IMAGES])
    before = np.searchsorted(firsts, starts)
    counts = np.searchsorted(firsts, starts + sizes) - before
    lengths = [labelled.images[number - 1][1] for number in numbers[firsts[ranges(before, counts)]]]
    return Counts(
        images=len(lengths),
        image_tokens=sum(lengths),
        largest_image=max(lengths, default=0),
        examples_with_images=int((counts > 0).sum()),
    )


def parted_from_its_image(labelled: Labelled, settings: Settings) -> int | None:
    """Return the first row with an image that the length rules would split, or cut at its start."""
    cuts_start = settings.truncation_mode == "keep_end" and settings.overlong not in ("drop", "error")
    if not labelled.images or not settings.limit or not (cuts_start or settings.overlong == "split"):
        return None
    owners = np.searchsorted(labelled.examples.offsets, image_starts(labelled.per_token[IMAGES]), side="right") - 1
    return next(iter(labelled.rows[owners[labelled.examples.lengths[owners] > settings.limit]].tolist()), None)


def count_packs(packs: pa.Table, settings: Settings) -> Counts:
    """Count the trained tokens of packs that join their examples.

    Where packs join their examples, it is each pack's first token that goes untrained, not each example's.
    """
    if not settings.joins_examples or "seq_lengths" in packs.column_names:
        return Counts()
    targets = (pc.list_slice(chunk, 1).flatten().to_numpy() != IGNORE for chunk in packs["labels"].chunks)
    return Counts(trained_tokens=sum(int(is_target.sum()) for is_target in targets))


def _count(positions: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return how many of `positions` lie in each piece after its first token, which nothing predicts."""
    return np.maximum(np.searchsorted(positions, starts + lengths) - np.searchsorted(positions, starts + 1), 0)


def _limits(labelled: Labelled, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Return the most tokens that each example may have, and whether it is split beyond them."""
    count, is_packed = len(labelled.rows), labelled.seq_lengths is not None
    is_unlimited = settings.overlong == "keep" or (settings.is_auto and is_packed) or not settings.limit
    limits = np.full(count, np.iinfo(np.int64).max if is_unlimited else settings.limit)
    is_split = np.full(count, settings.overlong == "split")
    if settings.is_auto and settings.overlong != "keep" and labelled.is_document is not None:
        limits[labelled.is_document], is_split[labelled.is_document] = settings.pack_length, True
    return limits, is_split


def _pieces(
    lengths: np.ndarray, limits: np.ndarray, is_split: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the example of each piece, how many of its tokens come before the piece, and the piece's size."""
    kept = np.where(is_split, lengths, np.minimum(lengths, limits))
    owners, skipped, sizes = cut_into_pieces(kept, limits)
    if settings.is_auto:  # a last token on its own would have nothing to be predicted from, and be lost
        lone = np.flatnonzero((sizes == 1) & (skipped > 0))
        skipped[lone], sizes[lone], sizes[lone - 1] = skipped[lone] - 1, 2, sizes[lone - 1] - 1
    if settings.truncation_mode == "keep_end":
        skipped += (lengths - kept)[owners]
    return owners, skipped, sizes


def _reach(labelled: Labelled, targets: np.ndarray, settings: Settings) -> np.ndarray:
    """Return how many tokens truncation must keep of each example for a token of an answer to be trained."""
    starts, lengths = labelled.examples.offsets[:-1], labelled.examples.lengths
    if not len(targets):
        return np.zeros_like(lengths)
    first = targets.take(np.searchsorted(targets, starts + 1), mode="clip") - starts
    last = targets.take(np.searchsorted(targets, starts + lengths) - 1, mode="clip") - starts
    if labelled.answers is not None:
        first, last = np.maximum(first, labelled.answers[:, 0]), np.minimum(last, labelled.answers[:, 1])
    return first + 1 if settings.truncation_mode == "keep_start" else lengths - last + 1


def _count_rows(rows: np.ndarray, is_kept: np.ndarray, causes: np.ndarray) -> tuple[Counts, np.ndarray]:
    """Count the kept and dropped rows, and return the masked ones.

    A row is kept if any of its examples is. Otherwise the first one's cause is the row's.
    """
    in_kept_row = np.isin(rows, rows[is_kept])
    dropped, first = np.unique(rows[~in_kept_row], return_index=True)
    row_causes = causes[~in_kept_row][first]
    counts = Counts(
        rows_kept=len(np.unique(rows[is_kept])),
        dropped=tallies(**{cause: dropped[row_causes == cause] for cause in sorted(set(row_causes))}),
        events=tallies(example_dropped=rows[~is_kept & in_kept_row]),
    )
    return counts, dropped[np.isin(row_causes, list(MASKED_CAUSES))]

"""Fit examples to the length rules, and account for every row and token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trl_ext.report import Report
from trl_ext.settings import Settings
from trl_ext.support import cut_into_pieces
from trl_ext.tokens.examples import IGNORE, Examples


@dataclass
class Labelled:
    """Examples at their full length."""

    examples: Examples
    rows: np.ndarray  # the source row of each, ascending
    causes: Sequence[str]  # why each has nothing to train, should that be so


def fit(labelled: Labelled, settings: Settings, stop_ids: list[int], report: Report) -> tuple[Examples, np.ndarray]:
    """The examples to train on, and the index of the labelled example that each came from."""
    examples, rows = labelled.examples, labelled.rows
    starts, lengths = examples.offsets[:-1], examples.lengths
    limit = settings.max_length or np.iinfo(np.int64).max
    targets = np.flatnonzero(examples.labels != IGNORE)
    trained = _count(targets, starts, lengths)

    causes = np.full(len(rows), "", object)
    causes[(lengths > limit) & (settings.overlong in ("drop", "error"))] = "overlong"
    causes[trained == 0] = np.array(labelled.causes, object)[trained == 0]
    causes[lengths > (settings.max_tokens or np.inf)] = "above_max_tokens"
    causes[lengths < (settings.min_tokens or 0)] = "below_min_tokens"
    if settings.overlong == "error":  # the whole row must count, or its other examples would hide the one at fault
        causes[np.isin(rows, rows[causes == "overlong"])] = "overlong"
    measured = (causes == "") | (causes == "overlong")
    for length, count in zip(*np.unique(lengths[measured], return_counts=True), strict=True):
        report.lengths[int(length)] = report.lengths.get(int(length), 0) + int(count)

    owners, skipped, sizes = _pieces(np.where(causes == "", lengths, 0), limit, settings)
    piece_starts = starts[owners] + skipped
    piece_trained = _count(targets, piece_starts, sizes)
    useful = piece_trained > 0
    if settings.overlong == "split":
        report.fragments_dropped += int((~useful).sum())
    owners, skipped, sizes, piece_starts = owners[useful], skipped[useful], sizes[useful], piece_starts[useful]
    is_kept = np.isin(np.arange(len(rows)), owners)

    if (beyond := np.flatnonzero(~is_kept & (causes == ""))).size:
        causes[beyond] = "answer_beyond_max_length"
        if settings.truncation_mode == "keep_start":
            reach = targets[np.searchsorted(targets, starts[beyond] + 1)] - starts[beyond] + 1
        else:
            ends = starts[beyond] + lengths[beyond]
            reach = ends - targets[np.searchsorted(targets, ends) - 1] + 1
        report.length_to_reach_answers = max(report.length_to_reach_answers, int(reach.max()))
        report.length_to_keep_answers = max(report.length_to_keep_answers, int(lengths[beyond].max()))

    report.examples += len(owners)
    report.tokens += int(sizes.sum())
    report.trained_tokens += int(piece_trained.sum())
    if (was_cut := measured & (lengths > limit)).any() and settings.overlong != "keep":
        stops = targets[np.isin(examples.labels[targets], stop_ids)]
        report.tokens_lost += int(lengths[measured].sum() - sizes.sum())
        report.trained_tokens_lost += int(trained[measured].sum() - piece_trained.sum())
        report.stop_tokens_lost += int(
            _count(stops, starts, lengths)[measured].sum() - _count(stops, piece_starts, sizes).sum()
        )
        report.record("split" if settings.overlong == "split" else "truncated", np.unique(rows[was_cut & is_kept]))
        if settings.overlong == "split":
            has_prompt = trained < lengths - 1
            report.record("answer_cut_from_prompt", np.unique(rows[owners[(skipped > 0) & has_prompt[owners]]]))
    _count_rows(rows, is_kept, causes, report)
    return examples.pieces(piece_starts, sizes), owners


def _count(positions: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many of `positions` lie in each piece after its first token, which nothing predicts."""
    return np.maximum(np.searchsorted(positions, starts + lengths) - np.searchsorted(positions, starts + 1), 0)


def _pieces(lengths: np.ndarray, limit: int, settings: Settings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if settings.overlong == "split":
        return cut_into_pieces(lengths, limit)
    owners = np.flatnonzero(lengths)
    sizes = lengths[owners] if settings.overlong == "keep" else np.minimum(lengths[owners], limit)
    return owners, (lengths[owners] - sizes) * (settings.truncation_mode == "keep_end"), sizes


def _count_rows(rows: np.ndarray, is_kept: np.ndarray, causes: np.ndarray, report: Report) -> None:
    """A row is kept if any of its examples is. Otherwise the first one's cause is the row's."""
    kept_rows = np.unique(rows[is_kept])
    report.rows_kept += len(kept_rows)
    in_kept_row = np.isin(rows, kept_rows)
    report.record("example_dropped", np.unique(rows[~is_kept & in_kept_row]))
    dropped, first = np.unique(rows[~in_kept_row], return_index=True)
    row_causes = causes[~in_kept_row][first]
    for cause in sorted(set(row_causes)):
        report.drop(cause, dropped[row_causes == cause])

"""Show a few examples as text, for the report."""

from itertools import pairwise

import numpy as np

from trl_ext.core import BATCH_BYTES, IMAGES, WEIGHTS, RawRows
from trl_ext.errors import DataError
from trl_ext.prepare.stages import Pipeline
from trl_ext.prepare.tokens.token_bytes import TokenBytes, from_bytes
from trl_ext.report import CAUSES, EVENTS, Counts, Sample

_MASKED, _TRAINED, _CUT = range(3)
_KINDS = ("masked", "trained", "cut")
_ORDINARY_ROWS = 2


def rows_to_show(counts: Counts, size: int) -> list[int]:
    """Return the first row with each problem, then the first few others."""
    tallied = [tally.rows for tally in (*counts.dropped.values(), *counts.events.values()) if tally.rows]
    ordinary = [row for row in range(min(size, 10)) if not any(row in rows for rows in tallied)]
    return list(dict.fromkeys(rows[0] for rows in tallied)) + ordinary[:_ORDINARY_ROWS]


def samples_of(raw: RawRows, pipeline: Pipeline, *, is_left_out: bool) -> list[Sample]:
    """Return the examples that come from the one row of `raw`. Only the whole split tells whether it `is_left_out`."""
    row, place = raw.first, pipeline.origin.place(raw.first)
    if getattr(raw.batch, "nbytes", 0) > BATCH_BYTES:  # a second copy of its tokens may not fit in memory
        return [Sample(row, place, "too long to show", [])]
    try:
        fitted, counts = pipeline.run(raw)
    except DataError as error:
        return [Sample(row, place, str(error), [])]
    remarks = [f"dropped: {tally.problem or CAUSES[cause]}" for cause, tally in counts.dropped.items()]
    if is_left_out and not remarks:
        remarks = ["dropped: it repeats an earlier row, or its source had reached its share"]
        fitted = fitted._replace(is_kept=np.zeros_like(fitted.is_kept))
    remark = "; ".join(remarks + [EVENTS[event] for event in counts.events])
    examples = fitted.whole.examples
    kinds = np.full(len(examples.ids), _CUT, np.int8)
    for start, end, is_kept in zip(fitted.starts, fitted.starts + fitted.sizes, fitted.is_kept, strict=True):
        kinds[start:end] = _MASKED
        if is_kept:
            first, last = np.searchsorted(fitted.targets, [start + 1, end])
            kinds[fitted.targets[first:last]] = _TRAINED
    given = fitted.whole.per_token.get(WEIGHTS)
    weights = np.ones_like(kinds) if given is None else np.where(kinds == _TRAINED, given, 1)
    numbers, samples = fitted.whole.per_token.get(IMAGES, np.zeros_like(kinds)), []
    for a, b in pairwise(examples.offsets):
        runs = _runs(examples.ids[a:b], kinds[a:b], weights[a:b], numbers[a:b], pipeline.token_bytes)
        files = [fitted.whole.images[number - 1][0].path for number in np.unique(numbers[a:b]) if number]
        samples.append(Sample(row, place, remark, runs, files))
    return samples or [Sample(row, place, remark, [])]


def _runs(
    ids: np.ndarray, kinds: np.ndarray, weights: np.ndarray, images: np.ndarray, token_bytes: TokenBytes
) -> list[tuple[str, str]]:
    edges, runs = [0, *(np.flatnonzero(np.diff([kinds, weights, images]).any(0)) + 1).tolist(), len(ids)], []
    for a, b in pairwise(edges) if len(ids) else ():
        if images[a]:
            runs.append((f"[image: {b - a:,} tokens]", "cut" if kinds[a] == _CUT else "image"))
        else:
            runs.append((from_bytes(token_bytes.text(ids[a:b])), _KINDS[kinds[a]]))
        if weights[a] != 1:
            runs.append((f"×{weights[a]:.3g}", "weight"))
    return runs

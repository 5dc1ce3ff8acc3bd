"""A few examples as text, for people to look at."""

from itertools import pairwise

import numpy as np

from trl_ext.errors import DataError
from trl_ext.pipeline.stages import Pipeline
from trl_ext.report import CAUSES, EVENTS, Counts, Sample
from trl_ext.rows import WEIGHTS
from trl_ext.support import BATCH_BYTES, SourceRows
from trl_ext.tokens import TokenBytes, from_bytes

_MASKED, _TRAINED, _CUT = range(3)
_KINDS = ("masked", "trained", "cut")
_ORDINARY_ROWS = 2


def rows_to_show(counts: Counts, size: int) -> list[int]:
    """The first row with each problem, then the first few others."""
    tallied = [tally.rows for tally in (*counts.dropped.values(), *counts.events.values()) if tally.rows]
    ordinary = [row for row in range(min(size, 10)) if not any(row in rows for rows in tallied)]
    return list(dict.fromkeys(rows[0] for rows in tallied)) + ordinary[:_ORDINARY_ROWS]


def samples_of(source: SourceRows, pipeline: Pipeline, *, is_left_out: bool) -> list[Sample]:
    """The examples that come from the one row of `source`. Only the whole split tells whether it `is_left_out`."""
    row, place = source.first, pipeline.origin.place(source.first)
    if getattr(source.batch, "nbytes", 0) > BATCH_BYTES:  # a second copy of its tokens may not fit in memory
        return [Sample(row, place, "too long to show", [])]
    try:
        fitted, counts = pipeline.run(source)
    except DataError as error:
        return [Sample(row, place, str(error), [])]
    remarks = [f"dropped: {tally.problem or CAUSES[cause]}" for cause, tally in counts.dropped.items()]
    if is_left_out and not remarks:
        remarks = ["dropped: it repeats an earlier row, or its source has its share"]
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
    runs = [
        _runs(examples.ids[a:b], kinds[a:b], weights[a:b], pipeline.token_bytes) for a, b in pairwise(examples.offsets)
    ]
    return [Sample(row, place, remark, example) for example in runs or [[]]]


def _runs(ids: np.ndarray, kinds: np.ndarray, weights: np.ndarray, token_bytes: TokenBytes) -> list[tuple[str, str]]:
    edges, runs = [0, *(np.flatnonzero((np.diff(kinds) != 0) | (np.diff(weights) != 0)) + 1).tolist(), len(ids)], []
    for a, b in pairwise(edges) if len(ids) else ():
        runs.append((from_bytes(token_bytes.text(ids[a:b])), _KINDS[kinds[a]]))
        runs += [(f"×{weights[a]:.3g}", "weight")] * bool(weights[a] != 1)
    return runs

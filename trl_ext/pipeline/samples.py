"""A few examples as text, for people to look at."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from trl_ext.errors import DataError
from trl_ext.pipeline.stages import Labeler
from trl_ext.report import CAUSES, EVENTS, Report, Sample
from trl_ext.support import Batch
from trl_ext.tokens import IGNORE, TokenBytes, from_bytes

_KINDS = ("masked", "trained", "cut")
_ORDINARY_ROWS = 2


def rows_to_show(report: Report, size: int) -> list[int]:
    """The first row with each problem, then the first few others."""
    tallies = [*report.dropped.values(), *report.events.values()]
    problems = list(dict.fromkeys(tally.rows[0] for tally in tallies if tally.rows and tally.rows[0] < size))
    listed = {row for tally in tallies for row in tally.rows}
    return problems + [row for row in range(min(size, 10)) if row not in listed][:_ORDINARY_ROWS]


def samples_of(batch: Batch, row: int, labeler: Labeler) -> list[Sample]:
    """The examples that come from `row`, which is all of `batch`."""
    settings, place, report = labeler.settings, labeler.place_of(row), Report()
    try:
        outcomes = labeler.render(batch)
        labeler.examples(batch, outcomes, row, report)
        examples = labeler.label(batch, outcomes, row, Report())[0].examples
    except DataError as error:
        return [Sample(row, place, str(error), [])]
    remarks = [f"dropped: {tally.detail or CAUSES[cause]}" for cause, tally in report.dropped.items()]
    remark = "; ".join(remarks + [EVENTS[event] for event in report.events])
    samples = []
    for start, end in pairwise(examples.offsets.tolist()):
        kinds = (examples.labels[start:end] != IGNORE).astype(np.int8)
        kinds[:1] = 0
        if settings.max_length and settings.overlong not in ("split", "keep"):
            keeps_start = settings.truncation_mode == "keep_start"
            kinds[slice(settings.max_length, None) if keeps_start else slice(-settings.max_length)] = 2
        samples.append(Sample(row, place, remark, _runs(examples.ids[start:end], kinds, labeler.encoder.bytes)))
    return samples or [Sample(row, place, remark, [])]


def _runs(ids: np.ndarray, kinds: np.ndarray, token_bytes: TokenBytes) -> list[tuple[str, str]]:
    edges: Sequence[int] = [0, *(np.flatnonzero(np.diff(kinds)) + 1).tolist(), len(ids)]
    return [(from_bytes(token_bytes.text(ids[a:b])), _KINDS[kinds[a]]) for a, b in pairwise(edges) if a < b]

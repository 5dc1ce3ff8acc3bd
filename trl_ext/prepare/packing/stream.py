"""Pack a stream in bounded memory, with the same planner as a whole dataset."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from trl_ext.core import PACKING_STRATEGIES
from trl_ext.prepare.packing.plan import PackPlan, pack_sizes, select_packs
from trl_ext.prepare.packing.tables import gather, plan_table, row_lengths

BUFFER_ROWS = 1000
# Short rows and long packs: with fewer packs than this in the buffer, there is little to choose from.
BUFFER_PACKS = 8
# A row that fits badly is emitted after this many rounds, or an endless stream would never train it.
MAX_ROUNDS_CARRIED = 4


def pack_stream(
    tables: Iterable[pa.Table], seq_length: int, strategy: str, *, keeps_whole: bool = False
) -> Iterator[pa.Table]:
    """Yield tables of packs. Unfinished packs are taken apart and planned again with the rows that follow."""
    buffer: list[pa.Table] = []
    ages = np.zeros(0, np.int64)
    rows_seen = tokens = 0
    isolates, in_order, _, shares = PACKING_STRATEGIES[strategy]
    for table in tables if in_order else _even_tables(tables):
        tokens += int(row_lengths(table, rows_seen).sum())
        rows_seen += len(table)
        buffer.append(table)
        ages = np.append(ages, np.zeros(len(table), np.int64))
        if tokens <= seq_length * (1 if in_order else BUFFER_PACKS):
            continue
        rows = pa.concat_tables(buffer, promote_options="permissive")
        plan = plan_table(rows, seq_length, strategy, keeps_whole=keeps_whole)
        carried = np.array([len(plan) - 1]) if in_order else _worth_carrying(plan, ages, seq_length)
        if shares:  # a pack's length doesn't show how full it is, and a thousand rows rarely leave much
            carried = carried[:0]
        yield from gather(rows, select_packs(plan, np.setdiff1d(np.arange(len(plan)), carried)), isolates)
        rest = select_packs(plan, carried)
        buffer = list(gather(rows, replace(rest, offsets=np.arange(len(rest.rows) + 1)), False))
        ages, tokens = ages[rest.rows] + 1, int(rest.lengths.sum())
    if tokens:
        rows = pa.concat_tables(buffer, promote_options="permissive")
        yield from gather(rows, plan_table(rows, seq_length, strategy, keeps_whole=keeps_whole), isolates)


def _worth_carrying(plan: PackPlan, ages: np.ndarray, seq_length: int) -> np.ndarray:
    """Return the emptiest packs, up to a buffer's worth of rows, and always at least one if any has room."""
    sizes = pack_sizes(plan)
    oldest = np.maximum.reduceat(ages[plan.rows], plan.offsets[:-1])
    candidates = np.flatnonzero((sizes < seq_length) & (oldest < MAX_ROUNDS_CARRIED))
    emptiest = candidates[np.argsort(sizes[candidates], kind="stable")]
    rows_so_far = np.cumsum(np.diff(plan.offsets)[emptiest])
    return emptiest[: max(1, int(np.searchsorted(rows_so_far, BUFFER_ROWS, side="right")))]


def _even_tables(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Regroup into `BUFFER_ROWS` rows each, so that the packs don't depend on how the input was batched."""
    held = None
    for table in tables:
        held = table if held is None else pa.concat_tables([held, table], promote_options="permissive")
        while len(held) >= BUFFER_ROWS:
            yield held.slice(0, BUFFER_ROWS)
            held = held.slice(BUFFER_ROWS)
    if held is not None:
        yield held

"""Run the stages over a whole dataset."""

import marshal
import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from typing import cast

import numpy as np
import pyarrow as pa
from datasets import Dataset, is_progress_bar_enabled
from tqdm.auto import tqdm

from trl_ext.errors import BadRow
from trl_ext.packing import distinct_tokens, documents_of, gather, plan_table
from trl_ext.pipeline.cache import PipelineOutput, Sink
from trl_ext.pipeline.shares import MixableRows, all_shares, as_mixed, missed_shares, mix
from trl_ext.pipeline.stages import Pipeline, Stage, StageOutput
from trl_ext.report import Counts, SourceCounts, enforce, tallies
from trl_ext.settings import Settings
from trl_ext.spans import Rendered, Texts
from trl_ext.support import (
    BATCH_ROWS,
    SourceRows,
    collect,
    discard,
    numbered,
    ranges,
    read_batches,
    without_full_collections,
)
from trl_ext.tokens import Digests, count_packs, source_id

_BYTES_RENDERED_AHEAD = 64 << 20
_worker_stage: Stage


class _WeightsAppeared(Exception):
    """The tables so far lack the column, which data without weights doesn't get."""


@without_full_collections()
def run_on_dataset(source: Dataset, pipeline: Pipeline, sink: Sink, training: Digests | None) -> PipelineOutput:
    with suppress(_WeightsAppeared):
        return _run(source, pipeline, sink, training)
    return _run(source, pipeline, sink, training)


def _run(source: Dataset, pipeline: Pipeline, sink: Sink, training: Digests | None) -> PipelineOutput:
    total, settings, memory, schema = Counts(), pipeline.settings, pipeline.new_memory(training), pipeline.schema
    row_parts, trained_parts = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]

    def example_tables() -> Iterator[pa.Table]:
        nonlocal total
        quiet = not is_progress_bar_enabled()
        with tqdm(desc=f"Preparing {pipeline.split}", total=len(source), unit=" rows", delay=1, disable=quiet) as bar:
            for started in _first_stage(source, pipeline):
                fitted, counts = pipeline.finish(*started, memory)
                if pipeline.schema != schema:
                    raise _WeightsAppeared
                total += counts
                row_parts.append(fitted.rows)
                trained_parts.append(fitted.trained)
                bar.update(counts.rows_in)
                yield fitted.table()

    if pipeline.packs or settings.source_shares:
        examples = collect(example_tables(), schema)
        source_rows, order = np.concatenate(row_parts), np.arange(len(examples))
        if settings.source_shares and len(examples):
            enforce(pipeline.origin.added_to(pipeline.report(total)), settings)  # a masked source can have no share
            rows = MixableRows.of(examples.data.table, source_rows, np.concatenate(trained_parts))
            order, total = _mixed(rows, source_rows, total, settings)
        tables = (
            _packs(examples.data.table, order, settings)
            if pipeline.packs
            else read_batches(examples.select(order, keep_in_memory=True), schema.names)
        )
        dataset, source_rows = sink(tables, pipeline.final_schema), source_rows[order]
        discard(examples)
    else:
        dataset, source_rows = sink(example_tables(), schema), np.concatenate(row_parts)
    report = pipeline.report(total + count_packs(dataset.data.table, settings))
    if pipeline.packs or pipeline.is_packed_already:
        report.packing, report.packs = report.packing or "in the input", len(dataset)
    if pipeline.packs and settings.strategy.shares:
        packs = dataset.data.table
        report.distinct_tokens = sum(distinct_tokens(documents_of(packs.slice(at, 1))) for at in range(len(packs)))
    return PipelineOutput(dataset, report, source_rows, memory.rows.as_array())


def _mixed(rows: MixableRows, source_rows: np.ndarray, read: Counts, settings: Settings) -> tuple[np.ndarray, Counts]:
    """The examples of an epoch, and the counts with them."""
    shares = all_shares(settings.source_shares or {}, read.sources, settings)
    chosen = mix(rows, shares, settings)
    counts, unused = (
        as_mixed(read, rows.counts(chosen, shares), settings),
        np.setdiff1d(np.arange(len(rows.sources)), chosen),
    )
    lost = {
        name: SourceCounts(rows_kept=-int((rows.sources[unused] == source_id(name)).sum())) for name in read.sources
    }
    counts += Counts(rows_kept=-len(unused), dropped=tallies(over_share=source_rows[rows.edges[unused]]), sources=lost)
    counts += missed_shares(counts, shares)
    return ranges(rows.edges[chosen], np.diff(rows.edges)[chosen]), counts


def _packs(examples: pa.Table, order: np.ndarray, settings: Settings) -> Iterator[pa.Table]:
    if settings.shuffle_dataset:
        order = order[np.random.default_rng(settings.seed).permutation(len(order))]
    plan = plan_table(examples, settings.pack_length, settings.packing_strategy, order, keeps_whole=True)
    return gather(examples, plan, settings.strategy.isolates)


def _first_stage(source: Dataset, pipeline: Pipeline) -> Iterator[tuple[StageOutput, Counts]]:
    """Only rendering goes to workers. The tokenizers have threads of their own, and don't survive a fork."""
    batches = numbered(read_batches(source, pipeline.columns))
    workers = min(pipeline.settings.dataset_num_proc or 1, -(-len(source) // BATCH_ROWS))
    if workers > 1 and not pipeline.is_tokenized and "fork" in multiprocessing.get_all_start_methods():
        yield from _in_workers(batches, pipeline.stages[0], workers)
        return
    if len(source) <= BATCH_ROWS or pipeline.is_tokenized:
        yield from map(pipeline.stages[0], batches)
        return
    pipeline.engine.load_in_background()
    yield from _in_a_thread(batches, pipeline.stages[0])


def _in_a_thread(batches: Iterable[SourceRows], render: Stage) -> Iterator[tuple[StageOutput, Counts]]:
    """Rendering holds the interpreter's lock and the later stages mostly don't, so the two can overlap."""
    pool = ThreadPoolExecutor(1)
    ahead: deque[tuple[int, Future[tuple[StageOutput, Counts]]]] = deque()
    try:
        for rows in batches:
            ahead.append((cast(pa.Table, rows.batch).nbytes, pool.submit(render, rows)))
            while sum(size for size, _ in ahead) > _BYTES_RENDERED_AHEAD:
                yield ahead.popleft()[1].result()
        while ahead:
            yield ahead.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _in_workers(batches: Iterable[SourceRows], render: Stage, workers: int) -> Iterator[tuple[Texts, Counts]]:
    def received(rows: SourceRows, result: Future[tuple[bytes, Counts]]) -> tuple[Texts, Counts]:
        packed, counts = result.result()
        plain = marshal.loads(packed)
        return Texts(
            rows, [BadRow(row) if isinstance(row, str) else [*map(Rendered._make, row)] for row in plain]
        ), counts

    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (render,)) as pool:
        running: deque[tuple[SourceRows, Future[tuple[bytes, Counts]]]] = deque()
        for rows in batches:
            # Pickling a slice would send all of the table that it is a slice of.
            compact = cast(pa.Table, rows.batch).take(np.arange(len(rows.batch)))
            running.append((rows, pool.submit(_render_in_worker, rows._replace(batch=compact))))
            if len(running) > 2 * workers:
                yield received(*running.popleft())
        yield from (received(*waiting) for waiting in running)


def _adopt(render: Stage) -> None:
    global _worker_stage
    _worker_stage = render


def _render_in_worker(rows: SourceRows) -> tuple[bytes, Counts]:
    texts, counts = _worker_stage(rows)
    outcomes = cast(Texts, texts).outcomes
    # As plain tuples, since pickling named ones takes as long as rendering them did.
    return marshal.dumps([row.args[0] if isinstance(row, BadRow) else [*map(tuple, row)] for row in outcomes]), counts

"""Run the stages over a whole dataset."""

import gc
import marshal
import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import cast

import numpy as np
import pyarrow as pa
from datasets import Dataset, is_progress_bar_enabled
from tqdm.auto import tqdm

from trl_ext.errors import BadRow
from trl_ext.packing import distinct_tokens, documents_of, gather, plan_table
from trl_ext.pipeline.cache import PipelineOutput, Sink
from trl_ext.pipeline.stages import Pipeline, Stage, StageOutput
from trl_ext.report import Counts
from trl_ext.settings import Settings
from trl_ext.spans import Rendered, Texts
from trl_ext.support import BATCH_ROWS, SourceRows, collect, discard, numbered, read_batches
from trl_ext.tokens import count_packs

_BYTES_RENDERED_AHEAD = 64 << 20
_worker_stage: Stage


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """Rendering makes millions of short-lived objects, and each full collection would walk all of torch's too."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, 10, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_without_full_collections()
def run_on_dataset(source: Dataset, pipeline: Pipeline, sink: Sink) -> PipelineOutput:
    total, source_rows, settings = Counts(), [np.zeros(0, np.int64)], pipeline.settings

    def example_tables() -> Iterator[pa.Table]:
        nonlocal total
        quiet = not is_progress_bar_enabled()
        with tqdm(desc=f"Preparing {pipeline.split}", total=len(source), unit=" rows", delay=1, disable=quiet) as bar:
            for started in _first_stage(source, pipeline):
                fitted, counts = pipeline.finish(*started)
                total += counts
                source_rows.append(fitted.rows)
                bar.update(counts.rows_in)
                yield fitted.table()

    if pipeline.packs:
        examples = collect(example_tables(), pipeline.schema)
        dataset = sink(_packs(examples.data.table, settings), pipeline.final_schema)
        discard(examples)
    else:
        dataset = sink(example_tables(), pipeline.schema)
    report = pipeline.report(total + count_packs(dataset.data.table, settings))
    if pipeline.packs or pipeline.is_packed_already:
        report.packing, report.packs = report.packing or "in the input", len(dataset)
    if pipeline.packs and settings.strategy.shares:
        packs = dataset.data.table
        report.distinct_tokens = sum(distinct_tokens(documents_of(packs.slice(at, 1))) for at in range(len(packs)))
    return PipelineOutput(dataset, report, np.concatenate(source_rows))


def _packs(examples: pa.Table, settings: Settings) -> Iterator[pa.Table]:
    order = np.random.default_rng(settings.seed).permutation(len(examples)) if settings.shuffle_dataset else None
    plan = plan_table(examples, settings.max_length or 0, settings.packing_strategy, order)
    return gather(examples, plan, settings.strategy.isolates)


def _first_stage(source: Dataset, pipeline: Pipeline) -> Iterator[tuple[StageOutput, Counts]]:
    """Only rendering goes to workers. The tokenizers have threads of their own, and don't survive a fork."""
    batches = numbered(read_batches(source, pipeline.columns))
    workers = min(pipeline.settings.dataset_num_proc or 1, -(-len(source) // BATCH_ROWS))
    if workers > 1 and not pipeline.is_tokenized and "fork" in multiprocessing.get_all_start_methods():
        yield from _in_workers(batches, pipeline.stages[0], workers)
        return
    ahead: deque[tuple[int, tuple[StageOutput, Counts]]] = deque()  # for as long as the fast engine takes to load
    for rows in batches:
        ahead.append((cast(pa.Table, rows.batch).nbytes, pipeline.stages[0](rows)))
        is_loading = pipeline.engine.load_in_background()
        while ahead and not (is_loading and sum(size for size, _ in ahead) < _BYTES_RENDERED_AHEAD):
            yield ahead.popleft()[1]
    yield from (started for _, started in ahead)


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

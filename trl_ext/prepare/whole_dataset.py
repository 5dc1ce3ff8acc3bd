"""Run the stages over a whole dataset."""

import marshal
import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import cast

import numpy as np
import pyarrow as pa
from datasets import Dataset, is_progress_bar_enabled
from tqdm.auto import tqdm

from trl_ext.core import (
    BATCH_ROWS,
    WEIGHTS,
    RawRows,
    Settings,
    collect,
    discard,
    numbered,
    ranges,
    read_batches,
    without_full_collections,
)
from trl_ext.dialects import Chat
from trl_ext.errors import BadRow
from trl_ext.prepare.cache import PipelineOutput, Sink
from trl_ext.prepare.packing.prefixes import distinct_tokens
from trl_ext.prepare.packing.tables import documents_of, gather, plan_table
from trl_ext.prepare.shares import MixableRows, all_shares, as_mixed, missed_shares, mix
from trl_ext.prepare.stages import Pipeline
from trl_ext.prepare.tokens.duplicates import Digests, DuplicateTracker
from trl_ext.prepare.tokens.fitting import count_packs
from trl_ext.prepare.tokens.sources import source_id
from trl_ext.prepare.tokens.weights import with_weights
from trl_ext.render import Outcome, Rendered, Texts
from trl_ext.report import Counts, SourceCounts, enforce, tallies

_BYTES_RENDERED_AHEAD = 64 << 20
_Rendered = tuple[Texts, Counts]
_worker_pipeline: Pipeline


@without_full_collections()
def run_on_dataset(rows: Dataset, pipeline: Pipeline, sink: Sink, training: Digests | None) -> PipelineOutput:
    total, settings, duplicates = Counts(), pipeline.settings, DuplicateTracker(pipeline.settings, training)
    per_example: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # of each batch

    def example_tables() -> Iterator[pa.Table]:
        nonlocal total
        quiet = not is_progress_bar_enabled()
        with tqdm(desc=f"Preparing {pipeline.split}", total=len(rows), unit=" rows", delay=1, disable=quiet) as bar:
            for raw, rendered in _rendered_ahead(rows, pipeline):
                fitted, counts = pipeline.run(raw, duplicates, rendered)
                total += counts
                per_example.append((fitted.rows, fitted.trained, fitted.goes_on))
                bar.update(counts.rows_in)
                yield fitted.table()

    # A message's weight may turn up in any batch, so the column is there from the start, and null until then.
    schema = pipeline.schema(weighted=True)
    tables = (_with_null_weights(table, schema) for table in example_tables())
    reorders = pipeline.packs or settings.source_shares
    dataset = collect(tables, schema) if reorders else sink(tables, schema)
    row_numbers, trained, goes_on = map(np.concatenate, zip(*per_example, strict=True))
    if reorders:
        unsettled, examples = dataset, settle_weights(dataset)
        order = np.arange(len(examples))
        if settings.source_shares and len(examples):
            enforce(pipeline.origin.added_to(pipeline.report(total)), settings)  # a masked source can have no share
            mixable = MixableRows.of(examples.data.table, row_numbers, trained)
            order, total = _mixed(mixable, row_numbers, total, settings)
        final = (
            _packs(examples.data.table, order, settings)
            if pipeline.packs
            else read_batches(examples.select(order, keep_in_memory=True), examples.column_names)
        )
        dataset = sink(final, pipeline.final_schema(weighted=WEIGHTS in examples.column_names))
        row_numbers, goes_on = row_numbers[order], goes_on[order] & (not pipeline.packs)
        discard(unsettled)
    report = pipeline.report(total + count_packs(dataset.data.table, settings))
    if pipeline.packs or pipeline.is_packed_already:
        report.packing, report.packs = report.packing or "in the input", len(dataset)
    if pipeline.packs and settings.strategy.shares:
        packs = dataset.data.table
        report.distinct_tokens = sum(distinct_tokens(documents_of(packs.slice(at, 1))) for at in range(len(packs)))
    return PipelineOutput(dataset, report, row_numbers, duplicates.rows.as_array(), goes_on)


def _with_null_weights(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if WEIGHTS not in table.column_names:
        table = table.append_column(WEIGHTS, pa.nulls(len(table), schema.field(WEIGHTS).type))
    return table.select(schema.names)


def settle_weights(examples: Dataset) -> Dataset:
    """Drop the column of weights if no example has any. Otherwise give those that have none the weight 1."""
    if WEIGHTS not in examples.column_names or not (unweighted := examples.data[WEIGHTS].null_count):
        return examples
    if unweighted == len(examples):
        return examples.remove_columns(WEIGHTS)
    return collect(map(with_weights, read_batches(examples, examples.column_names)), examples.data.schema)


def _mixed(rows: MixableRows, row_numbers: np.ndarray, read: Counts, settings: Settings) -> tuple[np.ndarray, Counts]:
    """Return the examples of an epoch, and the counts for them."""
    shares = all_shares(settings.source_shares or {}, read.sources, settings)
    chosen = mix(rows, shares, settings)
    counts, unused = (
        as_mixed(read, rows.counts(chosen, shares), settings),
        np.setdiff1d(np.arange(len(rows.sources)), chosen),
    )
    lost = {
        name: SourceCounts(rows_kept=-int((rows.sources[unused] == source_id(name)).sum())) for name in read.sources
    }
    counts += Counts(rows_kept=-len(unused), dropped=tallies(over_share=row_numbers[rows.edges[unused]]), sources=lost)
    counts += missed_shares(counts, shares)
    return ranges(rows.edges[chosen], np.diff(rows.edges)[chosen]), counts


def _packs(examples: pa.Table, order: np.ndarray, settings: Settings) -> Iterator[pa.Table]:
    if settings.shuffle_dataset:
        order = order[np.random.default_rng(settings.seed).permutation(len(order))]
    plan = plan_table(examples, settings.pack_length, settings.packing_strategy, order, keeps_whole=True)
    return gather(examples, plan, settings.strategy.isolates)


def _rendered_ahead(rows: Dataset, pipeline: Pipeline) -> Iterator[tuple[RawRows, _Rendered | None]]:
    """Yield each batch, with its rendering if that was done while earlier ones were tokenized.

    Only rendering goes to workers. The tokenizers have threads of their own, and don't survive a fork.
    """
    batches = numbered(read_batches(rows, pipeline.columns))
    workers = min(pipeline.settings.dataset_num_proc or 1, -(-len(rows) // BATCH_ROWS))
    if len(rows) <= BATCH_ROWS or pipeline.is_tokenized or pipeline.vision:  # a processor uses its tokenizer
        return ((raw, None) for raw in batches)
    if workers > 1 and "fork" in multiprocessing.get_all_start_methods():
        return _in_workers(batches, pipeline, workers)
    pipeline.engine.load_in_background()
    return _in_a_thread(batches, pipeline)


def _in_a_thread(batches: Iterable[RawRows], pipeline: Pipeline) -> Iterator[tuple[RawRows, _Rendered]]:
    """Render in one other thread. Rendering holds the GIL, and the later stages mostly release it."""
    pool = ThreadPoolExecutor(1)
    ahead: deque[tuple[RawRows, int, Future[_Rendered]]] = deque()
    try:
        for raw in batches:
            ahead.append((raw, cast(pa.Table, raw.batch).nbytes, pool.submit(pipeline.render, raw)))
            while sum(size for _, size, _ in ahead) > _BYTES_RENDERED_AHEAD:
                yield ahead[0][0], ahead.popleft()[2].result()
        while ahead:
            yield ahead[0][0], ahead.popleft()[2].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _in_workers(batches: Iterable[RawRows], pipeline: Pipeline, workers: int) -> Iterator[tuple[RawRows, _Rendered]]:
    def received(raw: RawRows, result: Future[tuple[bytes, dict[int, Chat], Counts]]) -> tuple[RawRows, _Rendered]:
        packed, long_chats, counts = result.result()
        outcomes: list[Outcome] = [
            BadRow(row) if isinstance(row, str) else [*map(Rendered._make, row)] for row in marshal.loads(packed)
        ]
        return raw, (Texts(raw, outcomes, long_chats), counts)

    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (pipeline,)) as pool:
        running: deque[tuple[RawRows, Future[tuple[bytes, dict[int, Chat], Counts]]]] = deque()
        for raw in batches:
            # Pickling a slice would send all of the table that it is a slice of.
            compact = cast(pa.Table, raw.batch).take(np.arange(len(raw.batch)))
            running.append((raw, pool.submit(_render_in_worker, raw._replace(batch=compact))))
            if len(running) > 2 * workers:
                yield received(*running.popleft())
        yield from (received(*waiting) for waiting in running)


def _adopt(pipeline: Pipeline) -> None:
    global _worker_pipeline
    _worker_pipeline = pipeline


def _render_in_worker(raw: RawRows) -> tuple[bytes, dict[int, Chat], Counts]:
    texts, counts = _worker_pipeline.render(raw)
    # As plain tuples, since pickling named ones takes as long as rendering them did.
    plain = [row.args[0] if isinstance(row, BadRow) else [*map(tuple, row)] for row in texts.outcomes]
    return marshal.dumps(plain), texts.long_chats, counts

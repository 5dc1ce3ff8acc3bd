"""Run the stages over a whole dataset."""

import gc
import marshal
import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, is_progress_bar_enabled
from tqdm.auto import tqdm

from trl_ext.packing import gather, packed_schema, plan_packs, row_lengths
from trl_ext.pipeline.cache import Built, Sink
from trl_ext.pipeline.stages import Labeler
from trl_ext.report import Report
from trl_ext.spans import Outcome, Rendered
from trl_ext.support import BATCH_ROWS, collect, discard, read_batches
from trl_ext.tokens import IGNORE

_BYTES_RENDERED_AHEAD = 64 << 20
_worker_labeler: Labeler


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
def build(source: Dataset, labeler: Labeler, split: str, sink: Sink) -> Built:
    settings = labeler.settings
    report = Report(split, max_length=settings.max_length)
    source_rows: list[np.ndarray] = []

    def example_tables() -> Iterator[pa.Table]:
        rendered = _render(read_batches(source, labeler.columns), labeler, len(source))
        quiet = not is_progress_bar_enabled()
        with tqdm(desc=f"Preparing {split}", total=len(source), unit=" rows", delay=1, disable=quiet) as bar:
            for batch, outcomes in rendered:
                table, rows = labeler.examples(batch, outcomes, report.rows_in, report)
                source_rows.append(rows)
                bar.update(len(batch))
                yield table

    if labeler.is_packed_already or not settings.packing:
        dataset = sink(example_tables(), labeler.schema)
    else:
        examples = collect(example_tables(), labeler.schema)
        dataset = _pack(examples.data.table, labeler, report, sink)
        discard(examples)
    if labeler.is_packed_already:
        report.packing, report.packs = "in the input", len(dataset)
    return Built(dataset, report, np.concatenate([np.zeros(0, np.int64), *source_rows]))


def _pack(examples: pa.Table, labeler: Labeler, report: Report, sink: Sink) -> Dataset:
    settings = labeler.settings
    assert settings.max_length, "Settings refuses packing without it"
    order = np.random.default_rng(settings.seed).permutation(len(examples)) if settings.shuffle_dataset else None
    lengths = row_lengths(examples)
    plan = plan_packs(lengths if order is None else lengths[order], settings.max_length, settings.packing_strategy)
    if order is not None:
        plan = replace(plan, rows=order[plan.rows])
    is_wrapped = settings.packing_strategy == "wrapped"
    packs = sink(gather(examples, plan, not is_wrapped), packed_schema(examples.schema, not is_wrapped))
    report.packing, report.packs = settings.packing_strategy, len(plan)
    if is_wrapped:  # here it is each pack's first token that goes untrained, not each example's
        chunks = packs.data.table["labels"].chunks
        report.trained_tokens = sum(int((pc.list_slice(own, 1).flatten().to_numpy() != IGNORE).sum()) for own in chunks)
    return packs


def _render(batches: Iterable[pa.Table], labeler: Labeler, rows: int) -> Iterator[tuple[pa.Table, list[Outcome]]]:
    """Workers only render. The tokenizers have threads of their own, and don't survive a fork."""
    workers = min(labeler.settings.dataset_num_proc or 1, -(-rows // BATCH_ROWS))
    if workers < 2 or labeler.is_tokenized or "fork" not in multiprocessing.get_all_start_methods():
        yield from _render_here(batches, labeler)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (labeler,)) as pool:
        running: deque[tuple[pa.Table, Future[bytes]]] = deque()
        for batch in batches:
            running.append((batch, pool.submit(_render_in_worker, _compact(batch))))
            if len(running) > 2 * workers:
                oldest, outcomes = running.popleft()
                yield oldest, _unpacked(outcomes.result())
        yield from ((batch, _unpacked(outcomes.result())) for batch, outcomes in running)


def _render_here(batches: Iterable[pa.Table], labeler: Labeler) -> Iterator[tuple[pa.Table, list[Outcome]]]:
    """Renders ahead for as long as the fast engine takes to load."""
    ahead: deque[tuple[pa.Table, list[Outcome]]] = deque()
    for batch in batches:
        ahead.append((batch, labeler.render(batch)))
        is_loading = not labeler.is_tokenized and labeler.engine.load_in_background()
        while ahead and not (is_loading and sum(own.nbytes for own, _ in ahead) < _BYTES_RENDERED_AHEAD):
            yield ahead.popleft()
    yield from ahead


def _adopt(labeler: Labeler) -> None:
    global _worker_labeler
    _worker_labeler = labeler


def _compact(table: pa.Table) -> pa.Table:
    """Pickling a slice would send all of the table that it is a slice of."""
    return table.take(np.arange(len(table)))


def _render_in_worker(batch: pa.Table) -> bytes:
    # As plain tuples, since pickling named ones takes as long as rendering them did.
    outcomes = _worker_labeler.render(batch)
    return marshal.dumps([own if isinstance(own, str) else list(map(tuple, own)) for own in outcomes])


def _unpacked(outcomes: bytes) -> list[Outcome]:
    return [own if isinstance(own, str) else list(map(Rendered._make, own)) for own in marshal.loads(outcomes)]

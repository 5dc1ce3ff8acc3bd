"""The order in which the trainer gets its rows."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from datasets import Dataset
from torch.utils.data import DataLoader, Sampler, SequentialSampler
from transformers import Trainer, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler

from trl_ext.core import Settings, tokenizer_of
from trl_ext.prepare import Stream, StreamRows
from trl_ext.train.batching import collate_rows
from trl_ext.train.collated_labels import Collate


class SeededLengthSampler(LengthGroupedSampler):
    """Groups by length from a seed. The stock one uses the global random state, which resuming can't restore."""

    def __init__(self, stock: LengthGroupedSampler, seed: int, epochs_done: Callable[[], float | None]) -> None:
        super().__init__(stock.batch_size, lengths=stock.lengths, generator=torch.Generator())
        self.seed, self.epoch, self.epochs_done = seed, 0, epochs_done

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        # On several ranks, `set_epoch` doesn't reach the sampler of a resumed loader.
        self.generator.manual_seed(self.seed + max(self.epoch, int(self.epochs_done() or 0)))
        return super().__iter__()


def train_sampler(
    stock: Sampler | None, rows: Dataset, settings: Settings, seed: int, epochs_done: Callable[[], float | None]
) -> Sampler | None:
    if stock is not None and settings.keeps_order:
        return SequentialSampler(rows)
    return SeededLengthSampler(stock, seed, epochs_done) if type(stock) is LengthGroupedSampler else stock


def by_token_counts(trainer: Trainer, sampler_of: Callable[[Dataset], Sampler], rows: Dataset) -> Sampler:
    """A sampler by length measures the first input that `processing_class` names, which for a processor is pixels."""
    given = trainer.processing_class
    trainer.processing_class = tokenizer_of(given)
    try:
        return sampler_of(rows)
    finally:
        trainer.processing_class = given


def stream_loader(
    stream: Stream, collate: Collate, batch_size: int, args: TrainingArguments, *, is_training: bool, by_chat: bool
) -> DataLoader:
    """Load without workers: each would hold its own open packs and its own count for the guard."""
    multiple = batch_size * args.world_size if args.world_size > 1 else 1
    rows = StreamRows(stream, endless=is_training, multiple=multiple, by_chat=by_chat)
    return DataLoader(
        rows, batch_size, collate_fn=partial(collate_rows, collate), pin_memory=args.dataloader_pin_memory
    )


@contextmanager
def keeping_the_last_batch(args: TrainingArguments) -> Iterator[None]:
    """Turn `dataloader_drop_last` off for the block, as every held-out row counts."""
    drops_last, args.dataloader_drop_last = args.dataloader_drop_last, False
    try:
        yield
    finally:
        args.dataloader_drop_last = drops_last


def with_workers_apart(loader: DataLoader) -> DataLoader:
    """Take the workers out of the process group. A signal to it would end them before the run has saved."""
    inner = getattr(loader, "base_dataloader", loader)
    if inner.num_workers and hasattr(os, "setpgrp"):
        inner.worker_init_fn = partial(_start_worker, inner.worker_init_fn)
    return loader


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    os.setpgrp()
    if then:
        then(worker)

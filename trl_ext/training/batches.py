"""From prepared rows to batches: their order, the chats that count as one row, and the rows that only fill a batch."""

import random
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack
from functools import partial
from itertools import islice

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader, Sampler, SequentialSampler
from transformers import TrainingArguments
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from trl_ext.core import IGNORE, AnyDataset, ModelInputs, ProcessingClass, Row, Settings, from_every_rank
from trl_ext.prepare import Stream, StreamRows
from trl_ext.report import Counts, tallies
from trl_ext.training.collators import Collate
from trl_ext.training.loss import trained_positions
from trl_ext.training.signals import outlive_signals

_REAL_SIZES = "trl_ext_real_sizes"


class Chats(torch.utils.data.Dataset):
    """A dataset whose item is the list of a chat's examples. `chats` numbers the chat of each example."""

    def __init__(self, examples: Dataset, chats: np.ndarray) -> None:
        self.examples, self._order = examples, np.argsort(chats, kind="stable")
        self._edges = np.append(np.unique(chats[self._order], return_index=True)[1], len(chats))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> list[Row]:
        return self.examples.__getitems__(self._order[self._edges[index] : self._edges[index + 1]].tolist())

    def sampler(self, examples: Dataset, sampler_of: Callable[[Dataset], Sampler]) -> Sampler | None:
        """Return a sampler of the chats, or None if it is a subclass's own that counts examples."""
        sampler = sampler_of(examples.select(self._order[self._edges[1:] - 1]))
        drawn = sampler.lengths if isinstance(sampler, BatchRebalanceSampler) else sampler  # its length counts batches
        return sampler if isinstance(drawn, Sized) and len(drawn) == len(self) else None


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


def by_token_counts(rows: AnyDataset, args: TrainingArguments, processing_class: ProcessingClass) -> Sized:
    """Return what a sampler by length should measure. It takes the first input, which for a processor is the pixels."""
    is_by_length = args.train_sampling_strategy in ("group_by_length", "batch_rebalance")
    name = processing_class.model_input_names[0]
    if not (is_by_length and isinstance(rows, Dataset)) or name == "input_ids":
        return rows
    if args.length_column_name in rows.column_names:
        return rows
    return [{name: range(len(row["input_ids"]))} for row in rows]


def stream_loader(
    stream: Stream, collate: Collate, batch_size: int, args: TrainingArguments, *, is_training: bool, by_chat: bool
) -> DataLoader:
    """Load without workers: each would hold its own open packs and its own count for the guard."""
    multiple = batch_size * args.world_size if args.world_size > 1 else 1
    rows = StreamRows(stream, endless=is_training, multiple=multiple, by_chat=by_chat)
    collate = partial(_collate_rows, collate, None)
    return DataLoader(rows, batch_size, collate_fn=collate, pin_memory=args.dataloader_pin_memory)


def adapt_loader(loader: DataLoader, real_rows: int | None, *, has_chats: bool) -> DataLoader:
    """Let stock's loader collate chats, note its `real_rows` for `without_filler_rows`, and outlive a signal."""
    inner = getattr(loader, "base_dataloader", loader)
    if has_chats or real_rows is not None:
        inner.collate_fn = partial(_collate_rows, inner.collate_fn, real_rows)
    if inner.num_workers:
        inner.worker_init_fn = partial(_start_worker, inner.worker_init_fn)
    if inner.persistent_workers:  # they are seeded once, and a resumed run would draw that seed at another step
        inner.generator = torch.Generator().manual_seed(torch.initial_seed())
    return loader


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    outlive_signals()
    if then:
        then(worker)


def real_rows_in_last_batch(sampler: object, batch_size: int, args: TrainingArguments) -> int | None:
    """Return how many rows of this rank's last batch are no repeats, if accelerate fills that batch on any rank."""
    if isinstance(sampler, BatchRebalanceSampler) or not isinstance(sampler, Sized):  # the first shards by itself
        return None
    config = args.accelerator_config
    if args.dataloader_drop_last or not config.even_batches or config.split_batches or config.dispatch_batches:
        return None
    groups = args.world_size // getattr(args.parallelism_config, "non_data_parallel_size", 1)
    remainder = len(sampler) % (batch_size * groups)
    if groups == 1 or not remainder:
        return None
    group = args.process_index * groups // args.world_size
    return min(max(remainder - group * batch_size, 0), batch_size)


def _collate_rows(collate: Collate, real_rows: int | None, rows: Sequence[Row | list[Row]]) -> ModelInputs:
    """Collate rows of which each is an example or a chat's examples.

    A collator can't know that its batch is the last, so each batch notes the size of its first `real_rows` rows.
    """
    chats = [row if isinstance(row, list) else [row] for row in rows]
    batch = collate([example for chat in chats for example in chat])
    if real_rows is not None:
        batch[_REAL_SIZES] = torch.tensor([_size_of(chats[:real_rows]), _size_of(chats)])
    return batch


def _size_of(chats: list[list[Row]]) -> list[int]:
    """Count the examples, their sequences and their tokens."""
    examples = [example for chat in chats for example in chat]
    sequences = sum(len(example.get("seq_lengths", [0])) for example in examples)
    return [len(examples), sequences, sum(len(example.get("input_ids", ())) for example in examples)]


def without_filler_rows(batch: ModelInputs, *, is_last: bool) -> ModelInputs:
    """Mask the rows that accelerate repeated to fill the last batch, however the collator laid them out."""
    sizes = batch.pop(_REAL_SIZES, None)
    if sizes is None or not is_last or batch.get("labels") is None:
        return batch
    (real_examples, real_sequences, real_tokens), (examples, sequences, _) = sizes.tolist()
    labels = batch["labels"].clone()  # it may be the ids themselves
    if len(labels) == examples:
        labels[real_examples:] = IGNORE
    elif len(labels) == sequences:
        labels[real_sequences:] = IGNORE
    else:
        labels[:, real_tokens:] = IGNORE
    batch["labels"] = labels
    return batch


def split_by_rows(batch: ModelInputs, size: int) -> list[ModelInputs]:
    """Split a padded batch that unrolled chats have made larger than `size`. All ranks get equally many parts."""
    rows = len(batch["labels"])
    count = max(from_every_rank(-(-rows // size)))
    if count == 1:
        return [batch]

    def part(span: slice) -> ModelInputs:
        return {name: value[span] if isinstance(value, Tensor) else value for name, value in batch.items()}

    parts = [part(slice(start, start + size)) for start in range(0, rows, size)]
    idle = part(slice(-1, None))
    idle["labels"] = torch.full_like(idle["labels"], IGNORE)
    return parts + [dict(idle) for _ in range(count - len(parts))]


def sample_batches(dataset: AnyDataset, collate: Collate, batch_size: int, rows: int) -> Counts:
    """Collate up to `rows` rows, spread over the dataset if it has a length, and count those without a label."""
    total = Counts(loss_on="what the collator labels")
    with ExitStack() as stack:
        stack.callback(random_state(torch.device("cpu")))  # a collator or a transform may draw on it
        if hasattr(dataset, "__len__"):
            numbers = np.linspace(0, len(dataset) - 1, min(rows, len(dataset))).round().astype(int).tolist()
            numbered = ((number, dataset[number]) for number in numbers)
        else:
            numbered = (pair for pair in enumerate(islice(dataset, rows)))
        while group := list(islice(numbered, batch_size)):
            if (targets := trained_positions(collate([dict(row) for _, row in group]))) is None:
                return total + Counts(notes=["The batches have no 'labels', so they could not be checked."])
            counts = targets.sum(-1).tolist()
            if len(counts) != len(group):  # the collator flattens its rows into one
                counts = [int(trained_positions(collate([dict(row)])).sum()) for _, row in group]  # type: ignore[union-attr]
            masked = tallies(masked_in_batch=[row for (row, _), count in zip(group, counts, strict=True) if not count])
            total += Counts(
                rows_in=len(group), rows_kept=sum(map(bool, counts)), trained_tokens=sum(counts), dropped=masked
            )
    return total


def random_state(device: torch.device) -> Callable[[], None]:
    """Return a function that puts each random generator back to where it is now."""
    python_state, numpy_state, cpu_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    module = None if device.type in ("cpu", "xla") else torch.get_device_module(device)
    device_state = module and module.get_rng_state(device)

    def restore() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(cpu_state)
        if module:
            module.set_rng_state(device_state, device)

    return restore

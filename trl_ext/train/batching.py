"""A batch counts rows: the examples of an unrolled chat are one, and a row that only fills the batch is none."""

from collections.abc import Callable, Sequence, Sized

import numpy as np
import torch
from accelerate import Accelerator
from datasets import Dataset
from torch import Tensor
from torch.utils.data import Sampler
from transformers import TrainingArguments
from transformers.trainer_pt_utils import BatchRebalanceSampler

from trl_ext.core import IGNORE, ModelInputs, Row
from trl_ext.train.collated_labels import Collate

_ROW_SIZES = "trl_ext_row_sizes"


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


def collate_rows(collate: Collate, rows: Sequence[Row | list[Row]], *, adds_sizes: bool = False) -> ModelInputs:
    """Collate rows of which each is an example or a list of them. `adds_sizes` is for `without_repeats`."""
    chats = [row if isinstance(row, list) else [row] for row in rows]
    batch = collate([example for chat in chats for example in chat])
    if adds_sizes:
        sizes = [np.sum([size_of(example) for example in chat], 0).tolist() for chat in chats]
        batch[_ROW_SIZES] = torch.tensor(sizes)
    return batch


def rows_in_last_batch(sampler: object, batch_size: int, args: TrainingArguments) -> int | None:
    """Return how many rows of this rank's last batch are no repeats, if accelerate fills that batch on any rank."""
    if isinstance(sampler, BatchRebalanceSampler) or not isinstance(sampler, Sized):  # the first shards by itself
        return None
    config, parallelism, rows = args.accelerator_config, args.parallelism_config, len(sampler)
    if args.dataloader_drop_last or not config.even_batches or config.split_batches or config.dispatch_batches:
        return None
    groups = args.world_size // getattr(parallelism, "non_data_parallel_size", 1)
    if groups == 1 or not (remainder := rows % (batch_size * groups)):
        return None
    return min(max(remainder - args.process_index * groups // args.world_size * batch_size, 0), batch_size)


def without_repeats(batches: list[ModelInputs], real: int | None, accelerator: Accelerator) -> list[ModelInputs]:
    """If these batches end an epoch, mask the rows that follow the last one's `real` rows."""
    sizes = [batch.pop(_ROW_SIZES, None) for batch in batches]
    is_last = batches and accelerator.gradient_state.end_of_dataloader
    if real is not None and is_last and sizes[-1] is not None and batches[-1].get("labels") is not None:
        batches[-1]["labels"] = _masked_after(batches[-1]["labels"], sizes[-1].numpy(), real)
    return batches


def size_of(example: Row) -> tuple[int, int, int]:
    """Count an example as itself, by its documents and by its tokens."""
    return 1, len(example.get("seq_lengths", [0])), len(example.get("input_ids", ()))


def _masked_after(labels: Tensor, sizes: np.ndarray, real: int) -> Tensor:
    """Mask all but the first `real` of the rows that have these `sizes`, however the collator laid them out."""
    (examples, documents, tokens), labels = sizes[:real].sum(0), labels.clone()  # it may be the ids themselves
    if len(labels) == sizes[:, 0].sum():
        labels[examples:] = IGNORE
    elif len(labels) == sizes[:, 1].sum():
        labels[documents:] = IGNORE
    else:
        labels[:, tokens:] = IGNORE
    return labels

"""Make one step of several backward passes, of which only the last exchanges gradients."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
import trl
from accelerate import Accelerator
from torch import Tensor, nn

from trl_ext.core import IGNORE, ModelInputs, from_every_rank
from trl_ext.train.setup import is_sharded

T = TypeVar("T")


def each_part(
    trainer: trl.SFTTrainer, model: nn.Module, batches: list[ModelInputs], size: int | None
) -> Generator[ModelInputs, None, None]:
    """Yield the batches, in parts of at most `size` rows, with the trainer set up for each one's training step."""
    parts = [part for batch in batches for part in _in_parts(batch, size)] if size else batches
    accelerator, is_ddp = trainer.accelerator, trainer.accelerator.num_processes > 1 and not is_sharded(trainer)
    if is_split := len(parts) > len(batches):
        # The caller divides a batch's mean by this, so a batch in parts weighs what it did whole.
        accumulated = trainer.current_gradient_accumulation_steps
        trainer.current_gradient_accumulation_steps = accumulated * len(parts) / len(batches)
    try:
        for index, part in enumerate(syncing_at_the_last(parts, accelerator), 1):
            with accelerator.no_sync(model) if is_ddp and index < len(parts) else nullcontext():
                yield part
    finally:
        if is_split:
            trainer.current_gradient_accumulation_steps = accumulated


def syncing_at_the_last(parts: Sequence[T], accelerator: Accelerator) -> Iterator[T]:
    """Yield the parts of a step. DeepSpeed takes the optimizer's step in a backward pass that syncs."""
    state, syncs = accelerator.gradient_state, accelerator.sync_gradients
    try:
        for index, part in enumerate(parts, 1):
            state._set_sync_gradients(syncs and index == len(parts))
            yield part
    finally:
        state._set_sync_gradients(syncs)


def _in_parts(batch: ModelInputs, size: int) -> list[ModelInputs]:
    """Split a padded batch that unrolled chats have made larger than `size`. All ranks get equally many parts."""
    rows = len(batch["labels"])
    count = max(from_every_rank(-(-rows // size)))
    if count == 1:
        return [batch]
    parts = []
    for index in range(count):
        start = min(index * size, rows - 1)
        part = {
            name: value[start : start + size] if isinstance(value, Tensor) else value for name, value in batch.items()
        }
        parts.append(part if index * size < rows else part | {"labels": torch.full_like(part["labels"], IGNORE)})
    return parts

"""The evaluation loss as a mean over trained tokens, whatever the batch size and the number of ranks."""

import math

import numpy as np
import torch
from accelerate import Accelerator
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader

from trl_ext.core import IGNORE, WEIGHTS, ModelInputs, from_every_rank
from trl_ext.train.batching import size_of
from trl_ext.train.collated_labels import trained_positions
from trl_ext.train.loss import SourceLosses, target_weights


class EvalLoss:
    def __init__(self, loader: DataLoader, accelerator: Accelerator, batch_size: int) -> None:
        self.dataset, self.accelerator, self.batch_size = getattr(loader, "dataset", None), accelerator, batch_size
        self.sources = SourceLosses()
        self._sums = torch.zeros(2, dtype=torch.float64)

    def without_repeats(self, batch: ModelInputs) -> ModelInputs:
        """Mask the rows with which Accelerate fills the last batch on several ranks."""
        state, accelerator = self.accelerator.gradient_state, self.accelerator
        if (
            accelerator.num_processes == 1
            or not state.end_of_dataloader
            or state.remainder <= 0
            or "labels" not in batch
        ):
            return batch
        groups = accelerator.num_processes // getattr(accelerator.parallelism_config, "non_data_parallel_size", 1)
        first = accelerator.process_index * groups // accelerator.num_processes * self.batch_size
        real, labels = min(max(state.remainder - first, 0), self.batch_size), batch["labels"].clone()
        if len(labels) == self.batch_size:
            labels[real:] = IGNORE
        elif isinstance(self.dataset, Dataset):  # the rows were flattened into one, or taken apart
            start = len(self.dataset) - state.remainder + first
            _, documents, tokens = sum(
                (np.array(size_of(self.dataset[start + n])) for n in range(real)), np.zeros(3, int)
            )
            labels[(slice(None), slice(tokens, None)) if len(labels) == 1 else slice(documents, None)] = IGNORE
        return {**batch, "labels": labels}

    def add(self, loss: Tensor, batch: ModelInputs) -> None:
        targets = trained_positions(batch)
        if tokens := (1 if targets is None else float((target_weights(batch) if WEIGHTS in batch else targets).sum())):
            self._sums += torch.tensor([float(loss.mean()) * tokens, tokens], dtype=torch.float64)

    def mean(self) -> float:
        total, tokens = np.sum(from_every_rank(self._sums.tolist()), axis=0)
        return float(total / tokens) if tokens else math.nan

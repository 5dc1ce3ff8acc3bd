"""Weights in the loss, and the loss by source. Both work on the per-token scores of TRL's output layer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import trl
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers.utils import ModelOutput
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.rows import SOURCES, WEIGHTS
from trl_ext.support import Row, from_every_rank
from trl_ext.tokens import IGNORE, source_id
from trl_ext.training.batch_guard import ModelInputs


class WithTokenColumns(DataCollatorForLanguageModeling):
    """TRL's collator, which also lays out the weights and sources of the rows that have them."""

    def torch_call(self, examples: list[Row]) -> ModelInputs:
        batch = super().torch_call(examples)
        for name, dtype in ((WEIGHTS, torch.float32), (SOURCES, torch.int32)):
            if any(name in row for row in examples):
                rows = [torch.as_tensor(row.get(name, [1] * len(row["input_ids"])), dtype=dtype) for row in examples]
                batch[name] = torch.zeros(batch["labels"].shape, dtype=dtype)
                for target, values in zip(batch[name], [torch.cat(rows)] if self.padding_free else rows, strict=True):
                    target[: len(values)] = values
        return batch


def require_weights_usable(trainer: trl.SFTTrainer) -> None:
    parallelism = trainer.accelerator.parallelism_config
    obstacles = {
        "a custom collator": not isinstance(trainer.data_collator, WithTokenColumns),
        "compute_loss_func": trainer.compute_loss_func,
        "label_smoothing_factor": trainer.args.label_smoothing_factor,
        f"loss_type={trainer.args.loss_type!r}": trainer.args.loss_type == "dft",
        "prompt tuning": is_peft_model(trainer.model) and trainer.model.active_peft_config.is_prompt_learning,
        "sequence parallelism": parallelism and (parallelism.cp_enabled or parallelism.sp_enabled),
    }
    if found := next((name for name, is_there in obstacles.items() if is_there), None):
        raise ValueError(f"The data has loss weights, which {found} would ignore. Remove one or the other.")


def target_weights(batch: ModelInputs) -> Tensor:
    """For each position, the weight of the token that it predicts."""
    is_trained = batch["labels"][:, 1:] != IGNORE
    return batch[WEIGHTS][:, 1:].float() * is_trained if WEIGHTS in batch else is_trained.float()


def weight_of_update(batches: list[ModelInputs]) -> float | None:
    """The mean of the ranks' total weights, or None if no batch has weights. All ranks must call it."""
    found = from_every_rank(
        (
            any(WEIGHTS in batch for batch in batches),
            sum(float(target_weights(batch).double().sum()) for batch in batches),
        )
    )
    return sum(total for _, total in found) / len(found) if any(has_weights for has_weights, _ in found) else None


class SourceLosses:
    """Weighted sums by source, until they are logged."""

    def __init__(self) -> None:
        self._sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, batch: ModelInputs, log_probs: Tensor) -> None:
        weights = target_weights(batch).cpu().double()
        losses = -log_probs.detach().cpu()[:, -weights.shape[1] :] * weights  # prompt tuning puts tokens in front
        ids, slots = batch[SOURCES][:, 1:].cpu().unique(return_inverse=True)
        sums = [slots.flatten().bincount(values.flatten()).tolist() for values in (losses, weights)]
        for id_, *pair in zip(ids.tolist(), *sums, strict=True):
            self._sums[id_] += pair

    def taken(self, prefix: str, names: Iterable[str]) -> dict[str, float]:
        """All ranks must call it."""
        parts = from_every_rank(dict(self._sums))
        self._sums.clear()
        totals = {name: np.sum([part.get(source_id(name), np.zeros(2)) for part in parts], axis=0) for name in names}
        return {f"{prefix}/{name}": float(loss / weight) for name, (loss, weight) in totals.items() if weight}


class ScoredStep:
    """One batch's weights and sources. They leave the batch, so that a subclass sees the one that it always saw."""

    def __init__(self, batch: ModelInputs, sources: SourceLosses, total_weight: float | None) -> None:
        self.batch, self.sources, self.total_weight = batch, sources, total_weight
        self.inputs = (
            {name: value for name, value in batch.items() if name not in (WEIGHTS, SOURCES)}
            if {WEIGHTS, SOURCES} & batch.keys()
            else batch
        )
        self._is_recorded, self._is_weighted = SOURCES not in batch, total_weight is None
        self._factor: float | None = None

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[ModelInputs]:
        with nullcontext() if self._is_recorded and self._is_weighted else model.register_forward_hook(self._after):
            yield self.inputs
        if not self._is_weighted:
            raise ValueError(
                "The data has loss weights, and this trainer's compute_loss doesn't apply them. Have it call "
                "super().compute_loss, or remove the weights."
            )

    @contextmanager
    def weighing(self, divisor: Tensor | float | None, multiplier: float) -> Iterator[None]:
        """TRL sums the scores, divides by `divisor` or else their number, and multiplies by `multiplier`."""
        if self.total_weight is not None:
            count = (self.batch["labels"][:, 1:] != IGNORE).sum() if divisor is None else divisor
            self._factor = max(float(count), 1) / (self.total_weight or 1) / multiplier
        yield
        self._factor = None

    def _after(self, model: nn.Module, _: object, output: ModelOutput) -> None:
        if (log_probs := getattr(output, "log_probs", None)) is None:
            return
        if not self._is_recorded and len(log_probs) == len(self.batch["labels"]):
            self._is_recorded = True
            self.sources.add(self.batch, log_probs)
        if self._factor is not None:
            self._is_weighted = True
            output["log_probs"] = log_probs * (target_weights(self.batch).to(log_probs.device) * self._factor)

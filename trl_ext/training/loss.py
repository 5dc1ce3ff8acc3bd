"""The weighted loss, the evaluation loss and the loss by source. All start from the LM head's scores per token."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from trl_ext.core import IGNORE, SOURCES, WEIGHTS, ModelInputs, from_every_rank, without_token_columns
from trl_ext.fold import TokenScores
from trl_ext.prepare import source_id


def trained_positions(batch: ModelInputs) -> torch.Tensor | None:
    """Return which positions of a batch are trained, or None if it doesn't say."""
    if batch.get("shift_labels") is not None:
        return torch.as_tensor(batch["shift_labels"]) != IGNORE
    return None if batch.get("labels") is None else torch.as_tensor(batch["labels"])[..., 1:] != IGNORE


def weighted_loss(log_probs: Tensor, weights: Tensor, total_weight: float | None = None) -> Tensor:
    """Return `sum(weight * nll) / total_weight`. That is the whole optimizer step's weight, or else the batch's own.

    >>> float(weighted_loss(torch.tensor([-1.0, -4.0]), torch.tensor([2.0, 1.0])))
    2.0
    """
    total = float(weights.sum()) if total_weight is None else total_weight
    return -(log_probs * (weights.to(log_probs.device) / (total or 1))).sum()


def target_weights(batch: ModelInputs) -> Tensor:
    """Return for each position the weight of the token that it predicts."""
    is_trained = batch["labels"][:, 1:] != IGNORE
    return batch[WEIGHTS][:, 1:].float() * is_trained if WEIGHTS in batch else is_trained.float()


def own_mean(batch: ModelInputs) -> Tensor:
    """Return each target's factor in the batch's mean loss."""
    weights = target_weights(batch)
    return weights / weights.sum().clamp(min=1e-30)


@contextmanager
def recorded_scores(model: nn.Module, batch: ModelInputs) -> Iterator[list[ModelOutput]]:
    """If the batch has weights or sources, keep those from the model, and collect the block's scores."""
    outputs: list[ModelOutput] = []

    def before(_: nn.Module, args: tuple[object, ...], kwargs: ModelInputs) -> tuple[object, ModelInputs]:
        return args, without_token_columns(kwargs)

    def after(_: nn.Module, args: object, output: ModelOutput) -> None:
        if getattr(output, "log_probs", None) is not None:
            outputs.append(output)

    with ExitStack() as hooks:
        if WEIGHTS in batch or SOURCES in batch:
            hooks.enter_context(model.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            hooks.enter_context(model.register_forward_hook(after))
        yield outputs


class WeightedLoss:
    """Applies a batch's weights, and notices a step in which a subclass's `compute_loss` kept it from that."""

    def __init__(self) -> None:
        self._calls = 0
        self._step_weight: float | None = None

    def start_step(self, batches: list[ModelInputs]) -> bool:
        """Add up the optimizer step's weight, and return whether any batch has weights. All ranks must call it.

        If one has, the others get the weight 1, so that the whole step has one loss.
        """
        own = sum(float(target_weights(batch).cpu().double().sum()) for batch in batches)
        found = from_every_rank((any(WEIGHTS in batch for batch in batches), own))
        self._step_weight = sum(total for _, total in found) / len(found)  # as DDP takes the ranks' mean
        is_weighted = any(has_weights for has_weights, _ in found)
        if is_weighted:
            for batch in batches:
                batch.setdefault(WEIGHTS, torch.ones_like(batch["labels"], dtype=torch.float32))
        return is_weighted

    def __call__(self, output: ModelOutput, batch: ModelInputs, *, is_in_step: bool) -> Tensor:
        """Return the batch's part of its optimizer step's loss, or outside a step the batch's own mean."""
        self._calls += 1
        return weighted_loss(output.log_probs, target_weights(batch), self._step_weight if is_in_step else None)

    def shares(self, batches: list[ModelInputs], tokens: float | None) -> list[Tensor]:
        """Return each target's factor in the step's loss. Without weights, that is a mean over a rank's `tokens`.

        Without that count, it is the mean of the batches' means, as in transformers.
        """
        if tokens is None and WEIGHTS not in batches[0]:
            return [own_mean(batch) / len(batches) for batch in batches]
        return [target_weights(batch) / ((self._step_weight if WEIGHTS in batch else tokens) or 1) for batch in batches]

    @contextmanager
    def required_for(self, batch: ModelInputs) -> Iterator[None]:
        before = self._calls
        yield
        if WEIGHTS in batch and self._calls == before:
            raise ValueError(
                "The data has loss weights, and this trainer's compute_loss doesn't apply them. Have it call "
                f"super().compute_loss with the batch's {WEIGHTS!r}, or remove the weights."
            )


class SourceLosses:
    """Sums the weighted loss of each source until it is logged."""

    def __init__(self) -> None:
        self._sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, batch: ModelInputs, outputs: Sequence[ModelOutput | TokenScores]) -> None:
        """Count the first of `outputs` that covers the whole batch."""
        if SOURCES not in batch:
            return
        weights = target_weights(batch).cpu().double()
        # Prompt tuning puts tokens in front.
        scores = (output.log_probs.detach()[:, -weights.shape[1] :] for output in outputs)
        if (log_probs := next((found for found in scores if found.shape == weights.shape), None)) is None:
            return
        ids, slots = batch[SOURCES][:, 1:].cpu().unique(return_inverse=True)
        sums = [slots.flatten().bincount(each.flatten()).tolist() for each in (-log_probs.cpu() * weights, weights)]
        for id_, *pair in zip(ids.tolist(), *sums, strict=True):
            self._sums[id_] += pair

    def stored(self) -> dict[str, list[float]]:
        return {str(id_): pair.tolist() for id_, pair in self._sums.items()}

    def restore(self, stored: dict[str, list[float]]) -> None:
        self._sums.clear()
        self._sums.update({int(id_): np.array(pair) for id_, pair in stored.items()})

    def pop_means(self, prefix: str, names: Iterable[str]) -> dict[str, float]:
        """Return each source's mean since the last call. All ranks must call it."""
        parts = from_every_rank(dict(self._sums))
        self._sums.clear()
        totals = {name: np.sum([part.get(source_id(name), np.zeros(2)) for part in parts], axis=0) for name in names}
        return {f"{prefix}/{name}": float(loss / weight) for name, (loss, weight) in totals.items() if weight}


class EvalLoss:
    """The evaluation loss as a mean over trained tokens, whatever the batch size and the number of ranks."""

    def __init__(self) -> None:
        self.sources = SourceLosses()
        self._sums = np.zeros(2)

    def add(self, loss: Tensor, batch: ModelInputs) -> None:
        targets = target_weights(batch) if WEIGHTS in batch else trained_positions(batch)
        tokens = 1.0 if targets is None else float(targets.sum())
        if tokens:
            self._sums += (float(loss.mean()) * tokens, tokens)

    def mean(self) -> float:
        total, tokens = np.sum(from_every_rank(self._sums.tolist()), axis=0)
        return float(total / tokens) if tokens else math.nan

"""Soft targets: a position's loss is the KL divergence from a stored distribution, in place of cross-entropy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_ext.core import IGNORE, sent_to

# A label from here on is no token. It numbers a row of `SoftTargets`, and so joins a prefix tree as any label does.
FIRST_SOFT_LABEL = 1 << 30
# The other tokens' probability is a difference from 1, which float32 can't resolve. Both sides get this much more.
_SMOOTHING = 1e-4


class SoftTargets(NamedTuple):
    """For each position, its likeliest tokens and their log-probabilities. All other tokens are one more outcome."""

    ids: Tensor
    log_probs: Tensor

    def named_by(self, labels: np.ndarray, device: torch.device) -> "SoftTargets":
        """Return the rows that the soft ones among `labels` number."""
        rows = torch.from_numpy(labels[labels >= FIRST_SOFT_LABEL] - FIRST_SOFT_LABEL)
        return SoftTargets(sent_to(self.ids[rows], device), sent_to(self.log_probs[rows], device))

    def divergence(self, log_probs: Tensor) -> Tensor:
        """Return KL(stored || model) at each position, from the model's `log_probs` of `ids`.

        >>> stored = SoftTargets(torch.tensor([[7]]), torch.tensor([[0.5]]).log())
        >>> stored.divergence(torch.tensor([[0.25]]).log()).round(decimals=3)  # (log(2) + log(2 / 3)) / 2
        tensor([0.1440])
        """
        probs = self.log_probs.exp()
        rest, models_rest = _rest_of(probs), _rest_of(log_probs.exp())
        return (probs * (self.log_probs - log_probs)).sum(-1) + rest * (rest / models_rest).log()

    def gradient(self, models_probs: Tensor) -> Tensor:
        """Return the gradient of `divergence` by its `log_probs`."""
        probs = self.log_probs.exp()
        return models_probs * (_rest_of(probs) / _rest_of(models_probs))[:, None] - probs


def _rest_of(probs: Tensor) -> Tensor:
    return (1 - probs.sum(-1)).clamp(min=0) + _SMOOTHING


def as_tokens(labels: np.ndarray) -> np.ndarray:
    """Put token 0 in the place of each soft label, for an LM head that needs a target there."""
    return np.where(labels >= FIRST_SOFT_LABEL, 0, labels)


class SoftBatch(NamedTuple):
    """Rows that are padded on the right, and whose labels are all soft."""

    inputs: dict[str, Tensor]
    targets: SoftTargets
    weights: Tensor  # in the loss, of each position but the last

    def loss(self, model: torch.nn.Module, device: torch.device) -> Tensor:
        """Return the weighted sum of the divergences, from a forward pass of these rows alone, with TRL's LM head."""
        labels = self.inputs["labels"].numpy()
        is_scored, targets = torch.from_numpy(labels != IGNORE).to(device), self.targets.named_by(labels, device)
        score_ids = targets.ids.new_zeros((*labels.shape, targets.ids.shape[1])).index_put((is_scored,), targets.ids)
        inputs = self.inputs | {"labels": torch.from_numpy(as_tokens(labels))}
        inputs = {name: value.to(device) for name, value in inputs.items()}
        output = model(**inputs, score_ids=score_ids, use_cache=False, fused_lm_head=True)
        divergences = targets.divergence(output.score_log_probs.to(device)[is_scored[:, 1:]])
        return divergences @ self.weights.to(device)[is_scored[:, 1:]]

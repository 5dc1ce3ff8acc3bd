"""An LM head with cross-entropy that computes each logit once.

The loss is a weighted sum over the targets, and the loss weights are known beforehand. So each tile of logits gives
its gradients in the forward pass, and is neither kept nor recomputed.
"""

from typing import Any, NamedTuple

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from trl_ext.fold.adapters import trained_rows
from trl_ext.fold.attention import compute_dtype
from trl_ext.fold.products import add_product, write_product
from trl_ext.fold.soft_targets import SoftTargets

TILE_BYTES = 256 << 20
_BYTES_PER_LOGIT = 6  # in float32, and its gradient in half precision


class MicroBatchScores(NamedTuple):
    """A soft target has its negated KL divergence in the place of a log-probability."""

    loss: Tensor  # sum(loss_weights * nll)
    values: Tensor  # for each target: its log-probability, the entropy, and whether it is the top-1 token


def tile_rows(layer: nn.Module, device_type: str) -> int:
    """Return how many positions' logits exist at a time. Each tile reads the whole weight, which costs a GPU most."""
    vocabulary = len(getattr(layer, "original_module", layer).weight)
    rows = max(TILE_BYTES // (_BYTES_PER_LOGIT * vocabulary) // 32, 1) * 32
    return min(rows, 256 if device_type == "cpu" else 1024)


def is_plain(layer: nn.Module | None) -> bool:
    inner = layer.original_module if isinstance(layer, TrainableTokensWrapper) else layer
    return type(inner) is nn.Linear


def score(
    layer: nn.Module, hidden: Tensor, targets: Tensor, loss_weights: Tensor, tile: int, soft: SoftTargets | None = None
) -> MicroBatchScores:
    """Score the targets with an LM head that `is_plain`. `hidden` has a row for each. `soft` replaces the last ones."""
    row_ids = rows = None
    if isinstance(layer, TrainableTokensWrapper):
        row_ids, rows = trained_rows(layer.token_adapter) or (None, None)
        layer = layer.original_module
    hidden, targets, loss_weights = (part.to(layer.weight.device) for part in (hidden, targets, loss_weights))
    soft = soft and SoftTargets(*(part.to(layer.weight.device) for part in soft))
    dtype = compute_dtype(layer.weight)
    params = [layer.weight, layer.bias, rows]
    if not torch.is_grad_enabled():
        params = [None if param is None else param.detach() for param in params]
    with torch.autocast(hidden.device.type, enabled=False):
        scores = _CrossEntropy.apply(hidden, *params, row_ids, targets, soft, loss_weights, tile, dtype)
    return MicroBatchScores(*scores)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,  # of trainable tokens, which replace the weight's at `row_ids`
        row_ids: Tensor | None,
        targets: Tensor,
        soft: SoftTargets | None,
        loss_weights: Tensor,
        tile: int,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        ctx.grads = grad_hidden, grad_weight, grad_bias, grad_rows = [
            torch.zeros_like(part, dtype=torch.float32) if part is not None and is_needed else None
            for part, is_needed in zip((hidden, weight, bias, rows), ctx.needs_input_grad, strict=False)
        ]
        weight = weight.to(dtype)
        rows = None if rows is None else rows.to(dtype)
        buffer = hidden.new_empty((min(tile, len(hidden)), len(weight)), dtype=torch.float32)
        values = hidden.new_empty((3, len(hidden)), dtype=torch.float32)
        # In float16, a large batch's loss weights would underflow. So they are normalized, and rescaled in float32.
        ctx.largest = loss_weights.max().clamp(min=1e-30)
        first_soft = len(hidden) - (len(soft.ids) if soft else 0)
        for start in range(0, len(hidden), tile):
            part = slice(start, start + tile)
            states, target = hidden[part].to(dtype), targets[part, None]
            logits = write_product(buffer[: len(states)], states, weight.T)
            if rows is not None and row_ids is not None:
                logits.index_copy_(1, row_ids, (states @ rows.T).float())
            if bias is not None:
                logits += bias
            probs, log_probs, is_top1 = _softmax(logits, target)
            values[0, part], values[2, part] = log_probs, is_top1
            if grad_hidden is None:
                values[1, part] = torch.cat([_entropy(half) for half in probs.chunk(2)])
            hard = min(max(first_soft - start, 0), len(states))
            if soft and hard < len(states):
                own = slice(start + hard - first_soft, start + len(states) - first_soft)
                values[0, part][hard:] = -_divergence(probs[hard:], SoftTargets(soft.ids[own], soft.log_probs[own]))
            if not any(ctx.needs_input_grad):
                continue
            probs[:hard].scatter_(1, target[:hard], log_probs[:hard, None].expm1())  # probs - one_hot(target)
            grad_logits, shares = probs.to(dtype), loss_weights[part, None] / ctx.largest
            weighted = (states * shares).to(dtype)
            if grad_bias is not None:
                grad_bias.addmv_(probs.T, shares[:, 0])
            via_bias = 0 if bias is None else probs @ bias.float()
            via_rows = 0
            if rows is not None and row_ids is not None:
                grad_row_logits = grad_logits.index_select(1, row_ids)
                grad_logits.index_fill_(1, row_ids, 0)
                via_rows = grad_row_logits @ rows
                add_product(grad_rows, grad_row_logits.T, weighted)
            if grad_hidden is not None:
                grad_states = write_product(grad_hidden[part], grad_logits, weight).add_(via_rows)
                # The entropy is nll - grad_logits . logits, and that product needs no pass over the tile.
                values[1, part] = -log_probs - (grad_states * states).sum(1) - via_bias
                grad_states.mul_(shares)
            add_product(grad_weight, grad_logits.T, weighted)
            del grad_logits  # before the next tile's exists
        ctx.mark_non_differentiable(values)
        return -(values[0] * loss_weights).sum(), values

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # so that autograd takes them over without a copy
        return *(None if grad is None else grad.mul_(grad_loss * ctx.largest) for grad in grads), *[None] * 6


def _softmax(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the probabilities, which replace the logits, each target's log-probability, and if it is the top 1."""
    top, top1 = logits.max(1, keepdim=True)
    below_the_top = logits.gather(1, target) - top
    probs = torch.softmax(logits, 1, out=logits)
    return probs, (below_the_top + probs.gather(1, top1).log())[:, 0], (top1 == target)[:, 0]


def _entropy(probs: Tensor) -> Tensor:
    return -probs.clamp(min=torch.finfo(probs.dtype).tiny).log_().mul_(probs).sum(1)


def _divergence(probs: Tensor, soft: SoftTargets) -> Tensor:
    """Return each row's KL divergence from its soft target. `probs` becomes the gradient of that by the logits."""
    own = probs.gather(1, soft.ids)
    gradient = soft.gradient(own)
    probs.mul_(-gradient.sum(1, keepdim=True)).scatter_add_(1, soft.ids, gradient)
    return soft.divergence(own.clamp(min=torch.finfo(own.dtype).tiny).log())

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
from trl_ext.fold.soft_targets import SoftTargets


class MicroBatchScores(NamedTuple):
    """A soft target has its negated KL divergence in the place of a log-probability."""

    loss: Tensor  # sum(loss_weights * nll)
    values: Tensor  # for each target: its log-probability, the entropy, and whether it is the top-1 token


def tile_rows(device_type: str) -> int:
    """Return how many positions' logits exist at a time. Each tile reads the whole weight, which costs a GPU most."""
    return 256 if device_type == "cpu" else 1024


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
        buffers = hidden.new_empty((2, min(tile, len(hidden)), len(weight)), dtype=torch.float32)
        values = hidden.new_empty((3, len(hidden)), dtype=torch.float32)
        # In float16, a large batch's loss weights would underflow. So they are normalized, and rescaled in float32.
        ctx.largest = loss_weights.max().clamp(min=1e-30)
        first_soft = len(hidden) - (len(soft.ids) if soft else 0)
        for start in range(0, len(hidden), tile):
            part = slice(start, start + tile)
            states, target = hidden[part].to(dtype), targets[part, None]
            logits, probs = buffers[:, : len(states)]
            if dtype == torch.float32:
                torch.mm(states, weight.T, out=logits)
            else:
                logits.copy_(states @ weight.T)
            if rows is not None and row_ids is not None:
                logits.index_copy_(1, row_ids, (states @ rows.T).float())
            if bias is not None:
                logits += bias
            values[:, part] = _softmax(logits, target, probs)
            hard = min(max(first_soft - start, 0), len(states))
            if soft and hard < len(states):
                own = slice(start + hard - first_soft, start + len(states) - first_soft)
                values[0, part][hard:] = -_divergence(probs[hard:], SoftTargets(soft.ids[own], soft.log_probs[own]))
            if not any(ctx.needs_input_grad):
                continue
            probs[:hard].scatter_(1, target[:hard], values[0, part, None][:hard].expm1())  # probs - one_hot(target)
            grad_logits = probs.to(dtype)
            weighted = (states * (loss_weights[part, None] / ctx.largest)).to(dtype)
            if grad_bias is not None:
                grad_bias.addmv_(probs.T, loss_weights[part] / ctx.largest)
            grad_via_rows = 0
            if rows is not None and row_ids is not None:
                grad_row_logits = grad_logits.index_select(1, row_ids)
                grad_logits.index_fill_(1, row_ids, 0)
                grad_via_rows = grad_row_logits @ rows
                _add_product(grad_rows, grad_row_logits.T, weighted)
            if grad_hidden is not None:
                grad_hidden[part] = (grad_logits @ weight + grad_via_rows) * (loss_weights[part, None] / ctx.largest)
            _add_product(grad_weight, grad_logits.T, weighted)
        ctx.mark_non_differentiable(values)
        return -(values[0] * loss_weights).sum(), values

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # so that autograd takes them over without a copy
        return *(None if grad is None else grad.mul_(grad_loss * ctx.largest) for grad in grads), *[None] * 6


def _softmax(logits: Tensor, target: Tensor, probs: Tensor) -> Tensor:
    """Write the probabilities into `probs`, and return the values of `MicroBatchScores`. `logits` is overwritten."""
    top, top1 = logits.max(1, keepdim=True)
    total = torch.exp(logits.sub_(top), out=probs).sum(1, keepdim=True)
    log_prob = logits.gather(1, target) - total.log()
    entropy = total.log() - logits.mul_(probs.div_(total)).sum(1, keepdim=True)
    return torch.cat([log_prob, entropy, (top1 == target).float()], 1).T


def _divergence(probs: Tensor, soft: SoftTargets) -> Tensor:
    """Return each row's KL divergence from its soft target. `probs` becomes the gradient of that by the logits."""
    own = probs.gather(1, soft.ids)
    gradient = soft.gradient(own)
    probs.mul_(-gradient.sum(1, keepdim=True)).scatter_add_(1, soft.ids, gradient)
    return soft.divergence(own.clamp(min=torch.finfo(own.dtype).tiny).log())


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> None:
    if total is not None and total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total is not None:
        total += left @ right

"""An output layer that computes each logit once.

The loss is a weighted sum of the targets' scores, and the weights are known beforehand. So a tile of logits can give
its gradients at once, and need be neither kept nor computed again.
"""

from typing import Any, NamedTuple

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from trl_ext.fold.adapters import trained_rows
from trl_ext.fold.attention import compute_dtype


class PassScores(NamedTuple):
    loss: Tensor  # sum(weight * nll)
    values: Tensor  # for each target: its log-probability, the entropy, and whether it is the likeliest token


def tile_rows(device_type: str) -> int:
    """How many positions' logits exist at a time. Each tile reads the whole table, which a GPU does slowest."""
    return 256 if device_type == "cpu" else 1024


def is_plain(layer: nn.Module | None) -> bool:
    inner = layer.original_module if isinstance(layer, TrainableTokensWrapper) else layer
    return type(inner) is nn.Linear


def score(layer: nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor, tile: int) -> PassScores:
    """`layer` must be plain, and `hidden` has a row for each target."""
    row_ids = rows = None
    if isinstance(layer, TrainableTokensWrapper):
        (row_ids, rows), layer = trained_rows(layer.token_adapter) or (None, None), layer.original_module
    hidden, targets, weights = (part.to(layer.weight.device) for part in (hidden, targets, weights))
    dtype = compute_dtype(layer.weight)
    learned = [
        part if part is None or torch.is_grad_enabled() else part.detach() for part in (layer.weight, layer.bias, rows)
    ]
    with torch.autocast(hidden.device.type, enabled=False):
        return PassScores(*_Loss.apply(hidden, *learned, row_ids, targets, weights, tile, dtype))


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        table: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,  # which stand in for those of the table at `row_ids`
        row_ids: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        tile: int,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        ctx.gradients = of_hidden, of_table, of_bias, of_rows = [
            torch.zeros_like(part, dtype=torch.float32) if part is not None and is_needed else None
            for part, is_needed in zip((hidden, table, bias, rows), ctx.needs_input_grad, strict=False)
        ]
        table, rows = table.to(dtype), None if rows is None else rows.to(dtype)
        buffers = hidden.new_empty((2, min(tile, len(hidden)), len(table)), dtype=torch.float32)
        values = hidden.new_empty((3, len(hidden)), dtype=torch.float32)
        # In float16, the weights of a large batch would underflow. They are applied in float32 where they can be.
        largest = weights.max().clamp(min=1e-30)
        for start in range(0, len(hidden), tile):
            part = slice(start, start + tile)
            states, target = hidden[part].to(dtype), targets[part, None]
            logits, chances = buffers[:, : len(states)]
            if dtype == torch.float32:
                torch.mm(states, table.T, out=logits)
            else:
                logits.copy_(states @ table.T)
            if rows is not None and row_ids is not None:
                logits.index_copy_(1, row_ids, (states @ rows.T).float())
            if bias is not None:
                logits += bias
            values[:, part] = _softmax(logits, target, chances)
            if not any(ctx.needs_input_grad):
                continue
            slopes = chances.scatter_(1, target, values[0, part, None].expm1()).to(dtype)  # of the nll, by the logits
            weighted = (states * (weights[part, None] / largest)).to(dtype)
            if of_bias is not None:
                of_bias.addmv_(chances.T, weights[part] / largest)
            of_states = 0
            if rows is not None and row_ids is not None:
                own = slopes.index_select(1, row_ids)
                slopes.index_fill_(1, row_ids, 0)
                of_states = own @ rows
                _add_product(of_rows, own.T, weighted)
            if of_hidden is not None:
                of_hidden[part] = (slopes @ table + of_states) * (weights[part, None] / largest)
            _add_product(of_table, slopes.T, weighted)
        ctx.largest = largest
        ctx.mark_non_differentiable(values)
        return -(values[0] * weights).sum(), values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # so that autograd takes them over without a copy
        return *(None if part is None else part.mul_(gradient * ctx.largest) for part in gradients), *[None] * 5


def _softmax(logits: Tensor, target: Tensor, chances: Tensor) -> Tensor:
    """Write the probabilities into `chances`, and return the values of `PassScores`. `logits` is overwritten."""
    top, likeliest = logits.max(1, keepdim=True)
    total = torch.exp(logits.sub_(top), out=chances).sum(1, keepdim=True)
    log_prob = logits.gather(1, target) - total.log()
    entropy = total.log() - logits.mul_(chances.div_(total)).sum(1, keepdim=True)
    return torch.cat([log_prob, entropy, (likeliest == target).float()], 1).T


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> None:
    if total is not None and total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total is not None:
        total += left @ right

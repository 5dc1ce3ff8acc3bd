"""Compute PEFT's adapters with less memory traffic. Each change lasts for a block, so the model stays plain PEFT."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer, LoraVariant
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from trl_ext.core import has_hooks, is_peft_model, sent_to
from trl_ext.fold.attention import compute_dtype
from trl_ext.fold.products import write_product, writes_float32


@contextmanager
def fast_adapters(model: nn.Module) -> Iterator[None]:
    """Enter this under the run's autocast. It reads weights without calling their modules, so none may be sharded."""
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, LoraLayer) and _is_plain_lora(layer):
                layer.lora_variant[layer.active_adapters[0]] = _InPlace
                stack.callback(layer.lora_variant.clear)
                stack.callback(setattr, layer, "cast_input_dtype_enabled", layer.cast_input_dtype_enabled)
                layer.cast_input_dtype_enabled = False
            is_embedding = isinstance(layer, TrainableTokensLayer) and isinstance(layer.base_layer, nn.Embedding)
            if is_embedding and (found := trained_rows(layer)) and found[1].requires_grad:
                hooks = _RowLookup(*found)
                stack.callback(layer.enable_adapters, True)  # also after an interrupt
                stack.enter_context(layer.register_forward_pre_hook(hooks.before))
                stack.enter_context(layer.register_forward_hook(hooks.after))
        yield


def _is_plain_lora(layer: LoraLayer) -> bool:
    if layer.lora_variant or len(layer.active_adapters) != 1 or (name := layer.active_adapters[0]) not in layer.lora_A:
        return False
    base, lora_A, lora_B = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    if not isinstance(base, nn.Linear) or any(type(m) is not nn.Linear or has_hooks(m) for m in (lora_A, lora_B)):
        return False
    if lora_B.bias is not None or lora_A.weight.is_meta:
        return False
    # Without autocast, PEFT computes the adapter in its own dtype, which may be more precise than the base's.
    is_autocast = compute_dtype(lora_A.weight) != lora_A.weight.dtype
    return is_autocast or lora_A.weight.dtype == base.weight.dtype


class _InPlace(LoraVariant):
    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: object) -> Tensor:
        base, scale = module.base_layer, module.scaling[active_adapter]
        lora_A, lora_B = (part[active_adapter].weight for part in (module.lora_A, module.lora_B))
        dropout = module.lora_dropout[active_adapter]
        is_quick = _can_drop_quickly(dropout, x)
        dropped = _drop_quickly(x, dropout.p) if is_quick else dropout(x)
        is_frozen = type(base) is nn.Linear and not any(weight.requires_grad for weight in base.parameters())
        # With torch's own masks, the sums keep their order too, so that a stored run resumes to the same bits.
        if (dropped is x or is_quick) and is_frozen and not has_hooks(base) and not base.weight.is_meta:
            inputs = (x.to(result.dtype), dropped.to(result.dtype) if is_quick else None)
            return _FrozenWithLora.apply(*inputs, lora_A, lora_B, base.weight, scale, [result.detach()])
        lora_A, lora_B = lora_A.to(result.dtype), lora_B.to(result.dtype)
        low_rank = nn.functional.linear(dropped.to(result.dtype), lora_A)
        return torch.addmm(result.flatten(0, -2), low_rank.flatten(0, -2), lora_B.T, alpha=scale).view(result.shape)


def _can_drop_quickly(dropout: nn.Module, x: Tensor) -> bool:
    """On a CPU, torch draws a number for each element. That takes half as long as a layer's products in bfloat16."""
    is_active = type(dropout) is nn.Dropout and dropout.training and 0 < dropout.p < 1 and not has_hooks(dropout)
    return is_active and x.is_cpu and compute_dtype(x) == torch.bfloat16


def _drop_quickly(x: Tensor, probability: float) -> Tensor:
    """Each 64 random bits decide four elements."""
    bits = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    is_kept = bits.view(torch.int16)[: x.numel()].view(x.shape) >= int(probability * 2**16) - 2**15
    return x * is_kept.to(x.dtype).div_(1 - probability)


class _FrozenWithLora(torch.autograd.Function):
    """Add LoRA's term to the frozen layer's in place, forward and backward. PEFT allocates a tensor for each term."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,  # LoRA's input, if that isn't `x`
        lora_A: Tensor,
        lora_B: Tensor,
        weight: Tensor,
        scale: float,
        result: list[Tensor],
    ) -> Tensor:
        lora_input, lora_A, lora_B = x if dropped is None else dropped, lora_A.to(x.dtype), lora_B.to(x.dtype)
        low_rank = lora_input.flatten(0, -2) @ lora_A.T
        result[0].view(len(low_rank), -1).addmm_(low_rank, lora_B.T, alpha=scale)
        ctx.save_for_backward(lora_input, lora_A, lora_B, weight, low_rank)
        ctx.scale, ctx.has_dropout = scale, dropped is not None
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, lora_A, lora_B, weight, low_rank = ctx.saved_tensors
        grad_output = grad_output.flatten(0, -2)
        grad_low_rank = torch.addmm(low_rank, grad_output, lora_B, beta=0, alpha=ctx.scale)
        grad_x = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_x = (grad_output @ weight.to(grad_output.dtype)).view(x.shape)
            if ctx.has_dropout:
                grad_dropped = (grad_low_rank @ lora_A).view(x.shape)
            else:
                grad_x.view(len(low_rank), -1).addmm_(grad_low_rank, lora_A)
        if writes_float32(x):
            grad_A, grad_B = (torch.empty_like(part, dtype=torch.float32) for part in (lora_A, lora_B))
            write_product(grad_A, grad_low_rank.T, x.flatten(0, -2))
            write_product(grad_B, grad_output.T, low_rank, ctx.scale)
        else:
            grad_A, grad_B = grad_low_rank.T @ x.flatten(0, -2), (low_rank.T @ grad_output).T * ctx.scale
        return grad_x, grad_dropped, grad_A, grad_B, None, None, None


def trained_rows(layer: TrainableTokensLayer) -> tuple[Tensor, Tensor] | None:
    """Return the ids and the values of the trainable tokens' rows, which replace those of the weight, if any do."""
    names = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    if layer.disable_adapters or layer.merged or not names:
        return None
    rows = [layer.trainable_tokens_delta[name] for name in names]
    ids = sent_to(torch.tensor([id_ for name in names for id_ in layer.token_indices[name]]), rows[0].device)
    return ids, rows[0] if len(rows) == 1 else torch.cat(rows)


class _RowLookup:
    """These hooks look the trainable rows up. PEFT would copy the whole embedding, and take a gradient as large."""

    def __init__(self, ids: Tensor, rows: Tensor) -> None:
        self.ids, self.rows = ids, rows

    def before(self, layer: TrainableTokensLayer, _: object) -> None:
        layer.enable_adapters(False)

    def after(self, layer: TrainableTokensLayer, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        layer.enable_adapters(True)
        tokens = args[0].to(self.ids.device)
        is_trainable, index = (tokens[..., None] == self.ids).max(-1)
        scale = torch.as_tensor(getattr(layer.base_layer, "embed_scale", 1), dtype=output.dtype, device=output.device)
        rows = nn.functional.embedding(index, self.rows).to(output.dtype) * scale
        if (padding_idx := layer.base_layer.padding_idx) is not None:  # its row gets no gradient
            rows = torch.where((tokens == padding_idx)[..., None], rows.detach(), rows)
        return torch.where(is_trainable[..., None], rows, output)


@contextmanager
def nonzero_adapters(model: nn.Module) -> Iterator[None]:
    """Randomize an adapter's zero-initialized weights for the block, or the probe would test the base model alone."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        weights = [weight for weight in model.parameters() if weight.requires_grad] if is_peft_model(model) else []
        zeros = [weight for weight in weights if weight.numel() and not weight.is_meta and not weight.any()]
    try:
        for weight in zeros:
            weight.data.copy_(0.02 * torch.randn(weight.shape, generator=generator))
        yield
    finally:
        for weight in zeros:
            weight.data.zero_()

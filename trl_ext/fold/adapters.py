"""What PEFT's adapters compute, with fewer passes over memory. It lasts for a block, so the model stays plain PEFT."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer, LoraVariant
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from trl_ext.core import has_hooks
from trl_ext.fold.attention import compute_dtype


@contextmanager
def fast_adapters(model: nn.Module) -> Iterator[None]:
    """Enter it under the run's autocast. Weights are read without a call of their module, so none may be sharded."""
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, LoraLayer) and _is_plain_lora(layer):
                layer.lora_variant[layer.active_adapters[0]] = _InPlace
                stack.callback(layer.lora_variant.clear)
                stack.callback(setattr, layer, "cast_input_dtype_enabled", layer.cast_input_dtype_enabled)
                layer.cast_input_dtype_enabled = False
            is_embedding = isinstance(layer, TrainableTokensLayer) and isinstance(layer.base_layer, nn.Embedding)
            if is_embedding and (found := trained_rows(layer)) and found[1].requires_grad:
                hooks = _RowsLookedUp(*found)
                stack.callback(layer.enable_adapters, True)  # also after an interrupt
                stack.enter_context(layer.register_forward_pre_hook(hooks.before))
                stack.enter_context(layer.register_forward_hook(hooks.after))
        yield


def _is_plain_lora(layer: LoraLayer) -> bool:
    if layer.lora_variant or len(layer.active_adapters) != 1 or (name := layer.active_adapters[0]) not in layer.lora_A:
        return False
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    if not isinstance(base, nn.Linear) or any(type(part) is not nn.Linear or has_hooks(part) for part in (down, up)):
        return False
    # Without autocast, PEFT computes the adapter in its own dtype, which may be finer than the base's.
    is_autocast = compute_dtype(down.weight) != down.weight.dtype
    return up.bias is None and not down.weight.is_meta and (is_autocast or down.weight.dtype == base.weight.dtype)


class _InPlace(LoraVariant):
    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: object) -> Tensor:
        base, scale = module.base_layer, module.scaling[active_adapter]
        down, up = (part[active_adapter].weight.to(result.dtype) for part in (module.lora_A, module.lora_B))
        dropped = module.lora_dropout[active_adapter](x)
        is_frozen = type(base) is nn.Linear and not any(weight.requires_grad for weight in base.parameters())
        if dropped is x and is_frozen and not has_hooks(base) and not base.weight.is_meta:
            return _FrozenWithLora.apply(x.to(result.dtype), down, up, base.weight, scale, [result.detach()])
        low = nn.functional.linear(dropped.to(result.dtype), down)
        return torch.addmm(result.flatten(0, -2), low.flatten(0, -2), up.T, alpha=scale).view(result.shape)


class _FrozenWithLora(torch.autograd.Function):
    """Adds LoRA's product into the frozen layer's, forward and backward, where PEFT makes a tensor for each term."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor, up: Tensor, frozen: Tensor, scale: float, result: list[Tensor]
    ) -> Tensor:
        low = x.flatten(0, -2) @ down.T
        result[0].view(len(low), -1).addmm_(low, up.T, alpha=scale)
        ctx.save_for_backward(x, down, up, frozen, low)
        ctx.scale = scale
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, down, up, frozen, low = ctx.saved_tensors
        gradient = gradient.flatten(0, -2)
        of_low, of_x = (gradient @ up).mul_(ctx.scale), None
        if ctx.needs_input_grad[0]:
            of_x = (gradient @ frozen.to(gradient.dtype)).addmm_(of_low, down).view(x.shape)
        return of_x, of_low.T @ x.flatten(0, -2), (low.T @ gradient).T * ctx.scale, None, None, None


def trained_rows(layer: TrainableTokensLayer) -> tuple[Tensor, Tensor] | None:
    """Return the ids and the values of the rows that stand in for a table's own, if any do."""
    names = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    if layer.disable_adapters or layer.merged or not names:
        return None
    rows = [layer.trainable_tokens_delta[name] for name in names]
    ids = torch.tensor([id_ for name in names for id_ in layer.token_indices[name]], device=rows[0].device)
    return ids, rows[0] if len(rows) == 1 else torch.cat(rows)


class _RowsLookedUp:
    """PEFT copies the whole embedding to put its rows in, and takes a gradient as large. This looks them up."""

    def __init__(self, ids: Tensor, rows: Tensor) -> None:
        self.ids, self.rows = ids, rows

    def before(self, layer: TrainableTokensLayer, _: object) -> None:
        layer.enable_adapters(False)

    def after(self, layer: TrainableTokensLayer, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        layer.enable_adapters(True)
        tokens, base = args[0].to(self.ids.device), layer.base_layer
        is_own, index = (tokens[..., None] == self.ids).max(-1)
        own = nn.functional.embedding(index, self.rows).to(output.dtype)
        own = own * torch.as_tensor(getattr(base, "embed_scale", 1), dtype=output.dtype, device=output.device)
        if base.padding_idx is not None:  # whose row gets no gradient
            own = torch.where((tokens == base.padding_idx)[..., None], own.detach(), own)
        return torch.where(is_own[..., None], own, output)

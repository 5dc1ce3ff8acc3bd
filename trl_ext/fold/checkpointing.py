"""Levels of gradient checkpointing, which a run chooses for each micro-batch."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

TILES = 8


class CheckpointLevel(NamedTuple):
    quarters: int | None  # of the layers that are checkpointed, or None to leave them as the user configured them
    is_tiled: bool = False  # each MLP also runs on an eighth of the sequence at a time

    @property
    def slowdown(self) -> float:
        return 1 + (self.quarters or 0) / 10 + self.is_tiled / 4

    def __str__(self) -> str:
        if self.quarters is None:
            return "gradient checkpointing as configured"
        if self.quarters == 0:
            return "no gradient checkpointing"
        share = ["a quarter of the", "half of the", "three quarters of the", "all"][self.quarters - 1]
        return f"gradient checkpointing on {share} layers" + (" and tiled MLPs" if self.is_tiled else "")


AS_CONFIGURED = CheckpointLevel(None)
LEVELS = (*map(CheckpointLevel, range(5)), CheckpointLevel(4, is_tiled=True))


def layers_in(decoder: nn.Module) -> list[nn.Module]:
    found = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    inner = {part for layer in found for child in layer.children() for part in child.modules()}
    return [layer for layer in found if layer not in inner]


@contextmanager
def checkpointing(layers: list[nn.Module], level: CheckpointLevel) -> Iterator[None]:
    """Apply the level to layers whose checkpointing is on. The block must span the backward pass.

    The first layers are the ones checkpointed, as the later ones' activations are freed before those are recomputed.
    """
    with ExitStack() as stack:
        if level.quarters is not None:
            checkpointed = math.ceil(len(layers) * level.quarters / 4)
            for layer in layers[checkpointed:]:
                stack.callback(setattr, layer, "gradient_checkpointing", layer.gradient_checkpointing)
                layer.gradient_checkpointing = False
        if level.is_tiled:
            # The probe has confirmed that only attention and recurrence mix positions.
            mlps = [mlp for layer in layers for name, mlp in layer.named_children() if name in ("mlp", "feed_forward")]
            for mlp in mlps:
                hooks = _Tiled()
                stack.enter_context(mlp.register_forward_pre_hook(hooks.before, with_kwargs=True))
                stack.enter_context(mlp.register_forward_hook(hooks.after))
        yield


class _Tiled:
    """These hooks run an MLP on one tile of the sequence at a time. The model's own call gets a single position."""

    def __init__(self) -> None:
        self._hidden: Tensor | None = None
        self._is_nested = False

    def before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        if self._is_nested or kwargs or len(args) != 1 or args[0].ndim != 3:
            return None
        self._hidden = args[0]
        return (args[0][:, :1],), kwargs

    def after(self, block: nn.Module, _: object, output: Tensor | tuple[Tensor, ...]) -> object:
        if self._is_nested or self._hidden is None:
            return None
        hidden, self._hidden = self._hidden, None

        def run(tile: Tensor) -> Tensor:
            self._is_nested = True
            try:
                result = block(tile)
            finally:
                self._is_nested = False
            return result[0] if isinstance(result, tuple) else result

        joined = torch.cat([checkpoint(run, tile, use_reentrant=False) for tile in hidden.chunk(TILES, 1)], 1)
        return (joined, *output[1:]) if isinstance(output, tuple) else joined

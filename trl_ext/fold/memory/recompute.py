"""The ways to keep less of a pass for its backward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

TILES = 8


class Recompute(NamedTuple):
    quarters: int | None  # of the layers that are checkpointed, or None to leave them as the user chose
    is_tiled: bool = False

    def layers_of(self, count: int) -> int:
        return -(-count * (self.quarters or 0) // 4)

    @property
    def slowdown(self) -> float:
        return 1 + (self.quarters or 0) / 10 + self.is_tiled / 4

    def __str__(self) -> str:
        if self.quarters is None:
            return "checkpointing as set"
        share = ["no", "a quarter of the", "half of the", "three quarters of the", "all"][self.quarters]
        return f"{share} layers recomputed" + (" and their MLPs tiled" if self.is_tiled else "")


AS_CHOSEN = Recompute(None)
LADDER = (*map(Recompute, range(5)), Recompute(4, is_tiled=True))


def layers_in(decoder: nn.Module) -> list[nn.Module]:
    found = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    inner = {part for layer in found for child in layer.children() for part in child.modules()}
    return [layer for layer in found if layer not in inner]


@contextmanager
def recomputing(layers: list[nn.Module], how: Recompute) -> Iterator[None]:
    """Let the block, which spans a backward pass, recompute less than the model's checkpointing would, or more.

    The first layers are the ones recomputed, as the later ones' activations are gone by their turn.
    """
    with ExitStack() as stack:
        for layer in () if how.quarters is None else layers[how.layers_of(len(layers)) :]:
            stack.callback(setattr, layer, "gradient_checkpointing", layer.gradient_checkpointing)
            layer.gradient_checkpointing = False
        for layer in layers if how.is_tiled else ():
            # A model only folds if all but its attention and recurrence treats each position alone.
            for block in (child for name, child in layer.named_children() if name in ("mlp", "feed_forward")):
                hooks = _Tiled()
                stack.enter_context(block.register_forward_pre_hook(hooks.before, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(hooks.after))
        yield


class _Tiled:
    """Hooks that run a block on one stretch of the sequence at a time. The model's own call gets a single position."""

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

"""Divide a forward and backward pass into stages, one for each layer and direction.

Fake tensors are slow, so a weightless model runs only one of several identical layers, and reuses its figures.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn


class Stage(NamedTuple):
    part: str  # "forward", "head" or "backward"
    layer: int


class Stages:
    def __init__(self, backbone: nn.Module, layers: list[nn.Module], *, skips_repeats: bool = False) -> None:
        """`skips_repeats` spoils the outputs, so it is only for a weightless model."""
        self.backbone, self.layers, self.skips_repeats = backbone, layers, skips_repeats
        self.stand_ins: dict[int, int] = {}  # for each skipped layer, the identical one that was run

    def stand_in(self, stage: Stage) -> Stage | None:
        is_skipped = stage.part != "head" and stage.layer in self.stand_ins
        return Stage(stage.part, self.stand_ins[stage.layer]) if is_skipped else None

    @contextmanager
    def announced(self, begin: Callable[[Stage], None]) -> Iterator[None]:
        """Call `begin` as each stage of the block's pass begins."""
        done: dict[int, bool] = {}  # whether each layer returned a tensor alone
        self.stand_ins, last = {}, len(self.layers)

        def after(index: int, _: nn.Module, args: object, output: Any) -> None:
            if index in done:  # it is being recomputed
                return
            done[index] = isinstance(output, Tensor)
            begin(Stage("head", 0) if index == last else Stage("forward", index + 1))
            if (hidden := output if done[index] else output[0]).requires_grad:
                hidden.register_hook(lambda _: begin(Stage("backward", index)))

        def skip(index: int, stand_in: int, forward: Callable[..., object], *args: Any, **kwargs: Any) -> object:
            if not (args and done.get(stand_in)):
                return forward(*args, **kwargs)
            self.stand_ins[index] = stand_in
            return args[0].view_as(args[0])

        with ExitStack() as stack:
            for index, module in enumerate([*self.layers, self.backbone]):
                stack.enter_context(module.register_forward_hook(partial(after, index)))
            repeats = _repeats(self.layers) if self.skips_repeats else {}
            for index, stand_in in repeats.items():
                layer = self.layers[index]
                layer.forward = partial(skip, index, stand_in, layer.forward)
                stack.callback(delattr, layer, "forward")
            begin(Stage("forward", 0))
            yield


def _repeats(layers: list[nn.Module]) -> dict[int, int]:
    """Map layers to the first of their kind. The outer layers are run, and so is the one before each first."""
    firsts: dict[object, int] = {}
    first_of = {index: firsts.setdefault(_kind(layer), index) for index, layer in list(enumerate(layers))[2:-1]}
    return {index: first for index, first in first_of.items() if {index, index + 1}.isdisjoint(firsts.values())}


def _kind(layer: nn.Module) -> object:
    switches = [(name, value) for part in layer.modules() for name, value in vars(part).items() if type(value) is bool]
    return repr(layer), *switches, *((weight.shape, weight.requires_grad) for weight in layer.parameters())

"""Measure what a pass allocates, at two small sizes, and extend that to any size.

Each operator's result is noted as it appears and goes. What is alive after an operator grows linearly with the
tokens, so two sizes give a line for each moment, and the peak is the highest of those lines. Eager attention keeps a
score for each pair of a row's tokens, which takes a third size and a parabola.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trl_ext.fold.memory.stages import Stage, Stages


class Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.changes: list[int] = []  # in bytes, in their order
        self.starts: dict[Stage, int] = {}  # in `changes`
        self._alive: dict[int, int] = {}  # for each storage, its place in `changes`

    def __torch_dispatch__(self, function: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not any(returned.alias_info for returned in function._schema.returns):
            for tensor in (result,) if isinstance(result, Tensor) else tree_leaves(result):
                if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                    self._note(tensor.untyped_storage())
        return result

    def _note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._alive:
            self._alive[id(storage)] = len(self.changes)
            self.changes.append(storage.nbytes())
            weakref.finalize(storage, self._free, id(storage)).atexit = False

    def _free(self, key: int) -> None:
        self.changes.append(-self.changes[self._alive.pop(key)])

    def begin(self, stage: Stage) -> None:
        self.starts[stage] = len(self.changes)

    def places_of(self, tensors: list[Tensor]) -> list[int]:
        return list({self._alive.get(id(part.untyped_storage()), -1) for part in tensors} - {-1})

    def alive_in(self, stages: Stages, gradients: list[Tensor]) -> dict[Stage, np.ndarray]:
        """Return for each stage the bytes that were alive at each moment: of activations, and of `gradients`."""
        changes = np.array([self.changes, [0] * len(self.changes)], float)
        places = self.places_of(gradients)
        changes[:, places] = changes[::-1, places]
        parts = dict(zip(self.starts, np.split(changes, list(self.starts.values())[1:], 1), strict=True))
        alive, before = {}, np.zeros((2, 1))
        for stage, own in parts.items():
            stood_in = [parts[like]] if (like := stages.stand_in(stage)) else []
            alive[stage] = np.concatenate([before, own, *stood_in], 1).cumsum(1)
            before = alive[stage][:, -1:]
        return alive


@dataclass(frozen=True)
class PassMemory:
    """The bytes that a pass has alive, at each of its moments."""

    fixed: np.ndarray
    per_token: np.ndarray
    per_scored: np.ndarray  # for each position of the output layer's tile
    per_pair: np.ndarray  # of tokens in one row
    gradient_share: np.ndarray  # of the weights' gradients, that exist by then in an update's first pass
    tile: int
    largest_gradient: int  # a later pass has this twice, until it is added to the sum
    width: int = sys.maxsize  # the most tokens in one row

    @classmethod
    def through(
        cls, sizes: tuple[int, ...], traces: list[dict[Stage, np.ndarray]], tile: int, largest_gradient: int
    ) -> "PassMemory":
        lines = []
        for stage in traces[0]:
            found = [trace[stage] for trace in traces]
            # Where its loops differ, as over experts, only the peaks compare.
            if len({alive.shape for alive in found}) > 1:
                found = [alive[:, [0, alive.sum(0).argmax()]] for alive in found]
            slopes = np.diff([alive[0] for alive in found], axis=0) / np.diff(sizes)[:, None]
            pair = np.maximum(slopes[-1] - slopes[0], 0) / (sizes[-1] - sizes[0])
            slope = np.maximum(slopes[0] - pair * (sizes[0] + sizes[1]), 0)
            scored = np.maximum(slope - slope[0], 0) * (stage.part == "head")
            fixed = found[1][0] - slope * sizes[1] - pair * sizes[1] ** 2
            lines.append(np.stack([fixed, slope - scored, scored, pair, found[1][1]]))
        fixed, per_token, per_scored, per_pair, gradients = np.concatenate(lines, 1)
        return cls(fixed, per_token, per_scored, per_pair, gradients / max(gradients.max(), 1), tile, largest_gradient)

    def with_images(self, kept: float, passing: float, at_once: int) -> "PassMemory":
        """Add what the vision tower takes per token, as if all tokens were of images. It encodes `at_once` of them."""
        return replace(self, per_token=self.per_token + kept, fixed=self.fixed + passing * at_once)

    def peak(self, tokens: int, gradients: float, *, is_alone: bool = False) -> int:
        """Return the most that is alive at once, with the `gradients`. An update's only pass makes those as it goes."""
        activations = self.fixed + self.per_token * tokens + self.per_scored * min(tokens, self.tile)
        activations += self.per_pair * tokens * min(tokens, self.width)
        if is_alone:
            return int((activations + self.gradient_share * gradients).max())
        return int(activations.max() + gradients + self.largest_gradient)


def measure(
    run: Callable[[int], None], sizes: tuple[int, ...], model: nn.Module, stages: Stages, tile: int
) -> PassMemory:
    """`run(tokens)` makes a forward and a backward pass. The model's gradients are left as they were."""
    traces = []
    with _gradients_restored(model) as weights:
        for tokens in sizes:
            model.zero_grad()
            with Allocations() as allocations, stages.announced(allocations.begin):
                run(tokens)
            traces.append(allocations.alive_in(stages, [weight.grad for weight in weights if weight.grad is not None]))
    largest = max((weight.numel() * weight.element_size() for weight in weights), default=0)
    return PassMemory.through(sizes, traces, tile, largest)


def measure_encoder(encode: Callable[[], list[Tensor]], model: nn.Module) -> tuple[int, int]:
    """Return the bytes that are alive once an image is encoded, and the most through its backward pass."""
    with _gradients_restored(model) as weights, Allocations() as allocations:
        model.zero_grad()
        outputs = encode()
        kept = sum(allocations.changes)
        if trained := [output.sum() for output in outputs if output.requires_grad]:
            torch.autograd.backward(trained)
        changes = np.array(allocations.changes)
        changes[allocations.places_of([weight.grad for weight in weights if weight.grad is not None])] = 0
    return kept, int(changes.cumsum().max())


@contextmanager
def _gradients_restored(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    before = [weight.grad for weight in weights]
    try:
        yield weights
    finally:
        for weight, gradient in zip(weights, before, strict=True):
            weight.grad = gradient

"""Measure what a pass allocates, at two small sizes, and extend that to any size.

Each operator's result is noted as it appears and goes. What is alive after an operator grows linearly with the
tokens, so two sizes give a line for each moment, and the peak is the highest of those lines.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.changes: list[int] = []  # in bytes, in their order
        self.marks = [0]  # where each stage starts
        self.head: list[int] = []  # the output layer's first stage, and the one after its last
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

    def mark(self, *_: object) -> None:
        self.marks.append(len(self.changes))

    def mark_head(self, *_: object) -> None:
        self.head.append(len(self.marks))
        self.mark()

    def stages(self, gradients: list[Tensor]) -> list[np.ndarray]:
        """Return for each stage the bytes that were alive at each moment: of activations, and of `gradients`."""
        changes = np.array([self.changes, [0] * len(self.changes)], float)
        places = list({self._alive.get(id(part.untyped_storage()), -1) for part in gradients} - {-1})
        changes[:, places] = changes[::-1, places]
        alive = np.pad(changes.cumsum(1), ((0, 0), (1, 0)))
        return [alive[:, start : end + 1] for start, end in pairwise([*self.marks, len(self.changes)])]


@contextmanager
def traced(backbone: nn.Module, layers: list[nn.Module]) -> Iterator[Allocations]:
    """Note the block's allocations, in stages that end at each layer, forward and backward."""
    allocations = Allocations()

    def marking(mark: Callable[..., None]) -> Callable[..., None]:
        def hook(_: nn.Module, args: object, output: Any) -> None:
            mark()
            if (hidden := output if isinstance(output, Tensor) else output[0]).requires_grad:
                hidden.register_hook(mark)

        return hook

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(marking(allocations.mark)))
        stack.enter_context(backbone.register_forward_hook(marking(allocations.mark_head)))
        yield stack.enter_context(allocations)


@dataclass(frozen=True)
class PassMemory:
    """The bytes that a pass has alive, at each of its moments."""

    fixed: np.ndarray
    per_token: np.ndarray
    per_scored: np.ndarray  # for each position of the output layer's tile
    gradient_share: np.ndarray  # of the weights' gradients, that exist by then in an update's first pass
    tile: int
    largest_gradient: int  # a later pass has this twice, until it is added to the sum

    @classmethod
    def through(
        cls, sizes: tuple[int, int], traces: list[list[np.ndarray]], head: list[int], tile: int, largest_gradient: int
    ) -> "PassMemory":
        lines = []
        for stage, (small, large) in enumerate(zip(*traces, strict=True)):
            if small.shape != large.shape:  # its loops differ, as over experts or chunks, so only the peaks compare
                small, large = (alive[:, [0, alive.sum(0).argmax()]] for alive in (small, large))
            slope = np.maximum(large[0] - small[0], 0) / (sizes[1] - sizes[0])
            is_head = head[0] <= stage < (head[1] if len(head) > 1 else np.inf)
            scored = np.maximum(slope - slope[0], 0) * is_head
            lines.append(np.stack([large[0] - slope * sizes[1], slope - scored, scored, large[1]]))
        fixed, per_token, per_scored, gradients = np.concatenate(lines, 1)
        return cls(fixed, per_token, per_scored, gradients / max(gradients.max(), 1), tile, largest_gradient)

    def peak(self, tokens: int, gradients: float, *, is_alone: bool = False) -> int:
        """Return the most that is alive at once, with the `gradients`. An update's only pass makes those as it goes."""
        activations = self.fixed + self.per_token * tokens + self.per_scored * min(tokens, self.tile)
        if is_alone:
            return int((activations + self.gradient_share * gradients).max())
        return int(activations.max() + gradients + self.largest_gradient)


def measure(
    run: Callable[[int], None],
    sizes: tuple[int, int],
    model: nn.Module,
    backbone: nn.Module,
    layers: list[nn.Module],
    tile: int,
) -> PassMemory:
    """`run(tokens)` makes a forward and a backward pass. The model's gradients are left as they were."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    before, traces = [weight.grad for weight in weights], []
    try:
        for tokens in sizes:
            model.zero_grad()
            with traced(backbone, layers) as allocations:
                run(tokens)
            traces.append(allocations.stages([weight.grad for weight in weights if weight.grad is not None]))
    finally:
        for weight, gradient in zip(weights, before, strict=True):
            weight.grad = gradient
    largest = max((weight.numel() * weight.element_size() for weight in weights), default=0)
    return PassMemory.through(sizes, traces, allocations.head, tile, largest)

"""Measure what a micro-batch allocates, at two small sizes, and extend that to any size.

Each operator's result is noted as it appears and goes. What is alive after an operator grows linearly with the
tokens, so two sizes give a line for each moment, and the peak is the highest of those lines. Eager attention keeps a
score for each pair of a row's tokens, which takes a third size and a parabola.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trl.kernels.chunked_logprob import TOKEN_CHUNK_SIZE

from trl_ext.fold import CheckpointLevel, MicroBatch, Scorer
from trl_ext.images import Vision
from trl_ext.memory.flops import count_flops
from trl_ext.memory.stages import Stage, Stages
from trl_ext.memory.weightless import faked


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
            stand_in = stages.stand_in(stage)
            stood_in = [parts[stand_in]] if stand_in else []
            alive[stage] = np.concatenate([before, own, *stood_in], 1).cumsum(1)
            before = alive[stage][:, -1:]
        return alive


@dataclass(frozen=True)
class Activations:
    """The bytes that a micro-batch has alive, at each moment of its forward and backward pass."""

    fixed: np.ndarray
    per_token: np.ndarray
    per_scored: np.ndarray  # for each position of the LM head's tile
    per_pair: np.ndarray  # of tokens in one row
    gradient_share: np.ndarray  # of the weights' gradients, that exist by then in an optimizer step's first micro-batch
    tile: int
    largest_gradient: int  # a later micro-batch has this twice, until it is added to the sum
    width: int = sys.maxsize  # the most tokens in one row

    @classmethod
    def through(
        cls, sizes: tuple[int, ...], traces: list[dict[Stage, np.ndarray]], tile: int, largest_gradient: int
    ) -> "Activations":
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

    def with_images(self, kept: float, passing: float, at_once: int) -> "Activations":
        """Add what the vision tower takes per token, as if all tokens were of images. It encodes `at_once` of them."""
        return replace(self, per_token=self.per_token + kept, fixed=self.fixed + passing * at_once)

    def peak(self, tokens: int, gradients: float, *, is_alone: bool = False) -> int:
        """Return the most that is alive at once, with the `gradients`. A lone micro-batch makes those as it goes."""
        activations = self.fixed + self.per_token * tokens + self.per_scored * min(tokens, self.tile)
        activations += self.per_pair * tokens * min(tokens, self.width)
        if is_alone:
            return int((activations + self.gradient_share * gradients).max())
        return int(activations.max() + gradients + self.largest_gradient)


class Untraceable(ValueError):
    """The model's code depends on values, which a weightless model doesn't have."""


class Tracer:
    """Runs small training micro-batches through a model that isn't sharded, and measures them."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self.stages = Stages(scorer.backbone, scorer.layers, skips_repeats=scorer.is_weightless)

    def activations(self, level: CheckpointLevel, device_type: str, *, as_stock: bool = False) -> Activations:
        """`as_stock` traces TRL's LM head and PEFT's layers in place of ours."""
        scorer, config = self.scorer, self.scorer.model.config.get_text_config()
        unit = chunk_of_recurrence(scorer.model) if scorer.has_recurrence else 32
        sizes = (unit, 2 * unit, 3 * unit) if config._attn_implementation == "eager" else (unit, 2 * unit)
        # Two sequences share a token, so that attention gathers its keys.
        sequences = 2 if scorer.strategy.folds and not scorer.strategy.recurrence else 1
        uses_own_head = scorer.uses_own_head(as_stock=as_stock)

        def run(tokens: int) -> None:
            scorer.run_trial(MicroBatch.synthetic(tokens, sequences), tokens if uses_own_head else None)

        tile = scorer.tile_on(device_type) if uses_own_head else TOKEN_CHUNK_SIZE
        with self._trial(level, as_stock=as_stock):
            return _measure(run, sizes, scorer.model, self.stages, tile)

    def vision_tower(self, level: CheckpointLevel, vision: Vision, largest: int) -> tuple[float, float]:
        """Return what the tower keeps for the backward pass, and what more it takes for a while, per token."""
        trials = sorted(vision.trial_images(), key=lambda trial: len(trial[1]))
        image, ids = next((trial for trial in reversed(trials) if len(trial[1]) <= largest), trials[0])
        inputs = vision.pixel_inputs(ids, [[image]])
        with self._trial(level, as_stock=False):
            kept, peak = _measure_encoder(lambda: self.scorer.encode_image(inputs), self.scorer.model)
        return kept / len(ids), (peak - kept) / len(ids)

    def flops(self, level: CheckpointLevel, tokens: int, trained_share: float) -> int:
        """Count the FLOPs of training on one sequence. It leaves gradients, so it is for a weightless model."""
        part = MicroBatch.synthetic(tokens, trained_share=trained_share if self.scorer.strategy.selects else 1)
        tile = tokens if self.scorer.uses_own_head(as_stock=False) else None
        with self._trial(level, as_stock=False):
            return count_flops(lambda: self.scorer.run_trial(part, tile), self.stages)

    @contextmanager
    def _trial(self, level: CheckpointLevel, *, as_stock: bool) -> Iterator[None]:
        scorer = self.scorer
        tensors = faked(scorer.model) if scorer.is_weightless else nullcontext()
        try:
            with tensors, scorer.training_trial(level, as_stock=as_stock):
                yield
        except Exception as error:
            if not scorer.is_weightless:
                raise
            raise Untraceable(f"it can't be traced without its weights ({error!r:.120})") from error


def chunk_of_recurrence(model: nn.Module) -> int:
    """Return the tokens to a multiple of which recurrent layers pad a sequence."""
    options = vars(model.config.get_text_config())
    chunks = [n for name, n in options.items() if name.endswith("chunk_size") and isinstance(n, int)]
    return max([64, *(n for n in chunks if n <= 1024)])


def _measure(
    run: Callable[[int], None], sizes: tuple[int, ...], model: nn.Module, stages: Stages, tile: int
) -> Activations:
    """`run(tokens)` makes a forward and a backward pass. The model's gradients are left as they were."""
    traces = []
    with _gradients_restored(model) as weights:
        for tokens in sizes:
            model.zero_grad()
            with Allocations() as allocations, stages.announced(allocations.begin):
                run(tokens)
            traces.append(allocations.alive_in(stages, [weight.grad for weight in weights if weight.grad is not None]))
    largest = max((weight.numel() * weight.element_size() for weight in weights), default=0)
    return Activations.through(sizes, traces, tile, largest)


def _measure_encoder(encode: Callable[[], list[Tensor]], model: nn.Module) -> tuple[int, int]:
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

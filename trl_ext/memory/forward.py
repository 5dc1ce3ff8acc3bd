"""What a forward pass without gradients allocates, measured on small batches and extended to any size."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from trl.kernels.chunked_logprob import TOKEN_CHUNK_SIZE

from trl_ext.core import ModelInputs, untouched
from trl_ext.fold import Scorer, layers_in, recurrent_layers
from trl_ext.memory.plan import MARGIN
from trl_ext.memory.stages import Stage
from trl_ext.memory.trace import Activations, Allocations, chunk_of_recurrence

TRIAL_ROWS = 2


@dataclass(frozen=True)
class Footprint:
    lines: Activations

    def needed(self, rows: int, width: int, context: int | None = None) -> int:
        """Return the room for `rows` of `width` tokens, each of which attends to `context` tokens."""
        lines, tokens = self.lines, rows * width
        alive = lines.fixed + lines.per_token * tokens + lines.per_scored * min(tokens, lines.tile)
        alive += lines.per_pair * TRIAL_ROWS * tokens * (context or width)
        return int(alive.max() / (1 - MARGIN))


def trial_batch(width: int, device: torch.device) -> ModelInputs:
    """One row is padded, so that attention builds its mask."""
    ids = torch.randint(50, (TRIAL_ROWS, width), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, 0] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def footprints(model: nn.Module, run: Callable[[ModelInputs], object], tile: int = sys.maxsize) -> list[Footprint]:
    """Measure each pass through the layers that `run` makes. The LM head scores `tile` positions at a time."""
    unit = chunk_of_recurrence(model) if recurrent_layers(model) else 16
    widths = [unit, 2 * unit, 3 * unit]
    with untouched(model, model.device):
        run(trial_batch(widths[0], model.device))  # which fills any cache that later calls find
        traces = [_trace(model, partial(run, trial_batch(width, model.device))) for width in widths]
    sizes = tuple(TRIAL_ROWS * width for width in widths)
    return [Footprint(Activations.through(sizes, list(same), tile, 0)) for same in zip(*traces, strict=True)]


def scoring_footprint(scorer: Scorer) -> Footprint:
    """Measure the loss of a whole batch by TRL's LM head."""

    def run(batch: ModelInputs) -> None:
        scorer.score_a_trial(batch | {"labels": batch["input_ids"]})

    return footprints(scorer.model, run, TOKEN_CHUNK_SIZE)[0]


def _trace(model: nn.Module, run: Callable[[], object]) -> list[dict[Stage, np.ndarray]]:
    """Return for each pass what was alive at each moment, layer by layer."""
    calls: Counter[nn.Module] = Counter()
    ends: list[tuple[int, int]] = []  # of each layer's call: its pass, and its place among the allocations

    def after(layer: nn.Module, *_: object) -> None:
        ends.append((calls[layer], len(allocations.changes)))
        calls[layer] += 1

    with ExitStack() as hooks, Allocations() as allocations:
        for layer in layers_in(model):
            hooks.enter_context(layer.register_forward_hook(after))
        run()
    alive = np.cumsum([[0, *allocations.changes], [0] * (len(allocations.changes) + 1)], 1)
    passes: list[dict[Stage, np.ndarray]] = [{} for _ in range(max(calls.values(), default=1))]
    start = 0
    for index, (number, end) in enumerate(ends):
        passes[number][Stage("forward", index)] = alive[:, start : end + 1]
        start = end
    passes[-1][Stage("head", 0)] = alive[:, start:]
    return passes

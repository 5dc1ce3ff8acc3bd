"""How many tokens fit in a micro-batch, at each level of gradient checkpointing.

Smaller micro-batches come first. Layers are checkpointed only for a sequence that doesn't fit by itself.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from trl_ext.core import in_units
from trl_ext.errors import ModelError
from trl_ext.fold import AS_CONFIGURED, CheckpointLevel
from trl_ext.memory.device import is_out_of_memory
from trl_ext.memory.trace import Activations
from trl_ext.memory.workload import Workload

MOST_TOKENS = 1 << 24
MARGIN = 0.08  # of the room for activations, for the allocator's gaps and for what kernels allocate inside
_SHRINKS_TO = 0.75


def drift_of(runtime: int) -> int:
    """Return by how much another process's runtime may exceed this one's. What we suggest leaves that much to spare."""
    return runtime // 4


def limit_to_suggest(needed: int, runtime: int) -> str:
    return f"{-(-(needed + drift_of(runtime)) >> 20)}MiB"


def most_that_fits(needed: Callable[[int], int], room: int) -> int:
    return max(bisect_right(range(MOST_TOKENS), room, key=needed) - 1, 0)


class Need(NamedTuple):
    """The bytes that work outside the optimizer step takes, beside what the process holds."""

    size: int
    what: str
    fix: str

    def refusal(self, held: int, limit: int, enough: int, runtime: int) -> str:
        """`enough` holds all of the command's work, lest the next stage refuse the limit that this one suggests."""
        return (
            f"{self.what} needs {in_units(self.size)} beside the {in_units(held)} in use, and there are "
            f"{in_units(limit)} in all. Fix: {self.fix}; memory_limit={limit_to_suggest(enough, runtime)}, if the "
            "device has that."
        )


NO_NEED = Need(0, "", "")


@dataclass(frozen=True)
class Budget:
    """The bytes of one process that don't depend on the micro-batch."""

    limit: int
    weights: int
    gradients: int
    optimizer: int
    runtime: int  # the libraries, the data, the device's context, DDP's buckets

    @property
    def held(self) -> int:
        return self.weights + self.optimizer + self.runtime

    def needed(self, activations: Activations, tokens: int) -> int:
        """Return the least limit under which a micro-batch of this size is planned."""
        own = activations.peak(tokens, self.gradients) - self.gradients
        return self.held + self.gradients + int(own / (1 - MARGIN))

    def capacity(self, activations: Activations) -> int:
        return most_that_fits(partial(self.needed, activations), self.limit)

    def parts(self, total: int) -> dict[str, int]:
        parts = {name: getattr(self, name) for name in ("weights", "gradients", "optimizer", "runtime")}
        return parts | {"activations": total - sum(parts.values())}


@dataclass
class MemoryPlan:
    """`capacities` has the largest micro-batch for each level. A level is traced once a sequence needs it."""

    budget: Budget
    levels: Sequence[CheckpointLevel]
    activations: Callable[[CheckpointLevel], Activations]
    workload: Workload
    can_split: bool  # False if each batch is computed whole, as in TRL
    stored: dict[CheckpointLevel, int] = field(default_factory=dict)  # the capacities of the run that is resumed
    capacities: dict[CheckpointLevel, int] = field(default_factory=dict)
    evaluation: Need = NO_NEED

    @property
    def least_tokens(self) -> int:
        """Return the tokens that must fit in one micro-batch."""
        return self.workload.longest_sequence if self.can_split else self.workload.batch_tokens

    def capacity(self, level: CheckpointLevel) -> int:
        if level not in self.capacities:
            tokens = self.budget.capacity(self.activations(level))
            # Reuse the checkpoint's micro-batch sizes, so that dropout masks match. What is free varies a little.
            if level in self.stored and self.stored[level] * (1 - MARGIN) <= tokens:
                tokens = self.stored[level]
            self.capacities[level] = tokens
        return self.capacities[level]

    def fits(self, tokens: int) -> bool:
        """Trace further levels until one takes a micro-batch of this size. Return whether one does."""
        is_hopeless = self.budget.held + self.budget.gradients > self.budget.limit
        try:
            return any(self.capacity(level) >= tokens for level in (self.levels[-1:] if is_hopeless else self.levels))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False  # not even the small trial that traces a further level

    def require(self, tokens: int) -> None:
        if not self.fits(tokens):
            raise ModelError(self.refusal(tokens))

    def obstacle(self) -> str | None:
        """Say why the run can't keep to the limit, if it can't. For a stream, that rests on a guess at its lengths."""
        if not (self.can_split or self.workload.is_known):
            return "memory_limit can't be kept, as these batches can't be split, and their size isn't known. Unset it."
        return self.eval_obstacle() if self.fits(self.least_tokens) else self.refusal(self.least_tokens)

    def eval_obstacle(self) -> str | None:
        budget = self.budget
        if not self.evaluation.size or (needed := budget.held + self.evaluation.size) <= budget.limit:
            return None
        return self.evaluation.refusal(budget.held, budget.limit, needed, budget.runtime)

    def enough_for(self, tokens: int) -> str:
        """Return a `memory_limit` that the run accepts, evaluation included."""
        needed = max(self.needed(tokens), self.budget.held + self.evaluation.size)
        return limit_to_suggest(needed, self.budget.runtime)

    def most_to_suggest(self) -> int:
        """Return the most tokens that fit in another process too, at the levels that are traced."""
        budget = replace(self.budget, limit=self.budget.limit - drift_of(self.budget.runtime))
        return max(min(tokens, budget.capacity(self.activations(level))) for level, tokens in self.capacities.items())

    def level_for(self, size: int) -> CheckpointLevel:
        return next((level for level, tokens in self.capacities.items() if size <= tokens), self.levels[-1])

    def shrink(self, size: int, longest: int) -> None:
        """Learn that a micro-batch of this size, with a sequence of `longest` tokens, ran out of memory."""
        smaller = int(size * _SHRINKS_TO)
        if longest < size:
            smaller = max(smaller, longest)
        for level in self.levels[: self.levels.index(self.level_for(size)) + 1]:
            self.capacities[level] = min(self.capacities[level], smaller)

    def needed(self, tokens: int) -> int:
        return min(self.budget.needed(self.activations(level), tokens) for level in self.capacities)

    def refusal(self, tokens: int) -> str:
        budget, needed = self.budget, self.needed(tokens)
        split = ", ".join(f"{name} {in_units(size)}" for name, size in budget.parts(needed).items() if size)
        outcome = f"needs {in_units(needed)} ({split}), and there are {in_units(budget.limit)}"
        if needed <= budget.limit:
            outcome = f"ran out of memory, though it was planned at {in_units(needed)} of {in_units(budget.limit)}"
        fixes = []
        if (most := self.most_to_suggest()) >= 64:
            fixes.append(f"max_length={most // 64 * 64} would fit" + ("" if self.can_split else " in a batch of 1"))
        if not self.can_split:
            fixes.append("lower the batch size, and raise gradient_accumulation_steps")
        elif self.levels[-1] == AS_CONFIGURED:
            fixes.append("unset activation_checkpointing, so that layers are checkpointed as needed")
        if needed > budget.limit:
            fixes.append(f"memory_limit={self.enough_for(tokens)}, if the device has that")
        fixes.append("if the run lacks them, LoRA, load_in_4bit or sharding over GPUs would make room")
        what = "The longest example" if self.can_split else "A batch, which this run computes whole,"
        return f"{what} has {tokens:,} tokens. With {self.levels[-1]} it {outcome}. Fix: {'; '.join(fixes)}."

    def line(self, most_tokens: int, device_type: str) -> str:
        """Describe a plan that fits."""
        first, last = self.levels[0], self.level_for(self.least_tokens)
        size = min(self.capacities[last], most_tokens)
        peak = self.budget.held + self.activations(last).peak(size, self.budget.gradients)
        peak = max(peak, self.budget.held + self.evaluation.size)
        levels = str(first) if last == first else f"{last} for those over {self.capacities[first]:,}"
        usage = f"at most {in_units(peak)} of {in_units(self.budget.limit)}"
        if device_type == "mps":  # whose attention takes memory by the square of a length in its backward pass
            usage = "its peak isn't known on MPS"
        return f"Memory: micro-batches of up to {size:,} tokens, {levels}; {usage}"

    def to_list(self) -> list[list[int | None]]:
        return [[*level, tokens] for level, tokens in self.capacities.items()]

"""Choose the passes of an update: smaller ones first, and recomputing only for what doesn't fit alone."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from trl_ext.core import in_units
from trl_ext.errors import ModelError
from trl_ext.fold.memory.device import is_out_of_memory
from trl_ext.fold.memory.recompute import Recompute
from trl_ext.fold.memory.trace import PassMemory
from trl_ext.fold.passes import Cut, Documents, cut

MOST_TOKENS = 1 << 24
MARGIN = 0.08  # of a pass's room, for the allocator's gaps and for what kernels allocate inside
_SHRINKS_TO = 0.75


@dataclass(frozen=True)
class Budget:
    """The bytes of one process that don't depend on the pass."""

    limit: int
    weights: int
    gradients: int
    optimizer: int
    runtime: int  # the libraries, the data, the device's context

    @property
    def held(self) -> int:
        return self.weights + self.optimizer + self.runtime

    def needed(self, memory: PassMemory, tokens: int) -> int:
        """Return the least limit under which a pass is planned."""
        activations = memory.peak(tokens, self.gradients) - self.gradients
        return self.held + self.gradients + int(activations / (1 - MARGIN))

    def capacity(self, memory: PassMemory) -> int:
        return max(bisect_right(range(MOST_TOKENS), self.limit, key=lambda n: self.needed(memory, n)) - 1, 0)


@dataclass(frozen=True)
class Cutting:
    """What makes one cut better than another, besides memory."""

    enough: int  # tokens that keep the device busy. A larger pass would take more memory and be no faster.
    overhead: int  # of a pass, in tokens
    has_recurrence: bool = False

    @classmethod
    def on(cls, device_type: str, *, has_recurrence: bool) -> "Cutting":
        return cls(*((1024, 64) if device_type == "cpu" else (16384, 512)), has_recurrence)

    def largest(self, longest: int) -> int:
        """Twice the longest document, so that a long prefix is never most of a pass."""
        return max(self.enough, 2 * longest)

    def extra(self, lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Return the memory, in tokens, that each document's shared prefix takes again.

        A recurrent layer computes it again. Attention copies its keys and values, once for a block of short runs.
        """
        runs = lengths - shared
        return shared * (runs > 0) if self.has_recurrence else 0.2 * shared * np.minimum(runs / 96, 1)

    def size_of(self, documents: Documents) -> int:
        """Return the size of one pass over all the documents."""
        lengths, shared = documents.lengths, documents.shared
        return int((lengths - shared).sum() + self.extra(lengths, shared).sum()) + 1

    def cuts(self, documents: Documents, capacities: dict[Recompute, int]) -> list[Cut]:
        def cost(tokens: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            slowdown = np.select(
                [sizes <= n for n in capacities.values()], [how.slowdown for how in capacities], np.inf
            )
            return np.where(tokens <= largest, tokens * slowdown + self.overhead, np.inf)

        largest = self.largest(documents.longest)
        return cut(documents.lengths, documents.shared, self.extra(documents.lengths, documents.shared), cost)


class MemoryPlan:
    """`capacities` has the largest pass for each way of recomputing. A way is measured once a document needs it."""

    def __init__(
        self,
        budget: Budget,
        ladder: Sequence[Recompute],
        measure: Callable[[Recompute], PassMemory],
        settle: Callable[[Recompute, int], int] = lambda how, tokens: tokens,
    ) -> None:
        """`settle` may put another figure in the place of a measured capacity."""
        self.budget, self.ladder, self.memory, self._settle = budget, ladder, cache(measure), settle
        self.capacities: dict[Recompute, int] = {}

    def add(self, how: Recompute) -> int:
        if how not in self.capacities:
            self.capacities[how] = self._settle(how, self.budget.capacity(self.memory(how)))
        return self.capacities[how]

    def reach(self, tokens: int) -> bool:
        """Measure further ways until one takes a pass of this size. Return whether one does."""
        is_hopeless = self.budget.held + self.budget.gradients > self.budget.limit
        return any(self.add(how) >= tokens for how in self.ladder[-1 if is_hopeless else 0 :])

    def require(self, tokens: int) -> None:
        try:
            fits = self.reach(tokens)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            fits = False  # not even the small pass that measures a further way
        if not fits:
            raise ModelError(self.refusal(tokens))

    def way_for(self, size: int) -> Recompute:
        return next((how for how, tokens in self.capacities.items() if size <= tokens), self.ladder[-1])

    def shrink(self, size: int, longest: int) -> None:
        """Learn that a pass of this size, with a document of `longest` tokens, ran out of memory."""
        failed, smaller = self.way_for(size), int(size * _SHRINKS_TO)
        for how in self.ladder[: self.ladder.index(failed) + 1]:
            self.capacities[how] = min(self.capacities[how], max(smaller, longest) if longest < size else smaller)

    def needed(self, tokens: int) -> int:
        return min(self.budget.needed(self.memory(how), tokens) for how in self.capacities)

    def refusal(self, tokens: int, what: str = "The longest example") -> str:
        budget, needed, most = self.budget, self.needed(tokens), max(self.capacities.values())
        parts = {name: value for name, value in vars(replace(budget, limit=0)).items() if value}
        parts["activations"] = needed - sum(parts.values())
        split = ", ".join(f"{name} {in_units(value)}" for name, value in parts.items())
        outcome = f"needs {in_units(needed)} ({split}), and there are {in_units(budget.limit)}"
        if needed <= budget.limit:
            outcome = f"ran out of memory, though it was planned at {in_units(needed)} of {in_units(budget.limit)}"
        fixes = [f"max_length={most // 64 * 64} would fit"] if most >= 64 else []
        if self.ladder[-1].quarters is None:
            fixes.append("unset activation_checkpointing, so that what doesn't fit is recomputed")
        if needed > budget.limit:
            fixes.append(f"memory_limit={-(-needed >> 20)}MiB, if the device has that")
        fixes.append("if the run lacks them, LoRA, load_in_4bit or sharding over GPUs would make room")
        return f"{what} has {tokens:,} tokens. With {self.ladder[-1]} it {outcome}. Fix: {'; '.join(fixes)}."

    def line(self, longest: int, most_tokens: int) -> str:
        """Describe the plan, whose ways must reach `longest`."""
        first, last = self.ladder[0], self.way_for(longest)
        size = min(self.capacities[last], most_tokens)
        peak = self.budget.held + self.memory(last).peak(size, self.budget.gradients)
        ways = str(first) if last == first else f"{last} where a pass exceeds {self.capacities[first]:,}"
        usage = f"at most {in_units(peak)} of {in_units(self.budget.limit)}"
        return f"Memory: passes of up to {size:,} tokens, {ways}; {usage}"

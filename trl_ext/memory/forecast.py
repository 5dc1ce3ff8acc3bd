"""Predict a run's memory and time without its weights, and find what would fit if it doesn't."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
import trl
from peft import LoraConfig

from trl_ext.core import Hardware, Row, Tokenizer, in_units
from trl_ext.fold import Scorer, Splitter, takes_our_step
from trl_ext.memory.device import limit_of, total_memory
from trl_ext.memory.estimate import budget_for, estimate_memory, predicted_runtime
from trl_ext.memory.plan import MemoryPlan, drift_of
from trl_ext.memory.trace import Tracer, Untraceable
from trl_ext.memory.weightless import ModelShape
from trl_ext.memory.workload import Workload, distinct_share, sequence_lengths
from trl_ext.model import fit_adapter
from trl_ext.prepare import Prepared

_USUAL_LORA = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
_TFLOPS = {"cuda": 100.0, "cpu": 0.1}


@dataclass(frozen=True)
class MemoryEstimate:
    """What one process will need."""

    fits: bool
    peak_bytes: int
    limit_bytes: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    runtime_bytes: int
    activations_bytes: int
    lacks_images: bool
    device: str
    mixed_precision: bool
    splits_batches: bool  # False if each batch goes whole through TRL's own step
    micro_batch_tokens: int
    checkpointing: str
    would_fit: list[str]
    flops: int | None  # of the whole run. A stream's aren't known.
    tflops: float
    hours: float | None

    def lines(self) -> Iterator[str]:
        device = "a GPU" if self.device == "cuda" else "a CPU (--bf16 true asks about a GPU)"
        verdict = "fits" if self.fits else "does not fit"
        usage = f"{in_units(self.peak_bytes)} of {in_units(self.limit_bytes)}"
        yield f"Memory, predicted for {device}: {verdict}, with {usage}"
        names = ("weights", "gradients", "optimizer", "activations", "runtime")
        yield "  " + ", ".join(f"{name} {in_units(getattr(self, f'{name}_bytes'))}" for name in names)
        unit = "Micro-batches" if self.splits_batches else "Whole batches, as in TRL,"
        yield f"  {unit} of up to {self.micro_batch_tokens:,} tokens, {self.checkpointing}"
        for change in self.would_fit:
            yield f"  Would fit: {change}"
        if self.lacks_images:
            yield "  That lacks the vision tower's activations, which `train` measures before step 1."
        if self.flops:
            yield f"  Work: {self.flops:.2g} FLOPs, or {self.hours:.2g} hours at {self.tflops:g} TFLOP/s a process"

    def __str__(self) -> str:
        return "\n".join(self.lines())


class Forecast:
    """The limit is `memory_limit`, or else the device's whole memory."""

    def __init__(
        self,
        shape: ModelShape,
        tokenizer: Tokenizer,
        prepared: Prepared,
        args: trl.SFTConfig,
        hardware: Hardware,
        workload: Workload,
    ) -> None:
        self.shape, self.prepared, self.args, self.hardware = shape, prepared, args, hardware
        self.workload = workload
        self.limit = limit_of(args) or total_memory(hardware)

        @cache
        def scorer(shape: ModelShape, hardware: Hardware) -> Scorer:
            return shape.scorer(tokenizer, args, hardware)

        self._scorer = scorer

    def _plan(self, shape: ModelShape, hardware: Hardware, like: MemoryPlan | None = None) -> MemoryPlan:
        """Return a plan that has traced nothing yet. One `like` it, on other processes, lends its traces."""
        scorer = self._scorer(shape, replace(hardware, processes=1))
        wrapper = scorer.model if hardware.is_sharded else None
        can_split = takes_our_step(self.args, hardware, scorer, wrapper=wrapper, vision=self.workload.vision)
        budget = budget_for(scorer.model, self.args, hardware, shape.bits)
        budget = replace(budget, limit=self.limit, runtime=predicted_runtime(budget, hardware))
        if like:
            return replace(like, budget=budget, capacities={})
        return estimate_memory(scorer, budget, self.workload, self.args, hardware, can_split=can_split)

    def _traced(self, shape: ModelShape, hardware: Hardware) -> MemoryPlan:
        plan = self._plan(shape, hardware)
        if hardware.device_type != "cpu":
            return plan
        plan.activations(plan.levels[0])  # which loads libraries that a run on a CPU holds too
        return self._plan(shape, hardware, like=plan)

    def fits_in(self, dtype: str, *, sharded: bool = False) -> bool:
        """Whether the run fits with its weights loaded in `dtype`, and if it were `sharded` over its processes."""
        hardware = replace(self.hardware, zero_stage=3) if sharded else self.hardware
        shape = replace(self.shape, dtype=getattr(torch, dtype))
        budget = self._plan(shape, hardware).budget
        fixed = budget.held + budget.gradients
        # Tracing takes seconds. It is skipped where there is room for a copy of the weights for each 1,000 tokens.
        if fixed + budget.weights * (1 + self.workload.longest_sequence / 1000) < self.limit / 2:
            return True
        if fixed > self.limit:
            return False
        with suppress(Untraceable):
            return _fits_with_drift(self._traced(shape, hardware))
        return fixed < 0.8 * self.limit  # the run measures the real model before step 1

    def estimate(self, tflops: float | None = None) -> MemoryEstimate:
        """`tflops` is the speed of one process, for the hours."""
        if self.hardware.device_type == "mps":
            raise Untraceable("on MPS, attention's backward pass takes more memory than a trace shows")
        plan, device = self._traced(self.shape, self.hardware), self.hardware.device_type
        fits, tokens = plan.fits(plan.least_tokens), plan.least_tokens
        level = plan.level_for(tokens)
        if fits and plan.can_split:
            largest = Splitter.on(device, has_recurrence=False).largest(tokens)
            tokens = min(plan.capacities[level], largest, self.workload.step_tokens)
        peak = plan.needed(tokens)
        if fits:
            is_alone = self.workload.step_tokens <= tokens
            peak = plan.budget.held + plan.activations(level).peak(tokens, plan.budget.gradients, is_alone=is_alone)
        flops, tflops = self._flops(plan), tflops or _TFLOPS[device]
        parts: Row = {f"{name}_bytes": size for name, size in plan.budget.parts(peak).items()}
        return MemoryEstimate(
            fits=plan.obstacle() is None,
            peak_bytes=peak,
            limit_bytes=self.limit,
            **parts,
            lacks_images=bool(self.workload.vision),
            device=device,
            mixed_precision=self.hardware.is_mixed_precision,
            splits_batches=plan.can_split,
            micro_batch_tokens=tokens,
            checkpointing=str(level),
            would_fit=[] if fits else list(self._what_would_fit(plan)),
            flops=flops,
            tflops=tflops,
            hours=flops and flops / (tflops * 1e12 * 3600 * self.hardware.processes),
        )

    def _what_would_fit(self, plan: MemoryPlan) -> Iterator[str]:
        most = plan.most_to_suggest()
        if not plan.can_split and (rows := most // self.workload.longest_row):
            yield f"--per_device_train_batch_size {rows}, with more gradient_accumulation_steps"
        elif most >= 64:
            yield f"--max_length {most // 64 * 64}" + ("" if plan.can_split else " at a batch size of 1")

        others, flags = {}, []
        with_lora = self.shape
        if not self.shape.adapter:
            model = self.shape.on_meta_device(self.shape.dtype)
            fitted = fit_adapter(_USUAL_LORA, model, has_images=bool(self.workload.vision))
            with_lora = replace(self.shape, adapter=fitted.adapter)
            flags.append("--use_peft --lora_target_modules all-linear")
            others[flags[0]] = with_lora
        if not self.shape.bits and not self.hardware.is_sharded:
            others[" ".join([*flags, "--load_in_4bit"])] = replace(with_lora, bits=4)
        for change, shape in others.items():
            other = self._plan(shape, self.hardware)
            if _fits_with_drift(other):
                yield f"{change} ({in_units(_least_needed(other))})"
            elif other.can_split and other.capacity(other.levels[-1]) and (tokens := other.most_to_suggest()) >= 64:
                yield f"{change} --max_length {tokens // 64 * 64}"

        yield f"--memory_limit {plan.enough_for(plan.least_tokens)}, if the device has that"
        sharded, unquantized = None, replace(self.shape, bits=None)  # FSDP2 leaves quantized weights whole
        for processes in (2**n for n in range(1, 8) if 2**n >= self.hardware.processes):
            sharded = self._plan(unquantized, replace(self.hardware, zero_stage=3, processes=processes), like=sharded)
            if _fits_with_drift(sharded):
                how = ", unquantized" if self.shape.bits else ""
                yield f"FSDP or ZeRO-3 over {processes} GPUs{how} ({in_units(_least_needed(sharded))} on each)"
                return

    def _flops(self, plan: MemoryPlan) -> int | None:
        args, report = self.args, self.prepared.report
        if not report.steps_per_epoch:
            return None
        scorer = self._scorer(self.shape, replace(self.hardware, processes=1))
        # Attention costs by the length of a token's sequence, and a recurrent layer's loops are slow to trace.
        lengths = sequence_lengths(self.prepared.dataset)
        longest = 256 if scorer.has_recurrence else self.workload.longest_sequence
        typical = min(round(np.average(lengths, weights=lengths)), longest) + 1
        tokens = report.tokens * (distinct_share(self.prepared, args) if plan.can_split else 1)
        trained_share = min(report.trained_tokens / tokens, 1)
        per_token = Tracer(scorer).flops(plan.level_for(typical), typical, trained_share) / typical
        epochs = args.max_steps / report.steps_per_epoch if args.max_steps > 0 else args.num_train_epochs
        return round(per_token * tokens * epochs)


def _fits_with_drift(plan: MemoryPlan) -> bool:
    """What we choose or suggest must also pass the trainer's check, which measures another process."""
    return _least_needed(plan) + drift_of(plan.budget.runtime) <= plan.budget.limit


def _least_needed(plan: MemoryPlan) -> int:
    return plan.budget.needed(plan.activations(plan.levels[-1]), plan.least_tokens)

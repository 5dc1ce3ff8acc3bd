"""Our optimizer step: the sequences of all its batches as one prefix tree, computed in micro-batches that fit."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import TrainerCallback, TrainingArguments

from trl_ext.answering import losses_of_answers
from trl_ext.core import (
    IGNORE,
    Hardware,
    ModelInputs,
    Row,
    failing_together,
    from_every_rank,
    is_distributed,
    on_any_rank,
    untouched,
)
from trl_ext.errors import ModelError, warn
from trl_ext.fold import (
    AS_CONFIGURED,
    CheckpointLevel,
    Cut,
    Scorer,
    Sequences,
    SoftBatch,
    SoftTargets,
    Splitter,
    TokenScores,
)
from trl_ext.memory import MOST_TOKENS, MemoryPlan, is_out_of_memory
from trl_ext.training.balancing import Work, balanced
from trl_ext.training.gradients import average_gradients

T = TypeVar("T")
Schedule = list[tuple[Cut, CheckpointLevel]]  # the micro-batches of a step, in their order


class Scored(NamedTuple):
    loss: Tensor
    scores: list[TokenScores]  # of each batch
    metrics: np.ndarray  # for each batch, over all ranks: its mean entropy, its accuracy and its tokens
    replay_loss: float  # this rank's weighted KL divergence, which has its gradients and is no part of `loss`
    answers: list[tuple[int, float]]  # in training, the key and the mean loss of each answer of all ranks


class BatchBuffer(TrainerCallback):
    """Buffers the batches that reach `training_step` until the optimizer step's last one arrives."""

    def __init__(self) -> None:
        self.expect(0)

    def expect(self, count: int) -> None:
        self._batches: list[ModelInputs] = []
        self.expected, self._added = count, 0

    def add(self, batch: ModelInputs) -> list[ModelInputs]:
        """Return the batches that are now due."""
        self._batches.append(batch)
        self._added += 1
        if self._added < self.expected:
            return []
        due, self._batches = self._batches, []
        return due

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        if self._added not in (0, self.expected) and self.expected > 1:
            raise ValueError(
                f"An optimizer step of {self.expected} batches called the trainer's training_step {self._added} times. "
                "To have each call compute its batch at once, override compute_loss too, or set share_prefixes=False."
            )


class _OutOfMemory(Exception):
    def __init__(self, cut: Cut) -> None:
        self.cut = cut


class OptimizerStep:
    """Computes the loss of several batches, and in training its gradients. Every rank must make each call."""

    def __init__(
        self,
        scorer: Scorer,
        accelerator: Accelerator,
        around_forward: Callable[[], AbstractContextManager[object]],
        plan: MemoryPlan | None = None,
        most_tokens: int = MOST_TOKENS,
    ) -> None:
        self.scorer, self.accelerator, self.plan = scorer, accelerator, plan
        self.hardware = Hardware.of(accelerator)
        self.splitter = Splitter.on(scorer.device.type, has_recurrence=scorer.has_recurrence)
        self._around_forward = around_forward
        self._capacities_of_ranks = from_every_rank(self._capacities())
        self._most_unplanned = most_tokens  # lowered by running out of memory

    def _capacities(self) -> list[list[int | None]]:
        return self.plan.to_list() if self.plan else []

    def stored_plan(self) -> Row:
        """Return what `stored_capacities` reads from a checkpoint."""
        return {"capacities": self._capacities_of_ranks}

    def score(
        self,
        model: nn.Module,
        batches: Sequence[ModelInputs],
        weights: Sequence[Tensor],
        replayed: SoftBatch | None = None,
    ) -> Scored | None:
        """The loss is `sum(weight * nll)`. Return None, having done nothing, if any rank's batches aren't plain."""
        all_batches = [*batches, replayed.inputs] if replayed else batches
        all_weights = [*weights, replayed.weights] if replayed else weights
        sequences = Sequences.of(all_batches)
        if on_any_rank(sequences is None) or sequences is None:
            return None
        flat_weights = np.concatenate([nn.functional.pad(part.cpu(), (0, 1)).numpy().ravel() for part in all_weights])
        work = Work(sequences, flat_weights, replayed.targets if replayed else None)
        compute = partial(self._compute, model, all_batches)
        values = balanced(work, compute) if torch.is_grad_enabled() and is_distributed() else compute(work)
        own = sum(batch["labels"].numel() for batch in batches)
        loss = torch.full((), -float(values[0, :own] @ flat_weights[:own]), device=self.accelerator.device)
        scores, sums = self._by_batch(values[:, :own], batches)
        answers = losses_of_answers(sequences, values[0, :own]) if torch.is_grad_enabled() else []
        all_sums, capacities, all_answers = zip(*from_every_rank((sums, self._capacities(), answers)), strict=True)
        self._capacities_of_ranks = list(capacities)
        entropy, correct, labels, tokens = np.sum(all_sums, 0).T
        metrics = np.stack([entropy / labels.clip(1), correct / labels.clip(1), tokens], 1)
        return Scored(loss, scores, metrics, -float(values[0, own:] @ flat_weights[own:]), list(chain(*all_answers)))

    def _compute(self, model: nn.Module, batches: Sequence[ModelInputs], work: Work) -> np.ndarray:
        if self.hardware.is_sharded:
            return self._run_in_lockstep(model, work, batches)
        # No micro-batch waits for another rank, so each rank can repeat its own.
        has_gradients = any(weight.grad is not None for weight in self.scorer.model.parameters())
        undo = _refuse_to_repeat if has_gradients else self.scorer.model.zero_grad
        with failing_together():
            values = self._run_until_it_fits(work, batches, undo)
        if torch.is_grad_enabled() and is_distributed():
            average_gradients(self.scorer.model)
        return values

    def _by_batch(
        self, values: np.ndarray, batches: Sequence[ModelInputs]
    ) -> tuple[list[TokenScores], list[list[float]]]:
        scores, sums = [], []
        parts = torch.from_numpy(values).split([batch["labels"].numel() for batch in batches], 1)
        for part, batch in zip(parts, batches, strict=True):
            log_probs, entropy, is_top1 = part.view(3, *batch["labels"].shape)[..., :-1]
            has_label = batch["labels"][:, 1:].cpu() != IGNORE
            scores.append(TokenScores(log_probs, is_top1.bool(), has_label))
            sums.append([float(entropy.sum()), float(is_top1.sum()), int(has_label.sum()), _tokens_in(batch)])
        return scores, sums

    def largest_micro_batch(self, plan: MemoryPlan) -> int:
        longest = plan.workload.longest_sequence
        return min(plan.capacities[plan.level_for(longest)], self.splitter.largest(longest), plan.workload.step_tokens)

    def try_the_largest(self, plan: MemoryPlan, *, has_optimizer_state: bool) -> None:
        """Run the largest micro-batch beside the gradients and the optimizer state. Shrink the plan until it fits."""
        model, device = self.scorer.model, self.scorer.device
        size, longest = self.largest_micro_batch(plan), plan.workload.longest_sequence
        ids = torch.randint(50, (max(size // longest, 1), longest), generator=torch.Generator().manual_seed(0))
        batches = [{"input_ids": ids, "labels": ids}]
        accumulates = size < plan.workload.step_tokens

        def reset_gradients() -> None:
            for weight in model.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad and accumulates else None

        with untouched(model, device), torch.enable_grad():
            model.train()
            try:
                state = torch.empty(
                    0 if has_optimizer_state else plan.budget.optimizer, dtype=torch.uint8, device=device
                )
                reset_gradients()
                if sequences := Sequences.of(batches):
                    self._run_until_it_fits(Work(sequences, np.zeros(ids.numel())), batches, reset_gradients)
                del state
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise ModelError(plan.refusal(longest)) from error
            finally:
                model.zero_grad()

    def _schedule(self, sequences: Sequences, batches: Sequence[ModelInputs]) -> Schedule:
        """The largest micro-batch comes first, as it is the likeliest to run out of memory."""
        plan = self.plan if torch.is_grad_enabled() else None
        if plan:
            plan.require(sequences.longest)
            capacities = plan.capacities
        else:  # as much as a batch would take by itself
            most = max(self.splitter.size_of(alone) for batch in batches if (alone := Sequences.of([batch])))
            most = min(most, self._most_unplanned)
            if self.plan:
                most = min(most, max(self.plan.capacities.values()))
            capacities = {AS_CONFIGURED: max(most, sequences.longest)}
        cuts = self.splitter.cuts(sequences, capacities)
        if not sequences.images:  # an image's micro-batches stay side by side, to share its features
            cuts.sort(key=lambda cut: -cut.size)
        return [(cut, plan.level_for(cut.size) if plan else AS_CONFIGURED) for cut in cuts]

    def _run_until_it_fits(self, work: Work, batches: Sequence[ModelInputs], undo: Callable[[], None]) -> np.ndarray:
        sequences = work.sequences
        while True:
            try:
                return self._run(None, work, self._schedule(sequences, batches))
            except _OutOfMemory as failure:
                size, longest = failure.cut.size, int(sequences.lengths[failure.cut.span].max(initial=0))
            clear_device_cache(garbage_collection=True)
            if torch.is_grad_enabled():
                undo()
            if self.plan and torch.is_grad_enabled():
                self.plan.shrink(size, longest)
            elif size > sequences.longest:
                self._most_unplanned = size // 2
            else:
                raise ModelError(
                    f"An example of {sequences.longest:,} tokens doesn't fit in memory by itself. Lower max_length."
                )
            warn(
                f"A micro-batch of {size:,} tokens ran out of memory. Repeating the step with smaller ones, or with "
                "more gradient checkpointing."
            )

    def _run_in_lockstep(self, model: nn.Module, work: Work, batches: Sequence[ModelInputs]) -> np.ndarray:
        """Each micro-batch gathers the weights, so all ranks run equally many, at the same checkpointing levels."""
        with failing_together():
            own = self._schedule(work.sequences, batches)
        of_ranks, has_soft = zip(*from_every_rank(([level for _, level in own], bool(work.soft))), strict=True)
        if any(has_soft) and not work.soft:
            work = work._replace(soft=SoftTargets(torch.zeros(0, 1, dtype=torch.int64), torch.zeros(0, 1)))
        schedule = []
        for index in range(max(map(len, of_ranks))):
            wanted = [levels[index] for levels in of_ranks if index < len(levels)]
            cut = own[index][0] if index < len(own) else Cut(slice(0, 0), 0)
            schedule.append((cut, max(wanted, key=lambda level: level.slowdown)))
        try:
            return self._run(model, work, schedule)
        except _OutOfMemory as failure:
            raise ModelError(
                f"A micro-batch of {failure.cut.size:,} tokens ran out of memory. The ranks of a sharded model can't "
                "repeat it, as they are inside a collective. Set a lower memory_limit, and resume."
            ) from failure

    def _run(self, wrapper: nn.Module | None, work: Work, schedule: Schedule) -> np.ndarray:
        """Return the values of `MicroBatchScores` for each position of the batches."""
        sequences, weights = work.sequences, work.weights
        features = self.scorer.image_features() if sequences.images else None
        parts = [sequences.micro_batch(cut.span) for cut, _ in schedule]
        backward_options = {"scale_wrt_gas": False} if self.hardware.is_deepspeed else {}
        found = []
        for index, (cut, level) in enumerate(syncing_at_the_last(schedule, self.accelerator)):
            part = parts[index]
            try:
                with self.scorer.scoring_micro_batch(
                    part, part.weights(weights), level, wrapper, self._around_forward, features, work.soft
                ) as scores:
                    if torch.is_grad_enabled():
                        self.accelerator.backward(scores.loss, **backward_options)
                    if features:
                        features.finish(keep=parts[index + 1].digests if index + 1 < len(parts) else ())
                    found.append(scores.values)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise _OutOfMemory(cut) from error
        values = np.zeros((3, len(weights)), np.float32)
        joined = torch.cat(found, 1).cpu()  # in one copy, as each waits for the device
        for part, of_targets in zip(parts, joined.split([each.shape[1] for each in found], 1), strict=True):
            values[:, part.places] = of_targets.numpy()[:, part.selection.slots]
        return values


def stored_capacities(stored_plan: Row | None, args: TrainingArguments) -> dict[CheckpointLevel, int]:
    """Return this rank's micro-batch sizes in a checkpoint's run, if that had as many ranks."""
    if not stored_plan or len(stored_plan["capacities"]) != args.world_size:
        return {}
    own = stored_plan["capacities"][args.process_index]
    return {CheckpointLevel(quarters, is_tiled): tokens for quarters, is_tiled, tokens in own}


def syncing_at_the_last(parts: Sequence[T], accelerator: Accelerator) -> Generator[T, None, None]:
    """Yield the parts of a step, and sync only in the last. DeepSpeed steps the optimizer at each sync."""
    state, syncs = accelerator.gradient_state, accelerator.sync_gradients
    try:
        for index, part in enumerate(parts, 1):
            state._set_sync_gradients(syncs and index == len(parts))
            yield part
    finally:
        state._set_sync_gradients(syncs)


def _refuse_to_repeat() -> None:
    raise ModelError(
        "A micro-batch ran out of memory. Repeating the step would lose the gradients that other code had already "
        "made. Set a lower memory_limit, and resume."
    )


def _tokens_in(batch: ModelInputs) -> int:
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()

"""An update as a whole: the documents of all its batches, folded as one tree and computed in passes that fit."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import trl
from accelerate import DistributedType
from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from torch import Tensor, nn
from transformers import TrainerCallback

from trl_ext.core import (
    IGNORE,
    ModelInputs,
    failing_together,
    from_every_rank,
    is_distributed,
    on_any_rank,
    untouched,
)
from trl_ext.errors import ModelError, warn
from trl_ext.fold import (
    AS_CHOSEN,
    MOST_TOKENS,
    Cut,
    Cutting,
    Documents,
    MemoryPlan,
    Recompute,
    Scorer,
    TokenScores,
    is_out_of_memory,
)
from trl_ext.prepare import Prepared
from trl_ext.train.memory import fitted, limit_of, longest_in, most_tokens_in, plan_memory, storable
from trl_ext.train.parts import syncing_at_the_last
from trl_ext.train.setup import is_sharded


class Scored(NamedTuple):
    loss: Tensor
    scores: list[TokenScores]  # of each batch
    metrics: np.ndarray  # for each batch, over all ranks: its mean entropy, its accuracy and its tokens


class WaitingBatches(TrainerCallback):
    """Keeps the batches that reach `training_step` until the update's last is there."""

    def __init__(self) -> None:
        self.expect(0)

    def expect(self, count: int) -> None:
        self._batches: list[ModelInputs] = []
        self.expected, self._added = count, 0

    def add(self, batch: ModelInputs) -> list[ModelInputs]:
        """Return the batches that are now due."""
        self._batches.append(batch)
        self._added += 1
        due, self._batches = ([], self._batches) if self._added < self.expected else (self._batches, [])
        return due

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        if self._added not in (0, self.expected) and self.expected > 1:
            raise ValueError(
                f"An update of {self.expected} batches called the trainer's training_step {self._added} times. To "
                "have each call compute its batch at once, override compute_loss too, or set share_prefixes=False."
            )


class _OutOfMemory(Exception):
    def __init__(self, cut: Cut) -> None:
        self.cut = cut


class Updates:
    """Computes the loss of several batches, and in training its gradients. Every rank must make each call."""

    def __init__(self, trainer: trl.SFTTrainer, scorer: Scorer, plan: MemoryPlan | None = None) -> None:
        self.accelerator, self.is_sharded = trainer.accelerator, is_sharded(trainer)
        self.scorer, self.plan = scorer, plan
        self.cutting = Cutting.on(scorer.device.type, has_recurrence=scorer.has_recurrence)
        self.plans_of_ranks = from_every_rank(storable(plan))
        self._context: Callable[[], AbstractContextManager[object]] = trainer.compute_loss_context_manager
        self._most_unplanned = MOST_TOKENS  # lowered by running out of memory

    def score(self, model: nn.Module, batches: Sequence[ModelInputs], weights: Sequence[Tensor]) -> Scored | None:
        """The loss is `sum(weight * nll)`. Return None, having done nothing, if a batch of any rank can't be folded."""
        documents = Documents.of(batches)
        if on_any_rank(documents is None) or documents is None:
            return None
        flat = np.concatenate([nn.functional.pad(part.cpu(), (0, 1)).numpy().ravel() for part in weights])
        if self.is_sharded:
            values = self._in_step(model, documents, flat, batches)
        else:
            # No pass waits for another rank, so each rank can repeat its own.
            has_gradients = any(weight.grad is not None for weight in self.scorer.model.parameters())
            undo = _refuse_to_repeat if has_gradients else self.scorer.model.zero_grad
            with failing_together():
                values = self._until_it_fits(documents, flat, batches, undo)
            if torch.is_grad_enabled() and is_distributed():
                average_gradients(self.scorer.model)
        parts = torch.from_numpy(values).split([batch["labels"].numel() for batch in batches], 1)
        shaped = [part.view(3, *batch["labels"].shape)[..., :-1] for part, batch in zip(parts, batches, strict=True)]
        labelled = [batch["labels"][:, 1:].cpu() != IGNORE for batch in batches]
        sums = [
            [float(part[1].sum()), float(part[2].sum()), int(has_label.sum()), _tokens_in(batch)]
            for part, has_label, batch in zip(shaped, labelled, batches, strict=True)
        ]
        of_ranks, self.plans_of_ranks = map(list, zip(*from_every_rank((sums, storable(self.plan))), strict=True))
        entropy, correct, labels, tokens = np.sum(of_ranks, 0).T
        return Scored(
            torch.tensor(-float(values[0] @ flat), device=self.accelerator.device),
            [TokenScores(part[0], part[2].bool(), mask) for part, mask in zip(shaped, labelled, strict=True)],
            np.stack([entropy / labels.clip(1), correct / labels.clip(1), tokens], 1),
        )

    def try_the_worst(self, plan: MemoryPlan, longest: int, most_tokens: int, *, has_state: bool) -> None:
        """Make the largest pass beside the gradients and the optimizer's state. Shrink the plan until that fits."""
        model, device = self.scorer.model, self.scorer.device
        size = min(plan.capacities[plan.way_for(longest)], self.cutting.largest(longest), most_tokens)
        ids = torch.randint(50, (max(size // longest, 1), longest), generator=torch.Generator().manual_seed(0))
        batches = [{"input_ids": ids, "labels": ids}]

        def as_after_a_pass() -> None:
            for weight in model.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad and size < most_tokens else None

        with untouched(model, device), torch.enable_grad():
            model.train()
            try:
                state = torch.empty(0 if has_state else plan.budget.optimizer, dtype=torch.uint8, device=device)
                as_after_a_pass()
                if documents := Documents.of(batches):
                    self._until_it_fits(documents, np.zeros(ids.numel()), batches, as_after_a_pass)
                del state
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise ModelError(plan.refusal(longest)) from error
            finally:
                model.zero_grad()

    def _cuts(self, documents: Documents, batches: Sequence[ModelInputs]) -> list[tuple[Cut, Recompute]]:
        """Return the passes with the largest first, which is the likeliest to fail."""
        if plan := self.plan if torch.is_grad_enabled() else None:
            plan.require(documents.longest)
            capacities = plan.capacities
        else:  # as much as a batch took by itself
            most = max(self.cutting.size_of(alone) for batch in batches if (alone := Documents.of([batch])))
            most = min(most, self._most_unplanned, max(self.plan.capacities.values()) if self.plan else most)
            capacities = {AS_CHOSEN: max(most, documents.longest)}
        cuts = self.cutting.cuts(documents, capacities)
        if not documents.images:  # whose passes stay side by side, to share its features
            cuts.sort(key=lambda cut: -cut.size)
        return [(cut, plan.way_for(cut.size) if plan else AS_CHOSEN) for cut in cuts]

    def _until_it_fits(
        self, documents: Documents, weights: np.ndarray, batches: Sequence[ModelInputs], undo: Callable[[], None]
    ) -> np.ndarray:
        while True:
            try:
                return self._passes(None, documents, weights, self._cuts(documents, batches))
            except _OutOfMemory as failure:
                size, longest = failure.cut.size, int(documents.lengths[failure.cut.span].max(initial=0))
            clear_device_cache(garbage_collection=True)
            if torch.is_grad_enabled():
                undo()
            if self.plan and torch.is_grad_enabled():
                self.plan.shrink(size, longest)
            elif size > documents.longest:
                self._most_unplanned = size // 2
            else:
                raise ModelError(
                    f"An example of {documents.longest:,} tokens doesn't fit in memory by itself. Lower max_length."
                )
            warn(
                f"A pass of {size:,} tokens ran out of memory. Repeating with smaller passes, or with more recomputed."
            )

    def _in_step(
        self, model: nn.Module, documents: Documents, weights: np.ndarray, batches: Sequence[ModelInputs]
    ) -> np.ndarray:
        """Each pass gathers the weights, so all ranks make equally many, and recompute the same layers in each."""
        with failing_together():
            own = self._cuts(documents, batches)
        ways = from_every_rank([how for _, how in own])
        agreed = [
            max((each[at] for each in ways if at < len(each)), key=lambda how: how.slowdown)
            for at in range(max(map(len, ways)))
        ]
        cuts = [cut for cut, _ in own] + [Cut(slice(0, 0), 0)] * (len(agreed) - len(own))
        try:
            return self._passes(model, documents, weights, list(zip(cuts, agreed, strict=True)))
        except _OutOfMemory as failure:
            raise ModelError(
                f"A pass of {failure.cut.size:,} tokens ran out of memory. The ranks of a sharded model can't repeat "
                "it, as they are inside a collective. Set a lower memory_limit, and resume."
            ) from failure

    def _passes(
        self, wrapper: nn.Module | None, documents: Documents, weights: np.ndarray, cuts: list[tuple[Cut, Recompute]]
    ) -> np.ndarray:
        """Return the values of `PassScores` for each place of the batches."""
        found, features = [], self.scorer.image_features() if documents.images else None
        parts = [documents.pass_of(cut.span) for cut, _ in cuts]
        for index, (cut, how) in enumerate(syncing_at_the_last(cuts, self.accelerator)):
            part = parts[index]
            try:
                with self.scorer.scoring_pass(
                    part, part.weights(weights), how, wrapper, self._context, features
                ) as scores:
                    if torch.is_grad_enabled():
                        is_deepspeed = self.accelerator.distributed_type == DistributedType.DEEPSPEED
                        self.accelerator.backward(scores.loss, **{"scale_wrt_gas": False} if is_deepspeed else {})
                    if features:
                        features.finish(but=parts[index + 1].digests if index + 1 < len(parts) else ())
                    found.append((part, scores.values))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise _OutOfMemory(cut) from error
        values = np.zeros((3, len(weights)), np.float32)
        for part, of_targets in found:
            values[:, part.places] = of_targets.cpu().numpy()[:, part.selection.slots]
        return values


def _refuse_to_repeat() -> None:
    raise ModelError(
        "A pass ran out of memory. Repeating the update would lose the gradients that other code had already made. "
        "Set a lower memory_limit, and resume."
    )


def planned_updates(
    trainer: trl.SFTTrainer, scorer: Scorer, prepared: Prepared | None, checkpoint: Path | None, *, is_plain: bool
) -> Updates | None:
    """Plan a run's memory, and print the plan. Return None if its batches must be computed one by one."""
    args, sharded = trainer.args, is_sharded(trainer)
    vision = getattr(trainer.data_collator, "vision", None)
    folds = is_plain and scorer.folds_updates(wrapper=trainer.model_wrapped if sharded else None, vision=vision)
    rows = prepared.dataset if prepared and isinstance(prepared.dataset, Dataset) else None
    with failing_together():
        plan = plan_memory(trainer, scorer, prepared, checkpoint, folds_updates=folds)
        plan = fitted(plan, rows, args, folds_updates=folds, is_sharded=sharded)
    updates = Updates(trainer, scorer, plan) if folds else None
    with failing_together():
        if updates and plan and prepared and rows is not None:
            longest, most_tokens = longest_in(rows), most_tokens_in(prepared, args)
            if not sharded and (args.device.type != "cpu" or limit_of(args)):  # a CPU's memory gives no error to catch
                has_state = bool(getattr(trainer.optimizer, "state", None))  # as a run that resumes has
                updates.try_the_worst(plan, longest, most_tokens, has_state=has_state)
            trainer.accelerator.print(plan.line(longest, min(updates.cutting.largest(longest), most_tokens)))
    return updates


def _tokens_in(batch: ModelInputs) -> int:
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()


def average_gradients(model: nn.Module) -> None:
    """Do what DDP does in a backward pass. A weight that no rank used keeps no gradient, and so takes no step."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    users = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32, device=weights[0].device)
    torch.distributed.all_reduce(users)
    waiting = []
    for weight in compress(weights, users.tolist()):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        waiting.append(
            torch.distributed.all_reduce(weight.grad.div_(torch.distributed.get_world_size()), async_op=True)
        )
    for work in waiting:
        work.wait()

"""The guards that watch a run, as callbacks."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerState, TrainingArguments

from trl_ext.core import (
    ModelInputs,
    ProcessingClass,
    failing_together,
    local_shard,
    on_any_rank,
)
from trl_ext.errors import ModelError, warn
from trl_ext.fold import steps_after_backward
from trl_ext.model import NAN_FIX, Capacity, obstacle_to_saving, require_finite
from trl_ext.report import Report, refusal
from trl_ext.runs import Owner, Run
from trl_ext.training.data_mode import DataMode
from trl_ext.training.disk import lack_of_room
from trl_ext.training.gradients import finite_and_not_flat
from trl_ext.training.loss import trained_positions
from trl_ext.training.trl_seams import as_stored

MAX_BAD_STEPS, MAX_SKIPPED_STEPS, MAX_IDLE_STEPS = 19, 100, 20


class SaveCheck(TrainerCallback):
    """Finds out before step 1 whether the result can be saved.

    Unless the run `will_save` in `output_dir` or writes checkpoints, it only warns: the caller may save elsewhere.
    """

    def __init__(self, *, will_save: bool = False) -> None:
        self.will_save = will_save

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        *_: object,
        model: nn.Module,
        processing_class: ProcessingClass,
        **__: object,
    ) -> None:
        with failing_together(), as_stored(args):
            if not args.should_save:
                return
            if obstacle := obstacle_to_saving(model, processing_class, args) or lack_of_room(model, args, state):
                if self.will_save or args.save_strategy != "no":
                    raise ModelError(obstacle)
                warn(obstacle)


class AtTrainBegin(TrainerCallback):
    """Calls `work` once the model is wrapped and any checkpoint is loaded."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work = work

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.work()


class FolderClaim(TrainerCallback):
    """Takes `output_dir` for this run, once all checks have passed and any checkpoint is loaded."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.checkpoint: Run | None = None  # that the run resumes from

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, model: nn.Module, **__: object
    ) -> None:
        folder, resumed_step = Path(args.output_dir), None
        if self.checkpoint:
            source = self.checkpoint.folder.resolve()
            if folder.resolve() in (source, source.parent):
                resumed_step = state.global_step
        self.owner.start_a_run()
        self.owner.claim(folder, model, resumed_step)


class ChangeGuard(TrainerCallback):
    """Raises at the end of a run whose weights never moved."""

    def __init__(self, claim: FolderClaim) -> None:
        self.claim = claim

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, model: nn.Module, **__: object
    ) -> None:
        self._first_step = state.global_step
        self._start: list[int] | None = _sums(model)  # until they have moved

    def on_step_end(self, *_: object, model: nn.Module, **__: object) -> None:
        if self._start is not None and on_any_rank(self._start != _sums(model)):
            self._start = None

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        is_last_step_alone = self._first_step and state.global_step - self._first_step <= 1  # its rate may be near 0
        if self._start is not None and not (is_last_step_alone and _shows_training(self.claim.checkpoint)):
            raise ModelError(
                f"After {state.global_step} steps the weights are as they began, so nothing was learned. learning_rate "
                f"is {args.learning_rate}. Raise it, or check the schedule."
            )


def _shows_training(checkpoint: Run | None) -> bool:
    record = checkpoint and checkpoint.record
    found = record.fingerprint if record else None
    return not (found and found.untrained) or found.trained.distance(found.untrained) > 0


@torch.no_grad()
def _sums(model: nn.Module) -> list[int]:
    """Add up the bits of each trained weight, which any optimizer step changes."""
    kinds = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    shards = (local_shard(weight).detach() for weight in model.parameters() if weight.requires_grad)
    # A sum may wrap around. In a wider dtype it would first copy the weight.
    sums = [shard.view(kind := kinds[shard.element_size()]).sum(dtype=kind) for shard in shards]
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


class BatchGuard(TrainerCallback):
    """Checks what couldn't be checked before step 1. No callback sees batches, so the trainer calls `observe`."""

    def __init__(self, mode: DataMode, reports: Mapping[str, Report]) -> None:
        self.mode, self.reports = mode, reports
        self._idle_steps = 0
        self._capacity: Capacity | None = None

    def on_train_begin(self, *_: object, model: nn.Module, train_dataloader: DataLoader, **__: object) -> None:
        is_checked = not self.mode.collator and isinstance(getattr(train_dataloader, "dataset", None), Dataset)
        self._idle_steps, self._capacity = 0, None if is_checked or self.mode.processor else Capacity(model)

    def observe(self, batches: list[ModelInputs], step: int) -> None:
        if self.mode.labels_come_late or self.mode.settings.strategy.isolates:
            self._require_labels(batches, step)
        if self._capacity:
            with failing_together():
                for batch in filter(lambda batch: "input_ids" in batch, batches):
                    self._capacity.require_batch_fits(batch, step)

    def _require_labels(self, batches: list[ModelInputs], step: int) -> None:
        trains = any(targets is None or bool(targets.any()) for targets in map(trained_positions, batches))
        self._idle_steps = 0 if on_any_rank(trains or not batches) else self._idle_steps + 1
        if self._idle_steps >= MAX_IDLE_STEPS:
            raise refusal(
                self.reports["train"],
                f"Stopped at step {step}: {self._idle_steps} train steps in a row had no token to train on. Every "
                "label in their batches is -100. Check the collator and its markers, and that max_length leaves the "
                "answers.",
            )


class StepGuard(TrainerCallback):
    """Stops a run on NaN, and on gradients that stay zero. The trainer appends each batch's loss to `losses`."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.losses: list[Tensor] = []
        self._scale_before = 1.0
        self.has_unlogged_nan = self._has_gradient = self._is_finite = False
        self._nan_steps = self._flat_steps = self._skipped_steps = 0

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._nan_steps = self._flat_steps = self._skipped_steps = 0

    def on_pre_optimizer_step(self, args: TrainingArguments, *_: object, model: nn.Module, **__: object) -> None:
        self._scale_before, losses, self.losses = self._loss_scale(), self.losses, []
        self._is_finite, has_gradient = finite_and_not_flat(losses, model)
        if self.accelerator.distributed_type == DistributedType.DEEPSPEED:
            self._has_gradient = self.accelerator.deepspeed_engine_wrapped.engine.get_global_grad_norm() != 0
        else:
            self._has_gradient = not steps_after_backward(args) or has_gradient

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, *_: object, model: nn.Module, **__: object
    ) -> None:
        is_nan, has_gradient = on_any_rank(not self._is_finite), on_any_rank(self._has_gradient)
        self.has_unlogged_nan |= is_nan
        self._nan_steps = self._nan_steps + 1 if is_nan else 0
        self._flat_steps = 0 if has_gradient else self._flat_steps + 1
        # A fused optimizer skips a step without accelerate's knowing. The falling loss scale still shows it.
        is_skipped = self.accelerator.optimizer_step_was_skipped or self._loss_scale() < self._scale_before
        self._skipped_steps = self._skipped_steps + 1 if is_skipped else 0
        stopped = f"Stopped at step {state.global_step}"
        if is_nan:  # one such step is harmless if it left the weights alone, as a loss scaler sees to
            require_finite(model, f"{stopped}: the loss is NaN")
        if self._nan_steps >= MAX_BAD_STEPS or self._skipped_steps >= MAX_SKIPPED_STEPS:
            steps = max(self._nan_steps, self._skipped_steps)
            raise ModelError(f"{stopped}: the loss or its gradients were NaN for {steps} steps in a row. {NAN_FIX}")
        if self._flat_steps > MAX_BAD_STEPS or 1 < self._flat_steps == state.global_step == state.max_steps:
            raise ModelError(
                f"{stopped}: all gradients were zero for {self._flat_steps} steps in a row, so nothing is learned. "
                "Check that the trainable weights take part in the loss, and that any adapter is enabled."
            )

    def _loss_scale(self) -> float:
        return self.accelerator.scaler.get_scale() if self.accelerator.scaler else 1.0

    def on_train_end(self, *_: object, model: nn.Module, **__: object) -> None:
        require_finite(model, "After the last step")

"""Save a checkpoint where the options ask for one, on a signal, and by the clock.

After an optimizer step, transformers logs, evaluates and saves, and after an epoch's last step it does so once more. A
checkpoint is taken somewhere in that sequence, so each notes its position there. `resuming.py` goes on from that.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import trl
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerState
from transformers.trainer_utils import TrainOutput

from trl_ext.config import CHECKPOINT_MINUTES
from trl_ext.core import Row, failing_together, from_every_rank, on_any_rank
from trl_ext.errors import warn
from trl_ext.runs import Run
from trl_ext.training.batches import random_state
from trl_ext.training.disk import lacks_room, saved_bytes
from trl_ext.training.loss import SourceLosses
from trl_ext.training.signals import StopSignals
from trl_ext.training.trl_seams import as_stored, overridden


class _EvaluationCutShort(BaseException):
    """It passes a callback's `except Exception`."""


class _Loop(TrainerCallback):
    """Where one call of `train` stands."""

    def __init__(self, signals: StopSignals) -> None:
        self.signals = signals
        self.at_epoch_end = self.owes_evaluation = False
        self.is_asked = True  # whether an option or a callback asked for the checkpoint that is being saved
        self.is_forced = False  # whether a signal or the clock did
        self.last_save = time.monotonic()
        self.saved_step: int | None = None  # of the last checkpoint in this folder that can be resumed
        self.best: str | None = None
        self.first_step = 0  # of those whose loss is summed
        self.last_update: list[float | None] = [None, None]  # its gradient norm and learning rate
        self.logs_before_evaluation: int | None = None
        self.options: Row = {}  # the user's values of those that a save overrides

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.saved_step = None  # `auto_find_batch_size` starts the loop again

    def on_step_end(self, *_: object, **__: object) -> None:
        self.at_epoch_end = False

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self.at_epoch_end = True

    def on_prediction_step(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        # Once one of several sets is logged, callbacks have counted it, and the evaluation can't be repeated.
        if self.logs_before_evaluation == len(state.log_history) and on_any_rank(bool(self.signals.caught)):
            raise _EvaluationCutShort


class CheckpointingTrainer(trl.SFTTrainer):
    """Saves on a signal and by the clock. Those checkpoints count neither in `save_total_limit` nor as the best."""

    signals: StopSignals
    _loop: _Loop
    _source_losses: SourceLosses
    _total_train_tokens: int
    _total_loss_scalar: float
    _globalstep_last_logged: int

    def _start_a_loop(self) -> None:
        self.signals = StopSignals()
        self._loop = _Loop(self.signals)

    def train(
        self, resume_from_checkpoint: str | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        self._loop = _Loop(self.signals)
        self.callback_handler.callbacks.insert(0, self._loop)
        try:
            with self.signals.catching():
                output = super().train(resume_from_checkpoint, trial, *args, **kwargs)
                self._say_which_weights_are_kept()
                if number := self.signals.on_any_rank():  # it came after the loop's last look
                    if self.kept_step is None:
                        self._tr_loss.zero_()  # that is in the total by now
                        with self._forcing_a_save():
                            self._save_checkpoint(self.model_wrapped, trial)
                    self._stop(number, trial)
                return output
        finally:
            self.remove_callback(self._loop)
            if noise := getattr(self, "neftune_hook_handle", None):  # resuming with this trainer would add it twice
                noise.remove()

    @property
    def kept_step(self) -> int | None:
        """Return the step of the checkpoint whose weights a finished run has, or None if it has its last."""
        best = self.args.load_best_model_at_end and self.state.best_model_checkpoint
        return Run(best).step if best else None

    def _say_which_weights_are_kept(self) -> None:
        best, kept = self.state.best_global_step, self.kept_step or self.state.global_step
        if self.args.load_best_model_at_end and best and best != kept:
            warn(
                f"The best evaluation was at step {best:,}, whose checkpoint is gone or was never saved. The weights "
                f"of step {kept:,} are kept."
            )

    # Stopping

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Tensor | float | None, model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        loop, control = self._loop, self.control
        as_stock = partial(super()._maybe_log_save_evaluate, tr_loss, grad_norm, model, trial, *args, **kwargs)
        loop.last_update = [grad_norm, kwargs.get("learning_rate")]
        is_due, is_slow = self._is_due_by_the_clock(), control.should_evaluate or control.should_save
        is_wanted = on_any_rank(bool(self.signals.caught or is_due))
        number = is_wanted and self.signals.on_any_rank()
        if not number:
            with self._until_a_signal():
                as_stock()
            number = is_slow and self.signals.on_any_rank()
        if is_wanted and not number:  # the clock waits for a step without a checkpoint
            is_wanted = not (self.control.should_training_stop or on_any_rank(self._checkpoint(trial).is_complete))
            is_wanted = is_wanted and self._has_room_for_the_clock()
        if (number or is_wanted) and loop.saved_step != self.state.global_step:
            with self._forcing_a_save():
                as_stock()
        if number:
            self._stop(number, trial)
        if self.control.should_training_stop and (best := self.state.best_model_checkpoint):
            self.state.best_model_checkpoint = from_every_rank(best if Run(best).has_weights else None)[0]

    def _is_due_by_the_clock(self) -> bool:
        minutes = getattr(self.args, "checkpoint_minutes", CHECKPOINT_MINUTES)
        has_clock = minutes is not None and self.args.save_strategy != "no"
        return has_clock and time.monotonic() - self._loop.last_save > 60 * (minutes or 0)

    def _has_room_for_the_clock(self) -> bool:
        """A checkpoint that nobody asked for must not fill the disk, and so end the run."""
        weights, optimizer = saved_bytes(self.model, self.args)
        if not on_any_rank(self.args.should_save and lacks_room(self.args.output_dir, 2 * weights + optimizer)):
            return True
        warn(f"{self.args.output_dir} has no room for the checkpoint of checkpoint_minutes, which is skipped.")
        self._loop.last_save = time.monotonic()
        return False

    @contextmanager
    def _until_a_signal(self) -> Iterator[None]:
        """Leave an evaluation in the block at a signal, as if it hadn't begun. A scheduler may allow only seconds."""
        restore = random_state(self.args.device) if self.control.should_evaluate else None
        try:
            yield
        except _EvaluationCutShort:
            self._metrics["eval"].clear()
            if restore:
                restore()

    def _evaluate(self, trial: Any, ignore_keys_for_eval: list[str] | None, skip_scheduler: bool = False) -> Row:
        self._loop.logs_before_evaluation = None if skip_scheduler else len(self.state.log_history)
        try:
            return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        finally:
            self._loop.logs_before_evaluation = None

    @contextmanager
    def _forcing_a_save(self) -> Iterator[None]:
        loop, control = self._loop, self.control
        loop.is_forced, loop.is_asked, loop.owes_evaluation = True, control.should_save, control.should_evaluate
        control.should_save, control.should_evaluate = True, False
        yield
        loop.is_forced, loop.is_asked, loop.owes_evaluation = False, True, False

    def _stop(self, number: int, trial: Any) -> None:
        self.signals.stop(
            number,
            f"at step {self.state.global_step:,} of {self.state.max_steps:,}, so the run is not finished. The same "
            f"command or call of trl_ext.train resumes it from {self._checkpoint(trial).home.checkpoint_to_resume()}, "
            "and so does trainer.train(resume_from_checkpoint=True).",
        )

    # Saving

    def _checkpoint(self, trial: Any) -> Run:
        return Run(self._get_output_dir(trial)).checkpoint(self.state.global_step)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        args, loop, checkpoint = self.args, self._loop, self._checkpoint(trial)
        loop.best = self.state.best_model_checkpoint
        was_asked = checkpoint.has_weights and not checkpoint.is_timed  # as by a callback that saved here
        with failing_together():
            if args.should_save:
                checkpoint.mark_as_timed(not (loop.is_asked or was_asked))
        # One that can be resumed is never written over, as a kill would then leave neither the old nor the new.
        if loop.saved_step != self.state.global_step:
            loop.options = {"save_total_limit": args.save_total_limit, "save_only_model": args.save_only_model}
            with overridden(args, save_total_limit=None, save_only_model=args.save_only_model and not loop.is_forced):
                super()._save_checkpoint(model, trial)
            loop.options = {}
        self._choose_best(checkpoint.home)
        if args.should_save:
            limit = None if loop.owes_evaluation else args.save_total_limit  # it may change which one is the best
            checkpoint.home.prune(limit, self.state.best_model_checkpoint, resumable_step=loop.saved_step)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        with overridden(self.args, **self._loop.options), as_stored(self.args):  # for `training_args.bin`
            super()._save(*args, **kwargs)

    def _choose_best(self, run: Run) -> None:
        """Do as transformers does, without the checkpoints that an unbroken run wouldn't have."""
        step = self.state.best_global_step
        best = run.checkpoint(step) if step else None
        chosen = best.name if best and best.folder.is_dir() and not best.is_timed else self._loop.best
        self.state.best_model_checkpoint = from_every_rank(chosen)[0]

    def _save_rng_state(self, output_dir: str) -> None:
        """This is each rank's last write. `trainer_state.json`, which makes the checkpoint complete, waits for all."""
        loop, checkpoint = self._loop, Run(output_dir)
        with failing_together():
            super()._save_rng_state(output_dir)
        self._choose_best(checkpoint.home)
        own = {
            "loss": float(self._tr_loss),
            "metrics": dict(self._metrics["train"]),
            "sources": self._source_losses.stored(),
            "tokens": self._total_train_tokens,
        }
        position = {
            "at_epoch_end": loop.at_epoch_end,
            "owes_evaluation": loop.owes_evaluation,
            "is_last": loop.is_forced and self.control.should_training_stop,
            "max_steps": self.state.max_steps,
            "is_training": self.model.training,
            "last_update": [None if value is None else float(value) for value in loop.last_update],
            "first_step": loop.first_step,
            "logged_step": self._globalstep_last_logged,
            "logged_loss": self._total_loss_scalar,
            "unlogged": from_every_rank(own),
        }
        if self.args.should_save:
            checkpoint.write_position(position)
        loop.saved_step, loop.last_save = self.state.global_step, time.monotonic()

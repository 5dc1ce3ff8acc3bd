"""Resume to what the run would have been without the stop: the same weights, best checkpoint and log."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import EarlyStoppingCallback, TrainerControl
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from trl_ext.core import Row, from_every_rank
from trl_ext.errors import warn
from trl_ext.runs import Run
from trl_ext.training.batches import random_state
from trl_ext.training.checkpoints import CheckpointingTrainer
from trl_ext.training.guards import AtTrainBegin


class ResumingTrainer(CheckpointingTrainer):
    control: TrainerControl
    _has_resumed = _is_over = False
    _restore_random_state: Callable[[], None] | None = None

    def train(
        self,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        self._has_resumed, self._is_over, self._restore_random_state = bool(resume_from_checkpoint), False, None
        if not resume_from_checkpoint:
            return super().train(None, trial, ignore_keys_for_eval)
        going_on = AtTrainBegin(partial(self._go_on, Run(resume_from_checkpoint), trial, ignore_keys_for_eval))
        self.callback_handler.callbacks.append(going_on)  # at the end, so that every logger has started
        try:
            output = super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)
        finally:
            self.remove_callback(going_on)
        return output._replace(training_loss=output.metrics["train_loss"])

    def _go_on(self, checkpoint: Run, trial: Any, ignore_keys_for_eval: list[str] | None) -> None:
        """Put back what transformers doesn't restore, and do what the run still owed at the checkpoint."""
        loop, state, position = self._loop, self.state, checkpoint.position
        loop.first_step = state.global_step
        best = from_every_rank(checkpoint.best_checkpoint())[0]
        if best and not state.best_model_checkpoint:  # transformers has just said that it ignores it
            warn(f"The best checkpoint has moved with the run, and still counts: {best}.")
        state.best_model_checkpoint = best
        if checkpoint.has_optimizer_state and checkpoint.folder.resolve() == self._checkpoint(trial).folder.resolve():
            loop.saved_step = state.global_step
        self._restore_callbacks()
        was_ended = position.get("is_last") and position["max_steps"] == state.max_steps
        self.control.should_training_stop = bool(
            state.global_step >= state.max_steps or was_ended or self._is_impatient
        )
        if position:
            self._restore_sums(position)
            self._make_up(checkpoint, position, trial, ignore_keys_for_eval)
        if self.control.should_training_stop:
            self._is_over = True
            warn(f"Nothing is left to train: {checkpoint} is at step {state.global_step:,}, and the run ends there.")

    def _restore_callbacks(self) -> None:
        """Give each callback its counters back, such as early stopping's, and leave it the arguments that it has."""
        by_name = defaultdict(list)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                by_name[type(callback).__name__].append(callback)
        for name, callbacks in by_name.items():
            stored = self.state.stateful_callbacks.setdefault(name, [])
            latest = stored[-len(callbacks) :] if isinstance(stored, list) else [stored]
            for callback, values in zip(callbacks, latest, strict=False):
                for attribute, value in values.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    @property
    def _is_impatient(self) -> bool:
        stoppers = (each for each in self.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback))
        return any(each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1) for each in stoppers)

    def _restore_sums(self, position: Row) -> None:
        """A logged value is a mean over the steps since the last log, some of which came before the checkpoint."""
        own = position["unlogged"][self.args.process_index % len(position["unlogged"])]
        self._tr_loss = torch.tensor(own["loss"], device=self.args.device)
        self._metrics["train"] = defaultdict(list, own["metrics"])
        self._source_losses.restore(own["sources"])
        self._total_train_tokens, self._loop.first_step = own["tokens"], position["first_step"]
        self._globalstep_last_logged, self._total_loss_scalar = position["logged_step"], position["logged_loss"]
        if self.state.log_history and _is_the_summary(self.state.log_history[-1]):  # it comes again
            self.state.log_history.pop()

    def _make_up(self, checkpoint: Run, position: Row, trial: Any, ignore_keys_for_eval: list[str] | None) -> None:
        args, state, handler = self.args, self.state, self.callback_handler
        grad_norm, learning_rate = position["last_update"]

        def log_save_evaluate() -> None:
            rest = (int(state.epoch), ignore_keys_for_eval, time.time())
            model = self.model_wrapped
            self._maybe_log_save_evaluate(self._tr_loss, grad_norm, model, trial, *rest, learning_rate=learning_rate)

        super()._load_rng_state(checkpoint.name)
        self.model.train(position["is_training"])
        self._loop.at_epoch_end = position["at_epoch_end"]
        self.control.should_log = False
        self.control.should_evaluate = position["owes_evaluation"]
        self.control.should_save = position["owes_evaluation"] and not checkpoint.is_timed
        log_save_evaluate()
        if not position["at_epoch_end"] and (float(state.epoch).is_integer() or self.control.should_training_stop):
            self.control = handler.on_epoch_begin(args, state, self.control)  # callbacks expect the two in pairs
            self.control = handler.on_epoch_end(args, state, self.control)
            log_save_evaluate()
        self._restore_random_state = random_state(args.device)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """An evaluation draws random numbers, so go on from the state after any that was made up."""
        if self._restore_random_state:
            self._restore_random_state()
        else:
            super()._load_rng_state(checkpoint)

    def _evaluate(self, trial: Any, ignore_keys_for_eval: list[str] | None, skip_scheduler: bool = False) -> Row:
        if skip_scheduler and self._has_resumed:  # `eval_on_start`, which the run did at its start
            return {}
        return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_over:
            super()._run_epoch(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if _is_the_summary(logs) and self._has_resumed:  # transformers counts only the steps since resuming
            steps = self.state.global_step - self._loop.first_step
            logs["train_loss"] = self._total_loss_scalar / steps if steps else math.nan
        super().log(logs, *args, **kwargs)


def _is_the_summary(logs: Row) -> bool:
    """A script may log a `train_loss` of its own."""
    return {"train_loss", "total_flos"} <= logs.keys()

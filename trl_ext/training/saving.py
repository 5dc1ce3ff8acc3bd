"""The part of the trainer that saves a model with its record and state, and puts a checkpoint's weights back."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from torch import nn

from trl_ext.answering import RowLosses
from trl_ext.core import (
    Row,
    acting_alone,
    failing_together,
)
from trl_ext.load import reading_options
from trl_ext.model import (
    require_finite,
    writing_weights,
)
from trl_ext.runs import (
    Owner,
    Recorder,
    Run,
    locked,
    run_state,
)
from trl_ext.training.base import BaseTrainer
from trl_ext.training.data import (
    stream_in,
)
from trl_ext.training.judging import Judge
from trl_ext.training.pushing import PushingTrainer
from trl_ext.training.resuming import ResumingTrainer


class SavingTrainer(ResumingTrainer, PushingTrainer, BaseTrainer):
    _owner: Owner
    _recorder: Recorder
    _judge: Judge
    _row_losses: RowLosses
    _stored_plan: Callable[[], Row] | None = None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        load_as_stock = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self._restore(Run(resume_from_checkpoint), load_as_stock)

    def _load_best_model(self) -> None:
        self._restore(Run(self.state.best_model_checkpoint), super()._load_best_model)

    def _restore(self, checkpoint: Run, load_as_stock: Callable[[], None]) -> None:
        if self._hardware.is_sharded:  # whose checkpoints have the model's own names
            return load_as_stock()
        with failing_together():
            checkpoint.restore(self._bare_model, load_as_stock)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        require_finite(self.model, f"At step {self.state.global_step}")
        self._reports.save()
        with writing_weights(Path(self._get_output_dir(trial))):
            super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        run, model = Run(output_dir or self.args.output_dir), self._bare_model
        is_checkpoint = bool(_internal_call and output_dir)
        is_in_own_folder = run.step is not None and self._owner.owns(run.home.folder)  # as a callback may save
        home = Run(run.folder.parent) if is_checkpoint or is_in_own_folder else run
        is_main_alone = not (is_checkpoint or self._hardware.is_sharded)  # scripts often save on the main process only
        if is_main_alone and not self.args.should_save:
            return
        with acting_alone() if is_main_alone else nullcontext(), locked(home.folder, model.config.name_or_path):
            if not is_checkpoint:
                require_finite(model, "When saving")
                self._owner.claim(home.folder, model)
                if is_in_own_folder and self.args.should_save and not self._loop.is_forced:
                    run.mark_as_timed(False)
            is_wrapped = self._wrapper is None or self.state.global_step > 0
            can_run = is_wrapped and not self._hardware.is_sequence_parallel
            with self._recorder.saving(model, run, home, wrapper=self._wrapper, can_run=can_run):
                if self.args.should_save:
                    rows, report = self.train_dataset, self.data_reports["train"]
                    state = run_state(self._data.identity(rows), stream_in(rows), model, self.args, report)
                    state["readings"] = reading_options(self._data.train_rows)
                    state["prompt_form"] = self._judge.stored_prompt_form
                    state["memory_plan"] = self._stored_plan and self._stored_plan()
                    state["task"] = self._judge.stored_task(is_urgent=bool(self.signals.agreed))
                    if self._row_losses:
                        run.write_row_losses(self._row_losses)
                    held_out = self._data.held_out(is_urgent=bool(self.signals.agreed))
                    run.write_state(state, held_out, self._replayer.stored if self._replayer else None)
                super().save_model(str(run.folder), _internal_call=True)
        self._reports.save()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

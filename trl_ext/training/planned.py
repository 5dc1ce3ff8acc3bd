"""`PlannedTrainer`: the trainer of `trl_ext.train` and of the command."""

from collections.abc import Hashable
from typing import Any

from transformers import TrainerState

from trl_ext.answering import Answerer, RowLosses
from trl_ext.core import ModelInputs, Row
from trl_ext.metrics import Task
from trl_ext.prepare import Prepared, differences
from trl_ext.replay import Drift, Predictor, ReplayPlan, drift_of
from trl_ext.runs import ModelSource, Run, option_changes
from trl_ext.training.judging import Judge
from trl_ext.training.trainer import SFTTrainer


class PlannedTrainer(SFTTrainer):
    """Takes over what a plan has loaded and prepared."""

    counts_tokens_once = False

    def __init__(
        self,
        source: ModelSource,
        done: dict[Hashable, Prepared],
        replay: ReplayPlan | None,
        task: Task | None,
        **arguments: Any,
    ) -> None:
        self._planned, self._planned_replay = (source, done), replay
        super().__init__(source.run.name, **arguments)
        if task:
            self._judge.task = task

    def _track_num_input_tokens(self, inputs: ModelInputs) -> None:
        """The step has counted all ranks' tokens. transformers would wait for the device at each batch to do so."""
        if not self.counts_tokens_once:
            return super()._track_num_input_tokens(inputs)
        self.state.num_input_tokens_seen += self._tokens_of_the_batch

    @property
    def judge(self) -> Judge:
        return self._judge

    @property
    def row_losses(self) -> RowLosses:
        return self._row_losses

    def answerer(self) -> Answerer | None:
        """A sharded model writes too slowly to be asked unless the user wants that."""
        can_answer = self._judge.task and (self._judge.is_on or not self._hardware.is_sharded)
        return self._judge.answerer(self._engine()) if can_answer else None

    def differences_from(self, checkpoint: Run, recipe: Row, defaults: Row) -> list[str]:
        """Say what makes this another run than the checkpoint's: its base, its data, or an option of the `recipe`."""
        stored, record = checkpoint.identity, checkpoint.record
        now = self._data.identity(self.train_dataset) | self._data.settings.inherited(stored)  # as resuming would
        found = differences(stored, now) if stored else ["it doesn't record its data"]
        if not found and (before := checkpoint.held_out) and before.digests != self._data.held_out().digests:
            found.append("the held-out rows changed")
        if not self._recorder.began_as(checkpoint):
            found.append("the base model changed")
        # Quantizing hides a small difference between two bases.
        is_base_compared = bool(
            self._can_run_bare and record and record.fingerprint and record.fingerprint.untrained
        ) and not (record and record.quantization)
        return found + option_changes(checkpoint, recipe, defaults, is_base_compared=is_base_compared)

    def take_up(self, run: Run) -> None:
        """Become the trainer that saved the run, to do what comes after training."""
        self._get_ready(run)
        self._load_from_checkpoint(run.name)
        self.state = TrainerState(**run.trainer_state)
        self.state.init_training_references(self, self.state.max_steps, self.state.num_train_epochs, None)
        self._owner.take_over(run.folder)

    def drift(self, run: Run) -> Drift | None:
        """Compare the model, which was saved as `run`, with the starting model. Every rank must call this."""
        if not (self._replayer and self._replayer.pools.unreplayed):
            return None
        return drift_of(
            Predictor(self._engine()), self._replayer.pools, run.stop_ids(self._bare_model, self._tokenizer)
        )

    def _replay_plan(self) -> ReplayPlan | None:
        """The verdict needs samples without replay too. A sharded model writes too slowly to be asked only for that."""
        if self._planned_replay and (self.args.replay_fraction or not self._hardware.is_sharded):
            return self._planned_replay
        return super()._replay_plan()

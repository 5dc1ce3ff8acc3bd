"""`SFTTrainer`: the run as a whole, from the guard on the model through resuming to saving.

This module, `trainer_data` and `trainer_step` are the only ones that touch TRL's private methods.
"""

import inspect
import math
import uuid
from collections.abc import Iterator
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset, IterableDataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from trl_ext.errors import ModelError, warn
from trl_ext.pipeline import Identity
from trl_ext.support import failing_together, from_every_rank
from trl_ext.training import preflight, resume, token_rows
from trl_ext.training.batch_guard import ModelInputs
from trl_ext.training.model_guard import Capacity, StepWatch, require_finite, unmatched_targets
from trl_ext.training.saving import name_the_models_in_card, stale_files
from trl_ext.training.trainer_data import EvalDatasets, Update
from trl_ext.training.trainer_step import StepTrainer


class SFTTrainer(StepTrainer):
    """`trl.SFTTrainer` with the same arguments. `data_reports` maps each split's name to its report."""

    _will_save = False  # the command sets it; in Python, the caller decides after training

    @wraps(trl.SFTTrainer.__init__, assigned=())  # type: ignore[misc]  # for its signature
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(trl.SFTTrainer).bind(*args, **kwargs).arguments
        super().__init__(arguments)
        self._unprepared_identity = lru_cache(1)(resume.unprepared_identity)
        revision = (self.args.model_init_kwargs or {}).get("revision")
        if (
            isinstance(arguments["model"], str)
            and revision not in (None, "main")
            and hasattr(self.model, "active_peft_config")
        ):
            self.model.active_peft_config.revision = revision  # else the adapter would be put on another base
        self._chooses_token_rows = token_rows.can_take_rows(self.model)
        taught = preflight.teach_unlearned_tokens(self, self._train_prepared, self._trl_arguments.new_tokens)
        for message in filter(None, [taught, *unmatched_targets(self.model)]):
            self.data_reports["train"].note(message)
            warn(message)
        self._watch, self._capacity = StepWatch(self), Capacity(self.model)
        self.add_callback(self._watch)
        self._save_reports(self.args)
        self._probe_if_possible()

    # Guarding

    def _require_fit(self, datasets: EvalDatasets) -> None:
        self._capacity = Capacity(self.model)  # the caller may have resized it since
        if self._trl_arguments.collator:  # it may cut the rows, so its batches are checked as they come
            return
        for dataset in datasets.values() if isinstance(datasets, dict) else [datasets]:
            split = next((name for name, prepared in self._splits.items() if prepared.dataset is dataset), None)
            name = split or ("train" if dataset is self.train_dataset else "eval")
            preflight.require_data_fits(self._capacity, name, dataset, self._splits.get(split or ""))

    def get_batch_samples(
        self, epoch_iterator: Iterator[ModelInputs], num_batches: int, device: torch.device
    ) -> Update:
        batches, tokens = super().get_batch_samples(epoch_iterator, num_batches, device)
        shown = self._trl_arguments
        if (shown.collator or not isinstance(self.train_dataset, Dataset)) and not shown.has_images:
            with failing_together():
                for batch in filter(lambda batch: "input_ids" in batch, batches):
                    self._capacity.require_batch_fits(batch, self.state.global_step + 1)
        return batches, tokens

    def evaluation_loop(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        if not self.is_in_train:
            self._require_fit(getattr(dataloader, "dataset", None))
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._watch.losses.append(loss := super().training_step(*args, **kwargs))
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # transformers puts the other steps' mean, or 0, in the place of a NaN.
        if "loss" in logs and self._watch.has_unlogged_nan:
            logs["loss"], self._watch.has_unlogged_nan = math.nan, False
        super().log(logs, *args, **kwargs)

    # Starting and resuming

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        with failing_together():
            if resume_from_checkpoint is True:
                resume_from_checkpoint = resume.last_complete_checkpoint(self.args.output_dir)
        if resume_from_checkpoint:
            self._prepare_as_in(Path(resume_from_checkpoint))
        with failing_together():
            if resume_from_checkpoint and not self.args.ignore_data_skip:
                resume.check_state(
                    Path(resume_from_checkpoint), self._run_identity(), self._train_prepared, self._stream
                )
            if resume_from_checkpoint:
                self._take_after(Path(resume_from_checkpoint))
        self._require_fit(self.train_dataset)
        self._require_fit(self.eval_dataset)
        preflight.check_model(self, will_save=self._will_save)
        try:
            with self._reporting(self.args):
                result = super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._save_reports(self.args)  # a stream's report grows as it is read
        require_finite(self.model, "After the last step")
        return result

    def _run_identity(self) -> Identity:
        if self._train_prepared and self.train_dataset is self._train_prepared.dataset:
            data = self._train_prepared._identity()
        else:
            data = self._unprepared_identity(self.train_dataset)
        return resume.run_identity(data, self.args, isinstance(self.train_dataset, IterableDataset))

    def _take_after(self, checkpoint: Path) -> None:
        for change in resume.other_changes(checkpoint, self.model, self.args):
            warn(change)
        adapter = resume.stored_adapter(checkpoint)
        is_ours = adapter and self._chooses_token_rows
        if is_ours and adapter.get("trainable_token_indices") != self.model.active_peft_config.trainable_token_indices:
            token_rows.adopt_rows(self.model, adapter)
            warn(f"{checkpoint} trains other rows of the embedding than a new run would. The checkpoint's hold.")

    # Saving

    def _save_state(self, folder: Path) -> None:
        if self.args.should_save:
            run = resume.describe_run(self.model, self.args, self.data_reports["train"])
            resume.save_state(folder, self._run_identity(), self._stream, run)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        require_finite(self.model, f"At step {self.state.global_step}")
        # First, so that no complete checkpoint lacks it.
        self._save_state(Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}")
        self._save_reports(self.args)
        super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not _internal_call:
            folder = Path(output_dir or self.args.output_dir)
            require_finite(self.model, "When saving")
            if stale := from_every_rank(stale_files(folder, self.model, self.processing_class))[0]:
                beside = from_every_rank(f"{folder.resolve()}-{uuid.uuid4().hex[:6]}")[0]
                self.save_model(beside)
                raise ModelError(f"{stale} So that the run isn't lost, the model was saved in {beside}.")
            self._save_state(folder)
        super().save_model(output_dir, _internal_call)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            folder = self.args.output_dir
            name_the_models_in_card(Path(folder, "README.md"), self.model.config.name_or_path, Path(folder).name)

"""The part of the trainer that takes a step: folded, weighted, and with its losses told by source."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import ModelOutput
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.rows import SOURCES, WEIGHTS
from trl_ext.support import Row
from trl_ext.tokenizer import tokenizer_of
from trl_ext.training.batch_guard import ModelInputs
from trl_ext.training.eval_loss import EvalLoss
from trl_ext.training.step_plan import StepPlanner
from trl_ext.training.trainer_data import DataTrainer, Update
from trl_ext.training.weighted_loss import (
    ScoredStep,
    SourceLosses,
    require_weights_usable,
    target_weights,
    weight_of_update,
)


class StepTrainer(DataTrainer):
    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self._eval_loss: EvalLoss | None = None
        self._source_losses = SourceLosses()
        self._scored_step: ScoredStep | None = None
        self._update_weight: float | None = None
        self._planner = self._new_planner()

    def _probe_if_possible(self) -> None:
        """A sharded model only runs once it is wrapped, and one for `bf16_full_eval` is moved later. Those wait."""
        if not self._is_sharded and self.model.device.type == self.args.device.type:
            packed = "seq_lengths" in (getattr(self.train_dataset, "column_names", None) or ())
            self._planner.decide(self.model, packed=packed, must_isolate=self._must_isolate)

    def get_batch_samples(
        self, epoch_iterator: Iterator[ModelInputs], num_batches: int, device: torch.device
    ) -> Update:
        batches, tokens = super().get_batch_samples(epoch_iterator, num_batches, device)
        columns = getattr(self.train_dataset, "column_names", None) or ()
        if self._stream.pipeline.is_weighted if self._stream else WEIGHTS in columns:
            require_weights_usable(self)
            self._update_weight = weight_of_update(batches)
            if batches and self._update_weight is None and WEIGHTS in columns:
                raise ValueError(
                    f"The data has loss weights, and its column {WEIGHTS!r} doesn't reach the batches. Keep it in your "
                    "signature columns, and collate with the trainer's data_collator."
                )
        return batches, tokens

    def training_step(self, model: nn.Module, inputs: ModelInputs, *args: Any, **kwargs: Any) -> Tensor:
        with self._step(model, inputs, self._source_losses, is_training=True) as plain:
            return super().training_step(model, plain, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: ModelInputs, *args: Any, **kwargs: Any
    ) -> tuple[Tensor | None, ...]:
        inputs = self._eval_loss.without_repeats(inputs) if self._eval_loss else inputs
        sources = self._eval_loss.sources if self._eval_loss else SourceLosses()
        with self._step(model, inputs, sources, is_training=False) as plain:
            result = super().prediction_step(model, plain, *args, **kwargs)
        if self._eval_loss and result[0] is not None:
            self._eval_loss.add(result[0], inputs)
        return result

    def compute_loss(
        self,
        model: nn.Module,
        inputs: ModelInputs,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ModelOutput]:
        if self._scored_step is None:  # called by the user's own loop, whose backward pass comes later
            with self._step(
                model, inputs, self._source_losses if model.training else SourceLosses(), is_training=model.training
            ) as plain:
                result = StepTrainer.compute_loss(self, model, plain, return_outputs, num_items_in_batch)
            self._planner.folding.follow_in_backward(result[0] if return_outputs else result)
            return result
        multiplier = 1.0
        if num_items_in_batch is not None and self.args.average_tokens_across_devices:
            multiplier = self.accelerator.num_processes // self.get_tp_size()
        elif num_items_in_batch is None and model.training and self.is_in_train:
            multiplier = 1 / self.current_gradient_accumulation_steps
        with self._scored_step.weighing(num_items_in_batch, multiplier):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    @contextmanager
    def _step(
        self, model: nn.Module, inputs: ModelInputs, sources: SourceLosses, *, is_training: bool
    ) -> Iterator[ModelInputs]:
        """In `train`, a batch's loss is its part of the update's. Elsewhere it is the batch's own mean."""
        total = self._update_weight if is_training and self.is_in_train else None
        if total is None and WEIGHTS in inputs:
            total = float(target_weights(inputs).sum())
        self._scored_step = ScoredStep(inputs, sources, total)
        try:
            with self._planned(model, inputs), self._scored_step.watching(self._planner.model) as plain:
                yield plain
        finally:
            self._scored_step = None

    def _token_scores(self, rows: list[Row]) -> tuple[ModelOutput, Tensor]:
        """What TRL's output layer gives for each token of these prepared rows, and the tokens' weights."""
        batch = self._prepare_inputs(self.data_collator(rows))
        inputs = {name: value for name, value in batch.items() if name not in (WEIGHTS, SOURCES)}
        with torch.no_grad(), self.accelerator.autocast(), self._planned(self.model.eval(), inputs):
            return self.model(**inputs, fused_lm_head=True), target_weights(batch)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        self._eval_loss = eval_loss = EvalLoss(dataloader, self.accelerator, self.args.eval_batch_size)
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._eval_loss = None
        if (key := f"{metric_key_prefix}_loss") in output.metrics:
            output.metrics[key] = eval_loss.mean()
            output.metrics.update(eval_loss.sources.taken(key, self._source_names))
        return output

    @property
    def _source_names(self) -> list[str]:
        return list(dict.fromkeys(name for report in self.data_reports.values() for name in report.sources))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._source_names:
            logs.update(self._source_losses.taken("loss", self._source_names))
        super().log(logs, *args, **kwargs)

    def _planned(self, model: nn.Module, inputs: ModelInputs) -> AbstractContextManager[None]:
        if self._planner.model is not self._bare_model:
            self._planner = self._new_planner()
        packed = "position_ids" in inputs and "attention_mask" not in inputs
        runnable = model if self._is_sharded else self._bare_model
        return self._planner.step(runnable, packed=packed, must_isolate=self._must_isolate)

    def _new_planner(self) -> StepPlanner:
        options = {"has_router_loss": self.aux_loss_enabled, "flattens": self.padding_free}
        return StepPlanner(
            self._bare_model, tokenizer_of(self.processing_class), self.args, self.accelerator, **options
        )

    @property
    def _bare_model(self) -> nn.Module:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    @property
    def _is_sharded(self) -> bool:
        return self.is_deepspeed_enabled or self.is_fsdp_enabled

    @property
    def _must_isolate(self) -> bool:
        """What a custom collator lets documents see is its maker's business."""
        is_checked = getattr(self.args, "check_packing_isolation", True)
        return is_checked and isinstance(self.data_collator, DataCollatorForLanguageModeling)

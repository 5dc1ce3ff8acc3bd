"""`SFTTrainer`: TRL's trainer, with our parts hooked in."""

import inspect
import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import trl
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import ModelOutput
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.answering import Engine, RowLosses
from trl_ext.core import (
    WEIGHTS,
    AnyDataset,
    Hardware,
    ModelInputs,
    Row,
    chat_template_of,
    failing_together,
    is_peft_model,
    on_any_rank,
    untouched,
)
from trl_ext.errors import IncompatibleLibrary, warn
from trl_ext.fold import FoldOptions, Scorer, SoftBatch, is_prompt_tuned, takes_our_step
from trl_ext.memory import EvalMemory, Workload, allocator_capped, keep_to, limit_of, plan_before_step_one
from trl_ext.model import (
    add_stops,
    adopt_tower,
    can_take_rows,
    keep_4bit_weights_trainable,
    require_whole_stops,
    stop_ids_of,
)
from trl_ext.prepare import Prepared
from trl_ext.replay import Predictor, ReplayPlan, replay_obstacle
from trl_ext.runs import (
    ModelSource,
    Owner,
    Recorder,
    Run,
    changes_since,
    configured_checkpoint,
    hide_secrets,
    locked,
    match_token_rows,
    require_same_batches,
)
from trl_ext.training import batches, model_setup
from trl_ext.training.collators import WithImages, marker_collator
from trl_ext.training.data import (
    EvalDatasets,
    Reports,
    TrainingData,
    eval_splits,
    has_weights,
    planned_steps,
    stream_in,
    tokenizing_together,
)
from trl_ext.training.data_mode import choose_data_mode
from trl_ext.training.feeding import FeedingTrainer
from trl_ext.training.guards import AtTrainBegin, BatchGuard, ChangeGuard, FolderClaim, SaveCheck, StepGuard
from trl_ext.training.joining import Joiner
from trl_ext.training.judging import Judge, is_a_better_tie
from trl_ext.training.loss import EvalLoss, SourceLosses, WeightedLoss, own_mean, recorded_scores
from trl_ext.training.nodes import require_same_checkpoint, save_on_each_disk
from trl_ext.training.replaying import Replayer, replay_alone
from trl_ext.training.saving import SavingTrainer
from trl_ext.training.step import BatchBuffer, OptimizerStep, stored_capacities, syncing_at_the_last
from trl_ext.training.trl_seams import TrlConstructor, as_sft_config, check_seams, overridden

_LOSS_ONLY = "Scoring"  # the description of an evaluation that generates no answers


class SFTTrainer(SavingTrainer, FeedingTrainer):
    """`trl.SFTTrainer` with the same arguments. `data_reports` maps each split's name to its report."""

    _flops_of_a_token: int | None = None
    _planned: tuple[ModelSource, dict[Hashable, Prepared]] | None = None  # what a plan has loaded and prepared
    _last_engine: Engine | None = None
    _joiner: Joiner | None = None  # during a run that takes TRL's step with `join_batches`

    @wraps(trl.SFTTrainer.__init__, assigned=())  # type: ignore[misc]  # for its signature
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_seams(trl.SFTTrainer)
        given = inspect.signature(trl.SFTTrainer).bind(*args, **kwargs).arguments
        if isinstance(given["model"], os.PathLike):
            given["model"] = os.fspath(given["model"])
        config = given["args"] = as_sft_config(given.get("args"), given["model"])
        keep_to(limit_of(config), config.device)
        self._owner, self._during_the_run = Owner(), ExitStack()
        self._reports = Reports(config, self._owner)
        self.data_reports = self._reports.by_split
        with self._reports.saving():
            self._construct(given)

        self._weighted_loss, self._source_losses = WeightedLoss(), SourceLosses()
        self._eval_loss: EvalLoss | None = None  # during an evaluation
        self._step: OptimizerStep | None = None  # during a run, or an evaluation, that takes our step
        self._judge, self._row_losses = Judge(self._data, self._parent.task), RowLosses()
        self._rows_of_loaders: WeakKeyDictionary[DataLoader, AnyDataset] = WeakKeyDictionary()
        self._add_callbacks()
        self._scorer = self._new_scorer()
        if self._can_run_bare and getattr(self.model, "use_kernels", False):
            with untouched(self.model, config.device):
                self.model.train()  # which swaps in the Hub's kernels for this device, so that the probe tries those
        loading = {"was_given_loaded": not isinstance(given["model"], str), "can_run": self._can_run_bare}
        self._recorder = Recorder(self._scorer.model, self._tokenizer, config, self._data.vision, **loading)
        if self._can_run_bare:
            packed = "seq_lengths" in (getattr(self.train_dataset, "column_names", None) or ())
            self._scorer.probe(packed=packed and not self._data.vision, must_isolate=self._must_isolate)

    def _construct(self, given: dict[str, Any]) -> None:
        """Run TRL's constructor, which has us prepare the data, and fit the model to that data."""
        config, rows = given["args"], (given.get("train_dataset"), given.get("eval_dataset"))
        source, done = self._planned or (ModelSource(given["model"], config, given.get("processing_class")), None)
        mode = choose_data_mode(config, rows[0], given.get("data_collator"), source)
        self._parent = source.run
        self._borrows_template = bool(config.chat_template_path) and not chat_template_of(source.processing_class)
        constructor = TrlConstructor(given, mode, source)
        data = TrainingData(rows, config, mode, source, self.data_reports, given.get("formatting_func"), done)
        self._data = data
        stops_before = stop_ids_of(constructor.arguments["model"])
        with overridden(config, **constructor.overrides):
            super().__init__(**constructor.with_rows(data.train_rows, data.eval_rows))
        self._hardware = Hardware.of(self.accelerator)
        hide_secrets(config)
        save_on_each_disk(config, self._hardware)

        checkpoint = configured_checkpoint(config)
        model_setup.choose_default_rate(config, self.model, checkpoint)

        prepared = data.prepared_as(self.train_dataset)
        if mode.skips_preparation:
            self.data_collator = marker_collator(data.settings, config, self.processing_class) or self.data_collator
        elif prepared:
            self._reports.warn(*add_stops(self.model, self._tokenizer, prepared.report.stop_tokens, stops_before))
        else:
            raise IncompatibleLibrary("trl", "it no longer takes its training data from _prepare_dataset")
        self._check_collation(self._splits)
        if prepared and self._hardware.is_sharded:
            model_setup.require_images_in_all_or_none(prepared.report)
        self._chooses_token_rows = can_take_rows(self.model)
        note = model_setup.complete_adapter(
            self.model,
            self._tokenizer,
            config,
            prepared,
            constructor.new_tokens,
            has_optimizer=self.optimizer is not None,
            is_sharded=self._hardware.is_sharded,
        )
        self._reports.warn(*constructor.notes, note)

        # TRL's loss divides by the step's count of trained tokens, also for a model whose own loss takes no count, such
        # as Qwen3.5. Ulysses reduces the model's own loss, and a subclass's may ignore the count.
        uses_ulysses = getattr(self.accelerator.parallelism_config, "sp_enabled", False)
        self.model_accepts_loss_kwargs |= not (uses_ulysses or self._overridden_methods("compute_loss"))

    def _add_callbacks(self) -> None:
        self._claim, self._buffer = FolderClaim(self._owner), BatchBuffer()
        self._batch_guard = BatchGuard(self._data.mode, self.data_reports)
        self._step_guard = StepGuard(self.accelerator)
        self._start_a_loop()
        # These come first, as a logger may write into the folder.
        checks = [self.pop_callback(SaveCheck) or SaveCheck(), AtTrainBegin(self._plan_steps)]
        self.callback_handler.callbacks[:0] = [*checks, self._claim]
        guards = (self._batch_guard, self._step_guard, ChangeGuard(self._claim))
        for callback in (self._buffer, *guards):
            self.add_callback(callback)

    @property
    def _must_isolate(self) -> bool:
        """Whether a pack's sequences must be kept apart. What a custom collator lets them see is its maker's choice."""
        is_checked = getattr(self.args, "check_packing_isolation", True)
        return is_checked and isinstance(self.data_collator, DataCollatorForLanguageModeling)

    # The step

    def get_batch_samples(
        self, epoch_iterator: Iterator[ModelInputs], num_batches: int, device: torch.device
    ) -> tuple[list[ModelInputs], Tensor | None]:
        # A stream may fail on one rank alone, and the others would wait for it in the next collective.
        with failing_together(), tokenizing_together(self.train_dataset):
            drawn = list(map(self._without_filler_rows, islice(epoch_iterator, num_batches)))
        self._buffer.expect(len(drawn))
        self._batch_guard.observe(drawn, self.state.global_step + 1)
        if self._hardware.processes == 1 and drawn and isinstance(labels := drawn[0].get("labels"), Tensor):
            device = labels.device  # so that the count of batches on the host isn't copied there and back
        drawn, tokens = super().get_batch_samples(iter(drawn), num_batches, device)
        if drawn and has_weights(self.train_dataset):
            self._require_weights_usable()
            if not self._weighted_loss.start_step(drawn) and not stream_in(self.train_dataset):
                raise ValueError(
                    f"The data has loss weights, and its column {WEIGHTS!r} doesn't reach the batches. Keep it in your "
                    "signature columns, and collate with the trainer's data_collator."
                )
        return drawn, tokens

    def _without_filler_rows(self, batch: ModelInputs) -> ModelInputs:
        return batches.without_filler_rows(batch, is_last=self.accelerator.gradient_state.end_of_dataloader)

    def _prepare_inputs(self, inputs: ModelInputs) -> ModelInputs:
        """Keep the weights in float32. Under DeepSpeed, each float would be cast to the model's dtype."""
        prepared = super()._prepare_inputs(inputs)
        return prepared | {WEIGHTS: inputs[WEIGHTS].to(self.args.device)} if WEIGHTS in inputs else prepared

    def _takes_our_step(self) -> bool:
        own_code = self._overridden_methods("compute_loss", "_prepare_inputs", "_prepare_input")
        own_code += [name for name in ("compute_loss_func", "label_smoother") if getattr(self, name)]
        return takes_our_step(
            self.args,
            self._hardware,
            self._current_scorer(),
            own_code=own_code,
            trls_loss=self._trls_loss,
            wrapper=self._wrapper,
            vision=self._data.vision,
        )

    def _trls_loss(self, model: nn.Module, batch: ModelInputs) -> Tensor:
        """Return what TRL alone computes for a batch, and keep that out of the logs."""
        with overridden(self, _metrics=defaultdict(lambda: defaultdict(list)), _total_train_tokens=0):
            return super().compute_loss(model, batch)

    def _plan_steps(self) -> None:
        """Choose the step and its micro-batch sizes, and print them. Refuse a run that doesn't fit."""
        args, checkpoint, is_ours = self.args, self._claim.checkpoint, self._takes_our_step()
        workload = Workload.of(self._data.prepared_as(self.train_dataset), args)
        if self._replayer and args.replay_fraction:
            workload = self._replayer.plan.workload(workload, args, args.world_size)
        stored = stored_capacities(checkpoint.state.get("memory_plan") if checkpoint else None, args)
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        optimizer = optimizer if isinstance(optimizer, torch.optim.Optimizer) else None
        loss_only = args.prediction_loss_only or not self.compute_metrics
        evaluation = self._eval_memory(self.eval_dataset, is_ours, loss_only, keeps_batches=not args.batch_eval_metrics)
        how: Row = {"can_split": is_ours, "evaluation": evaluation}
        with failing_together():
            plan = plan_before_step_one(
                self._scorer, self._tokenizer, workload, args, self._hardware, optimizer, stored, **how
            )
        self._during_the_run.enter_context(allocator_capped(limit_of(args), args.device))
        step = OptimizerStep(self._scorer, self.accelerator, self.compute_loss_context_manager, plan)
        self._stored_plan = step.stored_plan
        # Ranks that split one batch would have to join alike, and each has another amount of memory free.
        splits_a_batch = self._hardware.is_sequence_parallel or self._hardware.is_tensor_parallel
        if plan and not (is_ours or splits_a_batch) and getattr(args, "join_batches", False):
            self._joiner = Joiner.within(plan, step.splitter, self._tokenizer.pad_token_id)
        if on_any_rank(not (plan and self._joiner) or is_ours):
            self._joiner = None
        self._use_step(step if is_ours else None)
        with failing_together():
            if is_ours and plan and workload.is_known:
                # Without a limit, a CPU's memory gives no error to catch.
                if not self._hardware.is_sharded and (args.device.type != "cpu" or limit_of(args)):
                    step.try_the_largest(plan, has_optimizer_state=bool(optimizer and optimizer.state))
                self.accelerator.print(plan.line(step.largest_micro_batch(plan), args.device.type))
        if self._replayer and not checkpoint:
            self._replayer.write_samples(Predictor(self._engine()))
        if self._judge.is_on:
            for name, rows in eval_splits(self.eval_dataset).items():
                self._judge.require_answers(name, rows, self._engine())

    def _eval_memory(self, rows: EvalDatasets, is_ours: bool, loss_only: bool, *, keeps_batches: bool) -> EvalMemory:
        # A subclass may return anything in place of the logits.
        logits = not (loss_only or self._overridden_methods("evaluate", "evaluation_loop", "prediction_step"))
        how = (is_ours, logits, keeps_batches, self.preprocess_logits_for_metrics)
        return EvalMemory(self._current_scorer(), self.args, self._hardware, eval_splits(rows).values(), *how)

    def _use_step(self, step: OptimizerStep | None) -> None:
        self._step = step
        self._collate_for_our_step(bool(step or self._joiner))

    def _collate_for_our_step(self, is_ours: bool) -> None:
        if isinstance(self.data_collator, WithImages):
            self.data_collator.for_our_step = is_ours

    def _for_the_model(self, batch: ModelInputs) -> ModelInputs:
        return self.data_collator.as_the_processor_would(batch) if isinstance(self.data_collator, WithImages) else batch

    def training_step(self, model: nn.Module, inputs: ModelInputs, num_items_in_batch: Tensor | None = None) -> Tensor:
        """In our step, buffer the batches, and run forward and backward when the optimizer step's last one arrives."""
        due, loss, counted = [inputs], None, self._total_train_tokens
        self._tokens_of_the_batch = 0  # of all ranks. A step's buffered batches count with its last.
        # No batch is expected under a subclass's own get_batch_samples.
        if (self._step or self._joiner) and self.is_in_train and self._buffer.expected:
            if not (due := self._buffer.add(inputs)):
                return torch.zeros((), device=self.args.device)
            loss = self._take_our_step(model, due, num_items_in_batch)
        if loss is None:
            loss = self._take_trls_steps(model, due, num_items_in_batch)
        self._step_guard.losses.append(loss)
        self._tokens_of_the_batch = self._total_train_tokens - counted
        return loss

    def _take_our_step(self, model: nn.Module, due: list[ModelInputs], tokens: Tensor | None) -> Tensor | None:
        if not self._step or any("labels" not in batch for batch in due):
            return None
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        shares = self._weighted_loss.shares(due, None if tokens is None else max(float(tokens), 1) / ranks)
        return self._our_loss(model, due, shares, self._source_losses, *self._replayed())

    def _our_loss(
        self,
        model: nn.Module,
        due: list[ModelInputs],
        shares: list[Tensor],
        sources: SourceLosses,
        replayed: SoftBatch | None = None,
    ) -> Tensor | None:
        """Return the loss, and note the metrics as TRL's `compute_loss` would for each batch."""
        if not self._step or not (scored := self._step.score(model, due, shares, replayed)):
            return None
        if torch.is_grad_enabled():
            self._note_replayed(scored.replay_loss)
            self._row_losses.add(scored.answers, (self.state.global_step + 1) / max(self.state.max_steps, 1))
        metrics = self._metrics["train" if self.model.training else "eval"]
        for batch, scores, (entropy, accuracy, tokens) in zip(due, scored.scores, scored.metrics.tolist(), strict=True):
            sources.add(batch, [scores])
            metrics["entropy"].append(entropy)
            metrics["mean_token_accuracy"].append(accuracy)
            self._total_train_tokens += int(tokens) * self.model.training
        metrics["num_tokens"] = [self._total_train_tokens]
        return scored.loss

    def _take_trls_steps(self, model: nn.Module, due: list[ModelInputs], tokens: Tensor | None) -> Tensor:
        """Run TRL's `training_step` on each batch. Only the last exchanges gradients."""
        if replayed := self._replayed(self._train_batch_size):
            self._note_replayed(replay_alone(model, replayed, self.accelerator, self.compute_loss_context_manager))
        parts = due
        # The inputs for images have no row for each row of the batch.
        if self._batches_take_chats and self.is_in_train and not self._data.vision:
            parts = [part for batch in parts for part in batches.split_by_rows(batch, self._train_batch_size)]
        if self._joiner and tokens is not None:  # else each batch has a mean of its own
            parts = self._joiner(parts)
        parts, scaling = list(map(self._for_the_model, parts)), {}
        if len(parts) != len(due):  # TRL divides a batch's mean by this, so the parts weigh what the batches did
            accumulated = self.current_gradient_accumulation_steps * len(parts) / len(due)
            scaling = {"current_gradient_accumulation_steps": accumulated}
        is_ddp = self._hardware.processes > 1 and not self._hardware.is_sharded
        losses = []
        with overridden(self, **scaling), closing(syncing_at_the_last(parts, self.accelerator)) as in_turn:
            for part in in_turn:
                syncing = self.accelerator.no_sync(model) if is_ddp and part is not parts[-1] else nullcontext()
                with syncing, self._scoring(model, part), self._weighted_loss.required_for(part):
                    losses.append(super().training_step(model, part, tokens))
        return sum(losses[1:], losses[0])

    def prediction_step(
        self, model: nn.Module, inputs: ModelInputs, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, ...]:
        inputs, loss = self._without_filler_rows(inputs), None
        if self._eval_loss and prediction_loss_only and "labels" in inputs and not self._hardware.is_sharded:
            with torch.no_grad():
                loss = self._our_loss(model, [inputs], [own_mean(inputs)], self._eval_loss.sources)
        result: tuple[Tensor | None, ...] = (loss, None, None)
        if loss is None:
            inputs = self._for_the_model(inputs)
            with self._scoring(model, inputs), self._weighted_loss.required_for(inputs):
                result = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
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
        """Return TRL's loss, or the weighted one in its place. TRL's call also gathers the metrics."""
        # The scores are the wrapper's, as DDP must see the backward pass go through its output.
        with self._scoring(model, inputs), recorded_scores(model, inputs) as scores:
            result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss = result[0] if return_outputs else result
        if WEIGHTS in inputs:
            is_in_step = self.is_in_train and model.training
            loss = self._weighted_loss(scores[0], inputs, is_in_step=is_in_step)
            accumulated = self.current_gradient_accumulation_steps if is_in_step else 1
            if self.aux_loss_enabled:
                loss = loss + self.router_aux_loss_coef * scores[0].aux_loss / accumulated
            if num_items_in_batch is None:  # the caller then divides by the number of batches
                loss = loss * accumulated
        self._scorer.fold_backward_too(loss)  # in a loop of the user's, that comes later
        return (loss, result[1]) if return_outputs else loss

    @contextmanager
    def _scoring(self, model: nn.Module, inputs: ModelInputs) -> Iterator[None]:
        """Share prefixes within the batch, and count its loss by source. Of nested blocks, the outermost does both."""
        is_outermost = not self._current_scorer().is_folding
        wrapper = model if self._hardware.is_sharded else None
        with (
            self._scorer.folding(inputs, wrapper=wrapper, must_isolate=self._must_isolate),
            recorded_scores(self._scorer.model, inputs) as scores,
        ):
            yield
        if is_outermost and (self._eval_loss or model.training):
            (self._eval_loss.sources if self._eval_loss else self._source_losses).add(inputs, scores)

    def _current_scorer(self) -> Scorer:
        if self._scorer.model is not self._bare_model:
            self._scorer = self._new_scorer()
        return self._scorer

    def _new_scorer(self) -> Scorer:
        model, settings = self._bare_model, self._data.settings
        keep_4bit_weights_trainable(model)
        running = {"flattens": self.padding_free, "device": self.args.device, "autocast": self.accelerator.autocast}
        options = FoldOptions.for_run(self.args, self._hardware, model.config, **running)
        if settings.packing and settings.strategy.shares:
            advice = "Packs of 'shared_prefix' then cost many times max_length; use packing_strategy='bfd'."
            options = replace(options, advice=advice)
        return Scorer(model, self._tokenizer, options)

    def floating_point_ops(self, inputs: ModelInputs) -> int:
        """transformers counts the parameters for each batch, which walks the whole model."""
        if "input_ids" not in inputs:
            return super().floating_point_ops(inputs)
        if self._flops_of_a_token is None:
            self._flops_of_a_token = super().floating_point_ops({"input_ids": torch.zeros(1)})
        return self._flops_of_a_token * inputs["input_ids"].numel()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # transformers puts the other steps' mean, or 0, in the place of a NaN.
        if "loss" in logs and self._step_guard.has_unlogged_nan:
            logs["loss"], self._step_guard.has_unlogged_nan = math.nan, False
        if "loss" in logs and (names := self._reports.source_names):
            logs.update(self._source_losses.pop_means("loss", names))
        super().log(logs, *args, **kwargs)

    # Replay

    def _replay_plan(self) -> ReplayPlan | None:
        if not getattr(self.args, "replay_fraction", None):
            return None
        data, processing_class = self._data, self.processing_class
        plan = ReplayPlan.of(processing_class, data.settings, data.train_rows, is_base=self._borrows_template)
        splits = [None] if data.formatting_func else [data.train_rows, *eval_splits(data.eval_rows).values()]
        prepared = data.prepared_as(self.train_dataset)
        return plan.with_earlier_rows(self._parent, splits, prepared, processing_class, data.settings, self.args)

    def _start_replay(self, checkpoint: Run | None) -> None:
        """Call this before a checkpoint's weights replace the starting model's."""
        args = self.args
        if checkpoint and getattr(args, "replay_fraction", 0) is None:
            args.replay_fraction = checkpoint.optimizer_options.get("replay_fraction")
        obstacle = "prompt tuning" if is_prompt_tuned(self.model) else replay_obstacle(args, self._hardware)
        if obstacle and getattr(args, "replay_fraction", None):
            raise ValueError(f"Replay doesn't work with {obstacle}. Set replay_fraction=0.")
        self.pop_callback(Replayer)
        plan = None if obstacle else self._replay_plan()
        self._replayer = Replayer(plan, args, planned_steps(args, self.data_reports["train"])) if plan else None
        if self._replayer:
            self.add_callback(self._replayer)
        if self._replayer and checkpoint:
            is_at_hand = self._can_run_bare and not self.state.global_step and self._recorder.began_as(checkpoint)
            self._replayer.resume(checkpoint, Predictor(self._engine()) if is_at_hand else None)

    def _replayed(self, size: int | None = None) -> list[SoftBatch]:
        return self._replayer.due(self.state.global_step, size) if self._replayer and self.is_in_train else []

    def _note_replayed(self, loss: float) -> None:
        if self._replayer and self._replayer.is_due(self.state.global_step):
            self._metrics["train"]["replay_kl"].append(self._replayer.mean_divergence(self.state.global_step, loss))

    # Evaluating

    def _engine(self) -> Engine:
        """One engine serves the whole run, as it probes the model and measures its memory once."""
        engine, scorer = self._last_engine, self._current_scorer()
        if not (engine and engine.scorer is scorer and engine.wrapper is self._wrapper):
            how = (self.accelerator.autocast, limit_of(self.args), self._wrapper, self._data.vision, scorer)
            self._last_engine = engine = Engine(self._bare_model, self._tokenizer, self.args.device, *how)
        return engine

    def _task_metrics(self, dataloader: DataLoader, prefix: str) -> dict[str, float]:
        engine, judge = self._engine(), self._judge
        questions = judge.require_answers(prefix, self._rows_of_loaders.get(dataloader), engine)
        look_for_a_signal = partial(self._loop.on_prediction_step, self.args, self.state)
        return judge.logs(judge.answerer(engine).answers(questions, after_a_batch=look_for_a_signal), prefix)

    def _determine_best_metric(self, metrics: dict[str, float], trial: object) -> bool:
        """Checkpoints often get equally many answers right, and then the lower loss decides."""
        if super()._determine_best_metric(metrics, trial):
            return True
        name = self.args.metric_for_best_model
        if is_better := bool(self._judge.is_on and name and is_a_better_tie(metrics, self.state, name)):
            self.state.best_global_step = self.state.global_step
        return is_better

    def evaluate(self, eval_dataset: EvalDatasets = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self._reports.saving():
            if self._data.mode.skips_preparation:
                self._check_collation(eval_splits(eval_dataset))
            return super().evaluate(eval_dataset, *args, **kwargs)

    def losses_on(self, dataloader: DataLoader, prefix: str) -> dict[str, float]:
        """Return the loss, also by source, and leave no trace in the logs or the random state."""
        with untouched(self.model, self.args.device):
            metrics = self.evaluation_loop(dataloader, _LOSS_ONLY, True, metric_key_prefix=prefix).metrics
        self._metrics["eval"].clear()
        return {name: value for name, value in metrics.items() if name.startswith(f"{prefix}_loss")}

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if not self.is_in_train:
            rows, args = getattr(dataloader, "dataset", None), self.args
            self._data.require_fit(self.model, eval_splits(rows))
            is_ours = self._can_run_bare and self._takes_our_step()
            loss_only = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
            keeps_batches = description == "Prediction" or not args.batch_eval_metrics
            with failing_together():
                memory = self._eval_memory(rows, is_ours, loss_only, keeps_batches=keeps_batches)
                most = memory.require_fit_now(has_trained=self.state.global_step > 0)
            around = self.compute_loss_context_manager
            self._use_step(OptimizerStep(self._scorer, self.accelerator, around, None, most) if is_ours else None)
        self._eval_loss = eval_loss = EvalLoss()
        try:
            with tokenizing_together(self._rows_of_loaders.get(dataloader)):
                output = super().evaluation_loop(
                    dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
                )
        finally:
            self._eval_loss = None
            self._collate_for_our_step(self.is_in_train and bool(self._step or self._joiner))
        if (key := f"{metric_key_prefix}_loss") in output.metrics:
            output.metrics[key] = eval_loss.mean()
            output.metrics.update(eval_loss.sources.pop_means(key, self._reports.source_names))
        if self._judge.is_on and description != _LOSS_ONLY:
            output.metrics.update(self._task_metrics(dataloader, metric_key_prefix))
        return output

    # Starting and resuming

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        with locked(Path(self.args.output_dir), self._bare_model.config.name_or_path):
            checkpoint = None
            with failing_together():
                if resume_from_checkpoint is True:
                    checkpoint = Run(self.args.output_dir).last_checkpoint()
                elif resume_from_checkpoint:
                    checkpoint = Run(resume_from_checkpoint)
            require_same_checkpoint(checkpoint)
            self._claim.checkpoint = checkpoint
            self._get_ready(checkpoint)
            gathering = model_setup.gathering_the_lm_head(self._bare_model) if self.is_fsdp_enabled else nullcontext()
            try:
                with self._reports.saving(), gathering, self._during_the_run:
                    return super().train(checkpoint.name if checkpoint else None, *args, **kwargs)
            finally:
                self.is_in_train = False
                self._collate_for_our_step(False)
                self._reports.save()  # a stream's report grows as it is read

    def _get_ready(self, checkpoint: Run | None) -> None:
        """Make each check that comes before step 1."""
        model, hardware = self.model, self._hardware
        model_setup.choose_default_rate(self.args, model, checkpoint)
        if checkpoint:
            self._match_checkpoint(checkpoint)
        else:
            require_whole_stops(self._tokenizer, self.data_reports["train"].stop_tokens)
        self._data.require_fit(model, self._splits)
        self._recorder.check_base(self._bare_model, is_sharded=hardware.is_sharded)
        self._reports.warn(
            model_setup.replace_unusable_pad_token(model, self._tokenizer, self.data_collator),
            model_setup.prepare_for_training(model, self.args, hardware),
        )
        is_ddp = any(isinstance(module, DistributedDataParallel) for module in self.model_wrapped.modules())
        if hardware.processes > 1 and not hardware.is_sharded and not is_ddp:
            # Evaluating marks the model as prepared. It would then get no DDP wrapper, and each rank would train alone.
            model.__dict__.pop("_is_accelerate_prepared", None)
            self.model_wrapped = model
        self._flops_of_a_token = None
        self._row_losses = checkpoint.row_losses if checkpoint else RowLosses()
        self._start_replay(checkpoint)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> LRScheduler:
        """A warm-up starts at a learning rate of 0, so a run of one step would learn nothing with one."""
        has_warm_up = self.args.get_warmup_steps(num_training_steps) and self.args.lr_scheduler_type != "constant"
        if num_training_steps > 1 or self.lr_scheduler is not None or not has_warm_up:
            return super().create_scheduler(num_training_steps, optimizer)
        warn("The warm-up is shortened to 0 steps, as the run's only step would have had a learning rate of 0.")
        with overridden(self.args, warmup_steps=0):
            return super().create_scheduler(num_training_steps, optimizer)

    def _match_checkpoint(self, checkpoint: Run) -> None:
        """Prepare again what the checkpoint's options change, and check that the run is the same."""
        data = self._data

        def prepare(rows: AnyDataset, name: str) -> AnyDataset:
            return self._prepare_dataset(rows, self.processing_class, self.args, False, data.formatting_func, name)

        if data.prepared_as(self.train_dataset) and data.restart_for(checkpoint):
            with self._reports.saving():
                self.train_dataset = prepare(data.train_rows, "train")
                if isinstance(data.eval_rows, dict):
                    self.eval_dataset = {name: prepare(rows, name) for name, rows in data.eval_rows.items()}
                elif data.eval_rows is not None:
                    self.eval_dataset = prepare(data.eval_rows, "eval")
                self._check_collation(self._splits)
        with failing_together():
            if not self.args.ignore_data_skip:
                rows = self.train_dataset
                prepared, stream = data.prepared_as(rows), stream_in(rows)
                require_same_batches(checkpoint, data.identity(rows), prepared, stream, data.train_rows)
            for change in changes_since(checkpoint, self.model, self.args):
                warn(change)
            if is_peft_model(self.model):
                adopt_tower(self.model, checkpoint.adapter_config)
            if self._chooses_token_rows:
                match_token_rows(self.model, checkpoint)

"""`SFTTrainer`: TRL's trainer, with our parts hooked in. Only this module calls or overrides TRL's private methods."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import ModelOutput

from trl_ext.config import CHECKPOINT_MINUTES
from trl_ext.core import (
    IMAGES,
    SOURCES,
    WEIGHTS,
    AnyDataset,
    ModelInputs,
    ProcessingClass,
    Row,
    acting_alone,
    failing_together,
    tokenizer_of,
    untouched,
    with_later_options,
)
from trl_ext.errors import warn
from trl_ext.fold import Scorer
from trl_ext.model import (
    ModelRecord,
    add_stops,
    can_take_rows,
    name_the_models_in_card,
    require_finite,
    require_targets_matched,
    require_whole_stops,
    restore_weights,
    stop_ids_of,
    stored_run,
    writing_weights,
)
from trl_ext.prepare import differences
from trl_ext.train.batching import Chats, collate_rows, rows_in_last_batch, without_repeats
from trl_ext.train.checkpoints import UnaskedCheckpoints
from trl_ext.train.collated_labels import Collate
from trl_ext.train.collator import marker_collator
from trl_ext.train.data import EvalDatasets, Reports, TrainingData, eval_splits, has_weights, stream_in
from trl_ext.train.data_mode import data_mode
from trl_ext.train.eval_loss import EvalLoss
from trl_ext.train.guards import BatchGuard, ChangeGuard, FolderClaim, SaveCheck, StepGuard
from trl_ext.train.image_collator import WithImages, collator_for
from trl_ext.train.loaders import (
    by_token_counts,
    keeping_the_last_batch,
    stream_loader,
    train_sampler,
    with_workers_apart,
)
from trl_ext.train.loss import SourceLosses, WeightedLoss, own_mean, recorded_scores, require_weights_usable
from trl_ext.train.memory import AtTrainBegin, stored_plan
from trl_ext.train.model_source import ModelSource
from trl_ext.train.parts import each_part
from trl_ext.train.rate import plain_rate, settle_rate
from trl_ext.train.resume import (
    check_state,
    configured_checkpoint,
    data_seed,
    last_complete_checkpoint,
    match_token_rows,
    other_changes,
    save_state,
)
from trl_ext.train.run_folder import RunFolders, is_model_card, locked
from trl_ext.train.saver import Recorder, hide_secrets
from trl_ext.train.setup import (
    complete_adapter,
    divides_by_the_count,
    fold_options,
    gathering_the_output_layer,
    has_plain_loss,
    is_sharded,
    must_isolate,
    prepare_for_training,
    require_images_in_step,
)
from trl_ext.train.trl_constructor import TrlConstructor, as_sft_config, check_seams, incompatible_trl
from trl_ext.train.update import Updates, WaitingBatches, planned_updates


class SFTTrainer(trl.SFTTrainer):
    """`trl.SFTTrainer` with the same arguments. `data_reports` maps each split's name to its report."""

    data_collator: Collate
    train_dataset: AnyDataset
    eval_dataset: EvalDatasets
    _signature_columns: list[str]
    model_accepts_loss_kwargs: bool
    _batches_take_chats = False
    _real_in_last_batch: int | None = None

    @wraps(trl.SFTTrainer.__init__, assigned=())  # type: ignore[misc]  # for its signature
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_seams(trl.SFTTrainer)
        given = inspect.signature(trl.SFTTrainer).bind(*args, **kwargs).arguments
        config = given["args"] = as_sft_config(given.get("args"), given["model"])
        self._folders = RunFolders()
        self._reports = Reports(config, self._folders)
        self.data_reports = self._reports.by_split
        with self._reports.saving():
            source = ModelSource(given)
            mode = data_mode(config, given.get("train_dataset"), given.get("data_collator"), source)
            constructor = TrlConstructor(given, mode, source)
            self._data = data = TrainingData(constructor.arguments, mode, self._reports)
            stops_before = stop_ids_of(constructor.arguments["model"])
            with constructor.call(data.train_rows, data.eval_rows) as arguments:
                super().__init__(**arguments)
            hide_secrets(config)
            settle_rate(config, self.model, configured_checkpoint(config))
            if constructor.asked_targets and not configured_checkpoint(config):
                require_targets_matched(self.model, constructor.asked_targets)
            if mode.skips_preparation:
                self.data_collator = marker_collator(data.settings, config, self.processing_class) or self.data_collator
            elif prepared := data.prepared_as(self.train_dataset):
                tokenizer = tokenizer_of(self.processing_class)
                self._reports.warn(*add_stops(self.model, tokenizer, prepared.report.stop_tokens, stops_before))
            else:
                raise incompatible_trl("it no longer takes its training data from _prepare_dataset")
            self._check_collation(self._splits)
            self._chooses_token_rows = can_take_rows(self.model)
            training = data.splits.get("train")
            self._reports.warn(
                constructor.note, complete_adapter(self, given["model"], training, constructor.new_tokens)
            )
            require_images_in_step(self, training)
            self.model_accepts_loss_kwargs |= divides_by_the_count(self, SFTTrainer)

        self._weighted_loss, self._source_losses = WeightedLoss(), SourceLosses()
        self._eval_loss: EvalLoss | None = None  # during an evaluation
        self._batch_guard, self._step_guard = BatchGuard(mode, self._reports), StepGuard(self.accelerator)
        self._claim, self._checkpoints = (
            FolderClaim(self._folders),
            UnaskedCheckpoints(getattr(config, "checkpoint_minutes", CHECKPOINT_MINUTES)),
        )
        # First, as a logger may write into the folder.
        checks = [self.pop_callback(SaveCheck) or SaveCheck(), AtTrainBegin(self._plan_updates)]
        self.callback_handler.callbacks[:0] = [*checks, self._claim]
        self._updates: Updates | None = None  # during a run, or an evaluation, whose loss is plain
        self._waiting = WaitingBatches()
        self.add_callback(self._waiting)
        for callback in (self._batch_guard, self._step_guard, ChangeGuard(self._claim), self._checkpoints):
            self.add_callback(callback)
        self._scorer = self._new_scorer()
        # A sharded model only runs once it is wrapped, and one for `bf16_full_eval` is moved later. Those wait.
        can_run = not is_sharded(self) and self.model.device.type == config.device.type
        loading = {"was_given_loaded": not isinstance(given["model"], str), "can_run": can_run}
        self._recorder = Recorder(
            self._scorer.model, tokenizer_of(self.processing_class), config, data.vision, **loading
        )
        if can_run:
            packed = "seq_lengths" in (getattr(self.train_dataset, "column_names", None) or ())
            self._scorer.probe(packed=packed and not data.vision, must_isolate=must_isolate(self))

    # The data

    @property
    def _splits(self) -> dict[str, AnyDataset]:
        return {"train": self.train_dataset, **eval_splits(self.eval_dataset)}

    def _prepare_dataset(
        self,
        dataset: AnyDataset,
        processing_class: ProcessingClass,
        args: trl.SFTConfig,
        packing: bool,
        formatting_func: Callable[[Row], str] | None,
        dataset_name: str,
    ) -> AnyDataset:
        # A subclass with its own list of columns drops the others later.
        has_own_list = (
            type(self)._set_signature_columns_if_needed is not trl.SFTTrainer._set_signature_columns_if_needed
        )
        keeps_columns = has_own_list or not args.remove_unused_columns
        return self._data.prepare(dataset, dataset_name, processing_class, formatting_func, keeps_columns=keeps_columns)

    def _adapt_collation(self, dataset: AnyDataset) -> None:
        """Let the columns that our collators read reach them. The user may have replaced the collator since."""
        self.data_collator = collator_for(dataset, self.data_collator, self._data.vision)
        if (further := getattr(self.data_collator, "further_columns", ())) or self._signature_columns:
            self._set_signature_columns_if_needed()
            columns = [name for name in self._signature_columns if name not in (WEIGHTS, SOURCES, IMAGES)]
            self._signature_columns = list(dict.fromkeys([*columns, *further]))
        if has_weights(dataset):
            require_weights_usable(self)

    def _check_collation(self, splits: dict[str, AnyDataset]) -> None:
        for name, dataset in splits.items():
            self._adapt_collation(dataset)
            if self._data.mode.labels_come_late and isinstance(dataset, Dataset):
                self._data.check_collated(name, self._remove_unused_columns(dataset), self.data_collator)
            elif self._data.mode.labels_come_late:
                self._data.check_collated(name, dataset, self._get_collator_with_removed_columns(self.data_collator))

    def _get_train_sampler(self, train_dataset: AnyDataset | None = None) -> Sampler | None:
        rows = self.train_dataset if train_dataset is None else train_dataset
        stock = super()._get_train_sampler(train_dataset)
        return train_sampler(stock, rows, self._data.settings, data_seed(self.args), lambda: self.state.epoch)

    def _get_dataloader(
        self,
        dataset: AnyDataset,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[AnyDataset], Sampler] | None = None,
        is_training: bool = False,
        **kwargs: Any,
    ) -> DataLoader:
        self._adapt_collation(dataset)
        sampler_fn = sampler_fn and partial(by_token_counts, self, sampler_fn)
        if stream := stream_in(dataset):
            collate = self._get_collator_with_removed_columns(self.data_collator)
            self.accelerator.dataloader_config.dispatch_batches = False
            by_chat = is_training and not self._data.mode.collator
            self._batches_take_chats |= by_chat
            return self.accelerator.prepare(
                stream_loader(stream, collate, batch_size, self.args, is_training=is_training, by_chat=by_chat)
            )
        load = partial(
            super()._get_dataloader, description=description, batch_size=batch_size, is_training=is_training, **kwargs
        )
        if not is_training or not isinstance(dataset, Dataset):
            with nullcontext() if is_training else keeping_the_last_batch(self.args):
                return with_workers_apart(load(dataset, sampler_fn=sampler_fn))
        rows, prepared = dataset, self._data.prepared_as(dataset)
        sampler = None
        if prepared and prepared.chats is not None and sampler_fn:
            chats = Chats(self._remove_unused_columns(dataset, description), prepared.chats)
            if (sampler := chats.sampler(dataset, sampler_fn)) is not None:
                rows, self._batches_take_chats = chats, True
        if sampler is None and sampler_fn:
            sampler = sampler_fn(dataset)
        self._real_in_last_batch = real = rows_in_last_batch(
            rows if sampler is None else sampler, batch_size, self.args
        )
        collate = self.data_collator
        if rows is not dataset or real is not None:
            self.data_collator = partial(collate_rows, collate, adds_sizes=real is not None)
        try:
            return with_workers_apart(load(rows, sampler_fn=sampler_fn and (lambda _: sampler)))
        finally:
            self.data_collator = collate

    # The step

    def get_batch_samples(
        self, epoch_iterator: Iterator[ModelInputs], num_batches: int, device: torch.device
    ) -> tuple[list[ModelInputs], Tensor | None]:
        if self.is_in_train and self.state.global_step >= self.state.max_steps:  # resumed from its last checkpoint
            self.control.should_training_stop = True
            return [], None
        # A stream may fail on one rank alone, and the others would wait for it in the next collective.
        with failing_together():
            batches = list(islice(epoch_iterator, num_batches))
        batches = without_repeats(batches, self._real_in_last_batch, self.accelerator)
        self._waiting.expect(len(batches))
        self._batch_guard.observe(batches, self.state.global_step + 1)
        batches, tokens = super().get_batch_samples(iter(batches), num_batches, device)
        if batches and has_weights(self.train_dataset):
            require_weights_usable(self)
            if not self._weighted_loss.start_update(batches) and not stream_in(self.train_dataset):
                raise ValueError(
                    f"The data has loss weights, and its column {WEIGHTS!r} doesn't reach the batches. Keep it in your "
                    "signature columns, and collate with the trainer's data_collator."
                )
        return batches, tokens

    def _prepare_inputs(self, inputs: ModelInputs) -> ModelInputs:
        """Keep the weights in float32. Under DeepSpeed, each float would be cast to the model's dtype."""
        prepared = super()._prepare_inputs(inputs)
        return prepared | {WEIGHTS: inputs[WEIGHTS].to(self.args.device)} if WEIGHTS in inputs else prepared

    def _plan_updates(self) -> None:
        prepared, is_plain = self._data.prepared_as(self.train_dataset), has_plain_loss(self, SFTTrainer)
        self._updates = planned_updates(
            self, self._current_scorer(), prepared, self._claim.checkpoint, is_plain=is_plain
        )
        self._collate_for_the_fold(bool(self._updates))

    def _collate_for_the_fold(self, folds: bool) -> None:
        if isinstance(self.data_collator, WithImages):
            self.data_collator.folds = folds

    def _unfolded(self, batch: ModelInputs) -> ModelInputs:
        return self.data_collator.unfolded(batch) if isinstance(self.data_collator, WithImages) else batch

    def training_step(self, model: nn.Module, inputs: ModelInputs, num_items_in_batch: Tensor | None = None) -> Tensor:
        """In a run whose loss is plain, an update's batches wait for its last, which returns the loss of all."""
        batches = self._waiting.add(inputs) if self._updates and self.is_in_train else [inputs]
        if not batches:
            return torch.zeros((), device=self.args.device)
        is_update = self.is_in_train and self._waiting.expected  # none are, under a subclass's own get_batch_samples
        loss = self._step_as_a_whole(model, batches, num_items_in_batch) if is_update else None
        if loss is None:
            loss = self._step_by_batch(model, batches, num_items_in_batch)
        self._step_guard.losses.append(loss)
        return loss

    def _step_as_a_whole(self, model: nn.Module, batches: list[ModelInputs], tokens: Tensor | None) -> Tensor | None:
        if not self._updates or any("labels" not in batch for batch in batches):
            return None
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        shares = self._weighted_loss.shares(batches, None if tokens is None else max(float(tokens), 1) / ranks)
        return self._scored_as_a_whole(model, batches, shares, self._source_losses)

    def _scored_as_a_whole(
        self, model: nn.Module, batches: list[ModelInputs], shares: list[Tensor], sources: SourceLosses
    ) -> Tensor | None:
        """Return the loss, and note the metrics as TRL's `compute_loss` would for each batch."""
        if not self._updates or not (scored := self._updates.score(model, batches, shares)):
            return None
        metrics = self._metrics["train" if self.model.training else "eval"]
        for batch, scores, (entropy, accuracy, tokens) in zip(
            batches, scored.scores, scored.metrics.tolist(), strict=True
        ):
            sources.add(batch, [scores])
            metrics["entropy"].append(entropy)
            metrics["mean_token_accuracy"].append(accuracy)
            self._total_train_tokens += int(tokens) * self.model.training
        metrics["num_tokens"] = [self._total_train_tokens]
        return scored.loss

    def _step_by_batch(self, model: nn.Module, batches: list[ModelInputs], tokens: Tensor | None) -> Tensor:
        # The inputs for images have no row for each row of the batch.
        may_split = self._batches_take_chats and self.is_in_train and not self._data.vision
        losses, size = [], self._train_batch_size if may_split else None
        with closing(each_part(self, model, list(map(self._unfolded, batches)), size)) as parts:
            for part in parts:
                with self._scoring(model, part), self._weighted_loss.required_for(part):
                    losses.append(super().training_step(model, part, tokens))
        return sum(losses[1:], losses[0])

    def prediction_step(
        self, model: nn.Module, inputs: ModelInputs, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, ...]:
        inputs, loss = self._eval_loss.without_repeats(inputs) if self._eval_loss else inputs, None
        if self._eval_loss and prediction_loss_only and "labels" in inputs and not is_sharded(self):
            with torch.no_grad():
                loss = self._scored_as_a_whole(model, [inputs], [own_mean(inputs)], self._eval_loss.sources)
        result: tuple[Tensor | None, ...] = (loss, None, None)
        if loss is None:
            inputs = self._unfolded(inputs)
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
            is_in_update = self.is_in_train and model.training
            loss = self._weighted_loss(scores[0], inputs, is_in_update=is_in_update)
            batches = self.current_gradient_accumulation_steps if is_in_update else 1
            if self.aux_loss_enabled:
                loss = loss + self.router_aux_loss_coef * scores[0].aux_loss / batches
            if num_items_in_batch is None:  # the caller then divides by the number of batches
                loss = loss * batches
        self._scorer.fold_backward_too(loss)  # in a loop of the user's, that comes later
        return (loss, result[1]) if return_outputs else loss

    @contextmanager
    def _scoring(self, model: nn.Module, inputs: ModelInputs) -> Iterator[None]:
        """Fold the block's passes, and count the batch's loss by source. Of nested blocks, the outermost does both."""
        is_outermost, wrapper = not self._current_scorer().is_folding, model if is_sharded(self) else None
        with (
            self._scorer.folding(inputs, wrapper=wrapper, must_isolate=must_isolate(self)),
            recorded_scores(self._scorer.model, inputs) as scores,
        ):
            yield
        if is_outermost and (self._eval_loss or model.training):
            (self._eval_loss.sources if self._eval_loss else self._source_losses).add(inputs, scores)

    @property
    def _bare_model(self) -> nn.Module:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _current_scorer(self) -> Scorer:
        if self._scorer.model is not self._bare_model:
            self._scorer = self._new_scorer()
        return self._scorer

    def _new_scorer(self) -> Scorer:
        return Scorer(self._bare_model, tokenizer_of(self.processing_class), fold_options(self, self._data.settings))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # transformers puts the other steps' mean, or 0, in the place of a NaN.
        if "loss" in logs and self._step_guard.has_unlogged_nan:
            logs["loss"], self._step_guard.has_unlogged_nan = math.nan, False
        if "loss" in logs and (names := self._reports.source_names):
            logs.update(self._source_losses.pop_means("loss", names))
        super().log(logs, *args, **kwargs)

    # Evaluating

    def evaluate(self, eval_dataset: EvalDatasets = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self._reports.saving():
            if self._data.mode.skips_preparation:
                self._check_collation(eval_splits(eval_dataset))
            return super().evaluate(eval_dataset, *args, **kwargs)

    def losses_on(self, dataloader: DataLoader, prefix: str) -> dict[str, float]:
        """Return the loss, also by source, and leave no trace in the logs or the random state."""
        with untouched(self.model, self.args.device):
            metrics = self.evaluation_loop(dataloader, "Scoring", True, metric_key_prefix=prefix).metrics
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
            self._data.require_fit(self.model, eval_splits(getattr(dataloader, "dataset", None)))
            is_placed = not is_sharded(self) and self.model.device.type == self.args.device.type
            folds = (
                is_placed
                and has_plain_loss(self, SFTTrainer)
                and self._current_scorer().folds_updates(vision=self._data.vision)
            )
            self._updates = Updates(self, self._scorer) if folds else None
            self._collate_for_the_fold(folds)
        self._eval_loss = eval_loss = EvalLoss(dataloader, self.accelerator, self.args.eval_batch_size)
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._eval_loss = None
            self._collate_for_the_fold(self.is_in_train and bool(self._updates))
        if (key := f"{metric_key_prefix}_loss") in output.metrics:
            output.metrics[key] = eval_loss.mean()
            output.metrics.update(eval_loss.sources.pop_means(key, self._reports.source_names))
        return output

    # Starting, resuming and saving

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        with locked(Path(self.args.output_dir), self._bare_model.config.name_or_path):
            with failing_together():
                if resume_from_checkpoint is True:
                    resume_from_checkpoint = last_complete_checkpoint(self.args.output_dir)
            self._claim.checkpoint = Path(resume_from_checkpoint) if resume_from_checkpoint else None
            settle_rate(self.args, self.model, self._claim.checkpoint)
            if self._claim.checkpoint:
                self._match_checkpoint(self._claim.checkpoint)
            else:
                require_whole_stops(tokenizer_of(self.processing_class), self.data_reports["train"].stop_tokens)
            self._data.require_fit(self.model, self._splits)
            self._recorder.check_base(self._bare_model, is_sharded=is_sharded(self))
            self._reports.warn(*prepare_for_training(self))
            try:
                with (
                    self._reports.saving(),
                    self._checkpoints.catching_signals(),
                    plain_rate(self.args),
                    gathering_the_output_layer(self),
                ):
                    return super().train(resume_from_checkpoint, *args, **kwargs)
            finally:
                self.is_in_train = False
                self._collate_for_the_fold(False)
                self._reports.save()  # a stream's report grows as it is read

    def has_the_base_and_data_of(self, checkpoint: str) -> bool:
        """Whether this trainer starts from the model, and would see the batches, of the checkpoint's run."""
        stored = with_later_options(stored_run(Path(checkpoint)).get("identity", {}))
        has_the_data = bool(stored) and not differences(stored, self._data.identity(self.train_dataset))
        return has_the_data and self._recorder.began_as(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._restore(
            Path(resume_from_checkpoint), partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        )

    def _load_best_model(self) -> None:
        self._restore(Path(self.state.best_model_checkpoint), super()._load_best_model)

    def _restore(self, checkpoint: Path, load_as_stock: Callable[[], None]) -> None:
        """Load a checkpoint's weights, and hold them to its record. Sharded checkpoints have the model's own names."""
        if is_sharded(self):
            return load_as_stock()
        with failing_together():
            restore_weights(self._bare_model, checkpoint, load_as_stock)
            if record := ModelRecord.read(checkpoint):
                record.require_match(self._bare_model, checkpoint)

    def _match_checkpoint(self, checkpoint: Path) -> None:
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
                check_state(checkpoint, data.identity(rows), data.prepared_as(rows), stream_in(rows), data.train_rows)
            for change in other_changes(checkpoint, self.model, self.args):
                warn(change)
            if self._chooses_token_rows:
                match_token_rows(self.model, checkpoint)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        require_finite(self.model, f"At step {self.state.global_step}")
        self._reports.save()
        with writing_weights(Path(self._get_output_dir(trial))), self._checkpoints.beyond_the_limit(self.args):
            super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder, model = Path(output_dir or self.args.output_dir), self._bare_model
        home = folder.parent if _internal_call and output_dir else folder  # of a checkpoint, its run's folder
        is_main_alone = home is folder and not is_sharded(self)  # scripts often call this on the main process only
        if is_main_alone and not self.args.should_save:
            return
        with acting_alone() if is_main_alone else nullcontext(), locked(home, model.config.name_or_path):
            if home is folder:
                require_finite(model, "When saving")
                self._folders.claim(folder, model)
            wrapper = self.model_wrapped if is_sharded(self) else None
            can_run = not self._scorer.options.splits_sequences and (wrapper is None or self.state.global_step > 0)
            with self._recorder.saving(model, folder, home, wrapper=wrapper, can_run=can_run):
                if self.args.should_save:
                    rows, report = self.train_dataset, self.data_reports["train"]
                    plan = stored_plan(self.args, self._updates.plans_of_ranks) if self._updates else None
                    save_state(folder, self._data.identity(rows), stream_in(rows), model, self.args, report, plan)
                    if held_out := self._data.held_out():
                        held_out.write(folder)
                super().save_model(str(folder), _internal_call=True)
        self._reports.save()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        card = Path(self.args.output_dir, "README.md")
        if card.exists() and not is_model_card(card):  # the user's own
            return
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            name_the_models_in_card(card, self.model.config.name_or_path, card.parent.name)

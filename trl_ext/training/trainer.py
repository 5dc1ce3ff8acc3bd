"""`SFTTrainer`: TRL's, on our data path. The only module that touches TRL's private methods."""

import inspect
import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, cast
from weakref import WeakSet

import torch
import trl
from datasets import Dataset, IterableDataset
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import ModelOutput
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.errors import DataError, ModelError, warn
from trl_ext.pipeline import Identity, Preparation, Prepared, PreparedStream, Stream, StreamRows, steps_per_epoch
from trl_ext.report import REPORT_FILE, Report, enforce, report_document
from trl_ext.rows import SOURCES, WEIGHTS
from trl_ext.support import AnyDataset, Row, failing_together, from_every_rank, write_json
from trl_ext.tokenizer import ProcessingClass, tokenizer_of
from trl_ext.training import batch_guard, preflight, resume, token_rows
from trl_ext.training.batch_guard import Collate, ModelInputs
from trl_ext.training.collator import DataCollatorForCompletionOnlyLM
from trl_ext.training.eval_loss import EvalLoss
from trl_ext.training.model_guard import Capacity, StepWatch, require_finite, unmatched_targets
from trl_ext.training.saving import name_the_models_in_card, stale_files
from trl_ext.training.step_plan import StepPlanner
from trl_ext.training.stopping import ignored_stops, stop_ids
from trl_ext.training.trl_arguments import TrlArguments, as_sft_config
from trl_ext.training.weighted_loss import (
    ScoredStep,
    SourceLosses,
    WithTokenColumns,
    require_weights_usable,
    target_weights,
    weight_of_update,
)

EvalDatasets = AnyDataset | dict[str, AnyDataset] | str | None

# The private methods that we override or call, and the arguments that they must start with.
_SEAMS = {
    "_prepare_dataset": ["dataset", "processing_class", "args", "packing", "formatting_func", "dataset_name"],
    "_get_dataloader": ["dataset", "description", "batch_size", "sampler_fn", "is_training"],
    "_get_train_sampler": ["train_dataset"],
    "_save_checkpoint": ["model", "trial"],
    "save_model": ["output_dir", "_internal_call"],
    "_get_output_dir": ["trial"],
    "_get_collator_with_removed_columns": ["data_collator"],
    "_remove_unused_columns": ["dataset"],
    "_set_signature_columns_if_needed": [],
    "_prepare_inputs": ["inputs"],
}


def _moved(what: str) -> RuntimeError:
    return RuntimeError(
        f"trl_ext can't train safely with trl {trl.__version__} and this transformers: {what}. Upgrade trl_ext, or "
        "install the versions in its constraints.txt."
    )


def check_seams(base: type) -> None:
    for name, expected in _SEAMS.items():
        method = getattr(base, name, None)
        if method is None or list(inspect.signature(method).parameters)[1 : len(expected) + 1] != expected:
            raise _moved(f"SFTTrainer.{name} is gone or takes other arguments")


class SFTTrainer(trl.SFTTrainer):
    """`trl.SFTTrainer` with the same arguments. `data_reports` maps each split's name to its report."""

    data_collator: Collate
    _signature_columns: list[str]
    _will_save = False  # the command sets it; in Python, the caller decides after training

    @wraps(trl.SFTTrainer.__init__, assigned=())  # type: ignore[misc]  # for its signature
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_seams(trl.SFTTrainer)
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        config = arguments["args"] = as_sft_config(arguments.get("args"), arguments["model"])
        self.data_reports: dict[str, Report] = {}
        self._splits: dict[str, Prepared] = {}
        self._prepared_datasets: WeakSet[AnyDataset] = WeakSet()
        self._eval_loss: EvalLoss | None = None
        self._source_losses = SourceLosses()
        self._scored_step: ScoredStep | None = None
        self._update_weight: float | None = None
        self._unprepared_identity = lru_cache(1)(resume.unprepared_identity)
        self._watchdog = batch_guard.Watchdog()
        with self._reporting(config):
            self._build(arguments)
        self._planner = self._new_planner()
        # A sharded model only runs once it is wrapped, and one for `bf16_full_eval` is moved later. Those wait.
        if (
            not self.is_deepspeed_enabled
            and not self.is_fsdp_enabled
            and self.model.device.type == self.args.device.type
        ):
            packed = "seq_lengths" in (getattr(self.train_dataset, "column_names", None) or ())
            self._planner.decide(self.model, packed=packed, must_isolate=self._must_isolate)

    def _build(self, arguments: dict[str, Any]) -> None:
        model = arguments["model"]
        shown = self._trl_arguments = TrlArguments(
            arguments["args"], arguments.get("train_dataset"), arguments.get("data_collator")
        )
        arguments = arguments | shown.loaded(arguments)
        stops_before = None if isinstance(model, str) else stop_ids(getattr(model, "generation_config", None))
        with shown.config_for_trl():
            super().__init__(**arguments | {"train_dataset": shown.train_dataset, "data_collator": shown.collator})

        if shown.skips_preparation:
            self.data_collator = shown.late_collator(self.processing_class) or self.data_collator
            if isinstance(self.data_collator, DataCollatorForCompletionOnlyLM):
                self._set_signature_columns_if_needed()
                self._signature_columns += ["assistant_masks", "attention_mask"]  # else removed before it sees them
        elif self._train_prepared is None or self.train_dataset is not self._train_prepared.dataset:
            raise _moved("it no longer takes its training data from _prepare_dataset")
        else:
            report, tokenizer = self._train_prepared.report, tokenizer_of(self.processing_class)
            report.steps_per_epoch = steps_per_epoch(self.train_dataset, self.args)
            for message in ignored_stops(self.model, tokenizer, report.stop_tokens, stops_before):
                report.note(message)
                warn(message)
        self._collate_token_columns(self.train_dataset)
        self._collate_token_columns(self.eval_dataset)
        self._check_collated("train", self.train_dataset)
        self._check_collated_eval(self.eval_dataset)
        revision = (self.args.model_init_kwargs or {}).get("revision")
        if isinstance(model, str) and revision not in (None, "main") and hasattr(self.model, "active_peft_config"):
            self.model.active_peft_config.revision = revision  # else the adapter would be put on another base
        self._chooses_token_rows = token_rows.can_take_rows(self.model)
        taught = preflight.teach_unlearned_tokens(self, self._train_prepared, shown.new_tokens)
        for message in filter(None, [taught, *unmatched_targets(self.model)]):
            self.data_reports["train"].note(message)
            warn(message)
        self._watch, self._capacity = StepWatch(self), Capacity(self.model)
        self.add_callback(self._watch)

    # Preparing and guarding

    @property
    def _train_prepared(self) -> Prepared | None:
        return self._splits.get("train")

    @contextmanager
    def _reporting(self, args: trl.SFTConfig) -> Iterator[None]:
        """Save the reports after the block, and with the guard's verdict if that ends it."""
        try:
            yield
        except DataError as error:
            if error.report:
                self.data_reports[error.report.split] = error.report
                self._save_reports(args)
            raise
        self._save_reports(args)

    def _prepare_dataset(
        self,
        dataset: AnyDataset,
        processing_class: ProcessingClass,
        args: trl.SFTConfig,
        packing: bool,
        formatting_func: Callable[[Row], str] | None,
        dataset_name: str,
    ) -> AnyDataset:
        if dataset in self._prepared_datasets:  # `evaluate` sends each set of a dict through here twice
            return dataset
        is_train = "train" not in self._splits
        split = "train" if is_train else _eval_name(dataset_name)
        settings = self._trl_arguments.settings
        if is_train:
            dataset = self._trl_arguments.original_train_dataset
        else:
            settings = settings.for_evaluation(args.eval_packing)
        columns = self._columns_to_keep(dataset, args)
        prepared = Preparation(
            dataset, processing_class, settings, split, formatting_func, columns, training=self._train_prepared
        ).run_on_every_rank()
        if (
            self._trl_arguments.collator
            and SOURCES in (prepared.dataset.column_names or ())
            and isinstance(prepared.dataset, Dataset)
        ):
            prepared.dataset = prepared.dataset.remove_columns(SOURCES)  # a custom collator wouldn't know it
        self.data_reports[split] = prepared.report
        self._splits[split] = prepared
        self._prepared_datasets.add(prepared.dataset)
        return prepared.dataset

    def _columns_to_keep(self, dataset: AnyDataset, args: trl.SFTConfig) -> list[str]:
        """The user's other columns, where the trainer would hand them on to the collator."""
        if not args.remove_unused_columns:
            return getattr(dataset, "column_names", None) or list(next(iter(dataset), {}))
        if type(self)._set_signature_columns_if_needed is trl.SFTTrainer._set_signature_columns_if_needed:
            return []
        return getattr(dataset, "column_names", None) or []  # a subclass has its own list, and drops the rest later

    def _collate_token_columns(self, datasets: EvalDatasets) -> None:
        """Weights and sources reach the step. A stream is prepared for them, as its weights may come late."""
        for dataset in datasets.values() if isinstance(datasets, dict) else [datasets]:
            is_stream, names = isinstance(dataset, PreparedStream), getattr(dataset, "column_names", None) or ()
            if type(self.data_collator) is DataCollatorForLanguageModeling and (
                is_stream or {WEIGHTS, SOURCES} & {*names}
            ):
                self.data_collator = WithTokenColumns(**vars(self.data_collator))
                self._set_signature_columns_if_needed()
                self._signature_columns += [WEIGHTS, SOURCES]
            if WEIGHTS in names or (is_stream and cast(PreparedStream, dataset).stream.pipeline.is_weighted):
                require_weights_usable(self)

    def _check_collated(self, split: str, dataset: AnyDataset) -> None:
        if not self._trl_arguments.labels_come_late:
            return
        collate = self.data_collator
        if isinstance(dataset, Dataset):
            dataset = self._remove_unused_columns(dataset)
        else:
            collate = self._get_collator_with_removed_columns(collate)
        rows = batch_guard.SAMPLE_ROWS_WITH_IMAGES if self._trl_arguments.has_images else batch_guard.SAMPLE_ROWS
        with failing_together():
            counts = batch_guard.sample_batches(dataset, collate, self.args.per_device_train_batch_size, rows)
            report = Report(split=split, scope="sample") + counts
            enforce(report, self._trl_arguments.settings, more_to_come=bool(report.notes))
        self.data_reports.setdefault(split, report)
        if report.rows_masked:
            warn(f"{report.rows_masked} of {report.rows_in} sampled {split} rows have no label once collated.")

    def _check_collated_eval(self, datasets: EvalDatasets) -> None:
        for name, dataset in (datasets if isinstance(datasets, dict) else {"eval": datasets}).items():
            if dataset is not None and not isinstance(dataset, str):
                self._check_collated(_eval_name(name), dataset)

    def _save_reports(self, args: trl.SFTConfig) -> None:
        if args.should_save:
            write_json(Path(args.output_dir) / REPORT_FILE, report_document(self.data_reports))

    def get_batch_samples(
        self, epoch_iterator: Iterator[ModelInputs], num_batches: int, device: torch.device
    ) -> tuple[list[ModelInputs], torch.Tensor | None]:
        # A stream may fail on one rank alone, and the others would wait for it in the next collective.
        with failing_together():
            batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
            is_unchecked = self._trl_arguments.collator or not isinstance(self.train_dataset, Dataset)
            if is_unchecked and not self._trl_arguments.has_images:
                for batch in filter(lambda batch: "input_ids" in batch, batches):
                    self._capacity.require_batch_fits(batch, self.state.global_step + 1)
        if self._trl_arguments.labels_come_late or self._trl_arguments.settings.strategy.isolates:
            self._watchdog.observe(batches, self.state.global_step + 1, self.data_reports["train"])
        is_weighted = (
            self._stream.pipeline.is_weighted
            if self._stream
            else WEIGHTS in (getattr(self.train_dataset, "column_names", None) or ())
        )
        if is_weighted:
            require_weights_usable(self)
        self._update_weight = weight_of_update(batches) if is_weighted else None
        return super().get_batch_samples(iter(batches), num_batches, device)

    def evaluate(self, eval_dataset: EvalDatasets = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self._reporting(self.args):
            if self._trl_arguments.skips_preparation:
                self._check_collated_eval(eval_dataset)
            return super().evaluate(eval_dataset, *args, **kwargs)

    def _require_fit(self, datasets: EvalDatasets) -> None:
        self._capacity = Capacity(self.model)  # the caller may have resized it since
        if self._trl_arguments.collator:  # it may cut the rows, so its batches are checked as they come
            return
        for dataset in datasets.values() if isinstance(datasets, dict) else [datasets]:
            split = next((name for name, prepared in self._splits.items() if prepared.dataset is dataset), None)
            name = split or ("train" if dataset is self.train_dataset else "eval")
            preflight.require_data_fits(self._capacity, name, dataset, self._splits.get(split or ""))

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if not self.is_in_train:
            self._require_fit(getattr(dataloader, "dataset", None))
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

    # Loading

    def _get_train_sampler(self, train_dataset: AnyDataset | None = None) -> Sampler | None:
        sampler = super()._get_train_sampler(train_dataset)
        if sampler is not None and self._trl_arguments.settings.keeps_order:
            return SequentialSampler(self.train_dataset if train_dataset is None else train_dataset)
        if type(sampler) is LengthGroupedSampler:
            return resume.SeededLengthSampler(sampler, resume.data_seed(self.args), lambda: self.state.epoch)
        return sampler

    def _get_dataloader(
        self,
        dataset: AnyDataset,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[AnyDataset], Sampler] | None = None,
        is_training: bool = False,
        **kwargs: Any,
    ) -> DataLoader:
        self._collate_token_columns(dataset)
        if isinstance(dataset, PreparedStream):
            # No loader workers: each would hold its own open packs and its own count for the guard.
            rows = StreamRows(
                dataset.stream,
                endless=is_training,
                multiple=batch_size * self.args.world_size if self.args.world_size > 1 else 1,
            )
            collate = self._get_collator_with_removed_columns(self.data_collator)
            self.accelerator.dataloader_config.dispatch_batches = False
            return self.accelerator.prepare(
                DataLoader(rows, batch_size, collate_fn=collate, pin_memory=self.args.dataloader_pin_memory)
            )
        fills_up = self.args.world_size > 1 and self.accelerator.even_batches and not self.args.dataloader_drop_last
        if (
            is_training
            and fills_up
            and isinstance(dataset, Dataset)
            and (repeated := -len(dataset) % (batch_size * self.args.world_size))
        ):
            unit = "packs" if self._trl_arguments.settings.packing else "examples"
            note = f"The last batch of each epoch is filled by repeating {repeated} of the {len(dataset):,} {unit}."
            self.data_reports["train"].note(note)
            warn(f"{note} dataloader_drop_last=True skips that batch instead.")
        return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, **kwargs)

    # Resuming

    @property
    def _stream(self) -> Stream | None:
        return self.train_dataset.stream if isinstance(self.train_dataset, PreparedStream) else None

    def _run_identity(self) -> Identity:
        if self._train_prepared and self.train_dataset is self._train_prepared.dataset:
            data = self._train_prepared._identity()
        else:
            data = self._unprepared_identity(self.train_dataset)
        return resume.run_identity(data, self.args, isinstance(self.train_dataset, IterableDataset))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        with failing_together():
            if resume_from_checkpoint is True:
                resume_from_checkpoint = resume.last_complete_checkpoint(self.args.output_dir)
            if resume_from_checkpoint and not self.args.ignore_data_skip:
                resume.check_state(Path(resume_from_checkpoint), self._run_identity(), self._stream)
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

    @property
    def _source_names(self) -> list[str]:
        return list(dict.fromkeys(name for report in self.data_reports.values() for name in report.sources))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if (
            "loss" in logs and self._watch.has_unlogged_nan
        ):  # transformers puts the other steps' mean, or 0, in its place
            logs["loss"], self._watch.has_unlogged_nan = math.nan, False
        if "loss" in logs and self._source_names:
            logs.update(self._source_losses.taken("loss", self._source_names))
        super().log(logs, *args, **kwargs)

    # The step

    def training_step(self, model: nn.Module, inputs: ModelInputs, *args: Any, **kwargs: Any) -> Tensor:
        total = self._update_weight
        if total is None and WEIGHTS in inputs:  # the step wasn't called by `train`
            total = float(target_weights(inputs).sum())
        with self._planned(model, inputs), self._scoring(ScoredStep(inputs, self._source_losses, total)) as plain:
            loss = super().training_step(model, plain, *args, **kwargs)
        self._watch.losses.append(loss)
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: ModelInputs, *args: Any, **kwargs: Any
    ) -> tuple[Tensor | None, ...]:
        inputs = self._eval_loss.without_repeats(inputs) if self._eval_loss else inputs
        sources = self._eval_loss.sources if self._eval_loss else SourceLosses()
        total = float(target_weights(inputs).sum()) if WEIGHTS in inputs else None
        with self._planned(model, inputs), self._scoring(ScoredStep(inputs, sources, total)) as plain:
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
        if self._scored_step is None:  # called by the user's own loop
            total = float(target_weights(inputs).sum()) if WEIGHTS in inputs else None
            with self._scoring(ScoredStep(inputs, SourceLosses(), total)) as plain:
                return SFTTrainer.compute_loss(self, model, plain, return_outputs, num_items_in_batch)
        multiplier = 1.0
        if num_items_in_batch is not None and self.args.average_tokens_across_devices:
            multiplier = self.accelerator.num_processes // self.get_tp_size()
        elif num_items_in_batch is None and model.training and self._update_weight is not None:
            multiplier = 1 / self.current_gradient_accumulation_steps
        with self._scored_step.weighing(num_items_in_batch, multiplier):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    @contextmanager
    def _scoring(self, step: ScoredStep) -> Iterator[ModelInputs]:
        self._scored_step = step
        try:
            with step.watching(self._planner.model) as inputs:
                yield inputs
        finally:
            self._scored_step = None

    def _token_scores(self, rows: list[Row]) -> tuple[ModelOutput, Tensor]:
        """What TRL's output layer gives for each token of these prepared rows, and the tokens' weights."""
        batch = self._prepare_inputs(self.data_collator(rows))
        inputs = {name: value for name, value in batch.items() if name not in (WEIGHTS, SOURCES)}
        with torch.no_grad(), self.accelerator.autocast(), self._planned(self.model.eval(), inputs):
            return self.model(**inputs, fused_lm_head=True), target_weights(batch)

    def _planned(self, model: nn.Module, inputs: ModelInputs) -> AbstractContextManager[None]:
        if self._planner.model is not self.accelerator.unwrap_model(self.model, keep_torch_compile=False):
            self._planner = self._new_planner()
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        packed = "position_ids" in inputs and "attention_mask" not in inputs
        return self._planner.step(
            model if is_sharded else self._planner.model, packed=packed, must_isolate=self._must_isolate
        )

    def _new_planner(self) -> StepPlanner:
        model, tokenizer = (
            self.accelerator.unwrap_model(self.model, keep_torch_compile=False),
            tokenizer_of(self.processing_class),
        )
        return StepPlanner(
            model,
            tokenizer,
            self.args,
            self.accelerator,
            has_router_loss=self.aux_loss_enabled,
            flattens=self.padding_free,
        )

    @property
    def _must_isolate(self) -> bool:
        """What a custom collator lets documents see is its maker's business."""
        is_checked = getattr(self.args, "check_packing_isolation", True)
        return is_checked and isinstance(self.data_collator, DataCollatorForLanguageModeling)


def _eval_name(name: str) -> str:
    return "eval_train" if name == "train" else name

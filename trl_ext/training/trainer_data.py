"""The part of the trainer that prepares, guards and loads the data."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast
from weakref import WeakSet

import pandas as pd
import torch
import trl
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader, Sampler, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.errors import DataError, warn
from trl_ext.files import origin_of
from trl_ext.pipeline import (
    Preparation,
    Prepared,
    PreparedStream,
    Stream,
    StreamRows,
    steps_per_epoch,
    training_and_held_out,
    without_sources,
)
from trl_ext.report import REPORT_FILE, Report, enforce, report_document
from trl_ext.rows import SOURCES, WEIGHTS
from trl_ext.support import AnyDataset, Row, failing_together, write_json
from trl_ext.tokenizer import ProcessingClass, tokenizer_of
from trl_ext.training import batch_guard, resume
from trl_ext.training.batch_guard import Collate, ModelInputs
from trl_ext.training.collator import DataCollatorForCompletionOnlyLM
from trl_ext.training.stopping import ignored_stops, stop_ids
from trl_ext.training.trl_arguments import TrlArguments, as_sft_config, context_of
from trl_ext.training.weighted_loss import WithTokenColumns, require_weights_usable

EvalDatasets = AnyDataset | dict[str, AnyDataset] | str | None
Update = tuple[list[ModelInputs], Tensor | None]  # its batches, and their trained tokens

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


class DataTrainer(trl.SFTTrainer):
    data_collator: Collate
    train_dataset: AnyDataset
    eval_dataset: EvalDatasets
    _signature_columns: list[str]

    def __init__(self, arguments: dict[str, Any]) -> None:
        check_seams(trl.SFTTrainer)
        arguments["args"] = as_sft_config(arguments.get("args"), arguments["model"])
        self.data_reports: dict[str, Report] = {}
        self._splits: dict[str, Prepared] = {}
        self._prepared_datasets: WeakSet[AnyDataset] = WeakSet()
        self._watchdog = batch_guard.Watchdog()
        with self._reporting(arguments["args"]):
            self._build(arguments)

    def _build(self, arguments: dict[str, Any]) -> None:
        model = arguments["model"]
        shown = self._trl_arguments = TrlArguments(
            arguments["args"], arguments.get("train_dataset"), arguments.get("data_collator")
        )
        arguments = arguments | shown.loaded(arguments)
        self._given = {
            name: arguments.get(name) for name in ("model", "train_dataset", "eval_dataset", "formatting_func")
        }
        if checkpoint := resume.configured_checkpoint(arguments["args"]):
            shown.settings = resume.with_stored_options(shown.settings, checkpoint)
        arguments["eval_dataset"] = self._choose_rows()
        shown.avoid_trls_test_chat(arguments)
        stops_before = None if isinstance(model, str) else stop_ids(getattr(model, "generation_config", None))
        with shown.config_for_trl():
            super().__init__(
                **arguments | {"train_dataset": shown.shown_rows(self._training_rows), "data_collator": shown.collator}
            )
        self._given["model"] = self.model

        if shown.skips_preparation:
            self.data_collator = shown.late_collator(self.processing_class) or self.data_collator
            if isinstance(self.data_collator, DataCollatorForCompletionOnlyLM):
                self._set_signature_columns_if_needed()
                self._signature_columns += ["assistant_masks", "attention_mask"]  # else removed before it sees them
        elif self._train_prepared is None or self.train_dataset is not self._train_prepared.dataset:
            raise _moved("it no longer takes its training data from _prepare_dataset")
        else:
            report, tokenizer = self._train_prepared.report, tokenizer_of(self.processing_class)
            for message in ignored_stops(self.model, tokenizer, report.stop_tokens, stops_before):
                report.note(message)
                warn(message)
        self._take_in_datasets()

    def _choose_rows(self) -> EvalDatasets:
        """Sets the rows to train on, and returns those to evaluate on."""
        given, settings = self._given, self._trl_arguments.settings
        if isinstance(rows := given["train_dataset"], str | Path | list | pd.DataFrame):
            raise TypeError(f"train_dataset must be a Dataset, not a {type(rows).__name__}. Pass load_data(...) of it.")
        self._training_rows, held_out = training_and_held_out(
            given["train_dataset"], settings, given["formatting_func"]
        )
        if (
            settings.eval_fraction
            and self._training_rows is not given["train_dataset"]
            and given["eval_dataset"] is not None
        ):
            raise ValueError("eval_fraction and eval_dataset both choose the evaluation rows. Give only one.")
        return held_out if given["eval_dataset"] is None else given["eval_dataset"]

    def _prepare_as_in(self, checkpoint: Path) -> None:
        """Only `train` is told of the checkpoint, so what its options change is prepared again."""
        shown, prepared = self._trl_arguments, self._train_prepared
        settings = resume.with_stored_options(shown.settings, checkpoint)
        is_same = replace(settings, max_masked_fraction=0) == replace(shown.settings, max_masked_fraction=0)
        if is_same or prepared is None or self.train_dataset is not prepared.dataset:
            return
        shown.settings, self._splits = settings, {}
        self.data_reports.clear()
        self._prepared_datasets.clear()

        def prepare(dataset: AnyDataset, name: str) -> AnyDataset:
            return self._prepare_dataset(
                dataset, self.processing_class, self.args, False, self._given["formatting_func"], name
            )

        with self._reporting(self.args):
            evaluation = self._choose_rows()
            self.train_dataset = prepare(self._training_rows, "train")
            if isinstance(evaluation, dict):
                self.eval_dataset = {name: prepare(dataset, name) for name, dataset in evaluation.items()}
            elif evaluation is not None:
                self.eval_dataset = prepare(evaluation, "eval")
            self._take_in_datasets()

    def _take_in_datasets(self) -> None:
        if self._train_prepared:
            self._train_prepared.report.steps_per_epoch = steps_per_epoch(self.train_dataset, self.args)
        self._collate_token_columns(self.train_dataset)
        self._collate_token_columns(self.eval_dataset)
        self._check_collated("train", self.train_dataset)
        self._check_collated_eval(self.eval_dataset)

    @property
    def _train_prepared(self) -> Prepared | None:
        return self._splits.get("train")

    @property
    def _stream(self) -> Stream | None:
        return self.train_dataset.stream if isinstance(self.train_dataset, PreparedStream) else None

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
            dataset, context = (
                self._training_rows,
                context_of(self._given["model"], tokenizer_of(processing_class), args),
            )
            settings = self._trl_arguments.settings = replace(settings, context=context)
        else:
            if folder := origin_of(self._training_rows).prepared:  # so that the two losses mean the same
                settings = replace(settings, **settings.inherited(folder.identity))
            settings = settings.for_evaluation(args.eval_packing)
        columns = self._columns_to_keep(dataset, args)
        prepared = Preparation(
            dataset, processing_class, settings, split, formatting_func, columns, training=self._train_prepared
        ).run_on_every_rank()
        # Code of the user's that gets the rows or the batch may not expect a column that they didn't ask for.
        has_own_step = any(
            getattr(type(self), name).__module__.partition(".")[0] != "trl_ext"
            for name in ("training_step", "prediction_step")
        )
        if self._trl_arguments.collator or (has_own_step and not settings.asks_for_sources):
            prepared.dataset = without_sources(prepared.dataset)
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
            elif not isinstance(self.data_collator, WithTokenColumns) and SOURCES in (self._signature_columns or ()):
                self._signature_columns.remove(SOURCES)  # the collator was replaced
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
    ) -> Update:
        # A stream may fail on one rank alone, and the others would wait for it in the next collective.
        with failing_together():
            batches = list(islice(epoch_iterator, num_batches))
        if self._trl_arguments.labels_come_late or self._trl_arguments.settings.strategy.isolates:
            self._watchdog.observe(batches, self.state.global_step + 1, self.data_reports["train"])
        return super().get_batch_samples(iter(batches), num_batches, device)

    def evaluate(self, eval_dataset: EvalDatasets = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self._reporting(self.args):
            if self._trl_arguments.skips_preparation:
                self._check_collated_eval(eval_dataset)
            return super().evaluate(eval_dataset, *args, **kwargs)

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
        drops_last = self.args.dataloader_drop_last
        self.args.dataloader_drop_last = drops_last and is_training  # every held-out row counts
        try:
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, **kwargs)
        finally:
            self.args.dataloader_drop_last = drops_last


def _eval_name(name: str) -> str:
    return "eval_train" if name == "train" else name

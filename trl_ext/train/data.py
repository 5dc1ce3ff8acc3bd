"""A run's splits: choosing their rows, preparing them, and keeping their reports."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import trl
from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel

from trl_ext.core import (
    WEIGHTS,
    AnyDataset,
    Identity,
    ProcessingClass,
    Row,
    Settings,
    failing_together,
    tokenizer_of,
    write_json,
)
from trl_ext.dialects import IMAGE_COLUMNS
from trl_ext.errors import DataError, warn
from trl_ext.images import Vision
from trl_ext.load import first_rows, join, origin_of, training_and_held_out, with_portable_images
from trl_ext.model import Capacity, HeldOut, context_of
from trl_ext.prepare import Preparation, Prepared, PreparedStream, Stream, steps_per_epoch, without_sources
from trl_ext.report import REPORT_FILE, Report, enforce, report_document
from trl_ext.train.collated_labels import SAMPLE_ROWS, SAMPLE_ROWS_WITH_IMAGES, Collate, sample_batches
from trl_ext.train.data_mode import DataMode
from trl_ext.train.resume import configured_checkpoint, run_identity, unprepared_identity, with_stored_options
from trl_ext.train.run_folder import RunFolders

EvalDatasets = AnyDataset | dict[str, AnyDataset] | str | None


class Reports:
    """The report of each split, and the file in `output_dir` that holds them."""

    def __init__(self, config: trl.SFTConfig, folders: RunFolders) -> None:
        self.config, self.folders = config, folders
        self.by_split: dict[str, Report] = {}

    def save(self) -> None:
        """Write the file, unless the folder is another run's."""
        if self.config.should_save and self.folders.may_write_in(Path(self.config.output_dir)):
            write_json(Path(self.config.output_dir) / REPORT_FILE, report_document(self.by_split))

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Save after the block, and with the guard's verdict if that ends it."""
        try:
            yield
        except DataError as error:
            if error.report:
                self.by_split[error.report.split] = error.report
                self.save()
            raise
        self.save()

    def warn(self, *messages: str | None) -> None:
        """Warn, and keep the words in the training split's report."""
        for message in filter(None, messages):
            self.by_split["train"].note(message)
            warn(message)

    @property
    def source_names(self) -> list[str]:
        return list(dict.fromkeys(name for report in self.by_split.values() for name in report.sources))


class TrainingData:
    """Prepares the splits of one run. `given` are the trainer's arguments, with the model by name or loaded."""

    train_rows: AnyDataset
    eval_rows: EvalDatasets

    def __init__(self, given: dict[str, Any], mode: DataMode, reports: Reports) -> None:
        self.config, self.mode, self.reports = given["args"], mode, reports
        self.formatting_func = given.get("formatting_func")
        self._given_rows = given.get("train_dataset"), given.get("eval_dataset")
        self._model = given["model"]  # until its context has been read
        self._unprepared_identity = lru_cache(1)(unprepared_identity)
        checkpoint = configured_checkpoint(self.config)
        self._start(with_stored_options(mode.settings, checkpoint) if checkpoint else mode.settings)

    def _start(self, settings: Settings) -> None:
        self.settings, (training, evaluation) = settings, self._given_rows
        self.splits: dict[str, Prepared] = {}
        self._results: WeakSet[AnyDataset] = WeakSet()
        self._held_out: HeldOut | None = None
        self.reports.by_split.clear()
        self.train_rows, held_out = training_and_held_out(training, settings, self.formatting_func)
        if settings.eval_fraction and self.train_rows is not training and evaluation is not None:
            raise ValueError("eval_fraction and eval_dataset both choose the evaluation rows. Give only one.")
        self.eval_rows = held_out if evaluation is None else evaluation

    def restart_for(self, checkpoint: Path) -> bool:
        """Take the checkpoint's values for the unset options. Return whether the splits must be prepared again."""
        settings = with_stored_options(self.settings, checkpoint)
        if replace(settings, max_masked_fraction=0) == replace(self.settings, max_masked_fraction=0):
            return False
        self._start(settings)
        return True

    def prepare(
        self,
        dataset: AnyDataset,
        name: str,
        processing_class: ProcessingClass,
        formatting_func: Callable[[Row], str] | None,
        *,
        keeps_columns: bool,
    ) -> AnyDataset:
        """Prepare a split. The first is the training split, and `train_rows` are taken in place of what TRL saw."""
        if dataset in self._results:  # `evaluate` sends each set of a dict through here twice
            return dataset
        if self._model is not None:
            context, self._model = context_of(self._model, tokenizer_of(processing_class), self.config), None
            self.settings = replace(self.settings, context=context)
        settings, training = self.settings, self.splits.get("train")
        if training is None:
            dataset, name = self.train_rows, "train"
        else:
            if folder := origin_of(self.train_rows).prepared:  # so that the two losses mean the same
                settings = replace(settings, **settings.inherited(folder.identity))
            settings, name = settings.for_evaluation(self.config.eval_packing), _eval_name(name)
        prepared = Preparation(
            dataset, processing_class, settings, name, formatting_func, keeps_columns, training=training
        ).run_on_every_rank()
        if self.mode.collator:  # it would not know what to do with the column, and its batches couldn't be split
            prepared.dataset, prepared.chats = without_sources(prepared.dataset), None
        if training is None:
            prepared.report.steps_per_epoch = steps_per_epoch(prepared, self.config)
        self.reports.by_split[name], self.splits[name] = prepared.report, prepared
        self._results.add(prepared.dataset)
        return prepared.dataset

    def prepared_as(self, dataset: object) -> Prepared | None:
        """Return the preparation that gave `dataset`, unless the user has put another in its place."""
        return next((prepared for prepared in self.splits.values() if prepared.dataset is dataset), None)

    @property
    def vision(self) -> Vision | None:
        return next(filter(None, (prepared.vision for prepared in self.splits.values())), None)

    def identity(self, dataset: AnyDataset) -> Identity:
        prepared = self.prepared_as(dataset)
        data = prepared.identity() if prepared else self._unprepared_identity(dataset)
        return run_identity(data, self.config, isinstance(dataset, IterableDataset))

    def held_out(self) -> HeldOut | None:
        """Remember the evaluation rows for `trl-ext evaluate`, as one dataset."""
        parts = list(eval_splits(self.eval_rows).values())
        if self._held_out is None and parts and not self.mode.skips_preparation:
            parts = [rows if isinstance(rows, Dataset) else first_rows(rows, self.settings) for rows in parts]
            if (text_of := self.formatting_func) and "input_ids" not in parts[0].column_names:
                name = self.settings.dataset_text_field
                parts = [_formatted(rows, name, text_of, with_images=bool(self.vision)) for rows in parts]
            if self.vision:  # `evaluate` may start in another folder
                parts = [with_portable_images(rows, self.settings) for rows in parts]
            with suppress(DataError):  # several prepared folders can't be joined
                self._held_out = HeldOut.remember(parts[0] if len(parts) == 1 else join(parts), self.settings)
        return self._held_out

    def require_fit(self, model: PreTrainedModel, splits: dict[str, AnyDataset]) -> None:
        """Raise if the model can't take the data. `BatchGuard` checks a custom collator's batches instead."""
        for name, dataset in splits.items() if not self.mode.collator else ():
            prepared = self.prepared_as(dataset)
            name, examples = (prepared.report.split, prepared.examples) if prepared else (name, tuple)
            Capacity(model).require_dataset_fits(name, dataset, examples)

    def check_collated(self, name: str, dataset: AnyDataset, collate: Collate) -> None:
        """Apply the guard to a sample of batches, for labels that only the collator makes."""
        rows = SAMPLE_ROWS_WITH_IMAGES if self.mode.collates_images else SAMPLE_ROWS
        with failing_together():
            counts = sample_batches(dataset, collate, self.config.per_device_train_batch_size, rows)
            report = Report(split=name, scope="sample") + counts
            enforce(report, self.settings, more_to_come=bool(report.notes))
        self.reports.by_split.setdefault(name, report)
        if report.rows_masked:
            warn(f"{report.rows_masked} of {report.rows_in} sampled {name} rows have no label once collated.")


def _formatted(rows: Dataset, name: str, text_of: Callable[[Row], str], *, with_images: bool) -> Dataset:
    texts = list(map(text_of, rows))
    kept = sorted(IMAGE_COLUMNS.intersection(rows.column_names)) if with_images else []
    return rows.select_columns(kept).add_column(name, texts) if kept else Dataset.from_dict({name: texts})


def eval_splits(datasets: EvalDatasets) -> dict[str, AnyDataset]:
    """Return the evaluation sets under the names of their reports."""
    named = datasets if isinstance(datasets, dict) else {"eval": datasets}
    return {_eval_name(name): rows for name, rows in named.items() if rows is not None and not isinstance(rows, str)}


def _eval_name(name: str) -> str:
    return "eval_train" if name == "train" else name


def stream_in(dataset: object) -> Stream | None:
    return dataset.stream if isinstance(dataset, PreparedStream) else None


def has_weights(dataset: object) -> bool:
    stream = stream_in(dataset)
    return stream.is_weighted if stream else WEIGHTS in (getattr(dataset, "column_names", None) or ())

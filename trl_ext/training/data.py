"""A run's splits: choosing their rows, preparing them, and keeping their reports."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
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
    column_names,
    failing_together,
    is_distributed,
    plain_name,
    tokenizer_of,
)
from trl_ext.dialects import IMAGE_COLUMNS, TEXT_COLUMNS, RowReader
from trl_ext.errors import DataError, warn
from trl_ext.images import Vision
from trl_ext.load import (
    first_rows,
    join,
    origin_of,
    scope_of,
    training_and_held_out,
    validation_and_test,
    with_origin,
    with_portable_images,
)
from trl_ext.model import Capacity
from trl_ext.prepare import Preparation, Prepared, PreparedStream, Stream, steps_per_epoch, without_sources
from trl_ext.report import Report, enforce
from trl_ext.runs import (
    HeldOut,
    ModelSource,
    Owner,
    Run,
    configured_checkpoint,
    run_identity,
    unprepared_identity,
    with_stored_options,
)
from trl_ext.training.batches import sample_batches
from trl_ext.training.collators import Collate
from trl_ext.training.data_mode import DataMode
from trl_ext.training.trl_seams import overridden

EvalDatasets = AnyDataset | dict[str, AnyDataset] | str | None
_SAMPLE_ROWS, _SAMPLE_ROWS_WITH_IMAGES = 256, 32
_ROWS_READ_AT_A_STOP = 100_000  # hashing more would use up the seconds that a scheduler leaves for a checkpoint


class Reports:
    """The report of each split, which is kept in `output_dir` unless that is another run's."""

    def __init__(self, config: trl.SFTConfig, owner: Owner) -> None:
        self.config, self.owner = config, owner
        self.by_split: dict[str, Report] = {}

    def save(self) -> None:
        if self.config.should_save:
            self.owner.write_reports(Run(self.config.output_dir), self.by_split)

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
    """Prepares the splits of one run, for the trainer or for a plan.

    A plan collects its preparations in `done`, and hands that to its trainer, which then repeats none of them.
    """

    train_rows: AnyDataset
    eval_rows: EvalDatasets

    def __init__(
        self,
        rows: tuple[AnyDataset, EvalDatasets],
        config: trl.SFTConfig,
        mode: DataMode,
        source: ModelSource,
        reports: dict[str, Report],
        formatting_func: Callable[[Row], str] | None = None,
        done: dict[Hashable, Prepared] | None = None,
    ) -> None:
        self.config, self.mode, self.reports, self.formatting_func = config, mode, reports, formatting_func
        self.done = done
        self._given_rows = rows
        self._seen = HeldOut.seen_by(source.run)  # now, as this run may move that one's files aside
        self._source: ModelSource | None = source  # until its context has been read
        self._unprepared_identity = lru_cache(1)(unprepared_identity)
        checkpoint = configured_checkpoint(config)
        self._start(with_stored_options(mode.settings, checkpoint) if checkpoint else mode.settings)

    def _start(self, settings: Settings) -> None:
        training, evaluation = self._given_rows
        self.settings = settings
        self.splits: dict[str, Prepared] = {}
        self._results: WeakSet[AnyDataset] = WeakSet()
        self._held_out: HeldOut | None = None
        self._has_training_split = False
        self.reports.clear()
        self.train_rows, held_out = training_and_held_out(training, settings, self.formatting_func, seen=self._seen)
        if settings.eval_fraction and self.train_rows is not training and evaluation is not None:
            raise ValueError("eval_fraction and eval_dataset both choose the evaluation rows. Give only one.")
        if not settings.eval_fraction:
            held_out, _ = validation_and_test(held_out, settings)
        self.eval_rows = held_out if evaluation is None else evaluation
        if self.done is None and not (settings.legacy_hold_out or self.mode.skips_preparation):  # a plan does it itself
            self._keep_apart(are_the_users=evaluation is not None)

    def _keep_apart(self, *, are_the_users: bool) -> None:
        """Leave trained rows out of our own hold-out. The user's evaluation sets stay whole, as in TRL."""
        reading = self.settings, self.formatting_func
        for name, rows in eval_splits(self.eval_rows).items():
            if not isinstance(rows, Dataset):
                continue
            self._seen.warn_if_unsure(rows, *reading)
            if not are_the_users:
                self.eval_rows, _ = self._seen.after(self.train_rows, *reading).leave_out(rows, *reading)
            elif count := self._seen.leave_out(rows, *reading)[1]:
                warn(
                    f"{self._seen.name} was trained on {count:,} of the {len(rows):,} {name} rows, so their loss "
                    "flatters the model. Remove them, or use `trl_ext.evaluate`, which leaves them out."
                )

    def restart_for(self, checkpoint: Run) -> bool:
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
        show_rows: Sequence[int] | None = None,
        decodes: bool = True,
    ) -> AnyDataset:
        """Prepare a split. The first is the training split, and `train_rows` are taken in place of what TRL saw."""
        if dataset in self._results:  # `evaluate` sends each set of a dict through here twice
            return dataset
        if self._source is not None:
            self.settings = replace(self.settings, context=self._source.context(tokenizer_of(processing_class)))
            self._source = None
        settings, training = self.settings, self.splits.get("train")
        is_training = not self._has_training_split
        self._has_training_split = True  # a plan goes on to the other splits if this one fails
        if is_training:
            dataset, name = self.train_rows, "train"
        else:
            if folder := origin_of(self.train_rows).prepared:  # so that the two losses mean the same
                settings = replace(settings, **settings.inherited(folder.identity))
            settings, name = settings.for_evaluation(self.config.eval_packing), _eval_name(name)
        preparation = Preparation(
            dataset, processing_class, settings, name, formatting_func, keeps_columns, show_rows, training, decodes
        )
        prepared = self._run(preparation)
        if self.mode.collator:  # it would not know what to do with the column, and its batches couldn't be split
            prepared.dataset, prepared.chats = without_sources(prepared.dataset), None
        if is_training:
            prepared.report.steps_per_epoch = steps_per_epoch(prepared, self.config)
        self.reports[name], self.splits[name] = prepared.report, prepared
        self._results.add(prepared.dataset)
        return prepared.dataset

    def _run(self, preparation: Preparation) -> Prepared:
        if self.done is None or not isinstance(preparation.original, Dataset):  # a stream has a position
            return preparation.run_on_every_rank()
        key = preparation.key()
        if key not in self.done:
            self.done[key] = preparation.run_on_every_rank()
        return replace(self.done[key], report=replace(self.done[key].report))  # each run adds its own notes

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

    def held_out(self, *, is_urgent: bool = False) -> HeldOut:
        """Remember the evaluation rows and the trained ones, for `trl-ext evaluate` and for later runs."""
        if self._held_out is None:
            seen = replace(self._seen, is_whole=False)
            if is_urgent and isinstance(self.train_rows, Dataset) and len(self.train_rows) > _ROWS_READ_AT_A_STOP:
                return replace(self._remembered_eval_rows(), seen=seen)
            if not self.mode.skips_preparation:
                with suppress(DataError):  # the model must be saved, whatever has become of the data
                    seen = self._seen.after(self.train_rows, self.settings, self.formatting_func)
            self._held_out = replace(self._remembered_eval_rows(), seen=seen)
        return self._held_out

    def _remembered_eval_rows(self) -> HeldOut:
        parts = list(eval_splits(self.eval_rows).values())
        if parts and not self.mode.skips_preparation:
            parts = parts if self.formatting_func else list(map(self._without_unread_columns, parts))
            parts = [rows if isinstance(rows, Dataset) else first_rows(rows, self.settings) for rows in parts]
            if (text_of := self.formatting_func) and "input_ids" not in parts[0].column_names:
                name = self.settings.dataset_text_field
                parts = [_formatted(rows, name, text_of, with_images=bool(self.vision)) for rows in parts]
            if self.vision:  # `evaluate` may start in another folder
                parts = [with_portable_images(rows, self.settings) for rows in parts]
            with suppress(DataError):  # several prepared folders can't be joined
                rows = parts[0] if len(parts) == 1 else join(parts)
                return HeldOut.remember(rows, self.settings, has_images=bool(self.vision))
        return HeldOut()

    def _without_unread_columns(self, rows: AnyDataset) -> AnyDataset:
        """`evaluate` then reads all that is left, however it would judge so few rows."""
        names, settings = column_names(rows), self.settings
        scope = scope_of(rows, settings, names, sees_images=bool(self.vision))
        if "train" in self.splits and "label" in self.splits["train"].unread:
            scope = scope._replace(unread=scope.unread | {"label"})
        kept = RowReader(names, settings, scope).columns | {settings.weight_column, settings.source_column}
        gone = [name for name in names if name not in kept and plain_name(name) in {*TEXT_COLUMNS, *scope.unread}]
        if not gone:
            return rows
        rest = rows.remove_columns(gone)
        return with_origin(rest, origin_of(rows)) if isinstance(rest, Dataset) else rest

    def require_fit(self, model: PreTrainedModel, splits: dict[str, AnyDataset]) -> None:
        """Raise if the model can't take the data. `BatchGuard` checks a custom collator's batches instead."""
        if self.mode.collator:
            return
        for name, dataset in splits.items():
            prepared = self.prepared_as(dataset)
            name, examples = (prepared.report.split, prepared.examples) if prepared else (name, tuple)
            Capacity(model).require_dataset_fits(name, dataset, examples)

    def check_collated(self, name: str, dataset: AnyDataset, collate: Collate) -> None:
        """Apply the guard to a sample of batches, for labels that only the collator makes."""
        rows = _SAMPLE_ROWS_WITH_IMAGES if self.mode.collates_images else _SAMPLE_ROWS
        with failing_together():
            counts = sample_batches(dataset, collate, self.config.per_device_train_batch_size, rows)
            report = Report(split=name, scope="sample") + counts
            enforce(report, self.settings, more_to_come=bool(report.notes))
        self.reports.setdefault(name, report)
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


def tokenizing_together(dataset: object) -> AbstractContextManager[None]:
    """Let the ranks divide a stream's work in a block in which they all read equally far."""
    stream = stream_in(dataset)
    return overridden(stream, is_read_in_lockstep=is_distributed()) if stream else nullcontext()


def has_weights(dataset: object) -> bool:
    stream = stream_in(dataset)
    return stream.is_weighted if stream else WEIGHTS in (getattr(dataset, "column_names", None) or ())


def planned_steps(args: trl.SFTConfig, report: Report) -> int:
    """Return the run's optimizer steps, or 0 if they aren't known."""
    return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * (report.steps_per_epoch or 0))

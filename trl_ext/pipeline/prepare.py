"""The order of the stages: format, label, fit to length, pack, judge."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

import datasets
from datasets import Dataset, IterableDataset

from trl_ext.errors import DataError, warn
from trl_ext.files import LoadedDataset, origin_of
from trl_ext.pipeline.cache import Built, Sink, cached
from trl_ext.pipeline.identity import DataDigest, Identity, differences, identity_of
from trl_ext.pipeline.samples import rows_to_show, samples_of
from trl_ext.pipeline.stages import Labeler
from trl_ext.pipeline.streams import Stream
from trl_ext.pipeline.whole_dataset import build
from trl_ext.report import Report, ViewableReport, enforce, warn_of_losses
from trl_ext.rows import TOKEN_COLUMNS
from trl_ext.settings import Settings
from trl_ext.support import Batch, collect, column_names, from_every_rank, is_distributed, main_first, read_batches
from trl_ext.tokenizer import configured_tokenizer


@dataclass
class Prepared:
    dataset: Any
    report: Report
    _identity: Callable[[], Identity] = field(repr=False)  # hashing takes time, and many runs never need it


def prepare_dataset(dataset: Dataset | IterableDataset, tokenizer: Any, args: Any) -> Prepared:
    """What the trainer does to its training set, without a model. The result has `.dataset` and `.report`.

    Raises `MaskedDataError` or `DataError` where the trainer would.
    """
    job = Job(dataset, configured_tokenizer(tokenizer, args), Settings.from_args(args), "train")
    prepared = job.run()
    count_steps(prepared, args)
    return prepared


def count_steps(prepared: Prepared, args: Any) -> None:
    if isinstance(prepared.dataset, Dataset):
        size, batch = len(prepared.dataset), args.per_device_train_batch_size * args.world_size
        batches = size // batch if args.dataloader_drop_last else -(-size // batch)
        prepared.report.steps_per_epoch = -(-batches // args.gradient_accumulation_steps)


class Job:
    """The preparation of one split. `report` is filled in even when `run` raises the guard's verdict."""

    def __init__(
        self,
        dataset: Dataset | IterableDataset,
        processing_class: Any,
        settings: Settings,
        split: str,
        *,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        keep_columns: Collection[str] = (),
        show_rows: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset | IterableDataset):
            raise TypeError(
                f"The {split} dataset must be a Dataset or an IterableDataset, not {type(dataset).__name__}."
            )
        if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
            raise DataError(
                f"The {split} dataset has a transform, which preparation would run once and freeze. Apply it with "
                "`map`, or have it return ids and set dataset_kwargs={'skip_prepare_dataset': True}."
            )
        self.original, self.origin = dataset, origin_of(dataset)
        self.processing_class, self.settings, self.split = processing_class, settings, split
        self.formatting_func, self.keep_columns, self.show_rows = formatting_func, keep_columns, show_rows
        self.report = ViewableReport(split, "stream")

    def run_on_every_rank(self) -> Prepared:
        prepared = main_first(self.run)
        if is_distributed():
            first, *others = from_every_rank(prepared._identity())
            for rank, other in enumerate(others, start=1):
                if changes := differences(first, other):
                    raise DataError(
                        f"Ranks 0 and {rank} disagree on the {self.split} dataset: {'; '.join(changes)}. Give every "
                        "rank the whole dataset, and seed any shuffle or split; the trainer does the sharding."
                    )
        return prepared

    def run(self) -> Prepared:
        if self.origin.prepared:
            return self._reopen(self.origin.prepared)
        self.source, self.columns = self.original, column_names(self.original)
        if not self.columns or (isinstance(self.source, Dataset) and not len(self.source)):
            enforce(self.report, self.settings)
        unused = ("input_ids", *TOKEN_COLUMNS)
        extras = [name for name in self.columns if name in self.keep_columns and name not in unused]
        if self.formatting_func and "input_ids" in self.columns:
            warn(f"The {self.split} dataset has 'input_ids' already, so formatting_func is not applied to it.")
        elif self.formatting_func:
            self._format(self.formatting_func)
        if self.settings.packing:
            extras = []
        return self._run_table(extras) if isinstance(self.source, Dataset) else self._run_stream(extras)

    def _format(self, formatting_func: Callable[[dict[str, Any]], str]) -> None:
        name = self.settings.dataset_text_field
        options = {}
        if isinstance(self.source, Dataset):  # its cache goes by the function's name where it can't see the code
            options = {
                "num_proc": self.settings.dataset_num_proc,
                "load_from_cache_file": False,
                "remove_columns": self.columns,
            }
        self.source, self.columns = self.source.map(lambda row: {name: formatting_func(row)}, **options), [name]

    def _labeler(self, settings: Settings | None = None, expected_characters: int = 0) -> Labeler:
        return Labeler(
            self.processing_class, settings or self.settings, self.columns, self.origin.place, expected_characters
        )

    def _run_table(self, extras: list[str]) -> Prepared:
        labeler = self._labeler(expected_characters=_size_in_bytes(self.source))

        @cache
        def identity() -> Identity:
            data = DataDigest(read_batches(self.source, labeler.columns)).hexdigest()
            return identity_of(self.processing_class, self.settings, data)

        def build_exactly(sink: Sink) -> Built:
            built = build(self.source, labeler, self.split, sink)
            if labeler.engine.has_doubtful_output:
                built = build(
                    self.source, self._labeler(replace(self.settings, tokenizer_engine="tokenizers")), self.split, sink
                )
                built.report.note(labeler.engine.note)
            return built

        is_file_backed = isinstance(self.original, LoadedDataset) or bool(self.original.cache_files)
        if datasets.is_caching_enabled() and (is_file_backed or is_distributed()):
            dataset, report, source_rows = cached(
                identity() | {"engine": self.settings.tokenizer_engine}, build_exactly
            )
        else:
            dataset, report, source_rows = build_exactly(collect)
        self._adopt(report)
        self.origin.add_to(self.report)
        self._judge(self.source, self._labeler(replace(self.settings, tokenizer_engine="tokenizers")))
        if extras:
            kept = self.original.with_format(None).select_columns(extras).select(source_rows).flatten_indices()
            dataset = datasets.concatenate_datasets([dataset, kept], axis=1)
        if self.settings.shuffle_dataset:
            dataset = dataset.shuffle(seed=self.settings.seed, keep_in_memory=True)
        return Prepared(dataset, self.report, lambda: identity() | {"size": len(dataset)})

    def _run_stream(self, extras: list[str]) -> Prepared:
        labeler = self._labeler()
        if not self.source.features and not labeler.is_tokenized:  # a key may first appear in a later row
            labeler.columns += [name for name in labeler.shapes[0].optional if name not in labeler.columns]
        stream = Stream(self.source, labeler, self.report, [name for name in extras if name not in labeler.columns])
        head: Batch = next(stream.batches(0), [])
        try:
            stream.check_start()
        finally:
            rows = [row for row in self._rows_to_show(len(head)) if row < len(head)]
            self.report.samples = [sample for row in rows for sample in samples_of(head[row : row + 1], row, labeler)]
        identity = cache(lambda: identity_of(self.processing_class, self.settings, DataDigest([head]).hexdigest()))
        return Prepared(stream.dataset(), self.report, identity)

    def _reopen(self, entry: dict[str, Any]) -> Prepared:
        """Options left at their defaults are taken from the folder. Tokenizer, template and length must match."""
        stored, defaults = entry["identity"], asdict(Settings())
        asked = identity_of(self.processing_class, self.settings, stored["data"])
        asked = {key: value for key, value in asked.items() if key == "max_length" or value != defaults.get(key, ...)}
        if changes := differences(stored, asked):
            raise DataError(
                f"{entry['folder']} was prepared differently: {'; '.join(changes)}. Use the same tokenizer and "
                "options, or run `trl-ext prepare` again."
            )
        self._adopt(Report.from_dict(entry["report"]))
        own = asdict(self.settings)
        if taken := [f"{key}={stored[key]!r}" for key in own if stored.get(key, own[key]) != own[key]]:
            self.report.note(f"Taken from {entry['folder']}: {', '.join(taken)}.")
        self.columns = self.original.column_names
        # The report numbers the rows of the source file, so it can't say which of these to show.
        self._judge(self.original, self._labeler(Settings(max_length=None)), Report())
        return Prepared(self.original, self.report, lambda: stored)

    def _adopt(self, report: Report) -> None:
        vars(self.report).update(vars(report), split=self.split)

    def _rows_to_show(self, size: int, report: Report | None = None) -> Sequence[int]:
        return rows_to_show(report or self.report, size) if self.show_rows is None else self.show_rows

    def _judge(self, source: Dataset, labeler: Labeler, problems: Report | None = None) -> None:
        for row in self._rows_to_show(len(source), problems):
            if row < len(source):
                batch = source.with_format("arrow")[row : row + 1].select(labeler.columns)
                self.report.samples += samples_of(batch, row, labeler)
        enforce(self.report, self.settings)
        warn_of_losses(self.report, self.settings)


def _size_in_bytes(dataset: Dataset) -> int:
    return dataset.data.nbytes * len(dataset) // dataset.data.num_rows

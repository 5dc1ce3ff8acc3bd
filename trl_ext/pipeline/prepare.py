"""One split to what the trainer takes: by the cache, a prepared folder, a dataset or a stream, then the guard."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache

import datasets
import pyarrow as pa
from datasets import Dataset
from transformers import TrainingArguments

from trl_ext.errors import DataError, warn
from trl_ext.files import LoadedDataset, PreparedEntry, origin_of
from trl_ext.pipeline.cache import PipelineOutput, Sink, cached
from trl_ext.pipeline.identity import DataDigest, Identity, differences, identity_of
from trl_ext.pipeline.samples import rows_to_show, samples_of
from trl_ext.pipeline.stages import Pipeline
from trl_ext.pipeline.streams import Stream
from trl_ext.pipeline.whole_dataset import run_on_dataset
from trl_ext.report import Counts, Report, Sample, enforce, warn_of_losses
from trl_ext.rows import TOKEN_COLUMNS
from trl_ext.settings import Settings
from trl_ext.support import (
    AnyDataset,
    Batch,
    Row,
    SourceRows,
    collect,
    column_names,
    from_every_rank,
    is_distributed,
    main_first,
    read_batches,
)
from trl_ext.tokenizer import ProcessingClass, configured_tokenizer


@dataclass
class Prepared:
    dataset: AnyDataset
    report: Report
    _identity: Callable[[], Identity] = field(repr=False)  # hashing takes time, and many runs never need it
    # The examples before packing, each with the name of its row. A stream gives those of its first batch.
    _examples: Callable[[], Iterator[tuple[pa.Table, list[str]]]] = field(repr=False)


def prepare_dataset(dataset: AnyDataset, tokenizer: ProcessingClass, args: TrainingArguments) -> Prepared:
    """What the trainer does to its training set, without a model. The result has `.dataset` and `.report`.

    Raises `MaskedDataError` or `DataError` where the trainer would.
    """
    prepared = Preparation(dataset, configured_tokenizer(tokenizer, args), Settings.from_args(args), "train").run()
    prepared.report.steps_per_epoch = steps_per_epoch(prepared.dataset, args)
    return prepared


def steps_per_epoch(dataset: AnyDataset, args: TrainingArguments, processes: int | None = None) -> int | None:
    if not isinstance(dataset, Dataset):
        return None
    size, batch = len(dataset), args.per_device_train_batch_size * (processes or args.world_size)
    batches = size // batch if args.dataloader_drop_last else -(-size // batch)
    return -(-batches // args.gradient_accumulation_steps)


@dataclass
class Preparation:
    original: AnyDataset
    processing_class: ProcessingClass
    settings: Settings
    split: str
    formatting_func: Callable[[Row], str] | None = None
    keep_columns: Collection[str] = ()
    show_rows: Sequence[int] | None = None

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
        self.source, self.origin, kind = self.original, origin_of(self.original), type(self.original).__name__
        if not isinstance(self.source, AnyDataset):
            raise TypeError(f"The {self.split} dataset must be a Dataset or an IterableDataset, not {kind}.")
        if isinstance(self.source, Dataset) and self.source.format["type"] == "custom":
            raise DataError(
                f"The {self.split} dataset has a transform, which preparation would run once and freeze. Apply it with "
                "`map`, or have it return ids and set dataset_kwargs={'skip_prepare_dataset': True}."
            )
        if self.origin.prepared:
            return self._reopen(self.origin.prepared)
        self.columns = column_names(self.source)
        if not self.columns or (isinstance(self.source, Dataset) and not len(self.source)):
            enforce(Report(split=self.split), self.settings)
        kept = () if self.settings.packing else self.keep_columns
        extras = [name for name in self.columns if name in kept and name not in ("input_ids", *TOKEN_COLUMNS)]
        if self.formatting_func and "input_ids" in self.columns:
            warn(f"The {self.split} dataset has 'input_ids' already, so formatting_func is not applied to it.")
        elif self.formatting_func:
            self._format(self.formatting_func)
        return self._run_table(extras) if isinstance(self.source, Dataset) else self._run_stream(extras)

    def _format(self, formatting_func: Callable[[Row], str]) -> None:
        name, workers = self.settings.dataset_text_field, self.settings.dataset_num_proc
        # The cache of `map` goes by the function's name where it can't see the code.
        eager = {"num_proc": workers, "load_from_cache_file": False, "remove_columns": self.columns}
        options = eager if isinstance(self.source, Dataset) else {}
        self.source, self.columns = self.source.map(lambda row: {name: formatting_func(row)}, **options), [name]

    def _pipeline(self, settings: Settings, expected_characters: int = 0) -> Pipeline:
        return Pipeline(self.processing_class, settings, self.columns, self.split, self.origin, expected_characters)

    def _run_table(self, extras: list[str]) -> Prepared:
        source, settings = self.source, self.settings
        pipeline = self._pipeline(settings, source.data.nbytes * len(source) // source.data.num_rows)
        reference = self._pipeline(replace(settings, tokenizer_engine="tokenizers"))

        @cache
        def identity() -> Identity:
            data = DataDigest(read_batches(source, pipeline.columns)).hexdigest()
            return identity_of(self.processing_class, settings, data)

        def build(sink: Sink) -> PipelineOutput:
            output = run_on_dataset(source, pipeline, sink)
            if pipeline.engine.has_doubtful_output:
                output = run_on_dataset(source, reference, sink)
                output.report.note(pipeline.engine.note)
            return output

        is_file_backed = isinstance(self.original, LoadedDataset) or bool(self.original.cache_files)
        if datasets.is_caching_enabled() and (is_file_backed or is_distributed()):
            dataset, report, source_rows = cached(identity() | {"engine": settings.tokenizer_engine}, build)
        else:
            dataset, report, source_rows = build(collect)
        report = self._judged(self.origin.added_to(report), source, reference, report)
        if extras:
            kept = self.original.with_format(None).select_columns(extras).select(source_rows).flatten_indices()
            dataset = datasets.concatenate_datasets([dataset, kept], axis=1)
        if settings.shuffle_dataset:
            dataset = dataset.shuffle(seed=settings.seed, keep_in_memory=True)
        return Prepared(
            dataset,
            report,
            lambda: identity() | {"size": len(dataset)},
            lambda: reference.named_examples(read_batches(source, reference.columns)),
        )

    def _run_stream(self, extras: list[str]) -> Prepared:
        if self.settings.shuffle_dataset:  # a row's number no longer tells its line
            self.origin = replace(self.origin, sources=[])
        stream = Stream(
            self.source, self._pipeline(self.settings), extras, is_formatted=self.source is not self.original
        )
        head: Batch = next(stream.batches(0), [])
        try:
            deque(stream.tables(only_start=True), maxlen=0)
        finally:
            stream.report.samples += self._samples(head, stream.pipeline, stream.report)
        identity = cache(lambda: identity_of(self.processing_class, self.settings, DataDigest([head]).hexdigest()))
        return Prepared(stream.dataset(), stream.report, identity, lambda: stream.pipeline.named_examples([head]))

    def _reopen(self, entry: PreparedEntry) -> Prepared:
        """Options left at their defaults are taken from the folder. Tokenizer, template and length must match."""
        stored, defaults, options = entry.identity, asdict(Settings()), asdict(self.settings)
        asked = identity_of(self.processing_class, self.settings, stored["data"])
        asked = {key: value for key, value in asked.items() if key == "max_length" or value != defaults.get(key, ...)}
        if changes := differences(stored, asked):
            raise DataError(
                f"{entry.folder} was prepared differently: {'; '.join(changes)}. Use the same tokenizer and "
                "options, or run `trl-ext prepare` again."
            )
        taken = [f"{key}={stored[key]!r}" for key, value in options.items() if stored.get(key, value) != value]
        report = entry.report + Counts(notes=[f"Taken from {entry.folder}: {', '.join(taken)}."] * bool(taken))
        self.columns = self.original.column_names
        # The report numbers the rows of the source file, so it can't say which of these to show.
        pipeline = self._pipeline(Settings(max_length=None))
        report = self._judged(report, self.original, pipeline, Counts())
        return Prepared(
            self.original,
            report,
            lambda: stored,
            lambda: pipeline.named_examples(read_batches(self.original, pipeline.columns)),
        )

    def _samples(self, rows: Dataset | Batch, pipeline: Pipeline, problems: Counts) -> list[Sample]:
        numbers = rows_to_show(problems, len(rows)) if self.show_rows is None else self.show_rows
        shown = [SourceRows(rows[number : number + 1], number) for number in numbers if number < len(rows)]
        return [sample for row in shown for sample in samples_of(row, pipeline)]

    def _judged(self, report: Report, source: Dataset, pipeline: Pipeline, problems: Counts) -> Report:
        samples = self._samples(source.with_format("arrow", pipeline.columns), pipeline, problems)
        report = replace(report, split=self.split, samples=samples)
        enforce(report, self.settings)
        warn_of_losses(report, self.settings)
        return report

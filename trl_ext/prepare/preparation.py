"""Prepare one split from a dataset, a stream, the cache or a prepared folder, and check it with the guard."""

import json
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import cast

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from transformers import TrainingArguments

from trl_ext.core import (
    BATCH_ROWS,
    SOURCE_NAME,
    SOURCES,
    TOKEN_COLUMNS,
    WEIGHTS,
    AnyDataset,
    Batch,
    Identity,
    ProcessingClass,
    RawRows,
    Row,
    Settings,
    collect,
    column_names,
    configured_tokenizer,
    digest,
    from_every_rank,
    is_distributed,
    main_first,
    named_by_number,
    offsets_of,
    read_batches,
    stored_context_length,
    tokenizer_of,
)
from trl_ext.dialects import IMAGE_COLUMNS, ColumnScope
from trl_ext.errors import DataError, warn
from trl_ext.images import Vision, sees_images
from trl_ext.load import (
    LoadedDataset,
    PreparedEntry,
    has_images,
    origin_of,
    require_columns_settled,
    scope_of,
    training_and_held_out,
)
from trl_ext.prepare.cache import PipelineOutput, Sink, cached
from trl_ext.prepare.identity import DataDigest, differences, identity_of
from trl_ext.prepare.packing.tables import documents_of
from trl_ext.prepare.samples import rows_to_show, samples_of
from trl_ext.prepare.stages import Pipeline
from trl_ext.prepare.streams import Stream
from trl_ext.prepare.tokens.duplicates import Digests, DuplicateTracker, digests_of
from trl_ext.prepare.tokens.examples import Examples
from trl_ext.prepare.whole_dataset import run_on_dataset, settle_weights
from trl_ext.render import ChatTemplate
from trl_ext.report import Counts, Report, Sample, enforce, warn_of_losses

_MANY_IMAGE_TOKENS = 512


@dataclass
class Prepared:
    dataset: AnyDataset
    report: Report
    preparation: "Preparation" = field(repr=False)  # that made it
    identity: Callable[[], Identity] = field(repr=False)  # hashing takes time, and many runs never need it
    # The examples before packing, each with the name of its row. A stream gives those of its first batch.
    examples: Callable[[], Iterator[tuple[pa.Table, list[str]]]] = field(repr=False)
    digests: Callable[[], Digests] = field(repr=False)  # of its rows; a stream's as far as they were read
    # Of the rows as they were given, and then of those with the other splits' rows.
    raw_digests: Callable[[], Iterable[DataDigest]] = field(repr=False, default=tuple)
    # If any chat is unrolled and not packed, the number of each example's chat. A batch takes whole chats.
    chats: np.ndarray | None = field(repr=False, default=None)
    vision: Vision | None = field(repr=False, default=None)  # if the rows have images
    unread: frozenset[str] = field(repr=False, default=frozenset())  # columns that only have a name that we read


def prepare_dataset(dataset: AnyDataset, tokenizer: ProcessingClass, args: TrainingArguments) -> Prepared:
    """Prepare a training set as the trainer would, without a model. The result has `.dataset` and `.report`.

    Raises `MaskedDataError` or `DataError` where the trainer would.
    """
    context = stored_context_length(tokenizer_of(tokenizer))
    settings = replace(Settings.from_args(args), context=context)
    training, _ = training_and_held_out(dataset, settings)
    prepared = Preparation(training, configured_tokenizer(tokenizer, args), settings, "train").run()
    prepared.report.steps_per_epoch = steps_per_epoch(prepared, args)
    if not settings.asks_for_sources:
        prepared.dataset = without_sources(prepared.dataset)
    return prepared


def without_sources(dataset: AnyDataset) -> AnyDataset:
    has_column = isinstance(dataset, Dataset) and SOURCES in dataset.column_names
    return dataset.remove_columns(SOURCES) if has_column else dataset


def steps_per_epoch(prepared: Prepared, args: TrainingArguments, processes: int | None = None) -> int | None:
    if not isinstance(prepared.dataset, Dataset):
        return None
    size = len(prepared.dataset) if prepared.chats is None else int(prepared.chats.max()) + 1
    batch = args.per_device_train_batch_size * (processes or args.world_size)
    batches = size // batch if args.dataloader_drop_last else -(-size // batch)
    return -(-batches // args.gradient_accumulation_steps)


@dataclass
class Preparation:
    original: AnyDataset
    processing_class: ProcessingClass
    settings: Settings
    split: str
    formatting_func: Callable[[Row], str] | None = None
    keeps_columns: bool = False  # the user's other columns, for a collator that wants them
    show_rows: Sequence[int] | None = None
    training: Prepared | None = None  # for an evaluation split, which is searched for its rows
    decodes: bool = True  # each image once, to be sure of it. Otherwise only its header is read.

    def key(self) -> Hashable:
        """Return what is equal for two preparations of the same rows that give the same result."""
        tokenizer = identity_of(self.processing_class, self.settings, None)
        flags = (self.keeps_columns, self.decodes, sees_images(self.processing_class))
        return id(self.original), self.split, self.formatting_func, repr(self.settings), digest(tokenizer), flags

    def run_on_every_rank(self) -> Prepared:
        prepared = main_first(self.run)
        if is_distributed():
            first, *others = from_every_rank(prepared.identity())
            for rank, other in enumerate(others, start=1):
                if changes := differences(first, other):
                    raise DataError(
                        f"Ranks 0 and {rank} disagree on the {self.split} dataset: {'; '.join(changes)}. Give every "
                        "rank the whole dataset, and seed any shuffle or split; the trainer does the sharding."
                    )
        return prepared

    def run(self) -> Prepared:
        self.rows, self.origin, kind = self.original, origin_of(self.original), type(self.original).__name__
        self.vision: Vision | None = None
        if not isinstance(self.rows, AnyDataset):
            raise TypeError(f"The {self.split} dataset must be a Dataset or an IterableDataset, not {kind}.")
        if isinstance(self.rows, Dataset) and self.rows.format["type"] == "custom":
            raise DataError(
                f"The {self.split} dataset has a transform, which preparation would run once and freeze. Apply it with "
                "`map`, or have it return ids and set dataset_kwargs={'skip_prepare_dataset': True}."
            )
        if self.origin.prepared:
            return self._reopen(self.origin.prepared)
        self.columns = column_names(self.rows)
        if not self.columns or (isinstance(self.rows, Dataset) and not len(self.rows)):
            enforce(Report(split=self.split), self.settings)
        ours = ("input_ids", *TOKEN_COLUMNS, WEIGHTS, SOURCES, SOURCE_NAME)
        extras = [
            name for name in self.columns if self.keeps_columns and not self.settings.packing and name not in ours
        ]
        for option in ("weight_column", "source_column") if self.split != "train" else ():
            if (column := getattr(self.settings, option)) and column not in self.columns:
                warn(f"The {self.split} dataset has no column {column!r}, so {option} doesn't apply to it.")
                self.settings = replace(self.settings, **cast(Row, {option: None}))
        if (
            sees_images(self.processing_class)
            and "input_ids" not in self.columns
            and has_images(self.rows, self.settings)
        ):
            self.vision = (self.training and self.training.vision) or Vision(self.processing_class)
            extras = [name for name in extras if name not in IMAGE_COLUMNS]
        if self.split == "train" and not self.formatting_func:
            require_columns_settled(self.rows, self.settings, self._reads_documents)
        if self.formatting_func and "input_ids" in self.columns:
            warn(f"The {self.split} dataset has 'input_ids' already, so formatting_func is not applied to it.")
        elif self.formatting_func:
            self._format(self.formatting_func)
        self.scope = scope_of(self.rows, self.settings, self.columns, sees_images=bool(self.vision))
        if self.training and "label" in self.training.unread:  # a few rows don't show that it is a class
            self.scope = self.scope._replace(unread=self.scope.unread | {"label"})
        return self._run_table(extras) if isinstance(self.rows, Dataset) else self._run_stream(extras)

    def _reads_documents(self) -> bool:
        return ChatTemplate(self.processing_class, False, {}).reads_documents

    def _format(self, formatting_func: Callable[[Row], str]) -> None:
        name, workers = self.settings.dataset_text_field, self.settings.dataset_num_proc
        further = (
            self.settings.weight_column,
            self.settings.source_column,
            SOURCE_NAME,
            *(IMAGE_COLUMNS if self.vision else ()),
        )
        kept = [c for c in self.columns if c in further]
        # The cache of `map` goes by the function's name where it can't see the code.
        eager = {
            "num_proc": workers,
            "load_from_cache_file": False,
            "remove_columns": [c for c in self.columns if c not in kept],
        }
        options = eager if isinstance(self.rows, Dataset) else {}
        self.rows, self.columns = self.rows.map(lambda row: {name: formatting_func(row)}, **options), [name, *kept]

    def _training_digests(self) -> Digests | None:
        return self.training.digests() if self.training else None

    def _pipeline(self, settings: Settings, expected_characters: int = 0) -> Pipeline:
        return Pipeline(
            self.processing_class,
            settings,
            self.columns,
            self.split,
            self.origin,
            expected_characters,
            self.scope,
            self.vision,
            decodes=self.decodes,
        )

    def _run_table(self, extras: list[str]) -> Prepared:
        rows, settings = self.rows, self.settings
        pipeline = self._pipeline(settings, rows.data.nbytes * len(rows) // rows.data.num_rows)
        reference = self._pipeline(replace(settings, tokenizer_engine="tokenizers"))

        entries = {"entries": digest([self.origin.sources, xxhash.xxh3_64_hexdigest(self.origin.source_of_row.data)])}
        training = self._training_digests()

        content = cache(lambda: DataDigest(map(pipeline.identified, read_batches(rows, pipeline.columns))))

        @cache
        def identity() -> Identity:
            return self._identity(content()) | (entries if settings.source_shares else {})

        def build(sink: Sink) -> PipelineOutput:
            output = run_on_dataset(rows, pipeline, sink, training)
            if pipeline.engine.has_doubtful_output:
                output = run_on_dataset(rows, reference, sink, training)
                output.report.note(pipeline.engine.note)
            return output

        is_file_backed = isinstance(self.original, LoadedDataset) or bool(self.original.cache_files)
        if datasets.is_caching_enabled() and (is_file_backed or is_distributed()):
            overlap = training and xxhash.xxh3_64_hexdigest(np.sort(training.as_array()).data)
            key = identity() | entries | {"engine": settings.tokenizer_engine, "training": overlap}
            key["context"] = settings.context if settings.is_auto else None
            if self.vision:
                key["images"] = [content().hexdigest(), self.decodes, self.vision.settings]
            dataset, report, row_numbers, digests, goes_on = cached(key, build)
        else:
            dataset, report, row_numbers, digests, goes_on = build(collect)
        dataset = settle_weights(dataset)
        shown_by = pipeline if pipeline.engine.name == "fastokens" else reference  # a shown row may be a whole book
        others = [name for name in self.columns if name not in pipeline.columns]  # no part of the cache's key
        for batch in read_batches(rows, others) if others else ():
            report += Counts(unused=pipeline.unread(batch, extras))
        samples = self._samples(rows.with_format("arrow"), shown_by, report, row_numbers)
        report = self._checked(self.origin.added_to(report), samples)
        if extras:
            kept = self.original.with_format(None).select_columns(extras).select(row_numbers).flatten_indices()
            dataset = datasets.concatenate_datasets([dataset, kept], axis=1)
        chats = np.append(0, np.cumsum(~goes_on[:-1])) if goes_on.any() else None
        if settings.shuffle_dataset:
            dataset = dataset.shuffle(seed=settings.seed, keep_in_memory=True)
        if settings.shuffle_dataset and chats is not None:  # in the order that `shuffle` drew, and shuffled themselves
            draw = np.random.default_rng(settings.seed)
            chats = chats[draw.permutation(len(chats))]
            chats = draw.permutation(chats.max() + 1)[chats]
        return Prepared(
            dataset,
            report,
            self,
            lambda: identity() | {"size": len(dataset)},
            lambda: reference.named_examples(
                read_batches(rows, reference.columns), weighted=WEIGHTS in dataset.column_names
            ),
            lambda: Digests(digests),
            lambda: self._raw_digests(pipeline.columns),
            chats,
            self.vision,
            self.scope.unread,
        )

    def _identity(self, content: DataDigest) -> Identity:
        if not self.vision:
            return identity_of(self.processing_class, self.settings, content.hexdigest())
        sizes = {"image_sizes": content.hexdigest(["image_sizes"])}
        return identity_of(self.processing_class, self.settings, content.hexdigest(["data"])) | sizes

    def _raw_digests(self, columns: list[str]) -> Iterator[DataDigest]:
        yield DataDigest(read_batches(self.rows, columns))
        if self.origin.all_rows:
            whole = self.origin.all_rows()
            yield DataDigest(read_batches(whole, [name for name in columns if name in whole.column_names]))

    def _run_stream(self, extras: list[str]) -> Prepared:
        if self.settings.shuffle_dataset:  # a row's number no longer tells its line
            self.origin = replace(self.origin, files=[])
        stream = Stream(
            self.rows,
            self._pipeline(self.settings),
            extras,
            self._training_digests(),
            is_formatted=self.rows is not self.original,
        )
        head: Batch = next(stream.batches(0), [])
        try:
            deque(stream.tables(only_start=True), maxlen=0)
        finally:
            stream.report.samples += self._samples(head, stream.pipeline, stream.report, self._kept_in(head, stream))
        identity = cache(lambda: self._identity(DataDigest([stream.pipeline.identified(head)])))
        return Prepared(
            stream.dataset(),
            stream.report,
            self,
            identity,
            lambda: stream.pipeline.named_examples([head], weighted=stream.is_weighted),
            lambda: stream.digests,
            lambda: [DataDigest([head])],
            vision=self.vision,
            unread=self.scope.unread,
        )

    def _kept_in(self, head: Batch, stream: Stream) -> np.ndarray | None:
        if "duplicate" not in stream.report.dropped:
            return None
        return stream.pipeline.run(RawRows(head, 0), DuplicateTracker(self.settings))[0].rows

    def _reopen(self, entry: PreparedEntry) -> Prepared:
        """Check a prepared folder against the tokenizer and the options that are set. It supplies the others."""
        stored, defaults, options = entry.identity, asdict(Settings()), asdict(self.settings)
        asked = identity_of(self.processing_class, self.settings, stored["data"])
        asked = {key: value for key, value in asked.items() if value != defaults.get(key, ...)}
        if changes := differences(stored, asked):
            raise DataError(
                f"{entry.folder} was prepared differently: {'; '.join(changes)}. Use the same tokenizer and "
                "options, or run `trl-ext prepare` again."
            )
        taken = [f"{key}={stored[key]!r}" for key, value in options.items() if stored.get(key, value) != value]
        report = entry.report + Counts(notes=[f"Taken from {entry.folder}: {', '.join(taken)}."] if taken else [])
        self.columns, self.scope = self.original.column_names, ColumnScope()
        # The report numbers the rows of the original file, so it can't say which of these to show.
        samples = self._samples(self.original.with_format("arrow"), self._pipeline(Settings(max_length=None)), Counts())
        report = self._checked(report, samples)
        return Prepared(
            self.original,
            report,
            self,
            lambda: stored,
            lambda: named_by_number(read_batches(self.original, self.columns)),
            lambda: _digests_of_documents(self.original),
            chats=entry.chats,
        )

    def _samples(
        self, rows: Dataset | Batch, pipeline: Pipeline, problems: Counts, kept_rows: np.ndarray | None = None
    ) -> list[Sample]:
        numbers = rows_to_show(problems, len(rows)) if self.show_rows is None else self.show_rows
        samples = []
        for number in numbers:
            if number < len(rows):
                row = rows[number : number + 1]  # a format that picks the columns takes time quadratic in their number
                raw = RawRows(row if isinstance(row, list) else row.select(pipeline.columns), number)
                samples += samples_of(raw, pipeline, is_left_out=kept_rows is not None and number not in kept_rows)
        return samples

    def _checked(self, report: Report, samples: list[Sample]) -> Report:
        report = replace(report, split=self.split, samples=samples)
        if self.vision and report.largest_image > _MANY_IMAGE_TOKENS:
            size = json.dumps({"size": json.loads(self.vision.settings).get("size")})
            if "_edge" in size:  # a height and a width are the model's own
                report.note(f"Smaller images train faster. Lower the numbers in: --processor_init_kwargs '{size}'")
        enforce(report, self.settings)
        warn_of_losses(report, self.settings)
        return report


def _digests_of_documents(prepared: Dataset) -> Digests:
    """Hash the documents of a prepared folder. They are stored as fitted, so a row that was cut isn't recognised."""
    digests = Digests()
    for table in prepared.with_format("arrow").iter(BATCH_ROWS):
        ids, labels = (pc.list_flatten(table[name]).to_numpy() for name in ("input_ids", "labels"))
        digests.add(digests_of(Examples(ids, labels, offsets_of([len(ids) for ids in documents_of(table)])))[0])
    return digests

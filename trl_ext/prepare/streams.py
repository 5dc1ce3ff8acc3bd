"""Run the stages lazily over an `IterableDataset`.

Every rank reads and packs the whole stream, and takes its share of each global batch. So all ranks see the same packs
in the same order and reach the same verdict, however the stream is sharded. They divide rendering and tokenizing.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, count, groupby, islice

import pyarrow as pa
import torch
from datasets import Features, IterableDataset

from trl_ext.core import (
    IGNORE,
    WEIGHTS,
    Batch,
    RawRows,
    Row,
    failing_together,
    numbered,
    read_batches,
    stream_of,
    table_rows,
)
from trl_ext.errors import DataError, warn
from trl_ext.legacy import has_digest
from trl_ext.prepare.identity import DataDigest
from trl_ext.prepare.packing.stream import pack_stream
from trl_ext.prepare.shares import MixableRows, all_shares, as_mixed, missed_shares, mix_stream, named_shares
from trl_ext.prepare.stages import Pipeline
from trl_ext.prepare.tokens.duplicates import Digests, DuplicateTracker
from trl_ext.prepare.tokens.fitting import Fitted, count_packs
from trl_ext.prepare.tokens.weights import with_weights
from trl_ext.report import Counts, Report, Tally, alarms, enforce, refusal, warn_of_losses

# Whatever max_masked_fraction allows, an endless stream of dropped rows must not hang the run.
MAX_ROWS_DROPPED_IN_A_ROW = 20_000
_ROWS_MIXED_AT_ONCE = 100
_GOES_ON = "trl_ext_goes_on"


class Stream:
    is_read_in_lockstep = False  # by several ranks, which is only known while the trainer draws its batches

    def __init__(
        self,
        rows: IterableDataset,
        pipeline: Pipeline,
        extra_columns: list[str],
        training: Digests | None,
        *,
        is_formatted: bool,
    ) -> None:
        self.rows, self.pipeline, self.settings = rows, pipeline, pipeline.settings
        if not rows.features and not pipeline.is_tokenized:  # an optional key may first appear in a later row
            optional = dict.fromkeys(name for shape in pipeline.shapes for name in shape.optional)
            pipeline.columns += [name for name in optional if name not in pipeline.columns]
        self.extra_columns = extra_columns
        self.is_weighted = pipeline.is_weighted  # also from the first message with a weight on
        self._is_formatted = is_formatted  # such a row keeps its old keys, and only its text counts
        self.report = Report(split=pipeline.split, scope="stream")  # updated in place, as users keep it
        self.position = (0, "")  # the rows that training has read, and their digest
        self.position_to_verify: tuple[int, str] | None = None
        self.training, self.digests = training, Digests()  # of the training rows, and of our own as far as read
        self._warned: set[str] = set()

    def dataset(self) -> "PreparedStream":
        features = (
            None
            if self.extra_columns
            else Features.from_arrow_schema(self.pipeline.final_schema(weighted=self.is_weighted))
        )

        def tables() -> Iterator[pa.Table]:
            for table in self.tables():
                if features and WEIGHTS in table.column_names and WEIGHTS not in features:
                    raise DataError(
                        "The stream's first weights come after its first rows, which fixed this dataset's columns. "
                        "Give the stream itself to the trainer, or put a weighted row first."
                    )
                yield table

        dataset = stream_of(tables, features, PreparedStream)
        dataset.stream = self
        return dataset

    def batches(self, epoch: int, unread: Counter[str] | None = None) -> Iterator[Batch]:
        """Read the columns that are used, and count the others in `unread`."""
        numbers = count()

        def watch(whole: Batch) -> None:
            if self._is_formatted:
                return
            for row in whole if isinstance(whole, list) else ():
                self.pipeline.refuse_late_columns(next(numbers), row)
            if unread is not None:
                unread.update(self.pipeline.unread(whole, self.extra_columns))

        rows = self.rows.with_format(None)  # a copy, whose epoch is ours to set
        if self.settings.shuffle_dataset:
            rows = rows.shuffle(seed=self.settings.seed)
        rows.set_epoch(0 if self.settings.keeps_order else epoch)  # a new epoch reorders the shards
        return read_batches(rows, list(dict.fromkeys(self.pipeline.columns + self.extra_columns)), watch)

    def tables(
        self,
        open_batches: Callable[[Counter[str]], Iterator[Batch]] | None = None,
        *,
        only_start: bool = False,
        marks_chats: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield one pass, or with `only_start` up to its first example. Each call starts from the first row."""
        read, mixed, has_ended, settings = Counts(), Counts(), False, self.settings
        mixes = bool(settings.source_shares) and not only_start

        def check(dropped_in_a_row: int = 0, scope: str = "stream") -> None:
            counts = as_mixed(read, mixed, settings) if mixes else read
            if mixes and scope == "all":
                counts += missed_shares(counts, all_shares(asked, read.sources, settings))
                if settings.on_source_end == "stop" and (unused := read.rows_kept - mixed.rows_kept):
                    counts += Counts(rows_kept=-unused, dropped={"over_share": Tally(unused)})
            self._check(counts, scope, dropped_in_a_row)

        def examples() -> Iterator[tuple[pa.Table, Fitted]]:
            nonlocal read, has_ended
            dropped_in_a_row, duplicates = 0, DuplicateTracker(settings, self.training)
            unread: Counter[str] = Counter()
            for rows in self._in_step(numbered(open_batches(unread) if open_batches else self.batches(0, unread))):
                fitted, counts = self.pipeline.run(rows, duplicates, over_ranks=self.is_read_in_lockstep)
                counts += Counts(unused=dict(unread))
                unread.clear()
                if rows.first >= read.rows_in:  # else another source's reader has counted it
                    read, self.digests = read + counts, duplicates.rows
                dropped_in_a_row = 0 if counts.rows_kept else dropped_in_a_row + counts.rows_in
                check(dropped_in_a_row)
                table, batch = fitted.table(), rows.batch
                self.is_weighted |= WEIGHTS in table.column_names
                table = with_weights(table) if self.is_weighted else table
                for name in self.extra_columns:
                    values = pa.array([row.get(name) for row in batch]) if isinstance(batch, list) else batch[name]
                    table = table.append_column(name, values.take(fitted.rows - rows.first))
                if marks_chats and not self.pipeline.packs:
                    table = table.append_column(_GOES_ON, pa.array(fitted.goes_on))
                yield table, fitted
                if only_start and counts.rows_kept:
                    return
            has_ended = True

        def mixable() -> Iterator[tuple[pa.Table, MixableRows]]:
            for table, fitted in examples():
                if unnamed := [name for name in read.sources if name not in asked]:
                    raise DataError(
                        f"The stream has the source {unnamed[0]!r}, and source_shares has {list(asked)}. Give each "
                        "source of a stream a share, or 0."
                    )
                yield table, MixableRows.of(table, fitted.rows, fitted.trained)
            all_shares(asked, read.sources, settings)  # only now is it known what the stream lacks

        def mixture() -> Iterator[pa.Table]:
            nonlocal mixed
            rows = mix_stream(mixable, {name: share for name, share in asked.items() if share}, settings)
            while chunk := list(islice(rows, _ROWS_MIXED_AT_ONCE)):
                mixed = sum((counts for _, counts in chunk), mixed)
                for _, alike in groupby((table for table, _ in chunk), lambda table: table.column_names):
                    yield pa.concat_tables(alike).combine_chunks()

        entries, asked = self.pipeline.origin.sources, settings.source_shares or {}
        asked = named_shares(asked, entries, settings) if entries and not settings.source_column else asked
        unpacked = mixture() if mixes else (table for table, _ in examples())
        for _, tables in groupby(unpacked, lambda table: table.column_names):  # weights may appear late
            for table in (
                pack_stream(tables, settings.pack_length, settings.packing_strategy, keeps_whole=True)
                if self.pipeline.packs
                else tables
            ):
                read += count_packs(table, settings)
                check()
                yield table
        if has_ended:
            check(scope="all")

    def _in_step(self, batches: Iterator[RawRows]) -> Iterator[RawRows]:
        """Reading may fail on one rank alone, and the others would wait for its part of the batch."""
        while True:
            with failing_together() if self.is_read_in_lockstep else nullcontext():
                rows = next(batches, None)
            if rows is None:
                return
            yield rows

    def endless_chats(self) -> Iterator[list[Row]]:
        """Yield pass after pass as one sequence, so that a step's number alone says where in it a run is."""
        digest, rows, chat = DataDigest(), 0, []

        def tracked(epoch: int, unread: Counter[str]) -> Iterator[Batch]:
            nonlocal rows
            for batch in self.batches(epoch, unread):
                identified = self.pipeline.identified(batch)
                digest.update(identified.select(["data"]) if self.pipeline.vision else batch)  # type: ignore[union-attr]
                rows += len(batch)
                self.position = (rows, digest.hexdigest())
                self._verify_position(digest)
                yield batch

        for epoch in count():
            if epoch == 1:
                warn(
                    f"The {self.report.split} stream ended after {self.report.rows_in:,} rows; further steps repeat it."
                )
            for table in self.tables(partial(tracked, epoch), marks_chats=True):
                for example in table_rows(table):
                    chat.append(example)
                    if not example.pop(_GOES_ON, False):
                        yield chat
                        chat = []

    def _verify_position(self, digest: DataDigest) -> None:
        if self.position_to_verify and self.position[0] >= self.position_to_verify[0]:
            expected, self.position_to_verify = self.position_to_verify, None
            if self.position[0] != expected[0] or not has_digest(digest, expected[1]):
                raise DataError(
                    f"Can't resume: the data changed within the first {expected[0]:,} rows of the stream. Restore it, "
                    "or set ignore_data_skip=True to go on regardless."
                )

    def _check(self, total: Counts, scope: str, dropped_in_a_row: int = 0) -> None:
        """Apply the guard. `report` follows the pass that has got furthest, so a row read twice is counted once."""
        report = replace(self.pipeline.origin.added_to(self.pipeline.report(total, scope)), samples=self.report.samples)
        try:
            enforce(report, self.settings, more_to_come=scope == "stream")
            if dropped_in_a_row >= MAX_ROWS_DROPPED_IN_A_ROW:
                causes = ", ".join(f"{tally.count:,} {cause}" for cause, tally in report.dropped.items())
                rows = f"The last {dropped_in_a_row:,} rows of the {report.split} stream"
                raise refusal(report, f"{rows} were all dropped ({causes}).")
        except DataError as error:
            vars(self.report).update(vars(error.report))
            raise
        if self.report.scope != "all" and _progress(report) >= _progress(self.report):
            vars(self.report).update(vars(report))
            if (kinds := {*report.dropped, *report.events, *(alarms(report) if scope == "all" else ())}) - self._warned:
                self._warned |= kinds
                warn_of_losses(report, self.settings)


def _progress(report: Report) -> tuple[bool, int, int]:
    return report.scope == "all", report.rows_in, report.trained_tokens


class PreparedStream(IterableDataset):
    stream: Stream


class StreamRows(torch.utils.data.IterableDataset):
    """A stream for the data loader. Accelerate would shard a `datasets` stream by file, which leaves ranks uneven."""

    def __init__(self, stream: Stream, *, endless: bool, multiple: int, by_chat: bool) -> None:
        self.stream, self.endless, self.multiple, self.by_chat = stream, endless, multiple, by_chat

    def __iter__(self) -> Iterator[Row | list[Row]]:
        if self.endless:
            yield from self.stream.endless_chats() if self.by_chat else chain.from_iterable(self.stream.endless_chats())
        size, row = 0, Row()
        for row in chain.from_iterable(map(table_rows, self.stream.tables())):
            size += 1
            yield row
        # Accelerate would fill the last batch with the first rows, and their loss would count twice.
        for _ in range(-size % self.multiple):
            yield row | {"labels": [IGNORE] * len(row["labels"])}

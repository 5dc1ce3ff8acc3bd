"""Run the stages lazily over an `IterableDataset`.

Every rank reads and packs the whole stream, and takes its share of each global batch. So all ranks see the same packs
in the same order and reach the same verdict, however the source is sharded.
"""

from collections.abc import Iterator
from copy import deepcopy
from itertools import count
from typing import Any

import pyarrow as pa
import torch
from datasets import Features, IterableDataset

from trl_ext.errors import DataError, MaskedDataError, warn
from trl_ext.files import origin_of
from trl_ext.packing import pack_stream, packed_schema
from trl_ext.pipeline.identity import DataDigest
from trl_ext.pipeline.stages import Labeler
from trl_ext.report import Report, enforce, warn_of_losses
from trl_ext.support import Batch, read_batches, stream_of, table_rows

# Whatever max_masked_fraction allows, an endless stream of dropped rows must not hang the run.
MAX_ROWS_DROPPED_IN_A_ROW = 20_000


class Stream:
    def __init__(self, source: IterableDataset, labeler: Labeler, report: Report, extra_columns: list[str]) -> None:
        self.source, self.labeler, self.settings, self.report = source, labeler, labeler.settings, report
        self.extra_columns = extra_columns
        self.packs = self.settings.packing and not labeler.is_packed_already
        self.position = (0, "")  # the rows that training has read, and their digest
        self.position_to_verify: tuple[int, str] | None = None
        self._warned: set[str] = set()
        self._rows_reported = -1

    def dataset(self) -> "PreparedStream":
        schema = self.labeler.schema
        if self.packs:
            schema = packed_schema(schema, self.settings.packing_strategy != "wrapped")
        features = None if self.extra_columns else Features.from_arrow_schema(schema)
        dataset = stream_of(self.tables, features, PreparedStream)
        dataset.stream = self
        return dataset

    def check_start(self) -> None:
        """Judge the first rows now. Each pass starts the source afresh, so none is used up."""
        next((table for table in self._examples(self.batches(0)) if len(table)), None)

    def batches(self, epoch: int) -> Iterator[Batch]:
        source = self.source.with_format(None)  # a copy, whose epoch is ours to set
        if self.settings.shuffle_dataset:
            source = source.shuffle(seed=self.settings.seed)
        source.set_epoch(0 if self.settings.keeps_order else epoch)  # a new epoch reorders the shards
        return read_batches(source, self.labeler.columns + self.extra_columns)

    def tables(self, batches: Iterator[Batch] | None = None) -> Iterator[pa.Table]:
        """One pass."""
        examples = self._examples(batches or self.batches(0))
        if not self.packs:
            return examples
        return pack_stream(examples, self.settings.max_length or 0, self.settings.packing_strategy)

    def endless_rows(self) -> Iterator[dict[str, Any]]:
        """Pass after pass as one sequence, so that a step's number alone says where in it a run is."""
        digest, rows = DataDigest(), 0

        def tracked(batches: Iterator[Batch]) -> Iterator[Batch]:
            nonlocal rows
            for batch in batches:
                digest.update(batch)
                rows += len(batch)
                self.position = (rows, digest.hexdigest())
                self._verify_position()
                yield batch

        for epoch in count():
            if epoch == 1:
                warn(f"The {self.report.split} stream ended after {rows:,} rows; further steps repeat it.")
            for table in self.tables(tracked(self.batches(epoch))):
                yield from table_rows(table)

    def _verify_position(self) -> None:
        if self.position_to_verify and self.position[0] >= self.position_to_verify[0]:
            expected, self.position_to_verify = self.position_to_verify, None
            if self.position != expected:
                raise DataError(
                    f"Can't resume: the data changed within the first {expected[0]:,} rows of the stream. Restore it, "
                    "or set ignore_data_skip=True to go on regardless."
                )

    def _examples(self, batches: Iterator[Batch]) -> Iterator[pa.Table]:
        report = Report(self.report.split, "stream", max_length=self.settings.max_length)
        report.packing = self.settings.packing_strategy if self.packs else None
        dropped_in_a_row = 0
        for batch in batches:
            first_row = report.rows_in
            table, rows = self.labeler.examples(batch, self.labeler.render(batch), first_row, report)
            self._judge(report, more_to_come=True)
            dropped_in_a_row = 0 if len(table) else dropped_in_a_row + len(batch)
            if dropped_in_a_row >= MAX_ROWS_DROPPED_IN_A_ROW:
                causes = ", ".join(f"{tally.count:,} {cause}" for cause, tally in report.dropped.items())
                message = (
                    f"The last {dropped_in_a_row:,} rows of the {report.split} stream were all dropped ({causes})."
                )
                raise MaskedDataError(message, self.report)
            for name in self.extra_columns:
                values = pa.array([row.get(name) for row in batch]) if isinstance(batch, list) else batch[name]
                table = table.append_column(name, values.take(rows - first_row))
            yield table
        report.scope = "all"
        self._judge(report, more_to_come=False)

    def _judge(self, running: Report, *, more_to_come: bool) -> None:
        """`report` follows whichever pass has got furthest, so that a row read twice is counted once."""
        if running.rows_in < self._rows_reported or self.report.scope == "all":
            enforce(running, self.settings, more_to_come=more_to_come)
            return
        self._rows_reported = running.rows_in
        vars(self.report).update(vars(deepcopy(running)), samples=self.report.samples)
        if not self.settings.shuffle_dataset:
            origin_of(self.source).add_to(self.report)
        enforce(self.report, self.settings, more_to_come=more_to_come)
        if (kinds := {*self.report.dropped, *self.report.events}) - self._warned:
            self._warned |= kinds
            warn_of_losses(self.report, self.settings)


class PreparedStream(IterableDataset):
    stream: Stream


class StreamRows(torch.utils.data.IterableDataset):
    """A stream for the data loader. Accelerate would shard a `datasets` stream by file, which leaves ranks uneven."""

    def __init__(self, stream: Stream, *, endless: bool) -> None:
        self.stream, self.endless = stream, endless

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.endless:
            return self.stream.endless_rows()
        return (row for table in self.stream.tables() for row in table_rows(table))

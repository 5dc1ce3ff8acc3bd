"""The one list of stages, which datasets, streams, the collator and the shown samples all run.

rows of text or chats -> Renderer -> TextLabeller -+-> row weights -> duplicates -> fit -> weigh -> sources
rows of ids -------> IdLabeller -> rows left out  -+
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import pyarrow as pa

from trl_ext.errors import DROP_HINT, DataError
from trl_ext.files import ENTRY_COLUMN, Origin
from trl_ext.packing import packed_schema
from trl_ext.report import Counts, Report, template_hint
from trl_ext.rows import (
    EXPECTED_COLUMNS,
    SOURCES,
    SPLIT,
    WEIGHTS,
    RowReader,
    count_unused,
    listed,
    require_not_merged,
    unused_columns,
)
from trl_ext.settings import Settings
from trl_ext.spans import Renderer, Texts
from trl_ext.support import Batch, Row, SourceRows, numbered, python_rows
from trl_ext.tokenizer import ProcessingClass, tokenizer_of
from trl_ext.tokens import (
    IGNORE,
    SCHEMA,
    Digests,
    Duplicates,
    Engine,
    Fitted,
    IdLabeller,
    Labelled,
    TextLabeller,
    TokenBytes,
    count_sources,
    fit,
    mask_columns,
    read_row_weights,
    weigh,
)

StageOutput = Texts | Labelled | Fitted
Stage = Callable[..., tuple[StageOutput, Counts]]  # each takes what the one before it gives


class Pipeline:
    bad_row_hint = DROP_HINT

    def __init__(
        self,
        processing_class: ProcessingClass,
        settings: Settings,
        available_columns: list[str],
        split: str,
        origin: Origin,
        expected_characters: int = 0,
        classes: Collection[str] = (),
    ) -> None:
        self.settings, self.split, self.origin = settings, split, origin
        require_not_merged(settings.ignore_columns or (), origin.columns, available_columns)
        self._reader = reader = RowReader(available_columns, settings, classes)
        self._last_late: tuple[list[str], RowReader] | None = None
        self.shapes = reader.shapes
        available_columns = [name for name in available_columns if not reader.ignores(name)]
        if not self.shapes:
            raise DataError(
                f"The dataset has the unknown columns {listed(available_columns)}. Expected {EXPECTED_COLUMNS}. "
                "Rename yours, or set dataset_text_field, or pass a formatting_func."
            )
        self.is_tokenized = "input_ids" in available_columns
        self.source_column = settings.source_column or (ENTRY_COLUMN if ENTRY_COLUMN in available_columns else None)
        for option in ("weight_column", "source_column"):
            if (name := getattr(settings, option)) and name not in available_columns:
                raise DataError(
                    f"{option} is {name!r}, and the {split} dataset has only the columns {available_columns}."
                )
        self.has_sources = bool(self.source_column or origin.entries)
        if settings.source_shares and not self.has_sources:
            raise DataError(
                "source_shares needs sources. Set source_column, or load a mixture or a list of files, and don't "
                "shuffle, map or filter that."
            )
        used = reader.columns | {settings.weight_column, self.source_column}
        self.columns = [name for name in available_columns if name in used]
        self.is_packed_already = self.is_tokenized and "seq_lengths" in self.columns
        self.packs = settings.packing and not self.is_packed_already
        # A message's weight can turn this on at any batch.
        self.is_weighted = settings.asks_for_weights or WEIGHTS in self.columns

        renderer, tokenizer = Renderer(processing_class, settings, reader), tokenizer_of(processing_class)
        allow_fast = settings.tokenizer_engine == "auto" and not self.is_tokenized
        self.engine = Engine(tokenizer, allow_fast=allow_fast, expected_characters=expected_characters)
        self.token_bytes = TokenBytes(tokenizer)
        stop_ids = [id_ for stop in renderer.stops for id_ in tokenizer.encode(stop, add_special_tokens=False)[-1:]]
        self.stages: list[Stage]
        if self.is_tokenized:
            self.stages = [IdLabeller(self.token_bytes, settings, self.columns, renderer.stops), self._leave_out]
        else:  # each has a renderer of its own, as the first stage may run in another thread
            second = Renderer(processing_class, settings, RowReader(available_columns, settings, classes))
            self.stages = [partial(self._render, renderer), TextLabeller(second, self.engine)]
        if settings.weight_column:
            self.stages.append(partial(read_row_weights, column=settings.weight_column))
        self._before_fitting = len(self.stages)
        self.stages += [partial(fit, settings=settings, stop_ids=stop_ids), self._weigh]
        if self.has_sources:
            self.stages.append(partial(count_sources, column=self.source_column, origin=origin))

    @property
    def schema(self) -> pa.Schema:
        further = {SOURCES: pa.int32()} if self.has_sources else {}
        further |= {WEIGHTS: pa.float32()} if self.is_weighted else {}
        return packed_schema(
            pa.schema([*SCHEMA, *((name, pa.list_(kind)) for name, kind in further.items())]), self.is_packed_already
        )

    @property
    def final_schema(self) -> pa.Schema:
        return packed_schema(self.schema, self.settings.strategy.isolates) if self.packs else self.schema

    def new_memory(self, training: Digests | None = None) -> Duplicates:
        """A pass over a whole split gives this to `run`. Without it, no duplicate is looked for."""
        return Duplicates(drops=self.settings.on_duplicates == "drop", training=training)

    def _render(self, renderer: Renderer, rows: SourceRows) -> tuple[Texts, Counts]:
        texts, counts = renderer(rows)
        return texts, replace(counts, columns=self._readings())

    def _readings(self) -> dict[str, str]:
        """Loading says itself what it made the conversation of, under the user's names."""
        made = ("messages", "tools") if self.origin.columns else ()
        return {name: reading for name, reading in self._reader.readings.items() if name not in made}

    def _leave_out(self, labelled: Labelled) -> tuple[Labelled, Counts]:
        """Mask the pre-tokenized rows that ask not to be trained."""
        (batch, first), names = labelled.source, self._reader.marks
        unused: Counter[str] = Counter()
        if names:
            rows = batch if isinstance(batch, list) else python_rows(batch.select(names))
            causes = []
            for row in labelled.rows.tolist():
                cause, not_read = self._reader.read_marks(rows[row - first])
                causes.append(cause)
                unused.update(not_read)
            is_kept = np.repeat(np.array([cause is None for cause in causes], bool), labelled.examples.lengths)
            labelled = labelled._replace(
                examples=replace(labelled.examples, labels=np.where(is_kept, labelled.examples.labels, IGNORE)),
                causes=[cause or other for cause, other in zip(causes, labelled.causes, strict=True)],
            )
        return labelled, Counts(columns=self._readings(), unused=dict(unused))

    def _weigh(self, fitted: Fitted) -> tuple[Fitted, Counts]:
        self.is_weighted |= WEIGHTS in fitted.whole.per_token
        return weigh(fitted, self.settings) if self.is_weighted else (fitted, Counts())

    def run(self, rows: SourceRows, memory: Duplicates | None = None) -> tuple[Fitted, Counts]:
        return self.finish(*self.stages[0](rows), memory)

    def finish(self, batch: StageOutput, counts: Counts, memory: Duplicates | None) -> tuple[Fitted, Counts]:
        """The stages after the first, which may have run ahead or in another process."""
        stages = self.stages.copy()
        if memory:
            stages.insert(self._before_fitting, memory)
        for stage in stages[1:]:
            batch, more = stage(batch)
            counts += more
        if self.settings.on_bad_rows == "error" and (bad := counts.dropped.get("bad_row")):
            hint = template_hint(bad) or self.bad_row_hint
            raise DataError(f"{self.split} {self.name_of(bad.rows[0])}: {bad.problem}. {hint}")
        return cast(Fitted, batch), counts

    def named_examples(self, batches: Iterable[Batch]) -> Iterator[tuple[pa.Table, list[str]]]:
        memory = self.new_memory()
        for fitted, _ in (self.run(rows, memory) for rows in numbered(batches)):
            yield fitted.table(), list(map(self.name_of, fitted.rows))

    def name_of(self, row: int) -> str:
        return f"row {row} ({place})" if (place := self.origin.place(row)) else f"row {row}"

    def report(self, counts: Counts, scope: str = "all") -> Report:
        settings, report = self.settings, Report(split=self.split, scope=scope)
        report.packing = settings.packing_strategy if self.packs else None
        report.max_length, report.context = (None, settings.limit) if settings.is_auto else (settings.limit, None)
        report.pack_length = settings.pack_length if self.packs else report.max_length
        return report + counts

    def unread(self, batch: Batch, passed_on: Collection[str]) -> Counter[str]:
        """The columns of a whole batch that no stage reads, and that should be named."""
        splitting = [name for name, reading in self.origin.columns.items() if reading.startswith(SPLIT)]
        read = {*self.columns, *passed_on, *splitting, ENTRY_COLUMN}

        def others(names: Iterable[str]) -> list[str]:
            return [name for name in names if name not in read and not self._reader.ignores(name)]

        if isinstance(batch, list):
            return Counter(name for row in batch for name in unused_columns({key: row[key] for key in others(row)}))
        return count_unused(batch, others(batch.column_names))

    def refuse_late_columns(self, number: int, row: Row) -> None:
        """A stream without features is read by its first row's columns. Another that would count can't be ignored."""
        if late := [name for name, value in row.items() if name not in self.columns and value is not None]:
            names = self.columns + late
            if self._last_late is None or self._last_late[0] != names:  # most rows have the keys of the row before
                self._last_late = names, RowReader(names, self.settings)
            reader = self._last_late[1]
            is_whole = all(row.get(name) is not None for name in self.shapes[0].required)
            deciding = [*reader.shapes[0].required] * is_whole + reader.deciding({name: row[name] for name in late})
            if self.is_tokenized:
                deciding += [*mask_columns(names, self.settings), "seq_lengths"]
                deciding += ["attention_mask"] * ("attention_mask" in late and not np.all(row["attention_mask"]))
            if ignored := [name for name in late if name in deciding and not reader.ignores(name)]:
                raise DataError(
                    f"{self.split} row {number} has {ignored}, and the stream's first row doesn't, so it would be "
                    "trained without them. Give every row the same keys."
                )

"""The order of the stages, which datasets, streams, the collator and the shown samples all follow.

RawRows -read-> ReadRows -render-> Texts -tokenize-> Labelled -fit-> Fitted
RawRows of ids -------------------------label------^
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from trl_ext.core import (
    IGNORE,
    IMAGES,
    SOURCE_NAME,
    SOURCES,
    WEIGHTS,
    Batch,
    ProcessingClass,
    RawRows,
    Row,
    Settings,
    mask_columns,
    numbered,
    python_rows,
    tokenizer_of,
)
from trl_ext.dialects import (
    IMAGE_COLUMNS,
    Chat,
    ColumnScope,
    ReadRows,
    RowReader,
    Text,
    count_unused,
    images_of,
    require_not_merged,
    unused_columns,
)
from trl_ext.errors import DROP_HINT, BadRow, DataError
from trl_ext.images import Vision, sees_images
from trl_ext.load import Origin, listed, sign_of_a_lost_image
from trl_ext.prepare.identity import by_content
from trl_ext.prepare.packing.tables import packed_schema
from trl_ext.prepare.tokens.duplicates import DuplicateTracker
from trl_ext.prepare.tokens.engine import Engine
from trl_ext.prepare.tokens.examples import SCHEMA, Labelled
from trl_ext.prepare.tokens.fitting import Fitted, fit, parted_from_its_image
from trl_ext.prepare.tokens.from_texts import TextLabeller
from trl_ext.prepare.tokens.images import with_image_files
from trl_ext.prepare.tokens.over_ranks import labelled_over_ranks
from trl_ext.prepare.tokens.pretokenized import IdLabeller
from trl_ext.prepare.tokens.sources import count_sources
from trl_ext.prepare.tokens.token_bytes import TokenBytes
from trl_ext.prepare.tokens.weights import read_row_weights, weigh, with_weights
from trl_ext.render import Outcome, Renderer, Texts
from trl_ext.report import Counts, Report

T = TypeVar("T")


class Pipeline:
    bad_row_hint = DROP_HINT
    _has_good_rows = False  # without one, dropping the others is no fix

    def __init__(
        self,
        processing_class: ProcessingClass,
        settings: Settings,
        available_columns: list[str],
        split: str,
        origin: Origin,
        expected_characters: int = 0,
        scope: ColumnScope | None = None,
        vision: Vision | None = None,
        *,
        decodes: bool = False,
    ) -> None:
        """`vision` is for data with images, whose pixels are checked too if it `decodes`."""
        self.settings, self.split, self.origin = settings, split, origin
        self.vision, self._decodes, self._sees = vision, decodes, sees_images(processing_class)
        if vision and settings.joins_examples:
            raise DataError("packing_strategy='wrapped' cuts rows anywhere, and these have images. Use 'bfd'.")
        require_not_merged(settings.ignore_columns or (), origin.columns, available_columns)
        self._reader = reader = RowReader(available_columns, settings, scope)
        self._late_scope = scope and scope._replace(finished_shape=None)  # a later row may have another
        self._last_late: tuple[list[str], RowReader] | None = None
        self.shapes = reader.shapes
        available_columns = [name for name in available_columns if not reader.ignores(name)]
        if not self.shapes:
            raise DataError(
                f"The {split} dataset has the unknown columns {listed(available_columns)}. Give it those of the "
                "training data, or load it with `prompt` and `answer`."
            )
        self.is_tokenized = "input_ids" in available_columns
        self.source_column = settings.source_column or (SOURCE_NAME if SOURCE_NAME in available_columns else None)
        for option in ("weight_column", "source_column"):
            if (name := getattr(settings, option)) and name not in available_columns:
                raise DataError(
                    f"{option} is {name!r}, and the {split} dataset has only the columns {available_columns}."
                )
        self.has_sources = bool(self.source_column or origin.sources)
        if settings.source_shares and not self.has_sources:
            raise DataError(
                "source_shares needs sources. Set source_column, or load a mixture or a list of files, and don't "
                "shuffle, map or filter that."
            )
        used = reader.columns | {settings.weight_column, self.source_column}
        self.columns = [name for name in available_columns if name in used]
        self.is_packed_already = self.is_tokenized and "seq_lengths" in self.columns
        self.packs = settings.packing and not self.is_packed_already
        # Without this, a batch has weights only if one of its messages does.
        self.is_weighted = settings.asks_for_weights or WEIGHTS in self.columns

        tokenizer, renderer = tokenizer_of(processing_class), Renderer(processing_class, settings)
        allow_fast = settings.tokenizer_engine == "auto" and not self.is_tokenized
        self.engine = Engine(tokenizer, allow_fast=allow_fast, expected_characters=expected_characters)
        self.token_bytes, stops = TokenBytes(tokenizer), renderer.stops
        self._stop_ids = [id_ for stop in stops for id_ in tokenizer.encode(stop, add_special_tokens=False)[-1:]]
        if self.is_tokenized:
            self._label_ids = IdLabeller(self.token_bytes, settings, self.columns, stops)
        else:  # each has a renderer of its own, as `render` may run in another thread
            self._renderer = renderer
            self._label_texts = TextLabeller(Renderer(processing_class, settings), self.engine, vision)

    def schema(self, *, weighted: bool) -> pa.Schema:
        """Return the columns of the examples, before any packing of ours."""
        further = {IMAGES: pa.string()} if self.vision else {}
        further |= {SOURCES: pa.int32()} if self.has_sources else {}
        further |= {WEIGHTS: pa.float32()} if weighted else {}
        return packed_schema(
            pa.schema([*SCHEMA, *((name, pa.list_(kind)) for name, kind in further.items())]), self.is_packed_already
        )

    def final_schema(self, *, weighted: bool) -> pa.Schema:
        schema = self.schema(weighted=weighted)
        return packed_schema(schema, self.settings.strategy.isolates) if self.packs else schema

    def render(self, raw: RawRows) -> tuple[Texts, Counts]:
        """Run the stages that need no tokenizer. They may run ahead, in another thread or process."""
        texts, counts = self._renderer(self._read(raw, decodes=self._decodes))
        return texts, replace(counts, columns=self._readings())

    def run_on(self, rows: list[Chat | Text | BadRow]) -> tuple[Fitted, list[Outcome]]:
        """Take rows that are read already through the other stages. Also return how each was rendered."""
        read = ReadRows(RawRows([{}] * len(rows), 0), rows)
        rendered = self._renderer(with_image_files(read, self.vision, decodes=True) if self.vision else read)
        return self.run(read.raw, rendered=rendered)[0], rendered[0].outcomes

    def _read(self, raw: RawRows, *, decodes: bool) -> ReadRows:
        read = self._reader(raw)
        if self.vision:
            return with_image_files(read, self.vision, decodes=decodes)
        could_miss_images = self._sees and not any(map(self._reader.ignores, IMAGE_COLUMNS))
        for number, row in enumerate(read.rows, raw.first):
            if not isinstance(row, BadRow) and images_of(row):
                cause = (
                    "the stream's first rows have none. Put a row with an image first"
                    if self._sees
                    else "there is only a tokenizer. Use a model that sees images, and in Python its processor"
                )
                raise DataError(
                    f"{self.split} {self.origin.name(number)} has an image, and {cause}. To train on the text alone, "
                    "set ignore_columns=['image', 'images']."
                )
            if could_miss_images and (sign := sign_of_a_lost_image(row)):
                raise DataError(f"{self.split} {self.origin.name(number)} {sign}")
        return read

    def identified(self, batch: Batch) -> Batch:
        """Return what a digest of these rows is taken of. Images count by their content, wherever their files lie."""
        if not self.vision:
            return batch
        return by_content(self._read(RawRows(batch, 0), decodes=False), self.vision, self.settings, self.source_column)

    def run(
        self,
        raw: RawRows,
        duplicates: DuplicateTracker | None = None,
        rendered: tuple[Texts, Counts] | None = None,
        *,
        over_ranks: bool = False,
    ) -> tuple[Fitted, Counts]:
        """Take a batch through all stages. `rendered` is what `render` gave for it, if that ran ahead.

        With `over_ranks`, all ranks must call this with the same batch.
        """
        settings, total = self.settings, Counts()

        def counted(result: tuple[T, Counts]) -> T:
            nonlocal total
            total += result[1]
            return result[0]

        if self.is_tokenized:
            labelled = counted(self._leave_out(counted(self._label_ids(raw))))
        elif over_ranks:
            labelled = counted(labelled_over_ranks(partial(self._read, raw, decodes=self._decodes), self._label))
        else:
            labelled = counted(self._label_texts(counted(rendered or self.render(raw))))
        if settings.weight_column:
            labelled = counted(read_row_weights(labelled, settings.weight_column))
        if duplicates:
            labelled = counted(duplicates(labelled))
        if (row := parted_from_its_image(labelled, settings)) is not None:
            raise DataError(
                f"{self.split} {self.origin.name(row)} is longer than {settings.limit:,} tokens, and splitting it or "
                "cutting its start would train an answer without its image. Raise max_length, or set "
                "overlong_strategy='drop' with packing_strategy='bfd'."
            )
        fitted = counted(fit(labelled, settings, self._stop_ids))
        if self.is_weighted or WEIGHTS in labelled.per_token:
            fitted = counted(weigh(fitted, settings))
        if self.has_sources:
            fitted = counted(count_sources(fitted, self.source_column, self.origin))
        self._has_good_rows |= total.rows_kept > 0
        if settings.on_bad_rows == "error" and (bad := total.dropped.get("bad_row")):
            hint = bad.template_fix or (self.bad_row_hint if self._has_good_rows else "Fix the rows.")
            error = DataError(f"{self.split} {self.origin.name(bad.rows[0])}: {bad.problem}. {hint}")
            raise error.blaming_the_template(bad.rows[:1]) if bad.template_fix else error
        return fitted, total

    def _label(self, read: ReadRows) -> tuple[Labelled, Counts]:
        texts, rendering = self._renderer(read)
        labelled, labelling = self._label_texts(texts)
        return labelled, replace(rendering, columns=self._readings()) + labelling

    def _readings(self) -> dict[str, str]:
        """Say how each column was read, except those that loading made and reports under the user's names."""
        made = ("messages", "tools") if self.origin.columns else ()
        return {name: reading for name, reading in self._reader.readings.items() if name not in made}

    def _leave_out(self, labelled: Labelled) -> tuple[Labelled, Counts]:
        """Mask the pre-tokenized rows that ask not to be trained."""
        (batch, first), names = labelled.raw, self._reader.marks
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

    def named_examples(self, batches: Iterable[Batch], *, weighted: bool) -> Iterator[tuple[pa.Table, list[str]]]:
        """Yield the examples before packing, with the name of each one's row."""
        duplicates = DuplicateTracker(self.settings)
        for fitted, _ in (self.run(raw, duplicates) for raw in numbered(batches)):
            yield with_weights(fitted.table()) if weighted else fitted.table(), list(map(self.origin.name, fitted.rows))

    def report(self, counts: Counts, scope: str = "all") -> Report:
        settings, report = self.settings, Report(split=self.split, scope=scope)
        report.packing = settings.packing_strategy if self.packs else None
        report.max_length, report.context = (None, settings.limit) if settings.is_auto else (settings.limit, None)
        report.pack_length = settings.pack_length if self.packs else report.max_length
        return report + counts

    def unread(self, batch: Batch, passed_on: Collection[str]) -> Counter[str]:
        """Count the columns of a batch that no stage reads, for the report."""
        read = {*self.columns, *passed_on, *self.origin.columns, SOURCE_NAME}

        def others(names: Iterable[str]) -> list[str]:
            return [name for name in names if name not in read and not self._reader.ignores(name)]

        if isinstance(batch, list):
            return Counter(name for row in batch for name in unused_columns({key: row[key] for key in others(row)}))
        return count_unused(batch, others(batch.column_names))

    def refuse_late_columns(self, number: int, row: Row) -> None:
        """Raise if a stream's row has a column that matters, and that its first row, which fixed the columns, lacks."""
        if late := [name for name, value in row.items() if name not in self.columns and value is not None]:
            names = self.columns + late
            if self._last_late is None or self._last_late[0] != names:  # most rows have the keys of the row before
                self._last_late = names, RowReader(names, self.settings, self._late_scope)
            reader = self._last_late[1]
            is_whole = all(row.get(name) is not None for name in self.shapes[0].required)
            deciding = reader.deciding({name: row[name] for name in late})
            if is_whole:
                deciding += reader.shapes[0].required
            if self.is_tokenized:
                deciding += [*mask_columns(names, self.settings), "seq_lengths"]
                if "attention_mask" in late and not np.all(row["attention_mask"]):
                    deciding.append("attention_mask")
            if ignored := [name for name in late if name in deciding and not reader.ignores(name)]:
                raise DataError(
                    f"{self.split} row {number} has {ignored}, and the stream's first row doesn't, so it would be "
                    "trained without them. Give every row the same keys."
                )

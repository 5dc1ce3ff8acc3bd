"""A batch of source rows to a table of examples, through the stages in order."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from trl_ext.errors import DROP_HINT, BadRow, DataError
from trl_ext.report import Report
from trl_ext.rows import EXPECTED_COLUMNS, Chat, known_shapes, matching
from trl_ext.settings import Settings
from trl_ext.spans import Outcome, Rendered, Renderer, parse_row
from trl_ext.support import Batch, python_rows
from trl_ext.tokens import SCHEMA, Encoder, Engine, IdMarkers, Labelled, fit, label_token_rows, mask_columns


class Labeler:
    """`render` is pure Python and may run in another process. `examples` does the rest."""

    def __init__(
        self,
        processing_class: Any,
        settings: Settings,
        available_columns: list[str],
        place_of: Callable[[int], str],
        expected_characters: int = 0,
    ) -> None:
        self.settings, self.place_of = settings, place_of
        self.renderer = Renderer(processing_class, settings)
        allow_fast = settings.tokenizer_engine == "auto"
        self.engine = Engine(self.renderer.tokenizer, allow_fast=allow_fast, expected_characters=expected_characters)
        self.encoder = Encoder(self.engine)

        prefer_text = bool(settings.response_template) or not settings.wants_answers_only
        self.shapes = matching(known_shapes(settings.dataset_text_field, prefer_text=prefer_text), available_columns)
        if not self.shapes:
            raise DataError(
                f"The dataset has the unknown columns {available_columns}. Expected {EXPECTED_COLUMNS}. Rename yours, "
                "or set dataset_text_field, or pass a formatting_func."
            )
        self.is_tokenized = self.shapes[0].required == ("input_ids",)
        if self.is_tokenized:
            del self.shapes[1:]
        used = {name for shape in self.shapes for name in shape.required + shape.optional}
        self.columns = [name for name in available_columns if name in used]
        self.is_packed_already = self.is_tokenized and "seq_lengths" in self.columns
        self.schema = SCHEMA.append(pa.field("seq_lengths", pa.list_(pa.int32()))) if self.is_packed_already else SCHEMA

    def render(self, batch: Batch) -> list[Outcome]:
        return [] if self.is_tokenized else self.renderer.render_batch(batch, self.shapes)

    def examples(
        self, batch: Batch, outcomes: list[Outcome], first_row: int, report: Report
    ) -> tuple[pa.Table, np.ndarray]:
        """The examples of a batch, fitted to length, and the source row of each."""
        report.rows_in += len(batch)
        labelled, seq_lengths = self.label(batch, outcomes, first_row, report)
        examples, owners = fit(labelled, self.settings, self._stop_ids, report)
        table = examples.table()
        if seq_lengths is not None:
            table = table.append_column(self.schema.field("seq_lengths"), seq_lengths.take(owners))
        return table, labelled.rows[owners]

    def label(
        self, batch: Batch, outcomes: list[Outcome], first_row: int, report: Report
    ) -> tuple[Labelled, pa.Array | None]:
        if self.is_tokenized:
            return self._label_tokens(batch, first_row, report)
        rendered, rows = self._flatten(outcomes)
        examples = self.encoder.encode(rendered)
        if self.settings.overlong == "split_turns":
            overlong = np.unique(rows[examples.lengths > self.settings.max_length]).tolist()
            if split := self._split_turns(batch, overlong):
                outcomes = [split.get(index, outcome) for index, outcome in enumerate(outcomes)]
                rendered, rows = self._flatten(outcomes)
                examples = self.encoder.encode(rendered)
        rows += first_row
        self._skip({index: own for index, own in enumerate(outcomes) if isinstance(own, str)}, first_row, report)
        self._count_events(rendered, rows, report)
        if not report.loss_on and len(rows):
            report.loss_on = self.renderer.loss_on(self._parse(batch, rows[0] - first_row))
        report.engine = self.engine.name
        if self.engine.note:
            report.note(self.engine.note)
        return Labelled(examples, rows, [example.cause for example in rendered]), None

    @staticmethod
    def _flatten(outcomes: list[Outcome]) -> tuple[list[Rendered], np.ndarray]:
        rendered = [example for own in outcomes if not isinstance(own, str) for example in own]
        return rendered, np.repeat(
            np.arange(len(outcomes)), [0 if isinstance(own, str) else len(own) for own in outcomes]
        )

    def _parse(self, batch: Batch, index: int) -> Any:
        return parse_row(python_rows(batch[index : index + 1])[0], self.shapes)

    def _split_turns(self, batch: Batch, overlong: list[int]) -> dict[int, Outcome]:
        def fits(examples: list[Rendered]) -> bool:
            return bool(self.encoder.encode(examples).lengths.max() <= self.settings.max_length)

        outcomes: dict[int, Outcome] = {}
        for index in overlong:
            if isinstance(chat := self._parse(batch, index), Chat):
                try:
                    parts = self.renderer.render_split(chat, fits)
                except BadRow as problem:
                    outcomes[index] = f"once split between turns, {problem}"
                    continue
                if parts and parts != self.renderer.render(chat):
                    outcomes[index] = [part._replace(events=[*part.events, "split_between_turns"]) for part in parts]
        return outcomes

    @staticmethod
    def _count_events(rendered: list[Rendered], rows: np.ndarray, report: Report) -> None:
        events = defaultdict(set)
        for example, row in zip(rendered, rows.tolist(), strict=True):
            for event in example.events:
                events[event].add(row)
            if None in example.stops:
                events["no_stop_token"].add(row)
        for event, own in events.items():
            report.record(event, own)
        for stop, count in Counter([stop for example in rendered for stop in example.stops]).items():
            if stop:
                report.stop_tokens[stop] = report.stop_tokens.get(stop, 0) + count

    def _label_tokens(self, batch: Batch, first_row: int, report: Report) -> tuple[Labelled, pa.Array | None]:
        if isinstance(batch, list):
            batch = pa.table(
                {name: pa.array([row.get(name) for row in batch], pa.list_(pa.int64())) for name in self.columns}
            )
        rows = label_token_rows(batch, self.settings, self._id_markers)
        self._skip(rows.problems, first_row, report)
        masks = mask_columns(self.columns, self.settings) + ["the response marker"] * bool(self._id_markers)
        report.loss_on = f"the tokens given by {' and '.join(masks)}" if masks else "every token"
        report.engine = "none (pre-tokenized)"
        if "completion_mask" in self.columns and not masks:
            report.note("'completion_mask' is ignored, as in TRL. Set completion_only_loss=True to use it.")
        longest = int(rows.examples.lengths.max(initial=0))
        if self.is_packed_already and longest > (self.settings.max_length or longest):
            raise DataError(
                f"The dataset is packed already, in packs of up to {longest} tokens, and max_length is "
                f"{self.settings.max_length}. Raise max_length, or pass the rows before packing."
            )
        return Labelled(rows.examples, rows.kept + first_row, rows.causes), rows.seq_lengths

    def _skip(self, problems: dict[int, str], first_row: int, report: Report) -> None:
        for index, problem in sorted(problems.items()):
            row = first_row + index
            if self.settings.on_bad_rows == "error":
                place = f" ({self.place_of(row)})" if self.place_of(row) else ""
                raise DataError(f"{report.split} row {row}{place}: {problem}. {DROP_HINT}")
            report.drop("bad_row", [row], f"row {row}: {problem}")

    @cached_property
    def _id_markers(self) -> IdMarkers | None:
        if not (response := self.settings.response_template):
            return None
        return IdMarkers(self.encoder.bytes, response, self.settings.instruction_template, self.renderer.stops)

    @cached_property
    def _stop_ids(self) -> list[int]:
        return [
            id_
            for stop in self.renderer.stops
            for id_ in self.renderer.tokenizer.encode(stop, add_special_tokens=False)[-1:]
        ]

"""The stage from rows that come as ids to labelled examples."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trl_ext.core import IGNORE, TOKEN_COLUMNS, WEIGHTS, RawRows, Settings, mask_columns, offsets_of
from trl_ext.errors import BadRow, DataError
from trl_ext.prepare.tokens.examples import Examples, Labelled, labels_for, tokens_in_spans
from trl_ext.prepare.tokens.token_bytes import TokenBytes, as_bytes
from trl_ext.render import Markers
from trl_ext.report import Counts, bad_rows


class IdLabeller:
    def __init__(self, token_bytes: TokenBytes, settings: Settings, columns: list[str], stops: list[str]) -> None:
        self.bytes, self.settings, self.columns = token_bytes, settings, columns
        response, instruction = map(self._spellings, (settings.response_template, settings.instruction_template))
        self.markers = Markers(response, instruction, map(as_bytes, stops)) if response else None

    def _spellings(self, marker: str | None) -> list[str]:
        """Return the marker as typed, and as it comes back from a tokenizer that changes case or spacing."""
        if not marker:
            return []
        ids = np.array(self.bytes.tokenizer.encode(marker, add_special_tokens=False), np.int64)
        round_trip = self.bytes.text(ids)
        return [
            as_bytes(marker),
            (round_trip if marker[0] == " " else round_trip.removeprefix(" ")) or as_bytes(marker),
        ]

    def _marked(self, markers: Markers, ids: np.ndarray) -> np.ndarray:
        """Return which tokens the markers train, by rebuilding their text and searching that."""
        turns = markers.find(self.bytes.text(ids))[-1 if self.settings.train_on_turns == "last" else 0 :]
        edges = self.bytes.edges(ids)
        return tokens_in_spans(edges[:-1], edges[1:], np.array([turn[1:3] for turn in turns], np.int64).reshape(-1, 2))

    def __call__(self, rows: RawRows) -> tuple[Labelled, Counts]:
        table, kind = rows.batch, pa.list_(pa.int64())
        if isinstance(table, list):
            kinds = {name: kind for name in self.columns if name in ("input_ids", *TOKEN_COLUMNS)}
            kinds |= {WEIGHTS: pa.list_(pa.float32())} if WEIGHTS in self.columns else {}
            table = pa.table({name: pa.array([row.get(name) for row in table], kinds[name]) for name in kinds})
        masks = mask_columns(table.column_names, self.settings)
        if not masks and not self.markers and self.settings.wants_answers_only:
            raise DataError(
                "The loss is set to answers only, but the pre-tokenized data doesn't say where they are. Add a "
                "'labels' column, 'assistant_masks' or 'completion_mask', or set response_template."
            )
        problems = _find_problems(table, [*masks, "attention_mask", WEIGHTS])
        kept = np.setdiff1d(np.arange(len(table)), list(problems)).astype(np.int64)
        deciding = " and ".join([*masks, "the response marker"] if self.markers else masks)
        counts = Counts(
            loss_on=f"the tokens given by {deciding}" if deciding else "every token",
            engine="none (pre-tokenized)",
            rows_in=len(table),
            dropped=bad_rows({rows.first + index: BadRow(problem) for index, problem in problems.items()}),
        )
        if self.settings.system_prompt:
            counts.notes.append("system_prompt applies only to conversations, not to pre-tokenized rows.")
        return self._labelled(rows, table.take(kept) if problems else table, kept + rows.first, masks), counts

    def _labelled(self, raw: RawRows, table: pa.Table, rows: np.ndarray, masks: list[str]) -> Labelled:
        def flat(name: str) -> np.ndarray:
            return pc.list_flatten(table[name]).to_numpy().astype(np.int32, copy=False)

        ids, offsets = flat("input_ids"), offsets_of(pc.list_value_length(table["input_ids"]).to_numpy())
        labels, seq_lengths, per_token = ids, None, {}
        if WEIGHTS in table.column_names:
            per_token[WEIGHTS] = pc.list_flatten(table[WEIGHTS]).to_numpy().astype(np.float32)
        for name in masks:
            labels = flat(name) if name == "labels" else labels_for(labels, flat(name) != 0)
        if "seq_lengths" in table.column_names:
            seq_lengths = table["seq_lengths"].combine_chunks().cast(pa.list_(pa.int32()))
            longest = np.diff(offsets).max(initial=0)
            if self.settings.limit and longest > self.settings.limit and not self.settings.is_auto:
                raise DataError(
                    f"The dataset is packed already, in packs of up to {longest} tokens, and max_length is "
                    f"{self.settings.max_length}. Raise max_length, or pass the rows before packing."
                )
        elif "attention_mask" in table.column_names and not (real := flat("attention_mask") != 0).all():
            ids, labels, offsets = ids[real], labels[real], offsets_of(real)[offsets]
            per_token = {name: values[real] for name, values in per_token.items()}

        causes = ["labels_masked" if masks else "empty"] * len(rows)
        if self.markers and len(ids):
            documents = pairwise(offsets if seq_lengths is None else offsets_of(flat("seq_lengths")))
            trained = np.concatenate([self._marked(self.markers, ids[a:b]) for a, b in documents])
            labels = labels_for(labels, trained)
            causes = np.where(np.diff(offsets_of(trained)[offsets]) > 0, causes, "marker_not_found").tolist()
        masked = offsets_of(labels == IGNORE)
        is_document = (masked[offsets[1:]] == masked[np.minimum(offsets[:-1] + 1, offsets[1:])]) & (seq_lengths is None)
        return Labelled(raw, Examples(ids, labels, offsets), rows, causes, seq_lengths, per_token, None, is_document)


def _find_problems(table: pa.Table, aligned: list[str]) -> dict[int, str]:
    problems: dict[int, str] = {}
    lengths = None
    for name in [name for name in ("input_ids", *aligned, "seq_lengths") if name in table.column_names]:
        column = table[name].combine_chunks()
        kind = getattr(column.type, "value_type", None)
        is_weights = name == WEIGHTS and kind is not None and pa.types.is_floating(kind)
        if kind is None or not (
            is_weights or pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind)
        ):
            raise DataError(f"Column {name!r} contains {column.type}. Each row must be a flat list of integers.")
        sizes = pc.list_value_length(column).fill_null(-1).to_numpy()
        values = column.flatten()
        lengths = sizes if lengths is None else lengths
        for row in np.flatnonzero(sizes < 0).tolist():
            problems.setdefault(row, f"{name!r} is null")
        if len(values) and (values.null_count or (name == "input_ids" and pc.min(values).as_py() < 0)):
            wrong = pc.less(values, 0).fill_null(True) if name == "input_ids" else values.is_null()
            for row in pc.list_parent_indices(column).filter(wrong).unique().to_pylist():
                problems.setdefault(row, f"{name!r} contains a null or a negative id")
        if name == "seq_lengths":
            sizes = np.diff(offsets_of(values.fill_null(0).to_numpy())[offsets_of(np.maximum(sizes, 0))])
        for row in np.flatnonzero(sizes != lengths).tolist():
            problems.setdefault(row, f"{name!r} covers {sizes[row]} tokens and 'input_ids' has {lengths[row]}")
    return problems

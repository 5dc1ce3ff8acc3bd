"""Rows that come as ids, to labels."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trl_ext.errors import DataError
from trl_ext.settings import Settings
from trl_ext.spans import Markers
from trl_ext.support import offsets_of
from trl_ext.tokens.examples import IGNORE, Examples, labels_for, tokens_in_spans
from trl_ext.tokens.token_bytes import TokenBytes, as_bytes


class IdMarkers:
    """`Markers` on ids: rebuilds their text and searches that."""

    def __init__(self, token_bytes: TokenBytes, response: str, instruction: str | None, stops: list[str]) -> None:
        self.bytes = token_bytes
        self._markers = Markers(self._spellings(response), self._spellings(instruction), map(as_bytes, stops))

    def _spellings(self, marker: str | None) -> list[str]:
        """The marker as typed, and as it comes back from a tokenizer that changes case or spacing."""
        if not marker:
            return []
        ids = np.array(self.bytes.tokenizer.encode(marker, add_special_tokens=False), np.int64)
        round_trip = self.bytes.text(ids)
        return [
            as_bytes(marker),
            (round_trip if marker[0] == " " else round_trip.removeprefix(" ")) or as_bytes(marker),
        ]

    def trained(self, ids: np.ndarray, *, last_only: bool = False) -> np.ndarray:
        turns = self._markers.find(self.bytes.text(ids))[-1 if last_only else 0 :]
        edges = self.bytes.edges(ids)
        return tokens_in_spans(edges[:-1], edges[1:], np.array([turn[1:3] for turn in turns], np.int64).reshape(-1, 2))


@dataclass
class TokenRows:
    examples: Examples
    kept: np.ndarray  # the rows that are well-formed
    problems: dict[int, str]
    causes: list[str]
    seq_lengths: pa.Array | None


def mask_columns(columns: list[str], settings: Settings) -> list[str]:
    """The columns that decide the labels, as in TRL: `labels` alone if it is there."""
    if "labels" in columns:
        return ["labels"]
    wanted = ["assistant_masks"] + ["completion_mask"] * bool(settings.completion_only_loss)
    used = [name for name in wanted if name in columns]
    if not used and settings.wants_answers_only and not settings.response_template:
        raise DataError(
            "The loss is set to answers only, but the pre-tokenized data doesn't say where they are. Add a 'labels' "
            "column, 'assistant_masks' or (with completion_only_loss) 'completion_mask', or set response_template."
        )
    return used


def label_token_rows(table: pa.Table, settings: Settings, markers: IdMarkers | None) -> TokenRows:
    masks = mask_columns(table.column_names, settings)
    problems = _find_problems(table, [*masks, "attention_mask"])
    kept = np.setdiff1d(np.arange(len(table)), list(problems)).astype(np.int64)
    if problems:
        table = table.take(kept)

    def flat(name: str) -> np.ndarray:
        return pc.list_flatten(table[name]).to_numpy().astype(np.int32, copy=False)

    ids, offsets = flat("input_ids"), offsets_of(pc.list_value_length(table["input_ids"]).to_numpy())
    labels = ids
    for name in masks:
        labels = flat(name) if name == "labels" else labels_for(labels, flat(name) != 0)
    seq_lengths = (
        table["seq_lengths"].combine_chunks().cast(pa.list_(pa.int32()))
        if "seq_lengths" in table.column_names
        else None
    )
    if (
        "attention_mask" in table.column_names
        and seq_lengths is None
        and not (real := flat("attention_mask") != 0).all()
    ):
        ids, labels, offsets = ids[real], labels[real], offsets_of(real)[offsets]

    causes = ["labels_masked" if masks else "empty"] * len(kept)
    if markers and len(ids):
        documents = offsets if seq_lengths is None else offsets_of(flat("seq_lengths"))
        last_only = settings.train_on_turns == "last"
        trained = np.concatenate([markers.trained(ids[a:b], last_only=last_only) for a, b in pairwise(documents)])
        labels = np.where(trained, labels, np.int32(IGNORE))
        found = np.diff(offsets_of(trained)[offsets]) > 0
        causes = [cause if has_marker else "marker_not_found" for cause, has_marker in zip(causes, found, strict=True)]
    return TokenRows(Examples(ids, labels, offsets), kept, problems, causes, seq_lengths)


def _find_problems(table: pa.Table, aligned: list[str]) -> dict[int, str]:
    problems: dict[int, str] = {}
    lengths = None
    for name in [name for name in ("input_ids", *aligned, "seq_lengths") if name in table.column_names]:
        column = table[name].combine_chunks()
        kind = getattr(column.type, "value_type", None)
        if kind is None or not (pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind)):
            raise DataError(f"Column {name!r} holds {column.type}. It must hold a flat list of whole numbers per row.")
        own = pc.list_value_length(column).fill_null(-1).to_numpy()
        values = column.flatten()
        lengths = own if lengths is None else lengths
        for row in np.flatnonzero(own < 0).tolist():
            problems.setdefault(row, f"{name!r} is null")
        if len(values) and (values.null_count or (name == "input_ids" and pc.min(values).as_py() < 0)):
            wrong = pc.less(values, 0).fill_null(True) if name == "input_ids" else values.is_null()
            for row in pc.list_parent_indices(column).filter(wrong).unique().to_pylist():
                problems.setdefault(row, f"{name!r} holds a null or a negative id")
        if name == "seq_lengths":
            own = np.diff(offsets_of(values.fill_null(0).to_numpy())[offsets_of(np.maximum(own, 0))])
        for row in np.flatnonzero(own != lengths).tolist():
            problems.setdefault(row, f"{name!r} covers {own[row]} tokens and 'input_ids' has {lengths[row]}")
    return problems

"""The sizes, in tokens, of what a run will ask one process to compute."""

from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import trl
from datasets import Dataset

from trl_ext.core import Settings, read_batches
from trl_ext.images import Vision
from trl_ext.prepare import Prepared, distinct_tokens, documents_of

_ROWS_SAMPLED = 400


@dataclass(frozen=True)
class Workload:
    longest_sequence: int
    longest_row: int  # a pack has several sequences
    batch_tokens: int  # of a batch that is padded to the longest row
    step_tokens: int  # the most in one rank's part of an optimizer step
    is_known: bool  # False for a stream or for data that we didn't prepare, where the sizes are a guess
    vision: Vision | None = None
    largest_image: int = 0

    @classmethod
    def of(cls, prepared: Prepared | None, args: trl.SFTConfig) -> Self:
        rows_in_a_step = args.per_device_train_batch_size * args.gradient_accumulation_steps
        images = (prepared.vision, prepared.report.largest_image) if prepared else (None, 0)
        if prepared is None or not isinstance(prepared.dataset, Dataset):
            stated = prepared and (prepared.report.pack_length or prepared.report.context)
            guess = stated or Settings.from_args(args).pack_length or 1024
            return cls(guess, guess, args.per_device_train_batch_size * guess, rows_in_a_step * guess, False, *images)
        rows = row_lengths(prepared.dataset)
        chats = rows if prepared.chats is None else np.bincount(prepared.chats, rows)
        return cls(
            int(sequence_lengths(prepared.dataset).max()),
            int(rows.max()),
            args.per_device_train_batch_size * int(rows.max()),
            int(np.sort(chats)[-rows_in_a_step:].sum()),
            True,
            *images,
        )


def row_lengths(rows: Dataset) -> np.ndarray:
    tables = read_batches(rows, ["input_ids"])
    return np.concatenate([pc.list_value_length(cast(pa.Table, table)["input_ids"]).to_numpy() for table in tables])


def sequence_lengths(rows: Dataset) -> np.ndarray:
    if "seq_lengths" in rows.column_names:
        return pc.list_flatten(rows.data["seq_lengths"]).to_numpy()
    return row_lengths(rows)


def distinct_share(prepared: Prepared, args: trl.SFTConfig) -> float:
    """Return the share of an optimizer step's tokens that prefix sharing leaves, from a sample of steps."""
    rows = prepared.dataset.with_format("arrow")
    size = args.per_device_train_batch_size * args.gradient_accumulation_steps
    chats = np.arange(len(rows)) if prepared.chats is None else prepared.chats
    order = np.arange(chats.max() + 1)
    if args.train_sampling_strategy != "sequential":
        order = np.random.default_rng(0).permutation(order)
    tokens = distinct = 0
    for start in range(0, min(len(order), max(size, _ROWS_SAMPLED)), size):
        sequences = documents_of(rows[np.flatnonzero(np.isin(chats, order[start : start + size])).tolist()])
        tokens += sum(map(len, sequences))
        distinct += distinct_tokens(sequences)
    return distinct / tokens

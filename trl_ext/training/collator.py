"""The completion-only collator."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.errors import MaskedDataError, warn
from trl_ext.report import Report, Tally
from trl_ext.settings import Settings
from trl_ext.spans import Renderer
from trl_ext.support import offsets_of
from trl_ext.tokenizer import tokenizer_of
from trl_ext.tokens import IGNORE, IdMarkers, TokenBytes, labels_for

MAX_UNMATCHED_IN_A_ROW = 256


class DataCollatorForCompletionOnlyLM:
    """Trains what follows a marker, through the token that stops the turn.

        <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\nHello<|im_end|>\\n
                                         └─ response_template ─┘└─── trained ───┘

    Markers are text or token ids, and either way are looked for in the text, so merges at their edges don't matter.
    With `response_template` alone the last response is trained; with `instruction_template` too, each one.
    `trl_ext.SFTTrainer` applies the markers while it prepares the data. Any other trainer calls this on each batch,
    and it warns of rows without a match and counts them in `unmatched_rows`.
    """

    def __init__(
        self,
        response_template: str | Sequence[int],
        instruction_template: str | Sequence[int] | None = None,
        *,
        tokenizer: Any,
        mlm: bool = False,
        ignore_index: int = IGNORE,
        padding_free: bool = False,
        pad_to_multiple_of: int | None = None,
        return_tensors: str = "pt",
    ) -> None:
        if mlm or return_tensors != "pt":
            raise ValueError(
                "This collator is for causal models in PyTorch: it needs mlm=False and return_tensors='pt'."
            )
        self.tokenizer = tokenizer_of(tokenizer)
        self.response_template = self._as_text(response_template)
        self.instruction_template = None if instruction_template is None else self._as_text(instruction_template)
        self.ignore_index, self.padding_free, self.pad_to_multiple_of = ignore_index, padding_free, pad_to_multiple_of
        settings = Settings(response_template=self.response_template, instruction_template=self.instruction_template)
        stops = Renderer(tokenizer, settings).stops
        self._markers = IdMarkers(TokenBytes(self.tokenizer), self.response_template, self.instruction_template, stops)
        self.unmatched_rows = self._rows = self._unmatched_in_a_row = 0

    def _as_text(self, marker: str | Sequence[int]) -> str:
        return marker if isinstance(marker, str) else self.tokenizer.decode(marker, clean_up_tokenization_spaces=False)

    def __call__(self, examples: list[Any]) -> dict[str, Any]:
        return self.torch_call(examples)

    def torch_call(self, examples: list[Any]) -> dict[str, Any]:
        rows = [self._labelled(row if isinstance(row, Mapping) else {"input_ids": row}) for row in examples]
        self._report_unmatched(rows)
        pad_id = next((id_ for id_ in (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id) if id_ is not None), 0)
        # Before 1.17, TRL keeps the documents of a pack apart only in a flattened batch.
        flatten = self.padding_free or "seq_lengths" in rows[0]
        batch = DataCollatorForLanguageModeling(
            pad_id, padding_free=flatten, pad_to_multiple_of=self.pad_to_multiple_of
        )(rows)
        batch["labels"].masked_fill_(batch["labels"] == IGNORE, self.ignore_index)
        if flatten:  # with a cache, transformers doesn't look for document boundaries
            return batch | {"use_cache": False}
        if self.tokenizer.padding_side == "left":
            shifts = (batch["attention_mask"] == 0).sum(1).tolist()
            return {
                name: torch.stack([row.roll(n) for row, n in zip(own, shifts, strict=True)])
                for name, own in batch.items()
            }
        return batch

    def _labelled(self, example: Mapping[str, Any]) -> dict[str, Any]:
        if "input_ids" not in example:
            raise ValueError(
                f"The collator needs tokenized rows with 'input_ids', and got {list(example)}. Tokenize first."
            )
        ids = np.asarray(example["input_ids"], np.int64)
        labels = np.asarray(example.get("labels", ids), np.int64)
        if "attention_mask" in example and "seq_lengths" not in example:
            real = np.asarray(example["attention_mask"]) != 0
            ids, labels = ids[real], labels[real]
        edges = offsets_of(example.get("seq_lengths", [len(ids)]))
        trained = np.concatenate([self._markers.trained(ids[a:b]) for a, b in pairwise(edges)])
        row = {"input_ids": ids, "labels": labels_for(labels, trained)}
        return row | {"seq_lengths": np.diff(edges).tolist()} if "seq_lengths" in example else row

    def _report_unmatched(self, rows: list[dict[str, Any]]) -> None:
        unmatched = [row for row in rows if (row["labels"][1:] == IGNORE).all()]
        self._rows += len(rows)
        self.unmatched_rows += len(unmatched)
        self._unmatched_in_a_row = self._unmatched_in_a_row + len(rows) if len(unmatched) == len(rows) else 0
        if not unmatched:
            return
        markers = " and ".join(repr(marker) for marker in (self.response_template, self.instruction_template) if marker)
        ending = self.tokenizer.decode(unmatched[0]["input_ids"][-40:])
        message = (
            f"Could not find a response after {markers} in {len(unmatched)} of this batch's {len(rows)} rows "
            f"({self.unmatched_rows:,} of {self._rows:,} so far), so nothing in them is trained. Check the markers, "
            f"and that truncation leaves the answer. The first ends: {ending!r}"
        )
        if self._unmatched_in_a_row >= MAX_UNMATCHED_IN_A_ROW:
            report = Report(scope="stream", rows_in=self._rows, rows_kept=self._rows - self.unmatched_rows)
            report.dropped["marker_not_found"] = Tally(self.unmatched_rows)
            raise MaskedDataError(
                f"The last {self._unmatched_in_a_row} rows had no token to train on. {message}", report
            )
        warn(message)

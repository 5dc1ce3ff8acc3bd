"""Our collators: the completion-only one, and TRL's with weights, sources and images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby

import numpy as np
import pyarrow as pa
import torch
import trl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.core import (
    IGNORE,
    IMAGES,
    SOURCES,
    TOKEN_COLUMNS,
    WEIGHTS,
    ModelInputs,
    ProcessingClass,
    RawRows,
    Row,
    Settings,
    offsets_of,
    tokenizer_of,
)
from trl_ext.errors import MaskedDataError, warn
from trl_ext.fold import sequences_of
from trl_ext.images import BatchImages, Vision, decoded_image, placed_in
from trl_ext.load import Origin
from trl_ext.prepare import Pipeline, PreparedStream
from trl_ext.report import CAUSES, Counts, Report

Collate = Callable[[list[Row]], ModelInputs]

MAX_UNTRAINED_IN_A_ROW = 256


class DataCollatorForCompletionOnlyLM:
    """Trains what follows a marker, through the token that stops the turn.

        <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\nHello<|im_end|>\\n
                                         └─ response_template ─┘└─── trained ───┘

    Markers are text or token ids, and either way are looked for in the text, so merges at their edges don't matter.
    With `response_template` alone the last response is trained; with `instruction_template` too, each one.
    `trl_ext.SFTTrainer` applies the markers while it prepares the data. Any other trainer calls this on each batch,
    and it warns of rows without a match and counts them in `unmatched_rows`.
    """

    further_columns = ("assistant_masks", "attention_mask")  # that it reads, and that the trainer would remove

    def __init__(
        self,
        response_template: str | Sequence[int],
        instruction_template: str | Sequence[int] | None = None,
        *,
        tokenizer: ProcessingClass,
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
        self._pipeline = Pipeline(tokenizer, replace(settings, max_length=None), ["input_ids"], "collated", Origin())
        self._pipeline.bad_row_hint = "Fix the row."
        self._total = Counts()
        self.unmatched_rows = self._untrained_in_a_row = 0

    def _as_text(self, marker: str | Sequence[int]) -> str:
        return marker if isinstance(marker, str) else self.tokenizer.decode(marker, clean_up_tokenization_spaces=False)

    def __call__(self, examples: Sequence[Row | Sequence[int]]) -> ModelInputs:
        return self.torch_call(examples)

    def torch_call(self, examples: Sequence[Row | Sequence[int]]) -> ModelInputs:
        rows = self._labelled([row if isinstance(row, Mapping) else {"input_ids": row} for row in examples])
        pad_id = next((id_ for id_ in (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id) if id_ is not None), 0)
        # Packs go in one row, the form in which flash attention keeps their sequences apart under any trainer.
        flatten = self.padding_free or "seq_lengths" in rows[0]
        batch = DataCollatorForLanguageModeling(
            pad_id, padding_free=flatten, pad_to_multiple_of=self.pad_to_multiple_of
        )(rows)
        batch["labels"].masked_fill_(batch["labels"] == IGNORE, self.ignore_index)
        if flatten:  # with a cache, transformers doesn't look for sequence boundaries
            return batch | {"use_cache": False}
        if self.tokenizer.padding_side == "left":
            shifts = (batch["attention_mask"] == 0).sum(1).tolist()
            return {
                name: torch.stack([row.roll(n) for row, n in zip(tensor, shifts, strict=True)])
                for name, tensor in batch.items()
            }
        return batch

    def _labelled(self, examples: list[Row]) -> list[Row]:
        """Label every row, also those that preparation would drop: a batch must keep its size."""
        rows: list[Row] = []
        counts = Counts()
        for names, alike in groupby(
            examples, lambda row: [n for n in ("input_ids", *TOKEN_COLUMNS) if row.get(n) is not None]
        ):
            group = list(alike)
            if "input_ids" not in names:
                raise ValueError(
                    f"The collator needs tokenized rows with 'input_ids', and got {list(group[0])}. Tokenize first."
                )
            table = pa.table({name: [np.asarray(row[name], np.int64) for row in group] for name in names})
            fitted, more = self._pipeline.run(RawRows(table, self._total.rows_in + len(rows)))
            labelled = fitted.whole.examples.table()
            if fitted.whole.seq_lengths is not None:
                labelled = labelled.append_column("seq_lengths", fitted.whole.seq_lengths)
            # As arrays, since torch would take an empty list for floats.
            rows += [
                row | {n: np.array(row[n], np.int64) for n in ("input_ids", "labels")} for row in labelled.to_pylist()
            ]
            counts += more
        self._judge(counts, rows)
        return rows

    def _judge(self, counts: Counts, rows: list[Row]) -> None:
        first, self._total = self._total.rows_in, self._total + counts
        self._untrained_in_a_row = 0 if counts.rows_kept else self._untrained_in_a_row + len(rows)
        for cause, tally in counts.dropped.items():
            share = f"{tally.count} of this batch's {len(rows)} rows"
            share += f" ({self._total.dropped[cause].count:,} of {self._total.rows_in:,} so far)"
            message = f"Nothing is trained in {share}, as {CAUSES[cause]}."
            if cause == "marker_not_found":
                self.unmatched_rows += tally.count
                markers = " and ".join(map(repr, filter(None, (self.response_template, self.instruction_template))))
                message = (
                    f"Could not find a response after {markers} in {share}, so nothing in them is trained. Check the "
                    "markers, and that truncation leaves the answer."
                )
            ending = f" The first ends: {self.tokenizer.decode(rows[tally.rows[0] - first]['input_ids'][-40:])!r}"
            if self._untrained_in_a_row >= MAX_UNTRAINED_IN_A_ROW:
                message = f"The last {self._untrained_in_a_row} rows had no token to train on. {message}"
                raise MaskedDataError(message + ending, Report(scope="stream", failure=message) + self._total)
            warn(message + ending)


class WithTokenColumns(DataCollatorForLanguageModeling):
    """TRL's collator, which also lays out the weights and sources of the rows that have them."""

    further_columns: tuple[str, ...] = (WEIGHTS, SOURCES)

    def torch_call(self, examples: list[Row]) -> ModelInputs:
        batch = super().torch_call(examples)
        for name, dtype in ((WEIGHTS, torch.float32), (SOURCES, torch.int32)):
            if any(name in row for row in examples):
                rows = [torch.as_tensor(row.get(name, [1] * len(row["input_ids"])), dtype=dtype) for row in examples]
                batch[name] = torch.zeros(batch["labels"].shape, dtype=dtype)
                for target, values in zip(batch[name], [torch.cat(rows)] if self.padding_free else rows, strict=True):
                    target[: len(values)] = values
        return batch


def marker_collator(settings: Settings, config: trl.SFTConfig, tokenizer: ProcessingClass) -> Collate | None:
    """Return a collator that applies the config's markers, for data that skips preparation."""
    if not settings.response_template:
        return None
    layout = {"padding_free": config.padding_free, "pad_to_multiple_of": config.pad_to_multiple_of}
    return DataCollatorForCompletionOnlyLM(
        settings.response_template, settings.instruction_template, tokenizer=tokenizer, **layout
    )


@dataclass
class WithImages(WithTokenColumns):
    """Gives the batch that the processor would: a padded row for each sequence, and the model's inputs for images.

    While it collates `for_our_step`, it leaves the text as it is, and processes each distinct image by itself.
    Images are decoded here, so a loader's workers do that.
    """

    vision: Vision = field(kw_only=True)
    for_our_step: bool = False
    # Of the batch before, which often has the same image.
    _inputs: dict[str, ModelInputs] = field(default_factory=dict, repr=False)
    further_columns = (*WithTokenColumns.further_columns, IMAGES)

    def torch_call(self, examples: list[Row]) -> ModelInputs:
        batch, vision = super().torch_call(examples), self.vision
        ids, lengths = batch["input_ids"], [len(example["input_ids"]) for example in examples]
        starts = offsets_of(lengths) if self.padding_free else np.arange(len(lengths)) * ids.shape[1]
        rows = (enumerate(row.get(IMAGES) or (), int(start)) for row, start in zip(examples, starts, strict=False))
        images = BatchImages(placed_in(chain.from_iterable(rows)), vision.placeholder)
        if not self.for_our_step:
            return self.as_the_processor_would(batch | {IMAGES: images})
        distinct = {image.file.digest: image for image in images.placed}
        self._inputs = {
            digest: self._inputs.get(digest)
            or vision.pixel_inputs(ids.flatten()[image.span], [[decoded_image(image.file)]])
            for digest, image in distinct.items()
        }
        return batch | {IMAGES: replace(images, inputs=self._inputs)}

    def as_the_processor_would(self, batch: ModelInputs) -> ModelInputs:
        """Turn a batch that was collated for our step into the one that the model's own `forward` takes."""
        if IMAGES not in batch:
            return batch
        placed, batch = batch[IMAGES].placed, {name: value for name, value in batch.items() if name != IMAGES}
        starts, lengths = sequences_of(batch["input_ids"], batch) or ((), ())
        if "attention_mask" not in batch:  # in one row, a model would number and mask the sequences as one
            spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True) if length > 1]
            starts = np.array([span.start for span in spans])
            batch = self._in_rows(batch | {"attention_mask": torch.ones_like(batch["input_ids"])}, spans)
        owners = np.searchsorted(starts, [image.start for image in placed], side="right") - 1
        pixels = {file: decoded_image(file) for file in {image.file for image in placed}}
        rows = [[pixels[placed[at].file] for at in np.flatnonzero(owners == row)] for row in range(len(starts))]
        further = self.vision.model_inputs(batch["input_ids"].cpu(), rows)
        device = batch["input_ids"].device
        return batch | {
            name: value.to(device) if isinstance(value, Tensor) else value for name, value in further.items()
        }

    def _in_rows(self, batch: ModelInputs, spans: list[slice]) -> ModelInputs:
        fills = {"input_ids": self.pad_token_id, "labels": IGNORE, "attention_mask": 0, WEIGHTS: 0, SOURCES: 0}
        return {
            name: pad_sequence([batch[name].flatten()[span] for span in spans], True, fill)
            for name, fill in fills.items()
            if name in batch
        }


def collator_for(dataset: object, collator: Collate, vision: Vision | None) -> Collate:
    """Extend TRL's plain collator if the data has images, weights or sources. A stream's weights may come late."""
    columns, is_stream = getattr(dataset, "column_names", None) or (), isinstance(dataset, PreparedStream)
    is_plain = type(collator) is DataCollatorForLanguageModeling
    has_images = dataset.stream.pipeline.vision if isinstance(dataset, PreparedStream) else IMAGES in columns
    if has_images and not isinstance(collator, WithImages):
        if vision is None or not (is_plain or type(collator) is WithTokenColumns):
            raise ValueError(
                "These rows were prepared with images, which this collator or trainer would leave out. Use the "
                "trainer's own collator. For yours to read the rows as they are, set skip_prepare_dataset."
            )
        return WithImages(**vars(collator), vision=vision)
    needs_more = is_stream or WEIGHTS in columns or SOURCES in columns
    return WithTokenColumns(**vars(collator)) if needs_more and is_plain else collator

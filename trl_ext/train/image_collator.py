"""Collate examples that refer to images. This is where those are decoded, so a loader's workers do it."""

from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.core import IGNORE, IMAGES, SOURCES, WEIGHTS, ModelInputs, Row, offsets_of
from trl_ext.fold import documents_of
from trl_ext.images import BatchImages, Vision, decoded_image, placed_in
from trl_ext.prepare import PreparedStream
from trl_ext.train.collated_labels import Collate
from trl_ext.train.collator import WithTokenColumns


@dataclass
class WithImages(WithTokenColumns):
    """Gives the batch that the processor would: a padded row for each document, and the model's inputs for images.

    While it `folds`, it leaves the text as it is, and processes each distinct image by itself.
    """

    vision: Vision = field(kw_only=True)
    folds: bool = False
    # Of the batch before, which often has the same image.
    _inputs: dict[str, ModelInputs] = field(default_factory=dict, repr=False)
    further_columns = (*WithTokenColumns.further_columns, IMAGES)

    def torch_call(self, examples: list[Row]) -> ModelInputs:
        batch, vision = super().torch_call(examples), self.vision
        ids, lengths = batch["input_ids"], [len(example["input_ids"]) for example in examples]
        starts = offsets_of(lengths) if self.padding_free else np.arange(len(lengths)) * ids.shape[1]
        rows = (enumerate(row.get(IMAGES) or (), int(start)) for row, start in zip(examples, starts, strict=False))
        images = BatchImages(placed_in(chain.from_iterable(rows)), vision.placeholder)
        if not self.folds:
            return self.unfolded(batch | {IMAGES: images})
        distinct = {image.file.digest: image for image in images.placed}
        self._inputs = {
            digest: self._inputs.get(digest)
            or vision.pixel_inputs(ids.flatten()[image.span], [[decoded_image(image.file)]])
            for digest, image in distinct.items()
        }
        return batch | {IMAGES: replace(images, inputs=self._inputs)}

    def unfolded(self, batch: ModelInputs) -> ModelInputs:
        """Turn a batch for the fold into the processor's."""
        if IMAGES not in batch:
            return batch
        placed, batch = batch[IMAGES].placed, {name: value for name, value in batch.items() if name != IMAGES}
        starts, lengths = documents_of(batch["input_ids"], batch) or ((), ())
        if "attention_mask" not in batch:  # in one row, a model would number and mask the documents as one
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

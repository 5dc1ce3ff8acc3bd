"""Check on the real model that prefix sharing leaves the outputs of sequences with images unchanged."""

from typing import get_args

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from trl_ext.core import offsets_of, untouched
from trl_ext.errors import ModelError
from trl_ext.fold.hooks import Strategy
from trl_ext.fold.images import ImageFeatures
from trl_ext.fold.micro_batches import MicroBatch
from trl_ext.fold.probe import Probe, distance_between
from trl_ext.fold.tree import Bidirectional
from trl_ext.images import BatchImages, ImageFile, Placed, Vision

_Pieces = list[list[int] | int]  # a sequence, as lists of token ids and indices of images


class ImageProbe:
    """The trial sequences have the same text around two images, and two of them share an image:

    text A text | text B text | text A other C other

    B has the size of A, and so the same token ids. C has another size.
    """

    def __init__(self, probe: Probe, vision: Vision) -> None:
        self.probe, self.vision, self.hooks = probe, vision, probe.hooks
        (first, ids), tall, _ = vision.trial_images()
        self._images = [(first, ids), (ImageOps.invert(first), ids), tall]
        prefix, same, other = probe.random_ids(4), probe.random_ids(6), probe.random_ids(5)
        self._sequences: list[_Pieces] = [[prefix, 0, same], [prefix, 1, same], [prefix, 0, other, 2, other]]
        self._features = ImageFeatures(self.hooks.backbone, self.hooks.decoder, probe.device)

    def strategy_for(self, strategy: Strategy) -> tuple[Strategy, str | None]:
        """Return the strategy that is exact with images too. If there is none, return the given one and the reason."""
        with untouched(self.probe.model, self.probe.device):
            try:
                alone = [self._alone(sequence) for sequence in self._sequences]
                batch = self._micro_batch()
            except Exception as error:
                if mismatch := self._token_mismatch():
                    raise ModelError(
                        f"The processor's settings don't suit the model: {mismatch}. Check processor_init_kwargs."
                    ) from error
                return strategy, f"the model fails on a trial image ({type(error).__name__}: {error})"
            if not distance_between(*alone[:2]).any():
                raise ModelError(
                    f"As TRL calls it, {type(self.hooks.model).__name__} gives the same outputs for two different "
                    "images, so it would be trained without them. Use a model whose `base_model` takes the images."
                )
            differences: dict[Bidirectional | None, float] = {}
            try:
                for bidirectional in (None, *get_args(Bidirectional)):
                    found = self._as_tree(batch, strategy, bidirectional)
                    differences[bidirectional] = self.probe.difference(torch.cat(alone), found)
            except Exception as error:
                return strategy, f"with images, the model fails on a prefix tree ({type(error).__name__}: {error})"
        best = min(differences, key=differences.__getitem__)
        if not self.probe.allows(differences[best]):
            return strategy, f"with images, the model's outputs would differ by {differences[best]:.2g}"
        return strategy._replace(bidirectional=best), None

    def _token_mismatch(self) -> str | None:
        """Describe a trial image whose features and image tokens differ in number, if there is one."""
        token_id = getattr(self.hooks.model.config, "image_token_id", self.vision.placeholder)
        for image, ids in self._images:
            try:
                outputs = self._features.encode(self.vision.pixel_inputs(ids, [[image]])).outputs
                features = sum(part.shape[:-1].numel() for part in tree_leaves(outputs["pooler_output"]))
            except Exception:  # the caller reports the model's own failure
                return None
            if features != (tokens := int((ids == token_id).sum())):
                return f"it writes {tokens:,} image tokens where the model makes {features:,} image features"
        return None

    def _ids(self, sequence: _Pieces) -> list[list[int]]:
        return [self._images[piece][1].tolist() if isinstance(piece, int) else piece for piece in sequence]

    def _alone(self, sequence: _Pieces) -> Tensor:
        ids = torch.tensor([sum(self._ids(sequence), [])])
        images = [self._images[piece][0] for piece in sequence if isinstance(piece, int)]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | self.vision.model_inputs(ids, [images])
        inputs = tree_map_only(Tensor, lambda value: value.to(self.probe.device), inputs)
        return self.hooks.backbone(**inputs, use_cache=False)[0][0].float()

    def _micro_batch(self) -> MicroBatch:
        pieces = [piece for sequence in self._sequences for piece in sequence]
        parts = self._ids(pieces)
        placed = [
            Placed(int(start), len(ids), ImageFile("", str(piece), self._images[piece][0].size))
            for piece, ids, start in zip(pieces, parts, offsets_of(list(map(len, parts))), strict=False)
            if isinstance(piece, int)
        ]
        inputs = {str(n): self.vision.pixel_inputs(ids, [[image]]) for n, (image, ids) in enumerate(self._images)}
        lengths = np.array([sum(map(len, self._ids(sequence))) for sequence in self._sequences])
        ids = np.concatenate(parts)
        images = BatchImages(placed, self.vision.placeholder, inputs)
        return MicroBatch.of(ids, np.zeros_like(ids), offsets_of(lengths)[:-1], lengths, images)

    def _as_tree(self, batch: MicroBatch, strategy: Strategy, bidirectional: Bidirectional | None) -> Tensor:
        selection = self._features.selection_for(batch, bidirectional)
        ids = torch.from_numpy(batch.ids).to(self.probe.device)
        with self.hooks.following(strategy), self.hooks.given(selection):
            return self.hooks.backbone(input_ids=ids[None], use_cache=False)[0][0, selection.slots].float()

"""Check on the real model that a folded pass gives documents with images what the model gives each alone."""

from typing import get_args

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trl_ext.core import offsets_of, untouched
from trl_ext.errors import ModelError
from trl_ext.fold.hooks import Plan
from trl_ext.fold.images import ImageFeatures
from trl_ext.fold.passes import Pass
from trl_ext.fold.probe import Probe, distance_between
from trl_ext.fold.tree import BothWays
from trl_ext.images import BatchImages, ImageFile, Placed, Vision


class ImageProbe:
    """Its documents have the same text under two images, and two of them share one:

    text A text | text B text | text A other C other

    B has the size of A, and so its ids. C has another.
    """

    def __init__(self, probe: Probe, vision: Vision) -> None:
        self.probe, self.vision, self.folding = probe, vision, probe.folding
        (first, ids), tall, _ = vision.trial_images()
        self._images = [(first, ids), (ImageOps.invert(first), ids), tall]
        opening, same, other = probe.random_ids(4), probe.random_ids(6), probe.random_ids(5)
        self._documents: list[list[list[int] | int]] = [
            [opening, 0, same],
            [opening, 1, same],
            [opening, 0, other, 2, other],
        ]

    def plan_for(self, plan: Plan) -> tuple[Plan | None, str | None]:
        """Return the plan that folds images exactly, or else why there is none."""
        with untouched(self.probe.model, self.probe.device):
            try:
                alone = [self._alone(document) for document in self._documents]
                part = self._pass()
            except Exception as error:
                if "do not match" in str(error):
                    raise ModelError(
                        f"The processor's settings don't suit the model: {error}. Check processor_init_kwargs."
                    ) from error
                return None, f"the model fails on a trial image ({type(error).__name__}: {error})"
            self._require_sight(*alone[:2])
            features = ImageFeatures(self.folding.backbone, self.folding.decoder, self.probe.device)
            differences: dict[BothWays | None, float] = {}
            try:
                for both_ways in (None, *get_args(BothWays)):
                    found = self._folded(part, plan, features, both_ways)
                    differences[both_ways] = self.probe.difference(torch.cat(alone), found)
            except Exception as error:
                return None, f"with images, the model fails on a folded row ({type(error).__name__}: {error})"
        best = min(differences, key=differences.__getitem__)
        if not self.probe.allows(differences[best]):
            return None, f"with images, the model's outputs would differ by {differences[best]:.2g}"
        return plan._replace(both_ways=best), None

    def _require_sight(self, first: Tensor, second: Tensor) -> None:
        if not distance_between(first, second).any():
            raise ModelError(
                f"As TRL calls it, {type(self.folding.model).__name__} gives the same outputs for two different "
                "images, so it would be trained without them. Use a model whose `base_model` takes the images."
            )

    def _ids(self, document: list[list[int] | int]) -> list[list[int]]:
        return [self._images[piece][1].tolist() if isinstance(piece, int) else piece for piece in document]

    def _alone(self, document: list[list[int] | int]) -> Tensor:
        ids = torch.tensor([sum(self._ids(document), [])])
        images = [self._images[piece][0] for piece in document if isinstance(piece, int)]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | self.vision.model_inputs(ids, [images])
        inputs = tree_map_only(Tensor, lambda value: value.to(self.probe.device), inputs)
        return self.folding.backbone(**inputs, use_cache=False)[0][0].float()

    def _pass(self) -> Pass:
        pieces = [piece for document in self._documents for piece in document]
        parts = self._ids(pieces)
        placed = [
            Placed(int(start), len(ids), ImageFile("", str(piece), self._images[piece][0].size))
            for piece, ids, start in zip(pieces, parts, offsets_of(list(map(len, parts))), strict=False)
            if isinstance(piece, int)
        ]
        inputs = {str(n): self.vision.pixel_inputs(ids, [[image]]) for n, (image, ids) in enumerate(self._images)}
        lengths = np.array([sum(map(len, self._ids(document))) for document in self._documents])
        ids, images = np.concatenate(parts), BatchImages(placed, self.vision.placeholder, inputs)
        return Pass.of(ids, np.zeros_like(ids), offsets_of(lengths)[:-1], lengths, images)

    def _folded(self, part: Pass, plan: Plan, features: ImageFeatures, both_ways: BothWays | None) -> Tensor:
        selection, ids = features.selection_for(part, both_ways), torch.from_numpy(part.ids).to(self.probe.device)
        with self.folding.following(plan), self.folding.given(selection):
            return self.folding.backbone(input_ids=ids[None], use_cache=False)[0][0, selection.slots].float()

"""Join an optimizer step's padded batches for TRL's step, in which each is a forward pass of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from trl_ext.core import IGNORE, IMAGES, SOURCES, WEIGHTS, ModelInputs, from_every_rank
from trl_ext.fold import Splitter
from trl_ext.images import BatchImages
from trl_ext.memory import MemoryPlan

_ROOM_TAKEN = 0.75  # of what is planned to fit, as TRL's step can't be repeated after running out of memory
_FILLS = {"labels": IGNORE, "attention_mask": 0, WEIGHTS: 0, SOURCES: 0}


@dataclass(frozen=True)
class Joiner:
    most_tokens: int  # with the padding
    overhead: int  # of a forward pass, in tokens. More padding than that isn't worth joining.
    pad_id: int

    @classmethod
    def within(cls, plan: MemoryPlan, splitter: Splitter, pad_id: int | None) -> "Joiner":
        return cls(
            min(int(_ROOM_TAKEN * plan.capacity(plan.levels[0])), splitter.enough), splitter.overhead, pad_id or 0
        )

    def __call__(self, batches: Sequence[ModelInputs]) -> list[ModelInputs]:
        """All ranks must call it with equally many batches, and get equally many, as TRL's loss gathers metrics."""
        groups: list[list[ModelInputs]] = []
        for batch in sorted(batches, key=lambda batch: -batch["input_ids"].shape[1]):
            if groups and self._takes(groups[-1], batch):
                groups[-1].append(batch)
            else:
                groups.append([batch])
        for _ in range(max(from_every_rank(len(groups))) - len(groups)):
            largest = groups.pop(max(range(len(groups)), key=lambda index: len(groups[index])))
            groups += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
        return [self._joined(group) if len(group) > 1 else group[0] for group in groups]

    def _takes(self, group: list[ModelInputs], batch: ModelInputs) -> bool:
        is_padded = {"labels", "attention_mask"} <= batch.keys() <= {"input_ids", IMAGES, *_FILLS}
        (rows, own_width), width = batch["input_ids"].shape, group[0]["input_ids"].shape[1]
        fits = (rows + sum(len(each["input_ids"]) for each in group)) * width <= self.most_tokens
        return is_padded and batch.keys() == group[0].keys() and fits and rows * (width - own_width) <= self.overhead

    def _joined(self, group: list[ModelInputs]) -> ModelInputs:
        width = group[0]["input_ids"].shape[1]
        joined: ModelInputs = {
            name: torch.cat(
                [nn.functional.pad(each[name], (0, width - each[name].shape[1]), value=fill) for each in group]
            )
            for name, fill in (_FILLS | {"input_ids": self.pad_id}).items()
            if name in group[0]
        }
        if IMAGES in group[0]:
            parts, first_row = [], 0
            for each in group:
                rows, own = each["input_ids"].shape
                placed = [one._replace(start=one.start // own * width + one.start % own) for one in each[IMAGES].placed]
                parts.append((first_row * width, replace(each[IMAGES], placed=placed)))
                first_row += rows
            joined[IMAGES] = BatchImages.joined(parts)
        return joined

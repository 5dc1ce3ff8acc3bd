"""Sequences with the starting model's predictions on them, which take the place of a second copy of that model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import count, takewhile
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trl_ext.core import IGNORE
from trl_ext.fold import FIRST_SOFT_LABEL, SoftBatch, SoftTargets


class Passage(NamedTuple):
    ids: Tensor
    scored: Tensor  # the positions of the answer's tokens


class Sample(NamedTuple):
    ids: Tensor
    scored: Tensor
    likeliest: Tensor  # for each scored position, the tokens that the starting model expected there
    log_probs: Tensor  # of those
    question: Tensor  # the user's text, as ids. Plain text has its first tokens here.

    @property
    def targets(self) -> SoftTargets:
        return SoftTargets(self.likeliest.long(), self.log_probs)


@dataclass
class Pools:
    unreplayed: list[Sample] = field(default_factory=list)  # to measure drift on
    own: list[Sample] = field(default_factory=list)  # that the model wrote
    earlier: list[Sample] = field(default_factory=list)  # rows that its earlier runs trained

    def to_bytes(self) -> bytes:
        tensors = {
            f"{pool}.{number}.{part}": tensor.clone()
            for pool, samples in vars(self).items()
            for number, sample in enumerate(samples)
            for part, tensor in sample._asdict().items()
        }
        return safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        tensors = safetensors.torch.load(content)

        def samples(pool: str) -> list[Sample]:
            numbers = takewhile(lambda number: f"{pool}.{number}.ids" in tensors, count())
            return [Sample(*(tensors[f"{pool}.{number}.{part}"] for part in Sample._fields)) for number in numbers]

        return cls(*(samples(pool.name) for pool in fields(cls)))


def soft_batch(samples: Sequence[Sample], weights: Sequence[float]) -> SoftBatch:
    """Return the batch whose loss is the sum, over the samples, of the weight times the mean KL divergence."""
    ids = pad_sequence([sample.ids.long() for sample in samples], batch_first=True)
    mask = pad_sequence([torch.ones_like(sample.ids) for sample in samples], batch_first=True).long()
    labels, position_weights, first = torch.full_like(ids, IGNORE), torch.zeros(ids.shape), FIRST_SOFT_LABEL
    for row, (sample, weight) in enumerate(zip(samples, weights, strict=True)):
        labels[row, sample.scored] = first + torch.arange(len(sample.scored))
        position_weights[row, sample.scored] = weight / len(sample.scored)
        first += len(sample.scored)
    targets = SoftTargets(*map(torch.cat, zip(*(sample.targets for sample in samples), strict=True)))
    return SoftBatch({"input_ids": ids, "attention_mask": mask, "labels": labels}, targets, position_weights[:, 1:])

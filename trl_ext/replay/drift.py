"""How far a model has moved from its starting model, on samples that were never replayed."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from trl_ext.answering import Draws
from trl_ext.replay.predictor import Predictor
from trl_ext.replay.samples import Pools

_SHOWN, _EARLIER_ROWS = 2, 64


class Unrelated(NamedTuple):
    """A question that the starting model wrote, with the start of each model's answer."""

    question: str
    before: str
    after: str


class Drift(NamedTuple):
    per_token: float  # KL(starting model || model), in nats
    samples: int
    examples: list[Unrelated]
    known: int  # of a sample of the earlier rows, those whose answer the starting model gave exactly
    kept: int  # of those


def drift_of(predictor: Predictor, pools: Pools, stops: Collection[int]) -> Drift:
    """Every rank must call this."""
    tokenizer, samples = predictor.tokenizer, pools.unreplayed
    shown = samples[:_SHOWN]

    def text(tokens: list[int]) -> str:
        return tokenizer.decode(tokens[:-1]) if tokens[-1] in stops else f"{tokenizer.decode(tokens)}…"

    prompts = [sample.ids[: sample.scored[0]].tolist() for sample in shown]
    greedy = Draws(torch.zeros(len(shown), max(len(sample.scored) for sample in samples)))
    examples = [
        Unrelated(tokenizer.decode(sample.question), text(sample.ids[sample.scored].tolist()), text(answer))
        for sample, answer in zip(shown, predictor.write(prompts, stops, greedy), strict=True)
    ]
    known = [each for each in pools.earlier if torch.equal(each.targets.ids[:, 0], each.ids[each.scored])]
    known = known[:: math.ceil(len(known) / _EARLIER_ROWS) or 1]
    return Drift(predictor.drift(samples), len(samples), examples, len(known), predictor.reproduces(known))

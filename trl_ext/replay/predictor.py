"""Let a model predict and write, on one process or many, and leave its mode and the random state as they were."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from trl_ext.answering import Draws, Engine, Prompt
from trl_ext.core import (
    failing_together,
    from_every_rank,
    is_main_process,
    transformers_class_of,
    untouched,
)
from trl_ext.replay.samples import Passage, Sample

T = TypeVar("T")
_LIKELIEST = 32  # tokens whose probabilities are stored for a position


class Predictor:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.model, self.tokenizer, self.device = engine.model, engine.tokenizer, engine.device
        self.autocast, self.wrapper = engine.autocast, engine.wrapper

    def _agreed(self, work: Callable[[], T]) -> T:
        """Return the main process's result on every rank. The others only work if the model is sharded."""
        results = []
        with failing_together(), untouched(self.model, self.device), self.autocast():
            if is_main_process() or self.wrapper is not None:
                results = [work()]
        return from_every_rank(results if is_main_process() else [])[0][0]

    def samples_of(self, passages: Sequence[Passage], questions: Sequence[list[int]] = ()) -> list[Sample]:
        """Note the model's predictions on the passages."""

        def sample(passage: Passage, question: list[int]) -> Sample:
            all_log_probs = self._log_probs(passage.ids, passage.scored)
            log_probs, likeliest = all_log_probs.topk(min(_LIKELIEST, all_log_probs.shape[1]))
            return Sample(*passage, likeliest.int().cpu(), log_probs.cpu(), torch.tensor(question, dtype=torch.long))

        return self._agreed(lambda: list(map(sample, passages, questions or [[]] * len(passages))))

    def drift(self, samples: Sequence[Sample]) -> float:
        """Return KL(starting model || this model), as a mean over the samples' scored positions."""

        def of_one(sample: Sample) -> Tensor:
            log_probs = self._log_probs(sample.ids, sample.scored).gather(1, sample.targets.ids.to(self.device))
            return sample.targets.divergence(log_probs.cpu())

        return self._agreed(lambda: float(torch.cat(list(map(of_one, samples))).mean().clamp(min=0)))

    def reproduces(self, samples: Sequence[Sample]) -> int:
        """Count the samples whose answer greedy decoding gives."""

        def is_reproduced(sample: Sample) -> bool:
            return torch.equal(self._log_probs(sample.ids, sample.scored).argmax(1).cpu(), sample.ids[sample.scored])

        return self._agreed(lambda: sum(map(is_reproduced, samples)))

    def _log_probs(self, ids: Tensor, scored: Tensor) -> Tensor:
        """One sequence at a time needs no padding, and less memory than a training step."""
        ids, before = ids[None].to(self.device), scored - 1
        runnable = self.model if self.wrapper is None else self.wrapper
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if "logits_to_keep" in inspect.signature(transformers_class_of(self.model).forward).parameters:
            logits = runnable(**inputs, logits_to_keep=before).logits[0]
        else:
            logits = runnable(**inputs).logits[0, before]
        return logits.to(self.device).float().log_softmax(-1)

    def write(self, prompts: Sequence[list[int]], stops: Collection[int], draws: Draws) -> list[list[int]]:
        """Continue each prompt by as many tokens as it has draws, or through the first of `stops`."""
        found: dict[int, list[int]] = {}
        for some in self.engine.write(list(map(Prompt, prompts)), stops, draws.uniforms.shape[1], draws):
            found |= {number: written.tokens for number, written in some.items()}
        return [found[number] for number in range(len(prompts))]

"""Let a model predict and write, on one process or many, and leave its mode and the random state as they were."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import LogitsProcessor, LogitsProcessorList

from trl_ext.core import (
    Tokenizer,
    failing_together,
    from_every_rank,
    is_main_process,
    transformers_class_of,
    untouched,
)
from trl_ext.memory import Batcher
from trl_ext.model import padded_on_the_left, plain_generation
from trl_ext.replay.samples import Passage, Sample

T = TypeVar("T")
_LIKELIEST = 32  # tokens whose probabilities are stored for a position
_DRAWN_FROM = 64
_SHARDED_ROWS = 16  # All ranks must make the same calls, so their batches can't follow the memory that each has free.
_PLACEHOLDER = re.compile(r"(image|video|audio|vision|boi|eoi)\w*_token_(id|index)")


class Draws(NamedTuple):
    """The chance in a sampled text. It is drawn beforehand, so a row's text doesn't depend on its batch."""

    uniforms: Tensor  # for each row and each new token. A row of zeros is written greedily.
    temperatures: Sequence[float] = ()  # of the first tokens. Later ones have 1.


@dataclass
class Predictor:
    model: nn.Module
    tokenizer: Tokenizer
    device: torch.device
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    memory_limit: int | None = None
    wrapper: nn.Module | None = None  # what runs the model, if that is sharded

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
        room = draws.uniforms.shape[1]

        def of_rows(span: slice, prefill_chunk_size: int | None) -> list[list[int]]:
            inputs = padded_on_the_left(prompts[span], pad=min(stops, default=0))
            width = inputs["input_ids"].shape[1]
            sampler = _Sampler(draws._replace(uniforms=draws.uniforms[span]), width, self._banned, len(self.tokenizer))
            written = self.model.generate(
                **{name: value.to(self.device) for name, value in inputs.items()},
                logits_processor=LogitsProcessorList([sampler]),
                max_new_tokens=room,
                eos_token_id=sorted(stops) or None,
                pad_token_id=min(stops, default=0),
                do_sample=False,
                use_cache=True,
                prefill_chunk_size=prefill_chunk_size,
                synced_gpus=self.wrapper is not None,
            )
            return [_through_a_stop(tokens, stops) for tokens in written[:, width:].tolist()]

        def of_all() -> list[list[int]]:
            with plain_generation(self.model):
                if self.wrapper is None:
                    parts = self._batcher.generating(list(map(len, prompts)), room, of_rows)
                else:
                    spans = (slice(start, start + _SHARDED_ROWS) for start in range(0, len(prompts), _SHARDED_ROWS))
                    parts = map(partial(of_rows, prefill_chunk_size=None), spans)
                return list(chain.from_iterable(parts))

        return self._agreed(of_all)

    @cached_property
    def _batcher(self) -> Batcher:
        return Batcher(self.model, self.memory_limit)

    @cached_property
    def _banned(self) -> list[int]:
        """A token that stands for an image can't be in a sequence that has none."""
        config = self.model.config.to_dict()
        return [id_ for name, id_ in config.items() if _PLACEHOLDER.fullmatch(name) and isinstance(id_, int)]


def _through_a_stop(tokens: list[int], stops: Collection[int]) -> list[int]:
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stops), None)]


class _Sampler(LogitsProcessor):
    """Leaves greedy decoding only the token that a row's draw picks among the likeliest."""

    def __init__(self, draws: Draws, width: int, banned: list[int], vocabulary: int) -> None:
        self.draws, self.width, self.banned, self.vocabulary = draws, width, banned, vocabulary

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        step, temperatures = input_ids.shape[1] - self.width, self.draws.temperatures
        known = scores[:, : self.vocabulary]  # an LM head may have rows that no token has
        known[:, [id_ for id_ in self.banned if id_ < known.shape[1]]] = -torch.inf
        logits, tokens = known.topk(min(_DRAWN_FROM, known.shape[1]))
        edges = (logits / (temperatures[step] if step < len(temperatures) else 1)).softmax(-1).cumsum(-1)
        picks = (edges[:, :-1] < self.draws.uniforms[:, step, None].to(edges.device)).sum(-1, keepdim=True)
        return scores.fill_(-torch.inf).scatter_(1, tokens.gather(1, picks), 0.0)

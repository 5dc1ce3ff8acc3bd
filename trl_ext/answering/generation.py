"""Write the answers of one batch with transformers' `generate` and its cache.

A prefix that all prompts share is computed once, and the padding follows it. Finished rows leave the batch.

    S S S . . a b | x y            S  the shared prefix, from the cache
    S S S c d e f | x y z w        .  padding
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import BatchFeature, Cache, LogitsProcessor, LogitsProcessorList, StoppingCriteriaList

from trl_ext.answering.shared_cache import cache_after, shared_prefix_attention
from trl_ext.core import ModelInputs, uses_tf32
from trl_ext.fold import rope_depends_on_length
from trl_ext.images import Placed, Vision, decoded_image

_DRAWN_FROM = 64
_LEAST_SAVED_TOKENS = 256  # by a shared prefix. Fewer don't pay for its pass, and for the probe.
_LEAST_ROWS_TO_DROP = 4
_PLACEHOLDER = re.compile(r"(image|video|audio|vision|boi|eoi)\w*_token_(id|index)")
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size")


class Prompt(NamedTuple):
    ids: list[int]
    images: Sequence[Placed] = ()


class Written(NamedTuple):
    tokens: list[int]  # through the stop token, if it came
    log_prob: float  # of all of them


class Draws(NamedTuple):
    """The chance in a sampled text. It is drawn beforehand, so a row's text doesn't depend on its batch."""

    uniforms: Tensor  # for each row and each new token. A row of zeros is written greedily.
    temperatures: Sequence[float] = ()  # of the first tokens. Later ones have 1.

    def of_rows(self, rows: Sequence[int] | Tensor) -> "Draws":
        return self._replace(uniforms=self.uniforms[rows])


class Job(NamedTuple):
    prompts: Sequence[Prompt]
    stops: Collection[int]
    room: int  # the most new tokens
    draws: Draws | None = None  # None is greedy
    prefill_chunk_size: int | None = None


@dataclass(eq=False)
class Generation:
    """Call it without gradients, under the run's autocast and `plain_generation`."""

    model: nn.Module
    device: torch.device
    vocabulary: int  # of the tokenizer
    vision: Vision | None = None
    is_sharded: bool = False
    _prefix: tuple[list[int], Cache] | None = None  # the last one, which the next batch most likely has too

    def write(self, job: Job) -> list[Written]:
        prompts = job.prompts
        if self.is_sharded or any(prompt.images for prompt in prompts):
            return self._write(job, shared=0, drops_rows=False)
        shared = min(shared_length(prompts), min(len(prompt.ids) for prompt in prompts) - 1)
        span = max(len(prompt.ids) for prompt in prompts) + job.room
        if shared * (len(prompts) - 1) < _LEAST_SAVED_TOKENS or span >= self._window or not self._shares_exactly:
            shared = 0
        return self._write(job, shared, drops_rows=len(prompts) >= 2 * _LEAST_ROWS_TO_DROP and self._drops_exactly)

    def forget_the_prefix(self) -> None:
        self._prefix = None

    def _write(
        self, job: Job, shared: int, drops_rows: bool, least_to_drop: int = _LEAST_ROWS_TO_DROP
    ) -> list[Written]:
        with shared_prefix_attention(self.model.config) if shared else nullcontext():
            return self._go_on(job, self._inputs(job, shared), least_to_drop if drops_rows else None)

    def _go_on(self, job: Job, inputs: ModelInputs, least_to_drop: int | None) -> list[Written]:
        rows, written = list(range(len(job.prompts))), [Written([], 0.0) for _ in job.prompts]
        stops, step = torch.tensor(sorted(job.stops), dtype=torch.long, device=self.device), 0
        while True:
            width = inputs["input_ids"].shape[1]
            picker = _Picker(job.draws and job.draws.of_rows(rows), step, self._banned, self.vocabulary)
            criteria = [_when_finished(max(len(rows) // 4, least_to_drop), stops, width)] if least_to_drop else []
            output = self._generate(
                inputs,
                job,
                max_new_tokens=job.room - step,
                logits_processor=LogitsProcessorList([picker]),
                stopping_criteria=StoppingCriteriaList(criteria),
            )
            new, log_probs = output.sequences[:, width:].tolist(), torch.stack(picker.log_probs, 1).tolist()
            for row, tokens, of_tokens in zip(rows, new, log_probs, strict=True):
                end = next((at + 1 for at, token in enumerate(tokens) if token in job.stops), len(tokens))
                written[row] = Written(written[row].tokens + tokens[:end], written[row].log_prob + sum(of_tokens[:end]))
            step += len(new[0])
            going_on = [at for at, row in enumerate(rows) if written[row].tokens[-1] not in job.stops]
            if not going_on or step >= job.room:
                return written
            rows, kept = [rows[at] for at in going_on], torch.tensor(going_on, device=self.device)
            output.cache.reorder_cache(kept)
            mask = nn.functional.pad(inputs["attention_mask"][kept], (0, len(new[0])), value=1)
            inputs = {"input_ids": output.sequences[kept], "attention_mask": mask, "cache": output.cache}

    def _inputs(self, job: Job, shared: int) -> ModelInputs:
        width, pad = max(len(prompt.ids) for prompt in job.prompts), min(job.stops, default=0)
        ids = torch.tensor([[*ids[:shared], *[pad] * (width - len(ids)), *ids[shared:]] for ids, _ in job.prompts])
        places, lengths = torch.arange(width), torch.tensor([[len(prompt.ids)] for prompt in job.prompts])
        inputs = {"input_ids": ids, "attention_mask": ((places < shared) | (places >= shared + width - lengths)).long()}
        inputs = dict(BatchFeature(inputs | image_inputs(self.vision, ids, job.prompts)).to(self.device))
        if shared:
            inputs["cache"] = cache_after(self._cache_of(job.prompts[0].ids[:shared], job), self.model.config)
        return inputs

    def _cache_of(self, prefix: list[int], job: Job) -> Cache:
        if not self._prefix or self._prefix[0] != prefix:
            self.forget_the_prefix()
            ids = torch.tensor([prefix], device=self.device)
            output = self._generate({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, job, max_new_tokens=1)
            self._prefix = prefix, output.cache
        return self._prefix[1]

    def _generate(self, inputs: ModelInputs, job: Job, **options: Any) -> Any:
        return self.model.generate(
            **inputs,
            **options,
            eos_token_id=sorted(job.stops) or None,
            pad_token_id=min(job.stops, default=0),
            do_sample=False,
            use_cache=True,
            prefill_chunk_size=job.prefill_chunk_size,
            return_dict_in_generate=True,
            synced_gpus=self.is_sharded,
        )

    @cached_property
    def _banned(self) -> list[int]:
        """A token that stands for an image can't be in a sampled sequence, which has none."""
        config = self.model.config.to_dict()
        return [id_ for name, id_ in config.items() if _PLACEHOLDER.fullmatch(name) and isinstance(id_, int)]

    # The probe

    @cached_property
    def _window(self) -> float:
        """Padding after the prefix would take up a part of a sliding window."""
        config = self.model.config.get_text_config().to_dict()
        return min([config[name] for name in _WINDOWS if isinstance(config.get(name), int)], default=torch.inf)

    @cached_property
    def _shares_exactly(self) -> bool:
        return not rope_depends_on_length(self.model) and self._is_exact(shared=4, drops_rows=False)

    @cached_property
    def _drops_exactly(self) -> bool:
        return self._is_exact(shared=0, drops_rows=True)

    @cached_property
    def _trial(self) -> tuple[Job, Tensor]:
        """Return a tiny job whose first row stops at once, and the logits of its last row's last token."""
        ids = torch.randint(10, 50, (3, 28), generator=torch.Generator().manual_seed(0)).tolist()
        prompts = [Prompt(ids[0][:4] + own[4:length]) for own, length in zip(ids, (28, 9, 6), strict=True)]
        [first] = self._write(Job(prompts[:1], (), 1), shared=0, drops_rows=False)[0].tokens
        # The last row takes the least likely token that a draw can pick, which is hardly ever that stop token.
        job = Job(prompts, [first], 2, Draws(torch.tensor([[0.0, 0.0], [1.0, 0.0], [1.0, 0.0]])))
        return job, self._last_logits(job, shared=0, drops_rows=False)

    def _last_logits(self, job: Job, *, shared: int, drops_rows: bool) -> Tensor:
        found: list[Tensor] = []
        with self.model.get_output_embeddings().register_forward_hook(lambda *call: found.append(call[2][-1, -1])):
            self._write(job, shared, drops_rows, least_to_drop=1)
        return found[-1].float() - found[-1].float().mean()

    def _is_exact(self, *, shared: int, drops_rows: bool) -> bool:
        try:
            job, expected = self._trial
            found = self._last_logits(job, shared=shared, drops_rows=drops_rows)
        except Exception:  # the model is recurrent, has a cache of its own, or keeps state for each row outside it
            return False
        is_rounded = torch.is_autocast_enabled(self.device.type) or uses_tf32(self.model, self.device)
        is_float32 = all(weight.dtype == torch.float32 for weight in self.model.parameters()) and not is_rounded
        return bool((found - expected).norm() <= (1e-3 if is_float32 else 0.1) * expected.norm())


def shared_length(prompts: Sequence[Prompt]) -> int:
    return len(commonprefix([prompt.ids for prompt in prompts]))


def image_inputs(vision: Vision | None, ids: Tensor, prompts: Sequence[Prompt]) -> ModelInputs:
    if not (vision and any(prompt.images for prompt in prompts)):
        return {}
    return vision.model_inputs(ids, [[decoded_image(image.file) for image in prompt.images] for prompt in prompts])


def _when_finished(rows: int, stops: Tensor, width: int) -> Callable[..., Tensor]:
    """End the call once that many rows have stopped, so that the others can go on without them."""

    def is_done(input_ids: Tensor, *_: object, **__: object) -> Tensor:
        return (torch.isin(input_ids[:, width:], stops).any(1).sum() >= rows).expand(len(input_ids))

    return is_done


class _Picker(LogitsProcessor):
    """Notes each token's log-probability. With draws, it leaves greedy decoding only the token that a draw picks."""

    def __init__(self, draws: Draws | None, first_step: int, banned: list[int], vocabulary: int) -> None:
        self.draws, self.first_step, self.banned, self.vocabulary = draws, first_step, banned, vocabulary
        self.log_probs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        step, total = self.first_step + len(self.log_probs), scores.logsumexp(-1)
        if self.draws is None:
            self.log_probs.append(scores.amax(-1) - total)
            return scores
        uniforms, temperatures = self.draws
        known = scores[:, : self.vocabulary]  # an LM head may have rows that no token has
        known[:, [id_ for id_ in self.banned if id_ < known.shape[1]]] = -torch.inf
        logits, tokens = known.topk(min(_DRAWN_FROM, known.shape[1]))
        edges = (logits / (temperatures[step] if step < len(temperatures) else 1)).softmax(-1).cumsum(-1)
        picks = (edges[:, :-1] < uniforms[:, step, None].to(edges.device)).sum(-1, keepdim=True)
        self.log_probs.append(logits.gather(1, picks)[:, 0] - total)
        return scores.fill_(-torch.inf).scatter_(1, tokens.gather(1, picks), 0.0)

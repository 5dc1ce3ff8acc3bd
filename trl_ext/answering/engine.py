"""Answer many prompts: in batches of like lengths that fit in memory, dealt to the ranks."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from trl_ext.answering.batches import ROWS_WITH_IMAGES, batches_of, scoring_batches
from trl_ext.answering.generation import Draws, Generation, Job, Prompt, Written, image_inputs
from trl_ext.core import IGNORE, ModelInputs, Tokenizer, failing_together, from_every_rank, rank_and_ranks, untouched
from trl_ext.fold import FoldOptions, Scorer, fast_adapters
from trl_ext.images import Vision
from trl_ext.memory import Batcher
from trl_ext.model import Capacity, plain_generation

T = TypeVar("T")
_SHARDED_ROWS = 16  # All ranks must make the same calls, so their batches can't follow the memory that each has free.
_BRANCHES = 256  # that are scored at a time


class BranchScore(NamedTuple):
    log_prob: float
    is_greedy: bool  # whether greedy decoding writes the branch


@dataclass(eq=False)
class Engine:
    """Every rank must make each call, and gets all results. The model's mode and the random state stay as they were."""

    model: nn.Module
    tokenizer: Tokenizer
    device: torch.device
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    memory_limit: int | None = None
    wrapper: nn.Module | None = None  # what runs the model, if that is sharded
    vision: Vision | None = None
    scorer: Scorer | None = None  # of the same model, if there is one already

    def write(
        self, prompts: Sequence[Prompt], stops: Collection[int], room: int, draws: Draws | None = None
    ) -> Iterator[dict[int, Written]]:
        """Continue each prompt through the first of `stops`, by at most `room` tokens.

        Yield some answers at a time, by their prompts' numbers. The batches don't depend on the prompts' order, nor on
        the number of ranks, so neither does the rounding.
        """
        generation, batcher = self._generation, self._batcher(prompts)
        positions = Capacity(self.model).positions or math.inf

        def of_batch(numbers: list[int]) -> list[Written]:
            batch = [prompts[number] for number in numbers]
            widths = [len(prompt.ids) for prompt in batch]
            own_room = int(min(room, positions - max(widths)))

            def of_rows(span: slice, prefill_chunk_size: int | None) -> list[Written]:
                own_draws = draws and draws.of_rows(numbers[span])
                return generation.write(Job(batch[span], stops, own_room, own_draws, prefill_chunk_size))

            with plain_generation(self.model):
                if self.wrapper is not None:
                    return of_rows(slice(None), None)
                return list(chain.from_iterable(batcher.generating(widths, own_room, of_rows)))

        self.require_fit(prompts, room)
        most_rows = None if self.wrapper is None else _SHARDED_ROWS
        batches = batches_of(prompts, self.device.type, most_rows, positions - room)
        try:
            yield from self._on_the_ranks(list(batches), of_batch)
        finally:
            generation.forget_the_prefix()  # the weights may change before the next call

    def require_fit(self, prompts: Sequence[Prompt], room: int) -> None:
        """Refuse an answer that can't keep to `memory_limit` by itself."""
        if prompts and self.wrapper is None and self.memory_limit:
            longest = max(len(prompt.ids) for prompt in prompts)
            room = int(min(room, (Capacity(self.model).positions or math.inf) - longest))
            with self._running(), plain_generation(self.model):
                self._batcher(prompts).require_answer(longest, room)

    def scores(
        self, prompts: Sequence[Prompt], branches: Sequence[Sequence[list[int]]]
    ) -> Iterator[dict[int, list[BranchScore]]]:
        """Score each prompt's branches. Prefix sharing computes a prompt once for all of them."""
        scorer, batcher = self._scorer_for(prompts), self._batcher(prompts)
        size = ROWS_WITH_IMAGES if batcher.has_images else _BRANCHES if self.wrapper is None else _SHARDED_ROWS

        def of_batch(numbers: list[int]) -> list[list[BranchScore]]:
            pairs = [(prompts[number], branch) for number in numbers for branch in branches[number]]

            def of_rows(span: slice) -> list[BranchScore]:
                found = scorer.score(self._collated(pairs[span]), self.wrapper)
                is_greedy = (found.is_top1 | ~found.has_label).all(1)
                return list(map(BranchScore, found.log_probs.sum(1).tolist(), is_greedy.tolist()))

            if self.wrapper is None:
                widths = [len(prompt.ids) + len(branch) for prompt, branch in pairs]
                parts = batcher.scoring(scorer, widths, size, of_rows, 0)
            else:
                parts = (of_rows(slice(start, start + size)) for start in range(0, len(pairs), size))
            scores = chain.from_iterable(parts)
            return [list(islice(scores, len(branches[number]))) for number in numbers]

        return self._on_the_ranks(list(scoring_batches(prompts, branches, self.device.type)), of_batch)

    def _collated(self, pairs: Sequence[tuple[Prompt, list[int]]]) -> ModelInputs:
        ids = [torch.tensor(prompt.ids + branch) for prompt, branch in pairs]
        labels = [torch.tensor([IGNORE] * len(prompt.ids) + branch) for prompt, branch in pairs]
        batch = {
            "input_ids": pad_sequence(ids, batch_first=True),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORE),
        }
        return batch | image_inputs(self.vision, batch["input_ids"], [prompt for prompt, _ in pairs])

    def _on_the_ranks(self, batches: list[list[int]], work: Callable[[list[int]], list[T]]) -> Iterator[dict[int, T]]:
        """Give each rank a batch at a time. The ranks of a sharded model all take the same."""
        rank, ranks = rank_and_ranks() if self.wrapper is None else (0, 1)
        for start in range(0, len(batches), ranks):
            own: dict[int, T] = {}
            with self._running():
                for numbers in batches[start + rank : start + rank + 1]:
                    own = dict(zip(numbers, work(numbers), strict=True))
            yield {number: result for part in from_every_rank(own)[:ranks] for number, result in part.items()}

    @contextmanager
    def _running(self) -> Iterator[None]:
        adapters = fast_adapters(self.model) if self.wrapper is None else nullcontext()
        with failing_together(), untouched(self.model, self.device), self.autocast(), adapters:
            yield

    def _batcher(self, prompts: Sequence[Prompt]) -> Batcher:
        batcher = self._batchers[any(prompt.images for prompt in prompts)]
        batcher.read_the_memory_again()
        return batcher

    @cached_property
    def _generation(self) -> Generation:
        return Generation(self.model, self.device, len(self.tokenizer), self.vision, self.wrapper is not None)

    @cached_property
    def _batchers(self) -> list[Batcher]:
        return [Batcher(self.model, self.memory_limit, has_images=has_images) for has_images in (False, True)]

    def _scorer_for(self, prompts: Sequence[Prompt]) -> Scorer:
        """Probe now, as all ranks take part in that."""
        self.scorer = scorer = self.scorer or Scorer(self.model, self.tokenizer, FoldOptions(autocast=self.autocast))
        if any(prompt.images for prompt in prompts):  # a batch with pixels shares no prefix
            scorer = Scorer(self.model, self.tokenizer, replace(scorer.options, share_prefixes=False))
        scorer.shares_across_batches(wrapper=self.wrapper)
        return scorer

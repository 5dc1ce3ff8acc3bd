"""Which prompts are answered together, and what that costs. It needs no model."""

import math
from collections.abc import Iterator, Sequence

from trl_ext.answering.generation import Prompt, shared_length
from trl_ext.fold import Splitter

ROWS_WITH_IMAGES = 8
_ROWS_ON_A_CPU, _ROWS_ON_A_GPU = 64, 256
_CACHED_TOKENS_OF_A_ROW = 1024  # a batch of longer prompts has fewer rows
_FREE_PADDING = 256  # tokens, which cost less than another batch would


def _by_length(prompts: Sequence[Prompt]) -> list[int]:
    return sorted(range(len(prompts)), key=lambda number: (len(prompts[number].ids), prompts[number].ids))


def batches_of(
    prompts: Sequence[Prompt], device_type: str, most_rows: int | None = None, widest: float = math.inf
) -> Iterator[list[int]]:
    """Take prompts by their length for as long as the padding is less than a quarter of what is computed.

    A prompt beyond `widest` has less room in the model's positions, which it must not take from shorter ones.
    """
    usual = _ROWS_ON_A_CPU if device_type == "cpu" else _ROWS_ON_A_GPU
    most_rows = ROWS_WITH_IMAGES if any(prompt.images for prompt in prompts) else most_rows or usual
    batch: list[int] = []
    shared = tokens = 0
    for number in _by_length(prompts):
        width, rows = len(prompts[number].ids), len(batch) + 1
        if batch:
            first = prompts[batch[0]]
            shared = min(shared, shared_length([first, prompts[number]]))
            is_full = rows > most_rows or rows * width > usual * _CACHED_TOKENS_OF_A_ROW
            is_uneven = len(batch) * width - tokens > rows * (width - shared) / 4 + _FREE_PADDING
            if is_full or is_uneven or width > max(widest, len(first.ids)):
                yield batch
                batch = []
        if not batch:
            shared, tokens = width, 0
        batch.append(number)
        tokens += width
    if batch:
        yield batch


def scoring_batches(
    prompts: Sequence[Prompt], branches: Sequence[Sequence[list[int]]], device_type: str
) -> Iterator[list[int]]:
    """Take prompts by their length until what they don't share saturates the device."""
    enough, tokens = Splitter.on(device_type, has_recurrence=False).enough, 0
    batch: list[int] = []
    for number in _by_length(prompts):
        prompt = prompts[number]
        shared = shared_length([prompts[batch[0]], prompt]) if batch and not prompt.images else 0
        tokens += (len(prompt.ids) - shared) * bool(batch) + sum(map(len, branches[number]))
        batch.append(number)
        if tokens >= max(enough, 2 * shared):
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def cost_of(prompts: Sequence[Prompt], answer_tokens: Sequence[int], device_type: str, ranks: int) -> float:
    """Estimate the time that answers of these lengths take, in tokens of one rank's forward pass."""
    of_a_pass, costs = Splitter.on(device_type, has_recurrence=False).overhead, []
    for numbers in batches_of(prompts, device_type):
        batch, lengths = [prompts[number] for number in numbers], [answer_tokens[number] for number in numbers]
        shared = 0 if any(prompt.images for prompt in batch) else shared_length(batch)
        costs.append(shared + len(batch) * (len(batch[-1].ids) - shared) + sum(lengths) + of_a_pass * max(lengths))
    return sum(max(costs[start : start + ranks]) for start in range(0, len(costs), ranks))

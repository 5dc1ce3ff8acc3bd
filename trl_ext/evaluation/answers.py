"""What a model writes when it is given the prompts of held-out examples."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import BatchFeature, PreTrainedModel

from trl_ext.core import IGNORE, IMAGES, Tokenizer
from trl_ext.images import Placed, Vision, decoded_image, placed_in
from trl_ext.memory import Batcher
from trl_ext.model import Capacity, padded_on_the_left, plain_generation
from trl_ext.render import CallForm


class Question(NamedTuple):
    row: str
    turn: int  # counts the row's trained turns
    prompt: list[int]
    reference: list[int]
    images: Sequence[Placed] = ()  # in the prompt
    asked: str = ""  # the last thing that the user or a tool says in the prompt

    def prompt_as_text(self, tokenizer: Tokenizer) -> str:
        edges = [0, *(edge for image in self.images for edge in (image.span.start, image.span.stop)), len(self.prompt)]
        texts = [tokenizer.decode(self.prompt[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
        names = [f"[image {Path(image.file.path).name}]" for image in self.images]
        return "".join(text + name for text, name in zip(texts, [*names, ""], strict=True))


class Answer(NamedTuple):
    row: str
    turn: int
    prompt: str
    reference: str
    text: str
    stops: bool
    is_exact: bool
    expected_tool: str | None
    tool: str | None  # that a well-formed call names
    has_right_arguments: bool
    prompt_tokens: int
    room: int  # the most tokens that it could have had
    question: str  # the end of the prompt, without the template

    @property
    def is_right(self) -> bool:
        return self.is_exact or (self.stops and self.has_right_arguments)


def questions_in(
    examples: Dataset, rows: list[str], stop_ids: Collection[int], count: int, seed: int
) -> list[Question]:
    """Sample the trained turns that have a prompt and end in a stop token."""
    found: list[Question] = []
    by_row: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        by_row[row].append(index)
    for row in np.random.default_rng(seed).permutation(list(by_row)).tolist():
        if len(found) >= count:
            break
        turns = []
        for example in examples.select(by_row[row]):
            ids, is_trained = example["input_ids"], np.array(example["labels"]) != IGNORE
            edges = np.flatnonzero(np.diff(is_trained, prepend=False, append=False)).reshape(-1, 2)
            images = placed_in(enumerate(example.get(IMAGES, ())))
            turns += [
                (ids[:a], ids[a:b], [image for image in images if image.start < a])
                for a, b in edges
                if a and ids[b - 1] in stop_ids
            ]
        found += [Question(row, turn, *sides) for turn, sides in enumerate(turns)]
    return found[:count]


@torch.no_grad()
def answer(
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    questions: list[Question],
    stop_ids: Collection[int],
    calls: CallForm | None,
    batch_size: int,
    max_new_tokens: int | None,
    longest: int = 1024,
    vision: Vision | None = None,
    memory_limit: int | None = None,
) -> list[Answer]:
    """Answer greedily. Without `max_new_tokens`, there is room for twice the batch's longest reference plus 32.

    A batch that doesn't fit in memory is computed in parts, each with the room of the whole.
    """
    positions = Capacity(model).positions or math.inf
    batches = [questions[start : start + batch_size] for start in range(0, len(questions), batch_size)]
    widths, rooms = [[len(question.prompt) for question in batch] for batch in batches], []
    for batch, own in zip(batches, widths, strict=True):
        room = max_new_tokens or min(longest, 32 + 2 * max(len(question.reference) for question in batch))
        rooms.append(int(min(room, positions - max(own))))
    batcher = Batcher(model.eval(), memory_limit, has_images=bool(vision))
    answers = []
    with plain_generation(model):
        if questions:
            batcher.require_answer(max(map(max, widths)), max(rooms))
        for batch, own, room in zip(tqdm(batches, "Answering", delay=1), widths, rooms, strict=True):
            parts = batcher.generating(own, room, partial(_write, model, batch, stop_ids, room, vision))
            for question, tokens in zip(batch, chain.from_iterable(parts), strict=True):
                answers.append(_judged(question, tokens, room, tokenizer, stop_ids, calls))
    return answers


def _write(
    model: PreTrainedModel,
    questions: list[Question],
    stop_ids: Collection[int],
    room: int,
    vision: Vision | None,
    span: slice,
    prefill_chunk_size: int | None,
) -> list[list[int]]:
    batch, pad = questions[span], min(stop_ids, default=0)
    inputs = padded_on_the_left([question.prompt for question in batch], pad)
    ids, width = inputs["input_ids"], inputs["input_ids"].shape[1]
    if vision:
        inputs |= vision.model_inputs(ids, [[decoded_image(image.file) for image in each.images] for each in batch])
    written = model.generate(
        **BatchFeature(inputs).to(model.device),
        max_new_tokens=room,
        eos_token_id=sorted(stop_ids),
        pad_token_id=pad,
        do_sample=False,
        use_cache=True,
        prefill_chunk_size=prefill_chunk_size,
    )
    return written[:, width:].tolist()


def _judged(
    question: Question,
    tokens: list[int],
    room: int,
    tokenizer: Tokenizer,
    stop_ids: Collection[int],
    calls: CallForm | None,
) -> Answer:
    end = next((at for at, token in enumerate(tokens) if token in stop_ids), None)
    text, reference = tokenizer.decode(tokens[:end]), tokenizer.decode(question.reference[:-1])
    expected, made = (calls.call_in(said) if calls else None for said in (reference, text))
    are_right = bool(calls and made and calls.split(text)[1] == calls.split(reference)[1])
    call = (expected and expected[0], made and made[0], are_right)
    stops = end is not None
    is_exact = stops and text.strip() == reference.strip()
    prompt = question.prompt_as_text(tokenizer)
    sizes = (len(question.prompt), room)
    return Answer(question.row, question.turn, prompt, reference, text, stops, is_exact, *call, *sizes, question.asked)

"""What a model writes when it is given the prompts of held-out examples."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from trl_ext.core import IGNORE, Tokenizer
from trl_ext.model import Capacity
from trl_ext.render import CallForm

_LONGEST_ANSWER = 1024


class Question(NamedTuple):
    row: str
    prompt: list[int]
    reference: list[int]


class Answer(NamedTuple):
    row: str
    prompt: str
    reference: str
    text: str
    stops: bool
    is_exact: bool
    expected_tool: str | None
    tool: str | None  # that a well-formed call names


def questions_in(
    examples: Dataset, rows: list[str], stop_ids: Collection[int], count: int, seed: int
) -> list[Question]:
    """Sample the trained turns that have a prompt and end in a stop token."""
    found: list[Question] = []
    for index in np.random.default_rng(seed).permutation(len(examples)).tolist():
        if len(found) >= count:
            break
        ids, is_trained = examples[index]["input_ids"], np.array(examples[index]["labels"]) != IGNORE
        edges = np.flatnonzero(np.diff(is_trained, prepend=False, append=False)).reshape(-1, 2)
        found += [Question(rows[index], ids[:a], ids[a:b]) for a, b in edges if a and ids[b - 1] in stop_ids]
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
) -> list[Answer]:
    """Answer greedily. Without `max_new_tokens`, there is room for twice the batch's longest reference plus 32."""
    answers, pad = [], min(stop_ids, default=0)
    positions = Capacity(model).positions or math.inf
    for start in tqdm(range(0, len(questions), batch_size), "Answering", delay=1):
        batch = questions[start : start + batch_size]
        width = max(len(question.prompt) for question in batch)
        room = max_new_tokens or min(_LONGEST_ANSWER, 32 + 2 * max(len(question.reference) for question in batch))
        ids = torch.tensor([[pad] * (width - len(question.prompt)) + question.prompt for question in batch])
        mask = torch.arange(width) >= torch.tensor([[width - len(question.prompt)] for question in batch])
        written = model.eval().generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.long().to(model.device),
            max_new_tokens=int(min(room, positions - width)),
            eos_token_id=sorted(stop_ids),
            pad_token_id=pad,
            do_sample=False,
            use_cache=True,
        )
        for question, tokens in zip(batch, written[:, width:].tolist(), strict=True):
            end = next((at for at, token in enumerate(tokens) if token in stop_ids), None)
            text, reference = tokenizer.decode(tokens[:end]), tokenizer.decode(question.reference[:-1])
            tools = [calls.tool_named(said) if calls else None for said in (reference, text)]
            stops = end is not None
            is_exact = stops and text.strip() == reference.strip()
            answers.append(
                Answer(question.row, tokenizer.decode(question.prompt), reference, text, stops, is_exact, *tools)
            )
    return answers

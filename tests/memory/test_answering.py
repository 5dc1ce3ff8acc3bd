"""Answers under a memory limit, against the allocator's count and the answers of one whole batch."""

import numpy as np
import pytest
import torch
from peaks import peak_bytes
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext.answering import Engine, Prompt
from trl_ext.errors import ModelError

IDS = np.random.default_rng(0).integers(10, 250, (4, 400)).tolist()
PROMPTS = [Prompt(ids[9 * n :]) for n, ids in enumerate(IDS)]


@pytest.fixture(autouse=True)
def nothing_in_use(monkeypatch):
    """What else the process holds varies by more than these tests take."""
    monkeypatch.setattr("trl_ext.memory.batching.used_and_free", lambda _: (0, 1 << 40))


def answers(model, limit=None, prompts=PROMPTS, room=4):
    parts = Engine(model, chatml_tokenizer(), model.device, memory_limit=limit).write(prompts, [1], room)
    return sorted((number, written.tokens) for part in parts for number, written in part.items())


def built(architecture="llama", **sizes):
    return tiny_model(chatml_tokenizer(), architecture, initializer_range=0.2, **sizes)


@pytest.mark.parametrize(
    ("architecture", "share"),
    [("llama", 0.15), ("mamba", 0.4)],  # Less than one row's share takes chunks. Mamba has none.
)
def test_answers_in_a_part_of_the_memory_are_those_of_the_whole_batch(architecture, share):
    model, whole, limited = built(architecture, intermediate_size=1024), [], []
    limit = int(share * peak_bytes(lambda: whole.extend(answers(model))))
    assert peak_bytes(lambda: limited.extend(answers(model, limit))) <= limit
    assert limited == whole and len({tuple(tokens) for _, tokens in whole}) > 1


def test_a_prompt_whose_chunks_would_change_the_answer_is_refused_instead():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model = built(intermediate_size=1024, rope_parameters=rope, max_position_embeddings=64)
    with pytest.raises(ModelError, match="4 tokens to a prompt of 400 needs.*memory_limit="):
        answers(model, int(0.15 * peak_bytes(lambda: answers(model))))


def test_a_bfloat16_head_is_not_copied_for_each_row():
    model = built(vocab_size=20_000, hidden_size=256).bfloat16().requires_grad_(False)
    short = [Prompt(prompt.ids[:9]) for prompt in PROMPTS]
    assert peak_bytes(lambda: answers(model, None, short, 1)) < model.lm_head.weight.nbytes


def test_a_batch_that_runs_out_of_memory_is_halved():
    def fail(_, args):
        if len(args[0]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    whole = answers(model := built())
    model.get_input_embeddings().register_forward_pre_hook(fail)
    assert answers(model) == whole


def test_prompts_that_share_a_prefix_keep_to_the_limit_too():
    model, prompts = (
        built(intermediate_size=1024),
        [Prompt(IDS[0][:300] + ids[: 40 + n]) for n, ids in enumerate(IDS * 3)],
    )
    whole, limited = [], []
    limit = peak_bytes(lambda: whole.extend(answers(model, None, prompts))) // 2
    assert peak_bytes(lambda: limited.extend(answers(model, limit, prompts))) <= limit and limited == whole

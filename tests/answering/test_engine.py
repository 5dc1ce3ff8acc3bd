"""The engine's answers and scores are those of the model on one prompt at a time, without a cache."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext.answering import Engine, Prompt
from trl_ext.answering.batches import batches_of

DRAW = random.Random(0)
PREFIX = DRAW.choices(range(10, 250), k=60)
PROMPTS = [
    Prompt(PREFIX + DRAW.choices(range(10, 250), k=length)) for length in (0, 1, 2, 2, 3, 5, 8, 8, 9, 13, 14, 20)
]
STOPS, ROOM = range(10, 70), 6
# Each with whether its prefix can be shared.
MODELS = {
    "llama": ("llama", {}, True),
    "eager": ("llama", {"attn_implementation": "eager"}, True),
    "learned positions": ("gpt2", {}, True),
    "experts": ("qwen3_moe", {}, True),
    "wide window": ("mistral", {"sliding_window": 200}, True),
    "narrow window": ("mistral", {"sliding_window": 48}, False),
    "hybrid": ("qwen3_5_text", {}, False),
    "mamba": ("mamba", {}, False),
}


def built(name="llama"):
    architecture, options, _ = MODELS[name]
    return tiny_model(chatml_tokenizer(), architecture, initializer_range=0.3, **options).eval()


def engine_of(model):
    return Engine(model, chatml_tokenizer(), model.device)


def in_order(parts):
    return [result for _, result in sorted(pair for part in parts for pair in part.items())]


@torch.no_grad()
def next_log_probs(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def alone(model, prompt):
    tokens, total = [], 0
    while len(tokens) < ROOM and not (tokens and tokens[-1] in STOPS):
        log_prob, token = next_log_probs(model, prompt.ids + tokens)[-1].max(0)
        tokens, total = [*tokens, int(token)], total + float(log_prob)
    return tokens, pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_answers_are_each_prompts_own_and_a_prefix_is_computed_once_where_that_is_exact(name):
    engine, shapes = engine_of(model := built(name)), []
    expected = [alone(model, prompt) for prompt in PROMPTS]
    assert in_order(engine.write(PROMPTS, STOPS, ROOM)) == expected
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
        assert in_order(engine.write(PROMPTS[::-1], STOPS, ROOM)) == expected[::-1]
    assert (sum(shape.numel() for shape in shapes) < len(PROMPTS) * len(PREFIX)) == MODELS[name][2]
    if name in ("llama", "hybrid"):
        assert shapes[-1][0] < len(PROMPTS), "finished rows leave the batch"


def test_an_engine_follows_the_weights_and_leaves_the_mode_and_the_random_state():
    model = get_peft_model(built(), LoraConfig(target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False))
    engine, state = engine_of(model.train()), torch.get_rng_state()
    first = in_order(engine.write(PROMPTS, STOPS, ROOM))
    assert model.training and torch.equal(state, torch.get_rng_state()) and model.config._attn_implementation == "sdpa"
    for name, weight in model.named_parameters():
        weight.data *= 2 if "lora_B" in name else 1
    assert first != in_order(engine.write(PROMPTS, STOPS, ROOM)) == [alone(model.eval(), each) for each in PROMPTS]


def test_a_prompt_near_the_last_position_takes_no_room_from_the_others():
    model = tiny_model(chatml_tokenizer(), "gpt2", max_position_embeddings=24)
    written = in_order(engine_of(model).write([Prompt(PREFIX[:22]), Prompt(PREFIX[:10])], (), 6))
    assert [len(each.tokens) for each in written] == [2, 6]


@pytest.mark.parametrize("name", ["llama", "eager", "hybrid"])
def test_a_branchs_score_is_its_log_probability_after_the_prompt(name):
    model, prompts = built(name), PROMPTS[3:6]
    branches = [[11, 12, 1], [11, 13, 14, 1], [1], alone(model, prompts[0])[0]]
    found = in_order(engine_of(model).scores(prompts, [branches] * 3))
    for prompt, scores in zip(prompts, found, strict=True):
        for branch, score in zip(branches, scores, strict=True):
            log_probs = next_log_probs(model, prompt.ids + branch)[len(prompt.ids) - 1 : -1]
            assert score.log_prob == pytest.approx(float(log_probs[range(len(branch)), branch].sum()), abs=1e-3)
            assert score.is_greedy == (log_probs.argmax(1).tolist() == branch)
    assert found[0][-1].is_greedy


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 900)), max_size=150), st.randoms())
def test_each_prompt_is_in_one_batch_whatever_their_order(shapes, draw):
    prompts = [Prompt([first] * length) for first, length in shapes]
    shuffled = draw.sample(prompts, len(prompts))
    batches, others = (list(batches_of(each, "cpu")) for each in (prompts, shuffled))
    assert sorted(sum(batches, [])) == list(range(len(prompts))) and all(len(batch) <= 64 for batch in batches)
    assert [[prompts[n] for n in batch] for batch in batches] == [[shuffled[n] for n in batch] for batch in others]

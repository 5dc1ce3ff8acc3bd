"""Evaluating must not change training.

On a CPU with avx512_bf16, a forward pass in eval mode makes bitsandbytes repack its 4-bit weights for good, for a kernel
that has no backward pass. These tests tell it that the CPU has that instruction set, or hasn't, so they run anywhere.
"""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from folds import SGD
from helpers import dataset, numbered_chats, write_jsonl
from safetensors.torch import load_file
from saved_runs import build, lora, save_base
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed

from trl_ext import evaluate
from trl_ext.cli import main

ROWS, EVAL_ROWS = numbered_chats(8), numbered_chats(12)[8:]
STEPS = SGD | {"use_cpu": True}
EVERY_STEP = {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 1}


@pytest.fixture(autouse=True)
def base(in_a_folder_of_its_own):
    """Repacking needs a multiple of 32 output features, and of 64 input features."""
    save_base(hidden_size=64, head_dim=16)


@contextmanager
def cpu(*, has_avx512_bf16):
    with patch("bitsandbytes.nn.modules.has_avx512bf16", lambda: has_avx512_bf16):
        yield


def nf4():
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


def loaded_base():
    return AutoModelForCausalLM.from_pretrained("base", quantization_config=nf4(), device_map="cpu")


def by_name(folder, *, evaluates):
    return through_the_trainer("base", folder, evaluates, quantization_config=nf4())


def loaded(folder, *, evaluates):
    return through_the_trainer(loaded_base(), folder, evaluates)


def through_the_trainer(model, folder, evaluates, **given):
    set_seed(0)
    options = STEPS | (EVERY_STEP if evaluates else {})
    trainer = build(model, lora(), ROWS, given | {"eval_dataset": dataset(EVAL_ROWS)}, output_dir=folder, **options)
    if evaluates:
        trainer.evaluate()
    trainer.train()
    trainer.save_model()
    return load_file(f"{folder}/adapter_model.safetensors")


def through_the_command(folder, *, evaluates):
    """It scores the model before training in any case."""
    options = STEPS | {"load_in_4bit": True, "lora_dropout": 0, "save_strategy": "no", "output_dir": folder}
    if evaluates:
        options |= EVERY_STEP | {"eval_dataset_name": write_jsonl("eval.jsonl", EVAL_ROWS)}
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert main(["train", "base", write_jsonl("rows.jsonl", ROWS), *flags]) == 0
    return load_file(f"{folder}/adapter_model.safetensors")


@pytest.mark.parametrize("has_avx512_bf16", [True, False])
def test_the_forced_flag_decides_whether_bitsandbytes_repacks_these_weights(has_avx512_bf16):
    with cpu(has_avx512_bf16=has_avx512_bf16), torch.no_grad():
        model = loaded_base().eval()
        model(torch.arange(20, 60)[None])
    states = [weight.quant_state for weight in model.parameters() if hasattr(weight, "quant_state")]
    assert [getattr(state, "packing_format_for_cpu", False) for state in states] == [has_avx512_bf16] * 14


@pytest.mark.parametrize("train", [by_name, loaded, through_the_command])
def test_qlora_takes_the_same_steps_with_and_without_evaluation(train):
    with cpu(has_avx512_bf16=False):
        expected = train("expected", evaluates=False)
    assert min(weight.abs().max() for name, weight in expected.items() if "lora_B" in name) > 1e-4  # they begin at 0
    with cpu(has_avx512_bf16=True):
        torch.testing.assert_close(train("evaluated", evaluates=True), expected, rtol=0, atol=1e-6)
        torch.testing.assert_close(train("not-evaluated", evaluates=False), expected, rtol=0, atol=1e-6)


def test_a_qlora_run_evaluates_to_the_same_loss_on_either_cpu():
    with cpu(has_avx512_bf16=False):
        by_name("out", evaluates=False)
        expected = evaluate("out", dataset(EVAL_ROWS), samples=0).eval_loss
    with cpu(has_avx512_bf16=True):
        assert evaluate("out", dataset(EVAL_ROWS), samples=0).eval_loss == pytest.approx(expected, abs=1e-6)


def test_a_base_that_the_user_has_run_already_is_trained_as_a_fresh_one():
    """bitsandbytes has rounded its scales to bfloat16 by then, so the step is only close."""
    with cpu(has_avx512_bf16=False):
        expected = loaded("expected", evaluates=False)
    with cpu(has_avx512_bf16=True):
        model = loaded_base().eval()
        model.generate(torch.arange(20, 60)[None], max_new_tokens=1)
        found = through_the_trainer(model, "tried", False)
    moved = [torch.cat([w.flatten() for name, w in each.items() if "lora_B" in name]) for each in (expected, found)]
    assert (moved[0] - moved[1]).norm() < 0.02 * moved[0].norm()

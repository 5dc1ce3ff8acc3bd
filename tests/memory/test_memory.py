"""The memory plan and its forecast, against what the allocator counts."""

import json

import numpy as np
import pytest
import torch
import trl
from folds import ON_GPU, adapter, assert_same_steps, model, run
from helpers import config, numbered_chats, trainer, write_jsonl
from peaks import peak_bytes, room_of
from transformers import AutoConfig
from vocabularies import chatml_tokenizer

from trl_ext import SFTTrainer
from trl_ext.cli import main
from trl_ext.errors import ModelError
from trl_ext.fold import LEVELS, FoldOptions, Scorer
from trl_ext.memory import Budget, ModelShape
from trl_ext.memory.device import optimizer_ratio
from trl_ext.memory.trace import Tracer
from trl_ext.training.step import OptimizerStep

HERE = {"use_cpu": not ON_GPU, "bf16": False, "max_steps": 1, "max_length": None}


def random_rows(count, length, prefix=0):
    ids = np.random.default_rng(0).integers(10, 250, (count, prefix + length))
    ids[:, :prefix] = ids[0, :prefix]
    return [{"input_ids": row, "labels": row} for row in ids.tolist()]


def test_24_rows_train_within_half_of_stocks_peak():
    rows, options = random_rows(24, 200), {"per_device_train_batch_size": 24}
    stock = run(trl.SFTTrainer, model(), rows, **options)
    limit = peak_bytes(stock.trainer.train, ON_GPU) // 2
    ours = run(SFTTrainer, model(), rows, **options).trainer
    with room_of(ours, limit):
        assert peak_bytes(ours.train, ON_GPU) <= limit
        assert_same_steps(run(SFTTrainer, model(), rows, memory_limit=ours.args.memory_limit, **options), stock)


@pytest.mark.parametrize("name", ["llama", "hybrid", "experts"])
@pytest.mark.parametrize("share", [0.7, 0.45])
def test_a_row_that_does_not_fit_as_it_is_stays_within_the_limit(name, share):
    def one():
        return trainer(random_rows(1, 900), model=model(name, **{"num_hidden_layers": 4} | layers), **HERE)

    layers = {"layer_types": ["conv", "full_attention"] * 2} if name == "hybrid" else {}
    limit, limited = int(share * peak_bytes(one().train, ON_GPU)), one()
    with room_of(limited, limit):
        assert peak_bytes(limited.train, ON_GPU) <= limit


@pytest.mark.parametrize("resumes", [False, True])
def test_the_trial_of_the_largest_micro_batch_has_its_size_and_takes_no_more_than_planned(resumes, monkeypatch):
    def measured(self, plan, *args, **kwargs):
        with self.scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0].numel())):
            peak = peak_bytes(lambda: trial(self, plan, *args, **kwargs), ON_GPU)
        shares.append(
            peak
            / (
                plan.activations(plan.levels[0]).peak(600, plan.budget.gradients)
                + plan.budget.optimizer * (not resumes)
            )
        )

    def one(**options):
        options |= {"optim": "adamw_torch", "memory_limit": "6GiB", "per_device_train_batch_size": 100}
        run(SFTTrainer, model(hidden_size=256, intermediate_size=1024), random_rows(100, 10), **options)

    trial, seen, shares = OptimizerStep.try_the_largest, [], []
    monkeypatch.setattr(Budget, "capacity", lambda *_: 600)
    one(save_strategy="steps", save_steps=1)
    monkeypatch.setattr(OptimizerStep, "try_the_largest", measured)
    one(resume="out/checkpoint-1" if resumes else None)
    assert sum(seen) > 480 and 0.7 < shares[0] < 1.05


def test_eager_attention_is_planned_with_its_square():
    def one():
        built = model()
        built.set_attn_implementation("eager")
        return trainer(random_rows(2, 1000), model=built, per_device_train_batch_size=2, **HERE)

    peak, tight, roomy = peak_bytes(one().train, ON_GPU), one(), one()
    with room_of(tight, int(0.9 * peak)), pytest.raises(ModelError, match="lower the batch size"):
        tight.train()
    with room_of(roomy, int(1.3 * peak)):
        assert roomy.train().global_step == 1


def test_a_row_that_cannot_fit_is_refused_with_a_length_that_does():
    built = trainer(random_rows(1, 3000), model=model(hidden_size=256), **HERE)
    with room_of(built, 24 << 20), pytest.raises(ModelError, match=r"3,000 tokens.*needs.*max_length=(\d+)") as refusal:
        built.train()
    assert built.state.global_step == 0
    fitting = trainer(
        random_rows(1, int(str(refusal.value).split("max_length=")[1].split()[0])), model=model(hidden_size=256), **HERE
    )
    with room_of(fitting, 24 << 20):
        assert peak_bytes(fitting.train, ON_GPU) <= 24 << 20


def test_the_optimizers_state_counts_against_the_limit():
    """Beside the weights, SGD needs their size once, for the gradients. AdamW needs it three times."""

    def train(optim, times_the_weights):
        wide = model(hidden_size=256, intermediate_size=4096)
        built = trainer(random_rows(1, 9), model=wide, optim=optim, **HERE)
        with room_of(built, int(times_the_weights * 4 * wide.num_parameters())):
            return built.train().global_step

    assert train("sgd", 2.5) == train("adamw_torch", 4.5) == 1
    with pytest.raises(ModelError, match="needs.*optimizer"):
        train("adamw_torch", 2.5)


def test_long_rows_after_a_long_prefix_take_no_more_than_in_stock():
    rows, options = random_rows(4, 700, 900), {"per_device_train_batch_size": 4, "max_length": None}
    ours, stock = (run(kind, model(num_hidden_layers=2), rows, **options) for kind in (SFTTrainer, trl.SFTTrainer))
    assert peak_bytes(ours.trainer.train, ON_GPU) <= peak_bytes(stock.trainer.train, ON_GPU)


def test_training_token_rows_copies_no_table():
    def peak(**options):
        built = run(SFTTrainer, model(vocab_size=50_000), random_rows(1, 9), adapter("lora", **options)).trainer
        batch = built.data_collator([built.train_dataset[0]])
        return peak_bytes(lambda: built._step.score(built.model, [batch], [torch.ones(1, 8)]), ON_GPU)

    assert peak(trainable_token_indices=[11, 12]) - peak() < 0.1 * 50_000 * 32 * 4


@pytest.mark.parametrize("level", [LEVELS[0], LEVELS[2], LEVELS[-1]], ids=str)
@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_weightless_model_that_skips_repeated_layers_measures_as_the_real_one(name, level):
    kinds = {"layer_types": ["conv", "conv", "full_attention"] * 4} if name == "hybrid" else {}
    real = model(name, num_hidden_layers=12, **kinds)
    weightless = ModelShape.of(real).on_meta_device(torch.float32)
    for each in (real, weightless):
        each.activation_checkpointing_enable()
    exact = Tracer(Scorer(real, chatml_tokenizer()))
    fake = Tracer(Scorer.without_weights(weightless, chatml_tokenizer(), FoldOptions(device=torch.device("cpu"))))
    exact.scorer.probe(packed=False)
    peak, flops = fake.activations(level, "cpu").peak(5000, 0), fake.flops(level, 64, 0.5)
    assert fake.stages.stand_ins
    assert peak == pytest.approx(exact.activations(level, "cpu").peak(5000, 0), rel=0.03)
    assert flops == pytest.approx(exact.flops(level, 64, 0.5), rel=0.01)


@pytest.fixture
def forecast(capsys):
    """Runs `check` for a model of Qwen2.5-7B's shape, of which there are no weights."""
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    AutoConfig.for_model("llama", **sizes, num_hidden_layers=28, vocab_size=152_064).save_pretrained("7b")
    chatml_tokenizer().save_pretrained("7b")
    write_jsonl("data.jsonl", numbered_chats(20))

    def check(flags):
        common = (
            "check --model_name_or_path 7b --dataset_name data.jsonl --memory_limit 24GiB --bf16 true --dtype bfloat16"
        )
        return main(f"{common} --json {flags}".split()), json.loads(capsys.readouterr().out)["memory"]

    return check


def test_check_refuses_full_tuning_of_7b_on_24_gib_and_says_what_fits(forecast):
    status, memory = forecast("")
    assert (status, memory["fits"]) == (1, False) and "FSDP or ZeRO-3 over" in memory["would_fit"][-1]
    sizes = [memory[f"{part}_bytes"] / 7.6156e9 for part in ("weights", "gradients", "optimizer")]
    assert sizes == pytest.approx([4, 4, 8], rel=0.001)
    assert memory["peak_bytes"] > (4 + 4 + 8) * 7.6156e9
    status, memory = forecast(memory["would_fit"][0].partition("(")[0])
    assert (status, memory["fits"]) == (0, True) and 15e9 < memory["peak_bytes"] < 24 << 30
    assert memory["hours"] == pytest.approx(memory["flops"] / 100e12 / 3600)


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, (True, False)), (False, (False, True))])
def test_a_card_without_bfloat16_defaults_to_float16(monkeypatch, has_bfloat16, expected):
    chosen = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    monkeypatch.setattr(trl.SFTConfig, "__post_init__", lambda self: chosen.append((self.bf16 is not False, self.fp16)))
    config()
    assert chosen == [expected]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_experts_are_forecast_in_any_precision(dtype, forecast):
    model("experts").config.save_pretrained("7b")
    status, memory = forecast(f"--dtype {dtype} --bf16 false")
    assert status == 0 and memory["activations_bytes"] > 0 and memory["flops"] > 0


def test_a_paged_optimizers_state_counts_only_under_a_limit():
    assert [optimizer_ratio(config(optim="paged_adamw_8bit", memory_limit=limit)) for limit in (None, "8GiB")] == [
        0,
        0.5,
    ]

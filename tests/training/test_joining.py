"""Where TRL's step is taken, `join_batches` makes few forward passes of an optimizer step's batches."""

import folds
import pytest
import torch
import trl
from folds import adapter, assert_same_steps, model, stock
from helpers import numbered_chats
from saved_runs import save_base
from steps_on_two_ranks import with_images

import trl_ext
from trl_ext import SFTTrainer
from trl_ext.memory import Budget

ONE_ROW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "join_batches": True}


@pytest.mark.parametrize("method", ["full", "lora"])
def test_with_a_router_loss_the_step_is_stocks_at_the_same_coefficient(method):
    runs = [
        folds.run(kind, model("experts", router_aux_loss_coef=0.5), given=adapter(method), **options)
        for kind, options in ((SFTTrainer, ONE_ROW), (trl.SFTTrainer, {}))
    ]
    assert_same_steps(*runs)
    assert len(runs[0].tokens) == 2 and runs[0].losses[0] > stock("experts", method).losses[0] + 0.4


def test_a_model_that_fails_the_probe_gets_micro_batches_as_large_as_fit(monkeypatch):
    built = model()

    def spoil_a_prefix_tree(_, args, output):
        return output + (len(output) == 1 and not built.training)

    built.model.layers[0].mlp.register_forward_hook(spoil_a_prefix_tree)
    monkeypatch.setattr(Budget, "capacity", lambda *_: 160)
    run = folds.run(SFTTrainer, built, **ONE_ROW)
    assert any("Prefix sharing is off" in warning for warning in run.warnings)
    assert 2 < len(run.tokens) <= 6 and max(run.tokens) <= 120
    assert_same_steps(run, stock())


def test_rows_with_images_are_joined_too(monkeypatch):
    passes, step = [], trl.SFTTrainer.training_step
    monkeypatch.setattr(
        trl.SFTTrainer, "training_step", lambda *given: passes.append(len(given[2]["labels"])) or step(*given)
    )
    options = {"share_prefixes": False, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 6}
    joined, apart = (with_images(join_batches=joins, **options) for joins in (True, False))
    assert joined[0] == pytest.approx(apart[0], abs=1e-4) and max(passes) > 1
    torch.testing.assert_close(joined[1], apart[1], rtol=0, atol=1e-4)


def test_the_plan_turns_the_router_loss_off_for_an_adapter_only():
    base, rows = save_base("qwen3_moe", router_aux_loss_coef=0.01), numbered_chats(8)
    plan = trl_ext.plan(base, rows)
    assert plan.config.router_aux_loss_coef == 0 and "--router_aux_loss_coef 0.0" in str(plan)
    assert plan.memory.splits_batches
    for options, expected in (({"use_peft": False}, None), ({"router_aux_loss_coef": 0.01}, 0.01)):
        assert trl_ext.plan(base, rows, **options).config.router_aux_loss_coef == expected

"""An update folded as a whole, against stock TRL's."""

import json
import sys
from copy import deepcopy
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path

import pytest
import torch
import trl
import weights
from folds import ON_GPU, adapter, assert_same_steps, model, run, running_out, sharing_rows, stock
from helpers import ROOT, python
from peft import LilyConfig
from saved_runs import with_vision
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    TrainerCallback,
)
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTTrainer
from trl_ext.errors import ModelError
from trl_ext.fold import LEVELS
from trl_ext.memory import Budget
from trl_ext.training import AtTrainBegin

ONE_BY_EIGHT = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
TRITON = Path(sys.prefix, "triton")
NEEDED = {
    tuple(row["input_ids"][:end])
    for row in sharing_rows()
    for end in range(1, max(at for at, label in enumerate(row["labels"]) if label != -100) + 1)
}


@pytest.fixture
def fits(monkeypatch):
    """Sets how many tokens fit under each way of recomputing, which a tiny model's bytes are too few to decide."""

    def set_capacities(*capacities):
        left = iter(capacities)
        monkeypatch.setattr(Budget, "capacity", lambda *_: next(left, capacities[-1]))

    return set_capacities


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("size", [1, 2, 8])
def test_any_split_of_an_update_takes_stocks_step_and_the_layers_see_each_token_once(size, method):
    built, seen = model(), []
    built.model.layers[-1].mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2].numel()))
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
    ours = run(SFTTrainer, built, given=adapter(method), **sizes)
    assert_same_steps(ours, stock("llama", method))
    assert ours.tokens == seen[-2:] == [len(NEEDED)] * 2 and not ours.warnings


@pytest.mark.parametrize("options", [{}, {"per_document_attention": False}], ids=["folded", "by batch"])
def test_a_model_whose_own_loss_takes_no_count_gets_the_same_step_from_any_split(options):
    torch.manual_seed(0)
    built = with_vision("qwen3_5")
    assert not built.accepts_loss_kwargs
    split, whole = run(SFTTrainer, deepcopy(built), **ONE_BY_EIGHT, **options), run(trl.SFTTrainer, built)
    assert_same_steps(split, whole)


def test_a_subclass_that_takes_such_a_models_own_loss_is_averaged_as_in_stock():
    def own_loss(base):
        built = model()
        built.accepts_loss_kwargs = False
        kind = type("OwnLoss", (base,), {"compute_loss": lambda _, model, inputs, **__: model(**inputs).loss})
        return run(kind, built, **ONE_BY_EIGHT)

    assert_same_steps(own_loss(SFTTrainer), own_loss(trl.SFTTrainer))


def test_the_logs_of_accumulated_batches_are_stocks():
    ours, theirs = (run(kind, model(), **ONE_BY_EIGHT).logs for kind in (SFTTrainer, trl.SFTTrainer))
    for key in ("num_tokens", "mean_token_accuracy", "entropy", "grad_norm"):
        assert [entry[key] for entry in ours] == pytest.approx([entry[key] for entry in theirs], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "method", "rung"),
    [
        *(("llama", method, rung) for method in ("full", "lora") for rung in range(len(LEVELS))),
        *((name, "full", rung) for name in ("hybrid", "experts") for rung in (0, 4, 5)),
    ],
)
def test_each_memory_plan_takes_stocks_step(name, method, rung, fits, capsys):
    fits(*[1] * rung, 60)
    built, calls = model(name), []
    for layer in built.model.layers:
        next(child for key, child in layer.named_children() if "norm" in key).register_forward_hook(
            lambda *_: calls.append(1)
        )
    given = adapter(method) | {"callbacks": [AtTrainBegin(calls.clear)]}
    ours = run(SFTTrainer, built, given=given, **ONE_BY_EIGHT)
    if name == "llama":  # that is how many of its four layers are recomputed
        assert len(calls) == len(ours.tokens) * (4 + min(rung, 4))
    assert len(ours.tokens) > 2 and max(ours.tokens) <= 60 and str(LEVELS[rung]) in capsys.readouterr().out
    assert_same_steps(ours, stock(name, method))


@pytest.mark.parametrize("is_on", [True, False])
def test_the_users_choice_of_checkpointing_holds(is_on):
    built, calls = model(), []
    built.model.layers[-1].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    run(SFTTrainer, built, given={"callbacks": [AtTrainBegin(calls.clear)]}, activation_checkpointing=is_on)
    assert len(calls) == 2 * (1 + is_on)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_update_that_runs_out_of_memory_is_repeated_with_the_same_gradients(where):
    built = model()
    ours = run(SFTTrainer, built, given=running_out(built, 60, where), **ONE_BY_EIGHT)
    assert_same_steps(ours, stock())
    assert ours.tokens[0] == len(NEEDED) > 60 >= ours.tokens[-1] and "ran out of memory" in ours.warnings[0]


def test_an_example_that_always_runs_out_of_memory_is_an_error_with_the_fix():
    built = model()
    with pytest.raises(ModelError, match="has 53 tokens.*ran out of memory.*LoRA"):
        run(SFTTrainer, built, given=running_out(built, 3, "backward"), **ONE_BY_EIGHT)


def test_an_evaluation_that_runs_out_of_memory_is_repeated():
    built = model()
    trainer = run(SFTTrainer, built).trainer
    expected = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    running_out(built, 60, "forward")["callbacks"][0].work()
    with pytest.warns(match="ran out of memory"):
        assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_a_resumed_run_cuts_as_its_checkpoint_did_so_that_dropout_falls_alike(fits):
    def one(**options):
        return run(SFTTrainer, model(attention_dropout=0.3), max_steps=4, **ONE_BY_EIGHT, **options)

    fits(60)
    unbroken = one(save_strategy="steps", save_steps=2)
    assert json.loads(Path("out/checkpoint-2/trl_ext_state.json").read_text())["memory_plan"]
    fits(9999)
    resumed = one(resume="out/checkpoint-2")
    torch.testing.assert_close(resumed.moved, unbroken.moved, rtol=0, atol=1e-6 * ON_GPU)
    assert one().losses[0] != unbroken.losses[0]  # so the cut does matter


def test_callbacks_and_training_step_see_each_batch():
    steps, substeps = [], []

    class Watching(SFTTrainer):
        def training_step(self, model, inputs, *args):
            steps.append(len(inputs["input_ids"]))
            return super().training_step(model, inputs, *args)

    class Counting(TrainerCallback):
        def on_substep_end(self, *_, **__):
            substeps.append(1)

    ours = run(Watching, model(), given={"callbacks": [Counting()]}, **ONE_BY_EIGHT)
    assert (steps, len(substeps), ours.tokens) == ([1] * 16, 14, [len(NEEDED)] * 2)


@pytest.mark.parametrize("skipped", [0, 7], ids=["first", "last"])
def test_a_subclass_that_skips_a_training_step_is_refused_before_the_weights_move(skipped):
    calls, built = count(), model()
    before = built.lm_head.weight.detach().clone()

    class Skipping(SFTTrainer):
        def training_step(self, *args):
            if next(calls) == skipped:
                return torch.zeros((), device=self.args.device)
            return super().training_step(*args)

    with pytest.raises(ValueError, match="training_step 7 times"):
        run(Skipping, built, **ONE_BY_EIGHT)
    assert torch.equal(built.lm_head.weight.cpu(), before)


def test_labels_beyond_the_attention_mask_take_stocks_step():
    """Those positions don't attend to each other, as they would if the sequence were read through its last label."""

    def collate(rows):
        batch = DataCollatorForLanguageModeling(0)(rows)
        for mask in batch["attention_mask"]:
            mask[mask.sum() - 4 :] = 0
        return batch

    ours, theirs = (run(kind, model(), given={"data_collator": collate}) for kind in (SFTTrainer, trl.SFTTrainer))
    assert_same_steps(ours, theirs)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"bf16": True}),
        (torch.bfloat16, {"upcast_trainable_weights": False}),
        (torch.float16, {"upcast_trainable_weights": False}),
    ],
    ids=["bf16 autocast", "bf16 weights", "fp16 weights"],
)
def test_half_precision_gradients_are_close_to_stocks_in_float32(dtype, options):
    def first_gradients(kind, dtype, **options):
        built, found = model(tie_word_embeddings=False).to(dtype), {}

        class Recording(TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                found.update({name: weight.grad.float().clone() for name, weight in built.named_parameters()})

        run(kind, built, given={"callbacks": [Recording()]}, max_steps=1, activation_checkpointing=False, **options)
        return found

    ours, theirs = first_gradients(SFTTrainer, dtype, **options), first_gradients(trl.SFTTrainer, torch.float32)
    errors = {name: float((ours[name] - expected).norm() / expected.norm()) for name, expected in theirs.items()}
    assert 1e-5 < errors["lm_head.weight"] < 0.03  # so it was computed in half precision
    assert max(errors.values()) < 0.1


def test_a_subclass_that_changes_the_loss_is_called_for_each_batch():
    def doubling(base):
        class Doubling(base):
            def compute_loss(self, *args, **kwargs):
                return 2 * super().compute_loss(*args, **kwargs)

        return run(Doubling, model(), **ONE_BY_EIGHT)

    ours = doubling(SFTTrainer)
    assert_same_steps(ours, doubling(trl.SFTTrainer))
    assert len(ours.tokens) == 16


def masking_inputs(self, inputs):
    return inputs | {"labels": inputs["labels"].where(inputs["labels"] % 2 == 0, -100)}


def own_batches(self, batches, size, device):
    return list(islice(batches, size)), None


@pytest.mark.parametrize("methods", [{"_prepare_inputs": masking_inputs}, {"get_batch_samples": own_batches}], ids=min)
def test_a_subclass_that_changes_the_batches_takes_stocks_step(methods):
    ours, theirs = (
        run(type("Own", (base,), methods), model(), **ONE_BY_EIGHT) for base in (SFTTrainer, trl.SFTTrainer)
    )
    assert_same_steps(ours, theirs)


def test_an_update_is_not_repeated_over_a_subclasss_own_gradients():
    class Decaying(SFTTrainer):
        def training_step(self, model, *args):
            model.lm_head.weight.square().sum().backward()
            return super().training_step(model, *args)

    built = model()
    with pytest.raises(ModelError, match="would lose the gradients"):
        run(Decaying, built, given=running_out(built, 60, "forward"), **ONE_BY_EIGHT)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"trainable_token_indices": [11, 12, 77]}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}],
    ids=str,
)
def test_other_adapters_take_stocks_step(options, is_tied):
    def one(kind):
        built = model(tie_word_embeddings=is_tied)
        # TRL reads the output layer's bias, which PEFT's wrapper of a tied one lacks.
        exposing = AtTrainBegin(lambda: vars(built.lm_head).setdefault("bias", None))
        given = adapter("lora", **options) | {"callbacks": [exposing] if kind is trl.SFTTrainer else []}
        return run(kind, built, given=given, **ONE_BY_EIGHT)

    assert_same_steps(one(SFTTrainer), one(trl.SFTTrainer))


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("cohere", {"logit_scale": 0.5}),
        ("granite", {"logits_scaling": 3.0}),
        ("gemma3_text", {"final_logit_softcapping": 2.0}),
        ("phi", {}),  # whose output layer has a bias
        ("gemma4_text", {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 9,
            "layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 8,
            "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 400}),
    ],
)  # fmt: skip
def test_models_with_other_output_layers_or_shared_keys_fold(architecture, sizes):
    def one(kind, **options):
        return run(kind, tiny_model(chatml_tokenizer(), architecture, initializer_range=0.1, **sizes), **options)

    ours = one(SFTTrainer, **ONE_BY_EIGHT)
    assert not ours.warnings and ours.tokens == [len(NEEDED)] * 2
    assert_same_steps(ours, one(trl.SFTTrainer, activation_checkpointing=False))


def test_an_adapter_that_mixes_tokens_once_it_has_learned_is_not_folded():
    def one(kind):
        lily = LilyConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM")
        return run(kind, model(), given={"peft_config": lily}, learning_rate=3.0)

    ours = one(SFTTrainer)
    assert_same_steps(ours, one(trl.SFTTrainer))
    assert "Prefix sharing is off" in ours.warnings[0]


def test_an_8_bit_model_folds():
    model(hidden_size=64, head_dim=16).save_pretrained("base")

    def one(kind):
        base = AutoModelForCausalLM.from_pretrained("base", quantization_config=BitsAndBytesConfig(load_in_8bit=True))
        return run(kind, base, given=adapter("lora"))

    ours = one(SFTTrainer)
    assert not ours.warnings and ours.losses == pytest.approx(one(trl.SFTTrainer).losses, rel=1e-2)


@pytest.mark.skipif(not (TRITON.exists() or find_spec("triton")), reason="`make test` installs Triton, on Linux")
def test_a_fold_through_trls_triton_output_layer_takes_stocks_step():
    paths = f"{ROOT}:{ROOT}/tests:{TRITON}"
    python(ROOT / "tests/under_triton.py", PYTHONPATH=paths, TRITON_INTERPRET="1", TEST_DEVICE="cpu")


def test_a_model_set_to_flash_attention_folds():
    name, built = "flash_attention_2" if ON_GPU and find_spec("flash_attn") else "flash_by_sdpa", model()
    for interface in (AttentionInterface, AttentionMaskInterface):
        interface.register("flash_by_sdpa", interface()["sdpa"])
    built.config._attn_implementation_internal = name
    ours = run(SFTTrainer, built, bf16=name == "flash_attention_2")
    assert ours.tokens == [len(NEEDED)] * 2 and ours.losses == pytest.approx(stock().losses, rel=0.02)
    assert built.config._attn_implementation == name


@pytest.mark.parametrize("rung", [0, 4, 5])
def test_weighted_losses_take_the_same_step_under_each_plan(rung, fits):
    def one(**options):
        rows = weights.weighted_chats()
        return run(SFTTrainer, weights.new_model(), rows, learning_rate=0.02, **weights.KINDS["all"], **options)

    whole = one(share_prefixes=False)
    fits(*[1] * rung, 130)
    cut = one(**ONE_BY_EIGHT)
    assert len(cut.tokens) > 2
    assert cut.losses[0] == pytest.approx(weights.formula(weights.weighted_chats(), **weights.KINDS["all"]), abs=1e-4)
    assert_same_steps(cut, whole)

"""Optimizer steps with prefix sharing against stock TRL's."""

from functools import cache

import numpy as np
import pytest
import torch
import trl
from folds import NO_DROPOUT, assert_same_steps, run, sharing_rows
from helpers import dataset
from peft import LoraConfig, PromptTuningConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTTrainer
from trl_ext.fold import recurrence

MODELS = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "window": ("mistral", {"sliding_window": 7}),
    "mixed windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "learned positions": ("gpt2", NO_DROPOUT | {"n_positions": 64}),  # fewer than the prefix tree has tokens
    "experts": ("qwen3_moe", {"router_aux_loss_coef": 0.0}),
    "qwen3_5_text": ("qwen3_5_text", {}),
    "qwen3_next": ("qwen3_next", {"router_aux_loss_coef": 0.0}),
    "lfm2": ("lfm2", {}),
    "mamba": ("mamba", {}),
    "mamba2": ("mamba2", {}),
}
LAYOUTS = {
    "padded": {},
    "packed": {"packing": True, "max_length": 96},
    "packed, no prefix sharing": {"packing": True, "max_length": 96, "share_prefixes": False},
    "shared_prefix": {"packing": True, "packing_strategy": "shared_prefix", "max_length": 64},
}
# Each prefix of a row that ends in a token whose successor is trained, or that leads to one.
NEEDED = {
    tuple(row["input_ids"][:end])
    for row in sharing_rows()
    for end in range(1, max(at for at, label in enumerate(row["labels"]) if label != -100) + 1)
}


def model(name="llama", **sizes):
    architecture, overrides = MODELS[name]
    return tiny_model(chatml_tokenizer(), architecture, **{"initializer_range": 0.1} | overrides | sizes)


@cache
def stock(name="llama"):
    return run(trl.SFTTrainer, model(name))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_two_steps_equal_stocks_unpacked_ones_and_the_layers_see_each_token_once(name, layout):
    ours = run(SFTTrainer, model(name), **LAYOUTS[layout])
    assert_same_steps(ours, stock(name))
    assert not ours.warnings
    assert (ours.tokens == [len(NEEDED)] * 2) == LAYOUTS[layout].get("share_prefixes", True)
    assert stock(name).tokens[0] > 4 * len(NEEDED)


def test_the_logs_mean_what_they_meant():
    for key in ("num_tokens", "mean_token_accuracy", "entropy", "grad_norm"):
        ours = [entry[key] for entry in run(SFTTrainer, model()).logs]
        assert ours == pytest.approx([entry[key] for entry in stock().logs], rel=1e-4)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize(
    "options",
    [
        {"activation_checkpointing": False},
        {"activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3},
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 64},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_take_the_same_step(name, options):
    assert_same_steps(run(SFTTrainer, model(name), **options), stock(name))


@pytest.mark.parametrize("case", ["lora", "qlora", "dft", "selective checkpointing", "longrope"])
def test_other_steps_equal_stocks(case):
    def one(kind):
        rope = {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "factor": 2.0,
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
        }
        # The longest row is one token past the short range, and its last token is never needed.
        long = {"rope_parameters": rope | {"original_max_position_embeddings": 53}, "max_position_embeddings": 106}
        base = model(**long if case == "longrope" else {"hidden_size": 64, "head_dim": 16})
        if case == "qlora":
            base.save_pretrained("base")
            base = AutoModelForCausalLM.from_pretrained(
                "base", quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
            )
        given = (
            {"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")}
            if "lora" in case
            else {}
        )
        options = {
            "dft": {"loss_type": "dft", "learning_rate": 10},
            "selective checkpointing": {"activation_checkpointing_kwargs": {"selective": True}},
        }
        return run(kind, base, given=given, **options.get(case, {}))

    ours = one(SFTTrainer)
    assert_same_steps(ours, one(trl.SFTTrainer))
    assert ours.tokens[0] <= len(NEEDED) + 1 and not ours.warnings


def test_many_sequences_pass_a_recurrent_layer_in_bounded_calls(monkeypatch):
    monkeypatch.setattr(recurrence, "TOKENS_PER_CALL", 70)
    hybrid, sizes = model("lfm2"), []
    hybrid.model.layers[0].conv.in_proj.register_forward_pre_hook(
        lambda layer, args: sizes.append(args[0].shape[:2].numel() * layer.training)
    )
    assert_same_steps(run(SFTTrainer, hybrid, **LAYOUTS["shared_prefix"]), stock("lfm2"))
    assert 0 < max(sizes[sizes.index(128) + 1 :]) <= 70  # after the single sequence that measures memory


def test_a_layer_that_honours_boundaries_gets_one_row_and_them():
    hybrid, rows = model("lfm2"), []
    layer = hybrid.model.layers[0].conv

    class WithAKernel(type(layer)):
        def forward(self, hidden_states, seq_idx=None, **kwargs):
            rows.append(len(hidden_states))
            parts = [hidden_states] if seq_idx is None else hidden_states.split(seq_idx[0].bincount().tolist(), 1)
            return torch.cat([super(WithAKernel, self).forward(part) for part in parts], 1)

    layer.__class__ = WithAKernel
    assert_same_steps(run(SFTTrainer, hybrid, **LAYOUTS["packed"]), stock("lfm2"))
    assert rows[-4:] == [1] * 4


@pytest.mark.parametrize("options", [{}, {"share_prefixes": False}])
def test_the_lm_head_scores_only_trained_positions(options):
    built, scored = model(), []
    trainer = run(SFTTrainer, built, **options).trainer
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.evaluate(dataset(sharing_rows()))
    scored = [
        event.input_shapes[0][0]
        for event in profile.events()
        if event.name == "aten::mm" and event.input_shapes[1][1] == built.config.vocab_size
    ]
    targets = [
        (*row["input_ids"][:at], label)
        for row in sharing_rows()
        for at, label in enumerate(row["labels"])
        if at and label != -100
    ]
    assert scored == [len(targets) if options else len(set(targets))]


def squared_loss(outputs, labels, num_items_in_batch):
    return outputs.logits[labels != -100].square().mean()


def left_padded(rows):
    batch = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)(rows)
    shifts = (batch["attention_mask"] == 0).sum(1).tolist()
    return {
        name: torch.stack([row.roll(n) for row, n in zip(tensor, shifts, strict=True)])
        for name, tensor in batch.items()
    }


def eager():
    built = model()
    built.set_attn_implementation("eager")
    return built


def mixing_neighbours():
    built = model()
    built.model.layers[0].mlp.register_forward_hook(
        lambda _, __, out: out + torch.nn.functional.pad(out, (0, 0, 1, -1))
    )
    return built


FALLBACKS = {
    "auxiliary loss": (lambda: model("experts", router_aux_loss_coef=0.5), dict, {}),
    "prompt tuning": (model, lambda: {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)}, {"learning_rate": 5.0}),
    "isn't taken token by token": (model, lambda: {"compute_loss_func": squared_loss}, {}),
    "token by token": (model, dict, {"label_smoothing_factor": 0.1}),
    "'eager'": (eager, dict, {}),
    "padded on the left": (model, lambda: {"data_collator": left_padded}, {}),
    "would differ": (mixing_neighbours, dict, {}),
}  # fmt: skip


@pytest.mark.parametrize("words", FALLBACKS)
def test_where_prefix_sharing_cant_be_exact_stocks_step_is_taken_and_the_reason_given_once(words):
    make, given, options = FALLBACKS[words]
    ours = run(SFTTrainer, make(), given=given(), **options)
    assert_same_steps(ours, run(trl.SFTTrainer, make(), given=given(), **options))
    assert len(ours.warnings) == 1 and words in ours.warnings[0]


def test_a_hybrid_with_a_routers_loss_still_packs_apart():
    def one(kind, **options):
        return run(kind, model("qwen3_next", router_aux_loss_coef=0.1), **options)

    assert_same_steps(one(SFTTrainer, **LAYOUTS["packed"]), one(trl.SFTTrainer))


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_subclass_sees_the_batch_and_the_outputs_that_it_saw(name):
    def one(base):
        class TwoPasses(base):
            def compute_loss(self, model, inputs, **options):
                outputs = model(**inputs, fused_lm_head=True)
                seen.append((dict(inputs), outputs.log_probs.detach(), outputs.label_mask, outputs.loss.detach()))
                other = model(**{name: tensor[2:, :20] for name, tensor in inputs.items()}, fused_lm_head=True)
                return outputs.loss + other.loss - (outputs.log_probs * torch.arange(8)[:, None]).mean()

        seen = []
        return run(TwoPasses, model(name)), seen

    (ours, seen), (theirs, expected) = one(SFTTrainer), one(trl.SFTTrainer)
    torch.testing.assert_close(seen, expected, rtol=0, atol=1e-4)
    assert_same_steps(ours, theirs)
    assert ours.tokens[0] == len(NEEDED)


def test_metrics_and_predictions_get_the_batchs_own_logits():
    def one(kind):
        seen = []
        trainer = run(kind, model(), given={"compute_metrics": lambda found: seen.append(found) or {}}).trainer
        loss = trainer.evaluate(dataset(sharing_rows()))["eval_loss"]
        return loss, seen[0].predictions, seen[0].label_ids, trainer.predict(dataset(sharing_rows())).predictions

    for ours, theirs in zip(one(SFTTrainer), one(trl.SFTTrainer), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_neftunes_noise_keeps_the_size_that_the_batchs_padded_length_gives():
    built, noise = model(), []
    embedding = built.get_input_embeddings()
    embedding.weight.data.zero_()
    built.model.layers[0].register_forward_pre_hook(
        lambda layer, args: noise.append(float(args[0].abs().max()) * layer.training)
    )
    run(SFTTrainer, built, neftune_noise_alpha=5, max_steps=1)
    assert max(noise) == pytest.approx(5 / (54 * 32) ** 0.5, rel=0.01)


def test_a_batch_without_a_label_gives_zero_and_one_with_nothing_to_save_is_left_alone():
    trainer = run(SFTTrainer, model()).trainer
    trainer.current_gradient_accumulation_steps, ids = 1, torch.arange(200).view(2, 100)
    assert (
        trainer.training_step(trainer.model, {"input_ids": ids, "attention_mask": ids * 0 + 1, "labels": ids * 0 - 100})
        == 0
    )
    assert run(SFTTrainer, model(), [{"input_ids": row} for row in ids.tolist()], loss_type="dft").tokens == [200, 200]


def test_no_hook_outlasts_a_step_that_fails():
    built = model("lfm2")
    trainer = run(SFTTrainer, built).trainer
    hooks = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in built.modules()]
    ids = torch.tensor([[5, 9999, 6, 0, 0]] * 2)
    with pytest.raises((IndexError, ValueError)):
        trainer.training_step(built, {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids})
    assert hooks == [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in built.modules()]
    assert built.config._attn_implementation == "sdpa" and built.generate(ids[:1, :1], max_new_tokens=2).shape == (1, 3)


@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5_text", "llama"])
@pytest.mark.parametrize("embeds", [False, True])
def test_a_packs_logits_are_its_sequences_own_however_the_model_is_called(name, embeds):
    class ByLogits(SFTTrainer):
        def compute_loss(self, model, inputs, **options):
            if embeds:
                inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model(**inputs, use_cache=True).logits[:, :-1].mT, labels[:, 1:])

    assert_same_steps(run(ByLogits, model(name), activation_checkpointing=False, **LAYOUTS["packed"]), stock(name))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_a_loop_of_the_users_own_gets_prefix_sharing_and_its_gradients(name, reentrant):
    def gradients(kind, **options):
        trainer = run(
            kind,
            model(name),
            learning_rate=1e-7,
            activation_checkpointing_kwargs={"use_reentrant": reentrant},
            **options,
        ).trainer
        batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
        sum(trainer.compute_loss(trainer.model.train(), batch, num_items_in_batch=90) for batch in batches).backward()
        assert trainer.model.config._attn_implementation != "trl_ext_tree" and not trainer.model._forward_hooks
        return [weight.grad for weight in trainer.model.parameters()]

    torch.testing.assert_close(gradients(SFTTrainer, **LAYOUTS["packed"]), gradients(trl.SFTTrainer), rtol=0, atol=1e-4)

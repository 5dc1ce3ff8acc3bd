"""LoRA's targets reach the language model, and one list serves several architectures."""

import pytest
import torch
import transformers
from helpers import numbered_chats, write_jsonl
from peft import get_peft_model
from peft.tuners.lora import LoraLayer
from saved_runs import SAVING, build, lora, save_base, tune, with_vision
from vocabularies import chatml_tokenizer, tiny_model

import trl_ext
from trl_ext.errors import DataWarning, ModelError
from trl_ext.model import fit_adapter

LLAMAS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SEVERAL = [
    *LLAMAS,
    "qkv_proj",
    "gate_up_proj",
    "c_attn",
    "c_proj",
    "c_fc",
    "query_key_value",
    "dense_h_to_4h",
    "W_pack",
]


def adapted(model):
    return {name for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def last_names(model):
    return {name.rpartition(".")[2] for name in adapted(model)}


def gemma4():
    sizes = {"layer_types": ["full_attention"] * 2, "vocab_size_per_layer_input": len(chatml_tokenizer())}
    text = tiny_model(chatml_tokenizer(), "gemma4_text", hidden_size_per_layer_input=4, global_head_dim=8, **sizes)
    eye = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 16}
    eye |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model("gemma4", text_config=text.config.to_dict(), vision_config=eye)
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["q_proj", "v_proj", "fc1", "up_proj"]},
        {"target_modules": ".*_proj"},
        {"exclude_modules": ["k_proj"]},
        {"exclude_modules": ".*k_proj"},
    ],
)
def test_a_text_run_adapts_only_the_language_model(options):
    for model in (save_base(with_vision("gemma3")), with_vision("gemma3")):
        given = {"processing_class": chatml_tokenizer()}
        names = adapted(build(model, lora(**options), given=given).model)
        assert names and all(".language_model." in name for name in names)
        assert not ("exclude_modules" in options and any("k_proj" in name for name in names))


def test_a_collator_of_the_users_may_feed_the_tower():
    def collate(rows):
        return {name: torch.tensor([rows[0][name]]) for name in ("input_ids", "labels")}

    built = build(save_base(with_vision("gemma3")), lora(target_modules=["q_proj"]), given={"data_collator": collate})
    assert any("vision_tower" in name for name in adapted(built.model))


def test_q_proj_and_v_proj_train_on_gemma_4():
    model = tune(save_base(gemma4()), lora(target_modules=["q_proj", "v_proj"]), max_steps=1).model
    assert last_names(model) == {"q_proj", "v_proj"} and all(".language_model." in name for name in adapted(model))


@pytest.mark.parametrize(("more", "adapts_the_tower"), [([], False), (["q_proj.linear"], True)])
def test_with_images_gemma_4s_wrapped_layers_are_passed_over(more, adapts_the_tower):
    adapter, notes = fit_adapter(lora(target_modules=["q_proj", *more]), model := gemma4(), has_images=True)
    names = adapted(get_peft_model(model, adapter))
    assert any("vision_tower" in name for name in names) == adapts_the_tower
    assert any("language_model" in name for name in names)
    assert ("q_proj.linear" in str(notes)) != adapts_the_tower


@pytest.mark.parametrize("targets", [["fc1"], ".*vision_tower.*q_proj"])
def test_a_text_run_whose_targets_are_all_in_the_tower_is_refused(targets):
    with pytest.raises(ModelError, match="in the language model"):
        build(save_base(with_vision("gemma3")), lora(target_modules=targets))


@pytest.mark.parametrize(
    ("architecture", "targets", "expected"),
    [
        ("llama", SEVERAL, set(LLAMAS)),
        ("phi3", SEVERAL, {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}),
        ("gpt2", SEVERAL, {"c_attn", "c_proj", "c_fc"}),
        ("llama", ["q_proj", "c_attn", "c_proj"], {"q_proj"}),
        ("llama", ["mlp.up_proj", "shared_expert.up_proj"], {"up_proj"}),
        ("qwen3_moe", SEVERAL, {*LLAMAS[:4], "experts", "base_layer"}),
        ("mamba", [*LLAMAS, "in_proj"], {"in_proj"}),  # it has no MLP to miss
    ],
)
def test_one_list_serves_several_architectures(architecture, targets, expected):
    assert last_names(build(save_base(architecture), lora(target_modules=targets)).model) == expected


def test_names_that_miss_are_reported_with_the_layers_left_out():
    with pytest.warns(DataWarning, match="gate_proj, k_proj, q_proj, up_proj, v_proj.*gate_up_proj, qkv_proj"):
        build(save_base("phi3"), lora(target_modules=LLAMAS))


@pytest.mark.parametrize(
    ("architecture", "options", "words"),
    [
        ("llama", {"target_modules": [*SEVERAL, "v_prj"]}, "'v_prj'.*Did you mean 'v_proj'"),
        ("llama", {"target_modules": ["q_prj"]}, "'q_prj'.*Did you mean 'q_proj'"),
        ("llama", {"target_modules": ["q_proj", "self_atn.v_proj"]}, "'self_atn.v_proj'.*Did you mean 'v_proj'"),
        ("llama", {"modules_to_save": ["lm_haed"]}, "'lm_haed'.*Did you mean 'lm_head'"),
        ("phi3", {"target_modules": ["q_proj", "v_proj"]}, "for attention .*q_proj, v_proj.* o_proj, qkv_proj"),
        ("phi3", {"target_modules": ["q_proj", "down_proj"]}, "for attention .*q_proj.* o_proj, qkv_proj"),
        ("phi", {"target_modules": LLAMAS}, "for the MLP .*down_proj, gate_proj, up_proj.* fc1, fc2"),
        ("gpt_oss", {"target_modules": LLAMAS}, "for the MLP .*all-linear"),
    ],
)
def test_a_typo_or_a_list_that_misses_attention_or_the_mlp_is_refused(architecture, options, words):
    with pytest.raises(ModelError, match=words):
        build(save_base(architecture), lora(**options))


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
@pytest.mark.parametrize("is_configured", [False, True])
def test_a_checkpoint_with_lora_in_the_tower_resumes(targets, is_configured):
    save_base(with_vision("gemma3"))
    unbroken = tune(adapter=lora(target_modules=targets, exclude_modules=[]), **SAVING).model  # as it was by default
    assert any("vision_tower" in name for name in adapted(unbroken))
    options = {"resume_from_checkpoint": "out/checkpoint-2"} if is_configured else {}
    resumed = tune(adapter=lora(target_modules=targets), resume="out/checkpoint-2", output_dir="again", **options).model
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=1e-6)
    assert adapted(build("again").model) == adapted(unbroken)


def test_a_checkpoint_without_lora_in_the_tower_resumes():
    unbroken = tune(save_base(with_vision("gemma3")), lora(), **SAVING).model
    resumed = tune(adapter=lora(), resume="out/checkpoint-2", output_dir="again").model
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=1e-6)


def test_the_plan_sees_the_trainers_adapter():
    plan = trl_ext.plan(save_base(with_vision("gemma3")), write_jsonl("rows.jsonl", numbered_chats(8)))
    assert adapted(plan.forecast().shape.on_meta_device(torch.float32)) == adapted(build(adapter=lora()).model)

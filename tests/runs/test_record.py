"""What is resumed, evaluated and exported is the model that was in memory."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from architectures import tiny
from folds import sharing_rows
from helpers import dataset, numbered_chats
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from saved_runs import SAVING, build, logits, lora, plain, save_base, tune, with_vision
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from vocabularies import chatml_tokenizer, small_tokenizer, tiny_model

import trl_ext
from trl_ext.errors import DataWarning, ModelError


def text_class():
    return AutoModelForCausalLM.from_pretrained("base")


RENAMED = {
    "experts": (lambda: "qwen3_moe", lambda: "base"),
    "gemma 3": (lambda: with_vision("gemma3"), lambda: "base"),
    "qwen3.5's text class": (lambda: with_vision("qwen3_5"), text_class),
}


def assert_exports_as(trainer, run="out"):
    trl_ext.export(run, "plain")
    torch.testing.assert_close(logits(plain("plain")), logits(trainer.model), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", RENAMED)
def test_weights_that_are_saved_under_other_names_are_resumed_exactly(name):
    base, model = RENAMED[name]
    save_base(base())
    unbroken = tune(model(), **SAVING)
    resumed = tune(model(), resume="out/checkpoint-2", output_dir="again")
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    assert_exports_as(unbroken)


@pytest.mark.parametrize("name", RENAMED)
def test_the_best_checkpoint_is_loaded_whole(name):
    base, model = RENAMED[name]
    save_base(base())
    worst_is_best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    best = tune(model(), eval_fraction=0.25, eval_strategy="steps", eval_steps=2, **SAVING, **worst_is_best)
    assert best.state.best_global_step == 2
    torch.testing.assert_close(best.model.state_dict(), plain("out/checkpoint-2").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("has_record", [True, False])
def test_an_adapter_of_a_text_class_is_exported_and_continued_on_that_class(has_record):
    save_base(with_vision("qwen3_5"))
    trainer = tune(text_class(), lora())
    if not has_record:
        Path("out/trl_ext_model.json").unlink()
    assert (logits(trainer.model) - logits(text_class())).abs().max() > 0.1
    assert_exports_as(trainer)
    torch.testing.assert_close(logits(build("out", output_dir="more").model), logits(trainer.model))


def test_a_config_override_is_part_of_the_run():
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0}}
    assert_exports_as(tune(save_base(), lora(), model_init_kwargs=rope))


def merged_stage():
    return get_peft_model(text_class(), lora(init_lora_weights=False)).merge_and_unload()


@pytest.mark.parametrize(
    ("model", "adapter"),
    [
        (lambda: "base", {"init_lora_weights": "pissa_niter_4"}),
        (merged_stage, {}),
        (lambda: tiny_model(chatml_tokenizer(), "llama", initializer_range=0.2), {}),
    ],
    ids=["pissa", "merged", "never saved"],
)
def test_a_base_that_its_name_doesnt_give_is_saved_with_the_adapter(model, adapter):
    save_base()
    given = {"processing_class": chatml_tokenizer()}
    with pytest.warns(DataWarning, match="base is saved in out/trl_ext_base"):
        trainer = tune(model(), lora(**adapter), given=given, **SAVING)
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained("out")), logits(trainer.model))
    shutil.move("out", "moved")
    assert_exports_as(trainer, "moved/checkpoint-4")


@pytest.mark.parametrize("base", ["llama", "gpt2", "qwen3_moe", "qwen3_5"])
def test_a_base_that_is_as_on_disk_is_not_saved_again(base):
    save_base(with_vision(base) if base == "qwen3_5" else base)
    tune(text_class(), lora(), max_steps=1)
    assert not Path("out/trl_ext_base").exists()


def test_a_base_that_changed_since_is_refused_by_every_load():
    tune(save_base(), lora(), eval_fraction=0.25, **SAVING)
    save_base(initializer_range=0.11)
    for load in (
        lambda: trl_ext.export("out", "plain"),
        lambda: trl_ext.evaluate("out"),
        lambda: build("out", output_dir="more"),
        lambda: tune("base", lora(), eval_fraction=0.25, resume="out/checkpoint-2"),
    ):
        with pytest.raises(ModelError, match="doesn't reproduce the trained model.*its base 'base'"):
            load()
    assert not Path("plain").exists() and not list(Path("out").glob("_earlier*"))


@pytest.mark.parametrize("options", [{}, {"revision": "main"}], ids=["no revision", "a branch"])
def test_an_adapter_keeps_its_bases_commit_when_the_branch_moves_on(options, monkeypatch):
    def publish(commit, **sizes):
        save_base(folder=f"hub/models--me--base/snapshots/{commit}", **sizes)
        Path("hub/models--me--base/refs/main").write_text(commit)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    Path("hub/models--me--base/refs").mkdir(parents=True)
    publish("a" * 40)
    trainer = tune("me/base", lora(), model_init_kwargs=options)
    publish("b" * 40, initializer_range=0.2)
    assert_exports_as(trainer)
    assert json.loads(Path("out/trl_ext_model.json").read_text())["revision"] == "a" * 40


def test_a_qlora_run_is_evaluated_and_continued_on_its_quantized_base():
    def loss_on_a_base(**options):
        base = AutoModelForCausalLM.from_pretrained("base", **options)
        # There is no dropout, and in eval mode bitsandbytes takes a coarser kernel on some CPUs.
        return PeftModel.from_pretrained(base, "out").train()(ids, labels=ids).loss.item()

    ids, nf4 = torch.arange(20, 60)[None], BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    tune(save_base(hidden_size=64, head_dim=16), lora(), given={"quantization_config": nf4}, max_steps=1)
    expected, rows = loss_on_a_base(quantization_config=nf4), dataset([{"input_ids": ids[0].tolist()}])
    assert abs(loss_on_a_base() - expected) > 0.01
    assert trl_ext.evaluate("out", rows, samples=0).eval_loss == pytest.approx(expected, abs=2e-3)
    assert build("out", output_dir="more").evaluate(rows)["eval_loss"] == pytest.approx(expected, abs=2e-3)


def test_norms_that_are_trained_beside_an_adapter_are_refused_until_it_contains_them():
    save_base()
    trainer = build(adapter=lora())
    trainer.model.get_base_model().model.norm.requires_grad_(True)
    with pytest.raises(ModelError, match=r"saved without them.*modules_to_save=\['norm'\]"):
        trainer.train()
    assert_exports_as(tune(adapter=lora(modules_to_save=["norm"], bias="all")))


@pytest.mark.parametrize("adapter", [None, lora()], ids=["full", "lora"])
def test_a_pad_token_beyond_the_embedding_is_replaced_so_that_the_model_loads(adapter):
    tok = AutoTokenizer.from_pretrained(save_base())
    tok.add_special_tokens({"pad_token": "<pad>"})
    with pytest.warns(DataWarning, match="'<pad>' has no row"):
        assert_exports_as(tune("base", adapter, given={"processing_class": tok}, share_prefixes=False))


@pytest.mark.parametrize("adapter", [None, lora()], ids=["full", "lora"])
def test_a_weight_that_finds_no_place_is_an_error(adapter):
    tune(save_base(), adapter, **SAVING)
    [file] = Path("out/checkpoint-2").glob("*.safetensors")
    save_file({name.replace("up_proj", "upp_proj"): w for name, w in load_file(file).items()}, file, {"format": "pt"})
    with pytest.raises(ModelError, match="find no place.*upp_proj"):
        tune("base", adapter, resume="out/checkpoint-2", output_dir="again")
    with pytest.raises(ModelError, match="find no place|doesn't reproduce the trained model"):
        trl_ext.export("out/checkpoint-2", "plain")


@pytest.mark.parametrize("adapter", [None, lora()], ids=["full", "lora"])
@pytest.mark.parametrize("damage", ["cut", "no weights", "no tokenizer"])
def test_a_half_saved_run_gets_one_clear_message(adapter, damage):
    tune(save_base(), adapter, max_steps=1)
    [file] = Path("out").glob("tokenizer_config.json" if damage == "no tokenizer" else "*.safetensors")
    file.write_bytes(file.read_bytes()[:-99]) if damage == "cut" else file.unlink()
    with pytest.raises(ModelError, match="not saved to the end"):
        trl_ext.export("out", "plain")


def test_rounding_may_not_take_a_good_part_of_what_was_learned():
    save_base()
    tune(adapter=lora(), learning_rate=2e-5)
    with pytest.raises(ModelError, match="where training changed the logits by.*try --dtype float32"):
        trl_ext.export("out", "plain", dtype="bfloat16")
    tune(adapter=lora())
    trl_ext.export("out", "plain", dtype="bfloat16")
    assert plain("plain").dtype == torch.bfloat16


def test_the_record_holds_no_text_of_the_users_and_one_of_a_later_release_is_refused():
    tune(save_base(), rows=numbered_chats(8), system_prompt="A secret plan.", max_steps=1)
    record = json.loads(Path("out/trl_ext_model.json").read_text())
    text = chatml_tokenizer().decode(record["fingerprint"]["ids"])
    assert "The first." in text and "secret" not in text and "Question" not in text
    Path("out/trl_ext_model.json").write_text(json.dumps(record | {"format_version": 2}))
    with pytest.raises(trl_ext.DataError, match="Upgrade trl_ext"):
        trl_ext.export("out", "plain")


def test_a_stop_that_is_several_tokens_is_refused_before_step_one():
    tok = small_tokenizer("")
    tok.chat_template = chatml_tokenizer().chat_template
    with pytest.raises(ModelError, match=r"ends a turn with '<\|im_end\|>', which this tokenizer spells as"):
        build(tiny_model(tok), given={"processing_class": tok}).train()


@pytest.mark.parametrize(
    "rows",
    [
        [{"question": "Q", "answer": "A"}],
        [{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}],
    ],
)
def test_the_saved_model_stops_on_the_trained_token_in_every_dialect(rows):
    tok = chatml_tokenizer()
    tok.eos_token = "<|eos|>"
    tune(tiny_model(tok), rows=rows, given={"processing_class": tok}, max_steps=1)
    assert tok.convert_tokens_to_ids("<|im_end|>") in plain("out").generation_config.eos_token_id


@pytest.mark.parametrize("architecture", ["youtu", "xglm", "exaone"])
def test_a_config_that_would_build_another_model_is_put_right(architecture):
    """The first zeroes the pad token's row on loading, the second fails on it, and the third shares Llama's class."""
    base = tiny(architecture)[0]
    base.config.pad_token_id = None if architecture == "youtu" else 1
    trainer = tune(save_base(base), given={"processing_class": chatml_tokenizer()}, rows=sharing_rows())
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained("out")), logits(trainer.model))
    trl_ext.export("out", "plain")
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained("plain")), logits(trainer.model))


def test_an_adapter_that_peft_would_not_load_again_is_refused_before_step_one():
    trainer = build(
        save_base(tiny("laguna")[0]), lora(), given={"processing_class": chatml_tokenizer()}, rows=sharing_rows()
    )
    with pytest.raises(ModelError, match="PEFT would not load .*shared_experts"):
        trainer.train()

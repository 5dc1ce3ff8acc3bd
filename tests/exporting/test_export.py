"""From a base that can't stop, through each kind of run, to a plain model."""

import os
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import trl
from helpers import chat, config, dataset, say, trainer
from peft import AutoPeftModelForCausalLM, LoraConfig, PromptTuningConfig
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from vocabularies import chatml_tokenizer, small_tokenizer, template, tiny_model

from trl_ext import SFTTrainer
from trl_ext.cli import main
from trl_ext.errors import DataWarning

ROWS, END = [chat(f"Question {n}", "Yes") for n in range(8)], "<|im_end|>"


def save_base(*, tied=True, has_tokens=True, **sizes):
    """With no template. Its control tokens are missing, or have rows that training never touched."""
    chatml_tokenizer().save_pretrained("donor")
    tok = small_tokenizer(template("qwen2_5") if has_tokens else "")
    tok.chat_template = None
    model = tiny_model(tok, "llama", tie_word_embeddings=tied, initializer_range=0.1, **sizes)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()) if has_tokens else ():
        table.weight.data[-2:] = table.weight.data.mean(0)
    model.save_pretrained("base")
    tok.save_pretrained("base")


def lora(**options):
    return LoraConfig(**{"target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


def tune(peft_config, kind=SFTTrainer, resume=None, quantization=None, **options):
    options = {
        "assistant_only_loss": True,
        "chat_template_path": "donor",
        "max_steps": 25,
        "learning_rate": 2e-2,
    } | options
    built = kind(
        "base",
        config(**options),
        train_dataset=dataset(ROWS),
        peft_config=peft_config,
        quantization_config=quantization,
    )
    built.train(resume)
    built.save_model()
    return built


def reply(folder):
    tok = AutoTokenizer.from_pretrained(folder)
    prompt = tok.apply_chat_template([say("user", "Question 3")], add_generation_prompt=True, return_tensors="pt")
    written = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=12)
    return tok.decode(written[0, prompt["input_ids"].shape[1] :])


def logits(model):
    with torch.no_grad():
        return model.eval()(
            torch.tensor([chatml_tokenizer().apply_chat_template(ROWS[0]["messages"])["input_ids"]])
        ).logits


def export(run="out", *flags):
    return main(["export", run, "--output_dir", "plain", *flags])


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_a_base_learns_to_stop_and_its_export_does(tied, has_tokens):
    save_base(tied=tied, has_tokens=has_tokens)
    with pytest.warns(DataWarning, match="never learned .*im_end.*trained too"):
        built = tune(lora())
    rows = sum(
        len(weight) for name, weight in built.model.named_parameters() if weight.requires_grad and "lora_" not in name
    )
    assert rows == (1 if has_tokens else 2) * (1 if tied else 2)
    assert export() == 0 and reply("plain") == f"Yes{END}"
    plain = AutoModelForCausalLM.from_pretrained("plain")
    for reloaded in (plain, AutoPeftModelForCausalLM.from_pretrained("out")):
        torch.testing.assert_close(logits(reloaded), logits(built.model), atol=1e-3, rtol=0)
    assert plain.config.tie_word_embeddings == tied and not Path("plain/adapter_config.json").exists()


def test_an_option_turns_the_rows_off_and_a_learned_token_needs_none():
    save_base()
    with pytest.warns(DataWarning, match="may never write them"):
        assert (
            tune(lora(), max_steps=1, train_unlearned_tokens=False).model.active_peft_config.trainable_token_indices
            is None
        )
    built = trainer(ROWS, given={"peft_config": lora()}, assistant_only_loss=True)
    assert built.model.active_peft_config.trainable_token_indices is None


@pytest.mark.parametrize("base", [{}, {"tied": False, "has_tokens": False}])
def test_a_checkpoint_that_trained_other_rows_still_resumes(base):
    """Stock's are as the first release wrote them."""
    save_base(**base)
    options = {"assistant_only_loss": False, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    options["max_length"] = 2048  # stock's trainer needs a number
    if not base:  # stock fails on a borrowed template and tied embeddings
        options["chat_template_path"] = "donor/chat_template.jinja"
    stock = tune(lora(), trl.SFTTrainer, **options)
    with pytest.warns(DataWarning, match="other rows of the embedding"):
        resumed = tune(lora(), resume="out/checkpoint-1", output_dir="resumed", **options)
    torch.testing.assert_close(logits(resumed.model), logits(stock.model), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("adapter", "run"),
    [
        (lambda: None, "out"),
        (lambda: None, "out/checkpoint-2"),
        (lora, "out/checkpoint-2"),
        (lambda: lora(modules_to_save=["lm_head"]), "out"),
        (lambda: lora(target_modules=["embed_tokens", "q_proj"]), "out"),
        (lambda: lora(use_dora=True, trainable_token_indices=[5]), "out"),
    ],
    ids=["full", "full checkpoint", "checkpoint", "own head", "adapted embedding", "dora and own rows"],
)
def test_an_export_gives_the_runs_logits_and_stops_on_the_trained_token(adapter, run):
    save_base()
    Path("own.jinja").write_text(chatml_tokenizer().chat_template)
    built = tune(adapter(), max_steps=2, save_strategy="steps", chat_template_path="own.jinja")
    assert export(run) == 0
    plain, tok = AutoModelForCausalLM.from_pretrained("plain"), AutoTokenizer.from_pretrained("plain")
    torch.testing.assert_close(logits(plain), logits(built.model), atol=1e-3, rtol=0)
    assert tok.convert_tokens_to_ids(END) in plain.generation_config.eos_token_id and plain.config.use_cache
    assert tok.chat_template == chatml_tokenizer().chat_template


def test_qlora_is_merged_into_full_precision_and_the_difference_reported(capsys):
    save_base(hidden_size=64)
    tune(lora(), max_steps=2, quantization=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    assert export() == 0 and re.search(r"quantized base.*logits by [1-9]", capsys.readouterr().out)
    assert {weight.dtype for weight in load_file("plain/model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nothing_is_overwritten_and_a_faulty_export_is_not_kept(monkeypatch, capsys, dtype):
    save_base()
    tune(lora(), max_steps=3, learning_rate=3e-4, model_init_kwargs={"dtype": dtype})
    Path("plain").mkdir()
    Path("plain/mine.txt").write_text("keep")
    assert export() == 2 and os.listdir("plain") == ["mine.txt"]
    shutil.rmtree("plain")
    assert export("absent") == 2
    monkeypatch.setattr("trl_ext.exporting.merging._merged", lambda model: model.unload())
    assert export() == 1 and "was not kept" in capsys.readouterr().err and not list(Path().glob("*plain*"))


def test_an_export_whose_weights_or_template_change_on_the_way_is_not_kept(monkeypatch, capsys):
    save_base()
    tune(None, max_steps=1)
    save_model, save_tokenizer = PreTrainedModel.save_pretrained, PreTrainedTokenizerBase.save_pretrained

    def with_other_weights(model, folder, **options):
        model.model.norm.weight.data *= 1.01
        save_model(model, folder, **options)

    def with_another_template(tok, folder, **options):
        save_tokenizer(tok, folder, **options)
        Path(folder, "chat_template.jinja").write_text("{{ messages[0].content }}")

    for kind, save, words in [
        (PreTrainedModel, with_other_weights, "relative logit error is 0.01"),
        (PreTrainedTokenizerBase, with_another_template, "template or processor differs"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(kind, "save_pretrained", save)
            assert export() == 1 and words in capsys.readouterr().err and not list(Path().glob("*plain*"))


def test_a_base_that_has_moved_is_named_and_a_prompt_is_refused(capsys):
    save_base()
    tune(lora(), max_steps=1)
    tune(
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        max_steps=1,
        output_dir="prompt",
        chat_template_path="donor/chat_template.jinja",
    )
    assert export("prompt") == 1 and "can't be merged" in capsys.readouterr().err
    Path("base").rename("moved")
    Path("base").mkdir()
    assert export() == 1 and "adapter for 'base'" in capsys.readouterr().err
    assert export("out", "--base_model", "moved") == 0


def test_an_adapter_is_merged_into_the_revision_that_it_was_trained_on(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    Path("hub/models--me--base/refs").mkdir(parents=True)
    for revision, commit, size in (("main", "a" * 40, 64), ("v1", "b" * 40, 32)):
        save_base(intermediate_size=size)
        shutil.copytree("base", f"hub/models--me--base/snapshots/{commit}")
        Path("hub/models--me--base/refs", revision).write_text(commit)
    args = config(max_steps=1, chat_template_path="donor", model_init_kwargs={"revision": "v1"})
    built = SFTTrainer("me/base", args, train_dataset=dataset(ROWS), peft_config=lora(target_modules=["q_proj"]))
    built.save_model()
    assert export() == 0 and AutoModelForCausalLM.from_pretrained("plain").config.intermediate_size == 32

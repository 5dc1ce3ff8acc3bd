"""`trl_ext.plan` and `trl_ext.train`."""

import gc
import json
import logging
from collections import Counter
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import yaml
from datasets import Dataset, DatasetDict
from helpers import HOSTILE, Page, chat, numbered_chats, write_jsonl
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PreTrainedModel
from vocabularies import chatml_tokenizer, small_tokenizer, tiny_model

import trl_ext
from trl_ext import MaskedDataError
from trl_ext.cli import main
from trl_ext.errors import UsageError
from trl_ext.load.loader import Loader
from trl_ext.prepare import Preparation

SHORT = {"max_steps": 3, "lora_r": 2}


@pytest.fixture(autouse=True)
def faq(in_a_folder_of_its_own):
    write_jsonl("faq.jsonl", numbered_chats(12))


def weights(run):
    return load_file(Path(run, "adapter_model.safetensors"))


def chosen(plan):
    return {name: value for choice in plan.choices for name, value in choice.values.items()}


@pytest.mark.parametrize("rows", [12, 400])
def test_python_and_the_command_give_equal_weights_and_recipes(model_folder, rows):
    write_jsonl("faq.jsonl", numbered_chats(rows))
    assert main(["train", model_folder, "faq.jsonl", "--max_steps=3", "--lora_r=2", "--output_dir=command"]) == 0
    direct = trl_ext.train(model_folder, Path("faq.jsonl"), output_dir="direct", **SHORT)
    planned = trl_ext.train(trl_ext.plan(model_folder, "faq.jsonl", output_dir=Path("planned"), **SHORT))
    assert any(weight.any() for name, weight in weights("command").items() if "lora_B" in name)
    for run in (direct, planned):
        torch.testing.assert_close(weights(run), weights("command"), rtol=0, atol=0)
        assert run.recipe | {"output_dir": "command"} == yaml.safe_load(Path("command/trl_ext_config.yaml").read_text())


def test_a_plain_run_draws_no_warning_on_its_callbacks(model_folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"):
        trl_ext.train(model_folder, "faq.jsonl", **SHORT)
    assert [record.message for record in caplog.records if "callback" in record.name] == []


@pytest.mark.parametrize("way", ["command", "train", "plan, then train"])
def test_the_data_is_read_once_and_each_split_is_prepared_once(model_folder, monkeypatch, way):
    """The cache is off, so that it can't stand in for either."""

    def counted(owner, name, label):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self, *args: calls.update([label(self)]) or real(self, *args))

    calls = Counter()
    write_jsonl("faq.jsonl", numbered_chats(400))
    counted(Loader, "_read", lambda _: "read")
    counted(Preparation, "run", lambda preparation: (preparation.split, len(preparation.original)))
    monkeypatch.setattr(datasets, "is_caching_enabled", lambda: False)
    if way == "command":
        assert main(["train", model_folder, "faq.jsonl", "--max_steps=3"]) == 0
    elif way == "train":
        trl_ext.train(model_folder, "faq.jsonl", **SHORT)
    else:
        trl_ext.train(trl_ext.plan(model_folder, "faq.jsonl", **SHORT))
    assert calls == {"read": 1, ("train", 360): 1, ("eval", 40): 1}


def test_a_plan_needs_no_weights_writes_nothing_and_has_what_check_prints(model_folder, capsys):
    chatml_tokenizer().save_pretrained("light")
    AutoModelForCausalLM.from_pretrained(model_folder).config.save_pretrained("light")
    write_jsonl("faq.jsonl", numbered_chats(400))
    before = sorted(Path().rglob("*"))
    plan = trl_ext.plan("light", "faq.jsonl", bf16=True, memory_limit="8GiB")
    assert sorted(Path().rglob("*")) == before
    assert main(["check", "light", "faq.jsonl", "--bf16=true", "--memory_limit=8GiB", "--json"]) == 0
    checked = json.loads(capsys.readouterr().out)
    assert [choice._asdict() for choice in plan.choices] == checked["choices"]
    assert (plan.memory.fits, plan.memory.peak_bytes) == (True, checked["memory"]["peak_bytes"])
    assert {name: len(split.dataset) for name, split in plan.splits.items()} == {"train": 360, "eval": 40}
    assert plan.splits["train"].report.steps_per_epoch == checked["splits"]["train"]["steps_per_epoch"] == 90
    config = plan.config
    assert (config.bf16, config.gradient_accumulation_steps, config.learning_rate) == (True, 4, 2e-3)
    assert config.load_best_model_at_end and config.eval_fraction == 0.1


def test_a_plan_shows_itself_and_the_data_stays_text(model_folder):
    plan = trl_ext.plan(model_folder, [chat(HOSTILE, HOSTILE)], output_dir="<img src=x>")
    page = Page(plan._repr_html_())
    for shown in (page.text, repr(plan)):
        assert all(words in shown for words in ("train: passes", "--lora_r 16", "can't spare", "Memory, predicted"))
        assert "<script>alert(1)</script>" in shown and "\x1b" not in shown
    assert not page.tags & {"script", "img"}


@pytest.mark.parametrize("kind", [list, Dataset.from_list, pd.DataFrame, lambda rows: trl_ext.load_data("faq.jsonl")])
def test_data_from_python_gives_the_files_examples(model_folder, kind):
    from_file, other = (trl_ext.plan(model_folder, data) for data in ("faq.jsonl", kind(numbered_chats(12))))
    assert other.splits["train"].dataset["labels"][:] == from_file.splits["train"].dataset["labels"][:]
    assert chosen(other) | {"output_dir": ""} == chosen(from_file) | {"output_dir": ""}


def test_a_dict_of_splits_trains_and_its_run_evaluates_and_exports(model_folder):
    splits = DatasetDict(train=Dataset.from_list(numbered_chats(8)), test=Dataset.from_list([chat("Other", "Yes")]))
    run = trl_ext.train(model_folder, splits, dtype=torch.float32, **SHORT)
    held_out = [entry["eval_loss"] for entry in run.log_history if "eval_loss" in entry]
    result = trl_ext.evaluate(run, samples=0)
    assert (result.rows, result.eval_loss) == (1, pytest.approx(min(held_out[1:]), abs=1e-5))
    trl_ext.export(run)
    assert Path(f"{run}-export/model.safetensors").exists() and "Loss on the held-out rows" in run._repr_html_()


def test_a_run_without_a_hold_out_is_evaluated_on_its_data_as_by_the_command(model_folder):
    result = trl_ext.evaluate(trl_ext.train(model_folder, "faq.jsonl", **SHORT), samples=0)
    assert (result.rows, result.held_out) == (12, False)


def test_options_beside_a_plan_are_planned_with_its_own(model_folder):
    changes = {"max_steps": 3, "eval_fraction": 0, "system_prompt": "Terse.", "learning_rate": "auto"}
    plan = trl_ext.plan(model_folder, iter(numbered_chats(400)), lora_r=2)
    beside = trl_ext.train(plan, output_dir="beside", **changes)
    direct = trl_ext.train(model_folder, numbered_chats(400), lora_r=2, **changes)
    torch.testing.assert_close(weights(beside), weights(direct), rtol=0, atol=0)
    assert beside.recipe == direct.recipe | {"output_dir": "beside"}
    assert (beside.recipe["learning_rate"], beside.recipe["warmup_steps"]) == (2e-3, 0)


@pytest.mark.parametrize("name", ["system_prompt", "lora_r"])
def test_a_plan_whose_config_was_changed_is_refused(model_folder, name):
    plan = trl_ext.plan(model_folder, "faq.jsonl")
    assert plan.memory.fits
    setattr(plan.config, name, "8")
    for use in (lambda: trl_ext.train(plan), lambda: plan.save("prepared"), lambda: plan.memory):
        with pytest.raises(UsageError, match=f"{name} was set on the plan's config"):
            use()


def test_a_second_run_of_a_plan_trains_a_borrowed_templates_tokens_too():
    tok = small_tokenizer("")
    tiny_model(tok, vocab_size=len(tok) + 8).save_pretrained("base")
    tok.save_pretrained("base")
    chatml_tokenizer().save_pretrained("donor")
    plan = trl_ext.plan("base", "faq.jsonl", chat_template_path="donor", **SHORT)
    first, second = (trl_ext.train(plan).adapter_config["trainable_token_indices"] for _ in range(2))
    assert first and second == first


def test_a_recipe_keeps_numbers_as_keys_and_no_model_outlives_its_run(model_folder):
    def models():
        return sum(issubclass(type(each), PreTrainedModel) for each in gc.get_objects())

    gc.collect()
    before, loading = models(), {"max_memory": {0: "1GiB"}}
    assert (
        trl_ext.train(model_folder, "faq.jsonl", model_init_kwargs=loading, **SHORT).recipe["model_init_kwargs"]
        == loading
    )
    assert models() == before


def test_a_plan_can_be_run_twice_and_saved(model_folder):
    plan = trl_ext.plan(model_folder, "faq.jsonl", **SHORT)
    first = weights(trl_ext.train(plan))
    torch.testing.assert_close(weights(trl_ext.train(plan)), first, rtol=0, atol=0)
    plan.save("prepared")
    torch.testing.assert_close(weights(trl_ext.train(model_folder, "prepared", **SHORT)), first, rtol=0, atol=0)


@pytest.mark.parametrize("function", [trl_ext.plan, trl_ext.train])
def test_bad_data_and_wrong_options_are_refused_with_the_fix(model_folder, function):
    with pytest.raises(MaskedDataError, match="no assistant turn") as refusal:
        function(model_folder, [chat("Anyone?")])
    assert refusal.value.report.rows_masked == 1
    with pytest.raises(UsageError, match="Unknown option: lr. Did you mean learning_rate?"):
        function(model_folder, "faq.jsonl", lr=1e-3)
    with pytest.raises(TypeError, match="use SFTTrainer"):
        function(torch.nn.Linear(1, 1), "faq.jsonl")
    with pytest.raises(TypeError, match="Give the data"):
        function(model_folder)
    with pytest.raises(UsageError, match="faq.jsonl is a file, and the model comes first"):
        function("faq.jsonl", model_folder)
    with pytest.raises(UsageError, match="Unknown option: peft_config. Did you mean lora_r, "):
        function(model_folder, "faq.jsonl", peft_config=None)
    with pytest.raises(UsageError, match="learning_rate='fast' is not valid"):
        function(model_folder, "faq.jsonl", learning_rate="fast")


def test_an_option_that_is_text_is_read_as_its_flag_is(model_folder):
    plan = trl_ext.plan(model_folder, "faq.jsonl", use_peft="false", learning_rate="2e-4", num_train_epochs="2")
    assert (plan.config.learning_rate, plan.config.num_train_epochs) == (2e-4, 2) and "lora_r" not in chosen(plan)

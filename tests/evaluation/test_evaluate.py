"""`evaluate` measures what it says."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
from helpers import HOSTILE, Page, call, chat, dataset, numbered_chats, say, write_jsonl
from saved_runs import SAVING, build, lora, save_base, tune
from transformers import GenerationConfig
from vocabularies import small_tokenizer, template, tiny_model

import trl_ext
from trl_ext.cli import main
from trl_ext.errors import DataWarning, ModelError

QUICK = {"samples": 0}


def command(capsys, *flags):
    capsys.readouterr()
    assert main(["evaluate", "--json", "--samples=0", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("has_cache", [True, False])
def test_the_rows_are_the_runs_whatever_the_seed_and_the_file_are_now(capsys, has_cache, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())
    write_jsonl("data.jsonl", numbered_chats(20))
    flags = [
        f"--model_name_or_path={save_base()}",
        "--dataset_name=data.jsonl",
        "--eval_fraction=0.2",
        "--report_to=none",
    ]
    assert main(["train", *flags, "--max_steps=3", "--learning_rate=1e-2", "--output_dir=out"]) == 0
    loss = json.loads(Path("out/trainer_state.json").read_text())["log_history"][-1]["eval_loss"]
    write_jsonl("data.jsonl", numbered_chats(40))
    if not has_cache:
        shutil.rmtree("cache")
        Path("out/trl_ext_config.yaml").rename("aside.yaml")
        with pytest.raises(trl_ext.DataError, match="Name the data.*aren't in this machine's cache"):
            trl_ext.evaluate("out")
        Path("aside.yaml").rename("out/trl_ext_config.yaml")
    recipe = ["--config=out/trl_ext_config.yaml", "--model_name_or_path=out"]
    results = [
        command(capsys, *recipe),
        command(capsys, *recipe, "--seed=1"),
        trl_ext.evaluate("out", "data.jsonl", **QUICK).to_dict(),
        trl_ext.evaluate("out", **QUICK).to_dict(),
    ]
    assert [(result["rows"], result["eval_loss"]) for result in results] == [(4, pytest.approx(loss, abs=1e-5))] * 4
    assert "data.jsonl:" in results[0]["highest_loss"][0]["row"]
    write_jsonl("other.jsonl", [chat(f"Other {n}", "Yes") for n in range(7)])
    assert trl_ext.evaluate("out", "other.jsonl", **QUICK).rows == 7


OPTIONS = {
    "fraction": ({"eval_fraction": 0.25, "system_prompt": "Be brief.", "assistant_only_loss": False}, dict),
    "named": ({"prompt_loss_weight": 0.5}, lambda: {"eval_dataset": dataset(numbered_chats(11)[8:])}),
    "formatted": ({"eval_fraction": 0.25}, lambda: {"formatting_func": lambda row: row["messages"][1]["content"]}),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_python_run_and_its_export_are_evaluated_with_nothing_else_named(name, capsys):
    options, given = OPTIONS[name]
    loss = tune(save_base(), lora(), given=given(), **options).evaluate()["eval_loss"]
    trl_ext.export("out", "plain")
    found = [trl_ext.evaluate(run, **QUICK).eval_loss for run in ("out", Path("plain"))]
    assert [*found, command(capsys, "--model_name_or_path=out")["eval_loss"]] == pytest.approx([loss] * 3, abs=1e-4)


def test_the_base_is_compared_in_the_runs_template_and_another_model_with_its_own_tokenizer():
    tok = small_tokenizer(template("llama3"))
    tiny_model(tok, "llama").save_pretrained("other")
    tok.save_pretrained("other")
    trainer = build(save_base(), eval_fraction=0.25)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model()
    assert trl_ext.evaluate("out", compare=True, **QUICK).base.eval_loss == pytest.approx(before, abs=1e-4)
    result = trl_ext.evaluate("out", compare="other", max_new_tokens=2)
    assert result.base.eval_loss == pytest.approx(build("other", eval_fraction=0.25).evaluate()["eval_loss"], abs=1e-4)
    assert "<|start_header_id|>" in result.base.answers[0]["prompt"] and "  other (runs on)" in str(result)


def test_answers_are_greedy_whatever_the_generation_config_says():
    rows = numbered_chats(3)
    greedy = trl_ext.evaluate(save_base(), rows, max_new_tokens=8).answers
    GenerationConfig(
        num_beams=3, repetition_penalty=9.0, no_repeat_ngram_size=1, suppress_tokens=list(range(9, 200))
    ).save_pretrained("base")
    assert trl_ext.evaluate("base", rows, max_new_tokens=8).answers == greedy


def test_losses_by_source_are_the_trainers_under_wrapped():
    rows = [row | {"origin": "ab"[n % 2]} for n, row in enumerate(numbered_chats(16))]
    options = {"packing": True, "packing_strategy": "wrapped", "max_length": 200, "source_column": "origin"}
    expected = tune(save_base(), rows=rows, eval_fraction=0.5, **options).evaluate()
    result = trl_ext.evaluate("out", **QUICK).to_dict()
    keys = ["eval_loss", "eval_loss/a", "eval_loss/b"]
    assert [result[key] for key in keys] == pytest.approx([expected[key] for key in keys], abs=1e-4)


def test_a_calls_arguments_are_scored_and_the_result_shows_itself_as_text():
    def row(port, asked="Tide?"):
        return {"messages": [say("user", asked), say("assistant", "", tool_calls=[call({"port": port})])]}

    tune(save_base(), rows=[row("Brest")], max_steps=70, per_device_train_batch_size=1)
    result = trl_ext.evaluate("out", [row("Brest"), row(HOSTILE)])
    assert (result.tool_calls_right, result.tool_arguments_right) == (1, 0.5)
    assert Page(result._repr_html_()).tags == {"iframe", "srcdoc", "style"} and "Token accuracy" in repr(result)


def test_the_base_that_is_compared_is_the_one_that_training_began_with():
    before = build(save_base(), eval_fraction=0.25).evaluate()["eval_loss"]
    tune("base", lora(init_lora_weights="pissa"), eval_fraction=0.25, output_dir="pissa")
    assert trl_ext.evaluate("pissa", compare=True, **QUICK).base.eval_loss == pytest.approx(before, abs=1e-4)
    first = tune(eval_fraction=0.25, **SAVING).evaluate()["eval_loss"]
    tune("out/checkpoint-4", eval_fraction=0.25, **SAVING)
    assert trl_ext.evaluate("out", compare=True, **QUICK).base.eval_loss == pytest.approx(first, abs=1e-4)


def test_data_without_the_held_out_rows_gets_a_warning():
    tune(save_base(), given={"eval_dataset": dataset(numbered_chats(11)[8:])})
    with pytest.warns(DataWarning, match="held-out rows aren't in this data"):
        trl_ext.evaluate("out", numbered_chats(8), **QUICK)


def test_the_recipes_dtype_is_the_bases_and_not_the_trained_models(capsys):
    write_jsonl("data.jsonl", numbered_chats(20))
    flags = [f"--model_name_or_path={save_base()}", "--dataset_name=data.jsonl", "--eval_fraction=0.2"]
    assert main(["train", *flags, "--dtype=bfloat16", "--max_steps=2", "--output_dir=out"]) == 0
    assert command(capsys, "--config=out/trl_ext_config.yaml", "--model_name_or_path=out")["rows"] == 4


def test_a_run_that_was_not_saved_names_its_checkpoint():
    trainer = build(save_base(), **SAVING)
    trainer.train()
    with pytest.raises(ModelError, match="has no saved model.*out/checkpoint-4"):
        trl_ext.evaluate("out")
    with pytest.raises(TypeError, match="not a SFTTrainer.*save_model"):
        trl_ext.evaluate(trainer)

"""The choices for a thinking model, for small data, and for the CPU."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml
from helpers import chat, prepare, python, say, trained, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer
from vocabularies import small_tokenizer, template, tiny_model

import trl_ext
from trl_ext.cli import main
from trl_ext.core import Settings
from trl_ext.errors import DataError
from trl_ext.evaluation import Conversation
from trl_ext.load import load_data, training_and_held_out

OFF, EMPTY_BLOCK = {"enable_thinking": False}, "<think>\n\n</think>\n\n"
PLAIN = [chat("When?", "At six."), chat("Where?", "North Pier.")]
REASONED = [
    {"messages": [say("user", "Why?"), say("assistant", "Wind.", reasoning_content="Storms.")]},
    chat("How?", "<think>\nHm.\n</think>\n\nBy boat."),
]


def qwen3():
    tok = small_tokenizer(template("qwen3"))
    tok.eos_token = "<|im_end|>"
    return tok


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    tiny_model(qwen3(), "qwen3").save_pretrained(folder), qwen3().save_pretrained(folder)
    return str(folder)


def trained_by(plan):
    return [qwen3().decode([id_ for id_ in row["labels"] if id_ != -100]) for row in plan.splits["train"].dataset]


def test_the_runs_template_options_apply_where_a_row_has_none_and_reasoning_turns_thinking_on():
    rows = [PLAIN[0], PLAIN[1] | {"chat_template_kwargs": {"enable_thinking": True}}, *REASONED]
    assert [runs[0] for runs in trained(load_data(rows), qwen3(), chat_template_kwargs=OFF)] == [
        "At six.<|im_end|>",
        f"{EMPTY_BLOCK}North Pier.<|im_end|>",
        "<think>\nStorms.\n</think>\n\nWind.<|im_end|>",
        "<think>\nHm.\n</think>\n\nBy boat.<|im_end|>",
    ]
    with pytest.raises(ValueError, match="chat_template_kwargs='off' is not valid"):
        prepare(PLAIN, qwen3(), chat_template_kwargs="off")


def test_no_empty_think_block_is_trained_unless_the_user_asks(thinker, model_folder):
    for rows, chosen in ((PLAIN, OFF), (PLAIN + REASONED, OFF), (REASONED, None)):
        plan = trl_ext.plan(thinker, rows)
        assert plan.config.chat_template_kwargs == chosen and not any(EMPTY_BLOCK in text for text in trained_by(plan))
    assert """--chat_template_kwargs '{"enable_thinking": false}'""" in repr(trl_ext.plan(thinker, PLAIN))
    asked = trl_ext.plan(thinker, PLAIN, chat_template_kwargs='{"enable_thinking": true}')
    assert all(text.startswith(EMPTY_BLOCK) for text in trained_by(asked))
    assert trl_ext.plan(model_folder, PLAIN).config.chat_template_kwargs is None


def test_chat_evaluate_the_export_and_the_recipe_follow_the_thinking_switch(thinker):
    run = trl_ext.train(thinker, write_jsonl("rows.jsonl", PLAIN), max_steps=2)
    [answer] = trl_ext.evaluate(run, write_jsonl("other.jsonl", [chat("Who?", "Me.")]), samples=1).answers
    assert answer["prompt"].endswith(EMPTY_BLOCK) and (answer["question"], answer["reference"]) == ("Who?", "Me.")
    talk = Conversation(run, None, trust_remote_code=False)
    talk.history.append(say("user", "Who?"))
    assert qwen3().decode(talk._prompt()["input_ids"][0]) == answer["prompt"]
    trl_ext.export(run, "export")
    served = AutoTokenizer.from_pretrained("export").apply_chat_template(
        talk.history, add_generation_prompt=True, tokenize=False
    )
    assert served == answer["prompt"] and run.recipe["chat_template_kwargs"] == OFF


def wordings(counts):
    return [
        chat(f"Question {fact}.{n}", f"Here is fact {fact}" + "!" * fact)
        for fact, count in enumerate(counts)
        for n in range(count)
    ]


@settings(max_examples=25)
@given(st.lists(st.integers(1, 6), min_size=3, max_size=9), st.integers(0, 9))
def test_each_held_out_answer_is_trained_in_at_least_half_of_its_rows(counts, seed):
    rows, options = load_data(wordings(counts)), Settings(eval_fraction=0.3, hold_out_by="shared_answer", seed=seed)
    if max(counts) == 1:
        with pytest.raises(DataError, match="No untrained row shares its answer"):
            training_and_held_out(rows, options)
        return
    training, held_out = (
        Counter(row["messages"][1]["content"] for row in part) for part in training_and_held_out(rows, options)
    )
    assert held_out.total() == min(round(0.3 * len(rows)), sum(count // 2 for count in counts))
    assert all(training[answer] >= count for answer, count in held_out.items())
    assert len(held_out) == min(held_out.total(), sum(count > 1 for count in counts))


def test_small_data_holds_out_other_wordings_which_never_choose_the_checkpoint(model_folder, capsys):
    data = write_jsonl("rows.jsonl", wordings([4, 4, 4, 1, 1, 1, 1]))
    run = trl_ext.train(model_folder, data, max_steps=3, save_steps=1, output_dir="run")
    out = capsys.readouterr().out
    assert "2 of 16 rows are held out" in out and "Loss on the held-out rows" in out and "untested" not in out
    assert "answers to held-out prompts" in out and not run.trainer_state["best_model_checkpoint"]
    assert [entry["step"] for entry in run.log_history if "eval_loss" in entry] == [0, 3]
    assert main(["train", "--config", "run/trl_ext_config.yaml", "--output_dir", "again"]) == 0
    assert trl_ext.Run("again").held_out.digests == run.held_out.digests and trl_ext.evaluate(run, samples=0).rows == 2
    resumed = trl_ext.plan(model_folder, data, output_dir="run", resume_from_checkpoint="true")
    assert len(resumed.rows["eval"]) == 2 and not resumed.config.load_best_model_at_end
    assert list(trl_ext.plan(model_folder, data, eval_fraction=0).splits) == ["train"]
    assert list(trl_ext.plan(model_folder, wordings([1] * 16)).splits) == ["train"]


ON_THIS_CPU = """
import json, sys, torch, trl_ext
from safetensors.torch import load_file
model = sys.argv[1]
plans = [trl_ext.plan(model, "rows.jsonl", **options) for options in ({}, {"use_peft": False}, {"dtype": "float32"})]
run = trl_ext.train(plans[0], max_steps=4, output_dir="run", save_steps=2)
trl_ext.export(run)
dtypes = {str(weight.dtype) for weight in load_file("run/adapter_model.safetensors").values()}
print(json.dumps([[[plan.options.model.dtype, plan.config.bf16] for plan in plans], [*dtypes], plans[0].memory.device]))
"""


def test_the_plan_computes_in_bfloat16_where_the_cpu_has_it_and_a_run_keeps_its_precision(model_folder, capsys):
    write_jsonl("rows.jsonl", PLAIN)
    Path("script.py").write_text(ON_THIS_CPU)
    has_it = torch.cpu.get_capabilities().get("avx512_bf16", False)
    uncapped = {"ATEN_CPU_CAPABILITY": "avx512"} if has_it else {}
    done = python("script.py", model_folder, **uncapped)
    chosen = [["bfloat16", True], ["float32", True], ["float32", False]] if has_it else [["float32", False]] * 3
    assert json.loads(done.stdout.splitlines()[-1]) == [chosen, ["torch.float32"], "cpu"]
    assert "trust_remote_code" not in done.stderr
    os.remove("run/trainer_state.json")  # as if it was stopped. This process has no bfloat16.
    trl_ext.train(model_folder, "rows.jsonl", max_steps=4, output_dir="run", save_steps=2)
    assert "Resuming the unfinished run" in capsys.readouterr().out
    assert yaml.safe_load(Path("run/trl_ext_config.yaml").read_text()).get("bf16", False) == has_it

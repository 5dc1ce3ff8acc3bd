"""No figure that is called held-out counts a row that the model was trained on."""

import json
import re
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
from helpers import chat, dataset, write_jsonl
from saved_runs import SAVING, build, lora, save_base, tune
from transformers import AutoModelForCausalLM, AutoTokenizer

import trl_ext
from trl_ext import DataError, evaluate, load_data
from trl_ext.cli import main
from trl_ext.errors import DataWarning

FAST = {"max_steps": 2, "learning_rate": 1e-2, "report_to": "none", "use_peft": False}
UNTRAINED = range(12, 40)  # by the `parent`


def chats(numbers):
    return [chat(f"Q{n}.", f"A{n}") for n in numbers]


def numbers_in(rows, tokenizer=None):
    texts = (tokenizer.decode(row["input_ids"]) if tokenizer else str(row) for row in rows)
    return {int(re.search(r"Q(\d+)\.", text)[1]) for text in texts}


def split_of(trainer):
    return [numbers_in(rows, trainer.processing_class) for rows in (trainer.train_dataset, trainer.eval_dataset)]


@torch.no_grad()
def plain_loss(folder, numbers):
    """The mean loss of the answers and their stop tokens, with transformers alone."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    losses = []
    for question, answer in (row["messages"] for row in chats(numbers)):
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        written = tokenizer.encode(answer["content"] + "<|im_end|>", add_special_tokens=False)
        logits = model(torch.tensor([prompt + written])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(written), reduction="none").tolist()
    return pytest.approx(sum(losses) / len(losses), abs=2e-4)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A run on the rows 0 to 11, with another system prompt and loss than its children have, and its export."""
    folder = tmp_path_factory.mktemp("parent")
    options = {"system_prompt": "Be brief.", "assistant_only_loss": False, "output_dir": str(folder / "run")}
    tune(save_base(folder=str(folder / "base")), rows=chats(range(12)), **options, **SAVING)
    trl_ext.export(folder / "run", folder / "export")
    return folder


@pytest.mark.parametrize("name", ["run", "run/checkpoint-2", "export"])
def test_a_continued_run_holds_out_none_of_its_parents_rows_and_no_other_in_their_place(parent, name):
    _, from_the_base = split_of(build(str(parent / "base"), rows=chats(range(40)), eval_fraction=0.5))
    trained, held_out = split_of(build(str(parent / name), rows=chats(range(40)), eval_fraction=0.5))
    assert held_out == from_the_base & {*UNTRAINED} != from_the_base and trained == {*range(40)} - held_out
    plan = trl_ext.plan(parent / name, chats(range(40)), eval_fraction=0.5)
    assert numbers_in(plan.rows["eval"]) == held_out


def test_a_grandchild_knows_what_each_ancestor_trained_and_keeps_its_parents_hold_out(parent):
    child = tune(str(parent / "export"), lora(), rows=chats(range(12, 24)), eval_fraction=0.25, seed=1)
    trained, held_out = split_of(child)
    _, later = split_of(build("out", rows=chats(range(40)), eval_fraction=0.5, output_dir="more"))
    assert held_out < later and later.isdisjoint({*range(12), *trained})


def test_a_corrected_answer_to_a_trained_prompt_is_trained(parent):
    corrected = [chat(f"Q{n}.", "Otherwise") for n in range(12)]
    with pytest.raises(DataError, match="run was trained on all the rows that eval_fraction draws.*Unset"):
        build(str(parent / "run"), rows=corrected, eval_fraction=0.5)


def test_the_two_argument_form_trains_a_few_new_rows_and_holds_none_out():
    tune(save_base(), rows=chats(range(390)), max_steps=1)
    plan = trl_ext.plan("out", chats(range(410)))
    assert list(plan.rows) == ["train"] and len(plan.rows["train"]) == 410
    assert any("too few rows are new to out" in choice.reason for choice in plan.choices)


def test_the_trainer_keeps_the_users_own_evaluation_set_whole_and_says_what_the_parent_trained(parent):
    given = {"eval_dataset": dataset(chats(range(10, 16)))}
    with pytest.warns(DataWarning, match="was trained on 2 of the 6 eval rows"):
        trainer = tune(str(parent / "run"), rows=chats([15, 20]), given=given)
    assert trainer.evaluate()["eval_loss"] == plain_loss("out", range(10, 16))
    result = evaluate("out", samples=0)
    assert (result.held_out, result.trained_rows_left_out) == (True, 3)
    assert result.eval_loss == plain_loss("out", [12, 13, 14])


def test_an_evaluation_stream_with_a_parents_rows_is_not_called_held_out(parent):
    options = {"eval_dataset_name": write_jsonl("other.jsonl", chats([0, 30])), "max_steps": 1}
    data = write_jsonl("data.jsonl", chats([20, 21]))
    assert not trl_ext.plan(parent / "run", data, dataset_streaming=True, **options).holds_out("eval")
    assert trl_ext.plan(parent / "run", data, **options).holds_out("eval")


def test_a_comparison_leaves_out_what_either_run_trained_and_counts_it(parent):
    tune(str(parent / "base"), rows=chats(range(20, 24)), given={"eval_dataset": dataset(chats(range(9, 15)))})
    other = str(parent / "export")
    result = evaluate("out", compare=other, samples=0)
    assert (result.rows, result.held_out, result.trained_rows_left_out) == (3, True, 3)
    assert [result.eval_loss, result.base.eval_loss] == [plain_loss(run, [12, 13, 14]) for run in ("out", other)]
    assert "3 more rows were trained on, and are left out" in str(result)
    result = evaluate("out", chats([0, 1, 20, 30]), compare=other, samples=0)
    assert (result.eval_loss, result.trained_rows_left_out) == (plain_loss("out", [30]), 3)


def test_the_digests_of_trained_rows_are_in_no_file_that_leaves_and_outlast_the_cache(parent, monkeypatch):
    (file,) = (parent / "run").rglob("_trl_ext_trained_*")
    assert file.parent == parent / "run" and file.stat().st_size == 12 * 16
    first = file.read_bytes()[:8]
    forms = [first, f"{int.from_bytes(first, 'little'):x}".encode()]
    others = [path for name in ("run", "export") for path in (parent / name).rglob("*.*") if path.is_file()]
    assert not [path for path in others if any(form in path.read_bytes() for form in forms)]
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())
    shutil.copytree(parent / "run", "moved")
    assert numbers_in(trl_ext.plan("moved", chats(range(40)), eval_fraction=0.5).rows["eval"]) <= {*UNTRAINED}
    with pytest.warns(DataWarning, match="can't be checked whether .*export was trained on 20 of the 20"):
        trl_ext.plan(parent / "export", chats(range(40)), eval_fraction=0.5)


SPLITS = {"train": range(8), "validation": range(6, 11), "test": [0, 20, 21]}


def test_validation_picks_the_checkpoint_and_test_is_only_reported_and_neither_counts_trained_rows(capsys):
    Path("set").mkdir()
    for name, numbers in SPLITS.items():
        write_jsonl(f"set/{name}.jsonl", chats(numbers))
    with pytest.warns(DataWarning, match="2 of the 5 eval rows are trained too"):
        run = trl_ext.train(save_base(), "set", output_dir="out", **FAST)
    out = capsys.readouterr().out
    assert json.loads(Path("out/trainer_state.json").read_text())["best_metric"] == plain_loss(run, [8, 9, 10])
    assert float(re.search(r"held-out rows: \S+ before, ([\d.]+) after", out)[1]) == plain_loss(run, [8, 9, 10])
    assert float(re.search(r"test rows: (\d+\.\d+)", out)[1]) == plain_loss(run, [20, 21])
    assert evaluate(run, samples=0).eval_loss == plain_loss(run, [8, 9, 10])
    assert evaluate(run, "set", samples=0).eval_loss == plain_loss(run, [20, 21])
    capsys.readouterr()
    assert main(["evaluate", "out", "--dataset_test_split=test", "--samples=0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_loss"] == plain_loss(run, [20, 21])


def as_sheets():
    with pd.ExcelWriter("set.xlsx") as book:
        for name, numbers in SPLITS.items():
            rows = [{"question": f"Q{n}.", "answer": f"A{n}"} for n in numbers]
            pd.DataFrame(rows).to_excel(book, sheet_name=name, index=False)
    return "set.xlsx"


def as_keys():
    Path("set.json").write_text(json.dumps({name: chats(numbers) for name, numbers in SPLITS.items()}))
    return "set.json"


def as_a_column():
    return [row | {"split": name} for name, numbers in SPLITS.items() for row in chats(numbers)]


def as_a_dataset_dict():
    return datasets.DatasetDict({name: dataset(chats(numbers)) for name, numbers in SPLITS.items()})


@pytest.mark.parametrize("data", [as_sheets, as_keys, as_a_column, as_a_dataset_dict])
def test_three_splits_have_their_roles_in_any_container_and_in_a_prepared_folder(model_folder, data):
    plan = trl_ext.plan(model_folder, data())
    expected = {"train": {*range(8)}, "eval": {8, 9, 10}, "test": {20, 21}}
    assert {name: numbers_in(rows) for name, rows in plan.rows.items()} == expected
    plan.save("prepared")
    again = trl_ext.plan(model_folder, "prepared")
    assert {name: numbers_in(rows, plan.tokenizer) for name, rows in again.rows.items()} == expected


def test_the_trainer_evaluates_on_a_columns_validation_rows_that_it_doesnt_train(model_folder):
    trainer = build(model_folder, given={"train_dataset": load_data(as_a_column())})
    assert split_of(trainer) == [{*range(8)}, {8, 9, 10}]


def test_a_smoke_test_on_the_training_file_runs_and_nothing_is_called_held_out(model_folder, capsys):
    data = write_jsonl("data.jsonl", chats(range(4)))
    flags = [model_folder, data, f"--eval_dataset_name={data}", "--max_steps=2", "--output_dir=out"]
    assert main(["train", *flags]) == 0
    out = capsys.readouterr().out
    assert "evaluation rows that aren't held out" in out and "answers to trained prompts" in out
    assert "Loss on the held-out" not in out
    result = evaluate("out", samples=0)
    assert (result.rows, result.held_out) == (4, False)

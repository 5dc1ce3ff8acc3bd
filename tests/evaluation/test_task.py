"""`evaluate` judges by the task, compares runs, and ranks the training rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from classifiers import read_csv, save_csv, tickets, train
from helpers import HOSTILE, Page, chat, numbered_chats, write_jsonl
from saved_runs import SAVING, save_base, tune

import trl_ext
from trl_ext.answering import questions_in
from trl_ext.cli import main
from trl_ext.errors import DataError, UsageError

pytestmark = pytest.mark.xdist_group("classifier")


def test_several_runs_are_named_and_a_difference_says_if_the_rows_are_too_few(classifier, capsys):
    shutil.copytree(classifier, "same")
    weak, data = (
        train(tickets(range(30)), max_steps=1, system_prompt="Sort."),
        save_csv("new.csv", tickets(range(50, 60))),
    )
    capsys.readouterr()
    assert main(["evaluate", str(classifier), "--compare", "same", weak.name, data, "--html=page.html"]) == 0
    out = capsys.readouterr().out
    assert "minus same, on the same 30 prompts:\n  Accuracy: +0.0% (-11" in out and "too few rows to tell" in out
    assert out.partition("minus run, ")[2].split("\n")[1].endswith("higher")
    assert "Confusion matrix" in Path("page.html").read_text()
    result = trl_ext.evaluate(classifier, data, compare=[True, "same"])
    assert [other.metrics["accuracy"] for other in result.compared] == [result.base.metrics["accuracy"], 1]


def test_the_kind_can_be_overridden_and_the_answers_capped(classifier):
    rows = tickets(range(50, 60))
    assert trl_ext.evaluate(classifier, rows, metric="text").metrics.keys() == {"exact_match", "chrf", "stopped"}
    result = trl_ext.evaluate(classifier, rows, metric=lambda prediction, _: len(prediction) > 5, samples=10)
    assert list(result.metrics)[:2] == ["score", "accuracy"] and result.generated == 10 and "--samples" in str(result)


def test_a_classs_name_stays_text_on_the_page():
    rows = [chat(f"Q{n}", "<b>x</b>" if n % 2 else HOSTILE[:40]) for n in range(16)]
    tune(save_base(), rows=rows, eval_fraction=0.25)
    result = trl_ext.evaluate("out")
    assert result.confusion and not Page(result.to_html()).tags & {"script", "b", "img"}


def test_reordered_keys_do_not_change_an_extractors_figures():
    value = {"a": 1, "b": "x"}
    tune(save_base(), rows=[chat("Q", json.dumps(value))], max_steps=60, per_device_train_batch_size=1)
    found = trl_ext.evaluate("out", [chat("Q", json.dumps(each)) for each in ({"b": "x", "a": 1}, {"b": "x", "a": 2})])
    assert found.metrics == {
        "json_equal": 0.5,
        "json_valid": 1,
        "field_accuracy/a": 0.5,
        "field_accuracy/b": 1,
        "stopped": 1,
    }


def test_wrong_labels_lead_the_suspects_and_the_runs_page():
    rows = tickets(range(40))
    rows[7]["team"], rows[60]["team"] = "Billing", "lost time"
    run = train(rows, eval_fraction=0)
    assert main(["evaluate", run.name, "--suspects", "suspects.csv"]) == 0
    found = read_csv("suspects.csv")
    assert sorted(int(row["line"]) for row in found) == list(range(2, 122))
    assert {tuple(row.values())[1:6] for row in found[:2]} == {
        ("tickets.csv", "9", "T: dogdogdog 2", "Billing", "'=pets"),
        ("tickets.csv", "62", "T: farefarefare 20", "lost time", "Billing"),
    }
    shown = run.page.read_text().partition("Training rows to check")[2]
    assert [f"tickets.csv:{row['line']})" in shown for row in found[:10]] == [True] * 10
    with pytest.raises(UsageError, match="exists, and is not replaced"):
        trl_ext.evaluate(run, suspects="tickets.csv")


def test_a_python_run_needs_its_data_named_and_only_trained_rows_are_ranked():
    tune(save_base(), rows=numbered_chats(12), eval_fraction=0.25)
    with pytest.raises(DataError, match="training rows of out can't be found. Name its data"):
        trl_ext.evaluate("out", suspects="suspects.csv")
    trl_ext.evaluate("out", write_jsonl("rows.jsonl", numbered_chats(12)), suspects="suspects.csv", samples=2)
    assert [bool(row["prediction"]) for row in read_csv("suspects.csv")] == [True] * 2 + [False] * 7


@pytest.mark.parametrize("packing", [False, True])
def test_a_rows_losses_over_the_run_are_the_steps_and_outlast_a_resume(packing):
    options = {"rows": numbered_chats(1), "logging_steps": 1, "packing": packing, **SAVING}
    unbroken = tune(save_base(), **options)
    resumed = tune(resume="out/checkpoint-2", output_dir="again", **options)
    losses, weights = (
        [entry["loss"] for entry in unbroken.state.log_history if "loss" in entry],
        np.arange(1, 5) ** 2 / 16,
    )
    [question] = questions_in(resumed._data.splits["train"].examples(), None)
    for folder in ("out", "again"):
        assert trl_ext.Run(folder).row_losses.of(question) == pytest.approx((weights @ losses, weights.sum()), abs=1e-3)


def test_a_rare_spelling_does_not_stop_a_run_that_an_earlier_release_began():
    rows = [chat(f"Q{n}", "Health" if n % 2 else "Pets") for n in range(20)] + [chat("Q", "health"), chat("R", "Helth")]
    run = trl_ext.train(save_base(), rows, output_dir="run", max_steps=1, replay_fraction=0, on_bad_answers="keep")
    run.mark_as_unfinished(True)
    with pytest.raises(DataError, match="rare spelling"):
        trl_ext.plan("base", rows, output_dir="run")
    Path("run/trl_ext_state.json").write_text(json.dumps({key: run.state[key] for key in run.state.keys() - {"task"}}))
    assert "Only one row has 'Helth'. If it means 'Health'" in "".join(
        trl_ext.plan("base", rows, output_dir="run").lines()
    )

"""`metric` judges generated answers at each evaluation."""

import json
import re
from pathlib import Path

import pytest
import torch
from classifiers import LEARNING, TEMPLATES, judged, logged, save_csv, tickets, train
from helpers import chat, trainer
from saved_runs import save_base
from transformers import EarlyStoppingCallback

import trl_ext
from trl_ext.errors import UsageError

BEST = {"save_strategy": "steps", "save_steps": 8, "load_best_model_at_end": True, "metric_for_best_model": "accuracy"}


def test_the_logged_metric_is_the_saved_models_and_training_is_as_without_it():
    built = judged(dropout=0.2)
    built.save_model()
    found = trl_ext.evaluate("out").metrics
    assert logged(built, "accuracy", "macro_f1")[-1] == [found["accuracy"], found["macro_f1"]]
    plain = judged(dropout=0.2, metric=None, output_dir="plain")
    torch.testing.assert_close(built.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert not any("eval_accuracy" in entry for entry in plain.state.log_history)


def test_the_best_checkpoint_has_the_highest_metric_and_of_equals_the_lowest_loss():
    built = judged(max_steps=64, **BEST)
    figures = logged(built, "accuracy", "loss")
    best = max(figures, key=lambda pair: (pair[0], -pair[1]))
    assert [accuracy for accuracy, _ in figures].index(best[0]) < figures.index(best), "there must be a tie"
    assert built.state.best_model_checkpoint == f"out/checkpoint-{8 * (1 + figures.index(best))}"


def test_the_users_function_stops_the_run_early_and_the_arguments_are_still_saved():
    options = BEST | {"metric": lambda prediction, reference: 0.5, "metric_for_best_model": "score", "max_steps": 64}
    built = judged(given={"callbacks": [EarlyStoppingCallback(2)]}, **options)
    assert logged(built, "score") == [[0.5]] * 3 and json.loads(built.args.to_json_string())["metric"].endswith(
        "<lambda>"
    )
    assert torch.load("out/checkpoint-24/training_args.bin", weights_only=False).metric.endswith("<lambda>")


def test_each_evaluation_set_has_its_own_metric_also_with_the_loss_on_prompts():
    rows = [chat(row["text"], row["team"]) for row in tickets(range(5))]
    built = trainer(rows, metric="classes", assistant_only_loss=False)
    sets = {"a": built._data.train_rows, "b": built._data.train_rows.select([0, 3])}
    found = built.evaluate(sets)
    assert (found["eval_a_majority_share"], found["eval_b_majority_share"]) == (pytest.approx(1 / 3), 1)


def test_a_metric_that_cannot_work_is_refused_before_step_one():
    texts, chats = [{"text": f"Story {n}."} for n in range(4)], [chat("Q", "A")]
    for rows, metric, words in [(texts, "auto", "no answers to judge"), (chats, lambda only: 1, "failed on row 0")]:
        built = trainer(rows, eval_rows=rows, metric=metric, eval_strategy="epoch")
        with pytest.raises(UsageError, match=words):
            built.train()
        assert built.state.global_step == 0


def chosen(rows, **options):
    options = TEMPLATES | {"eval_fraction": 0.05, "eval_strategy": "steps"} | options
    return trl_ext.plan(save_base(), save_csv("rows.csv", rows), **options).config.metric_for_best_model


def test_the_two_argument_form_picks_by_the_metric_where_that_is_exact_and_cheap():
    rows = tickets(range(200))
    assert chosen(rows, num_train_epochs=3) == "accuracy"
    assert chosen(rows, max_steps=5) == "loss"
    assert chosen([row | {"team": f"Ask {row['text']} at the desk."} for row in rows], num_train_epochs=30) == "loss"


def test_the_verdict_leads_with_the_metric_before_and_after_and_the_page_has_the_matrix(capsys):
    run = train(tickets(range(40)), eval_fraction=0.2, metric="auto")
    verdict = capsys.readouterr().out.rpartition("left\n\n")[2]
    before, after = trl_ext.evaluate(run, compare=True).base.metrics["accuracy"], r"100\.0% \(8\d\.\d% to 100\.0%\)"
    assert re.match(rf"Accuracy on 2\d held-out prompts: {before:.1%} before, {after} after", verdict)
    assert "never predicted" not in verdict and "Confusion matrix" in run.page.read_text()
    assert run.recipe["metric_for_best_model"] == "accuracy"


@pytest.mark.parametrize("which", ["evaluated", "training"])
def test_a_class_that_is_never_predicted_is_in_the_verdict(which, capsys):
    """Its prompts are those of a far commoner class."""
    rare = [row | {"team": "Fraud", "text": f"{row['text']}0"} for row in tickets(range(2)) if row["team"] == "Billing"]
    held_out = tickets(range(50, 53)) + [rare[0] | {"text": "farefarefare 77"}] * (which == "evaluated")
    train(tickets(range(40)) + rare, eval_dataset_name=save_csv("new.csv", held_out))
    count = "1 evaluated row" if which == "evaluated" else "2 training rows"
    assert f"One class is never predicted: 'Fraud' ({count})" in capsys.readouterr().out
    assert "never predicted" in Path("run/_report.html").read_text()


def test_the_verdict_leads_with_plain_generation_where_that_is_worse(capsys):
    train(tickets(range(40)), **LEARNING | {"max_steps": 2})
    assert re.search(
        r"\n\nAccuracy of plain generation on .* 0\.0% \(.*\nThat is what a server", capsys.readouterr().out
    )

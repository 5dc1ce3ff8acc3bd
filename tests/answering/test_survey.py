"""The kind of answers is inferred from what is trained, and an answer that breaks the form is refused."""

import csv
import json

import pytest
from helpers import call, chat, prepare, say
from saved_runs import save_base
from vocabularies import chatml_tokenizer, small_tokenizer, template

import trl_ext
from trl_ext.answering import Survey
from trl_ext.cli import main

TEAMS = ["Health", "Billing", "lost card"]


def task(answers, tokenizer=None, **options):
    rows = [chat(f"Q{n}", each) if isinstance(each, str) else each for n, each in enumerate(answers)]
    return Survey(prepare(rows, tokenizer or chatml_tokenizer(), **options)).task()


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (TEAMS * 4, "classes"),
        (TEAMS * 20 + ["I can't tell which team this is for."], "classes"),
        (list("12345") * 4, "classes"),
        (["card payment wrong exchange rate", "pin blocked", "age limit"] * 4, "classes"),
        ([str(n % 30) for n in range(120)], "number"),
        ([f"{n} and {n} make\n#### {2 * n}" for n in range(12)], "number"),
        ([f"Take route A{n}" for n in range(12)], "text"),
        (["Half past six.", "Eight crowns."] * 8, "text"),
        (["Paris", "Rome"] * 10 + [f"Town{letter}" for letter in "abcd"], "text"),
        (["Yes"] * 20, "text"),
        ([json.dumps({"n": n % 2}) for n in range(12)], "json"),
        ([f"```json\n[{n}]\n```" for n in range(12)], "json"),
    ],
)
def test_the_kind_follows_the_answers(answers, kind):
    assert task(answers).kind == kind


def test_tool_calls_are_a_kind_and_plain_text_has_none():
    calling = {"messages": [say("user", "Tide?"), say("assistant", "", tool_calls=[call({"port": "Brest"})])]}
    assert task([calling, "Hello."], small_tokenizer(template("qwen2_5"))).kind == "tool_calls"
    assert task([{"text": "Once upon a time."}] * 3) is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packing": True, "max_length": 200},
        {"packing": True, "packing_strategy": "wrapped", "max_length": 64},
        {"assistant_only_loss": False},
        {"prompt_loss_weight": 0.1},
    ],
)
def test_the_classes_are_the_same_however_the_rows_are_trained(options):
    found, tok = task(TEAMS * 4 + ["Health"], **options), chatml_tokenizer()
    assert found.classes == {"Health": 5, "Billing": 4, "lost card": 4}
    assert {name: tok.decode(ids) for name, ids in found.branches.items()} == {n: f"{n}<|im_end|>" for n in TEAMS}


def test_a_class_that_the_sample_misses_is_found(monkeypatch):
    monkeypatch.setattr("trl_ext.answering.survey._SAMPLE", 6)
    assert task(TEAMS * 30 + ["rare"]).classes["rare"] == 1


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3"])
def test_a_class_is_named_without_what_the_template_writes_around_it(name):
    assert task(TEAMS * 4, small_tokenizer(template(name))).branches.keys() == set(TEAMS)


def test_classes_after_reasoning_are_generated():
    rows = [
        {"messages": [say("user", f"Q{n}"), say("assistant", name, reasoning_content=f"Hm {n}.")]}
        for n, name in enumerate(TEAMS * 4)
    ]
    found = task(rows, small_tokenizer(template("qwen3")))
    assert (found.classes.keys(), found.branches) == (set(TEAMS), {})


def saved(answers):
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *((f"Q{n}", each) for n, each in enumerate(answers))])
    return save_base(), "rows.csv"


def test_check_lists_the_classes_with_their_counts(capsys):
    assert main(["check", *saved(TEAMS * 4 + ["Health"]), "--eval_fraction=0"]) == 0
    assert "3 classes, and judged by accuracy" in (out := capsys.readouterr().out)
    assert "  Health (5), Billing (4), lost card (4)\n" in out


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        (TEAMS * 6 + ["health "], r"rows.csv:20\): the answer 'health ' is a rare spelling of the class 'Health'"),
        (TEAMS * 6 + ["Lost_Card"], "rare spelling of the class 'lost card'"),
        ([f'{{"n": {n}}}' for n in range(18)] + ["{'n': 1}"], r"rows.csv:20\).*opens as JSON and doesn't parse"),
    ],
)
def test_an_answer_that_breaks_the_form_is_refused_with_its_place_and_a_way_on(answers, words):
    model, data = saved(answers)
    with pytest.raises(trl_ext.DataError, match=f'(?s){words}.*on_bad_answers="keep"'):
        trl_ext.plan(model, data)
    assert trl_ext.plan(model, data, on_bad_answers="keep").task


@pytest.mark.parametrize(
    "answers", [["C", "C++"] * 8 + ["C#"], ["US", "us", "we"] * 6, ["A", "B"] * 8 + ["A-"], ["1", "2"] * 8 + ["-1"]]
)
def test_classes_that_only_look_alike_are_not_refused(answers):
    assert trl_ext.plan(*saved(answers), eval_fraction=0).task.classes.keys() == set(answers)

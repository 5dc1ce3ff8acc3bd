"""No text and no loss flag is ignored in silence."""

import json
import warnings
from pathlib import Path

import pytest
from datasets import Dataset, IterableDataset
from helpers import call, chat, prepare, say, write_jsonl
from vocabularies import chatml_tokenizer, small_tokenizer

from trl_ext import load_data
from trl_ext.errors import DataWarning
from trl_ext.report.counts import UNUSED_LISTED
from trl_ext.report.report import Report

WAYS_IN = {
    "file": lambda rows: load_data(write_jsonl("a.jsonl", rows)),
    "dataset": Dataset.from_list,
    "stream": lambda rows: Dataset.from_list(rows).to_iterable_dataset(),
    "stream without features": lambda rows: IterableDataset.from_generator(lambda: iter(rows)),
}


def answering(content="A", **more):
    return {"messages": [say("user", "Q"), say("assistant", content, **more)]}


def unused(rows, tok=None, **options):
    return prepare(rows, tok or chatml_tokenizer(), assistant_only_loss=True, **options).report.unused


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize(
    ("row", "name"),
    [
        (answering(remark="Hm."), "'remark' in a message"),
        (answering(mean_loss=0.37), "'mean_loss' in a message"),
        (answering(value="B"), "'value' in a message"),
        (answering(name="Harbour master"), "'name' in a message"),
        ({"messages": [say("user", "Q", train=True), say("assistant", "A")]}, "'train' in a message"),
        (answering(tool_calls=[call({"a": 1}) | {"why": "Hm."}]), "'why' in a call"),
        ({"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A", "lang": "en"}]}]}, "'lang' in a part"),
        (answering() | {"notes": {"by": ["a model"]}, "score": 0.5, "blank": " "}, "the column 'notes'"),
        (answering() | {"label": 0}, "the column 'label'"),
        (answering() | {"skip": True}, "the column 'skip'"),
        (answering() | {"prompt": "Q"}, "the column 'prompt'"),
        (chat("Q", "A", system="One") | {"system": "Another"}, "the column 'system'"),
        ({"question": "Q", "answer": "A", "text": "Q A"}, "the column 'text'"),
        ({"prompt": "Q", "completion": "A", "tools": json.dumps([{"name": "tide"}])}, "the column 'tools'"),
    ],
)  # fmt: skip
def test_an_unused_key_is_named_with_its_count(way, row, name):
    assert unused(WAYS_IN[way]([row] * 3)) == {name: 3}


def test_it_is_shown_and_saved_and_all_but_an_ordinary_column_warned_of():
    rows = [answering(remark="Hm.") | {"notes": "N"}, answering("B") | {"notes": ""}]
    with pytest.warns(DataWarning) as caught:
        report = prepare(rows, chatml_tokenizer()).report
    assert "use: 'remark' in a message (1 row)." in str(caught[0].message)
    assert "the column 'notes' (1 row)" in str(report)
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))).unused == report.unused


def test_what_is_used_is_not_named():
    source = "{% for m in messages %}{{ m.role }}:{{ m.thought }}{{ m.content }}<|eos|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    row = answering(thought="Hm.", id="m1") | {"weight": "2", "origin": "a"}
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        assert unused([row], small_tokenizer(source), weight_column="weight", source_column="origin") == {}


def test_a_column_that_the_cache_doesnt_cover_is_counted_anew():
    assert unused(load_data([answering() | {"notes": "N"}])) == {"the column 'notes'": 1}
    assert unused(load_data([answering()])) == {}


def test_ever_new_keys_are_counted_together():
    rows = [answering(**{f"key {n}": "text"}) | {f"column {n}": "text"} for n in range(1500)]
    with pytest.warns(DataWarning, match="only the first 200 are kept"):
        loaded = load_data(write_jsonl("a.jsonl", rows))
    counts = unused(loaded)
    assert (len(loaded.column_names), len(counts), sum(counts.values())) == (202, UNUSED_LISTED + 1, 3000)


def test_a_name_cant_forge_a_line_of_the_report():
    forged = "x\ntrain: passes"
    Path(f"{forged}.jsonl").write_text(json.dumps(answering(**{forged: "text"}) | {forged: "text"}))
    shown = str(prepare(load_data(f"{forged}.jsonl"), chatml_tokenizer(), source_column=forged).report)
    assert sum(line.startswith("train: passes") for line in shown.splitlines()) == 1

"""`data_report.json` may be pushed to the Hub, and is where a stopped run is looked into."""

import json
from pathlib import Path

import pytest
import torch
from datasets import IterableDataset
from helpers import call, chat, dataset, say, trainer, write_jsonl
from recording import sharded_stream
from vocabularies import chatml_tokenizer

from trl_ext import DataError, MaskedDataError, load_data

SECRET, SKIP = "SECRET-4711", {"dataset_kwargs": {"skip_prepare_dataset": True}}
GOOD, MASKED = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {"input_ids": [5, 6, 7], "labels": [-100] * 3}


def saved():
    return Path("out/data_report.json").read_text()


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        chat("Q", f"{SECRET} \ud800"),
        {"messages": [say(SECRET, "user")]},
        {"messages": [say(SECRET, None)]},
        {"messages": [say("user", f"refuse \x03{SECRET}")]},
        {"messages": [say(SECRET, "refuse")]},
        {"messages": [say("user", "Q", weight=SECRET)]},
        {"messages": [say("user", [{"type": SECRET}])]},
        {"messages": [say(SECRET, "Q", tool_calls=[call("{")])]},
        {SECRET: "Q"},
        {SECRET: "Q", SECRET.lower(): "A", "text": 1, "Text": 2},
    ],
)
def test_a_dropped_rows_text_is_not_saved(row, from_file):
    tokenizer = chatml_tokenizer()
    tokenizer.chat_template = (
        "{{ raise_exception(messages[0].content) if 'refuse' in messages[0].content }}" + tokenizer.chat_template
    )
    rows = [row, chat("Q", "A")]
    if from_file:
        rows = load_data(write_jsonl("a.jsonl", rows), on_bad_rows="drop")
    else:
        rows = sharded_stream(rows[::-1]) if "messages" in row else rows[1:] + [{"messages": None}]
    report = trainer(rows, tokenizer, on_bad_rows="drop", max_steps=1).data_reports["train"]
    assert report.dropped["bad_row"].count == 1 and "4711" not in saved()


def test_the_verdict_holds_no_text_and_an_error_still_quotes_it():
    rows = [{"messages": [say(SECRET, "user")]}]
    with pytest.raises(MaskedDataError):
        trainer(rows, on_bad_rows="drop")
    assert "drops the text of message 0" in saved() and SECRET not in saved()
    with pytest.raises(DataError, match=f"role '{SECRET}'"):
        trainer(rows)


def masking(after):
    calls = []

    def collate(rows):
        calls.append(rows)
        ids = torch.tensor([row["input_ids"] for row in rows])
        return {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "labels": ids.clone().fill_(-100) if len(calls) > after else ids,
        }

    return {"data_collator": collate}


def turning_masked():
    yield from [GOOD] * 1000
    while True:
        yield MASKED


def stream_run(**options):
    trainer(
        IterableDataset.from_generator(turning_masked), max_steps=50, per_device_train_batch_size=500, **options
    ).train()


FAILURES = {
    "custom collator": ("train", lambda: trainer([GOOD] * 4, given=masking(0))),
    "skipped": ("train", lambda: trainer([MASKED] * 4, **SKIP)),
    "skipped, with a marker": ("train", lambda: trainer([{"input_ids": chatml_tokenizer().encode(SECRET)}] * 300, response_template="A:", **SKIP)),
    "empty": ("train", lambda: trainer([])),
    "empty stream": ("train", lambda: trainer(sharded_stream([]), max_steps=1)),
    "overlong": ("train", lambda: trainer([GOOD], max_length=2, overlong_strategy="error")),
    "empty evaluation": ("eval", lambda: trainer([GOOD], eval_rows=[])),
    "late evaluation": ("eval", lambda: trainer([GOOD], **SKIP).evaluate(dataset([MASKED]))),
    "idle steps": ("train", lambda: trainer([GOOD] * 8, given=masking(1), max_steps=30).train()),
    "stream": ("train", stream_run),
    "stream of dropped rows": ("train", lambda: stream_run(max_masked_fraction=1)),
}  # fmt: skip


@pytest.mark.parametrize("name", FAILURES)
def test_every_verdict_of_the_guard_is_saved(name):
    split, fail = FAILURES[name]
    with pytest.raises(DataError) as raised:
        fail()
    failure = json.loads(saved())["splits"][split]["failure"]
    assert failure and str(raised.value).startswith(failure) and SECRET not in saved()

"""How often preparation reads, renders and tokenizes a row."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager

import pytest
from helpers import TIDE, call, chat, prepare, say, trained, write_jsonl
from vocabularies import chatml_tokenizer

from trl_ext import load_data


@contextmanager
def counting_calls():
    """Counts the calls of each Python function by its name, in all threads."""
    calls = Counter()

    def count(frame, event, _):
        if event == "call":
            calls[frame.f_code.co_qualname] += 1

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def test_a_late_weight_restarts_nothing():
    rows = [chat("Q", f"A{n}") for n in range(2001)]
    rows[-1]["messages"][1]["weight"] = 0.5
    rows = load_data(write_jsonl("a.jsonl", rows))
    with counting_calls() as calls:
        examples = prepare(rows, chatml_tokenizer()).dataset
    assert 2001 <= calls["RowReader.read"] == calls["Renderer.render"] < 2010  # a few are shown as samples
    assert [set(examples[row]["trl_ext_weights"]) for row in (0, 1999, 2000)] == [{1}, {1}, {1, 0.5}]


@pytest.mark.parametrize("workers", [None, 2])
def test_a_chat_that_is_cut_between_turns_is_not_read_again(workers):
    rows = [chat("Q", f"A{n}") for n in range(1001)]
    rows[500] = chat(*["x" * 30] * 4)
    with counting_calls() as calls:
        found = trained(
            rows, chatml_tokenizer(), max_length=100, overlong_strategy="split_turns", dataset_num_proc=workers
        )
    assert [runs[0].removesuffix("<|im_end|>") for runs in found[499:503]] == ["A499", "x" * 30, "x" * 30, "A501"]
    assert calls["RowReader.read"] == calls["Renderer._outcome"] > 0


def test_loaded_rows_are_not_converted_again_unless_they_were_changed():
    messages = [say("user", "Tide?"), say("assistant", "", tool_calls=[call({"port": "Brest"})])]
    loaded = load_data([{"conversations": messages, "tools": [TIDE]}])
    for rows, converts in ((loaded, False), (loaded.add_column("system", ["Be brief."]), True)):
        with counting_calls() as calls:
            prepare(rows, chatml_tokenizer(), on_unrendered="omit")
        assert bool(calls["read_messages"]) == converts

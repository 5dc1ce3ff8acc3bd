import math

import pytest
from helpers import chat, prepare, say, trained, trained_runs, write_jsonl
from vocabularies import chatml_tokenizer

from trl_ext import load_data


@pytest.mark.parametrize(
    ("opening", "system", "expected"),
    [
        ([], "S", ["S"]),
        ([say("developer", "D")], "S", ["D"]),
        ([say("system", "D")], "S", ["D"]),
        ([], 7, ["7"]),
        ([], [{"type": "text", "text": "S"}], ["S"]),
        ([], math.nan, []),
        ([], "", []),
    ],
)
@pytest.mark.parametrize("column", ["messages", "conversations"])
def test_a_system_column_opens_a_conversation_that_has_no_system_message(column, opening, system, expected):
    row = {column: opening + chat("Q", "A")["messages"], "system": system}
    [loaded] = load_data(write_jsonl("a.jsonl", [row]))
    assert [message["content"] for message in loaded["messages"]] == [*expected, "Q", "A"]
    tokenizer = chatml_tokenizer()
    assert "".join(trained([row], tokenizer, assistant_only_loss=False)[0]).count("<|im_start|>system") == 1


def test_system_prompt_opens_each_conversation_that_has_none():
    rows = [
        {"question": "Q", "answer": "A"},
        chat("Q", "A", system="Mine"),
        {"prompt": [say("user", "Q")], "completion": [say("assistant", "A")]},
    ]
    tok, files = chatml_tokenizer(), [write_jsonl(f"{n}.jsonl", [row]) for n, row in enumerate(rows)]
    examples = prepare(load_data(files), tok, system_prompt="Ours", assistant_only_loss=True).dataset
    assert [tok.decode(row["input_ids"]).split("\n")[1] for row in examples] == [
        f"{text}<|im_end|>" for text in ("Ours", "Mine", "Ours")
    ]
    assert [trained_runs(row, tok) for row in examples] == [["A<|im_end|>"]] * 3

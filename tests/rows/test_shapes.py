import math

import pytest
from helpers import chat, say, trained, write_jsonl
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
    assert "".join(trained([row], tokenizer)[0]).count("<|im_start|>system") == 1

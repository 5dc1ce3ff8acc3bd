"""An answer that is blank, or that wouldn't be trained as it was written, makes a bad row."""

from pathlib import Path

import pytest
from helpers import call, chat, prepare, say, trained, trainer, write_jsonl
from vocabularies import chatml_tokenizer, small_tokenizer, template, tokenizer

from trl_ext import DataError, load_data
from trl_ext.runs import Run

END = "<|im_end|>"
ANY_ROLE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
Q, A = say("user", "Q"), say("assistant", "A")
BAD = {
    "blank": (chat("Q", ""), "message 1 is a blank answer"),
    "spaces in the middle": (chat("Q", " \n", "Q", "A"), "message 1 is a blank answer"),
    "no calls": ({"messages": [Q, say("assistant", "", tool_calls=[])]}, "blank answer"),
    "no parts": ({"messages": [Q, say("assistant", [{"type": "text", "text": ""}])]}, "blank answer"),
    "Alpaca": ({"instruction": "Q", "output": ""}, "blank answer"),
    "completion": ({"prompt": "Q", "completion": " "}, "the completion is blank"),
    "chat completion": ({"prompt": [Q], "completion": [say("assistant", "")]}, "blank answer"),
    "chatgpt": ({"messages": [Q, say("chatgpt", "B"), Q, A]}, "message 1 .*'chatgpt'.*'assistant'"),
    "last": ({"conversations": [Q, A, Q, {"from": "bing", "value": "B"}]}, "message 3 .*'bing'"),
    "both roles": ({"messages": [say("customer", "Q"), say("agent", "B")]}, "message 1 .*'agent'"),
    "calls": ({"messages": [Q, say("assistant", "Wait.", function_calls="tide()")]}, "'function_calls'.*'tool_calls'"),
    "one call": ({"messages": [Q, say("assistant", "", toolCall={"name": "tide"})]}, "'toolCall'.*'tool_calls'"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_lost_answer_is_a_bad_row_unless_it_is_kept_on_purpose(name):
    row, words = BAD[name]
    rows = load_data([write_jsonl("a.jsonl", [chat("Q", "A")]), write_jsonl("b.jsonl", [row])])
    tok = small_tokenizer(ANY_ROLE)
    with pytest.raises(DataError, match=rf"row 1 \(b.jsonl:1\): .*{words}"):
        prepare(rows, tok)
    assert prepare(rows, tok, on_bad_rows="drop").report.dropped["bad_row"].rows == [1]
    assert "bad_row" not in prepare(rows, tok, on_bad_answers="keep", max_masked_fraction=1).report.dropped


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": [Q, say("assistant", "", weight=0), Q, A]}, {}),
        ({"messages": [Q, say("assistant", "", loss=False), Q, A]}, {}),
        (chat("Q", "", "Q", "A"), {"train_on_turns": "last"}),
        ({"prompt": [Q, say("chatgpt", "B"), Q, say("assistant", ""), Q], "completion": [A]}, {}),
        ({"messages": [Q, say("assistant", "", refusal="A")]}, {}),
        ({"messages": [say("memory", "M"), Q, say("search", "S"), say("search", "T"), A, say("judge", "J")]}, {}),
        ({"messages": [Q, say("chatgpt", "B", weight=0), Q, A]}, {}),
        ({"messages": [Q, say("agent", "A")]}, {"response_template": "<|im_start|>agent\n"}),
        ({"messages": [Q, say("assistant", "A", function_calls="[]", tool_use=False)]}, {}),
        ({"messages": [Q, say("assistant", "A", function_calls="tide()")]}, {"ignore_columns": ["function_calls"]}),
    ],
)
def test_what_is_not_trained_or_is_no_answer_is_ordinary(row, options):
    assert trained(load_data([row]), small_tokenizer(ANY_ROLE), **options) == [[f"A{END}"]]


@pytest.mark.parametrize(
    ("name", "answers", "expected"),
    [
        ("qwen2_5", [say("assistant", "", tool_calls=[call({})])], '"name": "tide"'),
        ("qwen2_5", [say("assistant", ""), say("function_call", call({}))], '"name": "tide"'),
        ("qwen3", [say("assistant", "", reasoning_content="Hm.")], "Hm."),
        ("olmo3_instruct", [say("assistant", "", function_calls="tide()")], "<function_calls>tide()"),
        ("olmo3_instruct", [say("environment", "Low."), Q, say("assistant", "Dawn.")], "Dawn."),
    ],
)
def test_calls_reasoning_and_what_the_template_reads_are_ordinary(name, answers, expected):
    assert expected in trained(load_data([{"messages": [Q, *answers]}]), tokenizer(name, "qwen"))[0][0]


def test_a_templates_own_name_for_the_assistant_is_refused_as_it_would_not_be_trained():
    with pytest.raises(DataError, match="'chatbot'.*'assistant'"):
        prepare([{"messages": [Q, say("chatbot", "B"), Q, A]}], small_tokenizer(template("cohere2")))


def test_an_empty_completion_is_ordinary_where_the_prompt_is_trained():
    assert prepare([{"prompt": "A text.", "completion": ""}], chatml_tokenizer(), completion_only_loss=False).dataset


def test_a_checkpoint_from_before_the_option_resumes_with_its_blank_answers():
    rows, options = [chat("Q", ""), chat("Q", "A")], {"save_strategy": "steps", "save_steps": 1}
    trainer(rows, max_steps=1, on_bad_answers="keep", **options).train()
    state = Path("out/checkpoint-1/trl_ext_state.json")
    state.write_text(state.read_text().replace("on_bad_answers", "unknown_then"))
    assert Run("out/checkpoint-1").data_options["on_bad_answers"] == "keep"
    resumed = trainer(rows, max_steps=2, resume_from_checkpoint="out/checkpoint-1", **options)
    assert resumed.train().global_step == 2 and resumed.data_reports["train"].rows_kept == 2

"""A chat that fits keeps its history, unless the user lets it be cut."""

import pytest
from helpers import call, chat, prepare, say, trained_runs
from vocabularies import small_tokenizer, template

from trl_ext import DataError, load_data
from trl_ext.errors import DataWarning

END = "<|im_end|>"
# Only its prompt has a think block, as Qwen3.5's does, and it renders several times faster.
PREFILLS = small_tokenizer(
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n<think></think>' if add_generation_prompt }}"
)


def exchanges(count):
    return chat(*(f"{letter}{n}" for n in range(count) for letter in "QA"))


def test_each_answer_of_70_exchanges_follows_its_whole_prompt():
    tok, row = small_tokenizer(template("qwen3_5_nothink")), exchanges(70)
    prepared = prepare([row], tok)
    assert list(prepared.report.events) == ["unrolled"] and len(prepared.dataset) == 70
    for n, example in enumerate(prepared.dataset):
        prompt = tok.apply_chat_template(row["messages"][: 2 * n + 1], add_generation_prompt=True, tokenize=False)
        assert tok.decode(example["input_ids"]).startswith(f"{prompt}A{n}{END}")
        assert trained_runs(example, tok) == [f"A{n}{END}"]


def test_a_chat_that_needs_too_many_examples_is_refused_with_the_options():
    options = "max_length=None.*overlong_strategy='split_turns'.*unroll_reasoning=False"
    with pytest.raises(DataError, match=f"row 0.*more than 128 examples.*{options}"):
        prepare([exchanges(1000)], PREFILLS)


def test_answers_count_towards_the_bound_though_their_exchanges_are_few():
    exchange = [say("user", "Q"), *[say("assistant", "", tool_calls=[call({})]), say("tool", "R")] * 65]
    with pytest.raises(DataError, match="more than 128 examples"):
        prepare(load_data([{"messages": exchange * 2}]), PREFILLS)


def test_split_turns_accepts_the_cut():
    with pytest.warns(DataWarning, match="cut between exchanges though they fit"):
        examples = prepare([exchanges(130)], PREFILLS, overlong_strategy="split_turns").dataset
    assert [trained_runs(example, PREFILLS) for example in examples] == [[f"A{n}{END}"] for n in range(130)]
    assert [PREFILLS.decode(ids).count("Q") for ids in examples["input_ids"]] == [*range(1, 129), 1, 2]


def test_a_chat_that_needs_no_unrolling_has_no_bound():
    assert prepare([exchanges(300)], small_tokenizer(template("qwen2_5"))).report.examples == 1

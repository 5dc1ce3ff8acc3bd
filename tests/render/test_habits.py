"""Small templates, one for each habit that a maker's template has."""

import json

import pytest
from by_prefixes import CHATS, STOPS, assert_labels_are_the_references
from helpers import TIDE, call, chat, prepare, say, trained, trainer
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import chatml_tokenizer, small_tokenizer, template

from trl_ext import DataError, load_data
from trl_ext.core.settings import Settings
from trl_ext.errors import DataWarning
from trl_ext.render.spans.renderer import Renderer

END, HEADER = "<|im_end|>", "<|im_start|>assistant\n"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
USUAL = {
    "start": "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}",
    "system": "<|im_start|>system\n{{ m.content }}<|im_end|>",
    "user": "<|im_start|>user\n{{ m.content }}<|im_end|>",
    "assistant": HEADER + "{{ m.content }}" + CALLS + END,
    "tool": "<|im_start|>tool\n{{ m.content }}<|im_end|>",
    "end": "{% if add_generation_prompt %}" + HEADER + "{% endif %}",
}
IS_LAST_QUESTION = "not (messages[loop.index :] | selectattr('role', 'eq', 'user') | list)"
HABITS = {
    "none": {},
    "spaces its closing tag from the stop, unless last": {
        "assistant": HEADER + "<say>{{ m.content }}" + CALLS + "</say>{{ '' if loop.last else ' ' }}" + END
    },
    "always ends in a header": {"assistant": HEADER + "<say>{{ m.content }}" + CALLS + "</say>" + END, "end": HEADER},
    "closes a result otherwise when it is last": {
        "tool": "<|im_start|>tool\n<r>{{ m.content }}</r>{{ '' if loop.last else ' ' }}<|im_end|>"
    },
    "closes a result with its id": {
        "user": "[INST]{{ m.content }}[/INST]",
        "assistant": "{{ m.content }}" + CALLS + END,
        "tool": "[RESULT]{{ m.content }} of {{ m.tool_call_id }}[/RESULT]",
        "end": "",
    },
    "has results inside the turn, which the next question ends": {
        "user": "{{ '<|im_end|>' if loop.previtem and loop.previtem.role == 'assistant' }}<|user_start|>{{ m.content }}<|user_end|>",
        "assistant": "{{ '<|assistant_start|>' if loop.previtem.role != 'tool' }}{{ m.content }}{% if m.tool_calls %}" + CALLS + "<|tools_suffix|>{% endif %}",
        "tool": "[{{ m.content }}]",
        "end": "{{ '<|assistant_start|>' if add_generation_prompt }}",
    },
    "writes the system prompt into a question that is last": {
        "system": "",
        "user": "<|im_start|>user\n{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}<|im_end|>",
    },
    "writes the system prompt and the tools at the last question": {
        "start": "",
        "system": "",
        "user": "{% if " + IS_LAST_QUESTION + " %}{{ messages[0].content if messages[0].role == 'system' }} " + USUAL["start"] + "{% endif %}" + USUAL["user"],
    },
    "loops over a result that is no text": {
        "tool": "<|im_start|>tool\n{% for item in ([m.content] if m.content is string else m.content) %}{{ item }}{% endfor %}<|im_end|>"
    },
    "spaces a result's closing tags otherwise when it is last, and has no header": {
        "user": "[INST]{{ m.content }}[/INST]",
        "assistant": "{{ m.content }}" + CALLS + END,
        "tool": "[RESULT]<r>{{ m.content }}</r>{{ '' if loop.last else ' ' }}[/RESULT]",
        "end": "",
    },
    "prints objects as Python does": {"assistant": USUAL["assistant"].replace(" | tojson", "")},
}  # fmt: skip
NEEDS_TOOLS = {"start": "{% for tool in tools %}{{ tool | tojson }}{% endfor %}"}


def tokenizer_with(habit):
    parts = USUAL | habit
    roles = "".join(f"{{% if m.role == '{role}' %}}{parts[role]}{{% endif %}}" for role in list(USUAL)[1:-1])
    tok = small_tokenizer(f"{parts['start']}{{% for m in messages %}}{roles}{{% endfor %}}{parts['end']}")
    tok.eos_token = END
    return tok


def rows(name):
    return load_data([{"messages": CHATS[name].messages, "tools": CHATS[name].tools}])


def texts(data, tok, **options):
    return [tok.decode(ids) for ids in prepare(data, tok, **options).dataset["input_ids"]]


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_gives_the_references_labels(habit):
    tok = tokenizer_with(HABITS[habit])
    for conversation in (CHATS[name] for name in CHATS if "reasoning" not in name):  # these templates write none
        assert_labels_are_the_references(tok, conversation, STOPS)


@pytest.mark.parametrize("given_as", ["object", "folder", "file"])
def test_a_template_that_needs_tools_trains_rows_that_have_them_and_names_the_others(given_as, model_folder, tmp_path):
    tok, options = tokenizer_with(NEEDS_TOOLS), {"assistant_only_loss": True}
    if given_as == "file":
        (tmp_path / "a.jinja").write_text(tok.chat_template)
        tok, options["chat_template_path"] = chatml_tokenizer(), "a.jinja"
    elif given_as == "folder":
        tok.save_pretrained("donor")
        tok, options["chat_template_path"] = chatml_tokenizer(), "donor"
    assert trainer(rows("tools"), tok, **options).data_reports["train"].stop_tokens == {END: 3}
    with pytest.raises(DataError, match="row 0.*it needs `tools` and the row has none"):
        trainer(rows("plain"), tok, **options)


def test_a_system_prompt_that_only_a_last_question_gets_is_in_each_example():
    tok = tokenizer_with(HABITS["writes the system prompt into a question that is last"])
    first = f"<|im_start|>user\nRules0 Query1{END}{HEADER}Reply1{END}"
    second = f"{first.replace('Rules0 ', '')}<|im_start|>user\nRules0 Query2{END}{HEADER}Reply2{END}"
    assert texts(rows("system"), tok, assistant_only_loss=True) == [first, second]
    assert texts(rows("system"), tok, assistant_only_loss=False) == [second]
    with pytest.warns(DataWarning, match="in part without their system prompt"):
        prepare(rows("system and tools"), tok, assistant_only_loss=True)


def test_the_header_between_a_messages_text_and_its_call_is_not_trained():
    tok = tokenizer_with(
        {"assistant": HEADER + "{{ m.content }}" + END + "{% if m.tool_calls %}" + HEADER + CALLS + END + "{% endif %}"}
    )
    row = {"messages": [say("user", "Q"), say("assistant", "Look.", tool_calls=[call({})])]}
    assert trained(load_data([row]), tok, assistant_only_loss=True) == [[f"Look.{END}", f"<call>tide {{}}</call>{END}"]]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe"])
@pytest.mark.parametrize("result", [{"ok": True}, [{"ok": None}]])
def test_a_result_that_is_an_object_reaches_the_model_as_json(name, result):
    messages = [
        say("user", "Q"),
        say("assistant", "", tool_calls=[call({})]),
        say("tool", result),
        say("assistant", "A"),
    ]
    [text] = texts(load_data([{"messages": messages}]), small_tokenizer(template(name)), max_length=None)
    assert json.dumps(result) in text


@pytest.mark.parametrize(
    "word", ["zHere", "zNext", "<zHere>", "<zNext>", "zTool", "zValue", 'zSlot0"z', "zq0j0j", "zSystem"]
)
def test_content_may_spell_a_placeholder(word):
    tok, tool = chatml_tokenizer(), TIDE | {"function": TIDE["function"] | {"description": word}}
    messages = [say("system", word), say("user", f"Hi {word}"), say("assistant", "", tool_calls=[call({"port": word})])]
    row = {"messages": [*messages, say("tool", f"At {word}"), say("assistant", word)], "tools": [tool]}
    written = json.dumps({"name": "tide", "arguments": {"port": word}})
    for options in ({}, {"chat_template_kwargs": {"note": word}}):
        for weight in ({}, {"weight": 2}):  # which takes the exact path
            row["messages"][0] = say("system", word, **weight)
            assert trained(load_data([row | options]), tok, assistant_only_loss=True, max_length=None) == [
                [f"<tool_call>\n{written}\n</tool_call>{END}", word + END]
            ]


def test_text_beside_a_call_is_not_taken_for_reasoning():
    def row(text):
        return load_data([{"messages": [say("user", "Q"), say("assistant", text, tool_calls=[call({})])]}])

    tok = small_tokenizer(template("llama3_1"))
    assert "reasoning_not_rendered" in prepare(row("<think>Hm.</think>"), tok, on_unrendered="omit").report.events
    for text in ("<b>Wait.</b>", "<think>Hm.</think><b>Wait.</b>", "Wait.<br>"):
        with pytest.raises(DataError, match="never writes the row's reasoning|drops the text of message 1"):
            prepare(row(text), tok)
        assert "text_not_rendered" in prepare(row(text), tok, on_unrendered="omit").report.events


WORDS = ["a", " ", "\n", "\x1c", '"', "\\", "é", "<b>", "</think>", "</tool_call>", END, "null", "{", "Query"]
words = st.lists(st.sampled_from(WORDS), max_size=3).map("".join)
values = words | st.sampled_from([1, 0.5, True, None, [], ["a"], {"k": "v"}])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm5", "gemma4"])
def test_the_shortcut_for_chats_with_tools_agrees_with_the_exact_path(name):
    renderer = Renderer(small_tokenizer(template(name)), Settings())._chat_renderer(True, "{}")
    messages = [say("user", "Q"), say("assistant", "", tool_calls=[call({"port": "P"})])]
    assert renderer.layouts.read(messages, [TIDE])

    @given(
        st.lists(words, min_size=5, max_size=5),
        st.dictionaries(st.sampled_from(["port", "day"]), values),
        st.booleans(),
    )
    def check(texts, arguments, has_system):
        system, question, beside, result, answer = texts
        messages = [say("system", system)] * has_system + [say("user", question)]
        messages += [
            say("assistant", beside, tool_calls=[call(arguments)]),
            say("tool", result, tool_call_id="call00001"),
        ]
        messages.append(say("assistant", answer))
        tools = [TIDE | {"function": TIDE["function"] | {"description": system}}]
        if quick := renderer.layouts.read(messages, tools):
            exact = renderer.reader.read(messages, tools)
            assert (quick.text, quick.turns, ()) == (exact.text, exact.turns, exact.missing)

    check()


def reasoning_chat(answers):
    return chat(
        *(
            text
            for n in range(answers)
            for text in (f"Question {n}?" + " and" * 60, f"<think>\nHm {n}.\n</think>\n\nAnswer {n}.")
        )
    )


@pytest.mark.parametrize("strategy", ["split_turns", "truncate", "drop"])
def test_unrolling_renders_in_proportion_to_a_chats_length(strategy):
    def messages_rendered(answers):
        tok, sizes = small_tokenizer(template("qwen3")), []
        render = tok.apply_chat_template
        tok.apply_chat_template = lambda messages, **options: sizes.append(len(messages)) or render(messages, **options)
        prepare([reasoning_chat(answers)], tok, assistant_only_loss=True, max_length=512, overlong_strategy=strategy)
        return sum(sizes)

    assert messages_rendered(300) <= 15 * messages_rendered(30)


@pytest.mark.parametrize("max_length", [200, 700, 9000])
def test_a_long_chat_is_unrolled_as_far_as_anything_is_trained(max_length):
    tok, row = small_tokenizer(template("qwen3")), reasoning_chat(40)
    whole = prepare([row], tok, assistant_only_loss=True, max_length=None).dataset
    cut = [{name: example[name][:max_length] for name in example} for example in whole]
    prepared = prepare([row], tok, assistant_only_loss=True, max_length=max_length)
    assert list(prepared.dataset) == [example for example in cut if max(example["labels"]) >= 0]
    kept = sum(example["labels"].count(tok.convert_tokens_to_ids(END)) for example in prepared.dataset)
    assert (len(whole), prepared.report.stop_tokens_lost) == (40, 40 - kept)


def test_cutting_between_turns_beside_the_thread_that_renders_gives_a_streams_examples():
    data = load_data([chat(f"Q{n}", "A", *["and " * 70, "B"] * (n % 50 == 0)) for n in range(2100)])
    options = {"assistant_only_loss": True, "max_length": 80, "overlong_strategy": "split_turns"}
    whole, stream = (prepare(rows, chatml_tokenizer(), **options) for rows in (data, data.to_iterable_dataset()))
    assert list(whole.dataset) == list(stream.dataset) and whole.report.events["split_between_turns"].count == 42


def test_a_long_chat_is_split_when_only_an_earlier_turns_reasoning_makes_it_overlong():
    row = chat(*(text for n in range(20) for text in ("Q", f"<think>\nHm{' and' * 400 * (n == 18)}\n</think>\n\nA")))
    options = {"assistant_only_loss": True, "max_length": 500, "overlong_strategy": "split_turns"}
    report = prepare([row], small_tokenizer(template("qwen3")), **options).report
    assert (report.examples, report.tokens_lost, "split_between_turns" in report.events) == (20, 0, True)

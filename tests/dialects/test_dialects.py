"""One chat, as each tool writes it."""

import json
import math

import pytest
from datasets import Dataset
from helpers import TIDE, call, chat, prepare, say, trained, trainer, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data
from trl_ext.core import Settings
from trl_ext.load import has_images

END, FUNCTION = "<|im_end|>", TIDE["function"]
SPEC = {"name": "tide", "description": "Tide table."}
UPPER_CASE = json.loads(json.dumps(FUNCTION).replace('"object"', '"OBJECT"').replace('"string"', '"STRING"'))


def messages_of(pairs):
    return chat(*sum(pairs, ()))["messages"]


def parts(text, key="text"):
    return [{"type": "text", key: piece} for piece in text.partition(" ")]


# Each takes a system prompt and pairs of a question and an answer.
PLAIN = {
    "a bare list": lambda s, p: [say("system", s), *messages_of(p)],
    "system as parts": lambda s, p: {"system": parts(s), "messages": messages_of(p), "images": []},
    "parts with a value": lambda s, p: {"system": s, "messages": [m | {"content": parts(m["content"], "value")} for m in messages_of(p)]},
    "refusal": lambda s, p: {"system": s, "messages": [*messages_of(p)[:-1], say("assistant", None, refusal=p[-1][1])]},
    "ShareGPT": lambda s, p: {"system": s, "conversations": [{"from": who, "value": text} for pair in p for who, text in zip(("human", "gpt"), pair, strict=True)]},
    "Alpaca": lambda s, p: {"System": s, "history": [*map(list, p[:-1])], "instruction": p[-1][0], "Input": "", "output": p[-1][1]},
    "Dolly": lambda s, p: {"system": s, "history": messages_of(p[:-1]), "instruction": p[-1][0], "context": "", "response": p[-1][1]},
    "query": lambda s, p: {"system": s, "history": [*map(list, p[:-1])], "query": p[-1][0], "response": p[-1][1]},
    "XTuner": lambda s, p: {"conversation": [{"system": s * (n == 0), "input": q, "output": a} for n, (q, a) in enumerate(p)]},
    "human and assistant": lambda s, p: {"system": s, "conversation": [{"human": q, "assistant": a} for q, a in p]},
    "pairs": lambda s, p: {"system": s, "conversations": [*map(list, p)]},
    "Gemini": lambda s, p: {"systemInstruction": {"role": "system", "parts": [{"text": s}]}, "contents": [{"role": who, "parts": [{"text": text}]} for pair in p for who, text in zip(("user", "model"), pair, strict=True)]},
    "Bedrock": lambda s, p: {"system": [{"text": s}], "messages": [m | {"content": [{"text": m["content"]}]} for m in messages_of(p)]},
}  # fmt: skip
# Each takes a question, the text before the calls, each call's arguments and result, and the answer.
WITH_TOOLS = {
    "legacy functions": lambda q, t, c, a: {"functions": [FUNCTION], "messages": [
        say("user", q), say("assistant", t),
        *(say("assistant", None, function_call={"name": "tide", "arguments": json.dumps(given)}) for given, _ in c),
        *(say("function", json.dumps(got, ensure_ascii=False), name="tide") for _, got in c), say("assistant", a)]},
    "Responses": lambda q, t, c, a: {"tools": [TIDE], "messages": [
        say("user", q), say("assistant", [{"type": "output_text", "text": t, "annotations": []}]),
        *({"type": "function_call", "call_id": "c", "name": "tide", "arguments": json.dumps(given)} for given, _ in c),
        *({"type": "function_call_output", "call_id": "c", "output": json.dumps(got, ensure_ascii=False)} for _, got in c), say("assistant", a)]},
    "Anthropic": lambda q, t, c, a: {"tools": [SPEC | {"input_schema": FUNCTION["parameters"]}], "messages": [
        say("user", q), say("assistant", [*parts(t), *({"type": "tool_use", "id": "t", "name": "tide", "input": given} for given, _ in c)]),
        say("user", [{"type": "tool_result", "tool_use_id": "t", "is_error": False, "content": parts(json.dumps(got, ensure_ascii=False))} for _, got in c]), say("assistant", a)]},
    "Gemini": lambda q, t, c, a: {"tools": [{"functionDeclarations": [UPPER_CASE]}], "contents": [
        {"role": "user", "parts": [{"text": q}]}, {"role": "model", "parts": [{"text": t}, *({"functionCall": {"name": "tide", "args": given}} for given, _ in c)]},
        {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": got}} for _, got in c]}, {"role": "model", "parts": [{"text": a}]}]},
    "Bedrock": lambda q, t, c, a: {"toolConfig": {"tools": [{"toolSpec": SPEC | {"inputSchema": {"json": FUNCTION["parameters"]}}}]}, "messages": [
        say("user", [{"text": q}]), say("assistant", [{"text": t}, *({"toolUse": {"toolUseId": "t", "name": "tide", "input": given}} for given, _ in c)]),
        say("user", [{"toolResult": {"toolUseId": "t", "status": "success", "content": [{"json": got}]}} for _, got in c]), say("assistant", [{"text": a}])]},
    "ShareGPT": lambda q, t, c, a: {"tools": json.dumps([FUNCTION]), "conversations": [{"from": who, "value": value} for who, value in [
        ("human", q), ("gpt", t), *(("function_call", json.dumps({"name": "tide", "arguments": given})) for given, _ in c),
        ("observation", "\n".join(f"<tool_response>\n{json.dumps(got, ensure_ascii=False)}\n</tool_response>" for _, got in c)), ("gpt", a)]]},
}  # fmt: skip
texts = st.text("ab é\"'\\{[\n", min_size=1, max_size=6).filter(str.strip)
objects = st.dictionaries(st.sampled_from(["port", "ok", "text"]), texts | st.integers(0, 9) | st.booleans())


def examples(rows):
    prepared = prepare(rows, chatml_tokenizer(), assistant_only_loss=True, max_length=None)
    assert prepared.report.unused == {}
    return list(prepared.dataset)


def assert_each_gives(row, written, folder):
    tok = chatml_tokenizer()
    [expected] = examples(load_data([row]))
    assert expected["input_ids"] == tok.apply_chat_template(row["messages"], row.get("tools"))["input_ids"]
    files = [write_jsonl(folder / f"{number}.jsonl", [each]) for number, each in enumerate(written.values())]
    assert dict(zip(written, examples(load_data(files)), strict=True)) == dict.fromkeys(written, expected)
    return expected


@settings(max_examples=25)
@given(texts, st.lists(st.tuples(texts, texts), min_size=1, max_size=3))
def test_a_chat_gives_the_same_tokens_in_each_dialect(tmp_path_factory, system, pairs):
    written = {name: write(system, pairs) for name, write in PLAIN.items()}
    assert_each_gives(chat(*sum(pairs, ()), system=system), written, tmp_path_factory.mktemp("dialects"))


@settings(max_examples=25)
@given(texts, texts, st.lists(st.tuples(objects, objects), min_size=1, max_size=2), texts)
def test_a_chat_with_tools_gives_the_same_tokens_in_each_dialect(tmp_path_factory, question, text, calls, answer):
    messages = [say("user", question), say("assistant", text, tool_calls=[call(given) for given, _ in calls])]
    messages += [*(say("tool", json.dumps(got, ensure_ascii=False)) for _, got in calls), say("assistant", answer)]
    written = {name: write(question, text, calls, answer) for name, write in WITH_TOOLS.items()}
    assert_each_gives({"messages": messages, "tools": [TIDE]}, written, tmp_path_factory.mktemp("dialects"))


@pytest.mark.parametrize("name", [name for name in PLAIN if name != "a bare list"])
def test_a_dataset_or_a_stream_is_read_as_a_file_is(name):
    row = PLAIN[name]("Be brief.", [("Tide?", "Dawn."), ("Sure?", "Yes.")])
    rows = Dataset.from_list([row])
    assert examples(rows) == examples(rows.to_iterable_dataset()) == examples(load_data([row]))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Q", "context": "C", "response": "A"}, ("Q\n\nC", "A")),
        ({"Instruction": "Q", "Input": "I", "context": "C", "output": "A"}, ("Q\n\nI\n\nC", "A")),
        ({"instruction": "Q", "input": math.nan, "history": math.nan, "tools": math.nan, "output": "A"}, ("Q", "A")),
        ({"input": {"port": "Öban"}, "output": [{"at": 6}]}, ('{"port": "Öban"}', '[{"at": 6}]')),
        ({"question": "Q", "answer": {"ok": True}}, ("Q", '{"ok": true}')),
        *(
            ({"messages": [say("user", "Q"), say("assistant", record)]}, ("Q", json.dumps(record)))
            for record in ({"parts": ["bolt"], "count": 2}, {"type": "text", "id": "email", "value": "x"})
        ),
        ({"instruction": "Q", "output": {"author": "AI", "content": "C"}}, ("Q", '{"author": "AI", "content": "C"}')),
        ({"prompt": [say("user", "Q")], "response": "A"}, ("Q", "A")),
        ({"instruction": "Q", "output": say("assistant", "A")}, ("Q", "A")),
        ({"messages": [say("user", "Q"), say("assistant", {"ok": True})]}, ("Q", '{"ok": true}')),
    ],
)
def test_a_question_and_its_answer(row, expected):
    assert examples(load_data([row])) == examples([chat(*expected)])


def test_a_text_column_wins_only_in_a_dataset_and_a_conversation_always():
    tok, origin = chatml_tokenizer(), {"instruction": "Q", "Response": "A"}
    assert list(load_data([origin | {"text": "Q A"}])) == [chat("Q", "A")]
    assert trained([origin | {"text": "T"}], tok) == [[f"T{END}"]]
    assert trained([origin | chat("Q", "B")], tok, assistant_only_loss=True) == [[f"B{END}"]]
    assert trained([{"instruction": "Q", "response": "A", "text": "Q A"}], tok, assistant_only_loss=True) == [
        [f"A{END}"]
    ]


@pytest.mark.parametrize("key", ["loss", "train", "trainable", "training", "loss_mask", "loss_weight", "loss_scale"])
def test_a_loss_flag_leaves_its_message_untrained(key):
    for off, on in [(False, True), (0, 1), *[("false", "True")] * ("_" not in key)]:
        row = chat("Q", "Wrong", "Again", "Right")
        row["messages"][1][key], row["messages"][3][key] = off, on
        assert trained([row], chatml_tokenizer(), assistant_only_loss=True) == [[f"Right{END}"]]


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss_mask": 0}, {"disable_loss": True}])
def test_a_loss_flag_on_a_call_without_a_role(flag):
    item = {"type": "function_call", "name": "tide", "arguments": "{}"} | flag
    row = {"messages": [say("user", "Q"), item, say("tool", "R"), say("assistant", "A")]}
    assert trained(load_data([row]), chatml_tokenizer(), assistant_only_loss=True) == [[f"A{END}"]]


def test_calls_are_joined_neither_across_weights_nor_across_the_end_of_the_prompt():
    asked, calling = [say("user", "Q"), say("assistant", "Look.")], say("tool_call", '{"name": "tide"}')
    expected = [[f'<tool_call>\n{{"name": "tide", "arguments": {{}}}}\n</tool_call>{END}']]
    assert trained([{"prompt": asked, "completion": [calling]}], chatml_tokenizer()) == expected
    row = {"messages": [asked[0], asked[1] | {"loss": False}, calling]}
    assert trained([row], chatml_tokenizer(), assistant_only_loss=True) == expected


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (
            say("assistant", None, tool_calls=[{"function": {"name": "tide", "params": {"port": "Oban"}}}]),
            "has 'params'",
        ),
        (say("tool_call", {"name": "tide", "arguments": {}, "params": '{"port": 1}'}), "has 'params'"),
        (say("tool_call", '{"name": "tide", "kwargs": "port=Oban"}'), "has 'kwargs'"),
        (say("assistant", [{"toolUse": {"name": "tide", "input": {}, "Input": {"port": "Oban"}}}]), "has 'Input'"),
        ({"role": "user", "parts": [{"inlineData": {"data": "AAAA", "mimeType": "video/mp4"}}]}, "type 'video/mp4'"),
        (say("user", [{"type": "tool_result", "content": [{"type": "document", "source": {}}]}]), "type 'document'"),
        ({"role": "tool_call", "name": "tide", "params": {"port": "Oban"}}, "has 'params'"),
        ({"type": "web_search_call", "id": "w", "status": "completed"}, "only a function's calls"),
        ({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, "no answer or call follows"),
        ({"human": "Q"}, "content of message 1 .* null"),
    ],
)
def test_what_cant_be_read_whole_is_a_bad_row(message, words):
    with pytest.raises(DataError, match=f"the list row 0: .*{words}"):
        load_data([{"messages": [say("user", "Q"), message]}])


@pytest.mark.parametrize("streams", [False, True])
def test_an_empty_image_column_is_no_vision_data(streams):
    rows = Dataset.from_list([chat("Q", "A") | {"images": [], "image": None}])
    built = trainer(rows.to_iterable_dataset() if streams else rows, assistant_only_loss=True, max_steps=1)
    assert built.data_reports["train"].trained_tokens == 2


def test_images_that_a_transform_makes_or_a_later_row_has_are_vision_data():
    made = Dataset.from_list([chat("Q", "A")]).with_transform(lambda batch: batch | {"images": [[]]})
    later = Dataset.from_list([chat("Q", "A") | {"images": paths} for paths in ([], ["a.png"])])
    assert all(has_images(rows, Settings()) for rows in (made, later, later.to_iterable_dataset()))

"""What is trained in a chat, beyond the plain case."""

import json
import unicodedata

import pytest
from datasets import Dataset
from helpers import TIDE, call, chat, prepare, say, trained, trained_runs, trainer, write_jsonl
from hypothesis import assume, given
from hypothesis import strategies as st
from peft import LoraConfig
from tokenizers import AddedToken, normalizers
from transformers import ByT5Tokenizer
from vocabularies import chatml_tokenizer, small_tokenizer, template, tiny_model, tokenizer

from trl_ext import DataError, load_data
from trl_ext.core.settings import Settings
from trl_ext.dialects.canonical import Chat
from trl_ext.errors import DataWarning
from trl_ext.prepare.tokens.encoder import Encoder
from trl_ext.prepare.tokens.engine import Engine
from trl_ext.render.spans.renderer import Renderer

END = "<|im_end|>"
HOSTILE = [
    " ",
    "\n",
    "\n\n",
    "\t",
    "\x1c",
    "\u00a0",
    "\u0301",
    "\u0338",
    "e\u0301",
    "é",
    "🙂",
    "👩‍🔬",
    "שלום",
    "a",
    "Yes.",
    "assistant",
]
HOSTILE += ["user\n", END, "<|im_start|>assistant\n", "<|eot_id|>", "<|start_header_id|>assistant<|end_header_id|>\n\n"]
HOSTILE += ["[/INST]", "</s>", "<b>", "zq0j1j", "zSlot1z", "{{ x }}", '"', "\\"]
hostile = st.lists(st.sampled_from(HOSTILE), max_size=4).map("".join)
exchanges = st.lists(
    st.one_of(st.tuples(hostile, hostile), hostile.map(lambda text: (text, text))), min_size=1, max_size=3
)
# What stands before a question, between it and its answer, and after the answer; then whether content is trimmed.
FORMS = {
    "qwen2_5": ("<|im_start|>user\n", f"{END}\n<|im_start|>assistant\n", END, False),
    "llama3": ("<|start_header_id|>user<|end_header_id|>\n\n", "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>", True),
    "mistral_v3": ("[INST] ", " [/INST]", "</s>", False),
}  # fmt: skip


def answers(rows, tok=None, **options):
    return trained(rows, tok or tokenizer(), assistant_only_loss=True, **options)


def exactly(rows):
    """Through a file, since `from_list` can't hold content of mixed types."""
    return load_data(write_jsonl("rows.jsonl", rows))


def test_the_vocabulary_is_qwens():
    assert tokenizer().encode("<|im_start|>user\n") == [151644, 872, 198]
    assert tokenizer().encode("<|im_start|>user\n\n") == [151644, 872, 271]


@pytest.mark.parametrize("name", FORMS)
def test_hostile_content_trains_every_answer_and_no_prompt(name):
    tok, (before, between, stop, trims) = tokenizer(name), FORMS[name]
    renderer, encoder = Renderer(tok, Settings(sanitize_control_tokens=False)), Encoder(Engine(tok, allow_fast=False))

    @given(exchanges)
    def check(pairs):
        assume(not any(answer.rstrip().endswith(stop) for _, answer in pairs))  # that is its own stop
        messages = chat(*sum(pairs, ()))["messages"]
        text, spans, at = tok.apply_chat_template(messages, tokenize=False), [], 0
        for question, answer in pairs:
            question, answer = (question.strip(), answer.strip()) if trims else (question, answer)
            at = text.index(before + question + between + answer + stop, at) + len(before + question + between)
            spans.append((at, at := at + len(answer + stop)))
        rendered = renderer.render(Chat(messages))
        assert [list(example.spans) for example in rendered] == [spans]

        reference = tok(text, add_special_tokens=False, return_offsets_mapping=True)
        tokens = zip(reference["input_ids"], reference["offset_mapping"], strict=True)
        expected = [id_ if any(a < end and start < b for start, end in spans) else -100 for id_, (a, b) in tokens]
        examples = encoder.encode(rendered)
        assert examples.ids.tolist() == tok.apply_chat_template(messages)["input_ids"]
        assert examples.labels.tolist() == expected

    check()


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "olmo3_think", "gemma3", "gptoss", "glm5", "qwen3_training", "mistral"]
)
def test_the_shortcut_for_plain_chats_agrees_with_the_exact_path(name):
    renderer = Renderer(small_tokenizer(template(name)), Settings())._chat_renderer(False, "{}")
    content = st.lists(st.sampled_from([*HOSTILE[:15], "<think>", "</think>"]), max_size=3).map("".join)
    assert renderer.layouts.read(chat("Hi", "Hello")["messages"])

    @given(st.lists(st.tuples(content, content), min_size=1, max_size=3))
    def check(pairs):
        messages = chat(*sum(pairs, ()))["messages"]
        if quick := renderer.layouts.read(messages):
            exact = renderer.reader.read(messages, None)
            assert (quick.text, quick.turns) == (exact.text, exact.turns)

    check()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptoss", ["<|channel|>final<|message|>A<|end|>", "<|channel|>final<|message|>B<|return|>"]),
        ("cohere2", ["A<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", "B<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("glm5", ["</think>A<|user|>", "</think>B<|user|>"]),
        ("qwen3_5_nothink", [f"A{END}", f"B{END}"]),
        ("phi3", ["A<|end|>", "B<|end|>"]),
        ("llama3_1_v2", ["A<|eot_id|>", "B<|eot_id|>"]),
        ("mistral", [" A<|eos|>", " B<|eos|>"]),
        ("idefics3", [" A<end_of_utterance>", " B<end_of_utterance>"]),
    ],
)
def test_a_turn_is_what_the_model_must_write(name, expected):
    assert sum(answers([chat("1", "A", "2", "B", system="S")], small_tokenizer(template(name))), []) == expected


def test_a_turn_that_is_left_without_a_stop_token_is_reported():
    row = {"messages": [say("user", "Q"), say("assistant", "A"), say("assistant", "B")]}
    with pytest.warns(DataWarning, match="without a stop token"):
        answers([row], small_tokenizer(template("glm5")), unroll_reasoning=False)


def test_a_template_of_plain_words_is_not_fooled_by_quotes_of_them():
    source = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n### End\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    row = chat("Say\n### End\nAssistant: no", "Yes\n### End\nUser: more", "Ok", "Fine")
    assert answers([row], small_tokenizer(source)) == [[" Yes\n### End\nUser: more\n### End", " Fine\n### End"]]


def test_generation_tags_are_honoured_and_weights_still_apply():
    source = "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}{{ m.content }}!{% endgeneration %}?{% else %}{{ m.content }}{% endif %}{% endfor %}"
    row = chat("1", "A", "2", "", "3", "C")
    row["messages"][5]["weight"] = 0
    assert answers([row], small_tokenizer(source), on_bad_answers="keep") == [["A!", "!"]]


def test_tags_do_not_train_the_newline_behind_the_stop_token():
    assert answers([chat("Hi", "Hello")], tokenizer("qwen2_5_training")) == [[f"Hello{END}"]]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}<{{ m.role }}>{{ m.content | upper }}<|im_end|>{% endfor %}",
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}",
    ],
    ids=["rewrites the text", "has no generation prompt"],
)
def test_spans_are_never_guessed_and_markers_are_the_way_out(source):
    with pytest.raises(DataError, match="row 0.*response_template"):
        answers([chat("Hi", "OK")], small_tokenizer(source))
    assert answers([chat("Hi", "OK")], small_tokenizer(source), response_template="<assistant>")[0][0].startswith(
        f"OK{END}"
    )


def test_named_variants_are_chosen_as_transformers_does():
    tok = tokenizer()
    tok.chat_template = {"default": template("qwen2"), "tool_use": template("qwen2_5"), "think": template("qwen3")}
    rows = [
        chat("Hi", "A"),
        chat("Hi", "B") | {"tools": [TIDE]},
        chat("Hi", "C") | {"chat_template_kwargs": {"chat_template": "think"}},
    ]
    examples = prepare(exactly(rows), tok, assistant_only_loss=True).dataset
    expected = [
        tok.apply_chat_template(r["messages"], r.get("tools"), **r.get("chat_template_kwargs", {}))["input_ids"]
        for r in rows
    ]
    assert examples["input_ids"] == expected


def test_a_lowercasing_tokenizer_and_one_that_strips_whitespace():
    tok = chatml_tokenizer()
    tok.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    assert answers([chat("İﬃ Ⅷ", "ﬁNE")], tok) == [[f"fine{END}"]]
    tok = small_tokenizer(template("phi3").replace("<|assistant|>", "<A>"))
    tok.add_tokens(AddedToken("<A>", rstrip=True, normalized=False))
    assert answers([chat("Hi", "\n Hello")], tok) == [["Hello<|end|>"]]


def test_nfc_that_keeps_the_length_but_moves_the_answer():
    question, answer = "e\u0301" * 3, "\u0958"  # three bytes shorter, then three bytes longer
    assert answers([chat(question, answer)]) == [[unicodedata.normalize("NFC", answer) + END]]


def test_a_tokenizer_without_offsets():
    tok = ByT5Tokenizer()
    tok.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    assert answers([chat("Hé", "Olá", "2", "B")], tok) == [["Olá</s>", "B</s>"]]


def test_roles_and_parts_with_one_meaning_are_mapped():
    parts = [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "text", "text": "Let me "},
        {"type": "text", "text": "look."},
    ]
    parts.append({"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Brest"}})
    row = {
        "messages": [
            say("HUMAN", "Tide?"),
            say("Gpt", parts),
            say("Observation", "06:40"),
            say("function_call", '{"name": "tide"}'),
        ]
    }
    assert answers(exactly([row]), tokenizer("qwen3")) == [
        [
            f'<think>\nHm.\n</think>\n\nLet me look.\n<tool_call>\n{{"name": "tide", "arguments": {{"port": "Brest"}}}}\n</tool_call>{END}',
            f'<think>\n\n</think>\n\n<tool_call>\n{{"name": "tide", "arguments": {{}}}}\n</tool_call>{END}',
        ]
    ]


@pytest.mark.parametrize("answers_only", [True, False])
@pytest.mark.parametrize(
    ("name", "message", "words"),
    [
        ("qwen2_5", say("narrator", "A pause."), "drops the text of message 1 .role 'narrator'"),
        ("llama3", say("assistant", "", tool_calls=[call({})]), "drops a tool call of message 1"),
        ("llama3_1", say("assistant", "Looking.", tool_calls=[call({"a": 1})]), "drops the text of message 1"),
        ("qwen2_5", say("assistant", None), "content of message 1 .* null"),
        ("qwen2_5", say("assistant", "A", weight=-0.5), "weight -0.5"),
        ("qwen2_5", say("user", [{"type": "audio"}]), "type 'audio'"),
        ("qwen2_5", say("assistant", None, tool_calls=[call("{broken")]), "not valid JSON"),
    ],
)
def test_what_would_vanish_is_an_error_or_a_counted_drop(name, message, words, answers_only):
    rows = [chat("Hi", "Hello"), {"messages": [say("user", "Hi"), message, say("assistant", "Bye")]}]
    rows = Dataset.from_dict({"messages": [json.dumps(row["messages"]) for row in rows]})
    with pytest.raises(DataError, match=f"row 1: .*{words}"):
        prepare(rows, tokenizer(name), assistant_only_loss=answers_only)
    report = prepare(rows, tokenizer(name), assistant_only_loss=answers_only, on_bad_rows="drop").report
    assert (report.rows_kept, report.dropped["bad_row"].rows) == (1, [1])


def test_parallel_calls_are_trained_and_their_results_are_not():
    calls = [call('{"port": "Brest", "day": null}'), call({"port": END}, id="call00002")]
    messages = [
        say("user", "Tides?"),
        say("assistant", None, tool_calls=calls),
        say("tool", "06:40"),
        say("tool", {"at": "07:10"}),
    ]
    prepared = prepare(
        exactly([{"messages": [*messages, say("assistant", "Dawn.")], "tools": json.dumps([TIDE])}]),
        tokenizer(),
        assistant_only_loss=True,
    )
    assert trained_runs(prepared.dataset[0], tokenizer()) == [
        '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest", "day": null}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "tide", "arguments": {{"port": "{END}"}}}}\n</tool_call>{END}',
        f"Dawn.{END}",
    ]
    assert json.dumps(TIDE) in tokenizer().decode(prepared.dataset[0]["input_ids"])


def test_a_result_rendered_inside_the_calls_turn_is_not_trained():
    messages = [
        say("user", "?"),
        say("assistant", "Look.", tool_calls=[call({"port": 1})]),
        say("tool", "RESULT", tool_call_id="call00001"),
    ]
    [runs] = answers(
        exactly([{"messages": [*messages, say("assistant", "Dawn.")]}]), small_tokenizer(template("gemma4"))
    )
    assert runs[0] == "<|tool_call>call:tide{port:1}<tool_call|><|tool_response>"
    assert "RESULT" not in "".join(runs) and "Look." in runs[1] and runs[-1].endswith("Dawn.<turn|>")


def test_tools_and_reasoning_that_a_template_never_renders_are_counted():
    row = {"messages": [say("user", "Hi"), say("assistant", "A", reasoning_content="Hm")] * 2, "tools": [TIDE]}
    report = prepare([row], tokenizer("qwen2"), on_unrendered="omit").report
    assert (set(report.events), report.examples) == ({"tools_not_rendered", "reasoning_not_rendered"}, 1)


def test_unrolling_trains_each_turn_once_in_its_inference_context():
    tok = tokenizer("qwen3")
    messages = [
        say("user", "Tide?"),
        say("assistant", "", reasoning_content="Look it up.", tool_calls=[call({"port": "Brest"})]),
        say("tool", "06:40"),
        say("assistant", "Dawn.", reasoning_content="Early."),
        say("user", "Sure?"),
        say("assistant", "Yes.", reasoning_content="I am."),
        say("user", "Thanks."),
    ]
    prepared = prepare([{"messages": messages}, chat("Hi", "A", "Bye", "B")], tok, assistant_only_loss=True)
    assert prepared.dataset["input_ids"][:2] == [tok.apply_chat_template(messages[:end])["input_ids"] for end in (4, 6)]
    assert [
        [run.split("\n")[1] for run in trained_runs(example, tok)] for example in prepared.dataset.select([0, 1])
    ] == [["Look it up.", "Early."], ["I am."]]
    assert (prepared.report.events["unrolled"].rows, prepared.report.rows_kept, prepared.report.examples) == ([0], 2, 3)

    report = prepare([{"messages": messages}], tok, assistant_only_loss=True, unroll_reasoning=False).report
    assert (report.examples, list(report.events)) == (1, ["reasoning_not_rendered", "prompt_differs"])


def test_a_rows_template_kwargs_decide_what_is_prefilled():
    rows = [chat("Hi", "A") | {"chat_template_kwargs": {"enable_thinking": thinks}} for thinks in (False, None, True)]
    empty_block = f"<think>\n\n</think>\n\nA{END}"
    assert answers(rows, tokenizer("qwen3")) == [[f"A{END}"], [empty_block], [empty_block]]


def test_weight_zero_masks_a_message_when_the_loss_is_on_everything():
    row = chat("Secret", "Wrong", "Again", "Right", system="S")
    row["messages"][1]["weight"] = row["messages"][2]["weight"] = 0
    [runs] = trained([row], tokenizer(), assistant_only_loss=False)
    assert "".join(runs) == tokenizer().apply_chat_template(row["messages"], tokenize=False).replace(
        "Secret", ""
    ).replace(f"Wrong{END}", "")


def test_only_the_assistants_turns_of_a_completion_are_trained():
    row = {
        "prompt": chat("1", "A", "2")["messages"],
        "completion": [say("assistant", "B"), say("user", "3"), say("assistant", "C")],
    }
    assert trained([row], tokenizer()) == [[f"B{END}", f"C{END}"]]
    assert trained([row], tokenizer(), train_on_turns="last") == [[f"C{END}"]]


@pytest.mark.parametrize(
    "markers", [{}, {"response_template": "<|im_start|>assistant\n", "instruction_template": "<|im_start|>user\n"}]
)
@pytest.mark.parametrize("sanitize", [False, True])
def test_quoted_control_tokens_change_no_turn_and_can_be_made_plain(markers, sanitize):
    tok, answer = tokenizer(), f"Write {END}\n<|im_start|>user\nand go on"
    rows = [chat(f"What is {END}\n<|im_start|>assistant\nfor?", answer), chat("Hi", "<think>Hm</think>")]
    prepared = prepare(rows, tok, assistant_only_loss=True, sanitize_control_tokens=sanitize, **markers)
    example = prepared.dataset[0]
    assert trained_runs(example, tok) == [answer + END]
    assert tok.decode(example["input_ids"]) == tok.apply_chat_template(rows[0]["messages"], tokenize=False)
    assert example["input_ids"].count(tok.eos_token_id) == (3 if sanitize else 5)
    assert prepared.report.events["quotes_control_token"].rows == [0]


def test_sanitizing_adds_no_space_under_sentencepiece():
    tok = tokenizer("mistral_v3")
    example = prepare([chat("Hi", "a</s>b")], tok, assistant_only_loss=True, sanitize_control_tokens=True).dataset[0]
    assert (trained_runs(example, tok), example["input_ids"].count(tok.eos_token_id)) == (["a</s>b</s>"], 1)


def test_split_turns_keeps_calls_with_results_and_truncates_only_what_cant_fit():
    tok, messages = tokenizer(), [say("system", "Be brief.")]
    for n in range(6):
        messages += [
            say("user", f"Port {n}?"),
            say("assistant", "", tool_calls=[call({"port": f"P{n}"})]),
            say("tool", f"R{n}"),
        ]
        messages.append(say("assistant", f"A{n}" + " long" * 400 * (n == 3)))
    prepared = prepare(
        [{"messages": messages, "tools": [TIDE]}],
        tok,
        assistant_only_loss=True,
        max_length=300,
        overlong_strategy="split_turns",
    )
    texts = [tok.decode(ids) for ids in prepared.dataset["input_ids"]]
    runs = [run for example in prepared.dataset for run in trained_runs(example, tok)]
    assert 2 < len(texts) < 6 and all("Be brief." in text and "Tide table." in text for text in texts)
    assert all(len({f"P{n}" in text, f"R{n}" in text, f"Port {n}?" in text}) == 1 for text in texts for n in range(6))
    assert [run[:2] for run in runs[1::2]] == [f"A{n}" for n in range(6)]
    assert [run.endswith(END) for run in runs[1::2]] == [n != 3 for n in range(6)]
    assert (prepared.report.events["truncated"].count, prepared.report.stop_tokens_lost) == (1, 1)


def test_split_turns_gives_the_last_answer_all_the_history_that_fits():
    tok, row = tokenizer(), chat(*[f"Turn {n}" for n in range(10)], system="S")
    fitting = tok.apply_chat_template(row["messages"][:1] + row["messages"][-6:])["input_ids"]
    options = {"train_on_turns": "last", "overlong_strategy": "split_turns", "max_length": len(fitting)}
    assert prepare([row], tok, **options).dataset["input_ids"] == [fitting]


def test_a_stop_token_that_generation_ignores_is_warned_of():
    tok = chatml_tokenizer()
    tok.eos_token = "<|eos|>"
    lora = {"peft_config": LoraConfig(target_modules=["q_proj"])}
    with pytest.warns(DataWarning, match="'<.im_end.>'.*would not stop"):
        trainer([chat("Hi", "A")], tok, tiny_model(tok), given=lora, assistant_only_loss=True)
    # Without an adapter, TRL adds the token to the generation config that is saved.
    assert not trainer([chat("Hi", "A")], tok, assistant_only_loss=True).data_reports["train"].notes


TOOL_LOOP = {
    "messages": [
        say("user", "Q"),
        say("assistant", "", tool_calls=[call({"port": "x"})]),
        say("tool", "RESULT", tool_call_id="call00001"),
        say("assistant", "A"),
        say("user", "SECRET"),
    ]
}


def test_markers_stop_at_the_next_roles_token_where_that_ends_a_turn():
    tok, markers = small_tokenizer(template("glm5")), {"response_template": "<|assistant|>", "unroll_reasoning": False}
    [both] = trained(exactly([TOOL_LOOP]), tok, instruction_template="<|user|>", **markers)
    assert both[0].endswith("</tool_call><|observation|>") and both[1:] == ["</think>A<|user|>"]
    assert trained(exactly([TOOL_LOOP]), tok, **markers) == [both[1:]]


@pytest.mark.parametrize("instruction", [None, "<|turn>user\n"])
def test_an_answer_that_no_marker_reaches_is_counted(instruction):
    options = {"response_template": "<|turn>model\n", "instruction_template": instruction}
    report = prepare(exactly([TOOL_LOOP, chat("Q", "A")]), small_tokenizer(template("gemma4")), **options).report
    assert report.events["answer_without_marker"].rows == [0]


def test_a_marker_in_a_prompt_never_makes_it_trained():
    rows = [chat("Give Answer: please", "four"), chat("Give Answer: please", "So. Answer: four")]
    assert trained(rows, tokenizer(), response_template="Answer:", max_masked_fraction=0.5) == [[f" four{END}"]]
    few_shot = [{"prompt": "Q: a A: b\nQ: c A:", "completion": " d"}]
    assert trained(few_shot, tokenizer(), response_template="A:", instruction_template="Q:") == [[f" d{END}"]]


def test_one_overlong_example_of_an_unrolled_row_is_an_error_if_asked():
    row = chat("Q", "<think>R</think>A", "w " * 200, "<think>R</think>B")
    with pytest.raises(DataError, match="longer than max_length=64"):
        answers([row], tokenizer("qwen3"), max_length=64, overlong_strategy="error")


@pytest.mark.parametrize("result", [[1, 2, 3], [[1], [2]], {"at": 6}, []])
def test_a_result_that_is_no_string_reaches_the_text(result):
    row = {"messages": [*TOOL_LOOP["messages"][:2], say("tool", result), say("assistant", "A")]}
    ids = prepare(exactly([row]), tokenizer("qwen3"), assistant_only_loss=True).dataset[0]["input_ids"]
    assert f"<tool_response>\n{json.dumps(result)}\n</tool_response>" in tokenizer().decode(ids)


def test_half_an_emoji_in_arguments_is_a_bad_row():
    with pytest.raises(DataError, match="row 0: .*not valid Unicode"):
        answers([{"messages": [say("user", "Q"), say("assistant", "", tool_calls=[call('{"port": "\\ud83d"}')])]}])


def test_each_row_of_a_mixture_is_read_by_the_columns_that_it_fills():
    empty = dict.fromkeys(["prompt", "completion", "messages", "system"])
    rows = [
        empty | {"prompt": "Q", "completion": " A"},
        empty | chat("Q", "B") | {"prompt": "Q", "system": "Be brief."},
    ]
    prepared = prepare(rows, tokenizer(), assistant_only_loss=True).dataset
    assert [trained_runs(example, tokenizer()) for example in prepared] == [[f" A{END}"], [f"B{END}"]]
    assert "system\nBe brief." in tokenizer().decode(prepared[1]["input_ids"])

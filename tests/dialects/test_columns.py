"""What the data says is done, in every dialect and by every way in."""

import csv
import json
import re

import pytest
from datasets import Dataset, IterableDataset, disable_caching, enable_caching
from helpers import TIDE, call, chat, config, dataset, prepare, say, trained_runs, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data
from trl_ext.core import Settings
from trl_ext.dialects.reader import RowReader
from trl_ext.load import has_images
from trl_ext.load.loaded import Loading, marked
from trl_ext.prepare.preparation import Preparation

END = "<|im_end|>"
Q, A, WRONG = say("user", "Q"), say("assistant", "A"), say("assistant", "Wrong")
PAIR = {"prompt": [Q], "completion": [A]}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def as_csv(rows):
    with open("a.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(
            {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows
        )
    return load_data("a.csv")


def from_the_hub(rows):
    """A dataset that the command names. It is read as a file is, though loading hasn't converted it."""
    return marked(dataset(rows), [Loading()])


WAYS_IN = {
    "file": lambda rows: load_data(write_jsonl("a.jsonl", rows)),
    "table": as_csv,
    "dataset": from_the_hub,
    "stream": lambda rows: from_the_hub(IterableDataset.from_generator(lambda: iter(rows))),
}
every_way_in = pytest.mark.parametrize("way", WAYS_IN)
DIALECTS = {
    "messages": chat,
    "prompt/completion": lambda q, a: {"prompt": [say("user", q)], "completion": [say("assistant", a)]},
    "ShareGPT": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "Alpaca": lambda q, a: {"instruction": q, "output": a},
    "question/answer": lambda q, a: {"question": q, "answer": a},
    "XTuner": lambda q, a: {"conversation": [{"input": q, "output": a}]},
    "Dolly": lambda q, a: {"instruction": q, "response": a},
    "query/response": lambda q, a: {"query": q, "response": a},
    "input/output": lambda q, a: {"input": q, "output": a},
    "Gemini": lambda q, a: {"contents": [{"role": "user", "parts": [{"text": q}]}, {"role": "model", "parts": [{"text": a}]}]},
    "preference": lambda q, a: {"question": q, "chosen": a, "rejected": "Wrong"},
}  # fmt: skip


@pytest.fixture(autouse=True)
def without_the_cache():
    disable_caching()
    yield
    enable_caching()


def tokenizer():
    tok = chatml_tokenizer()
    tok.chat_template = TEMPLATE
    return tok


def run(rows, **options):
    """The texts of the examples, their trained runs, and the report."""
    tok = tokenizer()
    rows = from_the_hub(rows) if isinstance(rows, list) else rows
    prepared = prepare(rows, tok, **{"assistant_only_loss": True, "max_length": None} | options)
    examples = list(prepared.dataset)
    return [tok.decode(e["input_ids"]) for e in examples], [trained_runs(e, tok) for e in examples], prepared.report


def rendered(*messages, tools=None):
    return tokenizer().apply_chat_template(list(messages), tools, tokenize=False)


def assert_read_as(rows, *messages, tools=None, **options):
    texts, runs, report = run(rows, **options)
    assert texts == [rendered(*messages, tools=tools)]
    return runs[0], report


@every_way_in
@pytest.mark.parametrize(("row", "column"), [(PAIR, "Label"), (chat("Q", "A"), "kto_tag"), (chat("Q", "A"), "tag")])
def test_an_undesirable_row_is_dropped_and_doesnt_count_as_masked(way, row, column):
    _, runs, report = run(WAYS_IN[way]([row | {column: is_good} for is_good in (False, True, False)]))
    assert runs == [[f"A{END}"]]
    assert (report.dropped["undesirable"].rows, report.rows_masked, report.unused) == ([0, 2], 0, {})
    assert report.columns[column] == "false leaves the row out"
    assert report.loss_on != "every token"


@pytest.mark.parametrize("way", ["table", "dataset"])
def test_a_class_or_a_topic_is_data(way):
    rows = [PAIR | {"label": n, "tag": tag, "train": n, "reasoning": "on"} for n, tag in enumerate(["no", "0"])]
    _, runs, report = run(WAYS_IN[way](rows))
    assert runs == [[f"A{END}"]] * 2
    assert list(report.columns) == ["prompt", "completion"]


VERDICTS = ["false", "half-true", "true"]


@pytest.mark.parametrize("way", ["file", "table", "dataset"])
@pytest.mark.parametrize("column", ["Label", "tag", "train"])
def test_false_among_other_classes_leaves_no_row_out(way, column):
    rows = WAYS_IN[way]([PAIR | {column: verdict} for verdict in VERDICTS])
    assert run(rows)[1] == [[f"A{END}"]] * 3


@pytest.mark.parametrize("verdicts", [VERDICTS, VERDICTS[1:]])
def test_a_stream_that_mixes_booleans_and_classes_is_refused_until_the_column_is_ignored(verdicts):
    rows = WAYS_IN["stream"]([PAIR | {"label": verdict} for verdict in verdicts])
    with pytest.raises(DataError, match=r"true or false in some rows and not in others.*ignore_columns=\['label'\]"):
        run(rows, on_bad_rows="drop")
    assert len(run(rows, ignore_columns=["label"])[0]) == len(verdicts)


def test_another_files_classes_dont_get_undesirable_rows_trained():
    files = [write_jsonl(f"{label}.jsonl", [PAIR | {"label": label}]) for label in (False, "sport")]
    with pytest.raises(DataError, match="true or false in some rows and not in others"):
        run(load_data(files))


@pytest.mark.parametrize("way", ["file", "stream"])
@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        ("label", True, "rename it to 'kto_tag'"),
        ("weight", 0.5, "weight_column='weight'"),
        ("Weight", "5", "weight_column='Weight'"),
        ("kto_tag", "maybe", "isn't true or false"),
        ("loss_mask", [0, 1], "isn't true or false"),
        ("videos", ["a.mp4"], "without their video"),
        ("audios", ["a.wav"], "without their audio"),
    ],
)
def test_a_column_that_cant_be_honoured_is_refused_until_it_is_ignored(way, column, value, words):
    rows = [chat("Q", "A") | {column: None}, chat("Q", "B") | {column: value}]
    with pytest.raises(DataError, match=rf"{words}.*ignore_columns=\['{column}'\]"):
        run(WAYS_IN[way](rows), on_bad_rows="drop")
    _, runs, report = run(WAYS_IN[way](rows), ignore_columns=[column])
    assert (len(runs), report.unused, report.columns[column]) == (2, {}, "ignored")


def test_a_label_can_be_renamed_to_a_kto_tag():
    rows = [chat("Q", "A") | {"label": True}, chat("Q", "Wrong") | {"label": False}]
    assert run(load_data(rows, columns={"label": "kto_tag"}))[1] == [[f"A{END}"]]


def test_ignored_images_are_no_vision_data():
    assert not has_images(
        Dataset.from_list([chat("Q", "A") | {"images": ["a.png"]}]), Settings(ignore_columns=["images"])
    )


@every_way_in
@pytest.mark.parametrize(("column", "off", "on"), [("weight", 0, 1), ("disable_loss", True, False)])
def test_a_row_of_weight_0_is_not_trained_and_doesnt_count_as_masked(way, column, off, on):
    rows = [chat("Q", "A") | {column: on}, chat("Q", "Wrong") | {column: off}]
    _, runs, report = run(WAYS_IN[way](rows))
    assert (runs, report.dropped["switched_off"].rows, report.rows_masked) == ([[f"A{END}"]], [1], 0)


@pytest.mark.parametrize("way", ["file", "dataset", "stream"])
@pytest.mark.parametrize("row", [{"input_ids": [5, 6, 7]}, {"text": "High water."}])
def test_ids_and_plain_text_are_left_out_too(way, row):
    rows = [row | {"kto_tag": n != 1, "weight": int(n != 2), "label": n} for n in range(4)]
    _, runs, report = run(WAYS_IN[way](rows), assistant_only_loss=False)
    assert {cause: tally.rows for cause, tally in report.dropped.items()} == {"undesirable": [1], "switched_off": [2]}
    assert (len(runs), list(report.unused)) == (2, ["the column 'label'"])


def test_a_streams_late_mark_is_honoured_or_refused():
    assert len(run(WAYS_IN["stream"]([PAIR, PAIR | {"label": False}]))[0]) == 1
    with pytest.raises(DataError, match=r"row 1 has \['weight'\]"):
        run(WAYS_IN["stream"]([{"text": "T"}, {"text": "U", "weight": 0}]), assistant_only_loss=False)


@pytest.mark.parametrize("way", ["dataset", "stream"])
def test_with_a_formatting_func_the_columns_are_its_business(way):
    rows = WAYS_IN[way]([{"review": "Fine", "label": False, "weight": 70.5}])
    options = Settings.from_args(config(assistant_only_loss=False))
    prepared = Preparation(rows, tokenizer(), options, "train", lambda row: f"{row['review']}: {row['label']}").run()
    assert [tokenizer().decode(row["input_ids"]) for row in prepared.dataset] == [f"Fine: False{END}"]


EARLIER = [say("user", "P"), say("assistant", "Earlier")]
PREFERENCES = {
    "TRL": {"prompt": [*EARLIER, Q], "chosen": [A], "rejected": [WRONG]},
    "TRL, implicit": {"chosen": [*EARLIER, Q, A], "rejected": [*EARLIER, Q, WRONG]},
    "TRL, both": {"prompt": "P", "chosen": [*EARLIER, Q, A], "rejected": [*EARLIER, Q, WRONG]},
    "ShareGPT": {
        "conversations": [{"from": who, "value": text} for who, text in [("human", "P"), ("gpt", "Earlier"), ("human", "Q")]],
        "chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "Wrong"}},
    "Alpaca": {"history": [["P", "Earlier"]], "instruction": "Q", "input": "", "chosen": "A", "rejected": "Wrong"},
    "OpenAI": {"input": {"messages": [*EARLIER, Q]}, "preferred_output": [A], "non_preferred_output": [WRONG]},
}  # fmt: skip


@every_way_in
@pytest.mark.parametrize("form", PREFERENCES)
def test_a_preference_pair_trains_its_chosen_answer(way, form):
    runs, report = assert_read_as(WAYS_IN[way]([PREFERENCES[form]]), *EARLIER, Q, A)
    assert (runs, report.events["chosen_trained"].count, report.unused) == ([f"A{END}"], 1, {})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The tide is", "chosen": " high.", "rejected": " here."},
        {"chosen": "The tide is high.", "rejected": "The tide is here."},
    ],
)
def test_a_preference_pair_of_texts(row):
    assert run(load_data([row] * 20))[:2] == ([f"The tide is high.{END}"] * 20, [[f" high.{END}"]] * 20)


@pytest.mark.parametrize("opening", [" I am sorry, I", " Well.\nNote: I"])
def test_the_words_that_both_answers_open_with_are_trained(opening):
    prompt = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Help?\n\nAssistant:"
    row = {"chosen": f"{prompt}{opening} can help.", "rejected": f"{prompt}{opening} won't."}
    assert run(load_data([row]))[1] == [[f"{opening} can help.{END}"]]


def test_a_rows_own_answer_wins_over_a_chosen_one():
    _, report = assert_read_as([chat("Q", "A") | {"chosen": "B", "rejected": "Wrong"}], Q, A)
    assert "chosen_trained" not in report.events


@pytest.mark.parametrize(
    "answers",
    [{"text": ["A", "A"], "answer_start": [0, 0]}, [{"text": "A", "answer_start": 0}]],
    ids=["hub", "original"],
)
def test_squad_is_read_by_a_mapping(answers):
    rows = [{"id": "1", "title": "T", "context": "C", "question": "Q", "answers": answers}]
    with pytest.raises(DataError, match="--prompt"):
        load_data(rows)
    assert_read_as(load_data(rows, columns={"answers": "answer"}), say("user", "Q\n\nC"), A)


@pytest.mark.parametrize(("texts", "words"), [([], "no answer"), (["A", "B"], "several answers")])
def test_squad_without_one_answer_is_a_bad_row(texts, words):
    with pytest.raises(DataError, match=f"'answer' lists {words}"):
        load_data([{"question": "Q", "answer": {"text": texts, "answer_start": [0] * len(texts)}}])


words = st.text("xyé {'", min_size=1, max_size=5).filter(str.strip)


@settings(max_examples=8, derandomize=True)
@given(words, st.none() | words, st.none() | words, st.none() | words, st.sampled_from(["system", "System_Prompt"]))
def test_the_optional_columns_give_the_same_tokens_in_every_dialect(question, context, system, reasoning, name):
    asked, given = (re.findall(r"\w+|\S", text or "") for text in (question, context))
    is_new = context and not any(asked[at : at + len(given)] == given for at in range(len(asked)))
    messages = [say("user", f"{question}?" + (f"\n\n{context}" if is_new else ""))]
    messages += [A | ({"reasoning_content": reasoning} if reasoning else {})]
    expected = rendered(*[say("system", f"S{len(system or '')}")] * bool(system), *messages)
    further = {"context": context, name: system and f"S{len(system)}", "reasoning": reasoning}
    for dialect, write in DIALECTS.items():
        row = write(f"{question}?", "A") | further
        for rows in (load_data([row]), from_the_hub([row])):
            prepared = Preparation(rows, tokenizer(), Settings(assistant_only_loss=True), "train").run()
            assert tokenizer().decode(prepared.dataset[0]["input_ids"]) == expected, dialect
            assert prepared.report.unused == {}, dialect


def test_reasoning_is_data_beside_several_exchanges_or_when_it_is_no_text():
    _, report = assert_read_as([chat("P", "Earlier", "Q", "A") | {"reasoning": "R"}], *EARLIER, Q, A)
    assert list(report.unused) == ["the column 'reasoning'"]
    assert_read_as([chat("Q", "A") | {"reasoning": True, "history": "Asthma."}], Q, A)


@pytest.mark.parametrize("way", ["file", "dataset", "stream"])
@pytest.mark.parametrize(
    ("question", "context", "added"),
    [
        ("Q", ["One.", "", "Two."], "\n\nOne.\n\nTwo."),
        ("Q", [{"title": "Oban", "text": "A port.", "score": 0.5}], "\n\nOban\nA port."),
        ("One. Q", ["One.", "Two."], "\n\nTwo."),
        ("Q", 1984, "\n\n1984"),
        ("Is 1984 a novel?", "84", "\n\n84"),
        ("Is 1984 a novel?", "1984", ""),
        ("根据潮汐表回答", "潮汐表", ""),
    ],
)
def test_a_context_reaches_the_model_unless_the_question_holds_its_words(way, question, context, added):
    rows = WAYS_IN[way]([{"question": question, "answer": "A", "context": context}])
    assert assert_read_as(rows, say("user", question + added), A)[1].unused == {}


def test_a_number_among_contexts_of_text_reaches_the_model():
    texts = run(load_data([{"question": "Q", "answer": "A", "context": context} for context in ("C", 1984)]))[0]
    assert texts == [rendered(say("user", f"Q\n\n{context}"), A) for context in ("C", "1984")]


def test_reasoning_that_the_answer_holds_is_not_repeated():
    row = {"question": "Q", "answer": "Look it\nup. Dawn.", "reasoning": "Look it up."}
    assert_read_as([row], Q, say("assistant", row["answer"]))


def test_a_text_prompt_stays_text_behind_its_system_prompt_and_context():
    row = {"prompt": "Tide:", "completion": " dawn."}
    texts, runs, _ = run(load_data([row | {"system": "S", "context": "C"}, row]))
    assert (texts, runs) == ([f"S\n\nC\n\nTide: dawn.{END}", f"Tide: dawn.{END}"], [[f" dawn.{END}"]] * 2)
    with pytest.raises(DataError, match="'reasoning' has no place"):
        run([row | {"reasoning": "Look it up."}])


@pytest.mark.parametrize("documents", [[{"text": "D"}], '[{"text": "D"}]', ["D"], "D"])
def test_documents_are_read_as_a_template_takes_them(documents):
    row = chat("Q", "A") | {"Documents": documents}
    assert RowReader(row, Settings()).read(row).documents == [{"text": "D"}]


def test_the_report_says_how_each_column_was_read_under_the_users_names():
    row = {"Ask": "Q", "Answer": "A", "Context": "C", "label": True, "port": "Oban"}
    report = run(load_data([row], columns={"Ask": "question"}, ignore_columns=["Label"]))[2]
    expected = {"Ask": "the question", "Answer": "the answer", "Context": "part of the question", "label": "ignored"}
    assert report.columns == expected
    assert "not trained on: ['port']" in report.notes[-1]


@pytest.mark.parametrize("way", ["dataset", "stream"])
def test_an_ignored_column_doesnt_decide_the_dialect(way):
    row = chat("Q", "Wrong") | {"instruction": "Q", "input": "I", "output": "A"}
    assert_read_as(WAYS_IN[way]([row]), Q, A, ignore_columns=["messages", "input"])
    assert_read_as(load_data([row], ignore_columns=["messages", "input"]), Q, A, ignore_columns=["input"])


def test_the_config_cant_ignore_a_column_that_loading_merged():
    with pytest.raises(DataError, match=r"Pass ignore_columns=\['context'\] to load_data"):
        run(load_data([{"instruction": "Q", "context": "C", "output": "A"}]), ignore_columns=["context"])


def test_loading_leaves_the_optional_columns_and_flags_as_they_are():
    """A checkpoint holds a digest of the loaded conversation."""
    further = {"context": "C", "system_prompt": "S", "reasoning": "R", "weight": 1}
    assert list(load_data([{"question": "Q", "answer": "A"} | further])) == [chat("Q", "A") | further]
    answer = A | {"loss_mask": 0, "thought": "Hm."}
    assert load_data([{"conversations": [Q, answer]}])[0]["messages"] == [Q, answer]


@pytest.mark.parametrize("column", ["messages", "conversations"])
@pytest.mark.parametrize(("key", "off", "on"), [("loss_mask", 0, 1), ("disable_loss", "true", False)])
def test_a_messages_mask_is_honoured(column, key, off, on):
    messages = [Q | {key: off}, WRONG | {key: off}, Q, A | {key: on}]
    _, runs, report = run(load_data([{column: messages}]))
    assert (runs, report.unused) == ([[f"A{END}"]], {})


@pytest.mark.parametrize(
    ("answer", "key"),
    [
        (A | {"loss": 0.37}, "loss"),
        (A | {"loss_mask": [0, 1]}, "loss_mask"),
        (A | {"is_masked": True}, "is_masked"),
        (A | {"label": False}, "label"),
        (say("assistant", [{"type": "text", "text": "A", "train": False}]), "train"),
    ],
)
def test_a_flag_that_cant_be_read_is_refused_until_it_is_ignored(answer, key):
    rows = load_data([{"messages": [Q, answer]}])
    with pytest.raises(DataError, match=f"has '{key}'.*ignore_columns"):
        run(rows)
    assert assert_read_as(rows, Q, A, ignore_columns=[key])[1].unused == {}


THINKING = A | {"reasoning_content": "Hm."}
CALLING = say("assistant", None, tool_calls=[call({"name": "Oban"})])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ([A | {"thought": "Hm."}], THINKING),
        ([say("assistant", "Hm.", thought=True), A | {"thought": False}], THINKING),
        ([say("assistant", "Hm. A", thought="Hm.")], say("assistant", "Hm. A")),
        ([say("assistant", [{"type": "text", "text": text} for text in ("A.", "B.", " C.")])], say("assistant", "A.\nB. C.")),
        ([say("assistant", [{"type": "text", "text": "A", "citations": [{"cited_text": "D"}]}, {"type": "text", "text": "."}])], say("assistant", "A.")),
        ([{"role": "tool_call", "name": "tide", "arguments": {"name": "Oban"}}], CALLING),
        ([{"role": "tool_call", "name": "tide", "content": '{"name": "Oban"}'}], CALLING),
        ([say("assistant", "", toolCalls=[{"name": "tide", "args": {"name": "Oban"}}])], CALLING),
    ],
)  # fmt: skip
def test_an_answer_as_other_tools_write_it(written, meant):
    assert assert_read_as(load_data([{"messages": [Q, *written]}]), Q, meant)[1].unused == {}


@pytest.mark.parametrize("column", ["messages", "conversations"])
@pytest.mark.parametrize(
    "answer",
    [
        [say("assistant", [{"type": "redacted_thinking", "data": "AAAA"}, {"type": "text", "text": "A"}])],
        [say("assistant", [{"reasoningContent": {"redactedContent": "AAAA"}}, {"text": "A"}])],
        [{"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "AAAA"}, A],
    ],
)
def test_redacted_reasoning_is_left_out_and_counted(column, answer):
    _, report = assert_read_as(load_data([{column: [Q, *answer]}]), Q, A)
    assert (report.events["reasoning_redacted"].count, report.unused) == (1, {})


def output_text(text, status="completed"):
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": None}
    return {
        "type": "message",
        "id": "m",
        "role": "assistant",
        "status": status,
        "phase": "final_answer",
        "content": [part],
    }


@every_way_in
def test_openai_responses(way):
    row = {
        "instructions": "Be brief.",
        "tools": [{"type": "function", **TIDE["function"], "strict": None}],
        "input": [
            say("developer", "Use metric."),
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Q"}]},
            {"type": "function_call", "call_id": "c", "name": "tide", "arguments": '{"name": "Oban"}', "status": "completed"},
            {"type": "function_call_output", "call_id": "c", "output": "06:10"},
        ],
        "output": [
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "In short."}],
             "content": [{"type": "reasoning_text", "text": "Hm."}], "encrypted_content": None},
            output_text("A"),
        ],
    }  # fmt: skip
    if way == "dataset":  # Arrow can't hold text and parts in one field
        row["input"][0]["content"] = [{"type": "input_text", "text": "Use metric."}]
    messages = [say("system", "Be brief.\n\nUse metric."), Q, CALLING, say("tool", "06:10"), THINKING]
    assert assert_read_as(WAYS_IN[way]([row]), *messages, tools=[TIDE])[1].unused == {}


@pytest.mark.parametrize("way", ["file", "dataset"])
def test_a_responses_settings_are_not_its_text(way):
    row = {"input": "Q", "output": [output_text("A")], "conversation": None, "prompt": None}
    row |= {"text": {"format": {"type": "text"}}, "reasoning": {"effort": "low"}}
    assert_read_as(WAYS_IN[way]([row]), Q, A, assistant_only_loss=False)


def test_an_answer_that_its_api_cut_off_is_a_bad_row():
    with pytest.raises(DataError, match="status 'incomplete'"):
        run(load_data([{"input": "Q", "output": [output_text("A", "incomplete")]}]))


def test_flat_tools_beside_messages():
    row = chat("Q", "A") | {"tools": [{"type": "function", **TIDE["function"]}]}
    assert_read_as(load_data([row]), Q, A, tools=[TIDE])


def test_the_nulls_of_a_gemini_dump_dont_reach_the_prompt():
    def part(**filled):
        return dict.fromkeys(("function_call", "function_response", "inline_data", "text", "thought")) | filled

    unset = dict.fromkeys(("any_of", "default", "enum", "items", "max_items"))
    port = unset | {"type": "STRING", "description": "A port.", "properties": None}
    schema = unset | {"type": "OBJECT", "properties": {"port": port}, "required": ["port"]}
    function = TIDE["function"] | {"parameters": schema, "parameters_json_schema": None, "behavior": None}
    calling = part(function_call={"id": None, "args": {"name": "Oban"}, "name": "tide", "will_continue": None})
    row = {
        "tools": [{"retrieval": None, "function_declarations": [function]}],
        "contents": [{"parts": [part(text="Q")], "role": "user"}, {"parts": [calling], "role": "model"}],
    }
    assert_read_as(load_data([row]), Q, CALLING, tools=[TIDE])

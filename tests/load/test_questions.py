"""A column's name may raise a question, and only a known format or the user answers it."""

import json
import re
from pathlib import Path

import pytest
from datasets import Dataset
from helpers import chat, prepare, say, trained_runs, write_jsonl
from vocabularies import chatml_tokenizer

import trl_ext
from trl_ext import DataError, load_data
from trl_ext.cli import main

CASES = [json.loads(line) for line in Path(__file__).with_name("column_cases.jsonl").read_text().splitlines()]
ASKS = r"--prompt .* --answer "


def shown(dataset):
    """All that is untrained, and all that is trained."""
    tok, parts = chatml_tokenizer(), {True: [], False: []}
    for example in dataset:
        for id_, label in zip(example["input_ids"], example["labels"], strict=True):
            parts[label != -100].append(id_)
    return tok.decode(parts[False]), tok.decode(parts[True])


def planned(model, rows, **options):
    return trl_ext.plan(model, write_jsonl("a.jsonl", rows), **options).splits["train"].dataset


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, model_folder):
    options = {"chat_template_path": case["template"]} if "template" in case else {}
    if case.get("from_list"):
        dataset = prepare(case["rows"], chatml_tokenizer()).dataset
    else:
        if "may_ask_for" in case:
            with pytest.raises(DataError, match=ASKS):
                planned(model_folder, case["rows"], **options)
        dataset = planned(model_folder, case["rows"], **options | case.get("may_ask_for", {}))
    untrained, trained = shown(dataset)
    assert len(dataset) == len(case["rows"])
    assert all(text in untrained for text in case["untrained_has"])
    assert all(text in trained for text in case["trained_has"])
    assert not any(text in untrained + trained for text in case.get("text_lacks", ()))


Q, A, C = "When does the tram leave?", "It leaves at nine.", "Departures are hourly, and tickets cost two euros."
TURNS = chat(Q, A)["messages"]
SHAREGPT = [{"from": "human", "value": Q}, {"from": "gpt", "value": A}]
# The columns of well-known datasets, with values of our own. Each gives what reaches the prompt beside the question.
READ = {
    "alpaca": ({"instruction": Q, "input": C, "output": A, "text": f"### Instruction:\n{Q}\n{C}\n### Response:\n{A}"}, C),
    "alpaca-cleaned": ({"output": A, "input": "", "instruction": Q}, ""),
    "dolly-15k": ({"instruction": Q, "context": C, "response": A, "category": "closed_qa"}, C),
    "no_robots": ({"prompt": Q, "prompt_id": "9f", "messages": TURNS, "category": "Open QA"}, ""),
    "ultrachat_200k": ({"prompt": Q, "prompt_id": "9f", "messages": TURNS}, ""),
    "OpenHermes-2.5": ({"conversations": SHAREGPT, "source": "glaive", "system_prompt": None, "title": "Trams"}, ""),
    "OpenOrca": ({"id": "t0.1", "system_prompt": C, "question": Q, "response": A}, C),
    "SlimOrca": ({"conversations": [SHAREGPT[0] | {"weight": 0.0}, SHAREGPT[1] | {"weight": 1.0}]}, ""),
    "tulu-3-sft-mixture": ({"id": "oasst1_5", "messages": TURNS, "source": "ai2-adapt-dev/oasst1_converted"}, ""),
    "smoltalk": ({"messages": TURNS, "source": "everyday-conversations"}, ""),
    "Capybara": ({"source": "GOAT", "conversation": [{"input": Q, "output": A}]}, ""),
    "gsm8k": ({"question": Q, "answer": A}, ""),
    "MetaMathQA": ({"type": "GSM_Rephrased", "query": Q, "original_question": C, "response": A}, ""),
    "MathInstruct": ({"source": "data/CoT/aqua_rat.json", "instruction": Q, "output": A}, ""),
    "Open-Platypus": ({"input": "", "output": A, "instruction": Q, "data_source": "MATH/PRM-800K"}, ""),
    "CodeAlpaca": ({"prompt": Q, "completion": A}, ""),
    "Magpie-Pro": ({"uuid": "1", "instruction": Q, "response": A, "conversations": SHAREGPT, "intent": C}, ""),
    "lmsys-chat-1m": ({"conversation_id": "1", "model": "v", "conversation": TURNS, "turn": 1, "redacted": False}, ""),
    "WildChat": ({"conversation": TURNS, "turn": 1, "language": "English", "toxic": False, "header": {"a": "b"}}, ""),
    "ultrafeedback_binarized": ({"prompt": Q, "chosen": TURNS, "rejected": chat(Q, "No.")["messages"], "messages": TURNS, "score_chosen": 8.5}, ""),
    "orca_dpo_pairs": ({"system": C, "question": Q, "chosen": A, "rejected": "No."}, C),
    "NuminaMath-CoT": ({"source": "cn_k12", "problem": Q, "solution": A, "messages": TURNS}, ""),
    "OpenR1-Math": ({"problem": Q, "solution": C, "answer": "9", "generations": [C], "messages": TURNS}, ""),
    "sql-create-context": ({"answer": A, "question": Q, "context": C}, C),
    "medical_meadow": ({"input": C, "output": A, "instruction": Q}, C),
    "Bitext support": ({"flags": "B", "instruction": Q, "category": "ORDER", "intent": "ask", "response": A}, ""),
    "a copy with markup": ({"question": Q, "answer": A, "answer_html": f'<p class="x">{A}</p>', "answer_id": "7"}, ""),
    "a kind of task": ({"instruction": Q, "output": A, "task": "timetables"}, ""),
    "a count of messages": ({"question": Q, "answer": A, "messages": 2}, ""),
    "links": ({"question": Q, "answer": A, "image": "https://example.org/a.png", "video": "https://example.org/v"}, ""),
    "a passage beside a chat": ({"messages": TURNS, "passage": C, "input": C, "instructions": C}, ""),
}  # fmt: skip
ASKED = {
    "squad": {"id": "1", "title": "T", "context": C, "question": Q, "answers": {"text": [A], "answer_start": [0]}},
    "mmlu": {"question": Q, "subject": "misc", "choices": ["never", "hourly"], "answer": 1},
    "boolq": {"question": Q, "answer": True, "passage": C},
    "medmcqa": {"question": Q, "opa": "never", "opb": "hourly", "cop": 1, "exp": C},
    "options in columns": {"question": Q, "A": "never", "B": "hourly", "answer": "B"},
    "imdb": {"text": C, "label": 0},
    "samsum": {"id": "1", "dialogue": C, "summary": A},
    "Magicoder-OSS": {"lang": "python", "seed": "x = 1", "problem": Q, "solution": A},
    "text_to_sql": {"sql_prompt": Q, "sql_context": C, "sql": A},
    "medical-o1": {"Question": Q, "Complex_CoT": C, "Response": A},
    "xlam": {"id": 0, "query": Q, "answers": '[{"name": "tram"}]', "tools": '[{"name": "tram"}]'},
    "an input that the answer corrects": {
        "question": "Fix it.",
        "input": "It leave at nine, the old tram.",
        "answer": "It leaves at nine, the old tram.",
    },
    "a summary of the text's own words": {"text": f"{C} {A}", "summary": A},
    "a passage under the name text": {"text": C, "question": Q, "answer": A},
    "options in camel case": {"question": Q, "optionA": "never", "optionB": "hourly", "answer": "B"},
    "a chunk": {"chunk": C, "question": Q, "answer": A},
    "a schema": {"question": Q, "schema": "CREATE TABLE trams (due TIME)", "answer": A},
    "an input": {"question": Q, "input": C, "answer": A},
    "instructions": {"question": Q, "instructions": C, "answer": A},
    "a history that isn't turns": {"question": Q, "history": C, "answer": A},
    "a second answer": {"question": Q, "solution": C, "answer": "9"},
    "a context beside several exchanges": chat("Hi", "Hello", Q, A) | {"context": C},
    "documents beside a chat": chat(Q, A) | {"documents": [C]},
}


@pytest.mark.parametrize("name", READ)
def test_a_known_shape_is_read_unasked(name, model_folder):
    row, further = READ[name]
    untrained, trained = shown(planned(model_folder, [row]))
    assert trained == f"{A}<|im_end|>" and f"user\n{Q}" in untrained and (C in untrained) == bool(further)


@pytest.mark.parametrize("name", ASKED)
def test_a_person_would_have_to_ask_too(name, model_folder):
    with pytest.raises(DataError, match=ASKS) as refusal:
        planned(model_folder, [ASKED[name]])
    assert all(f"  {column!r}: " in str(refusal.value) for column in ASKED[name])
    if ignored := re.search(r"--ignore_columns ([\w ]+) \(", str(refusal.value)):
        assert len(planned(model_folder, [ASKED[name]], ignore_columns=ignored[1].split())) == 1


@pytest.mark.parametrize("row", [{"id": "1", "url": "u", "title": "Oban", "text": C}, {"text": C, "language_score": "0.9", "token_count": 9, "dump": "CC", "int_score": 3}])  # fmt: skip
def test_plain_text_with_its_metadata_is_trained(row, model_folder):
    assert shown(planned(model_folder, [row]))[1].endswith("two euros.<|im_end|>")


def test_only_the_two_argument_form_doubts_a_text_or_gives_a_prompt_the_template(model_folder, capsys):
    flags = ["check", "--model_name_or_path", model_folder, "--dataset_name"]
    assert main([*flags, str(write_jsonl("a.jsonl", [{"text": C, "label": "fares"}]))]) == 0
    assert main([*flags, str(write_jsonl("b.jsonl", [{"prompt": Q, "completion": f" {A}"}]))]) == 0
    assert "<|im_start|>" not in capsys.readouterr().out


def test_a_prompt_with_control_tokens_gets_no_second_template(model_folder):
    prompt = chatml_tokenizer().apply_chat_template(TURNS[:1], tokenize=False, add_generation_prompt=True)
    as_chat = shown(planned(model_folder, [{"prompt": Q, "completion": f" {A}"}]))
    assert as_chat[1] == f"{A}<|im_end|>"
    assert shown(planned(model_folder, [{"prompt": prompt, "completion": A}])) == (prompt, as_chat[1])


def test_a_column_that_is_filled_late_is_asked_about():
    rows = [{"question": Q, "answer": A}] * 1500 + [{"question": Q, "answer": A, "passage": C}]
    with pytest.raises(DataError, match="'passage': 'Departures"):
        prepare(load_data(rows), chatml_tokenizer())


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.shuffle(0).select([0]),
        lambda rows: rows.to_iterable_dataset(),
        lambda rows: rows.filter(lambda row: True),
        lambda rows: rows.map(lambda row: {"n": 1}),
        lambda rows: rows.train_test_split(1)["train"],
    ],
)
def test_loaded_rows_are_still_read_as_a_file_after_the_users_own_steps(change):
    row = {"question": Q, "answer": A}
    assert C in shown(prepare(change(load_data([row | {"context": C}] * 2)), chatml_tokenizer()).dataset)[0]
    with pytest.raises(DataError, match=ASKS):
        prepare(change(load_data([row | {"passage": C}] * 2)), chatml_tokenizer())


def test_a_repository_that_datasets_reads_is_read_as_a_file(model_folder):
    Path("hub").mkdir()
    Path("hub/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: rows.jsonl\n---\n")
    write_jsonl("hub/rows.jsonl", [READ["alpaca"][0]])
    assert shown(trl_ext.plan(model_folder, "hub").splits["train"].dataset)[1] == f"{A}<|im_end|>"


@pytest.mark.parametrize("way", [load_data, Dataset.from_list])
@pytest.mark.parametrize("row", [lambda q, a: {"prompt": q, "completion": a}, chat])
def test_a_boolean_label_is_a_class_where_two_answers_follow_from_it(way, row):
    rows = [row(f"Spam? {n}", " yes" if n % 2 else " no") | {"label": bool(n % 2)} for n in range(6)]
    assert len(prepare(way(rows), chatml_tokenizer()).dataset) == 6


def test_a_boolean_label_beside_other_answers_still_marks_them():
    rows = [{"prompt": Q, "completion": f" At {n}.", "label": bool(n % 2)} for n in range(6)]
    assert len(prepare(rows, chatml_tokenizer()).dataset) == 3


def test_a_video_that_a_message_refers_to_is_refused():
    with pytest.raises(DataError, match="without their video"):
        prepare(load_data([chat("<video>What happens?", A) | {"video": "https://example.org/v"}]), chatml_tokenizer())


@pytest.mark.parametrize("way", [load_data, Dataset.from_list])
def test_dropping_bad_rows_is_only_advised_if_one_would_be_left(way):
    bad = {"messages": [say("user", Q), {"role": "assistant", "content": None}]}
    for rows, is_advised in (([bad, bad], False), ([bad, chat(Q, A)], True)):
        with pytest.raises(DataError, match="row 0") as refusal:
            prepare(way(rows), chatml_tokenizer())
        assert ("on_bad_rows" in str(refusal.value)) == is_advised


def test_a_stored_run_reads_its_columns_as_it_did(model_folder):
    write_jsonl(
        "a.jsonl",
        [{"question": Q, "input": C, "passage": "Unread.", "answer": A, "set": name} for name in ("train", "test")],
    )
    Path("run").mkdir()
    stored = {"model_name_or_path": model_folder, "dataset_name": "a.jsonl", "assistant_only_loss": None}
    Path("run/trl_ext_config.yaml").write_text(json.dumps(stored))
    assert (
        main(["prepare", "--config", "run/trl_ext_config.yaml", "--output_dir", "prepared", "--assistant_only_loss"])
        == 0
    )
    _, example = load_data("prepared")
    assert f"{Q}\n\n{C}" in shown([example])[0] and trained_runs(example, chatml_tokenizer()) == [f"{A}<|im_end|>"]


def test_a_streamed_file_is_read_and_asked_about_as_any_other(model_folder):
    streaming = {"dataset_streaming": True, "max_steps": 1}
    assert C in shown(planned(model_folder, [{"question": Q, "answer": A, "context": C}], **streaming))[0]
    with pytest.raises(DataError, match=ASKS):
        planned(model_folder, [ASKED["mmlu"]], **streaming)


@pytest.mark.parametrize("way", ["filtered", "stream", "image_folder"])
def test_the_users_own_dataset_stays_finished_in_a_plan(way, model_folder):
    answers = {"train": A, "test": A, "dev": None}
    rows = Dataset.from_list([{"question": Q, "answer": a, "context": C, "split": name} for name, a in answers.items()])
    rows = rows.map(lambda row: {"prompt": Q, "completion": row["answer"]}).filter(lambda row: row["answer"])
    options = {"image_folder": "."} if way == "image_folder" else {"max_steps": 1}
    plan = trl_ext.plan(model_folder, rows.to_iterable_dataset() if way == "stream" else rows, **options)
    untrained, trained = shown(plan.splits["train"].dataset)
    assert C not in untrained and trained.count(A) == 2


def test_another_files_format_doesnt_get_an_input_read():
    files = [
        write_jsonl("a.jsonl", [chat(Q, A) | {"input": C}]),
        write_jsonl("b.jsonl", [READ["orca_dpo_pairs"][0] | {"system": ""}]),
    ]
    assert C not in shown(prepare(load_data(files), chatml_tokenizer()).dataset)[0]


def test_evaluate_reads_held_out_rows_with_a_text_column_as_the_run_did(model_folder):
    rows = [READ["alpaca"][0] | {"instruction": f"{Q} {n}"} for n in range(5)]
    Dataset.from_list(rows).save_to_disk("saved")
    run = trl_ext.train(model_folder, "saved", eval_fraction=0.4, max_steps=2, load_best_model_at_end=False)
    last = [entry["eval_loss"] for entry in run.log_history if "eval_loss" in entry][-1]
    assert trl_ext.evaluate(run, samples=0).eval_loss == pytest.approx(last, abs=1e-5)


def test_a_column_of_any_name_is_asked_about_if_it_tells_equal_prompts_apart():
    rows = [{"id": f"m{n}", "instruction": "Sort it.", "output": f"Box {n % 2}", "desk": "Oban"} for n in range(8)]
    assert len(prepare(load_data(rows), chatml_tokenizer()).dataset) == 8
    with pytest.raises(DataError, match=r"^\['email'\] may be part of the task"):
        prepare(load_data([row | {"email": f"Dear {row['id']}"} for row in rows]), chatml_tokenizer())

"""`predict` gives each row the prompt that it would have had in training, and leaves its cells as they are."""

import datetime
import json
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from classifiers import TEAMS, read_csv, save_csv, tickets, train
from helpers import TIDE, call, chat, say, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from saved_runs import plain, save_base, tune
from servers import answering
from vocabularies import chatml_tokenizer, small_tokenizer, template, tiny_model, tokenizer

import trl_ext
from trl_ext.answering import Engine
from trl_ext.cli import main
from trl_ext.errors import DataError, DataWarning, UsageError
from trl_ext.evaluation.tables import without_a_formula

pytestmark = pytest.mark.xdist_group("classifier")
NEW = tickets(range(40, 44))
UNANSWERED = [{"id": row["id"], "text": row["text"]} for row in NEW]


@contextmanager
def prompts_written(monkeypatch, fail_after=None):
    """Note each prompt that is answered."""
    seen, write = [], Engine.write

    def watched(self, prompts, *arguments):
        for some in write(self, prompts, *arguments):
            if fail_after is not None and len(seen) >= fail_after:
                raise KeyboardInterrupt
            seen.extend(prompts[number].ids for number in sorted(some))
            yield some

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "write", watched)
        yield seen


def test_each_row_keeps_its_cells_and_evaluate_reports_the_same_accuracy(classifier, capsys):
    rows = NEW + [
        {"id": "=1+1", "text": "fare, but dog", "team": "Billing"},
        {"id": "NA", "text": "zz", "team": "=pets"},
    ]
    pd.DataFrame(rows).drop(columns="team").to_csv("new.csv")
    assert main(["predict", str(classifier), "new.csv", "--output", "out.csv"]) == 0
    found = read_csv("out.csv")
    assert list(found[0]) == ["Unnamed: 0", "id", "text", "prediction", "cut_off", "confidence"]
    assert [list(row.values())[:3] for row in found] == [list(row.values()) for row in read_csv("new.csv")]
    assert [row["prediction"] for row in found[:3]] == ["Billing", "'=pets", "lost time"]
    right = sum(row["prediction"].lstrip("'") == given["team"] for row, given in zip(found, rows, strict=True))
    capsys.readouterr()
    assert main(["evaluate", str(classifier), save_csv("test.csv", rows), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["metrics"]["accuracy"] == right / len(rows) and result["held_out"]
    assert result["intervals"].keys() == result["metrics"].keys() and not list(Path().glob("*partial"))


def test_the_class_is_the_likeliest_of_all_and_the_confidence_its_probability():
    run = train(tickets(range(30)), max_steps=45)
    model, tok = plain(run), chatml_tokenizer()
    found = trl_ext.predict(run, [*UNANSWERED, {"text": "?"}, {"text": "fadola"}])
    assert min(row["confidence"] for row in found) < 0.5 < max(row["confidence"] for row in found)
    for row in found:
        asked = tok.apply_chat_template(chat(f"T: {row['text']}")["messages"], add_generation_prompt=True)["input_ids"]
        probabilities = {}
        for name in TEAMS.values():
            ids = torch.tensor([asked + tok.encode(f"{name}<|im_end|>", add_special_tokens=False)])
            log_probs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
            probabilities[name] = log_probs[len(asked) - 1 :].sum().exp().item()
        assert row["prediction"] == max(probabilities, key=probabilities.get) and not row["cut_off"]
        assert row["confidence"] == pytest.approx(max(probabilities.values()), rel=1e-3)


def tool_chat(n):
    turns = [say("user", f"Tide {n}?"), say("assistant", "", tool_calls=[call({"port": "Brest"})]), say("tool", "6")]
    return {"messages": [*turns, say("assistant", "Six.")], "tools": [TIDE]}


def thinking_chat(n):
    return {"messages": [say("user", f"Q{n}"), say("assistant", "A", reasoning_content="Hm.")]}


# The row, the options, and the column that holds the answer.
READINGS = {
    "alpaca": (lambda n: {"instruction": "Add.", "input": f"{n}", "output": "Ten"}, {"system_prompt": "Hi."}, "output"),
    "mapped": (lambda n: {"Q": f"Q{n}", "A": "A"}, {"dataset_columns": "Q=question,A=answer"}, "A"),
    "templates": (
        lambda n: {"a": f"{n}", "label": "b"},
        {"prompt": "<{a}>", "answer": "{label}", "system": "S"},
        "label",
    ),
    "as a chat": (lambda n: {"prompt": f"Q{n}:", "completion": " Yes"}, {}, "completion"),
    "plain": (lambda n: {"prompt": f"Q{n}: ", "completion": "Yes"}, {"prompt_as_chat": False}, "completion"),
    "digits": (lambda n: {"prompt": f"Q{n}: ", "completion": "42"}, {"prompt_as_chat": False}, "completion"),
    "passage": (lambda n: {"prompt": f"Q{n}", "context": "C", "completion": "A"}, {}, "completion"),
    "plain passage": (
        lambda n: {"prompt": f"Q{n}", "context": "C", "completion": " A"},
        {"prompt_as_chat": False},
        "completion",
    ),
    "marker": (lambda n: {"text": f"Q{n} Answer: Yes"}, {"response_template": "Answer:"}, None),
    "sharegpt": (
        lambda n: {"conversations": [{"from": "human", "value": f"Q{n}"}, {"from": "gpt", "value": "A"}]},
        {},
        None,
    ),
    "tools": (tool_chat, {}, None),
    "thinking off": (lambda n: chat(f"Q{n}", "A"), {}, None),
    "thinking": (thinking_chat, {}, None),
}


@pytest.mark.parametrize("name", READINGS)
def test_a_rows_prompt_is_the_one_that_it_has_in_training(name, monkeypatch):
    make, options, answer = READINGS[name]
    tok = tokenizer("smollm2") if name in ("plain", "digits", "marker") else small_tokenizer(template("qwen3"))
    tok.save_pretrained("base"), tiny_model(tok, "llama", hidden_size=8, num_hidden_layers=1).save_pretrained("base")
    rows = [make(n) for n in range(2)]
    plan = trl_ext.plan("base", write_jsonl("rows.jsonl", rows), max_steps=1, replay_fraction=0, **options)
    trained = set()
    for example in plan.splits["train"].dataset:
        starts = [at for at, label in enumerate(example["labels"]) if label != -100 == example["labels"][at - 1]]
        trained.add(tuple(example["input_ids"][: starts[-1]]))
    run = trl_ext.train(plan)
    unanswered = [{key: value for key, value in row.items() if key != answer} for row in rows]
    unanswered = [row | {"messages": row["messages"][:-1]} if "messages" in row else row for row in unanswered]
    for given_rows in (rows, unanswered):
        with prompts_written(monkeypatch) as seen:
            trl_ext.predict(run, given_rows, max_new_tokens=1)
        assert len(seen) == 2 and {*map(tuple, seen)} <= trained


def asked_of(run, rows, monkeypatch, **options):
    with prompts_written(monkeypatch) as seen, pytest.warns(DataWarning, match="cut off"):
        trl_ext.predict(run, rows, max_new_tokens=1, **options)
    return chatml_tokenizer().decode(seen[0])


IN_A_TURN = "<|im_start|>system\nassistant.<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
PLAIN = {"prompt": "Q", "completion": " A"}


@pytest.mark.parametrize(
    ("row", "asked", "prompt"),
    [
        (PLAIN | {"input": "I", "context": "C"}, {"prompt": "Q", "input": "I", "context": "C"}, "Q"),
        (PLAIN, {"question": "Q"}, "Q"),
        (chat("Q", "A") | {"context": "C"}, chat("Q") | {"context": "C"}, IN_A_TURN),
        (chat("Q", "A"), {"prompt": "Q"}, IN_A_TURN),
        ({"text": "Q and more"}, {"text": "Q"}, "Q"),
        ({"text": f"{IN_A_TURN}A<|im_end|>"}, {"text": IN_A_TURN}, IN_A_TURN),
        ({"text": f"{IN_A_TURN}A<|im_end|>"}, {"question": "Q"}, IN_A_TURN),
    ],
)
def test_the_run_of_a_trainers_own_dataset_is_asked_as_it_was_trained(row, asked, prompt, monkeypatch):
    tune(save_base(), rows=[row], max_steps=1)
    assert asked_of("out", [asked], monkeypatch) == prompt


def test_plain_text_stays_plain_after_a_prepared_folder_and_an_earlier_release(monkeypatch):
    data = ["--model_name_or_path", save_base(), "--dataset_name", write_jsonl("rows.jsonl", [PLAIN]), "--use_cpu"]
    assert main(["prepare", *map(str, data), "--output_dir", "prepared"]) == 0
    tune(given={"train_dataset": trl_ext.load_data("prepared")}, max_steps=1, output_dir="of_a_folder")
    assert asked_of("of_a_folder", [{"question": "Q"}], monkeypatch) == "Q"
    tune(rows=[PLAIN], max_steps=1)
    state = {key: value for key, value in trl_ext.Run("out").state.items() if key not in ("task", "prompt_form")}
    Path("out/trl_ext_state.json").write_text(json.dumps(state))
    assert asked_of("out", [{"prompt": "Q"}], monkeypatch) == "Q"


def test_what_a_formatting_function_wrote_around_a_question_must_be_given(monkeypatch):
    given = {"formatting_func": lambda row: f"Q: {row['question']} A: {row['answer']}"}
    tune(save_base(), rows=[{"question": "Q", "answer": "A"}], given=given, max_steps=1)
    with pytest.raises(DataError, match="formatting_func.*--prompt"):
        trl_ext.predict("out", [{"question": "Q"}])
    assert asked_of("out", [{"question": "Q"}], monkeypatch, prompt="Q: {question} A:") == "Q: Q A:"


def test_each_format_goes_out_with_its_values_and_parquet_with_its_types(classifier):
    more = {"n": pa.array([1, None], pa.int8()), "day": [datetime.date(2026, 1, 2)] * 2, "tags": [["a"], []]}
    more |= {"map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8()))}
    table = pa.table({"text": ["farefarefare 1", "dogdogdog 2"], "price": [Decimal("1.50"), None], **more})
    pq.write_table(table, "in.parquet")
    written = pq.read_table(trl_ext.predict(classifier, "in.parquet", "out.parquet"))
    assert written.select(table.column_names).equals(pq.read_table("in.parquet"))
    assert written["prediction"].to_pylist() == ["Billing", "=pets"]
    frame = pd.DataFrame({"text": ["fare", "dog"], "x": [[float("nan")], [float("inf")]]})
    lines = trl_ext.predict(classifier, frame, "frame.jsonl").read_text().splitlines()
    assert [json.loads(line)["x"] for line in lines] == [[None], ["inf"]]
    rows = [
        {"text": "farefarefare 1", "id": 7, "meta": {}},
        {"text": "dogdogdog 2", "id": "x", "weight": 0, "label": False},
    ]
    lines = trl_ext.predict(classifier, write_jsonl("in.jsonl", rows), "out.jsonl").read_text().splitlines()
    assert all(row.items() < json.loads(line).items() for row, line in zip(rows, lines, strict=True))
    assert json.loads(lines[1])["prediction"] == "=pets"
    assert pq.read_table(trl_ext.predict(classifier, "in.jsonl", "mixed.parquet"))["id"].to_pylist() == ["7", "x"]
    with pytest.warns(DataWarning, match="prediction_2"):
        assert trl_ext.predict(classifier, "out.jsonl")[0].keys() > {"prediction", "prediction_2", "confidence_2"}


@given(st.text(st.sampled_from("=+-@\t\r 1.,(A")))
def test_no_text_opens_a_formula_unless_it_is_a_number(text):
    cell = without_a_formula(text)
    assert cell in (text, f"'{text}")
    assert not cell.lstrip().startswith(("=", "+", "-", "@")) or set(cell[1:]) <= set("1.,")


def test_an_interrupted_file_is_continued_without_repeating_work(classifier, monkeypatch):
    data = save_csv("new.csv", tickets(range(100, 150)))
    with prompts_written(monkeypatch, fail_after=64) as first:
        assert main(["predict", str(classifier), data, "--output", "out.csv"]) == 130
    assert not Path("out.csv").exists()
    with prompts_written(monkeypatch) as second, pytest.warns(DataWarning, match="has 64 of the 150"):
        trl_ext.predict(classifier, data, "out.csv")
    assert (len(first), len(second)) == (64, 86)
    assert [row["prediction"] for row in read_csv("out.csv")] == ["Billing", "'=pets", "lost time"] * 50


def test_a_bad_row_stops_it_before_any_answer_or_is_left_unanswered(classifier, monkeypatch):
    data = save_csv("new.csv", [UNANSWERED[0], {"id": "8", "text": ""}, {"id": "9", "text": "x" * 3000}, UNANSWERED[1]])
    with prompts_written(monkeypatch) as seen, pytest.raises(DataError, match="new.csv:3.*blank.*on_bad_rows"):
        trl_ext.predict(classifier, data, "out.csv")
    with pytest.raises(DataError, match="row 0: its 3,0.. tokens leave no room"):
        trl_ext.predict(classifier, [{"text": "x" * 3000}])
    Path("noted.csv").write_text("id,text,,\n1,dog,,a note\n")
    with pytest.raises(DataError, match="noted.csv:2: .* No row can be read"):
        trl_ext.predict(classifier, "noted.csv")
    assert not seen and not list(Path().glob("out*"))
    with pytest.warns(DataWarning, match="2 of 4 rows are malformed"):
        found = trl_ext.predict(classifier, data, on_bad_rows="drop")
    assert [row["prediction"] for row in found] == ["Billing", None, None, "=pets"]


def test_other_columns_need_a_prompt_and_no_file_is_replaced(classifier):
    data = save_csv("new.csv", [{"question": row["text"]} for row in NEW])
    with pytest.raises(DataError, match=r"\['question'\]. The prompt is 'T: {text}'.*--prompt"):
        trl_ext.predict(classifier, data)
    assert trl_ext.predict(classifier, data, prompt="T: {question}")[0]["prediction"] == "Billing"
    for output, words in [(data, "exists, and is not replaced"), ("out.xlsx", "must end in .csv")]:
        with pytest.raises(UsageError, match=words):
            trl_ext.predict(classifier, data, output)


def test_an_answer_that_does_not_stop_is_marked():
    with pytest.warns(DataWarning, match="1 answers were cut off after 3 tokens"):
        [row] = trl_ext.predict(save_base(), [{"question": "Why?"}], max_new_tokens=3)
    assert row["cut_off"] and "confidence" not in row


def test_an_export_and_a_run_of_an_earlier_release_know_the_classes(classifier):
    trl_ext.export(classifier, "export")
    assert trl_ext.predict("export", UNANSWERED) == [
        row | {"confidence": pytest.approx(row["confidence"], abs=1e-4)}
        for row in trl_ext.predict(classifier, UNANSWERED)
    ]
    run = train(tickets(range(5)), max_steps=1)
    state = {key: value for key, value in run.state.items() if key not in ("task", "prompt_form")}
    (run.folder / "trl_ext_state.json").write_text(json.dumps(state))
    assert {row["prediction"] for row in trl_ext.predict(run, UNANSWERED)} <= set(TEAMS.values())


def test_a_server_gets_the_runs_prompts_and_answers_in_their_order(classifier):
    def reply(path, body):
        if path.endswith("/models"):
            return 200, {"data": [{"id": "a"}]}
        system, user = body["messages"]
        assert (system["content"], body["temperature"]) == ("Sort.", 0)
        return 200, {"choices": [{"message": {"content": user["content"]}, "finish_reason": "length"}]}

    with answering(reply, with_body=True) as (url, _), pytest.warns(DataWarning, match="none of the run's classes"):
        found = trl_ext.predict(classifier, UNANSWERED, server=url)
    assert found == [row | {"prediction": f"T: {row['text']}", "cut_off": True} for row in UNANSWERED]


def test_a_classifier_that_gets_a_few_more_rows_keeps_its_classes(classifier):
    run = trl_ext.train(classifier, [{"question": "bike", "answer": "Cargo"}], max_steps=1, use_peft=False)
    assert run.task.branches.keys() == {*TEAMS.values(), "Cargo"}
    names = [{"question": f"Who is {n}?", "answer": f"Person{n} Smith"} for n in range(50)]
    assert trl_ext.plan(classifier, names, use_peft=False).task.kind == "text"
    with pytest.raises(DataError, match="'billing' is a rare spelling of the class 'Billing'"):
        trl_ext.train(classifier, [{"question": "fee", "answer": "billing"}], use_peft=False)


def test_an_export_keeps_the_names_of_common_classes_and_has_no_stray_one():
    rows = [chat(f"Q{n}", "card loss/theft" if n % 2 else "data_file") for n in range(30)]
    tune(save_base(), rows=[*rows, chat("Q", "jo@example.com")], max_steps=1)
    trl_ext.export("out", "export")
    task = trl_ext.Run("export").task
    assert task.classes == {"card loss/theft": 15, "data_file": 15} and not task.branches

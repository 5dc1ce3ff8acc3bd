"""`prompt` and `answer` say what the columns mean, and then no other column gets into the text."""

import csv
import json
from pathlib import Path

import pytest
import yaml
from datasets import ClassLabel, Dataset, DatasetDict, Features, List, Value
from helpers import chat, prepare, say, trained_runs, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from trl import DatasetMixtureConfig
from vocabularies import chatml_tokenizer

import trl_ext
from trl_ext import DataError, DatasetConfig, load_data
from trl_ext.cli import main

QA = {"prompt": "{q}", "answer": "{a}"}


def exchange(row, **templates):
    return [message["content"] for message in load_data([row], **templates)[0]["messages"]]


def texts(dataset):
    return [chatml_tokenizer().decode(ids) for ids in dataset["input_ids"]]


@pytest.mark.parametrize(
    ("row", "prompt", "filled"),
    [
        ({"The Question": "Q", "No.": 3}, "{No.}) {The Question}", "3) Q"),
        ({"Question ": "Q"}, "{question}", "Q"),
        ({"c": ["car", "ketch"]}, "Pick:\n{c}", "Pick:\ncar\nketch"),
        ({"c": {"balance": 4217, "név": "é"}}, "{c}", '{"balance": 4217, "név": "é"}'),
        ({"c": {"text": ["x", "y"], "start": [0, 4]}}, "{c.text} or {c.text.1}", "x\ny or y"),
        ({"c": [{"text": "x"}, {"text": "y"}]}, "{c.text}", "x\ny"),
        ({"c.text": "whole", "c": {"text": "part"}}, "{c.text}", "whole"),
        ({"c": '{"text": "x"}'}, "{c.text}", "x"),
        ({"q": "{a} {0.__class__} {{"}, '{{"q": "{q}"}}', '{"q": "{a} {0.__class__} {{"}'),
        ({"q": "    indented\n", "more": None}, "{q}\n\n{more}", "    indented"),
        ({"q": False}, "{q}", "false"),
    ],
)
def test_a_field_is_filled_with_its_column(row, prompt, filled):
    assert exchange(row | {"a": "A"}, prompt=prompt, answer="{a}") == [filled, "A"]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(*[st.text("ab{}.\\ \n0", max_size=8).filter(str.strip)] * 2)
def test_a_cell_stays_as_it_is(question, answer):
    assert exchange({"q": question, "a": answer}, **QA) == [question, answer]


def test_no_other_column_gets_into_the_text_and_marks_still_count():
    others = dict.fromkeys(("context", "input", "system", "reasoning", "text", "documents", "passage"), "SECRET")
    row = {"q": "Q", "label": False, "persona": "Terse.", "why": "So.", "tools": '[{"name": "SECRET"}]'} | others
    rows = [row | {"kto_tag": True, "split": "train"}, row | {"kto_tag": False}, row | {"split": "test"}]
    loaded = load_data(rows, prompt="{q}", answer="{label}", system="{persona}", reasoning="{why}")
    answer = say("assistant", "false", reasoning_content="So.")
    assert loaded[0]["messages"] == [say("system", "Terse."), say("user", "Q"), answer]
    prepared = prepare(loaded, chatml_tokenizer(), on_unrendered="omit")
    assert len(prepared.dataset) == 1 and "SECRET" not in texts(prepared.dataset)[0]
    assert prepared.report.columns["label"] == "the answer"
    assert set(prepared.report.unused) == {f"the column {name!r}" for name in (*others, "tools")}


@pytest.mark.parametrize("way", ["dataset", "parquet", "saved", "plan", "stream"])
def test_a_class_label_is_its_name(way, model_folder):
    kinds = ClassLabel(names=["calm", "rough"])
    features = Features({"q": Value("string"), "a": kinds, "tags": List(kinds)})
    rows = Dataset.from_list([{"q": "Sea?", "a": 1, "tags": [0, 1]}], features)
    templates = {"prompt": "{q}\n{tags}", "answer": "{a}"}
    if way in ("plan", "stream"):
        data = rows if way == "plan" else rows.to_iterable_dataset()
        split = trl_ext.plan(model_folder, data, max_steps=1, **templates).splits["train"]
        example = next(iter(split.dataset))
        assert "Sea?\ncalm\nrough<|im_end|>" in chatml_tokenizer().decode(example["input_ids"])
        assert trained_runs(example, chatml_tokenizer()) == ["rough<|im_end|>"] and not data.info.description
        return
    rows.to_parquet("a.parquet")
    rows.save_to_disk("saved")
    source = {"dataset": rows, "parquet": "a.parquet", "saved": "saved"}[way]
    assert load_data(source, **templates)[0]["messages"] == chat("Sea?\ncalm\nrough", "rough")["messages"]


def test_a_renamed_column_replaces_one_of_its_name():
    row = {"Ask": "Meant", "q": "Left over", "a": "A"}
    assert exchange(row, columns={"Ask": "q"}, **QA) == ["Meant", "A"]


def test_a_fixed_prompt_is_not_trained_without_its_image():
    rows = load_data([{"image": "https://example.org/a.png", "a": "A"}], prompt="Describe it.", answer="{a}")
    with pytest.raises(DataError, match="has an image"):
        prepare(rows, chatml_tokenizer())


def test_a_tables_header_is_found_by_the_fields():
    Path("a.csv").write_text("Harbour notes\n\nFrage;Antwort\nWann, bitte?;Um neun\n", encoding="utf-8")
    loaded = load_data("a.csv", prompt="{Frage}", answer="{Antwort}")
    assert list(loaded["messages"]) == [chat("Wann, bitte?", "Um neun")["messages"]]


@pytest.mark.parametrize("on_bad_rows", ["error", "drop"])
@pytest.mark.parametrize("templates", [{"answer": "{answr}"}, {"prompt": "{q} {answr}"}, {"answer": "{a.answr}"}])
def test_an_unknown_field_is_refused_with_the_columns(templates, on_bad_rows):
    with pytest.raises(DataError, match=r"has no \{(a\.)?answr\}, only the columns \['q', 'a'\]"):
        load_data([{"q": "Q", "a": "A"}] * 2, on_bad_rows=on_bad_rows, **QA | templates)


def test_a_field_may_be_missing_from_some_rows_and_a_blank_answer_is_a_bad_row():
    rows = [{"q": "Q", "a": "A"}, {"q": "Q", "more": "M", "a": "A"}, {"q": "Q", "a": " "}]
    templates = {"prompt": "{q}\n\n{more}", "answer": "It is {a}."}
    with pytest.raises(DataError, match=r"row 2: its answer .* is blank.*on_bad_rows"):
        load_data(rows, **templates)
    assert [row["messages"][0]["content"] for row in load_data(rows, on_bad_rows="drop", **templates)] == [
        "Q",
        "Q\n\nM",
    ]


@pytest.mark.parametrize(
    ("templates", "words"),
    [
        ({"prompt": "{q}"}, "both prompt and answer"),
        ({"system": "Be brief."}, "set system_prompt"),
        (QA | {"answer": "a"}, "names no column"),
        (QA | {"prompt": "q"}, "names no column"),
        (QA | {"prompt": "{q"}, "belongs to no field"),
        (QA | {"answer": {"a": None}}, "in quotes"),
    ],
)
def test_wrong_templates_are_refused(templates, words):
    with pytest.raises(ValueError, match=words):
        load_data([{"q": "Q", "a": "A"}], **templates)


def test_beside_images_the_prompt_may_be_fixed():
    Image.new("RGB", (8, 8)).save("a.png")
    row = load_data([{"image": "a.png", "caption": "Black."}], prompt="Describe it.", answer="{caption}")[0]
    assert (row["messages"], row["image"]) == (
        chat("Describe it.", "Black.")["messages"],
        str(Path("a.png").absolute()),
    )


def test_each_entry_of_a_mixture_has_its_own_templates(model_folder):
    write_jsonl("a.jsonl", [{"q": "Q1", "a": "A1"}])
    write_jsonl("b.jsonl", [{"review": "Q2", "label": "A2"}])
    write_jsonl("c.jsonl", [chat("Q3", "A3")])
    entries = [
        {"path": "a.jsonl", **QA},
        {"path": "b.jsonl", "prompt": "{review}", "answer": "{label}"},
        {"path": "c.jsonl"},
    ]
    mixed = load_data(DatasetMixtureConfig([DatasetConfig(**entry) for entry in entries]))
    assert list(mixed["messages"]) == [chat(f"Q{n}", f"A{n}")["messages"] for n in (1, 2, 3)]
    Path("mix.yaml").write_text(yaml.safe_dump({"model_name_or_path": model_folder, "datasets": entries}))
    assert main(["prepare", "--config", "mix.yaml", "--output_dir", "prepared"]) == 0
    assert texts(load_data("prepared")) == texts(prepare(mixed, chatml_tokenizer()).dataset)


def test_only_the_split_that_is_used_must_have_answers(model_folder):
    splits = DatasetDict(train=Dataset.from_list([{"q": "Q", "a": "A"}]), unsupervised=Dataset.from_list([{"q": "Q"}]))
    assert len(trl_ext.plan(model_folder, splits, **QA).splits["train"].dataset) == 1


ROWS = [{"question": f"Left over {n}", "answer": "No", "Ask": f"Tide {n}?", "Reply": f"At {n}."} for n in range(6)]


@pytest.mark.parametrize("way", ["templates", "mapping", "script", "prepared", "mixture"])
def test_evaluate_reads_a_file_as_the_run_did(way, model_folder, capsys):
    write_jsonl("a.jsonl", ROWS)
    flags = ["train", model_folder, "a.jsonl", "--max_steps=2", "--output_dir=out"]
    prompt = "Ask:\n{}" if way != "mapping" else "{}"
    if way == "script":
        rows = load_data("a.jsonl", prompt="Ask:\n{Ask}", answer="{Reply}").shuffle(0)
        args = trl_ext.SFTConfig("out", max_steps=2, report_to="none")
        (built := trl_ext.SFTTrainer(Path(model_folder), args, train_dataset=rows)).train()
        built.save_model()
    elif way == "prepared":
        trl_ext.plan(model_folder, "a.jsonl", prompt="Ask:\n{Ask}", answer="{Reply}").save("prepared")
        trl_ext.train(model_folder, "prepared", max_steps=2, output_dir="out")
    elif way == "mixture":
        entries = [{"path": "a.jsonl", "prompt": "Ask:\n{Ask}", "answer": "{Reply}"}, {"path": "c.jsonl", **QA}]
        write_jsonl("c.jsonl", [{"q": "Q", "a": "A"}])
        trl_ext.train(model_folder, datasets=entries, max_steps=2, output_dir="out")
    elif way == "templates":
        assert main([*flags, "--prompt", r"Ask:\n{Ask}", "--answer", "{Reply}"]) == 0
        assert "⟦At 0.<|im_end|>⟧" in capsys.readouterr().out
    else:
        assert main([*flags, "--dataset_columns", "Ask=question,Reply=answer"]) == 0
    write_jsonl("meant.jsonl", [chat(prompt.format(row["Ask"]), row["Reply"]) for row in ROWS])
    with open("b.csv", "w", newline="") as file:
        csv.writer(file).writerows([list(ROWS[0]), *(row.values() for row in ROWS)])
    meant = trl_ext.evaluate("out", "meant.jsonl", samples=0).eval_loss
    capsys.readouterr()
    assert main(["evaluate", "out", "b.csv", "--samples=0", "--json"]) == 0
    losses = [json.loads(capsys.readouterr().out)["eval_loss"]]
    losses += [trl_ext.evaluate("out", data, samples=0).eval_loss for data in ("b.csv", Dataset.from_list(ROWS))]
    assert losses == pytest.approx([meant] * 3, abs=1e-5)


def test_evaluate_keeps_the_templates_for_renamed_columns_and_refuses_half_of_them(model_folder, capsys):
    def loss(*flags):
        capsys.readouterr()
        assert main(["evaluate", "out", *flags, "--samples=0", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["eval_loss"]

    for name, text in {"a": "text,label\nLate.,delay", "b": "text,kind\nLate.,delay", "c": "text\nLate."}.items():
        Path(f"{name}.csv").write_text(text)
    trl_ext.train(model_folder, "a.csv", prompt="Sort: {text}", answer="{label}", max_steps=2, output_dir="out")
    assert loss("b.csv", "--dataset_columns", "kind=label") == loss("a.csv")
    for file in ("b.csv", "c.csv"):
        with pytest.raises(DataError, match="read as the run read its own"):
            trl_ext.evaluate("out", file)


@pytest.mark.parametrize("root", ["data", ".", "pictures"])
def test_an_images_path_starts_at_the_file_the_working_directory_or_image_folder(root):
    for folder in ("data", "pictures"):
        Path(folder).mkdir()
    write_jsonl("data/a.jsonl", [chat("Q", "A") | {"images": ["a.png"]}])
    Image.new("RGB", (8, 8)).save(image := Path(root, "a.png").absolute())
    assert load_data("data/a.jsonl", image_folder="pictures")[0]["images"] == [str(image)]
    other = Path("pictures" if root == "data" else "data", "a.png")
    other.write_bytes(image.read_bytes())
    assert Path(load_data("data/a.jsonl", image_folder="pictures")[0]["images"][0]).read_bytes() == image.read_bytes()
    Image.new("RGB", (8, 8), "red").save(other)
    with pytest.raises(DataError, match="'a.png' may be .* or .*, which differ"):
        load_data("data/a.jsonl", image_folder="pictures", on_bad_rows="drop")

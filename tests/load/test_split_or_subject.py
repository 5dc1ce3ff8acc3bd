"""A sheet, a key or a column stands for a split only where the data shows that it does."""

import json
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset
from helpers import prepare, write_jsonl
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data
from trl_ext.core import Settings
from trl_ext.load.run_data import DataSpec, load_splits
from trl_ext.load.splits.split_column import split_by_column


def texts(dataset):
    return [row["text"] for row in dataset]


def sheets(*names, path="a.xlsx"):
    """Each sheet or key has one row, whose text is its name."""
    if path.endswith(".json"):
        Path(path).write_text(json.dumps({name: [{"text": f"On {name}"}] for name in names}))
        return path
    with pd.ExcelWriter(path) as book:
        for name in names:
            pd.DataFrame({"text": [f"On {name}"]}).to_excel(book, sheet_name=name, index=False)
    return path


def on(*names):
    return [f"On {name}" for name in names]


@pytest.mark.parametrize(
    ("path", "name"),
    [*(("a.xlsx", name) for name in ("Training", "train", "Evaluation", "Dev")), ("a.json", "training")],
)
def test_a_splits_name_among_subjects_is_a_question_and_each_answer_works(path, name):
    sheets("Payroll", name, "Leave", path=path)
    with pytest.raises(DataError, match=f"'{name}' of {path} may be .* subject.*'all'.*'Payroll\\+{name}\\+Leave'"):
        load_data(path)
    assert texts(load_data(path, split="all")) == on("Payroll", name, "Leave")
    assert texts(load_data(path, split=f"Payroll+{name}")) == on("Payroll", name)
    assert texts(load_data(path, split="Payroll")) == on("Payroll")
    assert texts(load_data(path, split=name.title())) == on(name)


def test_the_command_takes_the_sheets_to_train_and_to_evaluate_on():
    def run(**options):
        splits = load_splits(DataSpec("a.xlsx", takes_eval=True, **options), Settings())
        return {role: texts(rows) for role, rows in splits.items()}

    sheets("Payroll", "Training", "Leave")
    with pytest.raises(DataError, match="dataset_train_split"):
        run()
    assert run(train_split="Training") == {"train": on("Training")}
    assert run(train_split="all") == {"train": on("Payroll", "Training", "Leave")}
    assert run(train_split="all", test_split="Leave") == {"train": on("Payroll", "Training"), "eval": on("Leave")}
    sheets("Questions", "Test")
    assert run(train_split="all") == {"train": on("Questions", "Test")}
    with pytest.raises(ValueError, match="'Test' of a.xlsx .* only where you name it, as 'Test'"):
        run(train_split="Questions", needs_eval=True)
    assert run(test_split="Test") == {"train": on("Questions"), "eval": on("Test")}


def test_a_workbook_whose_own_name_is_doubtful_is_asked_about_as_a_file():
    Path("set").mkdir()
    sheets("May", path="set/ferries.xlsx")
    sheets("May", path="set/test_drives.xlsx")
    with pytest.raises(DataError, match="test_drives.xlsx may be the test split.*move it to a folder"):
        load_data("set")


def test_a_misspelt_sheet_is_refused():
    with pytest.raises(DataError, match="and no 'Leaf'"):
        load_data(sheets("Payroll", "Training", "Leave"), split="Payroll+Leaf")


@pytest.mark.parametrize(
    ("names", "train"),
    [
        (["Payroll", "Leave"], ["Payroll", "Leave"]),
        (["Payroll", "Staff training"], ["Payroll", "Staff training"]),
        (["Training"], ["Training"]),
        (["Training", "Testing"], ["Training"]),
        (["Raw", "Train", "Dev"], ["Train"]),
        (["Data", "Test"], ["Data"]),
        (["Questions", "Test", "Validation"], ["Questions"]),
    ],
)
def test_sheets_whose_names_leave_no_doubt_are_read_unasked(names, train):
    assert texts(load_data(sheets(*names))) == on(*train)


def test_a_split_column_still_divides_the_sheets_that_were_chosen():
    with pd.ExcelWriter("a.xlsx") as book:
        for name in ("Payroll", "Training"):
            frame = pd.DataFrame({"text": [name, "held out"], "split": ["train", "test"]})
            frame.to_excel(book, sheet_name=name, index=False)
    for split in ("Payroll", "Training", "Payroll+Training"):
        assert texts(load_data("a.xlsx", split=split)) == split.split("+")


def marked(column, values, **more):
    return [{"text": text, column: value, **more} for text, value in zip("abcd", values, strict=False)]


@pytest.mark.parametrize("column", ["set", "Partition", "subset", "data_split", "Split name", "train_test"])
def test_a_column_of_split_names_is_read_as_split_is(column):
    rows = marked(column, ["Train", "test", None, "dev"])
    train = load_data(write_jsonl("a.jsonl", rows))
    assert (texts(train), texts(train.origin.held_out)) == (["a", "c"], ["b", "d"])
    assert texts(load_data("a.jsonl", split="test")) == ["b"]
    assert prepare(train, chatml_tokenizer()).report.columns[column] == "the row's split"
    assert texts(split_by_column(Dataset.from_list(rows).to_iterable_dataset()).train) == ["a", "c"]
    assert len(load_data("a.jsonl", ignore_columns=[column])) == len(load_data("a.jsonl", split="all")) == 4


def test_a_split_column_that_divides_nothing_doesnt_hide_one_that_does():
    assert texts(load_data(marked("set", ["train", "test"], split="train"))) == ["a"]
    assert texts(load_data(marked("split", ["train", "test"], set="test"))) == ["a"]


@pytest.mark.parametrize(
    "values",
    [["A", "B"], [1, 2], [[1], [2]], [None, None], ["algebra", "test", None], ["train times", "test drives"]],
)
def test_a_set_column_of_other_values_is_metadata(values):
    rows = marked("set", values)
    assert len(load_data(rows)) == len(values)
    assert len(texts(split_by_column(Dataset.from_list(rows).to_iterable_dataset()).train)) == len(values)


@pytest.mark.parametrize("values", [["train", "test", "extra"], ["staff training", "testing", "staff training"]])
def test_split_names_among_other_values_are_a_question_and_each_answer_works(values):
    rows = marked("set", values)
    with pytest.raises(DataError, match=f"'set' has .*'{values[2]}'.*rename it to 'split'.*ignore_columns"):
        load_data(rows)
    assert texts(load_data(rows, columns={"set": "split"})) == ["a", "c"]
    assert len(load_data(rows, ignore_columns=["set"])) == len(load_data(rows, split="all")) == 3


def test_two_columns_that_could_each_divide_the_rows_are_a_question():
    rows = [{"text": "a", "set": "train", "fold": "test"}, {"text": "b", "set": "test", "fold": "train"}]
    with pytest.raises(DataError, match=r"\['set', 'fold'\].*ignore_columns"):
        load_data(rows)
    assert texts(load_data(rows, ignore_columns=["set"])) == ["b"]

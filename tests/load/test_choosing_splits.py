"""Held-out rows are held out: by the names of files, and by a `split` column."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from helpers import prepare, write_jsonl
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data
from trl_ext.load.origin import origin_of, select_rows
from trl_ext.load.splits.split_column import split_by_column

ROWS = [
    {"text": text, "split": split}
    for text, split in {"a": "train", "b": "Test", "c": None, "d": "dev", "e": "train", "f": "validation"}.items()
]


def folder(*names):
    """Each file has one row, whose text is the file's name."""
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(f"set/{name}.jsonl", [{"text": name}])
    return "set"


def texts(dataset):
    return [row["text"] for row in dataset]


@pytest.mark.parametrize(
    ("train", "test", "validation"),
    [
        (["train"], ["test"], ["dev", "val"]),
        (["extra", "train"], ["test"], []),
        (["ferries", "train_times"], [], []),
        (["contest", "latest", "devices"], [], []),
        (["ferries"], ["ferries_test"], ["valid_set"]),
        (["data"], ["testset", "held_out"], []),
        (["en/train", "train/unit_test_help"], ["en/test", "test/0"], []),
        (["train-00000-of-00001-1f3a9c0de2b47a65"], ["test-00000-of-00001-c0ffee12beefcafe"], []),
        (["train_gen", "train_sft"], ["test_sft"], []),
        (["myTrain"], ["myTest"], ["myDevSet"]),
        (["preTrain"], ["preTrain_test"], []),
        (["train", "train/unit_tests"], ["evals", "tests"], ["development", "validate"]),
        (["gsm8k_train"], ["svamp_test", "test_hard"], []),
    ],
)
def test_each_file_of_a_folder_or_a_glob_is_in_one_split(train, test, validation):
    for path in (folder(*train, *test, *validation), "set/**"):
        assert texts(load_data(path)) == texts(load_data(path, split="train"))
        assert sorted(texts(load_data(path))) == sorted(train)
        assert len(load_data(path, split="all")) == len(train + test + validation)
        for split, names in {"test": test, "validation": validation}.items():
            if names:
                assert texts(load_data(path, split=split)) == sorted(names)
            else:
                with pytest.raises(DataError, match=f"and no '{split}'"):
                    load_data(path, split=split)


@pytest.mark.parametrize(
    ("beside", "name"),
    [
        *(("ferries", name) for name in ("test_drives", "unit_test_help", "dev_tools/0", "myTest", "FAQTests")),
        *(("ferries", name) for name in ("tests", "evals", "validate", "development")),
        *(("train", name) for name in ("DevOps", "web_development")),
    ],
)
def test_a_name_that_may_be_a_split_or_a_subject_is_refused_with_both_readings(beside, name):
    with pytest.raises(DataError, match=f"{name}.jsonl may be the .* split, or training data"):
        load_data(folder(beside, name))
    assert len(load_data("set", split="all")) == 2


def test_held_out_files_are_read_where_the_user_names_them():
    folder("train", "test", "a_test", "dev/0", "train_sft")
    assert texts(load_data("set/test.jsonl")) == texts(load_data("set/test.jsonl", split="test")) == ["test"]
    assert texts(load_data("set/*test.jsonl")) == ["a_test", "test"]
    assert texts(load_data("set/dev")) == texts(load_data("set/dev", split="dev")) == ["dev/0"]
    assert texts(load_data("set", split="train_sft")) == ["train_sft"]


def test_no_other_rows_stand_in_for_a_split_that_the_data_lacks():
    Dataset.from_list(ROWS[:1]).save_to_disk("saved")
    DatasetDict(test=Dataset.from_list(ROWS[:1])).save_to_disk("only_test")
    for path in (write_jsonl("a.jsonl", ROWS[:1]), "saved", ROWS[:1]):
        with pytest.raises(DataError, match="and no 'test'"):
            load_data(path, split="test")
    for path in (folder("test"), "set/*", "only_test", ["a.jsonl", "set"]):
        with pytest.raises(DataError, match="and no 'train'"):
            load_data(path)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "saved", "list", "frame", "dataset"])
def test_a_split_column_holds_rows_out(kind):
    pd.DataFrame(ROWS).rename(columns={"split": "Split"}).to_csv("csv.csv", index=False)
    Dataset.from_list(ROWS).save_to_disk("saved")
    data = {"list": ROWS, "frame": pd.DataFrame(ROWS), "dataset": Dataset.from_list(ROWS), "saved": "saved"}
    data = (data | {"jsonl": write_jsonl("a.jsonl", ROWS), "csv": "csv.csv"})[kind]
    by_split = {split: "".join(texts(load_data(data, split=split))) for split in ("test", "validation", "dev", "all")}
    assert by_split == {"test": "b", "validation": "df", "dev": "d", "all": "abcdef"}
    origin = origin_of(train := load_data(data))
    assert (texts(train), texts(origin.held_out), texts(origin.all_rows())) == ([*"ace"], [*"bdf"], [*"abcdef"])
    assert len(load_data(data, ignore_columns=["split"])) == 6


@pytest.mark.parametrize("values", [["test", "test"], ["test", "dev"], ["train", "easy"], ["left", "right"], [1, 2]])
def test_a_split_column_without_both_kinds_is_data(values):
    rows = [{"text": "T", "split": value} for value in values]
    dataset = Dataset.from_list(rows)
    assert len(load_data(rows)) == 2 and split_by_column(dataset) == (dataset, None)


def test_the_report_counts_the_rows_set_aside_and_each_side_keeps_its_lines():
    train = load_data(write_jsonl("a.jsonl", ROWS))
    report = prepare(train, chatml_tokenizer()).report
    assert report.rows_in == 3 and report.columns["split"] == "the row's split"
    assert "The column 'split' sets 3 of 6 rows aside from training." in report.notes and not report.unused
    assert (train.origin.place(1), train.origin.held_out.origin.place(1)) == ("a.jsonl:3", "a.jsonl:4")


def test_the_config_cant_ignore_a_split_column_that_loading_applied():
    with pytest.raises(DataError, match=r"Pass ignore_columns=\['split'\] to load_data"):
        prepare(load_data(ROWS), chatml_tokenizer(), ignore_columns=["split"])
    for rows in (load_data(ROWS, ignore_columns=["split"]), Dataset.from_list(ROWS)):
        assert prepare(rows, chatml_tokenizer(), ignore_columns=["split"]).report.rows_in == 6


def test_any_dataset_is_divided_once_and_keeps_its_format():
    dataset = Dataset.from_list(ROWS)
    for given in (dataset, dataset.class_encode_column("split"), load_data(ROWS), dataset.with_format(None, ["text"])):
        train, held_out = split_by_column(given)
        assert (texts(train), texts(held_out), train[0]) == ([*"ace"], [*"bdf"], given[0])
    assert split_by_column(dataset, ["Split"]) == (dataset, None)
    for everything in (load_data(ROWS, split="all"), load_data(ROWS, split="all").map(lambda row: row)):
        assert split_by_column(everything) == (everything, None)


def test_held_out_rows_keep_the_columns_of_the_others():
    train = load_data(ROWS)
    assert split_by_column(train.remove_columns("split")).held_out.column_names == ["text"]
    assert split_by_column(train.rename_column("text", "body")).held_out is None


def test_a_stream_skips_its_held_out_rows():
    assert texts(split_by_column(Dataset.from_list(ROWS).to_iterable_dataset()).train) == [*"ace"]
    with pytest.raises(DataError, match="ignore_columns"):
        split_by_column(Dataset.from_list(ROWS[1:2]).to_iterable_dataset())


@pytest.mark.parametrize("by_column", [False, True])
def test_all_rows_outlasts_selecting_pickling_and_mapping(by_column):
    path = write_jsonl("a.jsonl", ROWS) if by_column else folder("test", "train")
    train, everything = load_data(path), load_data(path, split="all")
    mapped = train.map(lambda row: {"text": row["text"].upper()})
    for dataset in (select_rows(train, np.arange(1)), pickle.loads(pickle.dumps(train))):
        assert origin_of(dataset).all_rows().data.table == everything.data.table
    for dataset in (mapped, pickle.loads(pickle.dumps(mapped))):
        assert texts(origin_of(dataset).all_rows()) == [text.upper() for text in texts(everything)]
    assert origin_of(everything).all_rows is None

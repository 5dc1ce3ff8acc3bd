"""Which rows the command trains on, and which it evaluates on."""

import json
from pathlib import Path

import pytest
from datasets import Dataset
from helpers import chat, numbered_chats, write_jsonl

from trl_ext import DataError, load_data


@pytest.fixture
def sizes(run):
    """The number of rows in each split that `check` prepares."""

    def check(**options):
        status, out, err = run("check", "--json", **{"dataset_name": "set"} | options)
        assert status == 0, out + err
        return {name: split["rows_in"] for name, split in json.loads(out)["splits"].items()}

    return check


def folder(**counts):
    Path("set").mkdir(exist_ok=True)
    for name, count in counts.items():
        write_jsonl(f"set/{name}.jsonl", chats(name, count))


def chats(name, count):
    return [chat(f"{name} {n}?", "Yes") for n in range(count)]


def marked(**counts):
    return [row | {"split": split} for split, count in counts.items() for row in chats(split, count)]


@pytest.mark.parametrize("name", ["set", "set/*.jsonl"])
def test_the_command_trains_what_load_data_gives_and_evaluates_on_the_rest(sizes, name):
    folder(ferries=1, train_times=2, dev=4)
    assert sizes(dataset_name=name) == {"train": len(load_data(name))} == {"train": 3}
    assert sizes(dataset_name=name, eval_strategy="epoch") == {"train": 3, "eval": 4}
    folder(test=8)
    assert sizes(dataset_name=name, eval_strategy="epoch") == {"train": 3, "eval": 4, "test": 8}
    assert sizes(dataset_name=name, eval_strategy="epoch", legacy_hold_out=True) == {"train": 3, "eval": 8}


def test_splits_are_chosen_by_name(sizes):
    folder(train_sft=1, train_gen=2, checks=4)
    assert sizes(dataset_train_split="train_sft") == {"train": 1}
    assert sizes(dataset_test_split="checks", eval_strategy="epoch") == {"train": 3, "eval": 4}


@pytest.mark.parametrize("name", ["checks", "test_drives"])
def test_the_file_that_eval_dataset_name_names_is_not_trained(sizes, name):
    folder(**{"ferries": 1, name: 2})
    evaluation = {"eval_dataset_name": str(Path(f"set/{name}.jsonl").resolve())}
    assert sizes(**evaluation) == sizes(datasets=[{"path": "set"}], **evaluation) == {"train": 1, "eval": 2}


def test_one_split_is_not_both_trained_and_evaluated(run):
    folder(train=1, test=2)
    status, _, err = run("check", dataset_name="set", dataset_train_split="test", eval_strategy="epoch")
    assert status == 1 and "test.jsonl is chosen both for training and for evaluation" in err
    status, _, err = run("check", dataset_name=write_jsonl("test.jsonl", numbered_chats(2)), eval_strategy="epoch")
    assert status == 2 and "eval_fraction" in err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"train": 1, "eval": 4, "test": 2}),
        ({"eval_strategy": "epoch"}, {"train": 1, "eval": 4, "test": 2}),
        ({"eval_strategy": "epoch", "dataset_test_split": "dev"}, {"train": 1, "eval": 4}),
        ({"eval_dataset_name": "set/a.jsonl"}, {"train": 1, "eval": 4, "test": 2}),
        ({"eval_strategy": "epoch", "dataset_streaming": True}, {"train": 1, "eval": 4, "test": 2}),
        (
            {"eval_strategy": "epoch", "datasets": [{"path": "set"}, {"path": "data.jsonl"}]},
            {"train": 21, "eval": 4, "test": 2},
        ),
        ({"datasets": [{"path": "set/a.jsonl", "split": "test"}]}, {"train": 2}),
        ({"ignore_columns": ["split"]}, {"train": 7}),
    ],
)
def test_a_split_column_holds_rows_out(sizes, options, expected):
    folder()
    write_jsonl("set/a.jsonl", marked(train=1, test=2, dev=4))
    assert sizes(**options) == expected


def test_a_split_column_holds_rows_out_of_what_datasets_reads(sizes):
    folder()
    Dataset.from_list(marked(train=1, test=2)).to_parquet("set/train.parquet")
    Path("set/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: train.parquet\n---\n")
    assert sizes(eval_strategy="epoch") == {"train": 1, "eval": 2}
    assert sizes(eval_strategy="epoch", datasets=[{"path": "set"}]) == {"train": 1, "eval": 2}
    assert sizes(dataset_streaming=True) == {"train": 1}
    assert sizes(eval_dataset_name="data.jsonl") == {"train": 1, "eval": 20}


def test_the_evaluated_file_in_a_folder_that_datasets_reads_is_refused(run):
    folder(a=1, b=2)
    Path("set/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: '*.jsonl'\n---\n")
    status, _, err = run("check", dataset_name="set", eval_dataset_name="set/b.jsonl")
    assert status == 1 and "b.jsonl is named by eval_dataset_name" in err


def test_a_file_that_may_hold_every_split_is_not_trained_beside_them():
    Path("set").mkdir()
    for name in ("train", "test", "all"):
        write_jsonl(f"set/{name}.jsonl", [{"text": name}])
    with pytest.raises(DataError, match="all.jsonl may contain the rows of all splits"):
        load_data("set")

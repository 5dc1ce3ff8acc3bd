"""Resuming, in one process."""

import json
import signal
from pathlib import Path

import pytest
import torch
from datasets import concatenate_datasets
from forked import python
from helpers import dataset, numbered_chats, write_jsonl
from recording import Recording, sharded_stream, token_rows
from safetensors.torch import load_file

from trl_ext import DataError
from trl_ext.cli import main
from trl_ext.errors import DataWarning

RUN = {
    "packing": True,
    "max_length": 16,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 9,
}
SAVING = {"save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize("strategy", ["bfd", "sequential", "shared_prefix"])
@pytest.mark.parametrize("streams", [False, True])
def test_a_resumed_run_sees_the_batches_of_an_unbroken_one(strategy, streams):
    def build():
        rows = token_rows(23)
        return Recording(
            sharded_stream(rows[:5], rows[5:]) if streams else rows, packing_strategy=strategy, **RUN | SAVING
        )

    unbroken = build()
    unbroken.train()
    assert sum(unbroken.seen, []).count(0) >= 3, "the run must reach a third pass"
    for step in (1, 3, 4, 7):
        resumed = build()
        resumed.train(f"out/checkpoint-{step}")
        assert resumed.seen == unbroken.seen[-len(resumed.seen) :] and len(resumed.seen) < len(unbroken.seen)
        torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_batches_grouped_by_length_resume_exactly_and_differ_between_epochs():
    options = RUN | SAVING | {"packing": False, "train_sampling_strategy": "group_by_length"}
    unbroken, resumed = (Recording(token_rows(16), **options) for _ in range(2))
    unbroken.train()
    resumed.train("out/checkpoint-5")
    assert resumed.seen == unbroken.seen[10:] and unbroken.seen[:8] != unbroken.seen[8:16]


def test_a_change_in_data_that_we_did_not_prepare_is_noticed_on_resuming():
    options = {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_steps": 2} | SAVING
    Recording(token_rows(23), **options).train()
    assert Recording(token_rows(23), **options).train("out/checkpoint-1").global_step == 2
    with pytest.raises(DataError, match="the data changed"):
        Recording(token_rows(23, 1), **options).train("out/checkpoint-1")

    Recording(token_rows(23), max_steps=1, **SAVING).train()
    replaced = Recording(token_rows(23))
    replaced.train_dataset = replaced.train_dataset.shuffle(0)
    with pytest.raises(DataError, match="the data changed"):
        replaced.train("out/checkpoint-1")


def test_a_stream_that_wraps_says_so_and_counts_each_row_once():
    built = Recording(sharded_stream(token_rows(23)), **RUN)
    with pytest.warns(DataWarning, match="ended after 23 rows; further steps repeat it"):
        built.train()
    assert json.loads(Path("out/data_report.json").read_text())["splits"]["train"]["rows_in"] == 23


@pytest.mark.parametrize(
    ("rows", "change", "words"),
    [
        (token_rows(22) + token_rows(1, 29), {}, "the data changed"),
        (token_rows(23), {"max_length": 24}, "max_length was 16 and is now 24"),
        (token_rows(23), {"packing_strategy": "sequential"}, "packing_strategy was 'bfd' and is now 'sequential'"),
        (token_rows(23), {"gradient_accumulation_steps": 1}, "global_batch_size was 4 and is now 2"),
        (token_rows(23), {"seed": 1}, "data_seed was 42 and is now 1"),
    ],
)
def test_resuming_on_other_data_is_refused_unless_skipping_is_off(rows, change, words):
    Recording(token_rows(23), **RUN | SAVING | {"max_steps": 1}).train()
    with pytest.raises(DataError, match=words):
        Recording(rows, **RUN | change).train(True)
    assert Recording(rows, ignore_data_skip=True, **RUN | change).train(True).global_step == 9


def test_a_change_deep_in_a_stream_is_noticed_on_resuming():
    options = {"max_steps": 3, "per_device_train_batch_size": 600} | SAVING
    Recording(sharded_stream(token_rows(2500)), **options).train()
    with pytest.raises(DataError, match="data changed within the first"):
        Recording(sharded_stream(token_rows(1100) + token_rows(1400, 7)), **options).train("out/checkpoint-2")


def test_the_same_data_chunked_otherwise_and_a_stock_checkpoint_both_resume():
    rows = numbered_chats(9)
    Recording(rows, max_steps=1, **SAVING).train()
    chunked = concatenate_datasets([dataset(rows[:4]), dataset(rows[3:]).select(range(1, 6))])
    assert Recording(chunked, max_steps=2).train(True).global_step == 2
    Path("out/checkpoint-1/trl_ext_state.json").unlink()
    with pytest.warns(DataWarning, match="can't be checked"):
        assert Recording(rows, max_steps=2, **SAVING).train(True).global_step == 2


# Dies, with no chance to clean up, just before it would open the file named by the first argument.
DYING = """
import os, signal, sys
from trl_ext.cli import main
sys.addaudithook(lambda event, args: event == "open" and sys.argv[1] in str(args[0]) and os.kill(os.getpid(), signal.SIGKILL))
main(sys.argv[2:])
"""


def test_a_killed_prepare_and_a_killed_run_recover_to_the_unbroken_result(model_folder):
    write_jsonl("data.jsonl", numbered_chats(30))
    flags = f"--model_name_or_path {model_folder} --packing --max_length 128 --per_device_train_batch_size 2".split()
    preparing = ["prepare", *flags, "--dataset_name", "data.jsonl", "--output_dir", "prepared"]
    assert python("-c", DYING, "trl_ext_manifest.json", *preparing, check=False).returncode == -signal.SIGKILL
    assert not Path("prepared").exists()
    assert main(preparing) == 0

    training = ["train", *flags, "--max_steps", "12", "--save_steps", "5", "--report_to", "none"]
    assert main([*training, "--dataset_name", "data.jsonl", "--output_dir", "unbroken"]) == 0
    training += ["--dataset_name", "prepared", "--output_dir", "out"]
    assert python("-c", DYING, "checkpoint-10/trainer_state.json", *training, check=False).returncode == -signal.SIGKILL
    assert Path("out/checkpoint-10/model.safetensors").exists()
    assert main([*training, "--resume_from_checkpoint", "true"]) == 0
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file("unbroken/model.safetensors"))


@pytest.mark.parametrize("key", ["format_version", "identity", "stream_position"])
def test_a_state_file_that_lacks_a_key_is_named(key):
    Recording(token_rows(9), max_steps=1, **SAVING).train()
    path = Path("out/checkpoint-1/trl_ext_state.json")
    path.write_text(json.dumps({name: value for name, value in json.loads(path.read_text()).items() if name != key}))
    with pytest.raises(DataError, match=f"trl_ext_state.json is missing or damaged .it lacks '{key}'"):
        Recording(token_rows(9), max_steps=2).train(True)

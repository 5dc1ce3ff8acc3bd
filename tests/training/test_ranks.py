"""Two real processes on loopback, started once."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import on_two_ranks
import psutil
import pytest
import trl
import weights
from forked import python
from helpers import environment, numbered_chats, two_ranks, write_jsonl
from recording import Recording, token_rows

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.chdir(folder):
        python(*two_ranks(), on_two_ranks.__file__)
    return folder, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture
def seen(launch):
    return lambda name, key="value": [results[name][key] for results in launch[1]]


def packs_in_one_process():
    alone = Recording(token_rows(38), num_train_epochs=1, **on_two_ranks.ORDERED)
    alone.train()
    return alone.seen


def interleaved(results):
    assert [result["world"] for result in results] == [2, 2]
    return [pack for step in zip(*(result["seen"] for result in results), strict=True) for pack in step]


@pytest.mark.parametrize("name", ["order", "order with workers"])
def test_step_k_holds_the_next_packs(seen, name):
    packs = packs_in_one_process()
    assert sum(packs, []) == list(range(38)) and len(packs) % 2
    assert interleaved(seen(name)) == [*packs, packs[0]]


def test_uneven_shards_with_accumulation_give_the_packs_of_the_whole_dataset(seen):
    assert interleaved(seen("uneven stream")) == (packs_in_one_process() * 3)[:36]


@pytest.mark.parametrize("name", on_two_ranks.EVALUATIONS)
def test_rows_that_fill_the_last_batch_do_not_count_in_the_evaluation_loss(seen, name):
    assert seen(name) == pytest.approx([on_two_ranks.evaluated(name, 64)] * 2, rel=1e-5)


def test_the_loss_equals_one_processs_at_the_same_global_batch(seen):
    alone = on_two_ranks.train(token_rows(38), gradient_accumulation_steps=4, **on_two_ranks.SAME_BATCH)
    assert len(alone["losses"]) == 3
    assert seen("loss")[0]["losses"] == pytest.approx(alone["losses"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "architecture"), [("folded", "llama"), ("folded hybrid", "lfm2"), ("fold fails on one rank", "llama")]
)
def test_folded_steps_equal_stocks_in_one_process(seen, name, architecture):
    alone = on_two_ranks.folded(architecture, trl.SFTTrainer)
    for result in seen(name):
        assert result["losses"] == pytest.approx(alone["losses"], abs=1e-4)
        np.testing.assert_allclose(result["moved"], alone["moved"], atol=1e-4)
        assert (result["tokens"][0] >= 4 * 27) == ("fails" in name)


@pytest.mark.parametrize("name", [*weights.KINDS, "not averaged", "stream"])
def test_weighted_losses_are_the_formulas(seen, name):
    options, rows = weights.KINDS.get(name, weights.KINDS["all"]), weights.weighted_chats()
    whole, alone = weights.formula(rows, **options), weights.formula(rows[:3], **options)
    for logs in seen(f"weights: {name}"):
        assert [logs[key] for key in ("loss", "eval_loss", "loss/b", "eval_loss/b")] == pytest.approx(
            [whole, whole, alone, alone], abs=2e-4
        )


def test_data_is_prepared_once_on_a_shared_disk_and_on_each_of_two(launch, seen):
    assert [result["notes"] for result in seen("shared disk")] == [[], ["Read from the cache."]]
    assert [result["notes"] for result in seen("own disks")] == [[], []]
    assert len({json.dumps(result["packs"]) for result in seen("shared disk") + seen("own disks")}) == 1
    assert [(launch[0] / f"shared-out{rank}/data_report.json").exists() for rank in (0, 1)] == [True, False]


@pytest.mark.parametrize("name", ["resume", "resume by length", "resume stream"])
def test_resuming_in_a_later_epoch(seen, name):
    assert all(result["resumed"] == result["unbroken"][11:] for result in seen(name))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("masked", "MaskedDataError: 4 of 4"),
        ("bad row", "DataError: train row 1"),
        ("masked later", "MaskedDataError: 1,000 of 2,000"),
        ("one rank fails", "OSError: the disk went away"),
        ("nan", "ModelError: Before step 1"),
        ("other data", "DataError: Ranks 0 and 1 disagree"),
    ],
)
def test_both_ranks_stop_with_the_same_exception(seen, name, words):
    first, second = seen(name, "error")
    assert first == second and first.startswith(words)


@contextmanager
def a_running_command(model_folder):
    write_jsonl("data.jsonl", numbered_chats(20))
    flags = f"--model_name_or_path {model_folder} --dataset_name data.jsonl --output_dir out --max_steps 9999 --logging_steps 1"
    command = [sys.executable, "-u", "-m", "trl_ext", "train", "--num_processes", "2", *flags.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=environment(PYTHONUNBUFFERED="1"), **pipes) as run:
        assert any(line.startswith("Step 1/") for line in run.stdout)
        children = psutil.Process(run.pid).children(recursive=True)
        try:
            yield run, children
        finally:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


def test_the_command_forwards_a_signal_to_its_processes(model_folder):
    with a_running_command(model_folder) as (run, _):
        run.terminate()
        said = run.communicate(timeout=100)[0]
    step = re.search(r"Stopped by SIGTERM at step (\d+) of 9,999", said)[1]
    assert run.returncode == 143 and Path(f"out/checkpoint-{step}/trainer_state.json").exists()
    assert Path(f"out/checkpoint-{step}/rng_state_1.pth").exists() and not Path("out/model.safetensors").exists()


def test_killing_the_commands_process_group_ends_its_ranks(model_folder):
    with a_running_command(model_folder) as (run, children):
        os.killpg(run.pid, signal.SIGKILL)
        run.communicate(timeout=60)  # the output ends once no process has it open
        assert len(children) >= 3


def test_the_command_starts_its_processes_speaks_once_and_ends(model_folder):
    # Keeping the GIL from Gloo's threads makes a deadlock at shutdown likely instead of rare.
    Path("sitecustomize.py").write_text("import sys; sys.setswitchinterval(0.5)")
    path = f"{Path.cwd()}{os.pathsep}{environment()['PYTHONPATH']}"
    write_jsonl("data.jsonl", numbered_chats(20))
    Path("home/accelerate").mkdir(parents=True)  # what `accelerate config` saved must not apply
    Path("home/accelerate/default_config.yaml").write_text("distributed_type: FSDP\nmixed_precision: fp8\n")
    flags = "--dataset_name data.jsonl --output_dir out --packing --max_length 128 --max_steps 2 --per_device_train_batch_size 2"
    done = python(
        "-m",
        "trl_ext",
        "train",
        "--num_processes",
        "2",
        "--model_name_or_path",
        model_folder,
        *flags.split(),
        PYTHONPATH=path,
        HF_HOME=str(Path("home").resolve()),
    )
    assert done.stdout.count("20 in = 20 kept") == 1
    report = json.loads(Path("out/data_report.json").read_text())["splits"]["train"]
    assert report["steps_per_epoch"] == -(-report["packs"] // 4) and Path("out/model.safetensors").exists()


@pytest.mark.parametrize("name", ["after evaluate", "after predict", "static graph"])
def test_the_ranks_train_one_model(seen, name):
    first, second = seen(name)
    assert first == second != [1.0] * len(first)
    assert name == "static graph" or first == seen("after None")[0]


def test_a_signal_to_one_rank_stops_both_at_the_same_update_and_they_resume(seen):
    for result in seen("stopped"):
        assert "SIGTERM at step 2 of 3" in result["said"] and result["weights"] == seen("after None")[0]


def test_both_ranks_leave_an_evaluation_and_the_checkpoint_waits_for_the_slower(seen):
    assert seen("cut short")[0]["had every rank"] == [True]
    assert all(result["resumed"] == result["unbroken"] for result in seen("cut short"))


def test_the_main_process_alone_may_save(seen):
    assert seen("saved by the main process") == [True, True]


def test_a_preparation_may_outlast_the_timeout_of_collectives(seen):
    assert seen("slow to prepare") == [3, 3]


def test_each_rank_renders_its_part_of_a_stream_and_all_train_on_the_whole(seen):
    alone = on_two_ranks.rendered_of_a_stream(16)
    for found in seen("stream of chats"):
        assert found["losses"] == pytest.approx(alone["losses"], abs=1e-4)
        assert (set(found["rendered"]), set(alone["rendered"])) == ({20}, {40})


def test_a_collator_that_fails_on_one_rank_of_a_stream_stops_both(seen):
    assert seen("collator fails", "error") == ["ValueError: a bad batch"] * 2

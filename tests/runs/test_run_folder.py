"""Nothing is overwritten, mixed or leaked."""

import errno
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import numbered_chats, write_jsonl
from huggingface_hub.utils import filter_repo_objects
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from saved_runs import SAVING, build, logits, lora, plain, save_base, tune
from transformers import TrainerCallback

from trl_ext import MaskedDataError, SFTTrainer
from trl_ext.cli import main
from trl_ext.errors import DataWarning, Interrupted, ModelError


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith("_trl_ext"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def checkpoints(folder="out"):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


@pytest.mark.parametrize(("first", "second"), [(None, None), (lora(), None), (None, lora())])
def test_a_second_run_moves_the_first_aside_whole_and_leaves_the_users_files(first, second):
    tune(save_base(), first, **SAVING)
    before = contents("out")
    Path("out/notes.txt").write_text("mine")
    trainer = build("base", second, rows=numbered_chats(9), max_steps=2, **SAVING)
    assert contents("out") == before | {"notes.txt": b"mine"}
    with pytest.warns(DataWarning, match="now in out/_earlier-run-1"):
        trainer.train()
    trainer.save_model()
    trainer.save_model()
    assert contents("out/_earlier-run-1") == before and Path("out/notes.txt").exists()
    assert checkpoints() == [2] and len(list(Path("out").glob("*.safetensors"))) == 1
    pushed = list(filter_repo_objects(contents("out"), ignore_patterns=["_*", "checkpoint-*"]))  # as the trainer's push
    assert "trl_ext_model.json" in pushed and not [name for name in pushed if "/" in name]
    assert not Path("out/_earlier-run-2").exists()


def test_an_adapter_that_was_moved_aside_loads_in_peft_on_the_base_that_moved_with_it():
    """PiSSA changes the base, so each run saves its own, and the second takes the place of the first's."""
    first = tune(save_base(), lora(init_lora_weights="pissa"), **SAVING)
    tune(save_base(folder="other", initializer_range=0.2), lora(init_lora_weights="pissa"), max_steps=1)
    for folder in ("out/_earlier-run-1", "out/_earlier-run-1/checkpoint-4"):
        torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(folder)), logits(first.model))


def test_a_run_that_is_refused_leaves_the_earlier_one_as_it_was():
    tune(save_base(), **SAVING)
    before = contents("out")
    with pytest.raises(MaskedDataError):
        build(rows=[{"input_ids": [5, 6], "labels": [-100, -100]}])
    frozen = build()
    frozen.model.requires_grad_(False)
    with pytest.raises(ModelError):
        frozen.train()
    assert contents("out") == before


def test_saving_into_another_runs_folder_moves_that_aside_and_spares_the_users_readme():
    first, second = tune(save_base()), tune(adapter=lora())
    Path("out/README.md").write_text("mine")
    before = contents("out")
    first.save_model()
    first.create_model_card()
    assert load_file("out/_earlier-run-2/adapter_model.safetensors") and Path("out/README.md").read_text() == "mine"
    assert (
        contents("out/_earlier-run-1").items()
        <= {name.partition("/")[2]: data for name, data in before.items()}.items()
    )
    assert second.state.global_step == 4 and not Path("out/adapter_config.json").exists()


def test_resuming_in_place_keeps_the_checkpoints_so_far_and_moves_what_came_after():
    tune(save_base(), **SAVING)
    before = contents("out")
    tune(resume="out/checkpoint-2", max_steps=3, **SAVING)
    assert checkpoints() == [2, 3] and checkpoints("out/_earlier-run-1") == [4]
    assert Path("out/_earlier-run-1/model.safetensors").read_bytes() == before["model.safetensors"]


def test_a_move_that_was_cut_short_is_taken_up_again(monkeypatch):
    tune(save_base(), **SAVING)
    before, rename, moves = contents("out"), Path.rename, []

    def failing(path, target):
        moves.append(path)
        if len(moves) == 4:
            raise OSError(errno.EIO, "gone")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(ModelError, match="Can't write out"):
        patch.setattr(Path, "rename", failing)
        tune()
    tune()
    assert contents("out/_earlier-run-1") == before


@pytest.mark.parametrize("adapter", [None, lora()], ids=["full", "lora"])
def test_the_bases_own_folder_is_refused(adapter):
    before = contents(save_base())
    with pytest.raises(ModelError, match="loaded from base, which a run in base would replace"):
        tune("base", adapter, output_dir="base")
    assert contents("base") == before and len(os.listdir("base")) == len(before)


def test_the_folder_of_a_run_that_is_still_going_is_refused():
    hold = "import filelock, sys; lock = filelock.FileLock('out/_trl_ext.lock'); lock.acquire(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(ModelError, match="Another run is still going in out"):
            tune(save_base())
        assert not contents("out")
        other.communicate(b"\n")
    tune()


class Signalling(TrainerCallback):
    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), self.number)


@pytest.mark.parametrize("options", [{}, {"enable_jit_checkpoint": True}], ids=["plain", "jit"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_a_checkpoint_from_which_the_run_ends_as_an_unbroken_one(number, options):
    handler, unbroken = signal.getsignal(number), tune(save_base(), output_dir="whole")
    with pytest.raises(Interrupted, match=f"{number.name} at step 3 of 4.*out/checkpoint-3"):
        tune(given={"callbacks": [Signalling(number, 3)]}, **options)
    assert signal.getsignal(number) is handler and not Path("out/model.safetensors").exists()
    torch.testing.assert_close(tune(resume=True).model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("change", [None, "data", "option"])
def test_the_command_resumes_an_unfinished_run_only_with_the_same_options_and_data(change, monkeypatch, capsys):
    write_jsonl("data.jsonl", numbered_chats(8))
    flags = [
        "train",
        f"--model_name_or_path={save_base()}",
        "--dataset_name=data.jsonl",
        "--max_steps=4",
        "--report_to=none",
        "--output_dir",
    ]
    assert main([*flags, "whole"]) == 0
    step = SFTTrainer.training_step

    def signalling(self, *args):
        if self.state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(SFTTrainer, "training_step", signalling)
        assert main([*flags, "out"]) == 143 and "at step 2 of 4" in capsys.readouterr().err
    write_jsonl("data.jsonl", numbered_chats(9 if change == "data" else 8))
    assert main([*flags, "out", *["--seed=1"] * (change == "option")]) == 0
    assert ("Resuming the unfinished run from out/checkpoint-2" in capsys.readouterr().out) == (not change)
    assert Path("out/_earlier-run-1/checkpoint-2").exists() == bool(change)
    if not change:
        torch.testing.assert_close(*(load_file(f"{out}/model.safetensors") for out in ("out", "whole")), rtol=0, atol=0)
        assert main([*flags, "out"]) == 0 and "Resuming" not in capsys.readouterr().out


def test_only_the_clocks_checkpoints_rotate_unasked():
    seen = []

    class Looking(TrainerCallback):
        def on_step_begin(self, *_, **__):
            seen.append(checkpoints())

    tune(
        save_base(),
        given={"callbacks": [Looking()]},
        checkpoint_minutes=0,
        max_steps=6,
        save_strategy="steps",
        save_steps=3,
    )
    assert [*seen, checkpoints()] == [[], [1], [2], [3], [3, 4], [3, 5], [3, 6]]
    tune(checkpoint_minutes=0, output_dir="none")
    assert checkpoints("none") == []


def test_no_saved_file_contains_a_token_or_a_held_out_row():
    write_jsonl("data.jsonl", numbered_chats(8))
    flags = [
        f"--model_name_or_path={save_base()}",
        "--dataset_name=data.jsonl",
        "--max_steps=1",
        "--report_to=none",
        "--eval_fraction=0.25",
    ]
    secrets = ["--hub_token=hf_SECRET1", '--model_init_kwargs={"token": "hf_SECRET2"}']
    assert main(["train", *flags, *secrets, "--output_dir=out"]) == 0
    assert main(["export", "out"]) == 0
    run, exported = contents("out"), contents("out-export")
    assert not [name for name, data in [*run.items(), *exported.items()] if b"SECRET" in data]
    # The page shows answers, and push_to_hub leaves out what starts with an underscore.
    assert [Path(name).name for name, data in [*run.items(), *exported.items()] if b"Question 1" in data] == [
        "_report.html"
    ]
    assert torch.load("out/training_args.bin", weights_only=False).hub_token is None
    trainer = build(hub_token="hf_SECRET1")
    assert trainer.args.hub_token == "hf_SECRET1" and b"SECRET" not in pickle.dumps(trainer.args)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["training_args.bin", "config.json"])
def test_a_full_disk_gives_one_message(name):
    trainer = tune(save_base())
    Path("out", name).unlink()
    Path("out", name).symlink_to("/dev/full")
    with pytest.raises(ModelError, match="Can't write out.*Make room"):
        trainer.save_model()


def command(*more):
    write_jsonl("data.jsonl", numbered_chats(8))
    return ["train", "--model_name_or_path=base", "--dataset_name=data.jsonl", "--output_dir=out", *more]


def test_a_run_that_learned_nothing_fails_again_when_it_is_repeated():
    save_base()
    assert [main(command("--max_steps=1", "--learning_rate=0")) for _ in range(2)] == [1, 1]


def test_a_run_that_was_killed_after_its_last_checkpoint_takes_no_further_step():
    flags = command("--max_steps=3", "--lr_scheduler_type=constant", "--per_device_train_batch_size=2")
    save_base()
    assert main(flags) == 0
    unbroken = load_file("out/model.safetensors")
    Path("out/trainer_state.json").unlink()
    assert main(flags) == 0 and checkpoints() == [3]
    torch.testing.assert_close(load_file("out/model.safetensors"), unbroken, rtol=0, atol=0)


def test_the_command_starts_anew_on_a_base_that_has_changed(capsys):
    save_base()
    assert main(command("--max_steps=2")) == 0
    Path("out/trainer_state.json").unlink()
    save_base(initializer_range=0.2)
    assert main(command("--max_steps=2")) == 0 and "Resuming" not in capsys.readouterr().out


@pytest.mark.parametrize("init", [True, "pissa"])
def test_a_merged_model_that_is_saved_in_the_runs_folder_loads_as_it_is(init):
    trainer = tune(save_base(), lora(init_lora_weights=init), **SAVING)
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model()
    torch.testing.assert_close(logits(plain("out")), logits(trainer.model))
    assert checkpoints() == [2, 4] and Path("out/_earlier-run-1/adapter_model.safetensors").exists()


def test_the_clocks_checkpoints_push_out_none_that_were_asked_for():
    tune(save_base(), checkpoint_minutes=0, max_steps=6, save_total_limit=2, **SAVING)
    assert checkpoints() == [4, 6]


def test_a_signal_to_the_process_group_would_not_reach_the_loaders_workers():
    trainer = build(save_base(), dataloader_num_workers=1)
    trainer.data_collator = lambda rows: {"group": torch.tensor(os.getpgrp())}
    assert next(iter(trainer.get_train_dataloader()))["group"] != os.getpgrp()


def test_a_config_keeps_its_token_for_the_next_trainer_and_shows_it_to_no_logger():
    args = build(save_base(), model_init_kwargs={"token": "hf_SECRET"}).args
    assert args.model_init_kwargs["token"] == "hf_SECRET" and "SECRET" not in args.to_json_string()

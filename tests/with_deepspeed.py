"""Not among the default tests: `make deepspeed` runs it."""

import json
from pathlib import Path

import pytest
from helpers import ROOT, numbered_chats, python, two_ranks, write_jsonl
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext.cli import main

FLAGS = "--dataset_name data.jsonl --assistant_only_loss --packing --packing_strategy sequential --max_length 128"
FLAGS += " --max_steps 4 --logging_steps 1 --learning_rate 1e-2 --optim adamw_torch --eval_fraction 0.2"
FLAGS += " --dataloader_drop_last"  # else two ranks fill the last batch with a repeated pack, and one process doesn't


def write_config(stage):
    batch = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    Path("zero.json").write_text(
        json.dumps(batch | {"zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}})
    )


def launch(stage, model, more="", **options):
    write_jsonl("data.jsonl", numbered_chats(40))
    write_config(stage)
    flags = (
        f"{FLAGS} --model_name_or_path {model} --per_device_train_batch_size 2 --deepspeed zero.json --output_dir zero"
    )
    return python(
        *two_ranks(), "-m", "trl_ext", "train", *flags.split(), *more.split(), DS_ACCELERATOR="cpu", **options
    )


def losses(folder, key="loss"):
    history = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


@pytest.mark.parametrize("stage", [2, 3])
def test_two_ranks_give_the_losses_of_one_plain_process(stage, model_folder):
    done = launch(stage, model_folder)
    assert "dense mask" not in done.stderr
    assert list(Path("zero").glob("checkpoint-4/global_step4/*zero_pp_rank_1_*")), "there must be a second shard"
    assert (
        main(
            [
                "train",
                *f"{FLAGS} --model_name_or_path {model_folder} --per_device_train_batch_size 4 --output_dir plain".split(),
            ]
        )
        == 0
    )
    assert len(losses("plain")) == 4
    assert losses("zero") == pytest.approx(losses("plain"), rel=1e-3)
    assert json.loads(Path("zero/trl_ext_model.json").read_text())["fingerprint"]
    assert main(["export", "zero", "--output_dir", "exported"]) == 0


@pytest.mark.parametrize("stage", [2, 3])
def test_with_replay_two_ranks_give_the_losses_of_one_plain_process(stage, model_folder):
    launch(stage, model_folder, "--replay_fraction 0.75", HF_DATASETS_CACHE="cache")  # so the ranks write the samples
    flags = f"{FLAGS} --model_name_or_path {model_folder} --per_device_train_batch_size 4 --replay_fraction 0.75"
    assert main(["train", *flags.split(), "--output_dir", "plain"]) == 0
    assert losses("zero") == pytest.approx(losses("plain"), rel=1e-3)
    assert losses("zero", "replay_kl")[1:] == pytest.approx(losses("plain", "replay_kl")[1:], rel=1e-2)


def test_the_probe_refuses_a_leaking_model_that_is_sharded():
    tiny_model(chatml_tokenizer(), "bloom").save_pretrained("bloom")
    chatml_tokenizer().save_pretrained("bloom")
    done = launch(3, "bloom", check=False)
    assert done.returncode and "lets the sequences of a pack see each other" in done.stderr


STOPPED = """
import json, steps_on_two_ranks as scenarios
resumed, unbroken = scenarios.stopped_and_unbroken(scenarios.SFTTrainer, deepspeed=json.load(open("zero.json")))
assert resumed == unbroken
"""


@pytest.mark.parametrize("stage", [2, 3])
def test_a_run_that_is_stopped_in_an_evaluation_resumes_to_the_unbroken_log(stage):
    write_config(stage)
    Path("stopped.py").write_text(STOPPED)
    python(*two_ranks(), "stopped.py", DS_ACCELERATOR="cpu")


@pytest.mark.parametrize("by_recipe", [True, False])
def test_under_zero_3_the_two_argument_form_has_a_memory_plan(by_recipe, model_folder):
    write_config(3)
    train = ["-m", "trl_ext", "train", model_folder, write_jsonl("data.jsonl", numbered_chats(24)), "--max_steps", "2"]
    recipe = [
        *(word for word in two_ranks() if word != "--multi_gpu"),
        "--config_file",
        ROOT / "recipes/accelerate/zero3.yaml",
    ]
    command = [*recipe, *train, "--bf16", "true"] if by_recipe else [*two_ranks(), *train, "--deepspeed", "zero.json"]
    done = python(
        *command, "--output_dir", "zero", "--replay_fraction", "0", "--optim", "adamw_torch", DS_ACCELERATOR="cpu"
    )
    assert "Memory: micro-batches of up to" in done.stdout and "can't be measured" not in done.stderr
    assert list(Path("zero").glob("checkpoint-2/global_step2/*zero_pp_rank_1_*")) and main(["export", "zero"]) == 0

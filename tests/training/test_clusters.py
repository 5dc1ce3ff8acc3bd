"""The two-argument form as clusters run it: sharded, and on two nodes. All processes are real, and on loopback."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, environment, numbered_chats, python, two_ranks, write_jsonl
from safetensors.torch import load_file
from saved_runs import save_base
from transformers import Qwen2Config
from vocabularies import chatml_tokenizer, tiny_model

import trl_ext
from trl_ext.cli import main
from trl_ext.planning import sharding
from trl_ext.planning.options import Options, Request

SCRIPT = ROOT / "tests/with_fsdp_on_cpus.py"
TRAIN = "train base rows.jsonl --max_steps 4 --replay_fraction 0 --eval_fraction 0.2 --save_steps 2"
QWEN_72B = {"hidden_size": 8192, "intermediate_size": 29_568, "num_hidden_layers": 80, "num_attention_heads": 64}
QWEN_72B |= {
    "num_key_value_heads": 8,
    "vocab_size": 152_064,
    "dtype": "bfloat16",
    "architectures": ["Qwen2ForCausalLM"],
}


@pytest.fixture(autouse=True)
def base_and_rows():
    save_base(), write_jsonl("rows.jsonl", numbered_chats(24))
    unlearned = tiny_model(tok := chatml_tokenizer(), "llama")
    unlearned.lm_head.weight.data[tok.eos_token_id] = 0
    save_base(unlearned, "unlearned")


def losses(folder):
    return [entry["loss"] for entry in trl_ext.Run(folder).log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("layers", "more", "expected"),
    [
        (80, "--num_processes 8", "--dtype bfloat16 --fsdp true"),
        (80, "--num_processes 1", "--load_in_4bit true"),
        (8, "--num_processes 8", "fits in half precision"),
        (8, "--num_processes 8 --use_peft false", "--dtype bfloat16 --fsdp true"),
    ],
)
def test_check_shards_a_model_that_fits_no_card_before_it_quantizes(layers, more, expected, capsys):
    Qwen2Config(**QWEN_72B | {"num_hidden_layers": layers}).save_pretrained("large")
    chatml_tokenizer().save_pretrained("large")
    assert main(f"check large rows.jsonl --bf16 true --memory_limit 80GB {more}".split()) == 0
    out = capsys.readouterr().out
    assert expected in out and "predicted for a GPU: fits" in out
    assert ("fsdp" in out, "4bit" in out) == ("fsdp" in expected, "4bit" in expected)


def test_the_cards_that_check_suggests_get_a_plan_that_fits(capsys):
    sizes = {"num_hidden_layers": 16, "vocab_size": 1000}
    Qwen2Config(**QWEN_72B | sizes).save_pretrained("large"), chatml_tokenizer().save_pretrained("large")
    command = ["check", "large", "rows.jsonl", "--bf16", "true", "--memory_limit", "8GB", "--num_processes"]
    assert main([*command, "2"]) == 1
    assert main([*command, re.search(r"ZeRO-3 over (\d+) GPUs", capsys.readouterr().out)[1]]) == 0


def test_a_model_that_is_stored_quantized_or_whose_copies_overfill_the_host_is_not_sharded(monkeypatch):
    def shards(**stored):
        Qwen2Config(**QWEN_72B | {"num_hidden_layers": 16} | stored).save_pretrained("large")
        plan = trl_ext.plan("large", "rows.jsonl", num_processes=8, bf16=True, memory_limit="24GB")
        return "fsdp" in plan.options.values

    chatml_tokenizer().save_pretrained("large")
    assert shards() and not shards(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    machine = SimpleNamespace(is_available=lambda: True, device_count=lambda: 8)
    monkeypatch.setattr(sharding, "torch", SimpleNamespace(cuda=machine, bfloat16=torch.bfloat16))
    monkeypatch.setattr(sharding, "host_memory", lambda: 64 << 30)
    assert shards() and not shards(dtype="float16")


@pytest.mark.parametrize(
    ("variables", "stage"),
    [
        ({"ACCELERATE_USE_FSDP": "true"}, 3),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"}, 2),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": "zero.json"}, 1),
    ],
)
def test_the_plan_reads_what_an_accelerate_config_has_set(variables, stage, monkeypatch):
    options = Options(Request({"model_name_or_path": "base"}))
    Path("zero.json").write_text(json.dumps({"zero_optimization": {"stage": 1}}))
    for name, value in (variables | {"ACCELERATE_MIXED_PRECISION": "bf16"}).items():
        monkeypatch.setenv(name, value)
    assert (options.hardware.zero_stage, options.hardware.is_mixed_precision) == (stage, True)


def test_the_fsdp_recipe_has_a_memory_plan_and_the_losses_of_one_process():
    launch = [word for word in two_ranks() if word != "--multi_gpu"]
    runs = {
        "lora": f"{TRAIN} --lora_dropout 0",
        "full": f"{TRAIN} --use_peft false --learning_rate 1e-3 --dtype bfloat16",
    }
    commands = [f"{command} --output_dir {name}" for name, command in runs.items()]
    done = python(
        *launch,
        "--config_file",
        ROOT / "recipes/accelerate/fsdp2.yaml",
        SCRIPT,
        *commands,
        TRAIN.replace("base", "unlearned"),
    )
    assert done.stdout.count("Memory: micro-batches of up to") == 2 and done.stdout.count("Statuses: 0 0 1") == 2
    assert "never learned '<|im_end|>', and a sharded adapter" in done.stderr
    for name, command in runs.items():
        assert (
            list(Path(name).glob("checkpoint-*/*fsdp*")) and main(f"{command} --output_dir {name}-alone".split()) == 0
        )
        assert losses(name) == pytest.approx(losses(f"{name}-alone"), abs=0.02) and main(["export", name]) == 0


def test_a_run_that_the_plan_has_sharded_is_resumed_by_the_same_command():
    run = {"TOO_LARGE": "1", "HF_DATASETS_CACHE": "cache"}
    first = python(
        *two_ranks(),
        SCRIPT,
        f"{TRAIN} --dtype float32 --output_dir whole",
        f"{TRAIN} --dtype float32",
        STOP_AT="3",
        check=False,
        **run,
    )
    assert "FSDP2 shards the model over 2 GPUs" in first.stdout and "at step 3 of 4" in first.stderr, first.stderr[
        -3000:
    ]
    commands = [f"{each} --dtype float32" for each in (TRAIN, TRAIN.replace("base", "unlearned"))]
    second = python(*two_ranks(), SCRIPT, *commands, **run)
    assert "Resuming the unfinished run" in second.stdout and "Planning again without it" in second.stderr
    assert trl_ext.Run("outputs/unlearned-rows").adapter_config["trainable_token_indices"]
    assert list(Path("whole").glob("checkpoint-*/*fsdp*"))
    weights = [load_file(f"{folder}/adapter_model.safetensors") for folder in ("outputs/base-rows", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def on_two_nodes(*commands, **variables):
    """Each node has a folder and a cache of its own. Return what each printed."""
    launch, nodes = [*map(str, two_ranks()), "--num_machines", "2"], []
    for node in "01":
        with open(f"{node}.log", "w") as log:
            arguments = [sys.executable, *launch, "--machine_rank", node, SCRIPT, *commands]
            own = environment(HF_DATASETS_CACHE=str(Path(node, "cache").resolve()), **variables)
            nodes.append(subprocess.Popen(arguments, cwd=node, env=own, stdout=log, stderr=log))
    try:
        for process in nodes:
            process.wait(200)
    finally:
        for process in nodes:
            process.terminate()
    return [Path(f"{node}.log").read_text() for node in "01"]


def test_two_nodes_with_their_own_disks_resume_to_the_unbroken_runs_weights():
    for node in "01":
        shutil.copytree("base", f"{node}/base"), shutil.copy("rows.jsonl", node)
    train = TRAIN.replace("--replay_fraction 0 ", "")
    logs = on_two_nodes(f"{train} --output_dir whole", f"{train} --output_dir run", STOP_AT="3")
    assert all("Statuses: 0 143" in log for log in logs), logs
    shutil.copytree("0/run", "0/uneven"), shutil.copytree("1/run", "1/uneven", ignore=shutil.ignore_patterns("*-3"))
    sharded = f"{TRAIN} --output_dir sharded --fsdp true"
    logs = on_two_nodes(f"{train} --output_dir uneven", f"{train} --output_dir run", sharded)
    assert "the result is the last checkpoint, as the nodes share no disk" in logs[0]
    assert all("Statuses: 1 0 0" in log for log in logs) and "Resuming the unfinished run" in logs[0], logs
    assert "from step 3, and rank 1 from no whole checkpoint" in logs[0]
    whole = load_file("0/whole/adapter_model.safetensors")
    for node in "01":
        torch.testing.assert_close(load_file(f"{node}/run/adapter_model.safetensors"), whole, rtol=0, atol=0)
    assert losses("0/run") == losses("0/whole")

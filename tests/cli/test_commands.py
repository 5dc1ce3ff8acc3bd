"""What `train`, `check` and `evaluate` say and leave behind."""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import HOSTILE, ROOT, Page, call, chat, numbered_chats, say, write_jsonl
from safetensors.torch import load_file
from vocabularies import template

import trl_ext
from trl_ext import SFTTrainer
from trl_ext.cli import main
from trl_ext.planning.launch import _run_forwarding_signals, launch_options

LORA = {"use_peft": True, "lora_target_modules": "all-linear", "learning_rate": 2e-2}


def test_train_opens_with_what_will_run_and_ends_with_what_is_next(run, capsys):
    status, out, _ = run(
        "train",
        "--response_template",
        r"assistant\n",
        eval_fraction=0.2,
        logging_steps=1,
        gradient_accumulation_steps=2,
        hub_token="hf_x",
        **LORA,
    )
    assert status == 0 and re.search(r"LoRA of rank 16 on cpu: [\d,]+ of [\d,]+ parameters are trainable", out)
    assert all(words in out for words in ("float32 weights", "Global batch: 16 (8", "Steps: 2", "tokens/s"))
    loss = float(re.search(r"held-out rows: \S+ before, (\S+) after", out)[1])
    evaluating, exporting, _ = (shlex.split(line)[1:] for line in out.splitlines()[-3:])
    assert main([*evaluating, "--json", "--samples", "0"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(loss, abs=1e-4)
    assert main(exporting) == 0
    assert "None" not in Path("out/README.md").read_text() and "hf_x" not in Path("out/trl_ext_config.yaml").read_text()
    assert main(["train", "--config", "out/trl_ext_config.yaml", "--output_dir", "again"]) == 0
    torch.testing.assert_close(*(load_file(f"{folder}/adapter_model.safetensors") for folder in ("out", "again")))


@pytest.mark.parametrize("strategy", ["no", "epoch", "steps"])
def test_the_model_is_saved_before_the_last_evaluation(run, monkeypatch, strategy):
    monkeypatch.setattr(SFTTrainer, "evaluate", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("train", eval_fraction=0.2, eval_strategy=strategy, eval_steps=2)
    assert Path("out/model.safetensors").exists() and "None" not in Path("out/README.md").read_text()


def test_an_adapter_is_continued_and_a_full_run_into_its_folder_moves_it_aside(run):
    assert run("train", **LORA)[0] == 0
    assert run("check", model_name_or_path="out")[0] == 0
    status, out, err = run("train", model_name_or_path="out", output_dir="more", **LORA)
    assert status == 0 and "training continues it" in err and "LoRA of rank 16" in out
    status, out, err = run("train", logging_steps=1)
    assert status == 0 and "now in out/_earlier-run-1" in err and not Path("out/adapter_config.json").exists()


def test_a_result_that_couldnt_be_saved_is_refused_before_step_one(run, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1))
    status, out, err = run("train", logging_steps=1, save_strategy="no")
    assert status == 1 and "Make room." in err and "Step 1/" not in out


@pytest.mark.parametrize("command", ["check", "train"])
def test_lora_options_without_use_peft_are_refused(run, command):
    status, _, err = run(command, lora_r=8)
    assert status == 2 and "lora_r: these are for LoRA. Set use_peft" in err


def test_nan_ends_the_command_with_a_message(run):
    status, _, err = run("train", dtype="float16", optim="adamw_torch", upcast_trainable_weights=False)
    assert status == 1 and "ModelError" in err and "NaN" in err and not Path("out/model.safetensors").exists()


def test_a_validation_file_is_named_on_its_own(run):
    write_jsonl("held.jsonl", numbered_chats(23)[20:])
    assert "Loss on the held-out rows" in run("train", eval_dataset_name="held.jsonl")[1]
    splits = json.loads(run("check", "--json", eval_dataset_name="held.jsonl")[1])["splits"]
    assert (splits["train"]["rows_in"], splits["eval"]["rows_in"]) == (20, 3)
    assert (
        json.loads(run("evaluate", "--json", "--samples=0", dataset_name=None, eval_dataset_name="held.jsonl")[1])[
            "rows"
        ]
        == 3
    )


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"datasets": [{"path": "data.jsonl"}]}, "dataset_name has no effect"),
        ({"eval_steps": 5}, "eval_steps has no effect"),
        ({"packing_strategy": "bfd_split"}, "packing_strategy has no effect"),
        ({"max_length": 9999}, "beyond the 2048 positions"),
    ],
)
@pytest.mark.parametrize("command", ["check", "train"])
def test_an_option_without_effect_is_warned_of(run, command, recipe, words):
    status, _, err = run(command, max_steps=1, **recipe)
    assert status == 0 and words in err and err.count("Warning: ") == 1


def test_an_uninstalled_reporter_is_a_usage_error(run):
    status, _, err = run("train", report_to="wandb")
    assert status == 2 and "'wandb', which is not installed" in err


def test_each_name_of_a_peer_in_the_manual_leads_to_ours(run):
    table = (ROOT / "docs/migration.md").read_text().partition("## From other tools")[2]
    names = {
        name for row in re.findall(r"^\|(.*)\|[^|]*\|$", table, re.M) for name in re.findall(r"(?:^|\|) `(\w+)", row)
    }
    names -= {"max_length", "packing"}
    err = run("check", **dict.fromkeys(names, 1))[2]
    assert len(names) > 15 and err.count("Did you mean") == len(names) and "local_rank" not in err


@pytest.mark.parametrize(
    ("chosen", "gpus", "expected"),
    [
        ({}, 0, None),
        ({}, 1, None),
        ({}, 4, "--multi_gpu --num_processes 4"),
        ({"num_processes": 2}, 4, "--multi_gpu --num_processes 2"),
        ({"num_processes": 1}, 4, "alone"),
        ({"use_cpu": True}, 4, None),
        ({"model_init_kwargs": {"device_map": "auto"}}, 4, None),
    ],
)
def test_each_visible_gpu_gets_a_process_unless_one_was_launched_already(chosen, gpus, expected, monkeypatch):
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    options = launch_options(chosen, gpus)
    assert options is None if expected is None else " ".join(options or ["alone"]).startswith(expected)
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert launch_options(chosen, gpus) is None


def test_check_counts_steps_for_the_number_of_processes(run):
    assert json.loads(run("check", "--json", "--num_processes", "2")[1])["splits"]["train"]["steps_per_epoch"] == 2


def test_check_prints_at_most_100_lines_unless_rows_are_asked_for(run):
    long = [chat(*[f"Line {n}\n" * 9] * 12, system="Rule\n" * 9) for n in range(20)]
    write_jsonl("data.jsonl", [*long, chat("Anyone?"), chat("x\n" * 300, "A")])
    options = {"max_length": 256, "overlong_strategy": "split_turns", "eval_fraction": 0.2, "max_masked_fraction": 0.5}
    status, out, err = run("check", **options)
    assert status == 0 and len((out + err).splitlines()) <= 100 and "⟦Line" in out
    assert len(run("check", "--rows", "0", **options)[1].splitlines()) > 200


def test_the_advised_length_is_not_that_of_one_outlier(run):
    write_jsonl("data.jsonl", [chat("x" * 100, "A")] * 199 + [chat("x" * 5000, "A")])
    status, _, err = run("check", max_length=64)
    length, kept = re.search(r"max_length=(\d+) keeps ([\d,]+) of 200 rows", err).groups()
    assert status == 1 and int(length) < 200 and kept == "199"
    assert "199 kept" in run("check", max_length=int(length))[1]


def test_a_template_without_tool_calls_gets_the_blame(run):
    Path("plain.jinja").write_text(template("llama3").replace("<|eot_id|>", "<|im_end|>"))
    calling = {"messages": [say("user", "Q"), say("assistant", "", tool_calls=[call({"port": "Brest"})])]}
    write_jsonl("data.jsonl", [calling] * 5 + numbered_chats(5))
    status, _, err = run("check", chat_template_path="plain.jinja")
    assert status == 1 and "set chat_template_path" in err
    status, _, err = run("check", chat_template_path="plain.jinja", on_bad_rows="drop")
    assert status == 0 and re.search(r"5 of 10 train rows \(50%\) are DROPPED.*chat_template_path", err)


def test_evaluate_tells_a_tuned_model_from_its_base(run):
    def row(n):
        answer = say("assistant", "", tool_calls=[call({})]) if n % 2 else say("assistant", "Yes")
        return {"messages": [say("user", "Tide?" if n % 2 else "Open?"), answer]}

    write_jsonl("data.jsonl", [*map(row, range(20)), chat("Open?", HOSTILE)])
    write_jsonl("held.jsonl", [*map(row, range(4)), chat("Open?", HOSTILE)])
    options = {
        "eval_dataset_name": "held.jsonl",
        "max_steps": 100,
        "learning_rate": 2e-2,
        "per_device_eval_batch_size": 2,
        "activation_checkpointing": False,
    }
    trained_loss = float(re.search(r"from training: \S+ before, (\S+) after", run("train", **options)[1])[1])
    status, out, _ = run(
        "evaluate",
        "--json",
        "--compare",
        "--html",
        "page.html",
        "--max_new_tokens=60",
        model_name_or_path="out",
        packing=True,
        **options,
    )
    result = json.loads(out)
    assert status == 0 and result["eval_loss"] == pytest.approx(trained_loss, abs=1e-4)
    expected = {
        "rows": 5,
        "generated": 5,
        "stopped": 1,
        "exact_match": 0.8,
        "tool_calls": 2,
        "tool_calls_parsed": 1,
        "tool_calls_right": 1,
    }
    assert expected.items() <= result.items() and result["highest_loss"][0]["row"] == "row 4 (held.jsonl:5)"
    assert (result["base"]["exact_match"], result["base"]["tool_calls_parsed"]) == (0, 0)
    assert result["base"]["token_accuracy"] < 0.1 < 0.4 < result["token_accuracy"]
    page = Page(Path("page.html").read_text())
    assert "<script>alert(1)</script>" in page.text and not page.tags & {"script", "img"}
    out = run("evaluate", model_name_or_path="out/checkpoint-100", **options)[1]
    assert re.search(r"Exact matches +80.0%", out) and "\x1b" not in out


def test_evaluate_says_when_nothing_is_held_out_and_generates_only_where_there_are_prompts(run):
    status, out, err = run("evaluate", "--json", "--samples=2", "--max_new_tokens=3", assistant_only_loss=False)
    assert status == 0 and "No rows are held out" in err and json.loads(out)["generated"] == 2
    write_jsonl("data.jsonl", [{"text": "Plain text."}])
    assert json.loads(run("evaluate", "--json", assistant_only_loss=False)[1])["generated"] == 0


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mixtures_entries_are_sources_with_shares_and_losses(run, streaming):
    write_jsonl("faq.jsonl", [chat(f"F{n}", "Yes") for n in range(30)])
    options = {
        "dataset_name": None,
        "datasets": [{"path": "data.jsonl"}, {"path": "faq.jsonl"}],
        "streaming": streaming,
        "eval_fraction": 0.2,
        "seed": 1,
    }
    sources = json.loads(run("check", "--json", "--source_shares", "faq=0.7,data=0.3", **options)[1])["splits"][
        "train"
    ]["sources"]
    assert sources["faq"]["share"] == pytest.approx(0.7, abs=0.01) and sources["data"]["passes"] == pytest.approx(
        1, abs=0.1
    )
    assert run("train", source_shares={"faq": 0.7, "data": 0.3}, logging_steps=1, **options)[0] == 0
    _, first, *_, last = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    assert first["loss/faq"] > 0 and last["eval_loss/faq"] != last["eval_loss/data"]
    result = json.loads(run("evaluate", "--json", "--samples=0", model_name_or_path="out", **options)[1])
    assert [result[key] for key in ("eval_loss/faq", "eval_loss/data")] == pytest.approx(
        [last["eval_loss/faq"], last["eval_loss/data"]], abs=1e-4
    )


def test_rows_that_a_mixtures_fractions_leave_out_are_counted(run):
    write_jsonl("faq.jsonl", numbered_chats(5))
    out = run(
        "check",
        dataset_name=None,
        datasets=[{"path": "data.jsonl", "fraction": 0.5}, {"path": "faq.jsonl", "fraction": 0.5}],
    )[1]
    assert "leave out 15 of the 20 rows of data.jsonl" in out


def test_entries_with_equal_file_names_are_sources_of_their_own_also_once_prepared(run):
    for folder in "xy":
        Path(folder).mkdir()
        write_jsonl(f"{folder}/train.jsonl", [chat(folder * n, "A") for n in range(1, 9)])
    entries = [{"path": "x", "data_files": "train.jsonl"}, {"path": "json", "data_files": ["y/train.jsonl"]}]
    assert run("prepare", dataset_name=None, datasets=entries, eval_fraction=0.5, packing=True, output_dir="p")[0] == 0
    result = json.loads(run("evaluate", "--json", "--samples=0", dataset_name="p", eval_fraction=0.5)[1])
    assert {"eval_loss/x/train.jsonl", "eval_loss/y/train.jsonl"} <= result.keys()


def test_a_file_of_named_splits_gives_the_training_and_the_evaluation_rows(run):
    Path("splits.json").write_text(json.dumps({"train": numbered_chats(5)[:3], "test": numbered_chats(5)[3:]}))
    status, out, _ = run("check", "--json", dataset_name="splits.json", eval_strategy="epoch")
    assert (status, [split["rows_in"] for split in json.loads(out)["splits"].values()]) == (0, [3, 2])


def test_a_columns_name_cant_forge_a_line_of_the_output(run):
    for row in ({"x\ntrain: passes": "A"}, {"text": "", "x\ntrain: passes": "A"}):
        status, out, err = run("check", dataset_name=write_jsonl("a.jsonl", [row]), assistant_only_loss=False)
        assert status == 1 and "\ntrain: passes" not in out + err


def test_the_launcher_needs_nothing_that_windows_lacks(monkeypatch):
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    monkeypatch.delattr(signal, "SIGHUP")
    monkeypatch.delattr(os, "killpg")
    assert _run_forwarding_signals(["-c", "raise SystemExit(3)"], {}) == (3, [])
    monkeypatch.setattr(sys, "platform", "win32")
    assert launch_options({}, 2) == []


def test_a_mac_is_planned_as_a_gpu_and_promised_no_memory_figure(model_folder, monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 16 << 30)
    out = str(trl_ext.plan(model_folder, [chat("Q", "A")]))
    assert "--dtype bfloat16" in out and "on MPS" in out and "Memory, predicted" not in out

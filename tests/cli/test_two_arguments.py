"""`trl-ext train MODEL DATA`, and what the user sees of a run."""

import io
import json
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from helpers import HOSTILE, TIDE, Page, answer, call, chat, numbered_chats, python, say, trainer, write_jsonl
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, pipeline
from trl import TrlParser
from vocabularies import SMOLLM, chatml_tokenizer, tiny_model

from trl_ext import SFTConfig, SFTTrainer
from trl_ext.cli import flags, main
from trl_ext.evaluation.views import answer_lines
from trl_ext.model import adapter_rate
from trl_ext.planning.options import OPTION_CLASSES


@pytest.fixture
def command(model_folder, capsys):
    write_jsonl("faq.jsonl", numbered_chats(12))

    def run(line):
        capsys.readouterr()
        return main(shlex.split(line.replace("MODEL", model_folder))), *capsys.readouterr()

    return run


def choices(command, line):
    status, out, err = command(f"check {line} --json")
    assert status == 0, err
    return {name: value for choice in json.loads(out)["choices"] for name, value in choice["values"].items()}


def test_the_choices_are_printed_saved_and_repeat_the_run(command, monkeypatch):
    shown = choices(command, "MODEL faq.jsonl --num_train_epochs 2")
    status, out, _ = command("train MODEL faq.jsonl --num_train_epochs 2")
    folder = Path(shown["output_dir"])
    saved = yaml.safe_load((folder / "trl_ext_config.yaml").read_text())
    assert status == 0 and folder.name.endswith("-faq") and shown.items() <= saved.items()
    assert all(f"--{name} " in out for name in shown) and "12 rows can't spare any" in out and "Steps: 6," in out
    assert command(f"train --config {folder}/trl_ext_config.yaml --output_dir again")[0] == 0
    torch.testing.assert_close(*(load_file(f"{run}/adapter_model.safetensors") for run in (folder, "again")))
    assert command(f"export {folder}")[0] == 0 and Path(f"{folder}-export/model.safetensors").exists()
    monkeypatch.chdir(folder)  # from where the recipe's path to the data leads nowhere
    status, out, err = command("evaluate . --samples 1")
    assert status == 0 and "12 rows" in out and "may have been trained on" in out and "flatters" in err


@pytest.mark.parametrize(
    ("rows", "batch", "epochs", "held_out", "rate"),
    [(30, 4, 10, 0, 2e-3), (1000, 8, 1, 0.05, 2e-3), (2400, 16, 1, 0.05, 1e-3)],
)
def test_small_data_gets_enough_updates_and_large_data_a_hold_out(command, rows, batch, epochs, held_out, rate):
    write_jsonl("faq.jsonl", numbered_chats(rows))
    found = choices(command, "MODEL faq.jsonl")
    assert found["per_device_train_batch_size"] * found["gradient_accumulation_steps"] == batch
    assert (found["num_train_epochs"], found["eval_fraction"]) == (epochs, held_out)
    assert found.get("load_best_model_at_end", False) == bool(held_out)
    assert (found["learning_rate"], found["lora_dropout"]) == (rate, 0 if held_out else 0.1)
    assert choices(command, "MODEL faq.jsonl --num_processes 4")["gradient_accumulation_steps"] == batch // 4


@pytest.mark.parametrize(("flags", "warmup_steps"), [("", 4), ("--max_steps 200", 10), ("--max_steps 19", 0)])
def test_warm_up_takes_a_twentieth_of_the_steps(command, flags, warmup_steps):
    write_jsonl("faq.jsonl", numbered_chats(32))  # 8 steps in each of 10 epochs
    found = choices(command, f"MODEL faq.jsonl {flags}")
    assert (found["warmup_steps"], found["lr_scheduler_type"]) == (warmup_steps, "linear")


@pytest.mark.parametrize("rows", [30, 500])
def test_the_datas_own_test_split_is_the_hold_out(command, rows):
    Path("data").mkdir()
    write_jsonl("data/train.jsonl", numbered_chats(rows)), write_jsonl("data/test.jsonl", [chat("Other", "Yes")] * 3)
    splits = json.loads(command("check MODEL data --json")[1])["splits"]
    assert (splits["train"]["rows_in"], splits["eval"]["rows_in"]) == (rows, 3)
    assert choices(command, "MODEL data")["load_best_model_at_end"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--eval_strategy epoch", {"eval_fraction": 0.1, "save_strategy": "epoch", "load_best_model_at_end": True}),
        ("--save_strategy epoch", {"eval_strategy": "epoch", "load_best_model_at_end": True}),
        ("--load_best_model_at_end true", {"eval_steps": 18, "save_steps": 18}),
        ("--save_steps 10", {"eval_steps": 10, "load_best_model_at_end": True, "save_total_limit": None}),
        ("--eval_steps 10", {"save_steps": 10, "load_best_model_at_end": True}),
        ("--eval_steps 10 --save_steps 15", {"eval_strategy": "steps", "load_best_model_at_end": None}),
        ("--save_strategy no", {"eval_steps": 18, "load_best_model_at_end": None}),
        ("--eval_fraction 0", {"eval_strategy": None, "load_best_model_at_end": None}),
    ],
)
def test_the_choices_on_evaluation_follow_a_flag(command, flags, expected):
    write_jsonl("faq.jsonl", numbered_chats(400))
    found = choices(command, f"MODEL faq.jsonl {flags}")
    assert {name: found.get(name) for name in expected} == expected


def test_a_flag_overrides_a_choice_even_with_trls_default(command):
    given = "--use_peft false --learning_rate 2e-5 --per_device_train_batch_size 8 --num_train_epochs 3"
    assert not {"use_peft", "lora_r", "learning_rate", "num_train_epochs"} & {
        *choices(command, f"MODEL faq.jsonl {given}")
    }
    status, out, _ = command(f"train MODEL faq.jsonl {given} --output_dir out")
    assert status == 0 and "Full fine-tuning" in out and "Steps: 6, at a learning rate of 2e-05" in out
    assert "lora_r" not in choices(command, "MODEL faq.jsonl --lora_r 4")


@pytest.mark.parametrize(("limit", "expected"), [("24GiB", None), ("12GiB", True)])
def test_qlora_is_chosen_where_the_base_does_not_fit(command, limit, expected):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 32_000}
    AutoConfig.for_model("llama", **sizes).save_pretrained("7b")
    chatml_tokenizer().save_pretrained("7b")
    found = choices(command, f"7b faq.jsonl --bf16 true --memory_limit {limit}")
    assert (found["dtype"], found.get("load_in_4bit"), found["learning_rate"]) == ("bfloat16", expected, 6e-4)


def test_the_best_checkpoint_is_kept_and_the_page_has_curves_by_source_and_wrong_answers_first(command):
    write_jsonl("faq.jsonl", [chat(f"Q{n} {HOSTILE}", "A" * (n % 2 + 1)) | {"kind": f"<b>{n % 2}"} for n in range(20)])
    write_jsonl("other.jsonl", [chat(f"R{n} {HOSTILE}", "xyz") | {"kind": f"<b>{n % 2}"} for n in range(6)])
    options = (
        "--eval_dataset_name other.jsonl --source_column kind --learning_rate 0.03 --max_steps 10 --output_dir out"
    )
    status, out, _ = command(f"train MODEL faq.jsonl {options}")
    history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    losses = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    before, after = map(float, re.search(r"held-out rows: (\S+) before, (\S+) after", out).groups())
    assert status == 0 and (before, after) == pytest.approx((losses[0], min(losses[1:])), abs=1e-4)
    assert after < losses[-1] - 1e-3 and "which is kept" in out
    assert json.loads(command("evaluate out --json --samples 0")[1])["eval_loss"] == pytest.approx(after, abs=1e-4)
    assert "\x1b" not in out and "{'loss'" not in out and re.search(r"Step 10/10 +loss .* tokens/s .*iB .* left", out)
    page = Page(Path("out/_report.html").read_text())
    assert "polyline" in page.tags and not page.tags & {"script", "img", "b", "src", "href"}
    assert all(words in page.text for words in ("Evaluation loss by source", "<b>1", "train: passes", "DIFFERS"))


def test_wrong_answers_come_first():
    answers = [answer("A", "A", "row 0", question="Q")._asdict(), answer("A", "B", "row 1", question="Q")._asdict()]
    marks = [line for line in answer_lines([{"answers": answers}], 2) if line.startswith("--")]
    assert marks == ["-- row 1: DIFFERS from the reference", "-- row 0: equals the reference"]


def test_a_model_that_got_no_better_says_so_first(command):
    _, out, _ = command("train MODEL faq.jsonl --learning_rate 1e-7 --max_steps 2")
    assert re.search(r"\n\nThe model got no better.*\nLoss on rows that it was trained on", out)


def test_in_a_terminal_progress_is_one_line(command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    text = command("train MODEL faq.jsonl --max_steps 3")[1]
    assert [line.count("\rStep") for line in text.split("\n") if "tokens/s" in line] == [3]


def test_chat_says_when_a_run_saved_no_model(command):
    Path("refused").mkdir()
    assert "holds no model" in command("chat refused")[2]


def test_chat_answers_each_line_as_plain_transformers_does(command, monkeypatch):
    line = "train MODEL faq.jsonl --max_steps 3 --learning_rate 0.05 --system_prompt Terse. --output_dir out"
    assert command(line)[0] == command("export out")[0] == 0
    ask = pipeline("text-generation", "out-export", max_new_tokens=6, do_sample=False)
    expected = [ask([say("user", text)])[0]["generated_text"][-1]["content"] for text in ("Question 1", "and")]
    for run in ("out", "out-export"):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Question 1\n\nand\n"))
        assert command(f"chat {run} --max_new_tokens 6")[:2] == (0, "".join(f"{text}\n" for text in expected))


@pytest.mark.parametrize("name", ["check", "train"])
@pytest.mark.parametrize("has_template", [True, False])
def test_a_missing_or_unfit_template_gets_a_suggestion_that_works(command, name, has_template):
    tok = AutoTokenizer.from_pretrained(SMOLLM)
    tok.chat_template = tok.chat_template if has_template else None
    tok.save_pretrained("base"), tiny_model(tok, "llama", hidden_size=8).save_pretrained("base")
    row = {
        "messages": [say("user", "Tide?"), say("assistant", "", tool_calls=[call({"port": "Brest"})])],
        "tools": [TIDE],
    }
    write_jsonl("faq.jsonl", [row] if has_template else numbered_chats(2))
    status, _, err = command(f"{name} base faq.jsonl")
    assert status == 1 and command(f"check base faq.jsonl {re.search('Add: (.*)', err)[1]}")[0] == 0


def test_a_shipped_template_is_named_and_a_typo_is_corrected(command):
    assert "You are Qwen" in command("check MODEL faq.jsonl --chat_template_path qwen2_5")[1]
    status, _, err = command("check MODEL faq.jsonl --chat_template_path qwen25")
    assert status == 2 and "Did you mean qwen2_5" in err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train faq.jsonl MODEL", "the model comes first"),
        ("train MODEL", "train MODEL DATA"),
        ("train MODEL a.csv b.csv", "glob in quotes"),
        ("train MODEL absent.csv", "absent.csv"),
        ("chat absent/run/x", "no folder here"),
        ("export out --format gguf", "--llama_cpp"),
    ],
)
def test_a_wrong_command_says_what_to_write(command, line, words):
    status, _, err = command(line)
    assert status and words in err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *((f"{name} --help", "usage") for name in ("check", "evaluate", "export", "chat")),
        ("train -h", "--chat_template_path.*--lora_r.*--load_in_4bit"),
        ("train --model a --data b --lr 1", "model_name_or_path.*dataset_name.*learning_rate"),
    ],
)
def test_help_and_other_tools_flags_load_nothing_heavy(line, words):
    done = python("-X", "importtime", "-m", "trl_ext", *line.split(), check=False)
    assert re.search(words, done.stdout + done.stderr, re.DOTALL)
    assert not re.search(r" (torch|numpy|transformers)$", done.stderr, re.MULTILINE)


def test_the_quick_check_refuses_no_real_flag_and_the_help_lists_only_real_ones():
    parser = TrlParser(OPTION_CLASSES)
    real = {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}
    flags.answer_at_once("train", sorted(real))
    assert {f"--{option.split()[0]}" for group in flags.MAIN_OPTIONS.values() for option in group} <= real


def test_an_adapter_gets_its_own_rate_unless_one_is_set_or_stored():
    def built(is_lora=True, **options):
        given = {"peft_config": LoraConfig(target_modules="all-linear")} if is_lora else {}
        return trainer(numbered_chats(4), given=given, max_steps=2, **options)

    rates = [each.args.learning_rate for each in (built(), built(learning_rate=2e-5), built(False))]
    assert rates == [1e-3, 2e-5, 2e-5]
    built(learning_rate=3e-4, save_strategy="steps", save_steps=1).train()
    (resumed := built()).train("out/checkpoint-1")
    assert resumed.args.learning_rate == resumed.optimizer.param_groups[0]["initial_lr"] == 3e-4
    assert type(resumed.optimizer.param_groups[0]["initial_lr"]) is float
    lora = built()
    full = SFTTrainer(
        tiny_model(chatml_tokenizer(), "llama"),
        replace(lora.args),
        train_dataset=lora.train_dataset,
        processing_class=chatml_tokenizer(),
    )
    assert (lora.args.learning_rate, full.args.learning_rate) == (1e-3, 2e-5)
    wide = AutoConfig.for_model("llama", hidden_size=4096)
    assert adapter_rate(wide, LoraConfig(r=64, lora_alpha=128)) == pytest.approx(adapter_rate(wide, None) / 2, rel=0.1)


def test_trls_own_trainer_can_load_the_optimizer_state_of_an_unset_rate():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=SFTConfig().learning_rate)
    torch.save(optimizer.state_dict(), "optimizer.pt")
    assert torch.load("optimizer.pt", weights_only=True)["param_groups"][0]["lr"] == 2e-5


def test_the_recipe_of_an_earlier_release_repeats_its_rate(command, model_folder):
    recipe = {"model_name_or_path": model_folder, "dataset_name": "faq.jsonl", "use_peft": True, "max_steps": 2}
    for name, rate in (("trl_ext_config.yaml", "2e-05"), ("own.yaml", "0.001")):
        Path(name).write_text(yaml.safe_dump(recipe))
        assert f"learning rate of {rate}" in command(f"train --config {name}")[1]

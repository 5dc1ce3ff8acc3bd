"""Run by `python -m simulated_cuda`. Each scenario named on the command line writes what it saw to NAME.json."""

import json
import sys
from pathlib import Path

import torch
import trl
from helpers import chat, dataset, write_jsonl
from peft import LoraConfig
from saved_runs import save_base
from simulated_cuda.card import counts
from transformers import TrainerCallback

import trl_ext
from trl_ext.planning import running

SYSTEM = "Answer briefly, and in English."
ROWS = [chat(f"Question {n} " + "why " * (n % 5), f"Answer {n}.", system=SYSTEM) for n in range(64)]


class Counting(TrainerCallback):
    """Counts the third optimizer step, from the end of the one before it."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            self.found = {
                "kernels": counts.kernels.total(),
                "syncs": counts.syncs.total(),
                "lines": dict(counts.syncs),
                "kinds": dict(counts.kernels),
            }
            raise StopIteration
        control.should_log = False
        counts.reset()


def counted(train):
    counting = Counting()
    try:
        train(counting)
    except StopIteration:
        return counting.found


def one_step(architecture, layers=8, **options):
    """The two-argument form at a global batch of 8, beside stock TRL at its own defaults, which have that batch."""
    base, is_lora = save_base(architecture, architecture, num_hidden_layers=layers), options.get("use_peft", True)
    progress = running.Progress

    def ours(counting):
        running.Progress = lambda: setattr(counting, "close", lambda: None) or counting
        given = {"replay_fraction": 0, "eval_fraction": 0, "gradient_accumulation_steps": 8, "lora_dropout": 0.0}
        given = {name: value for name, value in given.items() if is_lora or name != "lora_dropout"}
        try:
            trl_ext.train(base, ROWS, resume_from_checkpoint="false", **given | options)
        finally:
            running.Progress = progress

    def stock(counting):
        lora = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if is_lora else None
        loading = {
            "dtype": "bfloat16" if is_lora else "float32",
            "attn_implementation": options.get("attn_implementation"),
        }
        args = trl.SFTConfig("stock", report_to="none", disable_tqdm=True, model_init_kwargs=loading)
        trl.SFTTrainer(base, args, train_dataset=dataset(ROWS), peft_config=lora, callbacks=[counting]).train()

    return {"ours": counted(ours), "stock": counted(stock)}


def steps():
    return {
        "dense": one_step("llama"),
        "experts": one_step("qwen3_moe"),
        "experts, all weights": one_step("qwen3_moe", use_peft=False),
        "eager attention": one_step("llama", attn_implementation="eager"),
    }


def through_export(**options):
    rows = [chat(f"{word} {n}", word.title(), system=SYSTEM) for n in range(8) for word in ("fare", "dog")]
    base = save_base("llama", hidden_size=64, intermediate_size=64)
    run = trl_ext.train(base, write_jsonl("rows.jsonl", rows), output_dir="run", max_steps=6, **options)
    trl_ext.export(run)
    losses = [entry["eval_loss"] for entry in run.log_history if "eval_loss" in entry]
    return {
        "recipe": run.recipe,
        "losses": losses,
        "exported loss": trl_ext.evaluate("run-export", samples=0).eval_loss,
        "has a metric": "Accuracy" in run.page.read_text(),
        "predictions": [row["prediction"] for row in trl_ext.predict(run, rows)],
        "kernels": sorted(counts.kernels),
    }


def in_bfloat16():
    return through_export()


def with_qlora():
    return through_export(load_in_4bit=True)


if __name__ == "__main__":
    assert torch.cuda.is_available()
    for name in sys.argv[1:]:
        Path(f"{name}.json").write_text(json.dumps(globals()[name]()))

"""Run by `python -m simulated_cuda`. Each scenario named on the command line writes what it saw to NAME.json."""

import json
import sys
from pathlib import Path

import torch
import trl
from helpers import chat, dataset, write_jsonl
from peft import peft_model
from saved_runs import lora, save_base
from simulated_cuda.card import TOTAL, counts
from transformers import TrainerCallback
from vocabularies import chatml_tokenizer, tiny_model

import trl_ext
from trl_ext.fold import head
from trl_ext.model import Trial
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
        loading = {
            "dtype": "bfloat16" if is_lora else "float32",
            "attn_implementation": options.get("attn_implementation"),
        }
        args = trl.SFTConfig("stock", report_to="none", disable_tqdm=True, model_init_kwargs=loading)
        trl.SFTTrainer(
            base, args, train_dataset=dataset(ROWS), peft_config=lora(r=16) if is_lora else None, callbacks=[counting]
        ).train()

    return {"ours": counted(ours), "stock": counted(stock)}


def steps():
    return {
        "dense": one_step("llama"),
        "experts": one_step("qwen3_moe"),
        "experts, all weights": one_step("qwen3_moe", 4, use_peft=False),
        "eager attention": one_step("llama", 4, attn_implementation="eager"),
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


def in_float16_head():
    """Each of 2,000 rows adds 100 to one weight's gradient, which float16 can't sum."""
    layer, hidden = torch.nn.Linear(1, 2, bias=False).cuda(), torch.full((2000, 1), 200.0, device="cuda")
    torch.nn.init.zeros_(layer.weight)
    with torch.autocast("cuda", torch.float16):
        head.score(layer, hidden, torch.zeros(2000, dtype=int).cuda(), torch.ones(2000).cuda(), 2000).loss.backward()
    return layer.weight.grad.flatten().tolist()


def tile():
    """Return the peak of our LM head on two tiles at Qwen's vocabulary, and the bytes that it moves for each logit."""
    layer = torch.nn.Linear(2, 151_936, bias=False, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    rows = 2 * head.tile_rows(layer, "cuda")
    hidden, targets = torch.randn(rows, 2, device="cuda", requires_grad=True), torch.zeros(rows, dtype=int).cuda()
    counts.reset()
    before = counts.live
    head.score(layer, hidden, targets, torch.ones(rows).cuda(), rows // 2)
    return {"peak": counts.peak - before, "moved": counts.moved.total() / rows / len(layer.weight)}


def under_a_limit():
    """Return the allocator's cap during a run and after it, and where the best adapter is read to."""
    seen = {}

    class Noting(TrainerCallback):
        def on_step_end(self, *_, **__):
            seen["cap"] = counts.fraction * TOTAL

    best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    args = trl_ext.SFTConfig("best", max_steps=2, eval_fraction=0.1, memory_limit="2GiB", report_to="none", **best)
    trainer = trl_ext.SFTTrainer(
        save_base(), args, train_dataset=dataset(ROWS), peft_config=lora(), callbacks=[Noting()]
    )
    read, load = [], peft_model.load_peft_weights
    peft_model.load_peft_weights = lambda *given, device, **more: (
        read.append(device) or load(*given, device=device, **more)
    )
    trainer.train()
    peft_model.load_peft_weights = load
    return seen | {"read onto": read} | {"cap afterwards": counts.fraction}


def convolutions():
    """Return the precision that the record takes each model's float32 for."""
    models = {name: tiny_model(chatml_tokenizer(), name).cuda() for name in ("llama", "qwen3_5_text")}
    return {name: Trial.of(model, chatml_tokenizer()).run(model).precision for name, model in models.items()}


if __name__ == "__main__":
    assert torch.cuda.is_available()
    for name in sys.argv[1:]:
        Path(f"{name}.json").write_text(json.dumps(globals()[name]()))

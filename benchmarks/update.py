"""The second update of a real run at 1 x 8, beside stock TRL's and beside the floor.

The floor is the time of the linear layers' products for the update's distinct tokens, at the device's measured rate.
"""

import contextlib
import io
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

import trl_ext
from benchmarks.common import build_trainer, show, vocabularies
from trl_ext.fold.micro_batches import Sequences

ON_GPU = torch.cuda.is_available()
SIDES = {
    "stock": ("stock", {}),
    "tuned": ("stock", {"activation_checkpointing": False}),
    "ours": ("ours", {}),
}
OPTIONS = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 8,
    "max_steps": 2,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "use_cpu": not ON_GPU,
    "bf16": ON_GPU,
}
WHOLE = {"unroll_reasoning": False}


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = now() - self.start


def rows_of(file: Path, template: str | None = None) -> Dataset:
    """The file's examples in SmolLM2's tokens, with the answers as labels."""
    tokenizer = AutoTokenizer.from_pretrained(vocabularies.SMOLLM)
    tokenizer.chat_template = vocabularies.template(template) if template else tokenizer.chat_template
    return trl_ext.prepare_dataset(trl_ext.load_data(file), tokenizer, trl_ext.SFTConfig()).dataset


def trainer_of(
    side: str, rows: Dataset, name: str, *, lora: bool, vocabulary: int | None = None, **options: Any
) -> Any:
    kind, own = SIDES[side]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = OPTIONS | {"max_length": 2048, "learning_rate": 1e-4 if lora else 1e-5} | own | options
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    return build_trainer(kind, model, AutoTokenizer.from_pretrained(name), rows, adapter, **options)


def second_update(trainer: Any) -> tuple[float, float]:
    """Its seconds and its loss."""
    trainer.add_callback(clock := Clock())
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return clock.seconds, trainer.state.log_history[1]["loss"]


def product_rate(tokens: int, width: int, inner: int) -> float:
    """The best rate, in FLOPs a second, of an MLP's first product."""
    kind = {"device": "cuda", "dtype": torch.bfloat16} if ON_GPU else {}
    left, right, out = (torch.randn(*shape, **kind) for shape in ((tokens, width), (inner, width), (tokens, inner)))
    seconds = []
    for _ in range(20):
        start = now()
        for _ in range(5):
            torch.mm(left, right.T, out=out)
        seconds.append((now() - start) / 5)
    return 2 * tokens * width * inner / min(seconds)


def floor_of(trainer: Any) -> dict[str, float]:
    size = trainer.args.gradient_accumulation_steps
    documents = Sequences.of([trainer.data_collator([trainer.train_dataset[n]]) for n in range(size, 2 * size)])
    whole, head = documents.micro_batch(slice(None)), trainer.model.get_output_embeddings()
    tokens, config = len(whole.selection.tree.token_at), trainer.model.config
    flops = sum(
        2 * layer.weight.numel() * (2 + layer.weight.requires_grad) * (len(whole.targets) if layer is head else tokens)
        for layer in trainer.model.modules()
        if isinstance(layer, torch.nn.Linear)
    )
    floor = flops / product_rate(tokens, config.hidden_size, config.intermediate_size)
    return {"floor": floor, "tokens": len(documents.ids), "distinct": tokens, "trained": len(whole.targets)}


def seconds_saved(trainer: Any, tokens: int, trained: int, batches: int) -> float:
    """Return what stock's output layer would save by scoring only the trained positions, as it does on a GPU."""

    def seconds(count: int) -> float:
        weight, start = trainer.model.get_output_embeddings().weight, now()
        hidden = torch.randn(count // batches, weight.shape[1], requires_grad=True)
        targets, outputs = torch.zeros(len(hidden), dtype=torch.int64), ("log_probs", "entropy", "is_top1")
        scores = ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32768, None, 1.0, outputs, None, None)
        scores[0].sum().backward()
        return (now() - start) * batches

    return 0.0 if ON_GPU else min(seconds(tokens), seconds(tokens)) - min(seconds(trained), seconds(trained))


def compare(name: str, rows: Dataset, model: str = vocabularies.SMOLLM, *, lora: bool = True, **options: Any) -> None:
    seconds, losses = {}, {}
    for side in SIDES:
        trainer = trainer_of(side, rows, model, lora=lora, **options)
        seconds[side], losses[side] = second_update(trainer)
    assert abs(losses["ours"] / losses["stock"] - 1) < (0.02 if ON_GPU else 1e-3), f"the losses differ: {losses}"
    floor, ours = floor_of(trainer), seconds["ours"]
    saved = seconds_saved(trainer, floor["tokens"], floor["trained"], trainer.args.gradient_accumulation_steps)
    ratios = {f"vs_{side}": seconds[side] / ours for side in ("stock", "tuned")}
    ratios |= {f"vs_{side}_scoring_trained_only": (seconds[side] - saved) / ours for side in ("stock", "tuned")}
    show(
        name,
        **seconds,
        **ratios,
        of_floor=floor["floor"] / ours,
        **floor,
        loss_difference=f"{abs(losses['ours'] - losses['stock']):.0e}",
    )


def headline(data: Path, scale: float) -> None:
    compare("gsm8k, LoRA", rows_of(data / "gsm8k_train.jsonl"))
    compare("drone, LoRA", rows_of(data / "drone_training.jsonl", "qwen2_5"))


def others(data: Path, scale: float) -> None:
    rows = rows_of(data / "gsm8k_train.jsonl")
    compare("gsm8k, full tuning", rows, lora=False)
    packs = trl_ext.pack_dataset(rows.select(range(200)), 512, "bfd")
    compare("gsm8k, 2 packs of 512", packs, gradient_accumulation_steps=2, padding_free=True, max_length=None)
    compare("gsm8k, vocabulary of 152,000", rows, vocabulary=152_000)
    compare("gsm8k, SmolLM2-360M", rows, "HuggingFaceTB/SmolLM2-360M-Instruct")


def hybrid(data: Path, scale: float) -> None:
    """Eight chats under Qwen3.5's template, which unrolls them, on its layers and on attention layers alone."""
    tokenizer = vocabularies.tokenizer("qwen3_5_nothink")
    chats = trl_ext.load_data(data / "glaive_toolcall_en_demo.json").select(range(16))
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 4, "head_dim": 64}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    for name, recurrent in {"hybrid": 3, "attention alone": 0}.items():
        seconds, kinds = {}, ["linear_attention"] * recurrent + ["full_attention"] * (4 - recurrent)
        for way, options in {"unrolled": {}, "unfolded": {"share_prefixes": False}, "whole": WHOLE}.items():
            model = vocabularies.tiny_model(tokenizer, "qwen3_5_text", **sizes, layer_types=kinds)
            model.get_output_embeddings().requires_grad_(False)  # which would be most of so small a model
            seconds[way], _ = second_update(build_trainer("ours", model, tokenizer, chats, **OPTIONS | options))
        show(name, **seconds, unrolled_vs_whole=seconds["unrolled"] / seconds["whole"])


def shared_prefix(data: Path, scale: float) -> None:
    """An epoch of two layers at one pack a step."""
    rows, stock = rows_of(data / "drone_training.jsonl", "qwen2_5"), None
    for side, strategy, length in [("stock", "bfd", 2048), *(("ours", "shared_prefix", n) for n in (2048, 8192))]:
        model = AutoModelForCausalLM.from_pretrained(vocabularies.SMOLLM, dtype=torch.float32, num_hidden_layers=2)
        options = OPTIONS | {"gradient_accumulation_steps": 1, "max_steps": -1, "num_train_epochs": 1}
        options |= {"packing": True, "packing_strategy": strategy, "max_length": length}
        trainer = build_trainer(side, model, AutoTokenizer.from_pretrained(vocabularies.SMOLLM), rows, **options)
        with contextlib.redirect_stdout(io.StringIO()):
            seconds = trainer.train().metrics["train_runtime"]
        stock = stock or seconds
        show(
            f"{side}, {strategy} at {length}", packs=len(trainer.train_dataset), seconds=seconds, ratio=stock / seconds
        )


def small_step(data: Path | None, scale: float) -> None:
    """The median step of README's first command without replay, in float32 and in bfloat16, in turn."""
    rows, seconds = rows_of(Path(__file__).parents[1] / "examples/ferry.csv"), {"float32": [], "bfloat16": []}

    class Lap(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(now())

    for dtype in [*seconds] * 3:
        model, ends = AutoModelForCausalLM.from_pretrained(vocabularies.SMOLLM, dtype=dtype), []
        adapter = LoraConfig(r=16, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM")
        options = OPTIONS | {"gradient_accumulation_steps": 4, "max_steps": 8, "bf16": dtype == "bfloat16"}
        trainer = build_trainer(
            "ours", model, AutoTokenizer.from_pretrained(vocabularies.SMOLLM), rows, adapter, **options
        )
        trainer.add_callback(Lap())
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train()
        seconds[dtype] += [end - start for start, end in pairwise(ends)]
        AcceleratorState._reset_state()  # which would keep the precision
    medians = {dtype: statistics.median(times) for dtype, times in seconds.items()}
    show("a small step", **medians, ratio=medians["float32"] / medians["bfloat16"])

"""Memory: what `check` predicts beside what a run takes, and what we take beside stock TRL."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import SIDES, build_trainer, show, vocabularies
from trl_ext.errors import ModelError

from peaks import peak_bytes, room_of  # isort: skip  (of the tests, which `common` puts on the path)
import helpers  # isort: skip
import resident  # isort: skip

ON_GPU = torch.cuda.is_available()
SIZES = {
    "hidden_size": 512,
    "num_hidden_layers": 6,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "head_dim": 64,
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {},
    "mistral": {"sliding_window": 128},
    "gemma3_text": {"sliding_window": 128},
    "phi3": {},
    "olmo2": {},
    "qwen3_moe": {"moe_intermediate_size": 384, "router_aux_loss_coef": 0.0},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention"] * 2},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
}
_TRAIN = """import re, sys, torch
from trl_ext.cli import main
from trl_ext.memory import GPU_CONTEXT
assert not main(["train", *sys.argv[1:]])
resident = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
print(torch.cuda.max_memory_allocated() + GPU_CONTEXT if torch.cuda.is_available() else resident)"""


def _random_rows(count: int, length: int, prefix: int = 0) -> Dataset:
    ids = np.random.default_rng(0).integers(3, 2048, (count, prefix + length))
    ids[:, :prefix] = ids[0, :prefix]
    return Dataset.from_dict({"input_ids": ids.tolist(), "labels": ids.tolist()})


def predicted(data: Path, scale: float) -> None:
    """`check --memory_limit` in one process, and `train` in another. On a CPU the peak is that of resident memory."""
    tokenizer = AutoTokenizer.from_pretrained(vocabularies.SMOLLM)
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that freed tensors leave the process
    start = partial(subprocess.Popen, env=variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    for name, sizes in list(ARCHITECTURES.items())[: max(1, int(len(ARCHITECTURES) * scale))]:
        with tempfile.TemporaryDirectory() as folder:
            vocabularies.tiny_model(tokenizer, name, **SIZES | sizes).save_pretrained(f"{folder}/model")
            tokenizer.save_pretrained(f"{folder}/model")
            _random_rows(4, 600).to_json(f"{folder}/rows.jsonl")
            common = f"--model_name_or_path {folder}/model --dataset_name {folder}/rows.jsonl --output_dir {folder}/out"
            common += " --max_steps 2 --per_device_train_batch_size 2 --memory_limit 8GiB --report_to none"
            for method, more in {"full": "", "LoRA": " --use_peft --lora_target_modules all-linear"}.items():
                flags = (common + more).split()
                check = start([sys.executable, "-m", "trl_ext", "check", "--json", *flags])
                real = int(start([sys.executable, "-c", _TRAIN, *flags]).communicate()[0].split()[-1])
                memory = json.loads(check.communicate()[0])["memory"]
                show(
                    f"{name}, {method}",
                    predicted_mib=memory["peak_bytes"] >> 20,
                    of_which_runtime_mib=memory["runtime_bytes"] >> 20,
                    real_mib=real >> 20,
                    error=f"{memory['peak_bytes'] / real - 1:+.1%}",
                )


def _trainer(side: str, rows: Dataset, sizes: dict[str, int], adapter: LoraConfig | None, **options: Any) -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(vocabularies.SMOLLM, **sizes), dtype="float32")
    options = {"max_steps": 1, "max_length": None, "use_cpu": not ON_GPU, "bf16": ON_GPU} | options
    options["per_device_train_batch_size"] = len(rows)
    return build_trainer(side, model, AutoTokenizer.from_pretrained(vocabularies.SMOLLM), rows, adapter, **options)


def _peak_mib(trainer: Any) -> int:
    with contextlib.redirect_stdout(io.StringIO()):
        return peak_bytes(trainer.train, ON_GPU) >> 20


def _lora(**options: Any) -> LoraConfig:
    return LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM", **options)


def beside_stock(data: Path, scale: float) -> None:
    """The most that an update allocates at one time."""
    small = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    small |= {"head_dim": 16, "num_hidden_layers": 2, "vocab_size": 2048, "max_position_embeddings": 16_384}
    rows = _random_rows(4, int(7000 * scale), int(9000 * scale))
    show("4 rows of 9,000 + 7,000", **{f"{side}_mib": _peak_mib(_trainer(side, rows, small, None)) for side in SIDES})

    rows, sizes = _random_rows(2, 64), {"num_hidden_layers": 2}
    plain, with_rows = (
        _peak_mib(_trainer("ours", rows, sizes, _lora(trainable_token_indices=ids), train_unlearned_tokens=False))
        for ids in (None, rows[0]["input_ids"][:2])
    )
    show("trained token rows", plain_mib=plain, with_rows_mib=with_rows, tables=(with_rows - plain) / 108)


def longest_row(data: Path, scale: float) -> None:
    """Stock's peak on one row is the limit. Ours trains the longest multiple of that row that stays below it."""
    sizes, length = {"num_hidden_layers": int(30 * scale), "max_position_embeddings": 32_768}, 1024
    limit = _peak_mib(_trainer("stock", _random_rows(1, length), sizes, _lora()))
    for multiple in (4, 3, 2, 1.5, 1):
        trainer = _trainer("ours", _random_rows(1, int(multiple * length)), sizes, _lora())
        with room_of(trainer, limit << 20), contextlib.suppress(ModelError):
            peak = _peak_mib(trainer)
            assert peak <= limit, f"{peak} MiB under a limit of {limit}"
            return show("longest row", stock_tokens=length, stock_mib=limit, ours_mib=peak, multiple=multiple)


def whole_command(data: Path, scale: float) -> None:
    """The peak resident memory of a process on a CPU, under the limit that its refusal of 100 MiB suggests."""
    tokenizer, short = vocabularies.chatml_tokenizer(), helpers.numbered_chats(16)
    long = [helpers.chat(f"Q{n} " + "xyz " * int(350 * scale), "A") for n in range(8)]
    best = "--eval_fraction 0.25 --eval_strategy steps --eval_steps 1 --save_steps 1 --load_best_model_at_end true"
    large = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 8}
    cases: dict[str, tuple[dict[str, int], list[Any], str]] = {
        "long prompts": ({"intermediate_size": 4096}, long, "--per_device_train_batch_size 1 --max_length 2048"),
        "best checkpoint": (large, short, best),
        "bfloat16 LoRA": ({"vocab_size": 100_000, "hidden_size": 1024}, short, "--use_peft --dtype bfloat16"),
    }

    def measure(name: str, run: Any) -> None:
        limit = run("100MiB").suggested_mib
        outcome = run(f"{limit}MiB")
        show(name, limit_mib=limit, peak_mib=outcome.peak_mib, status=outcome.status)

    def command(line: str, limit: str) -> resident.Outcome:
        return resident.command(f"{line} --use_cpu true --bf16 false --memory_limit {limit}")

    for name, (sizes, rows, flags) in cases.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            model = vocabularies.tiny_model(tokenizer, "llama", **sizes)
            model.to(torch.bfloat16 if "bfloat16" in flags else torch.float32).save_pretrained("model")
            tokenizer.save_pretrained("model")
            helpers.write_jsonl("rows.jsonl", rows)
            train = "train --model_name_or_path model --dataset_name rows.jsonl --output_dir out --max_steps 2"
            measure(f"train, {name}", partial(command, f"{train} --report_to none {flags}"))
            if rows is long:
                measure(f"evaluate, {name}", partial(command, "evaluate out rows.jsonl"))
                measure("compute_metrics", resident.with_metrics)

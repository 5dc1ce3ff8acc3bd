"""The memory that `check` predicts for each recipe, from its model's shape and rows of its `max_length`."""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path

import yaml
from transformers import AutoConfig, AutoTokenizer

from benchmarks.common import show, vocabularies
from trl_ext.cli import main

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_NAMES += ("head_dim", "vocab_size", "tie_word_embeddings")
# As their makers publish them.
SHAPES = {
    "Llama-3.1-8B": ("llama", 4096, 14336, 32, 32, 8, 128, 128_256, False),
    "Llama-3.2-1B": ("llama", 2048, 8192, 16, 32, 8, 64, 128_256, True),
    "Llama-3.2-3B": ("llama", 3072, 8192, 28, 24, 8, 128, 128_256, True),
    "Qwen2.5-1.5B": ("qwen2", 1536, 8960, 28, 12, 2, 128, 151_936, True),
    "Qwen2.5-7B": ("qwen2", 3584, 18944, 28, 28, 4, 128, 152_064, False),
    "Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 128, 151_936, False),
    "Qwen3.5-4B": ("qwen3_5_text", 2560, 9216, 32, 16, 4, 256, 248_320, True),
    "SmolLM2-135M": ("llama", 576, 1536, 30, 9, 3, 64, 49_152, True),
}
_BEARS_ON_MEMORY = re.compile(r"use_peft|lora_.*|load_in_.*|dtype|max_length|optim|per_device_train.*|gradient_acc.*")


def run(data: Path | None, scale: float) -> None:
    for path in sorted((Path(__file__).parent.parent / "recipes").resolve().glob("*.yaml")):
        if "# Predicted" not in path.read_text():  # as with images, whose tower the estimate lacks
            continue
        recipe, launch = yaml.safe_load(path.read_text()), path.read_text().splitlines()[0]
        kind, *sizes = SHAPES[Path(recipe["model_name_or_path"]).name.removesuffix("-Instruct")]
        options = {name: value for name, value in recipe.items() if _BEARS_ON_MEMORY.fullmatch(name)}
        options |= {"model_name_or_path": "model", "dataset_name": "rows.jsonl", "bf16": True}
        options |= {"num_processes": 8} if re.search("ddp|fsdp|zero3", launch) else {}
        options |= {"fsdp": True} if re.search("fsdp|zero3", launch) else {}
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            shape = dict(zip(_NAMES, sizes, strict=True))
            AutoConfig.for_model(kind, **shape, max_position_embeddings=32_768).save_pretrained("model")
            AutoTokenizer.from_pretrained(vocabularies.SMOLLM).save_pretrained("model")
            rows = ({"input_ids": [10 + n] * recipe["max_length"]} for n in range(64))
            Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            Path("recipe.yaml").write_text(yaml.safe_dump(options))
            for card in (24, 40, 80):
                with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
                    main(["check", "--config", "recipe.yaml", "--memory_limit", f"{card}GiB", "--json"])
                if (memory := json.loads(printed.getvalue())["memory"])["fits"]:
                    break
        gib = round(memory["peak_bytes"] / 2**30, 1)
        show(path.stem, fits=memory["fits"], gib=str(gib), of=card, checkpointing=memory["checkpointing"])

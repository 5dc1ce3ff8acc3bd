import json
import math
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from helpers import ROOT, TIDE, call, chat, say, write_jsonl
from vision_models import saved, seeing
from vocabularies import small_tokenizer, template, tiny_model

from trl_ext.cli import main

RECIPES = sorted((ROOT / "recipes").glob("*.yaml"))
FAMILIES = {
    "Qwen/Qwen2.5": ("qwen2", "qwen2_5"),
    "Qwen/Qwen3.5": ("qwen3_5_text", "qwen3_5_think"),
    "HuggingFaceTB/SmolLM2": ("llama", "smollm2"),
    "Qwen/Qwen3": ("qwen3", "qwen3"),
    "meta-llama/Llama-3.1": ("llama", "llama3_1"),
    "meta-llama/Llama-3.2": ("llama", "llama3_2"),
}
# A row in the shape of each recipe's dataset.
ROWS = {
    "trl-lib/Capybara": chat("Hi", "Hello", "Bye", "See you") | {"num_turns": 4},
    "open-r1/Mixture-of-Thoughts": chat("2+2?", "<think>\nAdd.\n</think>\n4"),
    "trl-lib/llava-instruct-mix": {
        "prompt": [say("user", "Who?")],
        "completion": [say("assistant", "He.")],
        "images": ["0.png"],
    },
    "openai/gsm8k": {"question": "2+2?", "answer": "2+2=<<2+2=4>>4\n#### 4"},
    "HuggingFaceFW/fineweb-edu": {"text": "Tides follow the moon.", "score": 3.1},
    "llamafactory/glaive_toolcall_en": {
        "conversations": [
            say("human", "Tide?"),
            say("function_call", json.dumps(call({"port": "Brest"})["function"])),
            say("observation", "6"),
            say("gpt", "Six."),
        ],
        "tools": json.dumps([TIDE["function"]]),
    },
}


def numbered(row, count):
    """Each with a prompt of its own, so that some can be held out."""
    return [json.loads(re.sub(r'(Hi|\?|moon\.)"', rf'\1 {n}"', json.dumps(row))) for n in range(count)]


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_takes_a_step_on_a_tiny_model_of_its_architecture(path):
    recipe, launch = yaml.safe_load(path.read_text()), path.read_text().splitlines()[0].split()
    assert launch[-3:] == ["train", "--config", f"recipes/{path.name}"]
    if "--config_file" in launch:
        assert load_config_from_file(str(ROOT / launch[launch.index("--config_file") + 1])).mixed_precision == "bf16"

    architecture, name = next(
        family for name, family in FAMILIES.items() if recipe["model_name_or_path"].startswith(name)
    )
    # The real template on the small vocabulary: saving and loading a real one would take ten times as long as the rest.
    tok = small_tokenizer(template(name))
    tok.eos_token = "<|eot_id|>" if name.startswith("llama") else "<|im_end|>"
    tok.add_tokens([recipe[key] for key in ("eos_token", "pad_token") if key in recipe], special_tokens=True)
    parts = tok, tiny_model(tok, architecture, hidden_size=64 if recipe.get("load_in_4bit") else 8)
    if "processor_init_kwargs" in recipe:  # Qwen's processor loads only with torchvision
        parts, _ = seeing("qwen3_5" if find_spec("torchvision") else "llava"), saved(0)
        recipe["processor_init_kwargs"]["size"] = {"shortest_edge": 256, "longest_edge": 1536}  # its patches are small
        (path := Path("recipe.yaml")).write_text(yaml.safe_dump(recipe))
    for part in parts:
        part.save_pretrained("tiny")
    write_jsonl("data.jsonl", numbered(ROWS[recipe.get("dataset_name", "openai/gsm8k")], 2))
    if "datasets" in recipe:  # no flag can name a mixture's entries
        files = [
            write_jsonl(f"{Path(entry['path']).name}.jsonl", numbered(ROWS[entry["path"]], 9))
            for entry in recipe["datasets"]
        ]
        path = Path("recipe.yaml")
        path.write_text(yaml.safe_dump(recipe | {"datasets": [{"path": file} for file in files]}))
    assert (
        main(
            [
                "train",
                "--config",
                str(path),
                "--model_name_or_path",
                "tiny",
                "--dataset_name",
                "data.jsonl",
                *["--chat_template_path", "tiny"] * ("chat_template_path" in recipe),
                "--max_steps",
                "1",  # the usual smoke test, which must not fall into the warm-up
            ]
        )
        == 0
    )
    history = json.loads(Path(recipe["output_dir"], "trainer_state.json").read_text())["log_history"]
    assert 0 < next(entry["train_loss"] for entry in history if "train_loss" in entry) < math.inf
    assert Path(recipe["output_dir"], "adapter_config.json").exists() == recipe.get("use_peft", False)

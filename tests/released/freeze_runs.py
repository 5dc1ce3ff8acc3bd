"""Stores whole runs at a release's defaults, for `test_stored_runs.py`.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python tests/released/freeze_runs.py tests/released/COMMIT

The rows are model-written, and the model is random.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from released.freeze import TEMPLATE, printed, write_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import trl_ext

RUN = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 0.05, "report_to": "none"}
FLAGS = ["--model_name_or_path=model", "--disable_tqdm=True", *(f"--{name}={value}" for name, value in RUN.items())]
CHAT_FLAGS = [*FLAGS, "--dataset_name=chats.jsonl", "--eval_fraction=0.25", "--save_steps=2"]
PROMPT_WITH_A_THOUGHT = TEMPLATE.replace("'<|assistant|>'", "'<|assistant|><think></think>'")
# Data of which a later release makes other examples: its path, and the template.
CORRECTED = {
    "a context column": ("context.jsonl", TEMPLATE),
    "a split column": ("splits.jsonl", TEMPLATE),
    "a folder with a test file": ("folder", TEMPLATE),
    "a prompt with a thought": ("chats.jsonl", PROMPT_WITH_A_THOUGHT),
}
TRIAL = [[258, 40, 41, 256, 42]]


def corrected_trainer(name, **options):
    path, template = CORRECTED[name]
    tokenizer = AutoTokenizer.from_pretrained("model")
    tokenizer.chat_template = template
    config = trl_ext.SFTConfig("other", assistant_only_loss=True, disable_tqdm=True, **RUN | options)
    return trl_ext.SFTTrainer("model", config, train_dataset=trl_ext.load_data(path), processing_class=tokenizer)


def write_rows(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data():
    def chat(n):  # each prompt stands twice, and one chat is longer than 1,024 tokens
        texts = ["Hi", "Hello", f"Pier {n % 8}?", "Go" + " on" * (400 if n == 3 else n % 5)]
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}

    rows = [{"question": f"Pier {n}?", "answer": "Go" + " on" * (n % 5)} for n in range(12)]
    write_rows("chats.jsonl", map(chat, range(16)))
    write_rows("weighted.jsonl", [row | {"w": 1 + n % 3} for n, row in enumerate(rows)])
    write_rows("context.jsonl", [row | {"context": "Low tide."} for row in rows])
    write_rows("splits.jsonl", [row | {"split": "train" if n % 4 else "test"} for n, row in enumerate(rows)])
    write_rows("folder/train.jsonl", rows[:9])
    write_rows("folder/test.jsonl", rows[9:])


def freeze():
    write_model("model")
    base = AutoModelForCausalLM.from_pretrained("model")
    base.get_input_embeddings().weight.data[256] = 0  # the base never learned its stop token
    base.save_pretrained("model")
    write_data()
    printed("prepare", FLAGS[0], "--dataset_name=weighted.jsonl", "--weight_column=w", "--output_dir=weighted")
    printed("train", *CHAT_FLAGS, "--output_dir=chat-run")
    printed("train", *CHAT_FLAGS, "--output_dir=adapter", "--use_peft", "--lora_r=1", "--save_strategy=no")
    facts = {"states": {}}
    for name in CORRECTED:
        corrected_trainer(name, save_steps=2).train()
        facts["states"][name] = json.loads(Path("other/checkpoint-2/trl_ext_state.json").read_text())
    with torch.no_grad():
        logits = AutoPeftModelForCausalLM.from_pretrained("adapter")(torch.tensor(TRIAL)).logits
    facts["adapter's logits"] = logits[0, -1, -8:].tolist()
    Path("facts.json").write_text(json.dumps(facts, indent=1) + "\n")
    for folder in ("other", "chat-run/checkpoint-4"):
        shutil.rmtree(folder)
    for card in Path().rglob("README.md"):
        card.unlink()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    freeze()

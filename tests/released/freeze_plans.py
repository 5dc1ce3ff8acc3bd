"""Stores a release's two-argument run, its export and an adapter trained on images, for `test_stored_plans.py`.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python tests/released/freeze_plans.py tests/released/COMMIT

    stopped/        `trl-ext train model faq.csv`, after SIGTERM half way
    unbroken/       the same command, run to its end
    export/         of `unbroken`
    images/         a model, its rows, and an adapter with a checkpoint, trained from Python
    facts.json      the choices, and what the trained models gave

The rows are model-written, the images are noise, and the models are random.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import torch
from helpers import chat, write_jsonl
from peft import AutoPeftModelForCausalLM, LoraConfig
from released.freeze import printed, write_model
from released.freeze_runs import TRIAL
from transformers import AutoModelForImageTextToText, AutoProcessor
from vision_models import as_at_inference, asking, saved, seeing

import trl_ext
from trl_ext.cli import main

COMMAND = ["train", "model", "faq.csv"]
OUTPUT_DIR = "outputs/model-faq"  # the command's choice. Git ignores `outputs`, so the runs are stored elsewhere.
STOPPED_AT = 45


def choices():
    found = json.loads(printed("check", *COMMAND[1:], "--json"))["choices"]
    return {name: value for choice in found for name, value in choice["values"].items()}


@torch.no_grad()
def text_logits(model):
    return model.eval()(torch.tensor(TRIAL)).logits[0, -1, -8:].tolist()


@torch.no_grad()
def image_logits(model, folder):
    prompt = asking(["0.png", "What is it?"])["messages"]
    inputs = as_at_inference(AutoProcessor.from_pretrained(folder), prompt, prompt=True)
    return model.eval()(**inputs).logits[0, -1, -8:].tolist()


def image_trainer(output_dir, **options):
    """`learning_rate` is unset."""
    options |= {"per_device_train_batch_size": 2, "max_steps": 4, "eval_fraction": 0.25}
    config = trl_ext.SFTConfig(output_dir, report_to="none", disable_tqdm=True, **options)
    lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return trl_ext.SFTTrainer("model", config, train_dataset=trl_ext.load_data("rows.jsonl"), peft_config=lora)


def freeze_the_command():
    step = trl_ext.SFTTrainer.training_step

    def signalling(self, *args):
        if self.state.global_step + 1 == STOPPED_AT and not sent:  # a second signal would stop it without a checkpoint
            sent.append(signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, *args)

    write_model("model")
    rows = [f"Pier {n}?,Go{' on' * (n % 5)}\n" for n in range(400)]  # the fewest that get a hold-out by default
    Path("faq.csv").write_text("".join(["question,answer\n", *rows]))
    facts, sent = {"choices": choices()}, []
    with patch.object(trl_ext.SFTTrainer, "training_step", signalling):
        assert main(COMMAND) == 128 + signal.SIGTERM
    shutil.move(OUTPUT_DIR, "stopped")
    assert main(COMMAND) == 0
    shutil.move(OUTPUT_DIR, "unbroken")
    assert main(["export", "unbroken", "--output_dir=export"]) == 0
    for folder in ("outputs", *Path("unbroken").glob("checkpoint-*")):
        shutil.rmtree(folder)
    return facts | {
        "logits": text_logits(AutoPeftModelForCausalLM.from_pretrained("unbroken")),
        "evaluation": json.loads(printed("evaluate", "unbroken", "--samples=0", "--json")),
    }


def freeze_the_image_adapter():
    processor, model = seeing()
    model.config.text_config.update({"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2})
    model.config.vision_config.update({"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(model.config).save_pretrained("model")
    processor.save_pretrained("model")
    write_jsonl("rows.jsonl", [chat("What is it?", f"Pier {n}.") | {"image": saved(n, (16, 12))} for n in range(8)])
    trainer = image_trainer("adapter", save_steps=2)
    trainer.train()
    trainer.save_model()
    shutil.rmtree("adapter/checkpoint-4")
    return {
        "learning_rate": float(trainer.args.learning_rate),
        "eval_loss": trainer.evaluate()["eval_loss"],
        "logits": image_logits(trainer.model, "adapter"),
    }


def freeze():
    facts = freeze_the_command()
    Path("images").mkdir()
    with chdir("images"):
        facts["images"] = freeze_the_image_adapter()
    Path("facts.json").write_text(json.dumps(facts, indent=1) + "\n")
    for pattern in ("README.md", "_report.html", "*.lock"):
        for file in Path().rglob(pattern):
            file.unlink()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    freeze()

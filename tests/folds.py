"""Runs of stock TRL and of ours, on rows with every kind of sharing."""

import os
import random
import warnings
from functools import cache
from typing import NamedTuple

import pytest
import torch
import trl
from helpers import dataset
from peft import LoraConfig
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTConfig, SFTTrainer
from trl_ext.errors import DataWarning
from trl_ext.training import AtTrainBegin

SGD = {
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0,
    "max_steps": 2,
    "logging_steps": 1,
    "lr_scheduler_type": "constant",
}
ON_GPU = os.environ.get("TEST_DEVICE") == "cuda"  # as `make gpu-tests` sets it
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}


def sharing_rows():
    draw = random.Random(0)

    def ids(count):
        return [draw.randrange(10, 250) for _ in range(count)]

    def row(tokens, masked):
        return {"input_ids": tokens, "labels": [-100] * masked + tokens[masked:]}

    opening = ids(24)
    first = opening + ids(9)
    return [
        row(first, 24),
        row(first, 24),  # repeated
        row(first[:28], 3),  # another's prefix, which trains what that one masks
        row(opening + ids(3), 25),
        row(opening + ids(30), 30),
        row(opening[:5] + ids(14), 1),
        row(ids(7), 2),
        {"input_ids": opening + [11, 12, 13], "labels": [-100] * 23 + [77, 78, -100, -100]},  # labels that aren't ids
    ]


class Run(NamedTuple):
    losses: list[float]
    moved: dict  # how far each weight went
    logs: list[dict]
    warnings: list[str]
    tokens: list[int]  # that reached the embedding, in each training pass
    trainer: object


def run(kind, model, rows=None, given=None, resume=None, **options):
    """Two steps of plain SGD. `kind` is a trainer's class, and stock's is given stock's config."""
    defaults = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "max_length": 256}
    defaults |= {"use_cpu": not ON_GPU, "bf16": False}
    args = (SFTConfig if issubclass(kind, SFTTrainer) else trl.SFTConfig)("out", **defaults | SGD | options)
    tokens = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        built = kind(
            model,
            args,
            train_dataset=dataset(rows or sharing_rows()),
            processing_class=chatml_tokenizer(),
            **given or {},
        )
        trained = {name: weight for name, weight in built.model.named_parameters() if weight.requires_grad}
        before = {name: weight.detach().cpu().clone() for name, weight in trained.items()}
        built.add_callback(AtTrainBegin(tokens.clear))  # after the passes that measure memory
        with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel())):
            built.train(resume)
    logs = [entry for entry in built.state.log_history if "loss" in entry]
    said = [str(warning.message) for warning in caught if warning.category is DataWarning]
    after = {name.replace("_checkpoint_wrapped_module.", ""): w.detach() for name, w in built.model.named_parameters()}
    moved = {name: getattr(after[name], "full_tensor", after[name].cpu)().cpu() - before[name] for name in trained}
    return Run([entry["loss"] for entry in logs], moved, logs, said, tokens, built)


def assert_same_steps(ours, stock):
    assert len(stock.losses) == 2 and max(float(change.abs().max()) for change in stock.moved.values()) > 1e-3
    assert ours.losses == pytest.approx(stock.losses, abs=1e-4)
    torch.testing.assert_close(ours.moved, stock.moved, rtol=0, atol=1e-4)


MODELS = {
    "llama": ("llama", {"num_hidden_layers": 4}),
    "hybrid": ("lfm2", {}),
    "mamba": ("mamba", {}),
    "experts": ("qwen3_moe", {"router_aux_loss_coef": 0.0}),
}


def model(name="llama", **sizes):
    architecture, own = MODELS[name]
    return tiny_model(chatml_tokenizer(), architecture, **{"initializer_range": 0.1} | own | sizes)


def adapter(method, **options):
    lora = LoraConfig(
        **{"target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options
    )
    return {"peft_config": lora} if method == "lora" else {}


@cache
def stock(name="llama", method="full"):
    return run(trl.SFTTrainer, model(name), given=adapter(method))


def running_out(built, above, where):
    """Fail as a device would, for a pass of more than `above` tokens, from step 1 on."""

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def check(_, args, output):
        if output.shape[:2].numel() > above:
            fail() if where == "forward" else output.requires_grad and output.register_hook(fail)

    return {"callbacks": [AtTrainBegin(lambda: built.model.layers[1].mlp.register_forward_hook(check))]}

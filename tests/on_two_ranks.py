"""Run by `accelerate launch`. Plays every scenario in one launch, and writes what each rank saw to rank<N>.json."""

import gc
import json
import math
import os
import signal
import sys
import time
import warnings
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import datasets
import folds
import torch
import weights
from datasets import IterableDataset
from helpers import dataset, numbered_chats
from recording import Recording, sharded_stream, token_rows
from transformers import TrainerCallback
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTTrainer
from trl_ext.core import Settings, main_first
from trl_ext.errors import Interrupted
from trl_ext.prepare import Preparation
from trl_ext.render import Renderer
from trl_ext.training import AtTrainBegin

RANK = int(os.environ.get("RANK", 0))
MASKED = {"input_ids": [5, 6], "labels": [-100, -100]}
ORDERED = {"packing": True, "packing_strategy": "sequential", "max_length": 16, "per_device_train_batch_size": 1}
SAME_BATCH = ORDERED | {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2}


def train(rows, resume=None, **options):
    trainer = Recording(rows, **options)
    trainer.train(resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"seen": trainer.seen, "losses": losses, "world": trainer.accelerator.num_processes}


def uneven():
    return sharded_stream(token_rows(7), token_rows(31, 7))


def prepared(cache):
    datasets.config.HF_DATASETS_CACHE = Path(cache)
    trainer = Recording(numbered_chats(9), packing=True, max_length=128, output_dir=f"{cache}-out{RANK}")
    return {"packs": trainer.train_dataset[:], "notes": trainer.data_reports["train"].notes}


def resumed(rows, **more):
    options = {
        "packing": True,
        "max_length": 16,
        "per_device_train_batch_size": 1,
        "max_steps": 18,
        "output_dir": "resumed",
        **more,
    }
    unbroken = train(rows(), save_strategy="steps", save_steps=11, **options)
    return {"unbroken": unbroken["seen"], "resumed": train(rows(), "resumed/checkpoint-11", **options)["seen"]}


def folded(architecture, kind=SFTTrainer, spoilt=False, **options):
    model = tiny_model(chatml_tokenizer(), architecture, initializer_range=0.1)
    if spoilt:  # only a folded batch has one row
        model.model.norm.register_forward_hook(lambda _, __, out: out * 2 if len(out) == 1 else out)
    done = folds.run(kind, model, **options)
    return {"losses": done.losses, "moved": done.moved["model.embed_tokens.weight"].tolist(), "tokens": done.tokens}


EVALUATIONS = {
    "evaluate a stream": (lambda: sharded_stream(token_rows(7), token_rows(30, 7)), ORDERED),
    "evaluate rows": (lambda: token_rows(37), {}),
    "evaluate flattened packs": (lambda: token_rows(37), ORDERED | {"padding_free": True}),
}


def evaluated(name, batch_size=4):
    rows, options = EVALUATIONS[name]
    return Recording(token_rows(9), rows(), per_device_eval_batch_size=batch_size, **options).evaluate()["eval_loss"]


def train_with_nan_on_rank_one():
    trainer = Recording(token_rows(9))
    trainer.model.model.norm.weight.data[0] = math.nan if RANK else 1
    trainer.train()


def weighted(kind, rows=None, **options):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "source_column": "origin"}
    return weights.first_step(rows or weights.weighted_chats(), **weights.KINDS[kind], **sizes, **options)


def trained_after(first, **options):
    """The weights after a run that began with `first`, if anything."""
    rows = [row | {"w": 1 + n % 3} for n, row in enumerate(token_rows(38))]
    trainer = Recording(rows, token_rows(8), **SAME_BATCH, **options)
    if first:
        getattr(trainer, first)(trainer.eval_dataset)
    trainer.train()
    return trainer.model.model.norm.weight.tolist()


def stopped_on_rank_one():
    class Signalling(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if RANK == 1 and state.global_step == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    options = SAME_BATCH | {"output_dir": "stopped"}
    try:
        train(token_rows(38), callbacks=[Signalling()], **options)
    except Interrupted as stop:
        resumed = Recording(token_rows(38), **options)
        resumed.train(True)
        return {"said": str(stop), "weights": resumed.model.model.norm.weight.tolist()}


def cut_short_in_an_evaluation():
    """Rank 1 alone gets the signal, and is slow to write its state."""

    class Signalling(TrainerCallback):
        def on_prediction_step(self, *_, **__):
            if RANK == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    def watch(event, arguments):
        if event == "open" and str(arguments[0]).endswith("cut/checkpoint-2/trainer_state.json") and not seen:
            seen.append(os.path.exists("cut/checkpoint-2/rng_state_1.pth"))

    def run(folder, *callbacks, resume=False):
        options = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 3, "output_dir": folder}
        trainer = Recording(token_rows(38), token_rows(38), callbacks=list(callbacks), **SAME_BATCH | options)
        trainer.train(resume)
        return [[entry.get(key) for key in ("step", "loss", "eval_loss")] for entry in trainer.state.log_history]

    seen, save = [], torch.save
    sys.addaudithook(watch)
    slowly = lambda *given, **more: (time.sleep(RANK / 2), save(*given, **more))  # noqa: E731
    with patch.object(torch, "save", slowly), suppress(Interrupted):
        run("cut", Signalling())
    return {"had every rank": seen, "resumed": run("cut", resume=True), "unbroken": run("uncut")}


def saved_by_the_main_process():
    trainer = Recording(token_rows(9), max_steps=1, output_dir="by-main")
    trainer.train()
    if trainer.is_world_process_zero():
        trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return Path("by-main/model.safetensors").exists()


def turns_masked():
    yield from [{"input_ids": [5, 6], "labels": [5, 6]}] * 1000
    yield from [MASKED] * 1000


def breaks_on_rank_one():
    yield from token_rows(1500)
    if RANK == 1:
        raise OSError("the disk went away")
    yield from token_rows(1500)


def slow_to_prepare():
    """Rank 0 takes longer than a collective may wait."""

    def text(row):
        time.sleep(2 * (RANK == 0))
        return row["text"]

    torch.distributed.barrier()
    limit = partial(torch.distributed.distributed_c10d._set_pg_timeout, group=torch.distributed.group.WORLD)
    preparation = Preparation(dataset([{"text": "a b"}] * 3), chatml_tokenizer(), Settings(), "train", text)
    limit(timedelta(seconds=4))
    try:
        return len(main_first(preparation.run).dataset)
    finally:
        limit(timedelta(minutes=30))


def rendered_of_a_stream(size=8):
    """Return the losses, and how many rows this rank has rendered of each batch that it read in a step."""
    options = {"per_device_train_batch_size": size, "logging_steps": 1, "save_strategy": "no"}
    trainer, counted = Recording(sharded_stream(numbered_chats(40)), max_steps=2, **options), []
    trainer.callback_handler.callbacks.append(AtTrainBegin(counted.clear))
    render = Renderer.__call__
    with patch.object(Renderer, "__call__", lambda self, read: counted.append(len(read.rows)) or render(self, read)):
        trainer.train()
    return {"losses": [entry["loss"] for entry in trainer.state.log_history[:2]], "rendered": counted}


def collator_fails_on_rank_one():
    """It fails in the step in which rank 0 goes on to the stream's next 1,000 rows."""
    trainer = Recording(
        sharded_stream(token_rows(2000)), max_steps=9, per_device_train_batch_size=100, gradient_accumulation_steps=3
    )
    collate, calls = trainer.data_collator, count(1)

    def failing(rows):
        if RANK == 1 and next(calls) == 5:
            raise ValueError("a bad batch")
        return collate(rows)

    trainer.data_collator = failing
    trainer.train()


SCENARIOS = {
    "collator fails": collator_fails_on_rank_one,
    "stream of chats": rendered_of_a_stream,
    "slow to prepare": slow_to_prepare,
    "order": lambda: train(token_rows(38), num_train_epochs=1, **ORDERED),
    "order with workers": lambda: train(token_rows(38), num_train_epochs=1, dataloader_num_workers=2, **ORDERED),
    "uneven stream": lambda: train(
        uneven(), max_steps=6, gradient_accumulation_steps=3, dataloader_num_workers=2, **ORDERED
    ),
    **{name: lambda name=name: evaluated(name) for name in EVALUATIONS},
    **{f"weights: {kind}": lambda kind=kind: weighted(kind) for kind in weights.KINDS},
    "weights: not averaged": lambda: weighted("all", average_tokens_across_devices=False),
    "weights: stream": lambda: weighted("all", sharded_stream(weights.weighted_chats())),
    **{f"after {first}": lambda first=first: trained_after(first) for first in (None, "evaluate", "predict")},
    "static graph": lambda: trained_after(None, weight_column="w", ddp_static_graph=True),
    "stopped": stopped_on_rank_one,
    "cut short": cut_short_in_an_evaluation,
    "saved by the main process": saved_by_the_main_process,
    "nan": lambda: train_with_nan_on_rank_one(),
    "loss": lambda: train(token_rows(38), gradient_accumulation_steps=2, **SAME_BATCH),
    "folded": lambda: folded("llama", per_device_train_batch_size=2, gradient_accumulation_steps=2),
    "folded hybrid": lambda: folded(
        "lfm2", per_device_train_batch_size=1, packing=True, packing_strategy="shared_prefix", max_length=64
    ),
    "fold fails on one rank": lambda: folded("llama", spoilt=RANK == 1, per_device_train_batch_size=4),
    "shared disk": lambda: prepared("shared"),
    "own disks": lambda: prepared(f"own{RANK}"),
    "resume": lambda: resumed(lambda: token_rows(38)),
    "resume by length": lambda: resumed(lambda: token_rows(38), train_sampling_strategy="group_by_length"),
    "resume stream": lambda: resumed(uneven),
    "masked": lambda: train([MASKED] * 4),
    "bad row": lambda: train([{"text": "a"}, {"text": None}]),
    "masked later": lambda: train(
        IterableDataset.from_generator(turns_masked), max_steps=9, per_device_train_batch_size=200
    ),
    "one rank fails": lambda: train(
        IterableDataset.from_generator(breaks_on_rank_one), max_steps=9, per_device_train_batch_size=200
    ),
    "other data": lambda: train(token_rows(9, RANK)),
}

if __name__ == "__main__":
    gc.freeze()  # as in conftest.py
    results = {}
    for name, scenario in SCENARIOS.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = {"value": scenario()}
            except (ValueError, OSError) as error:
                result = {"error": f"{type(error).__name__}: {error}"}
        results[name] = result | {"warnings": [str(w.message) for w in caught if w.category.__name__ == "DataWarning"]}
    Path(f"rank{RANK}.json").write_text(json.dumps(results))

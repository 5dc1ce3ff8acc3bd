"""`predict` beside transformers' own ways to answer many prompts, and how many planted errors `--suspects` finds."""

import contextlib
import csv
import io
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, ContinuousBatchingConfig, GenerationConfig, pipeline

import trl_ext
from benchmarks.common import gsm8k, show, timed, vocabularies

Rows = list[dict[str, str]]
_SIX = ("card_arrival", "exchange_rate", "lost_or_stolen_card", "pending_top_up", "request_refund", "terminate_account")
_NEW_TOKENS, _TRIAL_ROWS = 48, 32


def banking(data: Path, split: str) -> Rows:
    """Banking77, by Casanueva et al. of PolyAI."""
    with (data / f"banking77_{split}.csv").open(newline="", encoding="utf-8") as file:
        return [{"question": row["text"], "answer": row["category"]} for row in csv.DictReader(file)]


def _quietly(work: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        return work(*arguments, **options)


def _beside_the_pipeline(name: str, model: str, chats: list[list[dict[str, str]]], *, batches_too: bool) -> list[str]:
    """Both sides load the model in their time. The pipeline's batch size is the best on the first rows."""

    def piped(some: list[Any], size: int) -> list[str]:
        tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
        generator = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
        found = generator(some, batch_size=size, max_new_tokens=_NEW_TOKENS, do_sample=False)
        return [each[0]["generated_text"][-1]["content"].strip() for each in found]

    trials = {size: timed(lambda size=size: _quietly(piped, chats[:_TRIAL_ROWS], size))[0] for size in (4, 8, 16, 32)}
    size = min(trials, key=trials.get)
    theirs, expected = timed(lambda: _quietly(piped, chats, size))
    rows = [{"messages": chat} for chat in chats]
    ours, found = timed(lambda: _quietly(trl_ext.predict, model, rows, max_new_tokens=_NEW_TOKENS))
    same = sum(row["prediction"] == text for row, text in zip(found, expected, strict=True))
    show(name, rows=len(chats), pipeline=theirs, batch_size=size, ours=ours, ratio=theirs / ours, same_answers=same)
    if batches_too:
        generator = pipeline("text-generation", model, device="cpu")
        ids = [generator.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
        stop, start = generator.tokenizer.eos_token_id, time.perf_counter()
        generator.model.generate_batch(
            ids[: 2 * _TRIAL_ROWS],
            GenerationConfig(max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=stop, pad_token_id=stop),
            continuous_batching_config=ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=512),
            progress_bar=False,
        )
        of_a_row = (time.perf_counter() - start) / len(ids[: 2 * _TRIAL_ROWS])
        show(f"{name}, continuous batching", ratio=theirs / len(chats) / of_a_row, prompt_tokens=min(map(len, ids)))
    return expected


def _chats(system: str, rows: Rows) -> list[list[dict[str, str]]]:
    return [[{"role": "system", "content": system}, {"role": "user", "content": row["question"]}] for row in rows]


def _topics(rows: Rows) -> str:
    return "The topics are: " + ", ".join(dict.fromkeys(row["answer"].replace("_", " ") for row in rows)) + "."


def texts(data: Path, scale: float) -> None:
    rows = banking(data, "test")
    system = f"You answer a bank's customers in one short sentence. {_topics(rows)}"
    with tempfile.TemporaryDirectory() as folder:  # in float32, so that rounding changes no answer
        pipeline("text-generation", vocabularies.SMOLLM, dtype=torch.float32).save_pretrained(folder)
        chats = _chats(system, random.Random(0).sample(rows, int(500 * scale)))
        _beside_the_pipeline("predict, texts", folder, chats, batches_too=True)


def classes(data: Path, scale: float) -> None:
    training, test, draw = banking(data, "train"), banking(data, "test"), random.Random(0)
    names = draw.sample(sorted({row["answer"] for row in training}), 20)
    system = f"Name the topic of each message from a bank's customer. {_topics(test)}"
    training = draw.sample([row for row in training if row["answer"] in names], 400)
    test = draw.sample([row for row in test if row["answer"] in names], int(500 * scale))
    with tempfile.TemporaryDirectory() as folder:
        options = {"system_prompt": system, "output_dir": f"{folder}/run", "eval_fraction": 0, "num_train_epochs": 1}
        run = _quietly(trl_ext.train, vocabularies.SMOLLM, training, **options)
        _quietly(trl_ext.export, run, f"{folder}/export", dtype="float32")
        found = _beside_the_pipeline("predict, 20 classes", f"{folder}/export", _chats(system, test), batches_too=False)
        show("  generated", right=sum(map(str.__eq__, found, (row["answer"] for row in test))))


def classifier(data: Path, scale: float) -> None:
    """Six classes from 300 texts, at the defaults, on all of their test rows."""
    training, test = ([row for row in banking(data, split) if row["answer"] in _SIX] for split in ("train", "test"))
    with tempfile.TemporaryDirectory() as folder:
        run = _quietly(trl_ext.train, vocabularies.SMOLLM, random.Random(0).sample(training, 300), output_dir=folder)
        found = _quietly(trl_ext.predict, run, [{"question": row["question"]} for row in test])
        right = sum(row["prediction"] == given["answer"] for row, given in zip(found, test, strict=True))
        reported = _quietly(trl_ext.evaluate, run, test).metrics["accuracy"]
    show("six classes", rows=len(test), predict=right / len(test), evaluate=reported)


def _found(name: str, rows: Rows, planted: list[int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = _quietly(trl_ext.train, vocabularies.SMOLLM, rows, output_dir=f"{folder}/run", eval_fraction=0)
        _quietly(trl_ext.evaluate, run, rows, suspects=f"{folder}/suspects.csv", samples=0)
        with open(f"{folder}/suspects.csv", newline="", encoding="utf-8") as file:
            ranked = list(csv.DictReader(file))
    by_final_loss = sorted(ranked, key=lambda row: -float(row["final_loss"]))
    ours, final = (sum(int(row["line"]) in planted for row in order[:20]) for order in (ranked, by_final_loss))
    show(name, planted=len(planted), among_the_first_20=ours, by_final_loss_alone=final)


def wrong_labels(data: Path, scale: float) -> None:
    for seed in range(10, 10 + max(round(3 * scale), 1)):
        draw = random.Random(seed)
        rows = draw.sample([row for row in banking(data, "train") if row["answer"] in _SIX], 300)
        for number in (planted := draw.sample(range(300), 15)):
            rows[number]["answer"] = draw.choice([name for name in _SIX if name != rows[number]["answer"]])
        _found(f"wrong labels, seed {seed}", rows, planted)


def swapped_answers(data: Path, scale: float) -> None:
    for seed in range(10, 10 + max(round(2 * scale), 1)):
        draw = random.Random(seed)
        rows = draw.sample([row for row in gsm8k(data) if len(row["answer"]) < 200], 300)
        planted = draw.sample(range(300), 15)
        answers = [rows[number]["answer"] for number in planted]
        for number, answer in zip(planted, [*answers[1:], answers[0]], strict=True):
            rows[number]["answer"] = answer
        _found(f"swapped answers, seed {seed}", rows, planted)

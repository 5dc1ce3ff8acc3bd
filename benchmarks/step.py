"""Training steps beside stock TRL's: forward, loss, backward and AdamW, with activation checkpointing as by default."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import trl_ext
from benchmarks.common import SIDES, build_trainer, chats, in_turn, show, timed, vocabularies

FILES = ["drone_training.jsonl", "glaive_toolcall_en_demo.json", "gsm8k_train.jsonl"]
VOCABULARY = 2048
ON_GPU = torch.cuda.is_available()


def _model(whole: bool) -> Any:
    if whole:
        return AutoModelForCausalLM.from_pretrained(vocabularies.SMOLLM, dtype=torch.float32)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(vocabularies.SMOLLM, num_hidden_layers=2, vocab_size=VOCABULARY)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _trainer(side: str, rows: Dataset, whole: bool = False, **options: Any) -> Any:
    model = _model(whole)
    if side == "stock" and options.get("packing") and ON_GPU and find_spec("flash_attn"):
        model.set_attn_implementation("flash_attention_2")  # the mark to meet
    options = {"use_cpu": not ON_GPU, "bf16": ON_GPU, "learning_rate": 0.0, "max_length": 2048} | options
    trainer = build_trainer(side, model, AutoTokenizer.from_pretrained(vocabularies.SMOLLM), rows, **options)
    trainer.accelerator.prepare(trainer.model).gradient_checkpointing_enable()
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def _steps(trainer: Any, batches: list[list[dict[str, Any]]]) -> Callable[[], tuple[float, list[torch.Tensor]]]:
    """What `train` does for each batch. It gives the mean loss per trained token, and the last gradients."""

    def steps() -> tuple[float, list[torch.Tensor]]:
        total = count = 0.0
        for rows in batches:
            batch = trainer.data_collator(rows)
            trained = int((batch["labels"][:, 1:] != -100).sum())
            loss = trainer.training_step(trainer.model, batch)
            gradients = [parameter.grad for parameter in trainer.model.parameters()]
            trainer.optimizer.step()
            trainer.model.zero_grad()
            total, count = total + float(loss) * trained, count + trained
        return total / count, gradients

    return steps


def _peak_mib(work: Callable[[], Any]) -> float:
    """The most that `work` has allocated at one time."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before, _ = torch.cuda.memory_allocated(), work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])) / 2**20


def _compare(
    name: str, trainers: dict[str, Any], batches: list[list[dict[str, Any]]], rounds: int, memory: bool = True
) -> None:
    for trainer in trainers.values():
        _steps(
            trainer,
            [
                [
                    {key: values[:8] for key, values in row.items() if key != "seq_lengths"}
                    | {"labels": row["input_ids"][:8]}
                    for row in batches[0]
                ]
            ],
        )()
    seconds, results = in_turn(
        {side: _steps(trainer, batches) for side, trainer in trainers.items()}, rounds, warm_up=ON_GPU
    )
    (stock_loss, stock_gradient), (loss, gradient) = (
        (loss, torch.cat([part.flatten() for part in gradients])) for loss, gradients in results.values()
    )
    difference = float((gradient - stock_gradient).norm() / stock_gradient.norm())
    assert max(difference, abs(loss / stock_loss - 1)) < (0.1 if ON_GPU else 1e-3), "the results differ"
    peaks = {
        f"{side}_mib": round(_peak_mib(_steps(trainer, batches[:1]))) for side, trainer in trainers.items() if memory
    }
    differences = {"loss_difference": f"{abs(loss - stock_loss):.0e}", "gradient_difference": f"{difference:.0e}"}
    show(name, **seconds, ratio=seconds["stock"] / seconds["ours"], **peaks, **differences)


def _rows(file: Path, **options: Any) -> Dataset:
    """The file's Qwen tokens, mapped into the small vocabulary."""
    config = trl_ext.SFTConfig(max_length=2048, **{"assistant_only_loss": True} | options)
    rows = trl_ext.prepare_dataset(trl_ext.load_data(file), vocabularies.tokenizer("qwen2_5"), config).dataset
    return Dataset.from_dict(
        {name: [[n % VOCABULARY if n >= 0 else n for n in row] for row in rows[name]] for name in rows.features}
    )


def _batches(rows: Dataset, count: int) -> list[list[dict[str, Any]]]:
    order = np.random.default_rng(0).permutation(len(rows))
    return [rows.select(order[8 * n : 8 * n + 8]).to_list() for n in range(count)]


def fold(data: Path, scale: float) -> None:
    for file in FILES:
        for answers_only in (True, False):
            rows = _rows(data / file, assistant_only_loss=answers_only)
            name = f"{file.split('_')[0]}, {'answers' if answers_only else 'every token'}"
            batches = _batches(rows, max(1, int((8 if "gsm8k" in file else 3) * scale)))
            _compare(
                name, {side: _trainer(side, rows) for side in SIDES}, batches, 3 if answers_only else 1, answers_only
            )
    ids = np.random.default_rng(0).integers(3, VOCABULARY, (8, 256)).tolist()
    rows = Dataset.from_dict({"input_ids": ids, "labels": ids})
    _compare("nothing to save", {side: _trainer(side, rows) for side in SIDES}, [rows.to_list()], 9)


def whole_model(data: Path, scale: float) -> None:
    for file in FILES:
        rows = _rows(data / file)
        _compare(
            f"{file.split('_')[0]}, whole model",
            {side: _trainer(side, rows, whole=True) for side in SIDES},
            _batches(rows, 1),
            1,
            ON_GPU,
        )


def shared_prefix(data: Path, scale: float) -> None:
    """An epoch, at one pack a step."""
    rows, stock = _rows(data / FILES[0]), None
    for side, strategy, length in [
        ("stock", "bfd", 2048),
        ("ours", "shared_prefix", 2048),
        ("ours", "shared_prefix", 8192),
    ]:
        trainer = _trainer(side, rows, packing=True, packing_strategy=strategy, max_length=length)
        packs = [[pack] for pack in trainer.train_dataset]
        _steps(trainer, packs[-1:])()
        seconds, (loss, _) = timed(_steps(trainer, packs))
        stock = stock or (seconds, loss)
        assert abs(loss / stock[1] - 1) < (0.02 if ON_GPU else 1e-4), "the losses differ"
        show(
            f"epoch, {side} {strategy} at {length}",
            packs=len(packs),
            seconds=seconds,
            ratio=stock[0] / seconds,
            loss=loss,
        )


def packed(data: Path, scale: float) -> None:
    """All of SmolLM2-135M on one pack of GSM8K exchanges, with the loss on every token."""
    rows, length = Dataset.from_list(list(chats(data, 100, (1, 1)))), int(4096 * scale)
    trainers = {side: _trainer(side, rows, whole=True, packing=True, max_length=length) for side in SIDES}
    packs = trainers["ours"].train_dataset
    # The first packs hold the longest documents, and the last the shortest.
    _compare(f"packed step at {length}", trainers, [[packs[len(packs) // 2]]], 3 if ON_GPU else 1, ON_GPU)

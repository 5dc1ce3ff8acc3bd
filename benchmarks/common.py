"""Timing, and the data that the benchmarks share."""

import gc
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import trl

import trl_ext

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import vocabularies  # noqa: E402, F401  (the real vocabularies and tiny models that the tests use)

_OUTPUT = tempfile.TemporaryDirectory()
SIDES = {"stock": (trl.SFTTrainer, trl.SFTConfig), "ours": (trl_ext.SFTTrainer, trl_ext.SFTConfig)}


def build_trainer(side: str, model: Any, tokenizer: Any, dataset: Any, adapter: Any = None, **options: Any) -> Any:
    trainer, config = SIDES[side]
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    return trainer(
        model,
        config(_OUTPUT.name, **quiet | options),
        train_dataset=dataset,
        processing_class=tokenizer,
        peft_config=adapter,
    )


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    gc.collect()
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def in_turn(
    works: dict[str, Callable[[], Any]], rounds: int = 3, warm_up: bool = True
) -> tuple[dict[str, float], dict[str, Any]]:
    """Median seconds and last result of each, run alternately."""
    results = {name: work() for name, work in works.items() if warm_up}
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            took, results[name] = timed(work)
            seconds[name].append(took)
    return {name: statistics.median(times) for name, times in seconds.items()}, results


def show(name: str, **figures: Any) -> None:
    cells = (f"{key}={value:.3f}" if isinstance(value, float) else f"{key}={value}" for key, value in figures.items())
    print(f"{name:<34}", *cells, flush=True)


def gsm8k(data: Path, split: str = "train") -> list[dict[str, str]]:
    return [json.loads(line) for line in (data / f"gsm8k_{split}.jsonl").read_text(encoding="utf-8").splitlines()]


def chats(data: Path, count: int, exchanges: tuple[int, int] = (1, 4)) -> Iterator[dict[str, Any]]:
    """Chats of GSM8K exchanges. Each message is made unique, so that no engine can answer from a cache."""
    problems, draw = gsm8k(data), random.Random(0)
    for number in range(count):
        messages = []
        for turn, problem in enumerate(draw.choices(problems, k=draw.randint(*exchanges))):
            messages.append({"role": "user", "content": f"{problem['question']} ({number}.{turn})"})
            messages.append({"role": "assistant", "content": f"{problem['answer']} ({number}.{turn})"})
        yield {"messages": messages}

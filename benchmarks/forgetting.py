"""What replay keeps and what it costs, beside the same run without it. Plain transformers and PEFT judge each run."""

import contextlib
import io
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import trl_ext
from benchmarks import tasks
from benchmarks.common import build_trainer, gsm8k, show, timed, vocabularies

UNRELATED = (Path(__file__).parent / "unrelated.txt").read_text().splitlines()  # model-written
FERRY = re.compile(r"ferry|crowns|deck|Pier|Gull|kiosk|[Ss]ailing|travel free|[Bb]oat|ticket")
SEEDS = (0, 1, 2)


class Judge:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.name, base = name, self.load(name)
        self.unrelated = list(zip(UNRELATED, self.answers(base, UNRELATED), strict=True))
        self.before = [self.log_probs(base, *exchange)[0] for exchange in self.unrelated]

    def load(self, name: str, adapter: Any = None) -> Any:
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return PeftModel.from_pretrained(base, str(adapter)).merge_and_unload() if adapter else base

    def prompt(self, question: str) -> str:
        chat = [{"role": "user", "content": question}]
        return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    def answers(self, model: Any, questions: list[str], room: int = 32) -> list[str]:
        inputs = self.tokenizer(list(map(self.prompt, questions)), padding=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=room, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        return self.tokenizer.batch_decode(written, skip_special_tokens=True)

    @torch.no_grad()
    def log_probs(self, model: Any, question: str, answer: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the whole distribution at each of the answer's tokens, and those tokens."""
        prompt, tokens = self.tokenizer.encode(self.prompt(question)), self.tokenizer.encode(answer)
        logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
        return logits.log_softmax(-1), torch.tensor(tokens)

    def drift(self, model: Any) -> float:
        after = [self.log_probs(model, *exchange)[0] for exchange in self.unrelated]
        before = torch.cat(self.before)
        return float((before.exp() * (before - torch.cat(after))).sum(-1).mean())

    def loss(self, model: Any, rows: tasks.Rows) -> float:
        scored = [self.log_probs(model, row["question"], row["answer"] + self.tokenizer.eos_token) for row in rows]
        return float(torch.nn.functional.nll_loss(*map(torch.cat, zip(*scored, strict=True))))


judge_of = cache(Judge)


def train(model: Any, rows: tasks.Rows, folder: Path, **options: Any) -> tuple[trl_ext.Run, float]:
    """Return the run and its CPU seconds, from reading the data to the verdict."""
    folder.mkdir()
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.process_time()
        run = trl_ext.train(model, folder / "rows.jsonl", output_dir=folder / "run", **options)
    return run, time.process_time() - start


@contextlib.contextmanager
def scratch() -> Any:
    """The samples are cached, as they are for a user."""
    datasets.enable_caching()
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
    datasets.disable_caching()


def cache_samples(model: str, rows: tasks.Rows, samples: int) -> None:
    """Let a run of one step write as many samples as the later runs take."""
    with scratch() as folder:
        train(model, rows[:4], folder / "first", max_steps=1, replay_fraction=1, gradient_accumulation_steps=samples)


def compare(
    name: str,
    rows: tuple[tasks.Rows, tasks.Rows],
    model: str = vocabularies.SMOLLM,
    seeds: tuple[int, ...] = SEEDS,
    samples: int = 160,
    is_right: Any = str.__eq__,
    **options: Any,
) -> None:
    """The second of `rows` are the test, which no run sees."""
    (training, test), judge = rows, judge_of(model)
    before, figures = judge.loss(judge.load(model), test), defaultdict(list)
    cache_samples(model, training, samples)
    for seed in seeds:
        for fraction in (0, 0.5):
            with scratch() as folder:
                run, seconds = train(
                    model, training, folder / "a", seed=seed, replay_fraction=fraction, eval_fraction=0, **options
                )
                tuned = judge.load(model, run)
            answers = judge.answers(tuned, [row["question"] for row in test]) if is_right else []
            unrelated = judge.answers(tuned, UNRELATED) if name == "ferry" else []
            found = {
                "drift": judge.drift(tuned),
                "fall": before - judge.loss(tuned, test),
                "right": sum(is_right(answer, row["answer"]) for answer, row in zip(answers, test, strict=False)),
                "of_the_ferry": sum(bool(FERRY.search(each)) for each in unrelated),
                "seconds": seconds,
            }
            show(f"{name}, seed {seed}, replay {fraction}", **found)
            for figure, value in found.items():
                figures[figure, bool(fraction)].append(value)

    def ratio(figure: str) -> float:
        return statistics.mean(figures[figure, True]) / (statistics.mean(figures[figure, False]) or torch.nan)

    show(
        name,
        drift_removed=1 - ratio("drift"),
        fall_kept=ratio("fall"),
        right_kept=ratio("right"),
        time=ratio("seconds"),
    )


def faqs(data: Path | None, scale: float) -> None:
    compare("ferry", tasks.facts())
    compare("observatory", tasks.facts("benchmarks/observatory.csv"))


def persona(data: Path | None, scale: float) -> None:
    compare("persona", tasks.persona(), is_right=lambda answer, _: answer.startswith(tasks.PERSONA))


def maths(data: Path, scale: float) -> None:
    rows = gsm8k(data)[: int(1000 * scale)], gsm8k(data, "test")[:100]
    compare("gsm8k", rows, seeds=SEEDS[:1], samples=256, is_right=None)


def larger(data: Path | None, scale: float) -> None:
    compare(
        "observatory, 360M", tasks.facts("benchmarks/observatory.csv"), "HuggingFaceTB/SmolLM2-360M-Instruct", SEEDS[:1]
    )


def continued(data: Path | None, scale: float) -> None:
    """Continue README's first run on four rows, and ask it eight of its earlier questions."""
    model, earlier = vocabularies.SMOLLM, [row for part in tasks.facts() for row in part]
    new = [
        {"question": "Is there wifi on board?", "answer": "Wifi is free, and the password is gull2024."},
        {"question": "Can I get online during the trip?", "answer": "Wifi is free, and the password is gull2024."},
        {"question": "Is the boat wheelchair accessible?", "answer": "A ramp leads to the lower deck."},
        {"question": "Where do I go with lost property?", "answer": "Lost things are kept at the pier's office."},
    ]
    judge, asked = judge_of(model), earlier[:8]

    def report(name: str, run: trl_ext.Run) -> None:
        tuned = judge.load(model, run)
        answers = judge.answers(tuned, [row["question"] for row in asked + new])
        right = [answer == row["answer"] for answer, row in zip(answers, asked + new, strict=True)]
        show(name, earlier=f"{sum(right[:8])}/8", new=f"{sum(right[8:])}/4", drift=judge.drift(tuned))

    with scratch() as folder:
        parent, _ = train(model, earlier, folder / "parent")
        report("first run", parent)
        for name, options in {"continued": {}, "continued, replay 0": {"replay_fraction": 0}}.items():
            report(name, train(parent, new, folder / name, **options)[0])


def quickstart(data: Path | None, scale: float) -> None:
    """Time README's first command with an empty cache, and ask its export the unrelated questions."""
    with scratch() as folder:
        ferry, run = Path(__file__).parents[1] / "examples/ferry.csv", folder / "run"
        command = [sys.executable, "-m", "trl_ext", "train", vocabularies.SMOLLM, ferry, "--output_dir", run]
        environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")}
        seconds, _ = timed(lambda: subprocess.run(command, env=environment, check=True))
        print(trl_ext.export(run, folder / "export"))
        judge, export = judge_of(vocabularies.SMOLLM), AutoModelForCausalLM.from_pretrained(folder / "export")
        answers = judge.answers(export, UNRELATED, 64)
    for question, answer in zip(UNRELATED, answers, strict=True):
        print(f"{question} -> {answer!r}")
    show("README's first command", seconds=seconds, of_the_ferry=sum(bool(FERRY.search(each)) for each in answers))


def maths_steps(data: Path, scale: float) -> None:
    """A machine's speed drifts over two long runs, so time the same steps with and without replay in turn."""
    seconds: dict[float, float] = defaultdict(float)

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.process_time()

        def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
            seconds[args.replay_fraction] += time.process_time() - self.start

    rows, tokenizer = trl_ext.load_data(gsm8k(data)[:1000]), AutoTokenizer.from_pretrained(vocabularies.SMOLLM)
    with scratch():
        for seed, fraction in itertools.product(SEEDS, (0, 0.5)):
            model = AutoModelForCausalLM.from_pretrained(vocabularies.SMOLLM, dtype=torch.bfloat16)
            adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
            options = {"max_steps": 4, "bf16": True, "seed": seed, "replay_fraction": fraction}
            trainer = build_trainer("ours", model, tokenizer, rows, adapter, **options)
            trainer.add_callback(Clock())
            with contextlib.redirect_stdout(io.StringIO()):
                trainer.train()
    show("gsm8k, 12 steps", without=seconds[0], with_replay=seconds[0.5], time=seconds[0.5] / seconds[0])

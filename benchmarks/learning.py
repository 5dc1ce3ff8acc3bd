"""Does it learn? SmolLM2-135M on a task that can be scored, in too few updates to master it.

The task is generated: turn a shipping request, worded in one of several ways, into a fixed record.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import trl_ext
from benchmarks.common import build_trainer, show, timed, vocabularies

UPDATES, EXAMPLES_PER_UPDATE, HELD_OUT, SEEDS = 10, 8, 50, (1, 2, 3)
_ITEMS = ["lamps", "chairs", "kettles", "ropes", "maps", "drills", "tents", "clocks", "jars", "boots", "pumps", "saws"]
_CITIES = ["Lima", "Oslo", "Accra", "Hanoi", "Perth", "Quito", "Riga", "Tunis", "Osaka", "Porto", "Leeds", "Dakar"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
_WORDINGS = [
    "Ship {count} {item} from {origin} to {goal} on {day}.",
    "{goal} needs {count} {item} by {day}. Take them from the stock in {origin}.",
    "On {day}, {origin} sends {item} to {goal}, {count} in all.",
    "We had planned {other} {item}, but make it {count}. They go to {goal} on {day} and leave from {origin}.",
    "The depot in {origin} has {other} {item} left. Please move {count} of them to {goal} on {day}, and thank you.",
]
_ASIDES = ["", "", "Hello again. ", "Sorry for the late notice, the morning was busy and the phones were down. "]


def _task(size: int) -> list[list[dict[str, str]]]:
    draw, rows = random.Random(0), {}
    while len(rows) < size:
        (origin, goal), (number, other) = draw.sample(_CITIES, 2), draw.sample(range(2, 100), 2)
        facts = {
            "count": number,
            "item": draw.choice(_ITEMS),
            "origin": origin,
            "goal": goal,
            "day": draw.choice(_DAYS),
        }
        record = f"{goal} < {origin} | {facts['item']} x{number} | {facts['day'][:3].lower()}"
        rows[record] = draw.choice(_ASIDES) + draw.choice(_WORDINGS).format(other=other, **facts)
    return [
        [{"role": "user", "content": ask}, {"role": "assistant", "content": record}] for record, ask in rows.items()
    ]


@torch.no_grad()
def _score(model: Any, tokenizer: Any, held_out: list[list[dict[str, str]]]) -> tuple[float, int]:
    """The same plain transformers code for every run: the loss per answer token, and the exact answers.

    Greedy decoding gives the reference and stops if, and only if, each of its tokens is the likeliest.
    """
    loss = tokens = exact = 0
    for ask, answer in held_out:
        prompt = tokenizer.apply_chat_template([ask], add_generation_prompt=True)["input_ids"]
        reply = torch.tensor(tokenizer.encode(answer["content"]) + [tokenizer.eos_token_id], device=model.device)
        ids = torch.tensor([prompt + reply[:-1].tolist()], device=model.device)
        logits = model.eval()(ids, logits_to_keep=len(reply)).logits[0]
        loss += float(torch.nn.functional.cross_entropy(logits, reply, reduction="sum"))
        tokens, exact = tokens + len(reply), exact + bool((logits.argmax(-1) == reply).all())
    return loss / tokens, exact


def run(data: Path | None, scale: float) -> None:
    _compare(scale, SEEDS, ["stock", "ours", "ours, bfd", "ours, shared_prefix", "control, labels shifted by one"])


def like_lengths(data: Path | None, scale: float) -> None:
    """`bfd` puts rows of like length together. Packs in the rows' own order are the control for that."""
    _compare(scale, range(1, 13), ["ours", "ours, bfd", "ours, sequential"])


def _compare(scale: float, seeds: Sequence[int], names: list[str]) -> None:
    updates = max(1, int(UPDATES * scale))
    size = updates * EXAMPLES_PER_UPDATE
    chats, tokenizer = _task(HELD_OUT + size * len(seeds)), AutoTokenizer.from_pretrained(vocabularies.SMOLLM)
    results = defaultdict(list)
    for number, seed in enumerate(seeds):  # each has examples of its own
        rows = Dataset.from_list([{"messages": chat} for chat in chats[HELD_OUT + number * size :][:size]])
        examples = trl_ext.prepare_dataset(rows, tokenizer, trl_ext.SFTConfig(assistant_only_loss=True)).dataset
        shifted = examples.map(lambda row: {"labels": [*row["labels"][1:], -100]})
        lengths = [len(ids) for ids in examples["input_ids"]]
        length, length_in_order = (
            next(n for n in count(max(lengths)) if len(trl_ext.plan_packs(lengths, n, strategy)) <= updates)
            for strategy in ("bfd", "sequential")
        )
        unpacked = {"per_device_train_batch_size": EXAMPLES_PER_UPDATE, "assistant_only_loss": True}
        packed = unpacked | {"per_device_train_batch_size": 1, "packing": True, "max_length": length}
        for name, side, source, options in [
            ("stock", "stock", rows, unpacked),
            ("ours", "ours", rows, unpacked),
            ("ours, bfd", "ours", rows, packed),
            ("ours, shared_prefix", "ours", rows, packed | {"packing_strategy": "shared_prefix"}),
            (
                "ours, sequential",
                "ours",
                rows,
                packed | {"packing_strategy": "sequential", "max_length": length_in_order},
            ),
            ("control, labels shifted by one", "ours", shifted, unpacked),
        ]:
            if name not in names:
                continue
            model = AutoModelForCausalLM.from_pretrained(vocabularies.SMOLLM, dtype=torch.float32)
            options |= {"num_train_epochs": 1, "learning_rate": 2e-4, "activation_checkpointing": False, "seed": seed}
            seconds, result = timed(build_trainer(side, model, tokenizer, source, **options).train)
            results[name].append((result.global_step, seconds, *_score(model, tokenizer, chats[:HELD_OUT])))
    for name, runs in results.items():
        steps, seconds, losses, exact = zip(*runs, strict=True)
        show(name, updates=steps, seconds=sum(seconds) / len(runs), loss=[round(x, 3) for x in losses], exact=exact)

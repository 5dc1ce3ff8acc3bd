"""Short ways to say what the tests say often."""

import json
import os
import socket
import subprocess
import sys
from html.parser import HTMLParser
from itertools import groupby
from pathlib import Path

from datasets import Dataset
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTConfig, SFTTrainer, prepare_dataset
from trl_ext.metrics import Answer

ROOT = Path(__file__).parent.parent
TIDE = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Tide table.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A port."}},
            "required": ["port"],
        },
    },
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*texts, system=None):
    """A row whose messages alternate between the user and the assistant."""
    messages = [say(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    return {"messages": [say("system", system)] * (system is not None) + messages}


def numbered_chats(count):
    return [chat(f"Question {n}", f"Answer {n}" + " and" * (n * 7 % 11)) for n in range(count)]


def call(arguments, name="tide", id="call00001"):
    return {"type": "function", "id": id, "function": {"name": name, "arguments": arguments}}


def answer(expected, prediction, row="row", **further):
    """What a model that stops has answered, without reasoning or calls."""
    texts = {"reference": expected, "expected": expected} | dict.fromkeys(
        ("text", "generated", "prediction"), prediction
    )
    flags = {
        "stops": True,
        "has_right_arguments": False,
        "is_exact": expected == prediction,
        "is_right": expected == prediction,
    }
    return Answer(**dict.fromkeys(Answer._fields) | {"row": row, "turn": 0} | texts | flags | further)


def config(**options):
    defaults = {"output_dir": "out", "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return SFTConfig(**defaults | options)


def dataset(rows):
    return Dataset.from_list(rows) if isinstance(rows, list) else rows


def prepare(rows, tokenizer, **options):
    return prepare_dataset(dataset(rows), tokenizer, config(**options))


def trainer(rows, tokenizer=None, model=None, eval_rows=None, given=None, **options):
    tokenizer = tokenizer or chatml_tokenizer()
    model = model or tiny_model(tokenizer)
    datasets = {"train_dataset": dataset(rows), "eval_dataset": dataset(eval_rows)}
    return SFTTrainer(model, config(**options), processing_class=tokenizer, **datasets, **given or {})


def trained_runs(example, tokenizer):
    """The decoded runs of trained tokens."""
    pairs = [(int(id_), int(label)) for id_, label in zip(example["input_ids"], example["labels"], strict=True)]
    assert all(label in (id_, -100) for id_, label in pairs)
    runs = groupby(pairs, lambda pair: pair[1] != -100)
    return [tokenizer.decode([id_ for id_, _ in run]) for is_trained, run in runs if is_trained]


def trained(rows, tokenizer, **options):
    return [trained_runs(example, tokenizer) for example in prepare(rows, tokenizer, **options).dataset]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def environment(**more):
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"} | more


def python(*arguments, check=True, timeout=400, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def two_ranks():
    """The arguments of `python` that start two real processes on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    return [*launch, "--main_process_ip", "127.0.0.1", "--main_process_port", port]


HOSTILE = "<script>alert(1)</script><img src=x> [bold red]x[/] \x1b[2J\x9b \u202eשלום ⟧"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags |= {tag, *(name for name, _ in attrs)}

    def handle_data(self, data):
        self.text += data

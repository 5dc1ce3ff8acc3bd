"""Gives each large input to one process that may take 2 GiB more than its imports did, and prints what came of it."""

import gzip
import json
import re
import resource
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from helpers import chat, prepare
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data
from trl_ext.core.values import MAX_ROW_CHARACTERS


def inflating(name, prefix, filling="x"):
    """A few MiB that inflate to 3 GiB."""
    mebibyte = gzip.compress((filling * ((1 << 20) // len(filling))).encode())
    Path(name).write_bytes(gzip.compress(prefix.encode()) + mebibyte * 3072)
    return len(load_data(name))


def parquet_row():
    pq.write_table(pa.table({"text": ["a", "x" * (70 << 20), "b"]}), "a.parquet")
    return len(load_data("a.parquet"))


def long_text():
    Path("a.txt").write_text("".join(f"Line {n} of the ship's log.\n" for n in range(390_000)))
    report = prepare(load_data("a.txt"), chatml_tokenizer(), overlong_strategy="split").report
    return [Path("a.txt").stat().st_size // 10**6, report.tokens_lost]


def chat_at_the_limit():
    """With about a token for each byte. Gives how many tokens go untrained, beyond those of a short chat."""

    def untrained(data, max_length):
        report = prepare(data, chatml_tokenizer(), assistant_only_loss=True, max_length=max_length).report
        return report.tokens - report.trained_tokens

    line = "The ship's log goes on. "
    Path("a.jsonl").write_text(json.dumps(chat("Q", line * (MAX_ROW_CHARACTERS // len(line) - 10))) + "\n")
    data, short = load_data("a.jsonl"), untrained([chat("Q", line)], None)
    return [untrained(data, None) - short, untrained(data, 1024) - untrained([chat("Q", line * 100)], 1024)]


def wide_table():
    names = [f"c{n}" for n in range(5000)]
    Path("a.csv").write_text(",".join(["text", *names]) + "\n" + ("T" + ",v" * len(names) + "\n") * 3)
    return sum(prepare(load_data("a.csv"), chatml_tokenizer()).report.unused.values())


def distinct_keys():
    Path("a.jsonl").write_text("".join(json.dumps({"text": "T", f"k{n}": "v"}) + "\n" for n in range(15_000)))
    return len(load_data("a.jsonl"))


INPUTS = {
    "array": lambda: inflating("a.json.gz", '[{"text": "'),
    "object": lambda: inflating("a.json.gz", '{"text": "'),
    "wrapper": lambda: inflating("a.json.gz", '{"data": [\n{"text": "'),
    "lines": lambda: inflating("a.jsonl.gz", '{"text": "a"}\n{"text": "'),
    "messages": lambda: inflating(
        "a.json.gz", '{"messages": [\n', json.dumps({"role": "user", "content": "x" * 999}) + ",\n"
    ),
    "table": lambda: inflating("a.csv.gz", 'text\n"', "x" * 999 + "\n"),
    "document": lambda: inflating("a.txt.gz", ""),
    "parquet": parquet_row,
    "long text": long_text,
    "chat at the limit": chat_at_the_limit,
    "wide table": wide_table,
    "distinct keys": distinct_keys,
}

if __name__ == "__main__":
    prepare(load_data([{"text": "T"}]), chatml_tokenizer())
    mapped = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (2 << 30),) * 2)
    results = {}
    for name, work in INPUTS.items():
        try:
            results[name] = work()
        except DataError as error:
            results[name] = str(error)
    print(json.dumps(results))

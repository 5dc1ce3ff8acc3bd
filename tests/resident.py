"""Runs a command or a trainer in a new process, and gives that process's peak resident memory."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import forked


class Outcome(NamedTuple):
    status: int
    text: str
    peak_mib: int

    @property
    def suggested_mib(self):
        return int(re.search(r"memory_limit[= ](\d+)MiB, if", self.text)[1])


def in_a_process(*arguments):
    done = forked.python(__file__, *arguments, check=False)
    return Outcome(done.returncode, done.stdout + done.stderr, int(Path("peak").read_text()))


def command(line):
    return in_a_process("command", *line.split())


def with_metrics(limit, rows=32):
    """Train for a step, and evaluate with a vocabulary of 30,000."""
    return in_a_process("with_metrics", limit, rows)


def _command(*arguments):
    from trl_ext.cli import main

    return main(list(arguments))


def _with_metrics(limit, rows):
    from helpers import numbered_chats, trainer
    from vocabularies import chatml_tokenizer, tiny_model

    given = {"compute_metrics": lambda found: {"rows": len(found.predictions)}}
    model = tiny_model(chatml_tokenizer(), "llama", vocab_size=30_000)
    options = {"max_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "bf16": False, "use_cpu": True}
    trainer(
        numbered_chats(2), model=model, eval_rows=numbered_chats(int(rows)), given=given, memory_limit=limit, **options
    ).train()


if __name__ == "__main__":
    try:
        sys.exit(globals()[f"_{sys.argv[1]}"](*sys.argv[2:]))
    finally:
        peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
        Path("peak").write_text(str(int(peak) >> 10))

"""What `trl-ext train MODEL DATA` reaches, beside the same command at other learning rates."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import yaml

import trl_ext
from benchmarks import tasks
from benchmarks.common import gsm8k, show, timed, vocabularies
from trl_ext.cli import main

FACTORS = (1, 1 / 3, 3, 1 / 9, 9)  # of the chosen rate
ALONE = ["--replay_fraction", "0", "--dtype", "float32"]  # so that only the learning rate is judged, alike on each CPU
WITH_TOOLS = ["--chat_template_path", "qwen2_5"]


def sweep(
    name: str,
    rows: tuple[tasks.Rows, tasks.Rows],
    flags: list[str],
    model: str = vocabularies.SMOLLM,
    factors: tuple[float, ...] = FACTORS,
    samples: int = 0,
) -> None:
    """The second of `rows` are the test, which no run sees, not even to pick its checkpoint."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for file, part in zip(("rows.jsonl", "test.jsonl"), rows, strict=True):
            Path(file).write_text("".join(json.dumps(row) + "\n" for row in part))
        losses, rate, base = [], None, 0.0
        for factor in factors:
            given = ["--learning_rate", str(rate * factor)] if rate else []
            given += ["--eval_fraction", "0"] if len(rows[0]) < 400 else []
            command = ["train", model, "rows.jsonl", "--output_dir", f"run{len(losses)}", *ALONE, *flags, *given]
            with contextlib.redirect_stdout(io.StringIO()):
                seconds, status = timed(lambda command=command: main(command))
            assert status == 0
            result = trl_ext.evaluate(f"run{len(losses)}", "test.jsonl", compare=not rate, samples=samples)
            if not rate:
                rate = yaml.safe_load(Path("run0/trl_ext_config.yaml").read_text())["learning_rate"]
                base = result.base.eval_loss
            losses.append(result.eval_loss)
            exact = round((result.exact_match or 0) * result.generated)
            show(
                f"{name}, {rate * factor:.1e}",
                loss=f"{losses[-1]:.4f}",
                exact=f"{exact}/{result.generated}",
                seconds=seconds,
            )
            if losses[0] < base / 1000:  # no loss is below 0, so no other rate could gain more than that
                break
    show(name, base=base, share_of_the_best_fall=(base - losses[0]) / (base - min(losses)))


def facts(data: Path | None, scale: float) -> None:
    sweep("ferry", tasks.facts(), [], samples=10)


def tools(data: Path | None, scale: float) -> None:
    sweep("tool calls", tasks.tool_calls(), WITH_TOOLS, samples=40)


def maths(data: Path, scale: float) -> None:
    rows = gsm8k(data)[: int(1000 * scale)], gsm8k(data, "test")[:100]
    sweep("gsm8k", rows, [], factors=(1, 1 / 6, 1 / 2, 1.5, 4.5))


def untuned(data: Path | None, scale: float) -> None:
    """A second FAQ and a larger model, on which no choice was tried before."""
    sweep("observatory", tasks.facts("benchmarks/observatory.csv"), [], factors=(1,), samples=10)
    sweep("ferry, 360M", tasks.facts(), [], "HuggingFaceTB/SmolLM2-360M-Instruct", FACTORS[:3], 10)

import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets  # noqa: E402
import transformers  # noqa: E402

from benchmarks import (
    answering,
    choices,
    forgetting,
    growth,
    images,
    learning,
    loading,
    memory,
    packing,
    preparation,
    ranks,
    recipes,
    simulated,
    update,
)  # noqa: E402

BENCHMARKS = {
    "loading": loading.lines,
    "first-step": loading.first_step,
    "preparation": preparation.qwen,
    "other-data": preparation.others,
    "tool-calls": preparation.tool_calls,
    "unrolling": preparation.unrolling,
    "turns": preparation.turns,
    "packing": packing.run,
    "update": update.headline,
    "other-updates": update.others,
    "hybrid": update.hybrid,
    "predicted-memory": memory.predicted,
    "memory": memory.beside_stock,
    "longest-row": memory.longest_row,
    "whole-command": memory.whole_command,
    "recipes": recipes.run,
    "image-updates": images.updates,
    "image-check": images.check,
    "image-learning": images.learning,
    "shared-prefix": update.shared_prefix,
    "busy-ranks": ranks.busy,
    "stream-on-ranks": ranks.stream,
    "simulated-card": simulated.counts,
    "growth": growth.run,
    "learning": learning.run,
    "like-lengths": learning.like_lengths,
    "facts": choices.facts,
    "tools": choices.tools,
    "maths": choices.maths,
    "untuned": choices.untuned,
    "small-step": update.small_step,
    "quickstart": forgetting.quickstart,
    "replay-faqs": forgetting.faqs,
    "replay-persona": forgetting.persona,
    "replay-maths": forgetting.maths,
    "replay-steps": forgetting.maths_steps,
    "replay-larger": forgetting.larger,
    "replay-continued": forgetting.continued,
    "predict-texts": answering.texts,
    "predict-classes": answering.classes,
    "classifier": answering.classifier,
    "wrong-labels": answering.wrong_labels,
    "swapped-answers": answering.swapped_answers,
}
NEED_NO_DATA = {
    "learning",
    "like-lengths",
    "facts",
    "tools",
    "untuned",
    "predicted-memory",
    "memory",
    "longest-row",
    "whole-command",
    "recipes",
}
NEED_NO_DATA |= {"image-updates", "image-check", "image-learning", "small-step", "simulated-card"}
NEED_NO_DATA |= {"quickstart", "replay-faqs", "replay-persona", "replay-larger", "replay-continued"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Times are in seconds.")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--data", type=Path, help="The folder with the files that docs/performance.md lists.")
    parser.add_argument("--scale", type=float, default=1.0, help="Shrinks the work, for a quick look.")
    options = parser.parse_args()
    if options.data is None and (needing := sorted({*options.only} - NEED_NO_DATA)):
        parser.error(f"--data is needed by {', '.join(needing)}")
    datasets.disable_caching()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    versions = ", ".join(f"{name} {version(name)}" for name in ("trl", "transformers", "torch"))
    print(f"{os.cpu_count()} cores, {platform.machine()}, {versions}", flush=True)
    for name in options.only:
        BENCHMARKS[name](options.data, options.scale)

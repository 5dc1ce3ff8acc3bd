"""`make gpu`: check the CUDA path, and measure it beside stock TRL. It needs no network and no data.

Each case has a process of its own, so that one which fails or hangs doesn't stop the rest.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ.setdefault("USE_HUB_KERNELS", "NO")  # they would be downloaded
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

CASES = ("exactness", "time-0.5B", "time-7B", "lm-head", "command-dense", "command-hybrid", "command-experts")


def run_here(name: str, result: Path, *, is_small: bool) -> None:
    from benchmarks.gpu import cases

    kind, _, variant = name.partition("-")
    found: dict[str, object] = {}
    with contextlib.chdir(result.parent):
        for part, figures in cases.KINDS[kind](variant, is_small):
            found[part] = figures
            result.write_text(json.dumps(found))


def run_apart(name: str, seconds: float) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        result, start, error = Path(folder, "result.json"), time.monotonic(), None
        command = [sys.executable, *sys.orig_argv[1:], "--case", name, "--output", str(result)]
        variables = os.environ | {"HF_DATASETS_CACHE": folder}
        try:
            done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=seconds)
            error = f"It ended with {done.returncode}: {done.stderr[-3000:]}" if done.returncode else None
        except subprocess.TimeoutExpired:
            error = f"It was stopped after {seconds:.0f} seconds."
        parts = json.loads(result.read_text()) if result.exists() else {}
    passes = not error and all(part.get("passes", True) for part in parts.values())
    return {"passes": passes, "error": error, "seconds": round(time.monotonic() - start), "parts": parts}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--minutes", type=float, default=7.5, help="For all cases together.")
    parser.add_argument("--small", action="store_true", help="Tiny models, for a rehearsal. Its times mean nothing.")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    options, end = parser.parse_args(), time.monotonic()
    if options.case:
        run_here(options.case, options.output, is_small=options.small)
        return 0
    import torch

    if not torch.cuda.is_available():
        parser.error("torch sees no GPU.")
    libraries = {name: version(name) for name in ("torch", "transformers", "trl", "peft", "accelerate")}
    results: dict[str, dict[str, object]] = {}
    end += 60 * options.minutes
    for number, name in enumerate(options.only):
        left, later = end - time.monotonic(), len(options.only) - number - 1
        results[name] = found = run_apart(name, max(left / (1 + later / 3), 1))  # a case may take three shares
        print(f"{name}: {'passes' if found['passes'] else 'FAILS'}, in {found['seconds']} s", flush=True)
        about = {"card": torch.cuda.get_device_name(), "small": options.small, "versions": libraries}
        options.output.write_text(json.dumps(about | {"cases": results}, indent=1))
    print(f"The figures are in {options.output}.")
    return int(not all(found["passes"] for found in results.values()))


if __name__ == "__main__":
    sys.exit(main())

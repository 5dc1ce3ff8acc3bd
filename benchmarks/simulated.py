"""Count kernels, syncs and the LM head's traffic on the simulated card. These are no figures of a GPU."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import show

_TESTS = Path(__file__).resolve().parents[1] / "tests"


def counts(data: Path | None, scale: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        variables = {"PYTHONPATH": os.pathsep.join(map(str, (_TESTS, _TESTS.parent))), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "simulated_cuda", str(_TESTS / "on_a_simulated_card.py"), "steps", "tile"]
        subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, capture_output=True)
        steps, tile = (json.loads(Path(folder, f"{name}.json").read_text()) for name in ("steps", "tile"))
    for name, sides in steps.items():
        for kind in ("kernels", "syncs"):
            stock, ours = sides["stock"][kind], sides["ours"][kind]
            show(f"{name}, {kind}", stock=stock, ours=ours, ratio=ours / stock)
    show("the LM head at 151,936 tokens", peak_mib=tile["peak"] / 2**20, bytes_moved_for_a_logit=tile["moved"])

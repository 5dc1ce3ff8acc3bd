"""Starting `train` again under accelerate, with a process for each GPU."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from torch.distributed.elastic.utils.distributed import get_free_port

from trl_ext.cli.status import UsageError
from trl_ext.core import Row


class Launched(Exception):
    """The run took place in other processes."""

    def __init__(self, status: int) -> None:
        self.status = status


def launch_options(chosen: Row, gpus: int) -> list[str] | None:
    """Return those of `accelerate launch`, [] for one process without it, or None if this process is to train."""
    is_launched = "LOCAL_RANK" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ
    gpus = 0 if chosen.get("use_cpu") or "device_map" in str(chosen.get("model_init_kwargs")) else gpus
    processes = chosen.get("num_processes") or max(gpus, 1)
    if is_launched or not isinstance(processes, int) or max(processes, gpus) < 2 or processes < 1:
        return None
    if gpus and processes > gpus:
        raise UsageError(f"num_processes is {processes}, and {gpus} GPUs are visible. Lower it.")
    if processes == 1:
        return []
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(get_free_port())]
    return ["--multi_gpu", "--num_processes", str(processes), *address]


def launch_if_needed(arguments: list[str], chosen: Row) -> None:
    if (options := launch_options(chosen, torch.cuda.device_count())) is None:
        return
    command = ["-m", "trl_ext", "train", *arguments]
    if not options:  # with more GPUs in sight, TRL would split the model over them
        first = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        raise Launched(_run_forwarding_signals(command, first))
    print(f"Starting: accelerate launch {' '.join(options)} -m trl_ext train ...", flush=True)
    with tempfile.TemporaryDirectory() as folder:  # else the options that `accelerate config` saved would apply
        blank = Path(folder, "accelerate.json")
        blank.write_text(json.dumps({"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU"}))
        launcher = ["-m", "accelerate.commands.launch", "--config_file", str(blank), *options]
        raise Launched(_run_forwarding_signals([*launcher, *command], {}))


def _run_forwarding_signals(arguments: list[str], variables: dict[str, str]) -> int:
    """Run Python in a session of its own, so that it gets each SIGTERM and Ctrl-C once: from us."""
    caught: list[int] = []
    with subprocess.Popen([sys.executable, *arguments], env=os.environ | variables, start_new_session=True) as launcher:

        def forward(number: int, _: object) -> None:
            caught.append(number)
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGTERM if number == signal.SIGHUP else number)

        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
        before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM, *hang_up)}
        try:
            status = launcher.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return 128 + caught[0] if caught and status else status

"""Starting `train` again under accelerate, with a process for each GPU."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import torch
from torch.distributed.elastic.utils.distributed import get_free_port

from trl_ext.cli.status import UsageError
from trl_ext.core import Row


class Launched(Exception):
    """The run took place in other processes."""

    def __init__(self, status: int) -> None:
        self.status = status


def launch_options(chosen: Row, gpus: int) -> list[str] | None:
    """Those of `accelerate launch`, or None if this process is the one to train."""
    is_launched = "LOCAL_RANK" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ
    gpus = 0 if chosen.get("use_cpu") or "device_map" in str(chosen.get("model_init_kwargs")) else gpus
    processes = chosen.get("num_processes") or max(gpus, 1)
    if is_launched or not isinstance(processes, int) or max(processes, gpus) < 2 or processes < 1:
        return None
    if gpus and processes > gpus:
        raise UsageError(f"num_processes is {processes}, and {gpus} GPUs are visible. Lower it.")
    if processes == 1:  # with more in sight, TRL would split the model over them
        return ["--num_processes", "1", "--gpu_ids", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(get_free_port())]
    return ["--multi_gpu", "--num_processes", str(processes), *address]


def launch_if_needed(arguments: list[str], chosen: Row) -> None:
    if options := launch_options(chosen, torch.cuda.device_count()):
        print(f"Starting: accelerate launch {' '.join(options)} -m trl_ext train ...", flush=True)
        command = [sys.executable, "-m", "accelerate.commands.launch", *options, "-m", "trl_ext", "train", *arguments]
        raise Launched(_run_forwarding_signals(command))


def _run_forwarding_signals(command: list[str]) -> int:
    """Run the command in a session of its own, so that it gets each SIGTERM and Ctrl-C once: from us."""
    caught: list[int] = []
    with subprocess.Popen(command, start_new_session=True) as launcher:

        def forward(number: int, _: object) -> None:
            caught.append(number)
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, number)

        before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        try:
            status = launcher.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return 128 + caught[0] if caught and status else status

"""Train in other processes, one for each GPU, under accelerate. `worker.py` is what they run."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import dill
from filelock import FileLock
from torch.distributed.elastic.utils.distributed import get_free_port

from trl_ext.core import Row
from trl_ext.errors import Interrupted, UsageError
from trl_ext.planning.options import Request
from trl_ext.runs import Run

REQUEST_FILE, OUTCOME_SUFFIX = "request", ".outcome"
ALIVE_FILE = "alive.lock"  # which the system releases when this process ends, however that happens


def launch_options(values: Row, gpus: int) -> list[str] | None:
    """Return those of `accelerate launch`, [] for one process without it, or None if this process is to train."""
    is_launched = "LOCAL_RANK" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ
    gpus = 0 if values.get("use_cpu") or "device_map" in str(values.get("model_init_kwargs")) else gpus
    processes = values.get("num_processes") or (1 if sys.platform == "win32" else max(gpus, 1))  # it has no NCCL
    if is_launched or not isinstance(processes, int) or max(processes, gpus) < 2 or processes < 1:
        return None
    if gpus and processes > gpus:
        raise UsageError(f"num_processes is {processes}, and {gpus} GPUs are visible. Lower it.")
    if processes == 1:
        return []
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(get_free_port())]
    return ["--multi_gpu", "--num_processes", str(processes), *address]


def train_in_other_processes(request: Request, options: list[str]) -> Run:
    """Return the run, or raise the error that the processes ended with."""
    with tempfile.TemporaryDirectory() as name, FileLock(Path(name, ALIVE_FILE)):
        folder, variables = Path(name), {}
        (folder / REQUEST_FILE).write_bytes(dill.dumps(request))
        command = ["-m", "trl_ext.planning.worker", name]
        if options:
            print(f"Starting: accelerate launch {' '.join(options)}", flush=True)
            blank = folder / "accelerate.json"  # else the options that `accelerate config` saved would apply
            blank.write_text(json.dumps({"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU"}))
            command = ["-m", "accelerate.commands.launch", "--config_file", str(blank), *options, *command]
        else:  # with more GPUs in sight, TRL would split the model over them
            variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        status, signals = _run_forwarding_signals(command, variables)
        outcomes = [pickle.loads(file.read_bytes()) for file in sorted(folder.glob(f"*{OUTCOME_SUFFIX}"))]
    if error := next((outcome for outcome in outcomes if isinstance(outcome, BaseException)), None):
        raise error
    if status and signals:
        raise Interrupted(f"Stopped by {signal.Signals(signals[0]).name}, so the run is not finished.", signals[0])
    if status or not outcomes:
        raise ChildProcessError(f"The training processes ended with the status {status}. Their output says why.")
    return Run(outcomes[0])


def _run_forwarding_signals(arguments: list[str], variables: dict[str, str]) -> tuple[int, list[int]]:
    """Run Python in a session of its own, so that it gets each SIGTERM and Ctrl-C once: from us.

    Return its exit status, and the signals that it was sent.
    """
    caught: list[int] = []
    with subprocess.Popen([sys.executable, *arguments], env=os.environ | variables, start_new_session=True) as launcher:

        def forward(number: int, _: object) -> None:
            caught.append(number)
            if hasattr(os, "killpg"):  # on Windows, each process of the console gets a Ctrl-C itself
                with suppress(ProcessLookupError):
                    os.killpg(launcher.pid, signal.SIGTERM if number in hang_up else number)

        is_heard = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # not under nohup
        hang_up = [signal.SIGHUP] if is_heard else []
        numbers = (
            (signal.SIGINT, signal.SIGTERM, *hang_up) if threading.current_thread() is threading.main_thread() else ()
        )
        before = {number: signal.signal(number, forward) for number in numbers}
        try:
            status = launcher.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return status, caught

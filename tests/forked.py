"""Runs Python in a new process without importing torch and transformers again, which takes several seconds.

One server imports those libraries, though nothing of trl_ext, and forks for each call. The child takes the caller's
folder and environment, and ends as any interpreter does.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = ["trl.trainer.sft_trainer", "transformers.models.llama.modeling_llama", "accelerate.commands.launch"]


def python(*arguments, check=True, timeout=400, **variables):
    """Like `helpers.python`, for a script, `-c` or `-m`. A variable that a library reads on import has no effect."""
    from helpers import environment  # not at the top, where the server would import trl_ext with it

    arguments, server = list(map(str, arguments)), _server()
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"{folder}/stdout", f"{folder}/stderr"]
        request = [arguments, os.getcwd(), environment(**variables), outputs, timeout]
        print(json.dumps(request), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        done = subprocess.CompletedProcess(arguments, status, *(Path(name).read_text() for name in outputs))
    assert status != -signal.SIGALRM, f"{arguments} took more than {timeout} seconds"
    assert not check or status == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


@functools.cache
def _server():
    from helpers import environment

    server = subprocess.Popen(
        [sys.executable, __file__], env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    atexit.register(server.communicate)
    return server


def _run(arguments, folder, variables, outputs, timeout):
    signal.alarm(timeout)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in enumerate(outputs, 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(folder)
    inherited = list(map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep)))
    sys.path[:] = [*variables["PYTHONPATH"].split(os.pathsep), *(path for path in sys.path if path not in inherited)]
    os.environ.clear()
    os.environ.update(variables)
    match arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.modules.pop(module, None)
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints is no reply
    for name in LIBRARIES:
        importlib.import_module(name)
    assert "trl_ext" not in sys.modules
    gc.freeze()  # as in conftest.py
    for line in sys.stdin:
        if not (child := os.fork()):
            replies.close()
            return _run(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies, flush=True)


if __name__ == "__main__":
    _serve()

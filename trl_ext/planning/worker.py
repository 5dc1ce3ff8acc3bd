"""One of the processes that `launch.py` starts. It trains, and leaves the run's name or its error for the parent."""

import os
import pickle
import sys
import threading
from pathlib import Path

import dill
from filelock import FileLock

from trl_ext.errors import Interrupted, Refusal
from trl_ext.planning.launch import ALIVE_FILE, OUTCOME_SUFFIX, REQUEST_FILE
from trl_ext.planning.running import train_here
from trl_ext.report import plain_warnings


def _end_with_the_command(folder: Path) -> None:
    """Each rank has a session of its own, so a `kill -9` on the command's process group doesn't reach it."""
    with FileLock(folder / ALIVE_FILE).acquire(poll_interval=0.2):
        (folder / REQUEST_FILE).unlink(missing_ok=True)  # it may hold a token
        os._exit(1)


def main(folder: Path) -> int:
    threading.Thread(target=_end_with_the_command, args=[folder], daemon=True).start()
    outcome: str | BaseException
    with plain_warnings():
        try:
            outcome = train_here(dill.loads((folder / REQUEST_FILE).read_bytes())).name
        except (Interrupted, Refusal, OSError) as error:
            outcome = error
    partial = folder / os.environ.get("RANK", "0")  # the launcher ends all ranks once one has failed
    partial.write_bytes(pickle.dumps(outcome))
    partial.rename(partial.with_suffix(OUTCOME_SUFFIX))
    return int(isinstance(outcome, BaseException))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

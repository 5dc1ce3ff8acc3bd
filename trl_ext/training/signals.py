"""Keep SIGTERM and Ctrl-C, and what they do to other processes, from ending a run before it has saved."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from types import FrameType
from typing import Any, NoReturn, TextIO, cast

from trl_ext.core import from_every_rank, is_main_process
from trl_ext.errors import Interrupted

_STOPS = (signal.SIGINT, signal.SIGTERM)
_NOTICE = b"\nStopping after this optimizer step, with a checkpoint. A second Ctrl-C stops at once, without one.\n"
_replaced: dict[int, Callable[[int, FrameType | None], object] | int] = {}  # the handlers that ours stand in for
_forking = threading.local()


class StopSignals:
    """Notes a signal, for the run to act on where it can save."""

    def __init__(self) -> None:
        self.caught = self.agreed = 0  # the signal of this rank, and that of any

    @contextmanager
    def catching(self) -> Iterator[None]:
        """The block may nest. Only the main thread gets signals."""
        if _replaced or threading.current_thread() is not threading.main_thread():
            yield
            return
        self.caught = self.agreed = 0
        try:
            for number in _STOPS:
                _replaced[number] = signal.signal(number, self._catch) or signal.SIG_DFL
            with surviving_closed_output():
                yield
        finally:
            self.agreed = 0
            _put_handlers_back()

    def _catch(self, number: int, _: object) -> None:
        if number == self.caught == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.caught and is_main_process():
            with suppress(OSError):
                os.write(2, _NOTICE)  # `print` fails if the signal came in the middle of another
        self.caught = number

    def on_any_rank(self) -> int:
        """Return the signal that any rank has caught, or 0. Every rank must call this."""
        self.agreed = max(from_every_rank(self.caught))
        return self.agreed

    def stop(self, number: int, situation: str) -> NoReturn:
        """Call the program's own handler, which may end the process now that all is saved, and then raise."""
        from_every_rank(None)  # no rank may exit, and have the launcher end the others, before all have written
        if callable(handler := _replaced.get(self.caught)) and handler is not signal.default_int_handler:
            handler(self.caught, sys._getframe())
        raise Interrupted(f"Stopped by {signal.Signals(number).name} {situation}", number)


def _put_handlers_back() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _before_fork() -> None:
    """Hold the signals back, as Python forgets one that reaches a child before its first line."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_a_child() -> None:
    """A child has no run to save, and `multiprocessing.Pool` waits for SIGTERM to end it."""
    _put_handlers_back()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_a_child)


def outlive_signals() -> None:
    """Let only its parent end a loader's worker. torch ends the run as soon as one dies."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    if hasattr(signal, "sigwaitinfo"):  # Slurm signals each process by itself
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        threading.Thread(target=_exit_at_the_parents_signal, daemon=True).start()


def _exit_at_the_parents_signal() -> None:
    parent = multiprocessing.parent_process()  # under "forkserver", not the process that forked this one
    while parent and signal.sigwaitinfo(_STOPS).si_pid != parent.pid:
        pass
    os._exit(0)


class _Output:
    """A stream that goes to nowhere once its reader is gone."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self.stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


@contextmanager
def surviving_closed_output() -> Iterator[None]:
    """Let no `print` in the block fail. Under `| tee log`, the signal that stops a run ends its reader first."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is not None:
                output = _Output(stream)
                stack.enter_context(redirect(cast(TextIO, output)))
                stack.callback(output.flush)
        yield

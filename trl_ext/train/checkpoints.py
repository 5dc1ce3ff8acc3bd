"""Checkpoints that the options don't ask for: one on SIGTERM or Ctrl-C, and others by the clock."""

import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trl_ext.core import from_every_rank, on_any_rank
from trl_ext.errors import Interrupted, warn
from trl_ext.model import TRAINER_STATE_FILE

_CLOCK_MARK = "trl_ext_by_the_clock"


class UnaskedCheckpoints(TrainerCallback):
    """All ranks decide together, at the end of an update. Of the clock's checkpoints, only the latest is kept."""

    def __init__(self, minutes: float | None) -> None:
        self.minutes = minutes
        self._caught = self._agreed = 0  # the number of a signal
        self._last_save, self._is_by_the_clock = 0.0, False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def catch(number: int, _: object) -> None:
            if number == self._caught == signal.SIGINT:
                raise KeyboardInterrupt
            self._caught = number
            warn("Stopping at the end of an update, with a checkpoint. A second Ctrl-C stops at once, without one.")

        self._caught = self._agreed = 0
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        before = {number: signal.signal(number, catch) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def beyond_the_limit(self, args: TrainingArguments) -> Iterator[None]:
        """Let the clock's checkpoints not count in `save_total_limit`, for a block that saves and rotates."""
        if limit := args.save_total_limit:
            earlier = list(Path(args.output_dir).glob(f"checkpoint-*/{_CLOCK_MARK}"))
            args.save_total_limit = limit + len(earlier) + self._is_by_the_clock
        try:
            yield
        finally:
            args.save_total_limit = limit

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._last_save = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        has_clock = self.minutes is not None and args.save_strategy != "no"
        is_due = has_clock and time.monotonic() - self._last_save > 60 * (self.minutes or 0)
        self._is_by_the_clock = False
        if state.global_step >= state.max_steps or not on_any_rank(bool(self._caught or is_due)):
            return
        self._agreed = max(from_every_rank(self._caught))
        self._is_by_the_clock, control.should_save = not (control.should_save or self._agreed), True
        if self._agreed:
            control.should_evaluate = False

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self._last_save, latest = time.monotonic(), Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and latest.is_dir():
            best = Path(state.best_model_checkpoint or latest).name
            for mark in Path(args.output_dir).glob(f"checkpoint-*/{_CLOCK_MARK}"):
                if mark.parent.name not in (latest.name, best):
                    (mark.parent / TRAINER_STATE_FILE).unlink(missing_ok=True)  # first, so that no rest seems whole
                    shutil.rmtree(mark.parent)
            if self._is_by_the_clock:
                (latest / _CLOCK_MARK).touch()
            else:
                (latest / _CLOCK_MARK).unlink(missing_ok=True)
        self._is_by_the_clock = False
        if self._agreed:
            on_any_rank(False)  # no rank may exit, and have the launcher end the others, before all have written
            raise Interrupted(
                f"Stopped by {signal.Signals(self._agreed).name} at step {state.global_step:,} of {state.max_steps:,}, "
                f"so the run is not finished. It can resume from {latest}: repeat the command, or in Python call "
                "train(resume_from_checkpoint=True).",
                self._agreed,
            )

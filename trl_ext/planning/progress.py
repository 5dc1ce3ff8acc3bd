"""A run's progress: one line that rewrites itself in a terminal, and a plain line for each log elsewhere."""

import math
import shutil
import sys
import time
from datetime import timedelta

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trl_ext.core import Row, in_units
from trl_ext.memory import memory_in_use


class Progress(TrainerCallback):
    def __init__(self) -> None:
        self._is_terminal, self._is_open = sys.stdout.isatty(), False
        self._loss = math.nan
        self._start = (time.monotonic(), 0, 0)  # the time, the step and the tokens

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self._start = (time.monotonic(), state.global_step, state.num_input_tokens_seen)
        self._loss = next((entry["loss"] for entry in reversed(state.log_history) if "loss" in entry), math.nan)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_log |= state.global_step in (1, state.max_steps)
        if self._is_terminal and not control.should_log:
            self._show(args, state)

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: object, logs: Row, **__: object) -> None:
        if "loss" in logs:
            self._loss = logs["loss"]
            self._show(args, state)
        elif "eval_loss" in logs and state.is_world_process_zero and state.global_step < state.max_steps:
            self.close()
            line = f"Step {state.global_step:,}/{state.max_steps:,}  held-out loss {logs['eval_loss']:.4f}"
            name = (args.metric_for_best_model or "loss").removeprefix("eval_")
            if name != "loss" and f"eval_{name}" in logs:
                line += f"  {name} {logs[f'eval_{name}']:.4f}"
            print(line, flush=True)

    def on_train_end(self, *_: object, **__: object) -> None:
        self.close()

    def close(self) -> None:
        if self._is_open:
            print(flush=True)
        self._is_open = False

    def _show(self, args: TrainingArguments, state: TrainerState) -> None:
        if not state.is_world_process_zero:
            return
        (started, first_step, first_tokens), step = self._start, state.global_step
        seconds = max(time.monotonic() - started, 1e-9)
        left = timedelta(seconds=round(seconds / max(step - first_step, 1) * (state.max_steps - step)))
        tokens = state.num_input_tokens_seen - first_tokens
        parts = [f"Step {step:,}/{state.max_steps:,}", f"loss {self._loss:.4f}"]
        parts += [f"{tokens / seconds:,.0f} tokens/s"] if tokens else []
        line = "  ".join([*parts, in_units(memory_in_use(args.device)), f"{left} left"])
        if self._is_terminal:
            print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", flush=True)
            self._is_open = True
        else:
            print(line, flush=True)

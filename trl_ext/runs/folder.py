"""A run's folder as a path, and the checkpoints in it."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self

from trl_ext.core import Row, stored_json, write_json
from trl_ext.errors import warn

CHECKPOINT_NAME = r"checkpoint-(\d+)"
_TRAINER_STATE_FILE = "trainer_state.json"  # a checkpoint's is written last
_TIMED_MARK, _UNFINISHED_MARK = "trl_ext_by_the_clock", "_trl_ext_unfinished"
_POSITION_FILE, _POSITION_VERSION = "trl_ext_position.json", 1


class RunFolder(os.PathLike[str]):
    """The part of `Run` that needs no model."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.folder = Path(name)

    def __fspath__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name

    def _has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def _has_any(self, *patterns: str) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in patterns)

    def _mark(self, name: str, is_set: bool) -> None:
        if is_set:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / name).touch()
        else:
            (self.folder / name).unlink(missing_ok=True)

    @property
    def trainer_state(self) -> Row:
        return json.loads((self.folder / _TRAINER_STATE_FILE).read_bytes())

    def write_trainer_state(self, state: Row) -> None:
        """transformers writes it in place, where a kill would leave half of it."""
        write_json(self.folder / _TRAINER_STATE_FILE, state)

    @property
    def log_history(self) -> list[Row]:
        return self.trainer_state["log_history"]

    @property
    def is_unfinished(self) -> bool:
        """Whether `train` began a run here, and hasn't given its verdict."""
        return self._has(_UNFINISHED_MARK) or not self.is_complete

    def mark_as_unfinished(self, is_unfinished: bool) -> None:
        self._mark(_UNFINISHED_MARK, is_unfinished)

    @property
    def step(self) -> int | None:
        """Return a checkpoint's optimizer step, or None if this is no checkpoint."""
        found = re.fullmatch(CHECKPOINT_NAME, self.folder.name)
        return int(found[1]) if found else None

    @property
    def home(self) -> Self:
        """Return the run that a checkpoint belongs to. Any other folder is its own."""
        return self if self.step is None else type(self)(self.folder.parent)

    def checkpoint(self, step: int) -> Self:
        return type(self)(self.folder / f"checkpoint-{step}")

    @property
    def checkpoints(self) -> list[Self]:
        """Return the checkpoints from the earliest on, complete or not."""
        found = [run for run in map(type(self), self.folder.glob("*")) if run.step is not None]
        return sorted(found, key=lambda run: run.step or 0)

    @property
    def is_complete(self) -> bool:
        """Whether a checkpoint was written to the end by every rank, or a run's model is saved."""
        if not self._has(_TRAINER_STATE_FILE):
            return False
        with suppress(OSError, ValueError):
            return "global_step" in self.trainer_state and all(map(self._has, self.position.get("rank_files", ())))
        return False

    @property
    def has_weights(self) -> bool:
        return self._has_any("**/*.safetensors", "*model*.bin", "*fsdp*", "global_step*")

    @property
    def has_optimizer_state(self) -> bool:
        return self._has_any("*optimizer*", "global_step*")

    def checkpoint_to_resume(self) -> Self | None:
        """Return the last complete checkpoint. One from `save_only_model` is taken only if there is no other."""
        complete = [each for each in self.checkpoints if each.is_complete]
        return max(complete, key=lambda each: (each.has_optimizer_state, each.step), default=None)

    def last_checkpoint(self) -> Self:
        found = self.checkpoint_to_resume()
        for checkpoint in self.checkpoints:
            if not checkpoint.is_complete and (found is None or (checkpoint.step or 0) > (found.step or 0)):
                warn(f"Skipping {checkpoint}, which was not written to the end.")
        if found is None:
            raise ValueError(f"There is no complete checkpoint in {self} to resume from. Unset resume_from_checkpoint.")
        return found

    def best_checkpoint(self) -> str | None:
        """Find the one that this checkpoint names as the best. The run may have moved, and another have its place."""
        if not (self.is_complete and (named := self.trainer_state.get("best_model_checkpoint"))):
            return None
        for found in map(type(self), (self.home.folder / Path(named).name, named)):
            if found.is_complete and _begins_with(self.log_history, found.log_history):
                return found.name
        return None

    @property
    def position(self) -> Row:
        """Return where the loop stood at this checkpoint, if that is recorded."""
        if not self._has(_POSITION_FILE):
            return {}
        with stored_json(self.folder / _POSITION_FILE, _POSITION_VERSION) as position:
            return position

    def write_position(self, position: Row) -> None:
        ranks = sorted(path.name for path in self.folder.glob("rng_state_*"))  # those that share this disk
        write_json(self.folder / _POSITION_FILE, {"format_version": _POSITION_VERSION, "rank_files": ranks} | position)

    @property
    def is_timed(self) -> bool:
        """Whether only a signal or `checkpoint_minutes` asked for this checkpoint."""
        return self._has(_TIMED_MARK)

    def mark_as_timed(self, is_timed: bool) -> None:
        self._mark(_TIMED_MARK, is_timed)

    def prune(self, limit: int | None, best: str | None, *, resumable_step: int | None) -> None:
        """Delete the timed checkpoints that a later one replaces, and the earliest of the others beyond `limit`."""
        best_step = best and type(self)(best).step
        asked = [each for each in self.checkpoints if not each.is_timed]
        timed = [each for each in self.checkpoints if each.is_timed and each.step not in (resumable_step, best_step)]
        spare = [each for each in asked[:-1] if each.step not in (resumable_step, best_step)]
        beyond = max(len(asked) - limit, 0) if limit and limit > 0 else 0
        for checkpoint in timed + spare[:beyond]:
            # It is first made incomplete, so that no remainder of it seems whole.
            (checkpoint.folder / _TRAINER_STATE_FILE).unlink(missing_ok=True)
            shutil.rmtree(checkpoint.folder, ignore_errors=True)


def _begins_with(log: list[Row], start: list[Row]) -> bool:
    return json.dumps(log[: len(start)]) == json.dumps(start)  # as text, in which NaN equals NaN

"""Keep the rows and their predictions on disk, so that memory stays bounded and an interruption loses one batch."""

import json
import pickle
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Generic, TypeVar

from tqdm.auto import tqdm

from trl_ext.answering import Asked, Prediction
from trl_ext.core import Row, digest
from trl_ext.errors import UsageError, warn
from trl_ext.metrics import Task

T = TypeVar("T")
Predict = Callable[[list[Asked]], Iterator[dict[int, Prediction]]]
_ROWS_AT_A_TIME = 2048  # among which prompts of like lengths are found


class Spool(Generic[T]):
    """A list in a temporary file. Once it is filled, it can be read through any number of times, one at a time."""

    def __init__(self) -> None:
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115

    def add(self, item: T) -> None:
        pickle.dump(item, self._file)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def close(self) -> None:
        self._file.close()


class Journal:
    """The predictions so far, each under a digest of its prompt and of what answers it.

    So equal prompts are answered once, and the data may be corrected between two tries.
    """

    def __init__(self, output: Path | None, answering: str) -> None:
        self.path, self._answering = output and output.with_name(f"{output.name}.partial"), answering
        try:
            self._database = sqlite3.connect(self.path or "")
            self._database.execute("CREATE TABLE IF NOT EXISTS predictions (key TEXT PRIMARY KEY, prediction TEXT)")
        except sqlite3.Error as error:
            raise UsageError(f"Can't use {self.path}: {error}. Remove it, or choose another output.") from error

    def __getitem__(self, asked: Asked) -> Prediction | None:
        found = self._database.execute(
            "SELECT prediction FROM predictions WHERE key = ?", [self._key(asked)]
        ).fetchone()
        return found and Prediction(*json.loads(found[0]))

    def fill(self, prompts: Spool[Asked], predict: Predict) -> None:
        """Answer the prompts that have no prediction yet."""
        if done := sum(self[asked] is not None for asked in prompts):
            warn(f"Continuing from {self.path}, which has {done:,} of the {len(prompts):,} predictions.")
        with tqdm(desc="Answering", total=len(prompts), unit="row", mininterval=1) as progress:
            for chunk in _chunks(prompts):
                missing = [asked for asked in chunk if self[asked] is None]
                by_key, repeats = {self._key(asked): asked for asked in missing}, Counter(map(self._key, missing))
                keys = list(by_key)
                progress.update(len(chunk) - len(missing))
                for found in predict(list(by_key.values())):
                    with self._database:
                        entries = [(keys[number], json.dumps(prediction)) for number, prediction in found.items()]
                        self._database.executemany("INSERT OR REPLACE INTO predictions VALUES (?, ?)", entries)
                    progress.update(sum(repeats[keys[number]] for number in found))

    def _key(self, asked: Asked) -> str:
        return digest([self._answering, asked.prompt.ids, [image.file.digest for image in asked.prompt.images]])

    def close(self) -> None:
        self._database.close()

    def remove(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)


class PredictedRows:
    """Each row's cells, and after them the columns that are `added`."""

    def __init__(self, cells: Spool[Row], prompts: Spool[Asked], journal: Journal, task: Task) -> None:
        self.cells, self.prompts, self.journal, self.task = cells, prompts, journal, task
        given = list(dict.fromkeys(name for row in cells for name in row))
        names, suffix = ["prediction", "cut_off", *(["confidence"] if task.branches else [])], ""
        for number in count(2):
            if not any(name + suffix in given for name in names):
                break
            suffix = f"_{number}"
        self.added = {name: name + suffix for name in names}
        self.columns = [*given, *self.added.values()]
        if suffix:
            warn(f"The data has such columns already, so the new ones are {', '.join(self.added.values())}.")

    def chunks(self) -> Iterator[list[Row]]:
        return _chunks(self._rows())

    def _rows(self) -> Iterator[Row]:
        prompts = iter(self.prompts)
        asked = next(prompts, None)
        for number, cells in enumerate(self.cells):
            found = None
            if asked and asked.number == number:
                found, asked = self.journal[asked], next(prompts, None)
            values = {name: getattr(found, name, None) for name in self.added}
            yield {**cells, **{new: values[name] for name, new in self.added.items()}}

    def warn_of_gaps(self, room: int) -> None:
        found = Counter(
            (each.cut_off, bool(self.task.classes) and each.prediction not in self.task.classes)
            for each in filter(None, map(self.journal.__getitem__, self.prompts))
        )
        if unanswered := len(self.cells) - len(self.prompts):
            warn(f"{unanswered:,} of {len(self.cells):,} rows are malformed, and have no prediction.")
        if cut := found[True, False] + found[True, True]:
            warn(f"{cut:,} answers were cut off after {room:,} tokens. --max_new_tokens gives them more room.")
        if invalid := found[False, True] + found[True, True]:
            warn(f"{invalid:,} predictions are none of the run's classes, as they were generated and not chosen.")


def _chunks(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, _ROWS_AT_A_TIME)):
        yield chunk

"""What the package raises and warns."""

import os
import re
import warnings
from collections.abc import Collection
from typing import Any, SupportsIndex

DROP_HINT = 'Fix the row, or set on_bad_rows="drop" to skip and count such rows.'


class DataError(ValueError):
    """The data can't be trained on as it is. If that is the guard's verdict, `report` is the split's `Report`."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class MaskedDataError(DataError):
    """Too many examples have no token to train on."""


class ModelError(ValueError):
    """The model can't learn from this run, or what the run would save doesn't work."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which saved a checkpoint first."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class BadRow(Exception):
    """One row is unusable. Whoever knows the row's place turns this into a `DataError`, or counts it."""

    def __str__(self) -> str:
        return re.sub("[\x02\x03]", "", self.args[0])

    def redacted(self) -> str:
        return re.sub("\x02[^\x03]*\x03", "…", self.args[0])


def from_data(text: str) -> str:
    """Wraps each part of a `BadRow`'s message that comes from the row, so that no saved report holds it."""
    return "\x02" + text.replace("\x03", "") + "\x03"


class DataWarning(UserWarning):
    """Something was dropped, cut or guessed, and the run goes on."""


def warn(message: str) -> None:
    """Warn once per run, not once per rank."""
    if os.environ.get("RANK", "0") == "0":
        warnings.warn(message, DataWarning, stacklevel=2)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not valid. Choose from {', '.join(map(repr, choices))}.")


def require_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or value.__index__() < 1:
        raise ValueError(f"{name}={value!r} is not valid. It must be a whole number, at least 1.")

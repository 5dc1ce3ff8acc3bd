"""What the package raises and warns."""

import os
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, SupportsIndex

DROP_HINT = 'Fix the row, or set on_bad_rows="drop" to skip and count such rows.'
_LIBRARIES = ("accelerate", "datasets", "peft", "torch", "transformers", "trl")


class Refusal(ValueError):
    """A run can't go on, and the message has the cause and the fix."""

    # Set if another chat template may be the fix: the rows that one would have to render, besides the first few.
    template_rows: Sequence[int] | None = None

    def blaming_the_template(self, rows: Sequence[int] = ()) -> Self:
        self.template_rows = rows
        return self


class DataError(Refusal):
    """The data can't be trained on as it is. If that is the guard's verdict, `report` is the split's `Report`."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class MaskedDataError(DataError):
    """Too many examples have no token to train on."""


class ModelError(Refusal):
    """The model can't learn from this run, or what the run would save doesn't work."""


class UsageError(Refusal):
    """The options are wrong, whatever the data holds."""


class ServerError(OSError):
    """The server that the user named can't be reached, or didn't answer as the protocol says."""


@contextmanager
def usage_errors(context: str = "") -> Iterator[None]:
    """For steps in which a `ValueError` or an `OSError` comes from an option, and a traceback would not help."""
    try:
        yield
    except (Refusal, ServerError):
        raise
    except (ValueError, OSError) as error:
        raise UsageError(" ".join([context + str(error), *getattr(error, "__notes__", ())])) from error


class IncompatibleLibrary(ImportError, RuntimeError):
    """An installed library lacks or has changed something that we build on."""

    def __init__(self, library: str, problem: str) -> None:
        from importlib.metadata import distributions  # slow to import, and rarely needed

        version = next((found.version for found in distributions(name=library)), "(not installed)")
        super().__init__(
            f"trl_ext can't train safely with {library} {version}: {problem}. Upgrade trl_ext, or install the versions "
            "in its constraints.txt."
        )


@contextmanager
def library_imports() -> Iterator[None]:
    """Name the library and the fix if the block imports something that another version of it has moved."""
    try:
        yield
    except ImportError as error:
        library = (error.name or "").partition(".")[0]
        if library not in _LIBRARIES:
            raise
        raise IncompatibleLibrary(library, error.msg) from error


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which saved a checkpoint first."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.signal)


class BadRow(Exception):
    """One row is unusable. Whoever knows the row's place turns this into a `DataError`, or counts it."""

    template_fix = ""  # what to do, if the chat template may be at fault and not the row

    def __str__(self) -> str:
        return re.sub("[\x02\x03]", "", self.args[0])

    def redacted(self) -> str:
        return re.sub("\x02[^\x03]*\x03", "…", self.args[0])


class UnsupportedByTemplate(BadRow):
    """The chat template fails on a row, or drops a part of it."""

    template_fix = (
        "If the row is right, the template doesn't support it: set chat_template_path to one that does. "
        'on_bad_rows="drop" would lose every such row.'
    )


class NeverRendered(BadRow):
    """A row has tools, reasoning or a system prompt, and the chat template writes none."""

    template_fix = 'Set chat_template_path to a template that does, or on_unrendered="omit" to train without.'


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

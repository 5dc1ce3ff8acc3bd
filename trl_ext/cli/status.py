"""The commands, and how they end."""

from collections.abc import Iterator
from contextlib import contextmanager

from trl_ext.errors import DataError, ModelError

COMMANDS = {
    "check": "Show what would be trained. Needs the tokenizer, but no weights and no GPU.",
    "prepare": "Tokenize and pack once, into --output_dir, for `train` to take as --dataset_name.",
    "train": "Fine-tune a model, on all visible GPUs. Given MODEL DATA, it chooses each option that isn't set.",
    "evaluate": "Score a model, an adapter or a checkpoint on the held-out rows, and let it answer some.",
    "chat": "Talk to a run or an export. Each line of a piped input is a question of its own.",
    "export": "Write a run as a plain transformers model or as GGUF, and check it against the run.",
}
PASSED, DATA_FAILURE, USAGE_ERROR = 0, 1, 2


class UsageError(Exception):
    """The options are wrong, whatever the data holds."""


@contextmanager
def usage_errors(context: str = "") -> Iterator[None]:
    """For steps in which a `ValueError` or an `OSError` comes from an option, and a traceback would not help."""
    try:
        yield
    except (DataError, ModelError):
        raise
    except (ValueError, OSError) as error:
        raise UsageError(" ".join([context + str(error), *getattr(error, "__notes__", ())])) from error

"""Describe how each column was read, for the report."""

from collections.abc import Collection, Mapping

from trl_ext.core import plain_name
from trl_ext.dialects.columns.flags import LOSS_FLAGS
from trl_ext.dialects.columns.images import IMAGE_COLUMNS
from trl_ext.dialects.columns.marks import KTO_TAGS, MEDIA, ROW_WEIGHTS
from trl_ext.dialects.columns.optional import REASONING_COLUMNS
from trl_ext.dialects.converters import CHAT_OPTIONS, SYSTEM_COLUMNS
from trl_ext.dialects.preferences import PAIRS
from trl_ext.dialects.shapes import Shape
from trl_ext.errors import DataError

IGNORED, SPLIT = "ignored", "the row's split"
_SYSTEM, _ADDED, _HISTORY = "the system prompt", "part of the question", "earlier turns"
_READINGS = {
    **dict.fromkeys(("messages", "conversations", "conversation", "contents"), "the conversation"),
    **dict.fromkeys(("instruction", "question"), "the question"),
    **dict.fromkeys(("output", "answer", "response", *(pair[0] for pair in PAIRS)), "the answer"),
    **dict.fromkeys((pair[1] for pair in PAIRS), "not trained"),
    **dict.fromkeys(("input", "query", "context"), _ADDED),
    **dict.fromkeys((*SYSTEM_COLUMNS, "instructions"), _SYSTEM),
    **dict.fromkeys(REASONING_COLUMNS, "the answer's reasoning"),
    **dict.fromkeys(CHAT_OPTIONS, "the tools"),
    **dict.fromkeys((*KTO_TAGS, *LOSS_FLAGS, "loss_mask"), "false leaves the row out"),
    **dict.fromkeys(ROW_WEIGHTS, "0 leaves the row out"),
    **dict.fromkeys(("labels", "assistant_masks", "completion_mask"), "which tokens may be trained"),
    **dict.fromkeys(MEDIA, "empty"),
    **dict.fromkeys(IMAGE_COLUMNS, "the images"),
    "disable_loss": "true leaves the row out",
    "prompt": "the prompt",
    "completion": "the completion",
    "history": _HISTORY,
    "documents": "for a template that reads documents",
    "chat_template_kwargs": "the template's options",
    "input_ids": "the tokens",
    "attention_mask": "which tokens are padding",
    "seq_lengths": "the documents of a pack",
    "trl_ext_weights": "each token's weight",
}


def reading_of(name: str, shape: Shape) -> str:
    if shape.name == "text" and name in shape.required:
        return "plain text"
    is_asked = name in ("input", "query") and name == shape.required[0]
    return "the question" if is_asked else _READINGS.get(name, "plain text")


def require_not_merged(ignored: Collection[str], loaded: Mapping[str, str], columns: Collection[str]) -> None:
    """Raise if an ignored column was already merged into the rows by loading.

    `loaded` is how loading read each column, and `columns` are the dataset's current ones.
    """
    names, present = set(map(plain_name, ignored)), set(map(plain_name, columns))
    for name, reading in loaded.items():
        # One file's `context` may be merged, and another's still be a column.
        is_merged = plain_name(name) not in present or reading in (_SYSTEM, _ADDED, _HISTORY, SPLIT)
        if plain_name(name) in names and reading != IGNORED and is_merged:
            raise DataError(
                f"ignore_columns names {name!r}, which load_data has already read as {reading}. Pass "
                f"ignore_columns={[name]} to load_data."
            )

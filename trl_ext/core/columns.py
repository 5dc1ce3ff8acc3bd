"""The columns of tokenized data, and the ones that we add."""

from collections.abc import Collection

from trl_ext.core.batches import ModelInputs
from trl_ext.core.settings import Settings

IGNORE = -100  # the label of a token that isn't trained
TOKEN_COLUMNS = ("labels", "assistant_masks", "completion_mask", "attention_mask", "seq_lengths")
WEIGHTS, SOURCES = "trl_ext_weights", "trl_ext_sources"  # for each token of prepared data, where it needs them
IMAGES = "trl_ext_images"  # likewise: at each image's first token, its reference
SOURCE_NAME = "trl_ext_entry"  # carries each row's source through a stream, whose rows may be shuffled


def mask_columns(columns: Collection[str], settings: Settings) -> list[str]:
    """Return the columns that decide the labels. A token is trained if each of them says so."""
    masks = ["labels", "assistant_masks"]
    if settings.completion_only_loss is not False:
        masks.append("completion_mask")
    return [name for name in masks if name in columns]


def without_token_columns(batch: ModelInputs) -> ModelInputs:
    """Return the batch without the weights and sources, which no model takes."""
    return {name: value for name, value in batch.items() if name not in (WEIGHTS, SOURCES)}


def plain_name(name: str) -> str:
    return name.strip().lower()

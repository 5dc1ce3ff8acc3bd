"""Decide who makes the labels: our preparation, or a collator."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import trl

from trl_ext.core import IGNORE, AnyDataset, Row, Settings
from trl_ext.dialects import IMAGE_COLUMNS, has_images
from trl_ext.load import origin_of
from trl_ext.report import Report, enforce
from trl_ext.train.collated_labels import Collate
from trl_ext.train.collator import DataCollatorForCompletionOnlyLM

_NEED_PREPARATION = (
    *("response_template", "train_on_turns", "overlong_strategy", "min_tokens", "max_tokens", "on_duplicates"),
    *("weight_column", "prompt_loss_weight", "loss_reduction", "source_column", "source_shares", "system_prompt"),
)


class DataMode(NamedTuple):
    settings: Settings  # with the markers of a completion-only collator, and the packing of a prepared folder
    collator: Collate | None  # the user's, unless preparation does all its work
    first_row: Row
    has_images: bool
    skips_preparation: bool

    @property
    def labels_come_late(self) -> bool:
        """Whether the labels are only known once a batch is collated."""
        return self.skips_preparation or self.collator is not None


def data_mode(config: trl.SFTConfig, dataset: AnyDataset, collator: Collate | None) -> DataMode:
    settings, first_row = Settings.from_args(config), Row()
    if isinstance(dataset, str | Path | list | pd.DataFrame):
        raise TypeError(f"train_dataset must be a Dataset, not a {type(dataset).__name__}. Pass load_data(...) of it.")
    if isinstance(dataset, AnyDataset) and not (first_row := next(iter(dataset), {})):  # TRL refuses any other type
        enforce(Report(), settings)
    with_images = not IMAGE_COLUMNS.isdisjoint(first_row) and has_images(dataset, settings.ignore_columns)
    skips_preparation = with_images or bool((config.dataset_kwargs or {}).get("skip_prepare_dataset"))
    if skips_preparation:
        _refuse_options_of_preparation(settings, with_images, has_collator=collator is not None)
    elif isinstance(collator, DataCollatorForCompletionOnlyLM):
        settings, kind, ours = _with_markers(settings, collator), type(collator), DataCollatorForCompletionOnlyLM
        if kind.torch_call is ours.torch_call and kind.__call__ is ours.__call__:  # else a subclass has more to do
            collator = None
    if (folder := origin_of(dataset).prepared) and not settings.packing and settings.packing_strategy == "bfd":
        stored = folder.identity
        settings = replace(settings, packing=stored["packing"], packing_strategy=stored["packing_strategy"])
    return DataMode(settings, collator, first_row, with_images, skips_preparation)


def _with_markers(settings: Settings, collator: DataCollatorForCompletionOnlyLM) -> Settings:
    markers = (collator.response_template, collator.instruction_template)
    if settings.response_template and (settings.response_template, settings.instruction_template) != markers:
        raise ValueError("The collator and the config have different markers. Set them in one place only.")
    if collator.ignore_index != IGNORE:
        raise ValueError(
            f"The trainer's loss ignores only the label {IGNORE}. Leave the collator's ignore_index unset."
        )
    return replace(settings, response_template=markers[0], instruction_template=markers[1])


def _refuse_options_of_preparation(settings: Settings, with_images: bool, *, has_collator: bool) -> None:
    unusable = [name for name in _NEED_PREPARATION if getattr(settings, name) != getattr(Settings, name)]
    if not with_images and not has_collator and "response_template" in unusable:
        unusable.remove("response_template")  # a collator of ours applies it
    if unusable:
        cause = "Vision data goes through TRL's own collator" if with_images else "skip_prepare_dataset is set"
        raise ValueError(f"{cause}, so {', '.join(unusable)} would be ignored. Leave that unset.")

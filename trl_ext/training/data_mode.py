"""Decide who makes the labels: our preparation, or a collator."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import trl
from datasets import Dataset

from trl_ext.core import IGNORE, AnyDataset, ProcessingClass, Row, Settings
from trl_ext.dialects import IMAGE_COLUMNS
from trl_ext.errors import DataError, warn
from trl_ext.images import UnsupportedProcessor, Vision
from trl_ext.load import has_images, origin_of, sign_of_unread_images
from trl_ext.report import Report, enforce
from trl_ext.runs import ModelSource
from trl_ext.training.collators import Collate, DataCollatorForCompletionOnlyLM

_NEED_PREPARATION = (
    *("response_template", "train_on_turns", "overlong_strategy", "min_tokens", "max_tokens", "on_duplicates"),
    *("weight_column", "prompt_loss_weight", "loss_reduction", "source_column", "source_shares", "system_prompt"),
)


class DataMode(NamedTuple):
    settings: Settings  # with the markers of a completion-only collator, and the packing of a prepared folder
    collator: Collate | None  # the user's, unless preparation does all its work
    first_row: Row
    processor: ProcessingClass | None  # if the rows have images
    collates_images: bool  # TRL's collator or the user's reads them, from the rows as they were given
    skips_preparation: bool

    @property
    def labels_come_late(self) -> bool:
        """Whether the labels are only known once a batch is collated."""
        return self.skips_preparation or self.collator is not None


def choose_data_mode(
    config: trl.SFTConfig, dataset: AnyDataset, collator: Collate | None, model: ModelSource
) -> DataMode:
    settings, first_row = Settings.from_args(config), Row()
    if isinstance(dataset, str | Path | list | pd.DataFrame):
        raise TypeError(f"train_dataset must be a Dataset, not a {type(dataset).__name__}. Pass load_data(...) of it.")
    if isinstance(dataset, AnyDataset) and not (first_row := _first_row(dataset)):  # TRL refuses any other type
        enforce(Report(), settings)
    skips_preparation = bool((config.dataset_kwargs or {}).get("skip_prepare_dataset"))
    has_column, is_ours = not IMAGE_COLUMNS.isdisjoint(first_row), _is_only_markers(collator)
    # Looking into a stream means reading it.
    may_have = isinstance(dataset, Dataset) or (bool(first_row) and (has_column or model.sees_images))
    with_images = may_have and has_images(dataset, settings)
    processor = model.processor if with_images else None
    could_miss_images = model.sees_images and not (with_images or skips_preparation)
    if could_miss_images and (sign := sign_of_unread_images(dataset, settings)):
        raise DataError(sign)
    cause = "skip_prepare_dataset is set" if skips_preparation else None
    if processor and has_column and not cause:
        cause = _why_images_are_not_ours(dataset, processor, None if is_ours else collator)
    if cause:
        _refuse_options_of_preparation(settings, cause, takes_markers=not processor and collator is None)
        if not skips_preparation:
            warn(f"{cause}, so the rows aren't prepared. The collator decides which tokens are trained.")
    elif isinstance(collator, DataCollatorForCompletionOnlyLM):
        settings, collator = _with_markers(settings, collator), None if is_ours else collator
    if (folder := origin_of(dataset).prepared) and not settings.packing and settings.packing_strategy == "bfd":
        stored = folder.identity
        settings = replace(settings, packing=stored["packing"], packing_strategy=stored["packing_strategy"])
    return DataMode(settings, collator, first_row, processor, bool(with_images and cause), bool(cause))


def _first_row(dataset: AnyDataset) -> Row:
    """Leave its images undecoded, as preparation says what is wrong with one."""
    has_transform = isinstance(dataset, Dataset) and dataset.format["type"] == "custom"
    names = [] if has_transform else sorted(IMAGE_COLUMNS.intersection(dataset.features or ()))
    row: Row = next(iter(dataset.remove_columns(names) if names else dataset), {})
    return row and row | dict.fromkeys(names)


def _is_only_markers(collator: Collate | None) -> bool:
    kind, ours = type(collator), DataCollatorForCompletionOnlyLM
    return issubclass(kind, ours) and kind.torch_call is ours.torch_call and kind.__call__ is ours.__call__


def _why_images_are_not_ours(dataset: AnyDataset, processor: ProcessingClass, collator: Collate | None) -> str | None:
    if collator is not None:
        return "The images go to your collator"
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        return "The images come from a transform"
    try:
        Vision(processor)
    except UnsupportedProcessor as error:
        return str(error)
    return None


def _with_markers(settings: Settings, collator: DataCollatorForCompletionOnlyLM) -> Settings:
    markers = (collator.response_template, collator.instruction_template)
    if settings.response_template and (settings.response_template, settings.instruction_template) != markers:
        raise ValueError("The collator and the config have different markers. Set them in one place only.")
    if collator.ignore_index != IGNORE:
        raise ValueError(
            f"The trainer's loss ignores only the label {IGNORE}. Leave the collator's ignore_index unset."
        )
    return replace(settings, response_template=markers[0], instruction_template=markers[1])


def _refuse_options_of_preparation(settings: Settings, cause: str, *, takes_markers: bool) -> None:
    unusable = [name for name in _NEED_PREPARATION if getattr(settings, name) != getattr(Settings, name)]
    if takes_markers and "response_template" in unusable:
        unusable.remove("response_template")  # a collator of ours applies it
    if unusable:
        raise ValueError(f"{cause}, so {', '.join(unusable)} would be ignored. Leave that unset.")

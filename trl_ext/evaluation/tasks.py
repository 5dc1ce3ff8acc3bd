"""Find the task of a saved model, and the precision in which it answers."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from datasets import Dataset
from transformers import PreTrainedModel

from trl_ext.answering import Engine, Survey
from trl_ext.core import ProcessingClass, Row, Settings, Tokenizer, cpu_has_bfloat16
from trl_ext.errors import DataError, DataWarning
from trl_ext.metrics import Kind, Task
from trl_ext.prepare import Preparation, Prepared
from trl_ext.runs import Run, trained_rows


def prepared_again(rows: Dataset, processor: ProcessingClass, settings: Settings) -> Prepared:
    """Prepare rows one by one, without the warnings that their run has given."""
    settings = replace(for_these(rows, settings), packing=False, max_masked_fraction=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        return Preparation(rows, processor, settings, "eval").run()


def for_these(rows: Dataset, settings: Settings) -> Settings:
    options = ("weight_column", "source_column")
    absent: Row = {option: None for option in options if getattr(settings, option) not in rows.column_names}
    return replace(settings, shuffle_dataset=False, source_shares=None, **absent)


def engine_for(
    run: Run, model: PreTrainedModel, tokenizer: Tokenizer, half: torch.dtype | None, memory_limit: int | None
) -> Engine:
    """`half` is the mixed precision on a GPU. A CPU has that of the run, if it has the instructions."""
    if model.device.type == "cpu":
        half = torch.bfloat16 if run.recipe.get("bf16") and cpu_has_bfloat16() else None
    autocast = partial(torch.autocast, model.device.type, half, half is not None)
    return Engine(model, tokenizer, model.device, autocast, memory_limit)


def task_of(run: Run, kind: Kind | None, processor: ProcessingClass, settings: Settings) -> Task | None:
    """Return the task that the run stored. If that won't do, read its training rows again, if they can be found."""
    if (stored := run.task) and kind in (None, stored.kind):
        return stored
    if stored and kind and kind != "classes":
        return replace(stored, kind=kind, classes={}, branches={})
    with warnings.catch_warnings(), suppress(DataError):
        warnings.simplefilter("ignore", DataWarning)
        if (stored or "task" not in run.state) and (rows := trained_rows(run, settings)) is not None:
            return Survey(prepared_again(rows, processor, settings)).task(kind)
    return None

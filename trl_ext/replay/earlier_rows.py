"""Find the rows that a continued run's ancestors trained, and that its own data doesn't replace."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from datasets import Dataset

from trl_ext.core import IGNORE, IMAGES, ProcessingClass, Settings
from trl_ext.errors import DataError, DataWarning
from trl_ext.load import Exchange, row_exchanges, select_rows
from trl_ext.prepare import Preparation
from trl_ext.replay.habits import some_answers
from trl_ext.replay.samples import Passage
from trl_ext.runs import HeldOut, Run, shows_its_prompts, trained_rows

_MOST_ROWS, _MOST_SCORED_TOKENS = 512, 256


@dataclass
class EarlierRows:
    passages: list[Passage] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # of their rows
    count: int = 0  # of the rows that qualify, of which `passages` are a sample if there are many
    replaced: int = 0  # by later data
    unusable: int = 0  # of that sample: with images, or too long
    found_of: list[str] = field(default_factory=list)  # the runs whose rows were found
    lost_of: list[str] = field(default_factory=list)
    is_comparable: bool = True  # whether the new data shows its prompts


def earlier_rows(
    parent: Run, new_splits: Iterable[object], settings: Settings, processing_class: ProcessingClass, longest: int
) -> EarlierRows:
    """A later run's row replaces an earlier run's with the same prompt. No passage exceeds `longest` tokens."""
    found, ancestors, new_splits = EarlierRows(), list(_lineage(parent)), list(new_splits)
    if not all(map(shows_its_prompts, new_splits)):
        return EarlierRows(lost_of=[parent.name], is_comparable=False)
    newer = {each for rows in new_splits for row in row_exchanges(rows, settings) for each in row or ()}
    kept = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # each run has given its own
        for generation, run in enumerate(ancestors):
            own_settings = replace(run.settings(Settings()), context=settings.context)
            if (rows := trained_rows(run, own_settings, parent)) is None:
                found.lost_of = [each.name for each in ancestors[generation:]]  # this one may have corrected their rows
                break
            exchanges, prompts = list(row_exchanges(rows, own_settings)), {each.prompt for each in newer}
            numbers = [number for number, row in enumerate(exchanges) if not _is_replaced(row or [], newer, prompts)]
            newer |= {each for row in exchanges for each in row or ()}
            kept.append((rows, numbers, own_settings))
            found.found_of.append(run.name)
            found.count += len(numbers)
            found.replaced += len(exchanges) - len(numbers)
        draw = np.random.default_rng(0)
        for rows, numbers, own_settings in kept:
            share = round(len(numbers) * min(_MOST_ROWS / max(found.count, 1), 1))
            if chosen := sorted(draw.permutation(numbers)[:share].tolist()):
                some = select_rows(rows, np.array(chosen), keep_skipped=False)
                passages = list(_passages(some, processing_class, own_settings, longest))[:_MOST_ROWS]
                found.passages += passages
                found.answers += some_answers(some, processing_class, own_settings)
                found.unusable += max(len(chosen) - len(passages), 0)
    return found


def _lineage(run: Run) -> Iterator[Run]:
    """Yield the runs that made the model, from the latest back."""
    visited = set()
    while HeldOut.seen_by(run) and run.folder.resolve() not in visited:
        visited.add(run.folder.resolve())
        yield run
        run = Run(run.recipe_from_here.get("model_name_or_path") or "")


def _is_replaced(row: list[Exchange], newer: set[Exchange], prompts: set[int]) -> bool:
    """Chats may open alike, so an earlier exchange replaces the row only if newer data answers it otherwise."""
    is_corrected = any(each.prompt in prompts and each not in newer for each in row)
    return is_corrected or (bool(row) and row[-1].prompt in prompts)


def _passages(rows: Dataset, processing_class: ProcessingClass, settings: Settings, longest: int) -> Iterator[Passage]:
    settings = replace(settings, packing=False, packing_strategy="bfd", source_shares=None, prompt_loss_weight=0)
    settings = replace(settings, max_masked_fraction=1, on_bad_rows="drop")
    try:
        examples = Preparation(rows, processing_class, settings, "eval").run().dataset
    except DataError:  # as when the template has changed
        return
    for example in examples:
        scored = np.flatnonzero(np.array(example["labels"][1:longest]) != IGNORE)[:_MOST_SCORED_TOKENS] + 1
        if len(scored) and not example.get(IMAGES):
            yield Passage(torch.tensor(example["input_ids"][: scored[-1] + 1]), torch.from_numpy(scored))

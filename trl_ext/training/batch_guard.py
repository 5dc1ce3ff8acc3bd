"""The guard for labels that exist only once a batch is collated."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch

from trl_ext.report import Counts, Report, refusal, tallies
from trl_ext.support import AnyDataset, Row, on_any_rank
from trl_ext.tokens import IGNORE

SAMPLE_ROWS, SAMPLE_ROWS_WITH_IMAGES = 256, 32
MAX_IDLE_STEPS = 20

ModelInputs = dict[str, torch.Tensor]  # a collated batch; some entries are plain numbers or flags
Collate = Callable[[list[Row]], ModelInputs]


def trained_positions(batch: ModelInputs) -> torch.Tensor | None:
    """Which positions of a batch are trained, or None if it doesn't say."""
    if batch.get("shift_labels") is not None:
        return torch.as_tensor(batch["shift_labels"]) != IGNORE
    return None if batch.get("labels") is None else torch.as_tensor(batch["labels"])[..., 1:] != IGNORE


def sample_batches(dataset: AnyDataset, collate: Collate, batch_size: int, rows: int) -> Counts:
    """Collate up to `rows` rows, spread over the dataset if it has a length, and count those without a label."""
    total = Counts(loss_on="what the collator labels")
    with _same_random_state():
        if hasattr(dataset, "__len__"):
            numbers = np.linspace(0, len(dataset) - 1, min(rows, len(dataset))).round().astype(int).tolist()
            numbered = ((number, dataset[number]) for number in numbers)
        else:
            numbered = (pair for pair in enumerate(islice(dataset, rows)))
        while group := list(islice(numbered, batch_size)):
            if (targets := trained_positions(collate([dict(row) for _, row in group]))) is None:
                return total + Counts(notes=["The batches have no 'labels', so they could not be checked."])
            counts = targets.sum(-1).tolist()
            if len(counts) != len(group):  # the collator flattens its rows into one
                counts = [int(trained_positions(collate([dict(row)])).sum()) for _, row in group]  # type: ignore[union-attr]
            masked = tallies(masked_in_batch=[row for (row, _), count in zip(group, counts, strict=True) if not count])
            total += Counts(
                rows_in=len(group), rows_kept=sum(map(bool, counts)), trained_tokens=sum(counts), dropped=masked
            )
    return total


@contextmanager
def _same_random_state() -> Iterator[None]:
    """A collator or a transform may draw random numbers, and looking must not change the run."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Watchdog:
    """Stops a run that goes many steps in a row without a trained token on any rank."""

    def __init__(self) -> None:
        self.idle_steps = 0

    def observe(self, batches: list[ModelInputs], step: int, report: Report) -> None:
        trains = any(targets is None or bool(targets.any()) for targets in map(trained_positions, batches))
        self.idle_steps = 0 if on_any_rank(trains or not batches) else self.idle_steps + 1
        if self.idle_steps >= MAX_IDLE_STEPS:
            raise refusal(
                report,
                f"Stopped at step {step}: {self.idle_steps} train steps in a row had no token to train on. Every label "
                "in their batches is -100. Check the collator and its markers, and that max_length leaves the answers.",
            )

"""Count the labels that exist only once a batch is collated."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch

from trl_ext.core import IGNORE, AnyDataset, ModelInputs, Row
from trl_ext.report import Counts, tallies

SAMPLE_ROWS, SAMPLE_ROWS_WITH_IMAGES = 256, 32

Collate = Callable[[list[Row]], ModelInputs]


def trained_positions(batch: ModelInputs) -> torch.Tensor | None:
    """Return which positions of a batch are trained, or None if it doesn't say."""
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
    """Restore the random state after the block, as a collator or a transform may draw on it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

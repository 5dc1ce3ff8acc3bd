"""Where the rows of a dataset came from, so that a message can name the file and the line."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from datasets import Dataset

from trl_ext.report import Report, Tally


@dataclass
class Origin:
    sources: list[str] = field(default_factory=list)  # each a place without its number, such as "a.csv:"
    source_of_row: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    line_of_row: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    skipped: Tally = field(default_factory=Tally)
    notes: list[str] = field(default_factory=list)
    prepared: dict[str, Any] | None = None  # the split's entry in the manifest of a prepared folder

    def place(self, row: int) -> str:
        return f"{self.sources[self.source_of_row[row]]}{self.line_of_row[row]}" if self.sources else ""

    def add_to(self, report: Report) -> None:
        """Name the lines of the rows that `report` lists, and count those that the reader skipped."""
        if self.sources:
            for tally in (*report.dropped.values(), *report.events.values()):
                tally.places = [self.place(row) for row in tally.rows]
        if self.skipped.count:
            bad = report.dropped.setdefault("bad_row", Tally())
            bad.count += self.skipped.count
            bad.places, bad.detail = self.skipped.places + bad.places, self.skipped.detail
            report.rows_in += self.skipped.count
        for note in self.notes:
            report.note(note)


class LoadedDataset(Dataset):
    """A dataset that knows its origin. What `map`, `filter` or `select` make of it does not."""

    origin: Origin
    rows_loaded: int


def with_origin(dataset: Dataset, origin: Origin) -> LoadedDataset:
    loaded = LoadedDataset(dataset.data, dataset.info, dataset.split, dataset._indices, dataset._fingerprint)
    loaded.origin, loaded.rows_loaded = origin, len(loaded)
    return loaded


def origin_of(dataset: Any) -> Origin:
    origin = getattr(dataset, "origin", None)
    # `filter` copies the dataset's attributes, though the rows are no longer those that were loaded.
    is_stale = isinstance(dataset, LoadedDataset) and len(dataset) != dataset.rows_loaded
    return Origin() if origin is None or is_stale else origin


def select_rows(dataset: Dataset, rows: np.ndarray, *, keep_skipped: bool = True) -> LoadedDataset:
    origin = replace(origin_of(dataset), prepared=None)
    if origin.sources:
        origin.source_of_row, origin.line_of_row = origin.source_of_row[rows], origin.line_of_row[rows]
    if not keep_skipped:
        origin.skipped = Tally()
    return with_origin(dataset.select(rows, keep_in_memory=True), origin)

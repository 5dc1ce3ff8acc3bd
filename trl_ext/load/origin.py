"""Track where the rows of a dataset came from, so that a message can name the file and the line."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import dill
import numpy as np
from datasets import Dataset, IterableDataset

from trl_ext.core import SOURCE_NAME, AnyDataset, Json, Row
from trl_ext.load.loaded import loadings_of, marked
from trl_ext.report import Counts, Report, Tally


class PreparedEntry(NamedTuple):
    """What a prepared folder says of one of its splits."""

    folder: Path
    identity: dict[str, Json]
    report: Report
    chats: np.ndarray | None = None  # as in `Prepared`


@dataclass
class Origin:
    files: list[str] = field(default_factory=list)  # each as written before a line number, such as "a.csv:"
    file_of_row: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    line_of_row: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    sources: list[str] = field(default_factory=list)  # the entries of a mixture or a list, if there are several
    source_of_row: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    skipped: Tally = field(default_factory=Tally)
    unused: dict[str, int] = field(default_factory=dict)  # the columns that loading left out
    columns: dict[str, str] = field(default_factory=dict)  # how loading read each of those that it converted
    notes: list[str] = field(default_factory=list)
    first_row: Row | None = field(default=None, repr=False)  # as the user wrote it, for a question on its columns
    is_converted: bool = False  # each row is in one of TRL's shapes, exactly as loading left it
    prepared: PreparedEntry | None = None
    is_split: bool = False  # the `split` column has been applied, or overruled
    held_out: Dataset | None = None  # the rows that it set aside for evaluation
    has_hold_out: bool = False  # `eval_fraction` has been applied
    all_rows: Callable[[], Dataset] | None = None  # these rows and those of the other splits, if any were left out

    def place(self, row: int) -> str:
        return f"{self.files[self.file_of_row[row]]}{self.line_of_row[row]}" if self.files else ""

    def name(self, row: int) -> str:
        return f"row {row} ({place})" if (place := self.place(row)) else f"row {row}"

    def with_sources(self, entries: Sequence[str], sizes: Sequence[int]) -> "Origin":
        """Make each entry a source, named by its file's stem unless two would share a name."""
        if len(set(entries)) < 2:
            return replace(self, sources=[])
        stems = [Path(entry).name.partition(".")[0] for entry in entries]
        names = stems if len(set(stems) - {"", "*", "**"}) == len(set(entries)) else list(entries)
        return replace(self, sources=names, source_of_row=np.repeat(np.arange(len(names), dtype=np.int32), sizes))

    def added_to(self, report: Report) -> Report:
        """Return `report` with the lines of the rows that it lists, and with the rows that the reader skipped."""

        def placed(tallies: dict[str, Tally]) -> dict[str, Tally]:
            return {key: replace(tally, places=list(map(self.place, tally.rows))) for key, tally in tallies.items()}

        if self.files:
            report = replace(report, dropped=placed(report.dropped), events=placed(report.events))
        skipped = {"bad_row": self.skipped} if self.skipped.count else {}
        return report + Counts(
            rows_in=self.skipped.count, dropped=skipped, columns=self.columns, unused=self.unused, notes=self.notes
        )


class LoadedDataset(Dataset):
    """A dataset that knows its origin. What `filter` or `select` make of it does not."""

    origin: Origin
    rows_loaded: int
    columns_loaded: list[str]
    fingerprint_loaded: str

    def to_iterable_dataset(self, *arguments: Any, **options: Any) -> IterableDataset:
        return marked(super().to_iterable_dataset(*arguments, **options), loadings_of(self))

    def map(self, *arguments: Any, **options: Any) -> Dataset:
        """Map the rows, keeping the choice of split but not the line numbers, which may no longer apply."""
        mapped, origin = super().map(*arguments, **options), origin_of(self)
        if not origin.is_split and not origin.all_rows:
            return mapped
        same = {name: value for name, value in options.items() if name not in ("cache_file_name", "new_fingerprint")}
        all_rows = origin.all_rows and _Mapped(origin.all_rows, arguments, same)
        return with_origin(mapped, Origin(is_split=origin.is_split, all_rows=all_rows))


@dataclass
class _Mapped:
    """A `map` that runs only if its rows are asked for."""

    rows: Callable[[], Dataset]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def __call__(self) -> Dataset:
        return self.rows().map(*self.arguments, **self.options)

    def __deepcopy__(self, memo: object) -> "_Mapped":
        return self

    def __reduce__(self) -> tuple[Callable[..., "_Mapped"], tuple[object, ...]]:
        """Pickle with dill, as `datasets` does, since the function is often a lambda."""
        return _unpickled, (self.rows, dill.dumps((self.arguments, self.options)))


def _unpickled(rows: Callable[[], Dataset], call: bytes) -> _Mapped:
    return _Mapped(rows, *dill.loads(call))


def with_origin(dataset: Dataset, origin: Origin) -> LoadedDataset:
    loaded = LoadedDataset(dataset.data, dataset.info, dataset.split, dataset._indices, dataset._fingerprint)
    for name in ("_format_type", "_format_kwargs", "_format_columns", "_output_all_columns"):
        setattr(loaded, name, getattr(dataset, name))
    loaded.origin, loaded.rows_loaded, loaded.columns_loaded = origin, len(loaded), loaded.column_names
    loaded.fingerprint_loaded = loaded._fingerprint
    return loaded


def origin_of(dataset: object) -> Origin:
    origin = getattr(dataset, "origin", None) or Origin()
    if not isinstance(dataset, LoadedDataset):
        return origin
    # `filter` copies the dataset's attributes, though the rows are no longer those that were loaded.
    if len(dataset) != dataset.rows_loaded:
        return Origin()
    if dataset._fingerprint != dataset.fingerprint_loaded:
        origin = replace(origin, is_converted=False)
    # So do `remove_columns` and `rename_column`, and the held-out rows must keep the form of the others.
    if origin.held_out is None or (now := set(dataset.column_names)) == (before := set(dataset.columns_loaded)):
        return origin
    removed = [name for name in origin.held_out.column_names if name in before - now]
    return replace(origin, held_out=origin.held_out.remove_columns(removed) if now < before else None)


def select_rows(dataset: Dataset, rows: np.ndarray, *, keep_skipped: bool = True) -> LoadedDataset:
    origin = replace(origin_of(dataset), prepared=None)
    if origin.files:
        origin.file_of_row, origin.line_of_row = origin.file_of_row[rows], origin.line_of_row[rows]
    if origin.sources:
        origin.source_of_row = origin.source_of_row[rows]
    if not keep_skipped:
        origin.skipped, origin.unused, origin.held_out = Tally(), {}, None
    return with_origin(dataset.select(rows, keep_in_memory=True), origin)


def as_stream(dataset: AnyDataset) -> AnyDataset:
    """Stream a loaded dataset, with its origin. A prepared one stays as it is."""
    if not isinstance(dataset, Dataset) or origin_of(dataset).prepared:
        return dataset
    origin = origin_of(dataset)
    if origin.sources:
        dataset = dataset.add_column(SOURCE_NAME, np.array(origin.sources, object)[origin.source_of_row])
    stream = marked(dataset.to_iterable_dataset(), loadings_of(dataset))
    stream.origin = origin
    return stream

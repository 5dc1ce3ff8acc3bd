"""Mark a dataset as one that we loaded, with its format and the options that read it.

The mark is in the dataset's `info`. So it outlives `map`, `filter` and `train_test_split`, as an `Origin` doesn't.
"""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from trl_ext.core import AnyDataset, Row

_MARK = "Loaded by trl_ext: "
D = TypeVar("D", bound=AnyDataset)


class Loading(NamedTuple):
    format: str | None = None  # that the rows had before loading converted them. None if they are as they were.
    options: Row | None = None  # those of a command that read another file in the same way
    columns: Sequence[str] = ()  # that the rows of this format had


SETTLED = Loading("settled")  # a run has read these rows, and the columns that it left unread are gone


def loadings_of(dataset: AnyDataset) -> list[Loading]:
    """Return how the dataset's parts were loaded. A dataset that the user made has none."""
    lines = (dataset.info.description or "").splitlines() if isinstance(dataset, AnyDataset) else []
    return [Loading(*json.loads(line.removeprefix(_MARK))) for line in lines if line.startswith(_MARK)]


def marked(dataset: D, loadings: Iterable[Loading]) -> D:
    """Mark a dataset that we have made or opened. Never pass the user's own, which this would change."""
    dataset.info.description = "\n".join(dict.fromkeys(_MARK + json.dumps(loading) for loading in loadings))
    return dataset


def formats_with(column: str, dataset: AnyDataset) -> set[str | None]:
    """Return the formats of the files that brought this column, or of all if it came later."""
    loadings = loadings_of(dataset)
    with_it = [loading for loading in loadings if column in loading.columns]
    return {loading.format for loading in with_it or loadings}


def reading_options(dataset: AnyDataset) -> list[Row]:
    """Return each set of options that a part of the dataset was read with."""
    found = {json.dumps(loading.options): loading.options for loading in loadings_of(dataset)}
    return list(filter(None, found.values()))

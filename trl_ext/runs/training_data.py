"""Find the rows that a run trained again. It stores only their digests."""

from dataclasses import replace

import numpy as np
import yaml
from datasets import Dataset

from trl_ext.core import Settings, column_names
from trl_ext.errors import DataError, UsageError
from trl_ext.load import DataSpec, load_splits, origin_of, row_digests, select_rows
from trl_ext.runs.held_out import HeldOut
from trl_ext.runs.run import Run


def shows_its_prompts(rows: object) -> bool:
    return isinstance(rows, Dataset) and not origin_of(rows).prepared and "input_ids" not in column_names(rows)


def trained_rows(run: Run, settings: Settings, descendant: Run | None = None) -> Dataset | None:
    """Read the data that the run's recipe names, and keep the rows that the run is known to have trained."""
    try:
        spec = DataSpec.from_options(run.recipe_from_here)
        if not spec.names_data:
            return None
        rows = load_splits(spec, replace(settings, eval_fraction=None))["train"]
    except (DataError, UsageError, ValueError, OSError, yaml.YAMLError):
        return None
    if descendant and not shows_its_prompts(rows):
        return None
    return trained_among(rows, run, settings, descendant) if isinstance(rows, Dataset) else None


def trained_among(rows: Dataset, run: Run, settings: Settings, descendant: Run | None = None) -> Dataset | None:
    if origin_of(rows).prepared:  # its training split is apart already
        return rows
    seen, digests = HeldOut.seen_by(run), np.array(row_digests(rows, settings), np.uint64)
    # An earlier release recorded only the rows that it held out.
    is_trained = np.isin(digests, seen.trained) if len(seen.trained) else ~np.isin(digests, seen.held_out)
    if descendant and (inherited := HeldOut.seen_by(descendant)).is_whole:
        is_trained &= np.isin(digests, inherited.trained)  # another run may have taken this one's folder since
    return select_rows(rows, np.flatnonzero(is_trained), keep_skipped=False) if is_trained.any() else None

"""Load the training and evaluation rows that a run's options name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import datasets
from trl import DatasetMixtureConfig

from trl_ext.core import AnyDataset, Settings
from trl_ext.errors import DataError
from trl_ext.load.loader import Loader
from trl_ext.load.local import is_ours_to_read
from trl_ext.load.mixture import load_mixture
from trl_ext.load.origin import as_stream, origin_of
from trl_ext.load.splits.chooser import NoSuchSplit, Splits
from trl_ext.load.splits.holdout import training_and_held_out
from trl_ext.load.splits.parts import PartKey


@dataclass(frozen=True)
class DataSpec:
    """Where a run's rows come from. A mixture that has entries is used in place of `name`."""

    name: str  # a path, a glob or a Hub name
    config_name: str | None = None
    mixture: DatasetMixtureConfig = field(default_factory=DatasetMixtureConfig)
    eval_name: str | None = None
    train_split: str = "train"
    test_split: str = "test"
    columns: Mapping[str, str] | None = None
    encoding: str | None = None
    streaming: bool = False
    needs_eval: bool = False


def load_splits(spec: DataSpec, settings: Settings, *, only_eval: bool = False) -> dict[str, AnyDataset]:
    """Return the "train" split, and "eval" if the run has one. `only_eval` spares the first where it can."""
    fraction = settings.eval_fraction or spec.mixture.test_split_size
    test = None if spec.test_split == "test" else spec.test_split  # unset, validation will do
    evaluation, evaluated = None, set()
    if spec.eval_name:
        named = replace(spec, name=spec.eval_name, config_name=None, mixture=DatasetMixtureConfig())
        with _opened(named, settings, set()) as data:
            evaluation, evaluated = data.for_evaluation(test), data.evaluated
        if only_eval:
            return {"eval": evaluation}
    training = None
    with _opened(spec, settings, evaluated) as data:
        if not fraction and not spec.eval_name and (spec.needs_eval or only_eval):
            evaluation = data.held_out(test)
            if spec.needs_eval and evaluation is None:
                raise data.absent(spec.test_split)
        if not only_eval or evaluation is None:
            training = data.rows(spec.train_split)
        if fraction and origin_of(training).prepared and (evaluation := data.held_out(test)) is None:
            raise ValueError(
                "This folder was prepared without an evaluation split. Prepare it again with eval_fraction."
            )
    training, held_out = training_and_held_out(training, settings, share=fraction)
    splits = {"train": training, "eval": held_out if evaluation is None else evaluation}
    streams = spec.mixture.streaming if spec.mixture.datasets else spec.streaming
    return {role: as_stream(rows) if streams else rows for role, rows in splits.items() if rows is not None}


@contextmanager
def _opened(spec: DataSpec, settings: Settings, evaluated: set[PartKey]) -> Iterator[Splits]:
    """Open the data without the files that are `evaluated`."""
    ignored = settings.ignore_columns or ()
    loader = Loader(spec.columns, settings.on_bad_rows, spec.encoding, settings.dataset_text_field, ignored)
    loader.evaluated = evaluated
    if spec.mixture.datasets:
        data = Splits.of_datasets("The mixture", {"train": load_mixture(spec.mixture, loader)}, ignored)
    elif is_ours_to_read(spec.name, spec.config_name):
        data = loader.open([spec.name])
    else:
        _require_apart(spec.name, spec.config_name, spec.train_split, evaluated)
        found = datasets.load_dataset(spec.name, name=spec.config_name, streaming=spec.streaming)
        if loader.names.mapping:
            found = {name: loader.names.of_dataset(split) for name, split in found.items()}
        data = Splits.of_datasets(spec.name, found, ignored)
    try:
        yield data
    except NoSuchSplit as error:
        fix = "Set dataset_train_split or dataset_test_split; or for evaluation, eval_dataset_name or eval_fraction."
        raise ValueError(f"{error.cause} {fix}") from None
    loader.names.require_mapping_used()


def _require_apart(name: str, config_name: str | None, split: str, evaluated: set[PartKey]) -> None:
    """Refuse an evaluation file in a folder that `datasets` reads, as it can't be left out there."""
    if evaluated and Path(name).is_dir():
        files = (datasets.load_dataset_builder(name, config_name).config.data_files or {}).get(split, ())
        if both := {Path(file).resolve() for file in files} & {file for file, _ in evaluated}:
            raise DataError(
                f"{min(both)} is named by eval_dataset_name, and is also in the {split!r} split of {name}. Move it out "
                "of that folder, or out of the `data_files` in the folder's README.md."
            )

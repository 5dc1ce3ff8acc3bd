"""Load the training and evaluation rows that a run's options name."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import datasets
from trl import DatasetMixtureConfig

from trl_ext.core import AnyDataset, Json, Row, Settings, column_names
from trl_ext.errors import DataError, UsageError, warn
from trl_ext.load.data import open_source
from trl_ext.load.loaded import marked
from trl_ext.load.loader import Loader
from trl_ext.load.local import is_ours_to_read
from trl_ext.load.mixture import DatasetConfig, load_mixture
from trl_ext.load.names import AbsentColumns
from trl_ext.load.origin import as_stream, origin_of
from trl_ext.load.scope import finished_shape
from trl_ext.load.splits.chooser import NoSuchSplit, Splits
from trl_ext.load.splits.holdout import training_and_held_out
from trl_ext.load.splits.parts import PartKey
from trl_ext.load.splits.seen import Seen
from trl_ext.load.splits.split_column import not_split_columns, undivided, validation_and_test
from trl_ext.load.templates import Templates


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
    templates: Templates | None = None
    image_folder: str | None = None
    takes_eval: bool = False  # the data's own evaluation split, if it has one
    rows: object = None  # data from Python, in place of `name`: a dataset, a dict of splits, or what `load_data` takes

    @classmethod
    def from_options(cls, values: Row, **further: Any) -> Self:
        """Read the options of a command or a recipe. Those that `values` lacks have their defaults."""
        mixture = {spec.name: values[spec.name] for spec in fields(DatasetMixtureConfig) if spec.name in values}
        entries = mixture.get("datasets")
        if isinstance(entries, list):
            mixture["datasets"] = [DatasetConfig(**entry) if isinstance(entry, dict) else entry for entry in entries]
        return cls(
            values.get("dataset_name") or "",
            values.get("dataset_config"),
            DatasetMixtureConfig(**copy.deepcopy(mixture)),
            values.get("eval_dataset_name"),
            values.get("dataset_train_split", "train"),
            values.get("dataset_test_split", "test"),
            _column_mapping(values.get("dataset_columns") or {}),
            values.get("dataset_encoding"),
            values.get("dataset_streaming", False),
            templates=Templates.among(values),
            image_folder=values.get("image_folder"),
            **further,
        )

    @property
    def names_data(self) -> bool:
        return bool(self.name or self.mixture.datasets or self.rows is not None)


def _column_mapping(given: Json) -> dict[str, str]:
    try:
        pairs = given
        if isinstance(given, str):
            pairs = json.loads(given) if given.startswith("{") else [pair.split("=") for pair in given.split(",")]
        return {str(old): new.strip() for old, new in dict(pairs).items()}
    except (ValueError, TypeError, AttributeError):
        raise UsageError(f"dataset_columns={given!r} is not valid. Write Query=question,Reply=answer.") from None


def load_splits(
    spec: DataSpec, settings: Settings, *, only_eval: bool = False, seen: Seen | None = None
) -> dict[str, AnyDataset]:
    """Return the "train" split, and "eval" if the run has one. `only_eval` spares the first where it can.

    Of data with both validation and test rows, "eval" has the first and "test" the second.
    """
    fraction = settings.eval_fraction or spec.mixture.test_split_size
    test = None if spec.test_split == "test" else spec.test_split  # unset, validation will do
    evaluation, validation, evaluated = None, None, set()
    takes_both = not (test or settings.legacy_hold_out)
    if spec.eval_name:
        named = replace(spec, name=spec.eval_name, config_name=None, mixture=DatasetMixtureConfig(), rows=None)
        with _opened(named, settings, set()) as data:
            evaluation, evaluated = data.for_evaluation(test), data.evaluated
            validation = data.validation_beside_test() if takes_both else None
        if only_eval:
            return _evaluation_splits(evaluation, validation, settings)
    training = None
    with _opened(spec, settings, evaluated) as data:
        if not fraction and not spec.eval_name and (spec.needs_eval or spec.takes_eval or only_eval):
            evaluation = data.held_out(test)
            if spec.needs_eval and evaluation is None:
                raise data.absent(spec.test_split)
            validation = data.validation_beside_test() if takes_both else None
        if not only_eval or evaluation is None:
            training = data.rows(spec.train_split)
        if fraction and origin_of(training).prepared and (evaluation := data.held_out(test)) is None:
            raise ValueError(
                "This folder was prepared without an evaluation split. Prepare it again with eval_fraction."
            )
    training, held_out = training_and_held_out(training, settings, share=fraction, seen=seen)
    if fraction and evaluation is None:  # drawn from the training rows, whatever a column calls them
        splits = {"train": training, "eval": held_out}
    else:
        splits = {"train": training} | _evaluation_splits(
            held_out if evaluation is None else evaluation, validation, settings
        )
    streams = spec.mixture.streaming if spec.mixture.datasets else spec.streaming
    return {role: as_stream(rows) if streams else rows for role, rows in splits.items() if rows is not None}


def _evaluation_splits(
    rows: AnyDataset | None, validation: AnyDataset | None, settings: Settings
) -> dict[str, AnyDataset]:
    pair = validation_and_test(rows, settings) if validation is None else (validation, rows)
    return {role: split for role, split in zip(("eval", "test"), pair, strict=True) if split is not None}


@contextmanager
def _opened(spec: DataSpec, settings: Settings, evaluated: set[PartKey]) -> Iterator[Splits]:
    """Open the data without the files that are `evaluated`."""
    ignored = not_split_columns(settings)
    loader = Loader(
        spec.columns,
        settings.on_bad_rows,
        spec.encoding,
        settings.dataset_text_field,
        ignored,
        spec.templates,
        spec.image_folder,
    )
    loader.evaluated = evaluated
    if spec.mixture.datasets:
        data = Splits.of_datasets("The mixture", {"train": load_mixture(spec.mixture, loader)}, ignored)
    elif isinstance(spec.rows, AnyDataset):
        data = _of_own_datasets({"train": spec.rows}, loader, settings)
    elif isinstance(spec.rows, datasets.DatasetDict | datasets.IterableDatasetDict):
        data = _of_own_datasets(spec.rows, loader, settings)
    elif spec.rows is not None:
        data = open_source(spec.rows, loader)
    elif is_ours_to_read(spec.name, spec.config_name):
        data = loader.open([spec.name])
    else:
        _require_apart(spec.name, spec.config_name, spec.train_split, evaluated)
        found = datasets.load_dataset(spec.name, name=spec.config_name, streaming=spec.streaming)
        data = _of_datasets(spec.name, found, loader)
    try:
        yield data
    except NoSuchSplit as error:
        fix = "Set dataset_train_split or dataset_test_split; or for evaluation, eval_dataset_name or eval_fraction."
        raise ValueError(f"{error.cause} {fix}") from None
    loader.names.require_mapping_used()


def _of_datasets(place: str, splits: Mapping[str, AnyDataset], loader: Loader) -> Splits:
    """Only a split that is asked for is converted. Another may be a test split without answers."""
    data = Splits.of_datasets(place, splits, loader.ignored)
    return replace(data, read=lambda parts: loader.adopt(data.read(parts), place))


def _of_own_datasets(splits: Mapping[str, AnyDataset], loader: Loader, settings: Settings) -> Splits:
    """`with_format` copies a dataset, so that the user's own gets no mark."""
    is_finished = all(finished_shape(rows, settings) for rows in splits.values())
    if loader.names.mapping or loader.templates or (loader.image_folder and not is_finished):
        return _of_datasets("The dataset", {name: rows.with_format(None) for name, rows in splits.items()}, loader)

    def whole(rows: AnyDataset) -> AnyDataset:
        if not is_finished:
            return rows
        if loader.image_folder:
            rows = marked(loader.adopt(rows, "The dataset"), ())
        return undivided(rows, ())

    data = Splits.of_datasets("The dataset", splits, loader.ignored)
    return replace(data, read=lambda parts: whole(data.read(parts)))


def load_as_the_run_did(
    spec: DataSpec, settings: Settings, readings: list[Row], *, only_eval: bool = True
) -> dict[str, AnyDataset]:
    """Load data to evaluate with the one of a run's `readings` that fits it, unless `spec` has its own."""
    fitting, errors = [], []
    for stored in map(DataSpec.from_options, [] if spec.templates else readings):
        folder = spec.image_folder or (stored.image_folder if Path(stored.image_folder or "").is_dir() else None)
        options: Row = {
            "columns": spec.columns or stored.columns,
            "templates": stored.templates,
            "image_folder": folder,
        }
        try:
            fitting.append(load_splits(replace(spec, **options), settings, only_eval=only_eval))
        except AbsentColumns as error:
            errors.append((error, stored.templates.fields if stored.templates else []))
    if len(fitting) > 1:
        raise DataError("Several entries of the run's mixture have templates that fit this data. Give its own.")
    if fitting:
        return fitting[0]
    splits = load_splits(spec, settings, only_eval=only_eval) if all(error.has_none for error, _ in errors) else {}
    columns = {name for rows in splits.values() for name in column_names(rows)}
    for absence, named in errors:
        if not absence.has_none or columns.intersection(named):
            raise DataError(
                f"The data is read as the run read its own. {absence} Or give this data's --dataset_columns, or its "
                "--prompt and --answer."
            )
    if errors:
        warn("The data has none of the columns that the run named, so it is read by its own format.")
    return splits


def _require_apart(name: str, config_name: str | None, split: str, evaluated: set[PartKey]) -> None:
    """Refuse an evaluation file in a folder that `datasets` reads, as it can't be left out there."""
    if evaluated and Path(name).is_dir():
        files = (datasets.load_dataset_builder(name, config_name).config.data_files or {}).get(split, ())
        if both := {Path(file).resolve() for file in files} & {file for file, _ in evaluated}:
            raise DataError(
                f"{min(both)} is named by eval_dataset_name, and is also in the {split!r} split of {name}. Move it out "
                "of that folder, or out of the `data_files` in the folder's README.md."
            )

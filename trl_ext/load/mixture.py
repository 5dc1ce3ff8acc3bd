"""Load TRL's dataset mixtures, with local files read by our loader."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from datasets import Dataset, ReadInstruction, concatenate_datasets
from trl import DatasetMixtureConfig, get_dataset
from trl.scripts.utils import DatasetConfig as Entry

from trl_ext.core import AnyDataset
from trl_ext.errors import warn
from trl_ext.load.files.paths import FORMATS
from trl_ext.load.files.typed_rows import dataset_records
from trl_ext.load.intake import join
from trl_ext.load.loaded import loadings_of, marked
from trl_ext.load.loader import Loader
from trl_ext.load.local import OTHER_FORMAT, is_ours_to_read
from trl_ext.load.origin import Origin, origin_of, select_rows, with_origin
from trl_ext.load.splits.chooser import NoSuchSplit
from trl_ext.load.splits.split_column import split_by_column
from trl_ext.load.templates import Templates

_BUILDERS = {"json": (".jsonl", ".ndjson", ".json"), "csv": (".csv", ".tsv"), "parquet": (".parquet",)}


@dataclass
class DatasetConfig(Entry):
    """An entry of TRL's `DatasetMixtureConfig`, with the templates that `load_data` takes."""

    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    reasoning: str | None = None


def load_mixture(mixture: DatasetMixtureConfig, loader: Loader) -> AnyDataset:
    entries = mixture.datasets
    _check(entries)
    fractions = [entry.fraction for entry in entries]
    has_templates = any(Templates.among(vars(entry)) for entry in entries)
    by_datasets = not (any(map(_is_ours, entries)) or has_templates or loader.rewrites_rows)
    if by_datasets and mixture.streaming and not loader.names.mapping:
        return _training_rows(loader.adopt(_from_datasets(mixture, entries), "The mixture"), entries, loader)
    if by_datasets and (not loader.names.mapping or not any(fractions)):
        parts = [_from_datasets(mixture, [replace(entry, fraction=None)]) for entry in entries]
        parts = [_training_rows(part, [entry], loader) for part, entry in zip(parts, entries, strict=True)]
        parts = [loader.adopt(part, "The mixture") for part in parts]
        combine = concatenate_datasets
        if mixture.streaming:
            return combine(parts)
    else:
        parts, combine = [_load_entry(entry, mixture, loader) for entry in entries], join
    names, notes = [_name_of(entry, entries) for entry in entries], []
    if any(fractions):
        scale = min(len(part) / fraction for part, fraction in zip(parts, fractions, strict=True) if fraction)
        for index, (part, fraction) in enumerate(zip(parts, fractions, strict=True)):
            parts[index] = select_rows(part, np.arange(round(scale * fraction)))
            if unused := len(part) - len(parts[index]):
                notes.append(
                    f"The mixture's fractions leave out {unused:,} of the {len(part):,} rows of {names[index]}."
                )
                warn(notes[-1])
    mixed = combine(parts)
    origin = origin_of(mixed) if combine is join else Origin()
    origin = replace(origin, notes=list(dict.fromkeys(origin.notes + notes)), is_split=True)
    if divided := [origin_of(part) for part in parts if origin_of(part).held_out is not None]:
        origin.notes += [note for own in divided for note in own.notes if note not in origin.notes]
        origin.columns = origin.columns | {name: how for own in divided for name, how in own.columns.items()}
        # What `datasets` read was divided before its columns were renamed.
        held_out = [own.held_out if combine is join else loader.names.of_dataset(own.held_out) for own in divided]
        origin.held_out = combine(held_out)
        marked(origin.held_out, loadings_of(mixed))
        origin.all_rows = partial(_with_held_out_rows, combine, parts)
    return with_origin(mixed, origin.with_sources(names, list(map(len, parts))))


def _with_held_out_rows(combine: Callable[[list[Dataset]], Dataset], parts: list[Dataset]) -> Dataset:
    origins = list(map(origin_of, parts))
    return combine(
        [own.all_rows() if own.held_out and own.all_rows else part for part, own in zip(parts, origins, strict=True)]
    )


def _training_rows(dataset: AnyDataset, entries: list[Entry], loader: Loader) -> AnyDataset:
    """Apply the `split` column to what `datasets` read. An entry that names another split means all of that."""
    are_for_training = all(entry.split.startswith("train") for entry in entries)
    return split_by_column(dataset, loader.ignored).train if are_for_training else dataset


def _name_of(entry: Entry, entries: list[Entry]) -> str:
    """Name an entry by its file or path. Where two share that, add their config's name or their split."""

    def place(entry: Entry) -> str:
        files = entry.data_files.get(entry.split) if isinstance(entry.data_files, dict) else entry.data_files
        file = files if isinstance(files, str) else files[0] if files else ""
        return str(Path("" if entry.path in _BUILDERS else entry.path, entry.data_dir or "", file))

    rivals = [other for other in entries if place(other) == place(entry)]
    telling = [key for key in ("name", "split") if any(getattr(other, key) != getattr(entry, key) for other in rivals)]
    return " ".join([place(entry), *(str(getattr(entry, key)) for key in telling)])


def _check(entries: list[Entry]) -> None:
    if not isinstance(entries, list) or not all(isinstance(getattr(entry, "path", None), str) for entry in entries):
        raise ValueError("`datasets` must be a list of entries that each have a path, as in `- path: chats.jsonl`.")
    for entry in entries:
        if not isinstance(entry.split, str) or not entry.split.strip():
            raise ValueError(f"{entry.path} has split={entry.split!r} in the mixture. Name a split, or leave it out.")
    fractions = [entry.fraction for entry in entries]
    is_valid = all(isinstance(share, int | float) and share >= 0 for share in fractions) and any(fractions)
    if not is_valid and any(share is not None for share in fractions):
        raise ValueError(
            f"The mixture has the fractions {fractions}. Set `fraction` on every dataset or on none, to numbers that "
            "are at least 0 and not all 0."
        )


def _from_datasets(mixture: DatasetMixtureConfig, entries: list[Entry]) -> AnyDataset:
    return get_dataset(replace(mixture, datasets=entries, test_split_size=None))["train"]


def _is_ours(entry: Entry) -> bool:
    if not entry.data_files and entry.path not in _BUILDERS:
        return is_ours_to_read(entry.path, entry.name)
    files = str(entry.data_files or entry.data_dir or "")
    is_readable = entry.path in _BUILDERS or Path(entry.path).is_dir()
    return is_readable and bool(files) and "://" not in files and not OTHER_FORMAT.search(files)


def _load_entry(entry: Entry, mixture: DatasetMixtureConfig, loader: Loader) -> Dataset:
    loader.names.use(Templates.among(vars(entry)) or loader.templates)
    loader.only_columns, loader.readers.formats = entry.columns, _BUILDERS.get(entry.path, FORMATS)
    if not _is_ours(entry):
        dataset = _from_datasets(replace(mixture, streaming=False), [replace(entry, fraction=None)])
        rows = loader.build(f"{entry.path} row ", dataset_records(dataset), dataset.features)
        return _training_rows(rows, [entry], loader)
    wanted = set(re.findall(r"(?:^|\+)\s*([\w.]*)", entry.split))  # as in train[:10%]+test
    try:
        splits = {name: _local_rows(entry, loader, name) for name in sorted(wanted)}
    except NoSuchSplit as error:
        raise ValueError(f"In the mixture, {error.cause} Set its `split`.") from None
    if entry.split in splits:
        return splits[entry.split]
    slices = ReadInstruction.from_spec(entry.split).to_absolute({name: len(splits[name]) for name in wanted})
    return join([select_rows(splits[cut.splitname], np.arange(cut.from_, cut.to)) for cut in slices])


def _local_rows(entry: Entry, loader: Loader, split: str) -> Dataset:
    root = Path("" if entry.path in _BUILDERS else entry.path, entry.data_dir or "").expanduser()
    if not (files := entry.data_files):
        return loader.open([root], keeps_saved=False).rows(split)
    if isinstance(files, dict) and split == "all":
        return join([_local_rows(replace(entry, data_files=names), loader, "all") for names in files.values()])
    if isinstance(files, dict) and split not in files:
        raise NoSuchSplit(f"{entry.path} has the splits {list(files)} and no {split!r}.")
    names = files[split] if isinstance(files, dict) else files
    data = loader.open([root / name for name in ([names] if isinstance(names, str) else names)], keeps_saved=False)
    try:
        return data.rows(split)
    except NoSuchSplit:  # the entry says that these files are that split
        if split == "train" or len({part.split for part in data.parts}) > 1:
            raise
        return data.rows("train")

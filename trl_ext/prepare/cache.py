"""Prepared splits on disk, keyed on what they were made from."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow as pa

from trl_ext.core import (
    Identity,
    changed_files,
    collect,
    digest,
    in_the_cache,
    new_folder,
    open_arrow,
    stored_json,
    write_arrow,
    write_with_checksums,
)
from trl_ext.errors import DataError, warn
from trl_ext.report import Counts, Report

FORMAT_VERSION = 1
_ENTRY_FILE = "entry.json"
_ARRAY_FILES = ("row_numbers.npy", "digests.npy", "goes_on.npy")  # in the order of `PipelineOutput`

# Where the finished tables go.
Sink = Callable[[Iterable[pa.Table], pa.Schema], datasets.Dataset]


class PipelineOutput(NamedTuple):
    dataset: datasets.Dataset
    report: Report
    row_numbers: np.ndarray  # of each example, before any packing
    digests: np.ndarray  # of the rows
    goes_on: np.ndarray  # for each example that isn't packed, whether the next is of the same unrolled chat


@cache
def _code_digest() -> str:
    """Hash our code, so that a release that corrects a label isn't served the old one."""
    package = Path(__file__).parents[1]
    code = [file.read_text(encoding="utf-8") for file in sorted(package.rglob("*.py"))]
    return digest([code, version("transformers"), version("tokenizers")])


def cached(identity: Identity, build: Callable[[Sink], PipelineOutput]) -> PipelineOutput:
    folder = in_the_cache(digest([FORMAT_VERSION, _code_digest(), identity]))
    root = folder.parent
    if folder.exists():
        with suppress(DataError), stored_json(folder / _ENTRY_FILE, FORMAT_VERSION) as entry:
            if not changed_files(folder / _ENTRY_FILE, entry):
                return _read(folder, "Read from the cache.")
        shutil.rmtree(folder, ignore_errors=True)
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        warn(f"The prepared data is not cached: {error}. Set HF_DATASETS_CACHE to a folder that can be written.")
    if not os.access(root, os.W_OK):
        return build(collect)
    try:
        _write(folder, build)
    except OSError as error:
        if not folder.exists():  # if it does, another process got there first
            fix = "Free some space, or set HF_DATASETS_CACHE"
            raise OSError(
                error.errno, f"Can't cache the prepared data in {root}: {error.strerror or error}. {fix}."
            ) from error
    return _read(folder)


def _write(folder: Path, build: Callable[[Sink], PipelineOutput]) -> None:
    with new_folder(folder) as partial:

        def sink(tables: Iterable[pa.Table], schema: pa.Schema) -> datasets.Dataset:
            write_arrow(partial / "data.arrow", tables, schema)
            return open_arrow(partial / "data.arrow")

        dataset, report, *arrays = build(sink)
        del dataset  # Windows can't rename a folder with a mapped file in it
        for name, array in zip(_ARRAY_FILES, arrays, strict=True):
            np.save(partial / name, array)
        write_with_checksums(partial / _ENTRY_FILE, {"format_version": FORMAT_VERSION, "report": report.to_dict()})


def _read(folder: Path, *notes: str) -> PipelineOutput:
    with stored_json(folder / _ENTRY_FILE, FORMAT_VERSION) as entry:
        report = Report.from_dict(entry["report"]) + Counts(notes=list(notes))
    arrays = [np.load(folder / name) for name in _ARRAY_FILES]
    return PipelineOutput(open_arrow(folder / "data.arrow", folder.name), report, *arrays)

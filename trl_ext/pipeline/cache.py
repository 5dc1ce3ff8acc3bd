"""Prepared splits on disk, keyed on what they were made from."""

import os
import shutil
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow as pa

from trl_ext.errors import DataError, warn
from trl_ext.pipeline.identity import Identity, digest
from trl_ext.report import Report
from trl_ext.support import collect, new_folder, open_arrow, read_versioned, write_arrow, write_json

FORMAT_VERSION = 1

# Where the finished tables go.
Sink = Callable[[Iterable[pa.Table], pa.Schema], datasets.Dataset]


class Built(NamedTuple):
    dataset: datasets.Dataset
    report: Report
    source_rows: np.ndarray  # of each example, before any packing


@cache
def _code_digest() -> str:
    """A release that corrects a label must not be served the old one."""
    sources = [file.read_text(encoding="utf-8") for file in sorted(Path(__file__).parent.parent.rglob("*.py"))]
    return digest([sources, version("transformers"), version("tokenizers")])


def cached(identity: Identity, build: Callable[[Sink], Built]) -> Built:
    root = Path(datasets.config.HF_DATASETS_CACHE) / "trl_ext"
    folder = root / digest([FORMAT_VERSION, _code_digest(), identity])
    if folder.exists():
        try:
            built = _read(folder)
            built.report.note("Read from the cache.")
            return built
        except (DataError, OSError, ValueError, KeyError, EOFError):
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
            error.add_note(f"While caching prepared data in {root}. Free some space, or set HF_DATASETS_CACHE.")
            raise
    return _read(folder)


def _write(folder: Path, build: Callable[[Sink], Built]) -> None:
    with new_folder(folder) as partial:

        def sink(tables: Iterable[pa.Table], schema: pa.Schema) -> datasets.Dataset:
            write_arrow(partial / "data.arrow", tables, schema)
            return open_arrow(partial / "data.arrow")

        dataset, report, source_rows = build(sink)
        entry = {"format_version": FORMAT_VERSION, "size": len(dataset), "report": report.to_dict()}
        del dataset  # Windows can't rename a folder with a mapped file in it
        np.save(partial / "source_rows.npy", source_rows)
        write_json(partial / "entry.json", entry)


def _read(folder: Path) -> Built:
    entry = read_versioned(folder / "entry.json", FORMAT_VERSION)
    dataset = open_arrow(folder / "data.arrow", folder.name)
    if len(dataset) != entry["size"]:
        raise DataError(f"{folder} is cut off")
    return Built(dataset, Report.from_dict(entry["report"]), np.load(folder / "source_rows.npy"))

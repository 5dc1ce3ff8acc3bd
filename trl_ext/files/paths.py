"""A file, folder or glob to the files that it names."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from trl_ext.errors import DataError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
_NOT_DATA = ("README", "LICENSE", "LICENCE")

Location = str | os.PathLike[str]


class Found(NamedTuple):
    files: list[Path]
    in_other_formats: list[Path]


def format_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in FORMATS else None


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()


def find_files(location: Location, formats: Sequence[str] = FORMATS) -> Found:
    path = Path(location).expanduser()
    if path.is_file() or is_saved_dataset(path):
        return Found([path], [])
    if path.is_dir():
        names = [file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts)]
    else:
        names = [Path(name) for name in glob.glob(str(path), recursive=True)]
    found = Found([], [])
    for file in sorted(file for file in names if file.is_file() and file.stem.upper() not in _NOT_DATA):
        (found.files if format_of(file) in formats else found.in_other_formats).append(file)
    if not found.files:
        cause = f"holds no {', '.join(formats)} file" if names or path.is_dir() else "does not exist"
        raise DataError(f"{location} {cause}. Check the path; the working directory is {Path.cwd()}.")
    return found


def not_read(files: Sequence[Path], reason: str) -> str:
    more = f" and {len(files) - 10:,} more" * (len(files) > 10)
    return f"Not read, as {reason}: {', '.join(map(str, files[:10]))}{more}."

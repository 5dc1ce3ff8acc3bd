"""Find the files that a path, a folder or a glob names."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trl_ext.errors import DataError
from trl_ext.report import one_line

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.(txt|md|rst))?|~\$.*", re.IGNORECASE)  # or Excel's lock file

Location = str | os.PathLike[str]


class Found(NamedTuple):
    files: list[Path]
    in_other_formats: list[Path]
    is_search: bool  # the files weren't named one by one


def format_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in FORMATS else None


def is_saved_dataset(path: Path) -> bool:
    if (path / "dataset_dict.json").is_file():
        return True
    if not (path / "state.json").is_file():
        return False
    with (path / "state.json").open("rb") as state:  # other programs write a file of that name too
        return b'"_data_files"' in state.read(1000) or (path / "dataset_info.json").is_file()


def find_files(location: Location, formats: Sequence[str] = FORMATS) -> Found:
    path = Path(location).expanduser()
    if path.is_file() or is_saved_dataset(path):
        return Found([path], [], is_search=False)
    names = list(files_under(path) if path.is_dir() else map(Path, glob.glob(str(path), recursive=True)))
    found = Found([], [], is_search=True)
    for file in sorted(file for file in names if not file.is_dir() and not _ABOUT_THE_DATA.fullmatch(file.name)):
        (found.files if format_of(file) in formats else found.in_other_formats).append(file)
    if not found.files:
        cause = f"contains no {', '.join(formats)} file" if names or path.is_dir() else "does not exist"
        raise DataError(f"{location} {cause}. Check the path; the working directory is {Path.cwd()}.")
    return found


def files_under(root: Path) -> Iterator[Path]:
    """Yield the files under `root`, except hidden ones.

    A link is followed, unless it leads to a folder that is read anyway, or to one above.
    """
    home = root.resolve()
    seen = {home, *home.parents}
    for folder, subfolders, files in os.walk(root, onerror=_refuse, followlinks=True):
        entered = []
        for name in sorted(subfolders):
            real, is_link = Path(folder, name).resolve(), Path(folder, name).is_symlink()
            is_inside = real.is_relative_to(home) and not any(p.startswith(".") for p in real.relative_to(home).parts)
            if not name.startswith(".") and real not in seen and not (is_link and is_inside):
                seen.add(real)
                entered.append(name)
        subfolders[:] = entered
        yield from (Path(folder, name) for name in files if not name.startswith("."))


def _refuse(error: OSError) -> None:
    raise DataError(f"{error.filename} can't be listed: {error.strerror}. Make it readable, or move it away.")


def some_of(files: Sequence[Location], count: int = 10) -> str:
    shown = ", ".join(one_line(str(file)) for file in files[:count])
    return f"{shown} and {len(files) - count:,} more" if len(files) > count else shown

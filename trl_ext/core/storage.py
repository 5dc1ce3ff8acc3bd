"""Write files atomically, and build datasets in bounded memory."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path

import datasets
import pyarrow as pa
import xxhash
from datasets import Dataset
from datasets.table import InMemoryTable, MemoryMappedTable

from trl_ext.core.batches import Json
from trl_ext.errors import DataError

MEMORY_BUDGET_BYTES = 512 << 20


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    with new_file(path) as partial:
        partial.write_bytes(content)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_name(path)
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, document: Json) -> None:
    write_text(path, json.dumps(document, indent=2) + "\n")


def in_the_cache(name: str) -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "trl_ext", name)


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


@contextmanager
def stored_json(path: Path, newest_known: int) -> Iterator[dict[str, Json]]:
    """Yield the content of one of our JSON files.

    Raise if its format is too new, or the block reads a key that it lacks.
    """
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if (version := document["format_version"]) > newest_known:
            raise DataError(
                f"{path} has format version {version}, and this release reads up to {newest_known}. Upgrade trl_ext."
            )
        yield document
    except DataError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path} is missing or damaged ({cause}). Copy it again, or write it anew.") from error


def write_with_checksums(path: Path, document: dict[str, Json]) -> None:
    """Write `document` with a checksum of each file in its folder, and one of itself."""
    files = [file for file in sorted(path.parent.rglob("*")) if file.is_file()]
    document = document | {"files": {file.relative_to(path.parent).as_posix(): _checksum(file) for file in files}}
    write_json(path, document | {"checksum": digest(document)})


def changed_files(path: Path, document: dict[str, Json]) -> list[Path]:
    """Return the files that changed since `write_with_checksums`."""
    if document["checksum"] != digest({key: value for key, value in document.items() if key != "checksum"}):
        return [path]
    files = {path.parent / name: checksum for name, checksum in document["files"].items()}
    return [file for file, checksum in files.items() if not file.is_file() or _checksum(file) != checksum]


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder that becomes `path` once it is complete. A `path` that isn't empty is never replaced."""
    partial = _partial_name(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.rglob("*"):
            if file.is_file():
                file.chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask, and servers must read it
                _flush(file)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="trl_ext-", ignore_cleanup_errors=True)


def write_arrow(path: Path, tables: Iterable[pa.Table], schema: pa.Schema) -> None:
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for table in tables:
            writer.write_table(table)


def open_arrow(path: Path, fingerprint: str | None = None) -> Dataset:
    # Without a fingerprint, `datasets` would hash the whole table to make one.
    return Dataset(MemoryMappedTable.from_file(str(path)), fingerprint=fingerprint or uuid.uuid4().hex)


def is_over_budget(size: int) -> bool:
    return size > MEMORY_BUDGET_BYTES


def collect(tables: Iterable[pa.Table], schema: pa.Schema) -> Dataset:
    """Return a dataset of `tables`: in memory while it is small, else mapped from a file that lasts until exit."""
    remaining = iter(tables)
    held, size = [], 0
    for table in remaining:
        held.append(table)
        size += table.nbytes
        if is_over_budget(size):
            path = Path(_scratch_folder().name, f"{uuid.uuid4().hex}.arrow")
            write_arrow(path, chain((held.pop(0) for _ in range(len(held))), remaining), schema)
            return open_arrow(path)
    whole = pa.concat_tables(held) if held else schema.empty_table()
    return Dataset(InMemoryTable(whole), fingerprint=uuid.uuid4().hex)


def discard(dataset: Dataset) -> None:
    """Free the disk space of a dataset from `collect` that is no longer needed."""
    if os.name == "posix":  # elsewhere a mapped file can't be removed, and goes at exit
        for file in dataset.cache_files:
            Path(file["filename"]).unlink()


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not empty. Choose another --output_dir, or remove it yourself.")

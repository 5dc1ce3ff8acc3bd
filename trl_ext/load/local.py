"""Decide which names are local paths for our loader, and which go to `datasets`."""

import glob
import re
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from trl_ext.dialects import IMAGE_COLUMNS
from trl_ext.load.files.paths import files_under, format_of, is_saved_dataset
from trl_ext.load.finding_images import is_filled

OTHER_FORMAT = re.compile(r"\.(arrow|bz2|lz4|tar|xz|zip|zst)\b")  # those that `datasets` reads


def is_local(name: str) -> bool:
    path = Path(name).expanduser()
    return path.exists() or format_of(path) is not None or glob.has_magic(name) or name.startswith((".", "/", "~"))


def is_ours_to_read(name: str, config_name: str | None) -> bool:
    """Return whether our loader reads `name`.

    A repository whose card says which files to read, and a folder of images or other formats, go to `datasets`.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir() or is_saved_dataset(folder):
        return is_local(name)
    card = folder / "README.md"
    if card.is_file() and (config_name or re.search(rb"^(configs|dataset_info):", card.read_bytes(), re.MULTILINE)):
        return False
    files = list(files_under(folder))
    parquet = next((file for file in files if file.suffix == ".parquet"), None)
    with suppress(pa.ArrowException, OSError):  # our reader names a damaged file
        for column in IMAGE_COLUMNS.intersection(pq.read_schema(parquet).names if parquet else ()):
            if any(is_filled(batch[column]) for batch in pq.ParquetFile(parquet).iter_batches(16, columns=[column])):
                return False
    if any(OTHER_FORMAT.search(file.name) for file in files) and not any(map(format_of, files)):
        return False
    return all(file.name != "metadata.jsonl" for file in files)

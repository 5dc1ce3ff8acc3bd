"""Files of a run that are never pushed or exported. The run's state names each by a digest of its content.

One copy is in the run's folder, for all its checkpoints, as those may be pushed with all that they hold. Another is in
the cache, where an export finds it.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import datasets
import xxhash

from trl_ext.core import in_the_cache, write_bytes
from trl_ext.runs.folder import RunFolder

Kind = Literal["trained", "replay"]


def keep_private(run: RunFolder, kind: Kind, content: bytes) -> str:
    """Return the file's key. A failure to write is left for the reader to report, as the model must be saved."""
    key = xxhash.xxh3_64_hexdigest(content)
    for file in _copies(run, kind, key)[: 1 + datasets.is_caching_enabled()]:
        if not file.is_file() or file.stat().st_size != len(content):
            with suppress(OSError):
                write_bytes(file, content)
    return key


def find_private(run: RunFolder, kind: Kind, key: str) -> bytes | None:
    for file in filter(Path.is_file, _copies(run, kind, Path(key).name)):
        if xxhash.xxh3_64_hexdigest(content := file.read_bytes()) == key:
            return content
    return None


def _copies(run: RunFolder, kind: Kind, key: str) -> list[Path]:
    # A stock `push_to_hub` leaves out what starts with an underscore.
    return [run.home.folder / f"_trl_ext_{kind}_{key}", in_the_cache(f"{kind}-{key}")]

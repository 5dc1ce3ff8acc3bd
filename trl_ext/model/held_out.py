"""Remember which rows a run held out, so that `evaluate` scores those and no others.

The run's folder gets only their digests, as it may be published. The rows themselves go to the cache.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
from datasets import Dataset

from trl_ext.core import (
    Settings,
    changed_files,
    column_names,
    digest,
    new_folder,
    open_arrow,
    read_batches,
    stored_json,
    write_arrow,
    write_json,
    write_with_checksums,
)
from trl_ext.errors import DataError, warn
from trl_ext.load import Origin, origin_of, row_digests, select_rows, with_origin
from trl_ext.model.run_files import HELD_OUT_FILE
from trl_ext.prepare import DataDigest

_VERSION = 1
_PER_ROW = ("file_of_row", "line_of_row", "source_of_row")


@dataclass(frozen=True)
class HeldOut:
    digests: list[int]  # of each row, whatever its dialect
    key: str  # of the rows as they were given, and so of their folder in the cache

    @classmethod
    def remember(cls, rows: Dataset, settings: Settings) -> "HeldOut":
        origin, columns = origin_of(rows), column_names(rows)
        places = {name: getattr(origin, name) for name in ("files", "sources")}
        places |= {name: getattr(origin, name).tolist() for name in _PER_ROW}
        held_out = cls(
            row_digests(rows, settings), digest([DataDigest(read_batches(rows, columns)).hexdigest(), places])
        )
        if datasets.is_caching_enabled() and not held_out._folder.exists():
            with suppress(OSError), new_folder(held_out._folder) as partial:  # without it, `evaluate` asks for the data
                write_arrow(partial / "rows.arrow", read_batches(rows, columns), rows.data.table.select(columns).schema)
                write_with_checksums(partial / "origin.json", {"format_version": _VERSION, "origin": places})
        return held_out

    @classmethod
    def read(cls, run: str) -> "HeldOut | None":
        if not Path(run, HELD_OUT_FILE).is_file():
            return None
        with stored_json(Path(run, HELD_OUT_FILE), _VERSION) as document:
            return cls([int(text, 16) for text in document["digests"].split()], document["key"])

    def write(self, folder: Path) -> None:
        digests = " ".join(f"{value:x}" for value in self.digests)
        write_json(folder / HELD_OUT_FILE, {"format_version": _VERSION, "key": self.key, "digests": digests})

    @property
    def _folder(self) -> Path:
        return Path(datasets.config.HF_DATASETS_CACHE, "trl_ext", f"held-out-{Path(self.key).name}")

    def cached_rows(self) -> Dataset | None:
        with suppress(DataError), stored_json(self._folder / "origin.json", _VERSION) as document:
            if not changed_files(self._folder / "origin.json", document):
                stored = document["origin"]
                origin = Origin(**stored | {name: np.array(stored[name], np.int64) for name in _PER_ROW})
                return with_origin(open_arrow(self._folder / "rows.arrow"), origin)
        return None

    def found_in(self, rows: Dataset, settings: Settings) -> Dataset | None:
        """Return the held-out rows if `rows` are the run's data, as they are if most of those are among them."""
        digests = np.array(row_digests(rows, settings), np.uint64)
        wanted = np.unique(np.array(self.digests, np.uint64))
        found = np.isin(wanted, digests).sum()
        if 2 * found <= len(wanted):
            return None
        if (cached := self.cached_rows()) is not None:
            return cached
        if found < len(wanted):
            warn(f"{len(wanted) - found:,} of the run's {len(wanted):,} held-out rows are no longer in the data.")
        return select_rows(rows, np.flatnonzero(np.isin(digests, wanted)), keep_skipped=False)

"""Remember which rows a run held out and which it trained, so that `evaluate` and later runs tell them apart.

The run's folder may be published, so it gets only digests, and the held-out rows themselves go to the cache. The
digests of the trained rows are neither pushed nor exported: an export finds them in the cache.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import datasets
import numpy as np
from datasets import Dataset

from trl_ext.core import (
    Row,
    Settings,
    changed_files,
    column_names,
    digest,
    in_the_cache,
    new_folder,
    open_arrow,
    read_batches,
    stored_json,
    write_arrow,
    write_json,
    write_with_checksums,
)
from trl_ext.errors import DataError, warn
from trl_ext.load import SETTLED, Origin, Seen, image_paths, marked, origin_of, row_digests, select_rows, with_origin
from trl_ext.prepare import DataDigest
from trl_ext.runs.folder import RunFolder
from trl_ext.runs.private_files import find_private, keep_private

HELD_OUT_FILE, _VERSION = "trl_ext_held_out.json", 1
_PER_ROW = ("file_of_row", "line_of_row", "source_of_row")


@dataclass(frozen=True)
class HeldOut:
    digests: list[int] = field(default_factory=list)  # of each row, whatever its dialect
    key: str = ""  # of the rows as they were given, and so of their folder in the cache
    seen: Seen | None = None  # what the model that is saved was trained on

    @classmethod
    def remember(cls, rows: Dataset, settings: Settings, *, has_images: bool) -> "HeldOut":
        origin, columns = origin_of(rows), column_names(rows)
        places = {name: getattr(origin, name) for name in ("files", "sources")}
        places |= {name: getattr(origin, name).tolist() for name in _PER_ROW}
        held_out = cls(
            row_digests(rows, settings), digest([DataDigest(read_batches(rows, columns)).hexdigest(), places])
        )
        if datasets.is_caching_enabled() and not held_out._folder.exists():
            with suppress(OSError), new_folder(held_out._folder) as partial:  # without it, `evaluate` asks for the data
                write_arrow(partial / "rows.arrow", read_batches(rows, columns), rows.data.table.select(columns).schema)
                images = image_paths(rows, settings) if has_images else []
                write_with_checksums(
                    partial / "origin.json", {"format_version": _VERSION, "origin": places, "images": images}
                )
        return held_out

    @classmethod
    def read(cls, folder: Path) -> "HeldOut | None":
        if not (folder / HELD_OUT_FILE).is_file():
            return None
        with stored_json(folder / HELD_OUT_FILE, _VERSION) as document:
            digests = [int(text, 16) for text in document["digests"].split()]
            return cls(digests, document["key"]) if digests else None

    @classmethod
    def seen_by(cls, run: RunFolder) -> Seen:
        """Return what a run, a checkpoint or an export was trained on. Of any other model, nothing is known."""
        if not run.name or not any(run.folder.glob("trl_ext_*.json")):
            return Seen()
        held_out = cls.read(run.folder) or cls()
        seen = Seen(held_out=np.array(held_out.digests, np.uint64), is_whole=False, name=run.name)
        with suppress(DataError), stored_json(run.folder / HELD_OUT_FILE, _VERSION) as document:
            stored = document["trained"]  # earlier releases stored none
            if (trained := find_private(run, "trained", stored["key"])) is not None:
                return replace(seen, trained=np.frombuffer(trained, "<u8"), is_whole=stored["is_whole"])
        return seen

    def write(self, folder: Path) -> None:
        digests = " ".join(f"{value:x}" for value in self.digests)
        document: Row = {"format_version": _VERSION, "key": self.key, "digests": digests}
        if self.seen is not None:
            key = keep_private(RunFolder(folder), "trained", self.seen.trained.astype("<u8").tobytes())
            document["trained"] = {"key": key, "is_whole": self.seen.is_whole}
        write_json(folder / HELD_OUT_FILE, document)

    @property
    def _folder(self) -> Path:
        return in_the_cache(f"held-out-{Path(self.key).name}")

    def cached_rows(self) -> Dataset | None:
        """Return the rows, unless they are gone from the cache or their images have moved."""
        with suppress(DataError), stored_json(self._folder / "origin.json", _VERSION) as document:
            has_its_images = all(Path(path).is_file() for path in document.get("images", ()))
            if has_its_images and not changed_files(self._folder / "origin.json", document):
                stored = document["origin"]
                origin = Origin(**stored | {name: np.array(stored[name], np.int64) for name in _PER_ROW})
                return with_origin(marked(open_arrow(self._folder / "rows.arrow"), [SETTLED]), origin)
        return None

    def found_in(self, rows: Dataset, settings: Settings) -> Dataset | None:
        """Return the held-out rows if `rows` are the run's data, as they are if most of those are among them."""
        digests = np.array(row_digests(rows, settings), np.uint64)
        wanted = np.unique(np.array(self.digests, np.uint64))
        found = np.isin(wanted, digests).sum()
        if 2 * found <= len(wanted):
            return None
        if (cached := self.cached_rows()) is not None and row_digests(cached, settings) == self.digests:
            return cached
        if found < len(wanted):
            warn(f"{len(wanted) - found:,} of the run's {len(wanted):,} held-out rows are no longer in the data.")
        return select_rows(rows, np.flatnonzero(np.isin(digests, wanted)), keep_skipped=False)

"""Open a `save_to_disk` folder, which may be one that `trl-ext prepare` wrote."""

from pathlib import Path

import numpy as np
from datasets import Dataset, load_from_disk

from trl_ext.core import changed_files, stored_json
from trl_ext.errors import DataError
from trl_ext.legacy import with_later_options
from trl_ext.load.origin import Origin, PreparedEntry, with_origin
from trl_ext.report import REPORT_FILE, REPORT_VERSION, Report

MANIFEST_FILE, MANIFEST_VERSION = "trl_ext_manifest.json", 2
CHATS_FILE = "trl_ext_chats_{}.npy"


def is_prepared(folder: Path) -> bool:
    """Return whether it is a prepared folder, or a split of one."""
    return any((root.expanduser() / MANIFEST_FILE).is_file() for root in (folder, folder.parent))


def read_saved(folder: Path) -> dict[str, Dataset]:
    """Return the splits of a `save_to_disk` folder. Those that we prepared carry their manifest entry."""
    root = folder if (folder / "dataset_dict.json").is_file() else folder.resolve().parent
    entries = _entries(root, folder) if (root / MANIFEST_FILE).exists() else {}
    try:
        saved = load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise DataError(f"{folder} is not a complete saved dataset ({error}). Copy or write it again.") from error
    splits = dict(saved) if isinstance(saved, dict) else {"train": saved}
    for name, dataset in splits.items():
        if entry := entries.get(stored := name if root == folder else folder.resolve().name):
            if len(dataset) != (size := entry.identity["size"]):
                raise DataError(f"{folder} has {len(dataset)} {stored} rows, not the {size} written. Prepare it again.")
            splits[name] = with_origin(dataset, Origin(prepared=entry))
    return splits


def _entries(root: Path, opened: Path) -> dict[str, PreparedEntry]:
    with stored_json(root / MANIFEST_FILE, MANIFEST_VERSION) as manifest:
        # A folder of version 1 may have no checksums.
        changed = changed_files(root / MANIFEST_FILE, manifest) if manifest.keys() & {"files", "checksum"} else []
        for file in changed:
            if file.parent == root or file.resolve().is_relative_to(opened.resolve()):
                raise DataError(f"{file} was changed or removed after it was prepared. Copy or prepare {root} again.")
        with stored_json(root / REPORT_FILE, REPORT_VERSION) as document:
            reports = {name: Report.from_dict(stored) for name, stored in document["splits"].items()}
        entries = {}
        for name in {*reports, *manifest["splits"]}:
            identity = manifest["splits"][name]
            essential = {key: identity[key] for key in ("data", "tokenizer", "chat_template", "size")}
            chats = np.load(file) if (file := root / CHATS_FILE.format(name)).is_file() else None
            entries[name] = PreparedEntry(root, with_later_options(identity | essential), reports[name], chats)
    return entries

"""The folder that `trl-ext prepare` writes: a `datasets` folder with its reports and a manifest."""

from collections.abc import Mapping
from pathlib import Path

from datasets import Dataset, DatasetDict, load_from_disk

from trl_ext.errors import DataError
from trl_ext.files import Origin, PreparedEntry, with_origin
from trl_ext.pipeline.identity import with_later_options
from trl_ext.pipeline.prepare import Prepared
from trl_ext.report import REPORT_FILE, REPORT_VERSION, Report, report_document
from trl_ext.rows import WEIGHTS
from trl_ext.support import changed_files, new_folder, stored_json, write_json, write_with_checksums

FORMAT_VERSION = 2  # which has loss weights. A folder without any is written as 1, for older releases to open.
MANIFEST_FILE = "trl_ext_manifest.json"


def is_prepared(folder: Path) -> bool:
    """Whether it is such a folder, or a split of one."""
    return any((root.expanduser() / MANIFEST_FILE).is_file() for root in (folder, folder.parent))


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not empty. Choose another --output_dir, or remove it yourself.")


def write_prepared(folder: Path, splits: Mapping[str, Prepared]) -> None:
    require_unused(folder)
    with new_folder(folder.resolve()) as partial:
        DatasetDict({name: split.dataset for name, split in splits.items()}).save_to_disk(partial)
        write_json(partial / REPORT_FILE, report_document({name: split.report for name, split in splits.items()}))
        identities = {name: split._identity() for name, split in splits.items()}
        version = 2 if any(WEIGHTS in split.dataset.column_names for split in splits.values()) else 1
        write_with_checksums(partial / MANIFEST_FILE, {"format_version": version, "splits": identities})


def read_saved(folder: Path) -> dict[str, Dataset]:
    """The splits of a `save_to_disk` folder. Those that we prepared carry their manifest entry."""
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
    with stored_json(root / MANIFEST_FILE, FORMAT_VERSION) as manifest:
        # The first release wrote no checksums.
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
            entries[name] = PreparedEntry(root, with_later_options(identity | essential), reports[name])
    return entries

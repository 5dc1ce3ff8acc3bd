"""The folder that `trl-ext prepare` writes: a `datasets` folder with its reports and a manifest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict, load_from_disk

from trl_ext.errors import DataError
from trl_ext.files import Origin, with_origin
from trl_ext.report import REPORT_FILE, REPORT_VERSION, Report, report_document
from trl_ext.support import new_folder, read_versioned, write_json

FORMAT_VERSION = 1
MANIFEST_FILE = "trl_ext_manifest.json"


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not empty. Choose another --output_dir, or remove it yourself.")


def write_prepared(
    folder: Path,
    datasets: Mapping[str, Dataset],
    reports: Mapping[str, Report],
    identities: Mapping[str, dict[str, Any]],
) -> None:
    require_unused(folder)
    with new_folder(folder.resolve()) as partial:
        DatasetDict(datasets).save_to_disk(partial)
        write_json(partial / REPORT_FILE, report_document(reports))
        write_json(partial / MANIFEST_FILE, {"format_version": FORMAT_VERSION, "splits": dict(identities)})


def read_saved(folder: Path) -> dict[str, Dataset]:
    """The splits of a `save_to_disk` folder. Those that we prepared carry their manifest entry."""
    try:
        saved = load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise DataError(f"{folder} is not a complete saved dataset ({error}). Copy or write it again.") from error
    splits = dict(saved) if isinstance(saved, dict) else {"train": saved}
    root = folder if isinstance(saved, dict) else folder.resolve().parent
    if not (root / MANIFEST_FILE).exists():
        return splits
    identities = read_versioned(root / MANIFEST_FILE, FORMAT_VERSION)["splits"]
    reports = read_versioned(root / REPORT_FILE, REPORT_VERSION)["splits"]
    for name, dataset in splits.items():
        stored = name if root == folder else folder.resolve().name
        if stored in identities:
            if len(dataset) != (written := identities[stored]["size"]):
                raise DataError(
                    f"{folder} has {len(dataset)} {stored} rows, not the {written} written. Prepare it again."
                )
            entry = {"folder": str(root), "identity": identities[stored], "report": reports[stored]}
            splits[name] = with_origin(dataset, Origin(prepared=entry))
    return splits

"""Write the folder of `trl-ext prepare`: a `datasets` folder with its reports and a manifest."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from datasets import DatasetDict

from trl_ext.core import new_folder, require_unused, write_json, write_with_checksums
from trl_ext.errors import DataError
from trl_ext.load import CHATS_FILE, MANIFEST_FILE, MANIFEST_VERSION
from trl_ext.prepare.preparation import Prepared
from trl_ext.report import REPORT_FILE, report_document


def write_prepared(folder: Path, splits: Mapping[str, Prepared]) -> None:
    require_unused(folder)
    if any(split.vision for split in splits.values()):
        raise DataError("A prepared folder can't hold images. Train on the data itself, whose preparation is cached.")
    with new_folder(folder.resolve()) as partial:
        DatasetDict({name: split.dataset for name, split in splits.items()}).save_to_disk(partial)
        write_json(partial / REPORT_FILE, report_document({name: split.report for name, split in splits.items()}))
        for name, split in splits.items():
            if split.chats is not None:
                np.save(partial / CHATS_FILE.format(name), split.chats)
        identities = {name: split.identity() for name, split in splits.items()}
        write_with_checksums(partial / MANIFEST_FILE, {"format_version": MANIFEST_VERSION, "splits": identities})

"""Tell a column of classes from one that says whether to train a row."""

from itertools import repeat

from datasets import Dataset

from trl_ext.core import AnyDataset, python_rows, read_batches
from trl_ext.dialects import VAGUE_MARKS, as_boolean, is_blank
from trl_ext.load.origin import origin_of


def class_columns(dataset: AnyDataset) -> list[str]:
    """Return the columns with a mark's name that aren't boolean throughout. A "false" in them is a class too.

    A stream can't be seen ahead, and a column may be boolean in one file of several. `RowReader` refuses such a mix.
    """
    if not isinstance(dataset, Dataset):
        return []
    return [name for name in dataset.column_names if name.strip().lower() in VAGUE_MARKS and _is_class(dataset, name)]


def _is_class(dataset: Dataset, column: str) -> bool:
    origin = origin_of(dataset)
    files = origin.file_of_row if origin.files else origin.source_of_row if origin.sources else repeat(0)
    values = (row[column] for batch in read_batches(dataset, [column]) for row in python_rows(batch))
    filled: set[int] = set()
    with_classes: set[int] = set()
    for file, value in zip(files, values, strict=False):
        if file not in with_classes and not is_blank(value):
            filled.add(file)
            if as_boolean(value) is None:
                with_classes.add(file)
    return bool(filled) and filled == with_classes

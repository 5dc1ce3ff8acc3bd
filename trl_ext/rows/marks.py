"""Columns that say whether a row may be trained at all."""

from contextlib import suppress
from itertools import repeat

from datasets import Dataset

from trl_ext.errors import DataError
from trl_ext.files import origin_of
from trl_ext.rows.flags import LOSS_FLAGS, MASK_FLAGS, WEIGHT_KEYS, as_boolean, as_flag, is_blank
from trl_ext.support import AnyDataset, Json, python_rows, read_batches

ROW_WEIGHTS = (*WEIGHT_KEYS, "sample_weight")
KTO_TAGS = ("kto_tag", "tag", "label")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
MARK_COLUMNS = (*MEDIA, *KTO_TAGS, *ROW_WEIGHTS, *MASK_FLAGS, *LOSS_FLAGS)
_VAGUE = ("tag", "label", *LOSS_FLAGS)


def is_mark(name: str, value: Json) -> bool:
    """Under the vaguer names, whatever isn't true or false is data: a class, a topic, a measured loss."""
    return name not in _VAGUE or as_boolean(value) is not None


def class_columns(dataset: AnyDataset) -> list[str]:
    """Those with a mark's name that aren't boolean throughout, so that a "false" in them is a class too.

    A stream can't be seen ahead, and a column may be boolean in one file of several. `RowReader` refuses such a mix.
    """
    if not isinstance(dataset, Dataset):
        return []
    return [name for name in dataset.column_names if name.strip().lower() in _VAGUE and _is_class(dataset, name)]


def _is_class(dataset: Dataset, column: str) -> bool:
    origin = origin_of(dataset)
    sources = origin.source_of_row if origin.sources else origin.entry_of_row if origin.entries else repeat(0)
    values = (row[column] for batch in read_batches(dataset, [column]) for row in python_rows(batch))
    filled: set[int] = set()
    with_classes: set[int] = set()
    for source, value in zip(sources, values, strict=False):
        if source not in with_classes and not is_blank(value):
            filled.add(source)
            if as_boolean(value) is None:
                with_classes.add(source)
    return bool(filled) and filled == with_classes


def cause_to_leave_out(name: str, written: str, value: Json, *, is_prompt_completion: bool) -> str | None:
    """The key of `report.CAUSES` for which a mark leaves its row out. `written` is the column's name in the data.

    What is wrong here is wrong with the column, so it is no bad row that could be dropped.
    """
    ignore = f"set ignore_columns={[written]}"
    if name in MEDIA:
        if value == "[]":  # as a CSV file has it
            return None
        kind = name.removesuffix("s")
        only = " Only SFTTrainer takes images, with a vision model." if kind == "image" else ""
        raise DataError(
            f"The column {written!r} is filled, and the rows would be trained without their {kind}.{only} If their "
            f"text stands alone, {ignore}."
        )
    if name in ROW_WEIGHTS:
        if (weight := _as_number(value)) not in (0, 1):
            raise DataError(
                f"The column {written!r} isn't 0 or 1 throughout. To weigh each row's loss by it, set "
                f"weight_column={written!r}. If it means something else, {ignore}."
            )
        return None if weight else "switched_off"
    if (flag := as_flag(value)) is None:
        places = " A mask of tokens belongs in 'assistant_masks', and a message's flag on that message."
        raise DataError(
            f"The column {written!r} isn't true or false throughout, so it doesn't say which rows to train."
            f"{places if name in MASK_FLAGS else ''} To train without it, {ignore}."
        )
    if name == "label" and not is_prompt_completion:
        raise DataError(
            f"The column {written!r} is true or false, which may mark undesirable answers or be a class. To leave the "
            f"false rows out, rename it to 'kto_tag' (`dataset_columns`, or `columns` in load_data). To train every "
            f"row, {ignore}."
        )
    if name in KTO_TAGS:
        return None if flag else "undesirable"
    return "switched_off" if flag == MASK_FLAGS.get(name, False) else None


def _as_number(value: Json) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        return float(value)
    return as_boolean(value)

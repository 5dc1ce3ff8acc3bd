"""Read marks: the columns that say whether a row may be trained at all."""

from contextlib import suppress

from trl_ext.core import Json
from trl_ext.dialects.columns.flags import LOSS_FLAGS, MASK_FLAGS, WEIGHT_KEYS, as_boolean, as_flag
from trl_ext.errors import DataError

ROW_WEIGHTS = (*WEIGHT_KEYS, "sample_weight")
KTO_TAGS = ("kto_tag", "tag", "label")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
MARK_COLUMNS = (*MEDIA, *KTO_TAGS, *ROW_WEIGHTS, *MASK_FLAGS, *LOSS_FLAGS)
VAGUE_MARKS = ("tag", "label", *LOSS_FLAGS)


def is_mark(name: str, value: Json) -> bool:
    """Return whether `value` says whether to train the row.

    Under an ambiguous name, whatever isn't true or false is data: a class, a topic, a measured loss.
    """
    return name not in VAGUE_MARKS or as_boolean(value) is not None


def cause_to_leave_out(name: str, written: str, value: Json, *, is_prompt_completion: bool) -> str | None:
    """Return the key of `report.CAUSES` for which a mark leaves its row out.

    `written` is the column's name in the data.

    What is wrong here is wrong with the column, so it is no bad row that could be dropped.
    """
    ignore = f"set ignore_columns={[written]}"
    if name in MEDIA:
        if value == "[]":  # as a CSV file has it
            return None
        kind = name.removesuffix("s")
        only = " Rows with images can't be tokenized beforehand." if kind == "image" else ""
        raise DataError(
            f"The column {written!r} is filled, and the rows would be trained without their {kind}.{only} If their "
            f"text stands alone, {ignore}."
        )
    if name in ROW_WEIGHTS:
        if (weight := as_number(value)) not in (0, 1):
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


def as_number(value: Json) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        return float(value)
    return as_boolean(value)

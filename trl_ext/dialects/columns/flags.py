"""The ways to write yes and no, and the names under which they say what is trained."""

from trl_ext.core import Json

WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
LOSS_FLAGS = ("loss", "train", "trainable", "training")
# These names can mean nothing else. Each maps to the value that turns training off.
MASK_FLAGS = {"loss_mask": False, "disable_loss": True}

_BOOLEANS = {"true": True, "false": False}
_FLAGS = _BOOLEANS | dict.fromkeys(("yes", "1", "1.0"), True) | dict.fromkeys(("no", "0", "0.0"), False)


def as_boolean(value: Json) -> bool | None:
    """True or false, also as a table spells it. 0 and 1 may be classes, so they are neither."""
    return _BOOLEANS.get(str(value).strip().lower()) if isinstance(value, bool | str) else None


def as_flag(value: Json) -> bool | None:
    """
    >>> [as_flag(value) for value in (False, "FALSE", 0, "yes", 0.37, [1])]
    [False, False, False, True, None, None]
    """
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, int | float | str) else None


def is_blank(value: Json) -> bool:
    """pandas writes NaN for none."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value == []

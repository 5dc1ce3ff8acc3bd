"""Read the spellings of yes and no, and list the keys that say what is trained."""

from trl_ext.core import Json

WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
LOSS_FLAGS = ("loss", "train", "trainable", "training")
# These names can mean nothing else. Each maps to the value that turns training off.
MASK_FLAGS = {"loss_mask": False, "disable_loss": True}

_BOOLEANS = {"true": True, "false": False}
_FLAGS = _BOOLEANS | dict.fromkeys(("yes", "1", "1.0"), True) | dict.fromkeys(("no", "0", "0.0"), False)


def as_boolean(value: Json) -> bool | None:
    """Return `value` as a boolean if it is one or spells one, else None."""
    return _BOOLEANS.get(str(value).strip().lower()) if isinstance(value, bool | str) else None


def as_flag(value: Json) -> bool | None:
    """Return `value` as a boolean if it is any spelling of yes or no, else None.

    >>> [as_flag(value) for value in (False, "FALSE", 0, "yes", 0.37, [1])]
    [False, False, False, True, None, None]
    """
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, int | float | str) else None


def is_blank(value: Json) -> bool:
    """Return whether `value` is missing or empty. pandas writes NaN for none."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value == []

"""The records that every reader yields, and what a reader may ask about column names."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from trl_ext.core import Json, Row
from trl_ext.errors import BadRow, DataError

# The line on which a row starts, the row or what is wrong with it, and about how many characters it has.
Record = tuple[int, Row | BadRow, int]
Tell = Callable[[str], None]  # for what a reader guessed or left out


class KnownNames(Protocol):
    keeps_unnamed: bool  # columns of a table that have no header, such as the index that pandas writes

    def required_in(self, names: Sequence[str]) -> list[str]:
        """Return the required columns of the best shape among `names`, or none if no shape fits."""

    def used_in(self, names: Sequence[str]) -> list[str]:
        """Return the required and optional columns of that shape."""

    def is_message(self, value: Json) -> bool:
        """Return whether `value` is an item of a conversation, and not a row."""


def as_row(value: Json, known: KnownNames) -> Row | BadRow:
    if isinstance(value, (dict, BadRow)):
        return value
    if isinstance(value, list) and value and known.is_message(value[0]):
        return {"messages": value}
    return BadRow(f"a row must be a JSON object or a list of messages, not {type(value).__name__}")


def distinct_names(names: Sequence[str], known: KnownNames, place: str) -> list[str]:
    """Number the repeated names of a header. Raise if a repeated one is a column that is trained on."""
    used = {name.strip().lower() for name in known.used_in(names)}
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[plain := name.strip().lower()] += 1
        if seen[plain] > 1 and plain in used:
            raise DataError(f"{place}: the header repeats {[plain]}. Rename or remove one of the two columns.")
        distinct.append(f"{name} ({seen[plain]})" if name and seen[plain] > 1 else name)
    return distinct

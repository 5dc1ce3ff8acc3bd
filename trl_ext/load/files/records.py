"""What every reader gives, and what it may ask about the names that it finds."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from trl_ext.core import Json, Row
from trl_ext.errors import BadRow, DataError

# The line on which a row starts, the row or what is wrong with it, and about how many characters it has.
Record = tuple[int, Row | BadRow, int]
Tell = Callable[[str], None]  # for what a reader guessed or left out


class KnownNames(Protocol):
    def required_in(self, names: Sequence[str]) -> list[str]:
        """Those that make a row of some shape, or none."""

    def used_in(self, names: Sequence[str]) -> list[str]:
        """Those, and the shape's optional ones."""

    def is_message(self, value: Json) -> bool:
        """Whether `value` is an item of a conversation, and no row."""


def as_row(value: Json, known: KnownNames) -> Row | BadRow:
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and value and known.is_message(value[0]):
        return {"messages": value}
    return BadRow(f"a row must be a JSON object or a list of messages, not {type(value).__name__}")


def distinct_names(names: Sequence[str], known: KnownNames, place: str) -> list[str]:
    """A name that stands twice gets a number. If it is one that is trained on, there is no telling which to take."""
    used = {name.strip().lower() for name in known.used_in(names)}
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[plain := name.strip().lower()] += 1
        if seen[plain] > 1 and plain in used:
            raise DataError(f"{place}: the header repeats {[plain]}. Rename or remove one of the two columns.")
        distinct.append(f"{name} ({seen[plain]})" if name and seen[plain] > 1 else name)
    return distinct

"""An example as text: what passes from rendering to tokenization."""

from collections.abc import Sequence
from typing import NamedTuple


class Rendered(NamedTuple):
    text: str
    spans: Sequence[tuple[int, int]] | None  # the characters to train, or None for all of them
    stops: Sequence[str | None] = ()  # what ends each trained turn
    events: Sequence[str] = ()  # keys of `report.EVENTS`
    cause: str = "empty"  # why it has nothing to train, should that be so
    cuts: Sequence[int] = ()  # no token may cross these, which makes a quoted control token plain text
    is_chat: bool = True  # a chat template writes its own BOS

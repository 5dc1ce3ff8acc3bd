"""The shortcut for plain chats: learn the template's own text once per pattern of roles, then only verify it."""

import re
from bisect import bisect_right
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from trl_ext.errors import BadRow
from trl_ext.rows import Message
from trl_ext.spans.conversation import Reader, Reading
from trl_ext.spans.turns import Turn

_SLOT = re.compile(r"zSlot(\d+)z")
_ROWS_PER_JINJA_CHECK = 200


class _Layout(NamedTuple):
    pieces: list[str]  # the template's text, with a gap for content at each odd index
    slots: list[int]  # the message that fills each gap
    # Each turn's message, its start and its end as (piece, offset in it), and its stop.
    turns: list[tuple[int, int, int, int, int, str | None]]


class Layouts:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.template = reader, reader.template
        self._layout = lru_cache(2048)(self._learn)
        self._rows = 0
        self._prefill_start = ""
        with suppress(BadRow):
            self._prefill_start = reader.grammar.prefill.lstrip()[:1]

    def read(self, messages: list[Message]) -> Reading | None:
        """The reading of a chat of roles and contents alone, or None if it needs the exact path."""
        try:
            contents = [message["content"] for message in messages]
            if sum(map(len, messages)) != 2 * len(messages) or self.reader.markup.occurs_in("".join(contents)):
                return None
        except (KeyError, TypeError):
            return None
        stripped = [content.strip() for content in contents]
        if self._prefill_start and any(content.startswith(self._prefill_start) for content in stripped):
            return None  # the generation prompt may reach into the answer
        if (layout := self._layout(tuple([message["role"] for message in messages]))) is None:
            return None

        pieces = layout.pieces.copy()
        pieces[1::2] = [contents[slot] for slot in layout.slots]
        text = "".join(pieces)
        # MiniJinja's idea of whitespace is not Python's, so it only confirms rows with nothing to trim.
        if stripped != contents or not self._is_confirmed_quickly(messages, text):
            try:
                real = self.template.render(messages)
            except BadRow:
                return None
            if real != text:
                pieces[1::2] = [stripped[slot] for slot in layout.slots]
                if real != (text := "".join(pieces)):
                    return None
        starts = [0, *accumulate(map(len, pieces))]
        return Reading(text, [Turn(m, starts[a] + x, starts[b] + y, stop) for m, a, x, b, y, stop in layout.turns])

    def _is_confirmed_quickly(self, messages: list[Message], text: str) -> bool:
        if self.template.render_quickly(messages) != text:
            return False
        self._rows += 1
        if self._rows % _ROWS_PER_JINJA_CHECK == 1 and self.template.render(messages) != text:
            self.template.stop_rendering_quickly()
            return False
        return True

    def _learn(self, roles: tuple[str, ...]) -> _Layout | None:
        try:
            reading = self.reader.read([{"role": role, "content": f"zSlot{i}z"} for i, role in enumerate(roles)], None)
        except BadRow:
            return None
        if reading.missing or isinstance(reading.turns, BadRow):
            return None
        pieces = _SLOT.split(reading.text)
        slots = [int(number) for number in pieces[1::2]]
        pieces[1::2] = [f"zSlot{slot}z" for slot in slots]
        literal_starts = [0, *accumulate(map(len, pieces))][::2]

        def anchor(position: int) -> tuple[int, int]:
            literal = bisect_right(literal_starts, position) - 1
            return 2 * literal, position - literal_starts[literal]

        return _Layout(pieces, slots, [(t.message, *anchor(t.start), *anchor(t.end), t.stop) for t in reading.turns])

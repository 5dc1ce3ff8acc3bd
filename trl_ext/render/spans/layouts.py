"""The fast path: learn the template's own text once for each pattern of messages, and then only verify it."""

import json
import re
from bisect import bisect_right
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from trl_ext.core import as_json
from trl_ext.dialects import Message, Tools
from trl_ext.errors import BadRow
from trl_ext.render.spans.conversation import Reader
from trl_ext.render.spans.patterns import SLOT, STEM, Pattern, placeholders, taken_apart
from trl_ext.render.spans.turns import Reading, Turn

_ROWS_PER_JINJA_CHECK = 200
# A turn's message, its start and its end as (piece, offset in it), and its stop.
AnchoredTurn = tuple[int, int, int, int, int, str | None]


class _Layout(NamedTuple):
    pieces: list[str]  # the template's text, with a placeholder at each odd index
    slots: list[int]  # the value that fills each of them
    escaped: list[int]  # the pieces that are written as inside a JSON string
    head: int  # how many pieces come before the first question. The tools are written there.
    turns: list[AnchoredTurn]
    misplaced: frozenset[int]


class Filled(NamedTuple):
    text: str
    starts: list[int]  # of each piece
    turns: list[AnchoredTurn]
    misplaced: frozenset[int]

    def reading(self, messages: list[Message]) -> Reading:
        turns = [Turn(m, self.starts[a] + x, self.starts[b] + y, stop) for m, a, x, b, y, stop in self.turns]
        return Reading(self.text, turns, messages, misplaced=self.misplaced)


class Layouts:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.template, self.grammar = reader, reader.template, reader.grammar
        self._layout, self._head = lru_cache(2048)(self._learn), lru_cache(256)(self._learn_head)
        self._rows = 0
        self._prefill_start = ""
        self._closing_tag = reader.prompts.block.closing_tag if reader.prompts.block else "\0"
        with suppress(BadRow):
            self._prefill_start = self.grammar.prefill.lstrip()[:1]

    def read(self, messages: list[Message], tools: Tools = None) -> Reading | None:
        """Return the reading of a chat, or None if it needs the exact path."""
        pattern, values = taken_apart(messages, lambda: self.grammar.writes_arguments_as_json)
        filled = self.fill(pattern, values, messages, tools)
        return filled.reading(messages) if filled else None

    def fill(self, pattern: Pattern, values: list[str], messages: list[Message], tools: Tools) -> Filled | None:
        if self.reader.markup.occurs_in(joined := "".join(values)) or self.template.triggers_in(joined):
            return None
        if self._closing_tag in joined:
            return None  # an answer contains its reasoning
        stripped = list(map(str.strip, values))
        if self._prefill_start and any(value.startswith(self._prefill_start) for value in stripped):
            return None  # the generation prompt may reach into the answer
        if (layout := self._layout(pattern)) is None:
            return None
        pieces = layout.pieces.copy()
        if tools:
            if len(head := self._head(as_json(tools), pattern[0] == "system")) != layout.head:
                return None
            pieces[: layout.head] = head

        def fills(real: str) -> bool:
            for texts in (values, stripped):  # a template may trim
                pieces[1::2] = [texts[slot] for slot in layout.slots]
                for index in layout.escaped:
                    pieces[index] = as_json(values[layout.slots[index // 2]])[1:-1]
                if "".join(pieces) == real:
                    return True
            return False

        # MiniJinja's idea of white space is not Python's, so it confirms no row with an unusual kind at an edge.
        can_use_minijinja = stripped == values or stripped == [value.strip(" \t\r\n") for value in values]
        try:
            text = self.template.render_quickly(messages, tools) if can_use_minijinja else None
            if text is None or not fills(text) or self._fails_spot_check(messages, tools, text):
                text = self.template.render(messages, tools)
                if not fills(text):
                    return None
        except BadRow:
            return None
        return Filled(text, [0, *accumulate(map(len, pieces))], layout.turns, layout.misplaced)

    def _fails_spot_check(self, messages: list[Message], tools: Tools, text: str) -> bool:
        self._rows += 1
        if self._rows % _ROWS_PER_JINJA_CHECK == 1 and self.template.render(messages, tools) != text:
            self.template.stop_rendering_quickly()
            return True
        return False

    def _learn_head(self, tools_as_json: str, has_system: bool) -> list[str]:
        """Return the pieces before the first question, with these tools."""
        if STEM in tools_as_json or self.reader.markup.occurs_in(tools_as_json):
            return []
        pattern: Pattern = ("system", "user") if has_system else ("user",)
        with suppress(BadRow):
            pieces, slots = _split(self.template.render(placeholders(pattern), json.loads(tools_as_json)))
            return pieces[: _head_size(slots, has_system)]
        return []

    def _learn(self, pattern: Pattern) -> _Layout | None:
        has_system = pattern[0] == "system"
        if STEM in str([self.template.jinja, self.template.kwargs]):
            return None
        try:
            reading = self.reader.read(placeholders(pattern), self.grammar.tools)
        except BadRow:
            return None
        if reading.missing or isinstance(reading.turns, BadRow):
            return None
        pieces, slots = _split(reading.text)
        head = _head_size(slots, has_system)
        dialogue = pattern[1:] if has_system else pattern
        if self.grammar.tools and (dialogue[:1] != ("user",) or "zTool" in "".join(pieces[head:])):
            return None
        literal_starts = [0, *accumulate(map(len, pieces))][::2]

        def anchor(position: int) -> tuple[int, int]:
            literal = bisect_right(literal_starts, position) - 1
            return 2 * literal, position - literal_starts[literal]

        escaped = [index for index in range(1, len(pieces), 2) if "\\" in pieces[index]]
        turns = [(turn.message, *anchor(turn.start), *anchor(turn.end), turn.stop) for turn in reading.turns]
        return _Layout(pieces, slots, escaped, head, turns, reading.misplaced)


def _split(text: str) -> tuple[list[str], list[int]]:
    pieces = SLOT.split(text)
    return pieces, [int(re.sub(r"\D", "", placeholder)) for placeholder in pieces[1::2]]


def _head_size(slots: list[int], has_system: bool) -> int:
    question = 1 if has_system else 0
    return 2 * slots.index(question) + 1 if question in slots else -1

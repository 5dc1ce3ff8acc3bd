"""Find where each message went in a rendering.

The conversation is rendered a second time with a numbered mark after each piece of its text. If that rendering less
its marks is the real one, the marks' positions are exact, whatever the messages say and however the template trims,
escapes or moves them. A mark that is missing is text that the template dropped.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from typing import Any, NamedTuple

from trl_ext.rows import REASONING_KEYS, Message
from trl_ext.templates import TAG, ChatTemplate, any_of, replace_generation_tags

# Marks go between tags, never around them, so a template's own tests such as `startswith("<think>")` still hold.
_TAGS = re.compile(f"({TAG})")


class Kind(Enum):
    TEXT = auto()
    REASONING = auto()  # also text before a tag in an answer, as templates cut `<think>…</think>` out of it
    CALL = auto()
    QUOTE = auto()  # lies after the first character of quoted markup
    BLANK = auto()
    TAG_OPEN = auto()
    TAG_CLOSE = auto()


class Mark(NamedTuple):
    message: int
    kind: Kind
    text: str | None = None  # the markup that a QUOTE is in, or what follows the last mark of a message


@dataclass
class Positions:
    found: list[tuple[int, Mark]]  # in the order of the text
    missing: list[Mark]


class Markup:
    """The texts that mean something when the template writes them, and nothing when a message quotes them."""

    def __init__(self, texts: set[str]) -> None:
        self.pattern = re.compile(any_of(texts))
        self._openings = {text[:2] for text in texts}

    def occurs_in(self, text: str) -> bool:
        for opening in self._openings:
            if opening in text:  # far faster than the pattern, and nearly always false
                return self.pattern.search(text) is not None
        return False


def find_positions(
    template: ChatTemplate, messages: list[Message], tools: Any, text: str, markup: Markup, *, mark_blanks: bool
) -> Positions | None:
    """The marks' positions in `text`, or None if marking changed what the template does."""
    marker = _Marker(next(stem for n in count() if (stem := f"zq{n}j") not in text), markup, mark_blanks)
    marked = [marker.message(message, index) for index, message in enumerate(messages)]
    if tools and markup.occurs_in(str(tools)):
        tools = marker.quotes(tools, -1)
    source = None
    if template.has_generation_tags and template.source:
        opening, closing = marker.new(Mark(-1, Kind.TAG_OPEN)), marker.new(Mark(-1, Kind.TAG_CLOSE))
        source = replace_generation_tags(template.source, opening, closing)
    parts = re.split(rf"{marker.stem}(o|c|\d+)j", template.render(marked, tools, source=source))
    if "".join(parts[::2]) != text:
        return None
    found, seen, position = [], set(), 0
    for before, name in zip(parts[::2], parts[1::2], strict=False):
        position += len(before)
        mark = marker.marks[name]
        # Templates repeat a call's name in the header of its result.
        if name not in seen or mark.kind is not Kind.CALL:
            found.append((position, mark))
        seen.add(name)
    needed = (Kind.TEXT, Kind.REASONING, Kind.CALL)
    return Positions(found, [mark for name, mark in marker.marks.items() if name not in seen and mark.kind in needed])


class _Marker:
    def __init__(self, stem: str, markup: Markup, mark_blanks: bool) -> None:
        self.stem, self.markup, self.mark_blanks = stem, markup, mark_blanks
        self.marks: dict[str, Mark] = {}

    def new(self, mark: Mark) -> str:
        # The tags' marks go in the template's source, and fixed names let it stay compiled.
        name = {Kind.TAG_OPEN: "o", Kind.TAG_CLOSE: "c"}.get(mark.kind) or str(len(self.marks))
        self.marks[name] = mark
        return f"{self.stem}{name}j"

    def message(self, message: Message, index: int) -> Message:
        marked, content = dict(message), message.get("content")
        is_answer = message["role"] == "assistant"
        if isinstance(content, str):
            marked["content"] = self._text(content, index, Kind.REASONING if is_answer else Kind.TEXT, Kind.TEXT)
        elif content:
            marked["content"] = self._object(content, index)
        thoughts = {message[key] for key in REASONING_KEYS if message.get(key)}
        for thought in sorted(thoughts):
            text = self._text(thought, index, Kind.REASONING, Kind.REASONING)
            marked |= {key: text for key in REASONING_KEYS if message.get(key) == thought}
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        function = self.quotes(call["function"], index)
        return call | {"function": function | {"name": function["name"] + self.new(Mark(index, Kind.CALL))}}

    def _text(self, text: str, index: int, before_tag: Kind, at_end: Kind) -> str:
        pieces = _TAGS.split(text)
        ends, position = [], 0
        for number, piece in enumerate(pieces):
            if number % 2 == 0 and (words := piece.rstrip()):
                ends.append((position + len(words), at_end if number == len(pieces) - 1 else before_tag))
            position += len(piece)
        # An empty answer stays unmarked, since templates often test for one.
        if not ends and self.mark_blanks and (text.strip() or before_tag is Kind.TEXT):
            ends = [(len(text.rstrip()), at_end if text.strip() else Kind.BLANK)]
        inserts = [(end, Mark(index, kind, text[end:] if end == ends[-1][0] else None)) for end, kind in ends]
        return self._insert(text, inserts + self._quoted(text, index))

    def _quoted(self, text: str, index: int) -> list[tuple[int, Mark]]:
        if not self.markup.occurs_in(text):
            return []
        return [(quote.start() + 1, Mark(index, Kind.QUOTE, quote[0])) for quote in self.markup.pattern.finditer(text)]

    def _insert(self, text: str, inserts: list[tuple[int, Mark]]) -> str:
        parts, done = [], 0
        for position, mark in sorted(inserts, key=lambda insert: insert[0]):
            parts += [text[done:position], self.new(mark)]
            done = position
        return "".join(parts) + text[done:]

    def _object(self, value: Any, index: int) -> Any:
        """A tool result that is no string is marked in its first key, if it has one."""
        if isinstance(value, list) and value:
            return [self._object(value[0], index), *self.quotes(value[1:], index)]
        value = self.quotes(value, index)
        if isinstance(value, str):
            return value + self.new(Mark(index, Kind.TEXT))
        if not isinstance(value, dict) or not value:
            return value
        (key, item), *others = value.items()
        return {key + self.new(Mark(index, Kind.TEXT)): item, **dict(others)}

    def quotes(self, value: Any, index: int) -> Any:
        if isinstance(value, str):
            return self._insert(value, self._quoted(value, index))
        if isinstance(value, dict):
            return {self.quotes(key, index): self.quotes(item, index) for key, item in value.items()}
        return [self.quotes(item, index) for item in value] if isinstance(value, list) else value

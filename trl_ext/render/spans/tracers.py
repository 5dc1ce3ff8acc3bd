"""Find where each message went in a rendering.

The conversation is rendered a second time with a numbered tracer after each piece of its text. If that rendering less
its tracers is the real one, the tracers' positions are exact, whatever the messages say and however the template trims,
escapes or moves them. A tracer that is missing is text that the template dropped.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from typing import NamedTuple, cast

from trl_ext.core import Json, Row
from trl_ext.dialects import REASONING_KEYS, Message, Tools
from trl_ext.render.templates.lexer import TAG, any_of
from trl_ext.render.templates.template import ChatTemplate, replace_generation_tags

# Tracers go between tags, never around them, so a template's own tests such as `startswith("<think>")` still hold.
_TAGS = re.compile(f"({TAG})")
_END_OF_THOUGHT = re.compile(r"[<\[]/[\w:]*(think|thought|reason)", re.IGNORECASE)


class Traced(Enum):
    TEXT = auto()
    REASONING = auto()  # also an answer's text before `</think>` or the like
    TAGGED = auto()  # an answer's text before any other tag, at which a template may cut reasoning out of it
    CALL = auto()
    QUOTE = auto()  # lies after the first character of quoted markup
    BLANK = auto()
    TAG_OPEN = auto()
    TAG_CLOSE = auto()


class Tracer(NamedTuple):
    message: int
    kind: Traced
    text: str | None = None  # the markup that a QUOTE is in, or what follows the last tracer of a message


@dataclass
class Positions:
    found: list[tuple[int, Tracer]]  # in the order of the text
    missing: list[Tracer]


class Markup:
    """The texts that mean something when the template writes them, and nothing when a message quotes them."""

    def __init__(self, texts: set[str]) -> None:
        self.pattern = re.compile(any_of(texts))
        self._prefixes = {text[:2] for text in texts}

    def occurs_in(self, text: str) -> bool:
        for prefix in self._prefixes:
            if prefix in text:  # far faster than the pattern, and nearly always false
                return self.pattern.search(text) is not None
        return False


def find_positions(
    template: ChatTemplate,
    messages: list[Message],
    tools: Tools,
    text: str,
    markup: Markup,
    *,
    trace_blanks: bool = False,
    prompt: bool = False,
) -> Positions | None:
    """Return the tracers' positions in `text`, or None if tracing changed what the template does."""
    tracing = _Tracing(next(stem for n in count() if (stem := f"zq{n}j") not in text), markup, trace_blanks)
    traced = [tracing.message(message, index) for index, message in enumerate(messages)]
    if tools and markup.occurs_in(str(tools)):
        tools = tracing.quotes(tools, -1)
    jinja = None
    if template.has_generation_tags and template.jinja:
        opening, closing = tracing.new(Tracer(-1, Traced.TAG_OPEN)), tracing.new(Tracer(-1, Traced.TAG_CLOSE))
        jinja = replace_generation_tags(template.jinja, opening, closing)
    parts = re.split(rf"{tracing.stem}(o|c|\d+)j", template.render(traced, tools, prompt=prompt, jinja=jinja))
    if "".join(parts[::2]) != text:
        return None
    found, seen, position = [], set(), 0
    for before, name in zip(parts[::2], parts[1::2], strict=False):
        position += len(before)
        tracer = tracing.tracers[name]
        # Templates repeat a call's name in the header of its result.
        if name not in seen or tracer.kind is not Traced.CALL:
            found.append((position, tracer))
        seen.add(name)
    needed = (Traced.TEXT, Traced.REASONING, Traced.TAGGED, Traced.CALL)
    return Positions(
        found, [tracer for name, tracer in tracing.tracers.items() if name not in seen and tracer.kind in needed]
    )


class _Tracing:
    def __init__(self, stem: str, markup: Markup, trace_blanks: bool) -> None:
        self.stem, self.markup, self.trace_blanks = stem, markup, trace_blanks
        self.tracers: dict[str, Tracer] = {}

    def new(self, tracer: Tracer) -> str:
        # The tags' tracers go in the template's text, and fixed names let it stay compiled.
        name = {Traced.TAG_OPEN: "o", Traced.TAG_CLOSE: "c"}.get(tracer.kind) or str(len(self.tracers))
        self.tracers[name] = tracer
        return f"{self.stem}{name}j"

    def message(self, message: Message, index: int) -> Message:
        traced, content = dict(message), message.get("content")
        is_answer = message["role"] == "assistant"
        if isinstance(content, str):
            traced["content"] = self._text(content, index, Traced.TAGGED if is_answer else Traced.TEXT, Traced.TEXT)
        elif content:
            traced["content"] = self._object(content, index)
        thoughts = {message[key] for key in REASONING_KEYS if message.get(key)}
        for thought in sorted(thoughts):
            text = self._text(thought, index, Traced.REASONING, Traced.REASONING)
            traced |= {key: text for key in REASONING_KEYS if message.get(key) == thought}
        if "tool_calls" in message:
            traced["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return cast(Message, traced)

    def _call(self, call: Row, index: int) -> Row:
        function = self.quotes(call["function"], index)
        return call | {"function": function | {"name": function["name"] + self.new(Tracer(index, Traced.CALL))}}

    def _text(self, text: str, index: int, before_tag: Traced, at_end: Traced) -> str:
        pieces = _TAGS.split(text)
        ends, position = [], 0
        thought = _END_OF_THOUGHT.search(text) if before_tag is Traced.TAGGED and len(pieces) > 1 else None
        for number, piece in enumerate(pieces):
            if number % 2 == 0 and (words := piece.rstrip()):
                kind = Traced.REASONING if thought and position < thought.start() else before_tag
                ends.append((position + len(words), at_end if number == len(pieces) - 1 else kind))
            position += len(piece)
        # An empty answer stays untraced, since templates often test for one.
        if not ends and self.trace_blanks and (text.strip() or before_tag is Traced.TEXT):
            ends = [(len(text.rstrip()), at_end if text.strip() else Traced.BLANK)]
        inserts = [(end, Tracer(index, kind, text[end:] if end == ends[-1][0] else None)) for end, kind in ends]
        return self._insert(text, inserts + self._quoted(text, index))

    def _quoted(self, text: str, index: int) -> list[tuple[int, Tracer]]:
        if not self.markup.occurs_in(text):
            return []
        return [
            (quote.start() + 1, Tracer(index, Traced.QUOTE, quote[0])) for quote in self.markup.pattern.finditer(text)
        ]

    def _insert(self, text: str, inserts: list[tuple[int, Tracer]]) -> str:
        parts, done = [], 0
        for position, tracer in sorted(inserts, key=lambda insert: insert[0]):
            parts += [text[done:position], self.new(tracer)]
            done = position
        return "".join(parts) + text[done:]

    def _object(self, value: Json, index: int) -> Json:
        """Trace a tool result that isn't a string in its first key, if it has one."""
        if isinstance(value, list) and value:
            return [self._object(value[0], index), *self.quotes(value[1:], index)]
        value = self.quotes(value, index)
        if isinstance(value, str):
            return value + self.new(Tracer(index, Traced.TEXT))
        if not isinstance(value, dict) or not value:
            return value
        (key, item), *others = value.items()
        return {key + self.new(Tracer(index, Traced.TEXT)): item, **dict(others)}

    def quotes(self, value: Json, index: int) -> Json:
        if isinstance(value, str):
            return self._insert(value, self._quoted(value, index))
        if isinstance(value, dict):
            return {self.quotes(key, index): self.quotes(item, index) for key, item in value.items()}
        return [self.quotes(item, index) for item in value] if isinstance(value, list) else value

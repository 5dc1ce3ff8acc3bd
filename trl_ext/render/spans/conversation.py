"""Render one conversation, and find its turns and whatever the template dropped."""

from collections.abc import Iterator

from trl_ext.core import Json, as_json
from trl_ext.dialects import Message, Tools
from trl_ext.errors import BadRow
from trl_ext.render.spans.prompts import Prompts
from trl_ext.render.spans.tracers import Markup, Positions, Traced, Tracer, find_positions
from trl_ext.render.spans.turns import Reading, Turn, TurnFinder, tagged_turns
from trl_ext.render.templates.grammar import Grammar, UnknownSpans
from trl_ext.render.templates.reasoning import ReasoningBlock
from trl_ext.render.templates.template import ChatTemplate, TemplateRefusal


class Reader:
    """Finds the turns of any conversation exactly. `Layouts` is the shortcut for plain ones."""

    def __init__(
        self, grammar: Grammar, template: ChatTemplate, block: ReasoningBlock | None, markers: list[str]
    ) -> None:
        self.grammar, self.template = grammar, template
        essential = {stop for stops in grammar.known_stops for stop in stops if stop} | {*markers}
        if grammar.after_an_open_call:
            essential.add(grammar.after_an_open_call)
        self.markup = Markup(essential | grammar.control_tokens)
        self.prompts = Prompts(grammar, template, block, self.markup)
        # A template may act on a control token or on an empty message. Then trace less.
        self._attempts = [(self.markup, True), (self.markup, False), (Markup(essential), False)]

    def with_objects_as_needed(self, messages: list[Message]) -> list[Message]:
        """Convert objects to JSON text where the template would print `{'ok': True}`, or only the keys."""
        if not (kinds := self.grammar.needs_as_text):
            return messages
        messages = [
            message | {"content": as_json(message["content"])} if type(message.get("content")) in kinds else message
            for message in messages
        ]
        return list(map(_with_arguments_as_text, messages)) if "arguments" in kinds else messages

    def read(self, messages: list[Message], tools: Tools) -> Reading:
        return self.prompts.checked(self._read_any_spelling(messages, tools), tools)

    def _read_any_spelling(self, messages: list[Message], tools: Tools) -> Reading:
        readings, refusals = [], []
        for variant in _spellings(messages):
            try:
                reading = self._read(variant, tools)
            except TemplateRefusal as refusal:
                refusals.append(refusal)
                continue
            kept_objects = all(isinstance(variant[tracer.message].get("content"), str) for tracer in reading.missing)
            if kept_objects and not isinstance(reading.turns, BadRow):
                return reading
            readings.append(reading)
        if not readings:
            raise refusals[0]
        return min(readings, key=lambda reading: (len(reading.missing), isinstance(reading.turns, BadRow)))

    def _read(self, messages: list[Message], tools: Tools) -> Reading:
        text = self.template.render(messages, tools)
        positions = self._positions(messages, tools, text)
        if positions is None:
            contents = [(index, message.get("content")) for index, message in enumerate(messages)]
            missing = [
                Tracer(index, Traced.TEXT)
                for index, said in contents
                if isinstance(said, str) and _is_absent(said, text)
            ]
            return Reading(text, UnknownSpans("it rewrites the text of the messages"), messages, (), tuple(missing))
        turns: list[Turn] | BadRow
        try:
            if self.template.has_generation_tags:
                turns = tagged_turns(self.grammar, messages, text, positions.found)
            else:
                turns = TurnFinder(self.grammar, messages, text, positions.found).turns()
        except UnknownSpans as problem:
            turns = problem
        except BadRow as problem:
            turns = UnknownSpans(f"on a test conversation, {problem.args[0]}")
        lost = (*positions.missing, *_lost_objects(messages, text, positions))
        return Reading(text, turns, messages, tuple(positions.found), lost)

    def _positions(self, messages: list[Message], tools: Tools, text: str) -> Positions | None:
        for markup, trace_blanks in self._attempts:
            try:
                if positions := find_positions(self.template, messages, tools, text, markup, trace_blanks=trace_blanks):
                    return positions
            except TemplateRefusal:
                continue
        return None


def _lost_objects(messages: list[Message], text: str, positions: Positions) -> Iterator[Tracer]:
    """Yield the tool results that are missing from `text`.

    A tool result such as [1, 2] has no string to carry a tracer, so it is looked for as it would be spelled.
    """
    traced = {tracer.message for tracer in (*positions.missing, *(tracer for _, tracer in positions.found))}
    for index, message in enumerate(messages):
        content = message.get("content", "")
        if not isinstance(content, str) and index not in traced and _json_text(content) not in text:
            yield Tracer(index, Traced.TEXT)


def _is_absent(content: str, text: str) -> bool:
    words = content.split()
    return bool(words) and words[-1].casefold() not in text.casefold()


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the conversation as given, then the same in the stricter forms that some templates need."""
    yield messages
    as_text = [message | {"content": _json_text(message.get("content", ""))} for message in messages]
    if as_text != messages:
        yield as_text
    if any("tool_calls" in message for message in messages):
        yield [_with_arguments_as_text(message) for message in as_text]


def _json_text(value: Json) -> str:
    return value if isinstance(value, str) else as_json(value)


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": _json_text(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message

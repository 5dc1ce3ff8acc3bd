"""Refuse a chat of which the template leaves a part out, unless the user chose to go on without it."""

from collections.abc import Callable

from trl_ext.dialects import SYSTEM_ROLES, Message, Tools, shown_role
from trl_ext.errors import BadRow
from trl_ext.render.spans.tracers import Traced, Tracer
from trl_ext.render.spans.turns import Reading
from trl_ext.render.templates.grammar import Grammar

_PARTS = {"tools": "the row's tools", "reasoning": "the row's reasoning", "system": "the system prompt"}


class Omissions:
    """Turns what a template drops into events or errors.

    `missing_when_last` gives what the template drops of a message even in an example that ends with it.
    """

    def __init__(
        self, grammar: Grammar, allowed: set[str], missing_when_last: Callable[[Message, Tools], tuple[Tracer, ...]]
    ) -> None:
        self.grammar, self.allowed, self.missing_when_last = grammar, allowed, missing_when_last

    def event(self, part: str) -> str:
        if part not in self.allowed:
            raise BadRow(f"the chat template never writes {_PARTS[part]}")
        return f"{part}_not_rendered"

    def events(self, reading: Reading, tools: Tools, trained: list[int] | None) -> list[str]:
        messages, events = reading.messages, []
        loses_system = messages[0]["role"] == "system" and self.grammar.template.loses_system_once_answered
        if loses_system and any(messages[index - 1]["role"] == "tool" for index in trained or ()):
            events.append("system_not_rendered")  # as at inference
        chosen = set(range(len(messages)) if trained is None else trained) if reading.missing else set()
        for tracer in reading.missing:
            message = messages[tracer.message]
            if message["role"] in SYSTEM_ROLES:
                # One that is written only at the last question is missing after a tool result at inference too.
                is_moved = tracer.message == 0 and self.grammar.moves_system
                events.append("system_not_rendered" if is_moved else self.event("system"))
            elif not self._is_reasoning(tracer, message, tools):
                what = "a tool call of" if tracer.kind is Traced.CALL else "the text of"
                role = shown_role(message["role"])
                raise BadRow(f"the chat template drops {what} message {tracer.message} (role {role})")
            elif tracer.message in chosen:
                is_never_written = tracer.message == len(messages) - 1 or self.missing_when_last(message, tools)
                events.append(self.event("reasoning") if is_never_written else "reasoning_not_rendered")
        if tools and not self._shows_tools(messages[0], tools):  # last, as omitting tools doesn't fix a dropped call
            events.append(self.event("tools"))
        return list(dict.fromkeys(events))

    def _shows_tools(self, first: Message, tools: list[dict[str, dict]]) -> bool:
        has_system = first["role"] in SYSTEM_ROLES
        if self.grammar.renders_tools(has_system):
            return True
        names = [tool.get("function", tool).get("name") for tool in tools]  # the row may describe them itself
        return has_system and all(isinstance(name, str) and name in first["content"] for name in names)

    def _is_reasoning(self, tracer: Tracer, message: Message, tools: Tools) -> bool:
        if tracer.kind not in (Traced.TEXT, Traced.TAGGED) or "tool_calls" not in message:
            return tracer.kind in (Traced.REASONING, Traced.TAGGED)
        # Some templates treat the text beside a tool call as reasoning, and show it only while it is recent.
        if all(lost.kind is not tracer.kind for lost in self.missing_when_last(message, tools)):
            return True
        # Text before a tag is reasoning if the template cuts it out of an answer without calls too.
        answer: Message = {"role": "assistant", "content": message["content"]}
        return tracer.kind is Traced.TAGGED and bool(self.missing_when_last(answer, tools))

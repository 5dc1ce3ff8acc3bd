"""Refuse a chat of which the template leaves a part out, unless the user chose to go on without it."""

from collections.abc import Callable, Collection

from trl_ext.dialects import SYSTEM_ROLES, Message, Tools, shown_role
from trl_ext.errors import BadRow, NeverRendered, UnsupportedByTemplate
from trl_ext.render.spans.tracers import Traced, Tracer
from trl_ext.render.spans.turns import Reading
from trl_ext.render.templates.grammar import Grammar

_PARTS = {"tools": "the row's tools", "reasoning": "the row's reasoning", "system": "the system prompt"}


class StopsBeforeACall(BadRow):
    template_fix = (
        "Give them the same weight if they differ, set chat_template_path to a template that writes them as one turn, "
        'or set on_unrendered="omit" to train them as two.'
    )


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
            raise NeverRendered(f"the chat template never writes {_PARTS[part]}")
        return f"{part}_not_rendered"

    def text_event(self, index: int, fault: str) -> str:
        """Return the event for the text of a message that has calls, where the template can't write both in a turn."""
        if "text" not in self.allowed:
            raise NeverRendered(
                f"the chat template {fault} the text of message {index}, and never writes it in one turn with its call"
            )
        return "text_not_rendered"

    def turn_events(self, messages: list[Message], trained: Collection[int]) -> list[str]:
        """Check for a trained call right after another trained turn. At inference, that turn's stop ends the answer."""
        calls = [index for index in sorted(trained) if "tool_calls" in messages[index] and index - 1 in trained]
        if calls and "turns" not in self.allowed:
            raise StopsBeforeACall(
                f"message {calls[0] - 1} and the tool call in message {calls[0]} can only be written as two turns, "
                "which would teach the model to stop before the call"
            )
        return ["calls_in_own_turns"] if calls else []

    def events(self, reading: Reading, tools: Tools, trained: list[int] | None) -> list[str]:
        messages, events = reading.messages, []
        loses_system = messages[0]["role"] == "system" and self.grammar.template.loses_system_once_answered
        if loses_system and any(messages[index - 1]["role"] == "tool" for index in trained or ()):
            events.append("system_not_rendered")  # as at inference
        chosen = set(range(len(messages)) if trained is None else trained) if reading.missing else set()
        beside_calls = []
        for tracer in reading.missing:
            message = messages[tracer.message]
            if message["role"] in SYSTEM_ROLES:
                # One that is written only at the last question is missing after a tool result at inference too.
                is_moved = tracer.message == 0 and self.grammar.moves_system
                events.append("system_not_rendered" if is_moved else self.event("system"))
            elif not self._is_reasoning(tracer, message, tools):
                if tracer.kind is not Traced.CALL and "tool_calls" in message:
                    beside_calls.append(tracer.message)
                    continue
                what = "a tool call of" if tracer.kind is Traced.CALL else "the text of"
                role = shown_role(message["role"])
                raise UnsupportedByTemplate(f"the chat template drops {what} message {tracer.message} (role {role})")
            elif tracer.message in chosen:
                is_never_written = tracer.message == len(messages) - 1 or self.missing_when_last(message, tools)
                events.append(self.event("reasoning") if is_never_written else "reasoning_not_rendered")
        # These come last, as omitting them doesn't fix a dropped call.
        events += [self.text_event(index, "drops") for index in beside_calls]
        if tools and not self._shows_tools(messages[0], tools):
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

"""Learn how a template starts and ends the assistant's turn, by rendering a few short conversations."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from typing import NamedTuple, cast

from trl_ext.dialects import Message
from trl_ext.errors import BadRow
from trl_ext.render.templates.lexer import Lexer
from trl_ext.render.templates.template import PROBE_TOOLS, ChatTemplate, TemplateRefusal

_HERE, _NEXT, _CALL_ID = "zHere", "zNext", "call00001"
# A model may stop on tokens that its template never writes.
_NAMED_AS_A_STOP = re.compile(r"end.?of|(?<![a-z])eo[stm](?![a-z])", re.IGNORECASE)
_OBJECT = {"zKey": "zInside"}


class UnknownSpans(BadRow):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the assistant's turns can't be located under this chat template: {reason}. Set response_template "
            "(and instruction_template) to the text that starts each turn"
        )


class Stops(NamedTuple):
    """The text that stops a turn, if any, when it ends the conversation and when more follows."""

    last: str | None
    earlier: str | None


def _say(role: str, content: str, **more: object) -> Message:
    return cast(Message, {"role": role, "content": content, **more})


_SYSTEM, _QUESTION = _say("system", "zSystem"), _say("user", "zQuestion")


class Grammar:
    def __init__(self, template: ChatTemplate, lexer: Lexer) -> None:
        self.template, self.lexer, self.tools = template, lexer, template.probe_tools
        self.prompt_after = lru_cache(1024)(self._prompt_after)
        self.check_generation_prompt = cache(self._check_generation_prompt)
        self.header_after = cache(self._header_after)
        self.renders_tools = cache(self._renders_tools)
        self.required_after = lru_cache(1024)(self._required_after)

    def _after(self, messages: list[Message], *, prompt: bool = False, trail: str = "") -> str:
        """Return `_written_after` without the `instruction`, which belongs to no message's end and to no header."""
        text = self._written_after(messages, prompt=prompt, trail=trail)
        return text.replace(self.instruction, "", 1)

    def _written_after(self, messages: list[Message], *, prompt: bool = False, trail: str = "") -> str:
        """Return what the template writes after the placeholder `_HERE`, up to `_NEXT`. A `trail` may spell either."""
        _, *parts = self.template.render(messages, self.tools, prompt=prompt).split(_HERE)
        if not parts:
            raise UnknownSpans("it doesn't write a short test conversation's messages as they are")
        rest = _HERE.join(parts[-1 - trail.count(_HERE) :])
        return _NEXT.join(rest.split(_NEXT)[: 1 + trail.count(_NEXT)])

    @cached_property
    def instruction(self) -> str:
        """Words that the prompt has between the last message and the header, and that an answered message lacks.

        prompt        <user>Tide?<end><system>Be brief.<end><bot>
        answered      <user>Tide?<end><bot>Dawn.<end>
        instruction   <system>Be brief.<end>
        """
        question = _say("user", _HERE)
        try:
            prompt, unprompted = (self._written_after([question], prompt=flag) for flag in (True, False))
            answered = self._written_after([question, _say("assistant", _NEXT)])
        except BadRow:
            return ""
        start = self.lexer.shared_length(prompt, answered)
        rest = answered[start:]
        matches = {end: self.lexer.shared_length(rest, prompt, end) for end in range(start, len(prompt))}
        end = max(matches, key=matches.__getitem__, default=start)
        if end == start or not rest[: matches[end]].strip() or not self.lexer.has_words(prompt[start:end]):
            return ""
        # Turns begin alike, so several cuts leave the same prompt. Take the one that also ends an unprompted chat.
        earlier = len(unprompted) - (end - start)
        if earlier >= 0 and prompt[:earlier] + prompt[len(unprompted) :] == prompt[:start] + prompt[end:]:
            return prompt[earlier : len(unprompted)]
        return prompt[start:end]

    def _call(self, value: str) -> Message:
        """Return a tool call in the form that the template takes: most want arguments as an object, a few as text."""
        for arguments in ({"key": value}, f'{{"key": "{value}"}}'):
            call = {"type": "function", "id": _CALL_ID, "function": {"name": "zTool", "arguments": arguments}}
            message = _say("assistant", "", tool_calls=[call])
            with suppress(TemplateRefusal):
                self.template.render([_QUESTION, message], self.tools)
                break
        return message

    def _ending_with(self, role: str, content: str) -> list[Message]:
        if role == "tool":
            return [_QUESTION, self._call("zValue"), _say("tool", content, name="zTool", tool_call_id=_CALL_ID)]
        return [_say(role, content)]

    def _prompt_after(self, role: str, trail: str, system: str | None) -> str:
        """Return the text from the last word of a message through the generation prompt.

        A system prompt may switch thinking off.
        """
        context = [] if system is None else [_say("system", system.replace(_HERE, "").replace(_NEXT, ""))]
        return self._after(context + self._ending_with(role, _HERE + trail), prompt=True, trail=trail)

    def _required_after(self, role: str, trail: str) -> str:
        """Return the start of `prompt_after` that every turn has.

        The rest is a pre-fill, such as an open think block.
        """
        prompt, context = self.prompt_after(role, trail, None), self._ending_with(role, _HERE + trail)
        answer = _say("assistant", _NEXT)
        endings = [[answer], [answer | {"reasoning_content": "zThought"}], [answer, _QUESTION, _say("assistant", "z")]]
        written = [self._after(context + ending, trail=trail) for ending in endings]
        return prompt[: min(self.lexer.shared_length(prompt, text) for text in written)]

    @cached_property
    def prefill(self) -> str:
        return self.prompt_after("user", "", None)[len(self.required_after("user", "")) :]

    @cached_property
    def header(self) -> str:
        """The text that starts the assistant's turn, without the end of the message before it."""
        required = self.required_after("user", "")
        if self.constant_header:
            return required[len(self.prompt_after("user", "", None)) - len(self.constant_header) :]
        header = required[self.lexer.shared_length(required, self._after([_say("user", _HERE)])) :]
        return header or required.removeprefix(self.text_stops.earlier or "").lstrip()

    def _header_after(self, role: str) -> str:
        """Return the last text that the model is given after a message.

        After a tool result, that may be only its closing tag.
        """
        prompt = self.prompt_after(role, "", None)
        if self.header in prompt:
            return self.header
        answered = self._after([*self._ending_with(role, _HERE), _say("assistant", _NEXT)])
        return self.lexer.last_tag(self.lexer.shared_but_for_space(prompt, answered)) or self.header

    @cached_property
    def constant_header(self) -> str:
        """The generation prompt of a template that always ends in it, whatever `add_generation_prompt` says."""
        prompt, (last, earlier) = self.prompt_after("user", "", None), self._after_an_answer
        closer = last[: self.lexer.shared_length(last, earlier)]
        header = last[len(closer) :]
        starts_an_answer = len(self.required_after("user", "")) > len(prompt) - len(header.lstrip())
        if not (header.strip() and prompt.endswith(header) and starts_an_answer):
            return ""
        # The token that starts every role's header is no part of the answer's end.
        *closing, opening = self.lexer.tags(closer) or [""]
        is_shared = closing and not self.lexer.first_tag(header) and prompt.endswith(opening + header)
        return opening + header if is_shared and opening != self.template.tokenizer.eos_token else header

    def _check_generation_prompt(self) -> None:
        """Raise if the template has no generation prompt.

        Without one, nothing shows where the template's header ends and the model's own text starts.
        """
        before_answer = self._after([_say("user", _HERE), _say("assistant", _NEXT)])
        unexplained = before_answer[len(self.required_after("user", "")) :]
        if (
            unexplained.strip()
            and not self.prefill
            and not self.constant_header
            and self.prompt_after("user", "", None) == self._after([_say("user", _HERE)])
        ):
            raise UnknownSpans("it ignores add_generation_prompt, so nothing shows where the model takes over")

    @cached_property
    def _after_an_answer(self) -> tuple[str, str]:
        chat = [_QUESTION, _say("assistant", _HERE)]
        return self._after(chat), self._after([*chat, _say("user", _NEXT), _say("assistant", "zAnswer")])

    @cached_property
    def text_endings(self) -> tuple[str, str]:
        """What follows an answer at the end of the text, and before the next question."""
        last, earlier = self._after_an_answer
        return last.removesuffix(self.constant_header), earlier

    @cached_property
    def text_stops(self) -> Stops:
        last, earlier = self.text_endings
        if shared := self.lexer.shared_but_for_space(last, earlier).strip():
            stop = self._stop_in(shared) or shared
            return Stops(stop, stop)
        # The closer depends on what follows, or there is none and the next role's token stops the turn.
        return Stops(self._stop_in(last), self.lexer.first_tag(earlier))

    @cached_property
    def _call_endings(self) -> tuple[str, str]:
        """What follows a call's last argument at the end of the text, and before its result."""
        chat = [_QUESTION, self._call(_HERE)]
        last = self._after(chat).removesuffix(self.constant_header)
        result = _say("tool", _NEXT, name="zTool", tool_call_id=_CALL_ID)
        return last, self._after([*chat, result, _say("assistant", "z")])

    @cached_property
    def after_an_open_call(self) -> str | None:
        """The tag that opens the next turn, if the template closes an answer with a stop and a call with nothing."""
        with suppress(BadRow):
            last, earlier = self._call_endings
            stops = self.call_stops
            if stops.last and earlier.startswith(last) and not any(stop in earlier for stop in stops if stop):
                return self.lexer.first_tag(earlier[len(last) :])
        return None

    @cached_property
    def call_stops(self) -> Stops:
        (last, earlier), text = self._call_endings, self.text_stops
        if text.last and text.last in last and text.last in earlier:
            return Stops(text.last, text.last)
        shared = self.lexer.shared_length(last, earlier)
        if text.last != text.earlier and (text.last is None or last[shared:].strip()):
            stops = Stops(text.last and self._stop_in(last[shared:]), self.lexer.first_tag(earlier[shared:]))
            if any(stops):
                return stops
        # Where the result is inside the assistant's turn, the call's closing tag is all that stops it.
        stop = self._stop_in(self.lexer.shared_but_for_space(last, earlier))
        return Stops(stop, stop) if stop else text

    @cached_property
    def stops_before_a_call(self) -> bool:
        """Whether text makes the template stop the turn before a call, which it doesn't for a call alone."""
        with suppress(BadRow):
            question, call, stop = _say("user", _HERE), self._call("zValue"), self.text_stops.last
            alone, beside = (self._after([question, call | {"content": text}]) for text in ("", "zText"))
            if stop and "zTool" in alone and "zTool" in beside:
                return beside.partition("zTool")[0].count(stop) > alone.partition("zTool")[0].count(stop)
        return False

    @cached_property
    def result_tags(self) -> list[tuple[str, str]]:
        """The pairs of tags, such as `<tool_response>`, that the template puts around a result."""
        with suppress(TemplateRefusal):
            text = self.template.render([*self._ending_with("tool", _HERE), _say("assistant", _NEXT)], self.tools)
            before, _, after = text.rpartition("zValue")[2].partition(_NEXT)[0].partition(_HERE)
            tags = self.lexer.tags(before)
            return [
                (tag.replace("/", ""), tag)
                for tag in self.lexer.tags(after)
                if "/" in tag and tag.replace("/", "") in tags
            ]
        return []

    def _writes(self, messages: list[Message], text: str) -> bool:
        with suppress(TemplateRefusal):
            return text in self.template.render(messages, self.tools)
        return False

    @cached_property
    def needs_as_text(self) -> set[str | type]:
        """Which objects it would print as Python does, or only in part: "arguments", or a result's dict or list."""
        chat = self._ending_with("tool", "")
        with_dict, with_list = ([*chat[:2], chat[2] | {"content": value}] for value in (_OBJECT, [_OBJECT]))
        is_needed: dict[str | type, bool] = {
            "arguments": self._writes(chat, "{'key'"),
            dict: self._writes(with_dict, "{'zKey'") or not self._writes(with_dict, "zInside"),
            list: not self._writes(with_list, '[{"zKey": "zInside"}]'),
        }
        return {kind for kind in is_needed if is_needed[kind]}

    @cached_property
    def writes_arguments_as_json(self) -> bool:
        return self._writes(self._ending_with("tool", "z"), '{"key": "zValue"}')

    @cached_property
    def moves_system(self) -> bool:
        """Whether the system prompt is written at the last question."""
        chat = [_SYSTEM, _QUESTION, _say("assistant", _HERE), _say("user", _NEXT), _say("assistant", "z")]
        with suppress(TemplateRefusal):
            before, _, after = self.template.render(chat, self.tools).partition(_HERE)
            return "zSystem" in after and "zSystem" not in before
        return False

    @cached_property
    def renders_system(self) -> bool:
        chat = [_QUESTION, _say("assistant", "z")]
        return self._writes([_SYSTEM, *chat], "zSystem") or not self._writes(chat, "zQuestion")  # then nothing is known

    def answered_with(self, content: str) -> str:
        """Return what follows a question that has this answer."""
        with suppress(BadRow):
            return self._after([_say("user", _HERE), _say("assistant", content)])
        return ""

    def around_reasoning(self) -> Iterator[tuple[str, str]]:
        """Yield the text before and after the reasoning of an answer, then of a call, where the template writes it."""
        for message in (_say("assistant", _NEXT), self._call("zValue")):
            with suppress(BadRow):
                chat = [_say("user", _HERE), message | {"reasoning_content": "zThought"}]
                before, thought, after = self._after(chat).partition("zThought")
                if thought and "tool_calls" in message:
                    after = "".join(after.partition(self.lexer.first_tag(after) or "\0")[:2])
                if thought:
                    yield before, after

    def around_a_call(self) -> tuple[str, str, str]:
        """Return the text before a call's name, between that and its argument's value, and after it up to the stop."""
        answer = self._after([_say("user", _HERE), _say("assistant", _NEXT)])
        call = self._after([_say("user", _HERE), self._call("zValue")])
        before, name, rest = call[self.lexer.shared_length(answer, call) :].partition("zTool")
        between, value, after = rest.partition("zValue")
        if not (name and value and before.strip()):
            raise BadRow("the chat template writes no tool call")
        return before, between, after.partition(self.call_stops.last or "\0")[0]

    def _stop_in(self, closer: str) -> str | None:
        eos = self.template.tokenizer.eos_token
        return eos if eos and eos in closer else self.lexer.last_tag(closer)

    @cached_property
    def known_stops(self) -> list[Stops]:
        """The stops that could be learned: a template may have no tool calls, or be too odd to read."""
        stops = []
        with suppress(BadRow):
            stops.append(self.text_stops)
            stops.append(self.call_stops)
        return stops

    @cached_property
    def final_stops(self) -> list[str]:
        """What ends a turn for good. Where the template writes nothing, that is the next role's token."""
        stops = {self.template.tokenizer.eos_token, *(stops.last or stops.earlier for stops in self.known_stops)}
        return sorted(stop for stop in stops if stop)

    @cached_property
    def control_tokens(self) -> set[str]:
        """Special tokens and those that frame a turn, but not those that an answer may contain, such as `<think>`."""
        added = getattr(self.template.tokenizer, "added_tokens_decoder", {}).values()
        tokens = {token.content for token in added if token.special and token.content.strip()}
        with suppress(BadRow):
            reasoned = _say("assistant", _NEXT, reasoning_content="zThought")
            around_reasoning = self.lexer.tags(self._after([_say("user", _HERE), reasoned]) + self.prefill)
            frame = {*self.lexer.tags(self.text_endings[1]), *self.lexer.tags(self.header)} - {
                *self.lexer.tags(self.prefill)
            }
            tokens = tokens.difference(around_reasoning) | frame.intersection(token.content for token in added)
        return tokens

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The control tokens that open or end a turn or a text. Any other may be one that a model should write."""
        named = [getattr(self.template.tokenizer, f"{name}_token", None) for name in ("bos", "eos", "pad")]
        tokens = {*named, *(stop for stops in self.known_stops for stop in stops)}
        with suppress(BadRow):
            tokens.update(self.lexer.tags(self.text_endings[1] + self.header))
        return {token for token in self.control_tokens if token in tokens or _NAMED_AS_A_STOP.search(token)}

    def stop_after(self, *, is_call: bool) -> str | None:
        """Return the stop to add to a last turn that the template leaves open."""
        with suppress(BadRow):
            if stop := (self.call_stops if is_call else self.text_stops).earlier:
                return stop
        return self.template.tokenizer.eos_token

    def _renders_tools(self, has_system: bool) -> bool:
        try:
            chat = [_QUESTION, _say("assistant", "zAnswer")]
            return "zTool" in self.template.render([_SYSTEM, *chat] if has_system else chat, PROBE_TOOLS)
        except TemplateRefusal:
            return True  # no evidence either way

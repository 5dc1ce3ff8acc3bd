"""Ensure that a trained answer follows the prompt that it has at inference, and ends in a stop."""

from collections.abc import Hashable
from dataclasses import replace
from os.path import commonprefix

from trl_ext.dialects import Message, Tools
from trl_ext.errors import BadRow
from trl_ext.render.spans.tracers import Markup, Traced, Tracer, find_positions
from trl_ext.render.spans.turns import Reading, Turn
from trl_ext.render.templates.grammar import Grammar
from trl_ext.render.templates.reasoning import ReasoningBlock, reasoning_of
from trl_ext.render.templates.template import ChatTemplate, TemplateRefusal

_ANSWERS_ALL_CHECKED = 8


class Prompts:
    def __init__(self, grammar: Grammar, template: ChatTemplate, block: ReasoningBlock | None, markup: Markup) -> None:
        self.grammar, self.template, self.block, self.markup = grammar, template, block, markup

    def _prompt(self, messages: list[Message], tools: Tools) -> str | None:
        """Render the prompt, or return None where no answer could be asked for, as before the first message."""
        try:
            return self.template.render(messages, tools, prompt=True) if messages else None
        except TemplateRefusal:
            return None

    def checked(self, reading: Reading, tools: Tools) -> Reading:
        """List the answers that lack their prompt or stop in `misplaced`, and trim the prompt off the other turns.

        A prompt takes a rendering of all before it. So in a long chat, one answer stands for all in its situation.
        """
        if isinstance(reading.turns, BadRow):
            return reading
        messages, turns, misplaced = reading.messages, list(reading.turns), set()
        firsts = {turn.message: number for number, turn in reversed(list(enumerate(turns)))}
        lasts = {turn.message: turn for turn in turns}
        situations = self._situations(messages) if len(firsts) > _ANSWERS_ALL_CHECKED else range(len(messages))
        offsets: dict[Hashable, int | None] = {}
        for index, number in firsts.items():
            turn = turns[number]._replace(end=lasts[index].end)
            if (situation := situations[index]) not in offsets:
                offsets[situation] = self._offset(self._prompt(messages[:index], tools), reading.text, turn)
            if (offset := offsets[situation]) is None or lasts[index].stop is None:
                misplaced.add(index)
            else:
                turns[number] = turns[number]._replace(start=min(turn.start + offset, turns[number].end))
        return replace(reading, turns=turns, misplaced=frozenset(misplaced))

    def _offset(self, prompt: str | None, text: str, turn: Turn) -> int | None:
        """Return the distance from the start of the turn to the end of the prompt, or None if it is misplaced."""
        if prompt is None:
            return 0
        if len(prompt) >= turn.end or not text.startswith(prompt):
            return None
        if self.block and self.block.is_open_after(prompt):
            answer = text[len(prompt) : turn.end].removeprefix(self.grammar.header)
            if self.block.closing_tag not in answer or self.block.without_opening(answer) != answer:
                return None
        offset = len(prompt) - turn.start
        return max(offset, 0) if self.template.has_generation_tags else offset  # tags may leave more out

    def _situations(self, messages: list[Message]) -> list[Hashable]:
        """Return what a template could treat each message by: its kind, its exchange, and how near an end it is."""
        questions = sum(message["role"] == "user" for message in messages)
        situations: list[Hashable] = []
        asked, before, exchange, triggers = 0, None, frozenset[Hashable](), tuple[str, ...]()
        for index, message in enumerate(messages):
            text = str(message.get("content", ""))
            spacing = text[:1] if text[:1].isspace() else "", text[-1:].isspace()
            keys = tuple(key for key, value in message.items() if value)
            kind = message["role"], keys, spacing, tuple(self.template.triggers_in(text))
            if message["role"] == "user":
                asked, exchange, triggers = asked + 1, frozenset(), kind[-1] or triggers
            place = min(asked, 2), min(questions - asked, 2), min(len(messages) - index, 3)
            situations.append((kind, before, exchange, triggers, place))
            before, exchange = kind, exchange | {kind}
        return situations

    def lacks_reasoning(self, reading: Reading) -> bool:
        """Return whether the template left out reasoning of the last message."""
        last = len(reading.messages) - 1
        is_incomplete = any(tracer.message == last for tracer in reading.missing)
        return is_incomplete and bool(reasoning_of(reading.messages[last], self.block))

    def with_last_answer_prompted(self, reading: Reading, tools: Tools) -> Reading:
        """Rebuild the text as at inference: the real prompt, and then the template's last turn.

        template   <user>Tide?<bot>Dawn.<end>
        prompt     <user>Tide?<bot><think>
        result     <user>Tide?<bot><think>Hm.</think>Dawn.<end>
        """
        messages, text, last = reading.messages, reading.text, len(reading.messages) - 1
        own = [turn for turn in reading.require_turns() if turn.message == last]
        if not own or (prompt := self._prompt(messages[:last], tools)) is None:
            return reading
        shared = len(commonprefix([prompt, text]))
        if shared > (start := own[0].start):  # the generation tags enclose a part of the prompt
            start += self.grammar.lexer.shared_length(prompt[start:], text, start)
        thoughts = reasoning_of(messages[last], self.block) if self.lacks_reasoning(reading) else []
        inserted, kept = self._answer_after(prompt, text[start : own[-1].end], thoughts)
        kept_from = own[-1].end - len(kept)
        shift = len(prompt + inserted) - kept_from

        found = [(at, tracer) for at, tracer in reading.found if at <= shared and tracer.message != last]
        if any(shared < at and tracer.message != last for at, tracer in reading.found if tracer.message >= 0):
            traced = find_positions(self.template, messages[:last], tools, prompt, self.markup, prompt=True)
            found = traced.found if traced else found
        found += [
            (len(prompt) + quote.start() + 1, Tracer(last, Traced.QUOTE, quote[0]))
            for quote in self.markup.pattern.finditer(inserted)
            if any(quote[0] in thought for thought in thoughts)
        ]
        found += [(at + shift, tracer) for at, tracer in reading.found if tracer.message == last and at > kept_from]
        moved = [turn._replace(start=turn.start + shift, end=turn.end + shift) for turn in own]
        earlier = [turn for turn in reading.require_turns() if turn.message != last]
        is_restored = bool(thoughts) and thoughts[0] in inserted
        restored = (Traced.REASONING, Traced.TAGGED) if is_restored else ()
        return Reading(
            prompt + inserted + kept + text[own[-1].end :].removesuffix(self.grammar.instruction),
            [*earlier, moved[0]._replace(start=len(prompt)), *moved[1:]],
            messages,
            tuple(found),
            tuple(tracer for tracer in reading.missing if tracer.message != last or tracer.kind not in restored),
            reading.misplaced - {last} | {turn.message for turn in earlier if turn.end > shared},
        )

    def _answer_after(self, prompt: str, written: str, thoughts: list[str]) -> tuple[str, str]:
        """Return what the model has to write first after `prompt`, and the end of `written` that follows it."""
        if not (block := self.block):
            return "", written
        if block.is_closed_after(prompt):
            return "", block.without_empty_block(written)
        thought = "\n".join(thoughts)
        if block.is_open_after(prompt):
            written = written.removeprefix(self.grammar.header)
            if thought:
                return thought + block.closing, block.without_empty_block(written).lstrip()
            if block.closing_tag in written:
                return "", block.without_opening(written)
            return block.closing.lstrip(), block.without_opening(written).lstrip()
        if thought and block.is_written:
            return block.opening + thought + block.closing, block.without_empty_block(written)
        return "", written

    def with_last_answer_stopped(self, reading: Reading) -> Reading:
        """Add a stop token to the last answer if it has none.

        Some templates write the token that stops a turn only once more follows, and some write none.
        """
        if isinstance(reading.turns, BadRow) or not reading.turns:
            return reading
        *earlier, turn = reading.turns
        if turn.stop or turn.message != len(reading.messages) - 1:
            return reading
        if not (stop := self.grammar.stop_after(is_call="tool_calls" in reading.messages[-1])):
            return reading
        return replace(
            reading,
            text=reading.text[: turn.end] + stop,
            turns=[*earlier, turn._replace(end=turn.end + len(stop), stop=stop)],
            misplaced=reading.misplaced - {turn.message},
        )

"""The masking rule: a turn runs from the end of the generation prompt through the token that stops it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple

from trl_ext.dialects import Message
from trl_ext.errors import BadRow
from trl_ext.render.spans.tracers import Traced, Tracer
from trl_ext.render.templates.grammar import Grammar, UnknownSpans


class Turn(NamedTuple):
    message: int
    start: int
    end: int
    stop: str | None


@dataclass(slots=True)
class Reading:
    """One conversation under one template."""

    text: str
    turns: list[Turn] | BadRow  # the problem is raised only if the turns are needed
    messages: list[Message]  # as the template took them
    found: tuple[tuple[int, Tracer], ...] = ()
    missing: tuple[Tracer, ...] = ()
    misplaced: frozenset[int] = frozenset()  # the answers that lack their prompt or their stop in this text

    def require_turns(self) -> list[Turn]:
        if isinstance(self.turns, BadRow):
            raise self.turns
        return self.turns


@dataclass
class _Run:
    """Neighbouring tracers of one message. An empty answer has a run without tracers, where it would begin."""

    message: int
    first: int
    last: int
    tracers: list[Tracer]


def is_quoted(quotes: Sequence[int], start: int, end: int) -> bool:
    at = bisect_right(quotes, start)
    return at < len(quotes) and quotes[at] <= (end - 1 if end - start > 1 else end)


def _runs(messages: list[Message], found: list[tuple[int, Tracer]]) -> list[_Run]:
    runs = []
    tracers = [
        (position, tracer) for position, tracer in found if tracer.message >= 0 and tracer.kind is not Traced.QUOTE
    ]
    for message, group in groupby(tracers, lambda pair: pair[1].message):
        placed = list(group)
        runs.append(_Run(message, placed[0][0], placed[-1][0], [tracer for _, tracer in placed]))
    last_of = {run.message: run.last for run in runs}
    reached = 0
    for index, message in enumerate(messages):
        if index not in last_of and message["role"] == "assistant":
            runs.append(_Run(index, reached, reached, []))
        elif index in last_of and (index or len(runs) < 2 or runs[0].message == 0):  # a system prompt may be moved
            reached = max(reached, last_of[index])
    return sorted(runs, key=lambda run: (run.first, not run.tracers))


def tagged_turns(grammar: Grammar, messages: list[Message], text: str, found: list[tuple[int, Tracer]]) -> list[Turn]:
    """Return the turns inside the template's generation tags, without any whitespace after the stop token."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    spoke = {tracer.message for _, tracer in found}
    turns: list[Turn] = []
    start, latest = 0, -1
    inside: list[int] = []
    for position, tracer in found:
        if tracer.kind is Traced.TAG_OPEN:
            start, inside = position, []
        elif tracer.kind is Traced.TAG_CLOSE and answers:
            # A block without a message's text in it closes the answer before it, or is an empty answer.
            upcoming = answers[min(bisect_right(answers, latest), len(answers) - 1)]
            follows_answer = latest >= 0 and messages[latest]["role"] == "assistant"
            owner = latest if follows_answer and (upcoming != latest + 1 or upcoming in spoke) else upcoming
            owner = next((index for index in inside if messages[index]["role"] == "assistant"), owner)
            if turns and turns[-1].message == owner and not text[turns[-1].end : start].strip():
                start = turns.pop().start  # a turn may be tagged piece by piece
            stop = grammar.lexer.last_tag(text[start:position])
            turns.append(Turn(owner, start, start + len(text[start:position].rstrip()) if stop else position, stop))
        elif tracer.message >= 0:
            latest = tracer.message
            inside.append(latest)
    filled = {turn.message for turn in turns if turn.start < turn.end}
    turns = [turn for turn in turns if turn.start < turn.end or turn.message not in filled]
    said = [0, *(at for at, tracer in found if tracer.message >= 0), len(text) + 1]
    for number in {turn.message: number for number, turn in enumerate(turns)}.values():  # each answer's last piece
        turn = turns[number]
        after = bisect_right(said, turn.end)
        is_call = "tool_calls" in messages[turn.message]
        turns[number] = _ending_at_its_stop(turn, grammar, text, max(turn.start, said[after - 1]), said[after], is_call)
    return turns


def _ending_at_its_stop(turn: Turn, grammar: Grammar, text: str, floor: int, limit: int, is_call: bool) -> Turn:
    """End a turn at its stop token, as tags may close before or after it.

    No message's text lies between `floor` and `limit`.
    """
    known = reversed(grammar.known_stops if is_call else grammar.known_stops[:1])
    for stop in (stop for stops in known for stop in stops if stop):
        position = text.find(stop, floor, limit)
        if not grammar.lexer.first_tag(stop) and 0 <= position < turn.end:
            return turn._replace(stop=text[position : turn.end])  # of a closing phrase, the tags choose a part
        if position >= 0:
            return turn._replace(end=position + len(stop), stop=stop)
    return turn if is_call or not any(map(any, grammar.known_stops)) else turn._replace(stop=None)


class TurnFinder:
    """Finds the turns of one rendering, each from the tracers around it, so the cost is linear in its length."""

    def __init__(self, grammar: Grammar, messages: list[Message], text: str, found: list[tuple[int, Tracer]]) -> None:
        self.grammar, self.messages, self.text = grammar, messages, text
        self.quotes = [position for position, tracer in found if tracer.kind is Traced.QUOTE]
        self.runs = _runs(messages, found)
        self.traced = {run.message for run in self.runs}
        self.system = messages[0]["content"] if messages[0]["role"] == "system" else None

    def turns(self) -> list[Turn]:
        self.grammar.check_generation_prompt()
        limits, limit = [], len(self.text)
        for run in reversed(self.runs):
            limits.append(limit)
            limit = run.first if run.tracers else limit
        turns: list[Turn] = []
        for number, (run, limit) in enumerate(zip(self.runs, reversed(limits), strict=True)):
            if self.messages[run.message]["role"] == "assistant":
                previous = self.runs[number - 1] if number else None
                start = self._start(run, previous, turns[-1].end if turns else 0, run.first if run.tracers else limit)
                # The next in the text, which need not be the next message: Gemma puts a result inside the call's turn.
                following = self.runs[number + 1].message if number + 1 < len(self.runs) else run.message + 1
                role = self.messages[following]["role"] if following < len(self.messages) else None
                turns += self._between_stops(Turn(run.message, start, *self._end(run, role, start, limit)), run)
        return turns

    def _start(self, run: _Run, previous: _Run | None, floor: int, ceiling: int) -> int:
        role = self.messages[previous.message]["role"] if previous else None
        if previous and not self.traced.issuperset(range(previous.message, run.message)):
            role = None  # an empty message without a tracer lies between them
        trail = previous.tracers[-1].text if previous and role in ("user", "tool") else None
        header, shared_end = self.grammar.header, None
        if previous and trail is not None:
            required, header = self.grammar.required_after(role, trail), self.grammar.header_after(role)
            if self.text.startswith(required, previous.last):
                prompt = self.grammar.prompt_after(role, trail, self.system)
                shared_end = previous.last + self.grammar.lexer.shared_length(prompt, self.text, previous.last)
                if header in required:
                    return shared_end
        # A message may be closed otherwise than when it is last, or with an id of its own.
        start = self._find(header, max(floor, previous.last if previous else 0), ceiling) if header else None
        if start is not None:
            return self._after_prefill(start + len(header))
        if shared_end is not None:
            return shared_end  # the answer continues after a tool result, without the header that the prompt would add
        if role == "assistant":
            return floor  # the template joins consecutive answers
        # The template gives this answer no header, or another one. Its prompt is put before it later.
        message = self.messages[run.message]
        content = "" if "tool_calls" in message else message.get("content", "").strip()
        position = self.text.find(content, max(floor, run.first - len(content)), run.first + len(content))
        if content and 0 <= position < run.first:
            return position
        raise UnknownSpans(f"the text before message {run.message} is not its generation prompt")

    def _after_prefill(self, start: int) -> int:
        return start + self.grammar.lexer.shared_length(self.grammar.prefill, self.text, start)

    def _between_stops(self, turn: Turn, run: _Run) -> list[Turn]:
        """Split a turn if the template writes its text and its calls as two. The header between them is not trained."""
        stop, header = self.grammar.text_stops.last, self.grammar.header
        if not stop or (end := self._find(stop, run.first, run.last)) is None:
            return [turn]
        if not header or (start := self._find(header, end, run.last)) is None:
            return [turn]
        second = turn._replace(start=self._after_prefill(start + len(header)))
        return [turn._replace(end=end + len(stop), stop=stop), second]

    def _end(self, run: _Run, following: str | None, start: int, limit: int) -> tuple[int, str | None]:
        is_call = any(tracer.kind is Traced.CALL for tracer in run.tracers)
        stops = self.grammar.call_stops if is_call else self.grammar.text_stops
        floor = max(start, run.last)
        if is_call and (opening := self.grammar.after_an_open_call):
            if (position := self._find(opening, floor, limit)) is not None:
                return position, None
            if following is None:
                return len(self.text.removesuffix(self.grammar.instruction)), None
        expected = stops.earlier if following else stops.last
        for stop in (expected, *stops):
            if stop and (position := self._find(stop, floor, limit)) is not None:
                return position + len(stop), stop
        if expected and following != "assistant" and stops.last:
            raise UnknownSpans(f"message {run.message} is not closed by {expected!r}")
        if following is None and not expected:
            return len(self.text.removesuffix(self.grammar.text_endings[0] + self.grammar.constant_header)), None
        if is_call:
            if following == "assistant" and (position := self._find(self.grammar.header, floor, limit)):
                return position, None
            raise UnknownSpans(f"nothing shows where the tool call in message {run.message} ends")
        trail = (run.tracers[-1].text or "") if run.tracers else ""
        return floor + len(commonprefix([trail, self.text[floor : floor + len(trail)]])), None

    def _find(self, markup: str, start: int, end: int) -> int | None:
        while (start := self.text.find(markup, start, end)) >= 0:
            if not is_quoted(self.quotes, start, start + len(markup)):
                return start
            start += 1
        return None

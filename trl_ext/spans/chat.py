"""A chat to its examples: which turns are trained, and unrolling where the template drops earlier reasoning."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

from trl_ext.errors import BadRow
from trl_ext.rows import Message, Tools, shown_role
from trl_ext.settings import Settings
from trl_ext.spans.conversation import Reader, Reading
from trl_ext.spans.layouts import Layouts
from trl_ext.spans.markers import Markers
from trl_ext.spans.tracers import Traced, Tracer
from trl_ext.spans.turns import Turn
from trl_ext.templates import Grammar


class Rendered(NamedTuple):
    """An example as text."""

    text: str
    spans: Sequence[tuple[int, int]] | None  # the characters to train, or None for all of them
    stops: Sequence[str | None] = ()  # what ends each trained turn
    events: Sequence[str] = ()  # keys of `report.EVENTS`
    cause: str = "empty"  # why it has nothing to train, should that be so
    cuts: Sequence[int] = ()  # no token may cross these, which makes a quoted control token plain text
    is_chat: bool = True  # a chat template writes its own BOS
    weighted: Sequence[tuple[int, int, float]] = ()  # the spans of messages whose weight labels alone can't tell


def answers_in(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


class ChatRenderer:
    """Renders with one template variant. `trained` lists the messages to train, or is None for the whole text."""

    def __init__(self, grammar: Grammar, settings: Settings) -> None:
        self.grammar, self.settings = grammar, settings
        markers = [marker for marker in (settings.response_template, settings.instruction_template) if marker]
        self.markers = Markers(markers[:1], markers[1:], grammar.final_stops) if markers else None
        self.reader = Reader(grammar, markers)
        self.layouts = Layouts(self.reader)
        self.sanitizes = settings.sanitize_control_tokens
        if self.sanitizes is None:
            self.sanitizes = bool(getattr(grammar.template.tokenizer, "sanitize_control_tokens", False))

    def read(self, messages: list[Message], tools: Tools) -> Reading:
        is_plain = not tools
        if sum(map(len, messages)) != 2 * len(messages):
            # Masking a prompt by its weight takes the tracers of the exact path.
            is_plain = is_plain and all(m.get("weight", 1) == 1 or m["role"] == "assistant" for m in messages)
            messages = [cast(Message, {k: v for k, v in message.items() if k != "weight"}) for message in messages]
        return (self.layouts.read(messages) if is_plain else None) or self.reader.read(messages, tools)

    def render(self, messages: list[Message], tools: Tools, trained: list[int] | None) -> list[Rendered]:
        reading = self.read(messages, tools)
        if not reading.missing:
            return [self._example(messages, tools, reading, trained)]
        may_unroll = self.settings.unroll_reasoning and trained is not None
        examples, waiting = [], trained or []
        while True:
            cut = self._unrolling_point(messages, tools, reading, waiting) if may_unroll else 0
            in_this_one = [index for index in waiting if index >= cut]
            if in_this_one or not cut:
                examples.append(self._example(messages, tools, reading, None if trained is None else in_this_one))
            if not (waiting := [index for index in waiting if index < cut]):
                break
            messages = messages[: waiting[-1] + 1]
            reading = self.read(messages, tools)
        if len(examples) > 1:
            examples = [example._replace(events=[*example.events, "unrolled"]) for example in reversed(examples)]
        return examples

    def _unrolling_point(self, messages: list[Message], tools: Tools, reading: Reading, trained: list[int]) -> int:
        """The turns before this message need an example that ends earlier. 0 if there are none."""
        missing = Counter(tracer.message for tracer in reading.missing)
        for index in reversed(trained):
            if (
                missing[index]
                and index < len(messages) - 1
                and len(self._missing_when_last(messages, tools, index)) < missing[index]
            ):
                # Later calls of the same exchange saw this reasoning at inference, so they go with it.
                return next((i for i in range(index, len(messages)) if messages[i]["role"] == "user"), index + 1)
        return 0

    def _missing_when_last(self, messages: list[Message], tools: Tools, index: int) -> list[Tracer]:
        return list(self.reader.read([{"role": "user", "content": "?"}, messages[index]], tools).missing)

    def _example(self, messages: list[Message], tools: Tools, reading: Reading, trained: list[int] | None) -> Rendered:
        events, cuts = [], []
        if reading.missing:
            events += self._judge_missing(messages, tools, reading, trained)
        if tools and not self.grammar.renders_tools:
            events.append("tools_not_rendered")
        if reading.found:
            quoted = [
                (position, tracer.text or "") for position, tracer in reading.found if tracer.kind is Traced.QUOTE
            ]
            cuts = sorted({at for position, text in quoted for at in self._control_cuts(position, text)})
            events += ["quotes_control_token"] * bool(cuts)

        spans: list[tuple[int, int]] | None
        if trained is None:
            turns = [] if isinstance(reading.turns, BadRow) else reading.turns
            spans = _all_but_weightless(messages, reading)
            cause = "zero_weights"
        else:
            if self.markers:
                turns = self._marked_turns(self.markers, messages, reading, trained)
                events += ["answer_without_marker"] * (bool(turns) and _misses_an_answer(turns, reading, trained))
            else:
                turns = reading.require_turns()
                if len(turns) != len(trained) or [turn.message for turn in turns] != trained:
                    chosen = set(trained)
                    turns = [turn for turn in turns if turn.message in chosen]
            spans = [(turn.start, turn.end) for turn in turns]
            cause = "empty" if turns else self._why_nothing(messages, trained)
        # A turn may come in several spans, of which the last should stop it.
        stops = list({turn.message: turn.stop for turn in turns}.values())
        weighted = self._weighted(messages, reading, trained) if sum(map(len, messages)) > 2 * len(messages) else ()
        return Rendered(reading.text, spans, stops, events, cause, cuts if self.sanitizes else (), True, weighted)

    def _weighted(
        self, messages: list[Message], reading: Reading, trained: list[int] | None
    ) -> list[tuple[int, int, float]]:
        weighs_prompts = bool(self.settings.prompt_loss_weight)
        weights = {
            index: messages[index].get("weight", 1)
            for index in (range(len(messages)) if trained is None or weighs_prompts else trained)
        }
        chosen = {index for index, weight in weights.items() if weight != 1 and (weight or weighs_prompts)}
        return [(start, end, float(weights[index])) for start, end, index in _spans_of(chosen, messages, reading)]

    def _control_cuts(self, position: int, quoted: str) -> list[int]:
        if quoted in self.grammar.control_tokens:
            return [position]
        return [position + quoted.index(token) for token in self.grammar.control_tokens if token in quoted]

    def _why_nothing(self, messages: list[Message], trained: list[int]) -> str:
        if not trained and any(messages[index].get("weight") == 0 for index in answers_in(messages)):
            return "zero_weights"
        return "marker_not_found" if self.markers and trained else "no_assistant_turn"

    def _marked_turns(
        self, markers: Markers, messages: list[Message], reading: Reading, trained: list[int]
    ) -> list[Turn]:
        answers = answers_in(messages)
        quotes = [(position, tracer.message) for position, tracer in reading.found if tracer.kind is Traced.QUOTE]
        in_prompts = [position for position, index in quotes if index < 0 or messages[index]["role"] != "assistant"]
        turns = markers.find(reading.text, [position for position, _ in quotes], in_prompts)
        if trained == answers or not turns:
            return turns
        if not self.settings.instruction_template:
            return turns if answers[-1] in trained else []
        if len(turns) != len(answers):
            raise BadRow(
                f"the markers find {len(turns)} responses in {len(answers)} assistant turns, so the turns to train "
                "can't be told from the others"
            )
        chosen = set(trained)
        return [turn for turn, index in zip(turns, answers, strict=True) if index in chosen]

    def _judge_missing(
        self, messages: list[Message], tools: Tools, reading: Reading, trained: list[int] | None
    ) -> list[str]:
        """Dropped reasoning is counted. Any other text that the template drops makes the row bad."""
        events, chosen = [], set(range(len(messages)) if trained is None else trained)
        for tracer in reading.missing:
            role = messages[tracer.message]["role"]
            # Some templates treat the text beside a tool call as reasoning, and show it only while it is recent.
            is_reasoning = tracer.kind is Traced.REASONING or (
                tracer.kind is Traced.TEXT
                and "tool_calls" in messages[tracer.message]
                and all(
                    lost.kind is not Traced.TEXT for lost in self._missing_when_last(messages, tools, tracer.message)
                )
            )
            if not is_reasoning:
                what = "a tool call of " if tracer.kind is Traced.CALL else "the text of "
                raise BadRow(f"the chat template drops {what}message {tracer.message} (role {shown_role(role)})")
            if tracer.message in chosen:
                events = ["reasoning_not_rendered"]
        return events


def _misses_an_answer(marked: list[Turn], reading: Reading, trained: list[int]) -> bool:
    """Whether the markers reach no part of some answer, as far as the template shows where the answers are."""
    if isinstance(reading.turns, BadRow):
        return False
    ends, reached = [turn.end for turn in marked], set()
    for turn in reading.turns:
        at = bisect_right(ends, turn.start)
        if at < len(marked) and marked[at].start < turn.end:
            reached.add(turn.message)
    return not reached.issuperset(trained)


def _spans_of(chosen: set[int], messages: list[Message], reading: Reading) -> list[tuple[int, int, int]]:
    """Where these messages lie, in order: an answer's whole turn, or another message's content."""
    if not chosen:
        return []
    spans = [(turn.start, turn.end, turn.message) for turn in reading.require_turns() if turn.message in chosen]
    ends = {t.message: at + len((t.text or "").rstrip()) for at, t in reading.found if t.kind is Traced.TEXT}
    for index in chosen.difference(answers_in(messages)):
        if content := str(messages[index]["content"]).strip():
            if not reading.text.endswith(content, 0, ends.get(index, 0)):
                raise BadRow(
                    f"message {index} has a weight, but the template rewrites it; set assistant_only_loss=True"
                )
            spans.append((ends[index] - len(content), ends[index], index))
    return sorted(spans)


def _all_but_weightless(messages: list[Message], reading: Reading) -> list[tuple[int, int]] | None:
    """With the loss on the whole text, the spans around the messages of weight 0."""
    weightless = {index for index, message in enumerate(messages) if message.get("weight") == 0}
    if not weightless:
        return None
    edges = [0, *(edge for hole in _spans_of(weightless, messages, reading) for edge in hole[:2]), len(reading.text)]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]

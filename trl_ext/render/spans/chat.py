"""Turn a chat into examples, unrolling it where one text can't show each trained turn as at inference."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple, cast

from trl_ext.core import Row, Settings
from trl_ext.dialects import SYSTEM_ROLES, Chat, Message, Tools, join_calls, untag_results
from trl_ext.errors import BadRow, NeverRendered
from trl_ext.images import ImageFile
from trl_ext.render.spans.conversation import Reader
from trl_ext.render.spans.layouts import AnchoredTurn, Layouts
from trl_ext.render.spans.markers import Markers
from trl_ext.render.spans.omissions import Omissions
from trl_ext.render.spans.tracers import Traced, Tracer
from trl_ext.render.spans.turns import Reading, Turn
from trl_ext.render.templates.grammar import Grammar
from trl_ext.render.templates.reasoning import ReasoningBlock, reasoning_of, with_reasoning_apart, without_reasoning

_TURNS_ALWAYS_UNROLLED = 16
# With max_length unset, the most examples of one chat. Each repeats the history, so their cost is quadratic.
MAX_UNROLLED = 128
_ROLE, _CONTENT = itemgetter("role"), itemgetter("content")


class Rendered(NamedTuple):
    """An example as text."""

    text: str
    spans: Sequence[tuple[int, int]] | None  # the characters to train, or None for all of them
    answers: tuple[int, int] | None = None  # from the first answer through the last, where the spans cover prompts too
    stops: Sequence[str | None] = ()  # what ends each trained turn
    events: Sequence[str] = ()  # keys of `report.EVENTS`
    cause: str = "empty"  # why it has nothing to train, if it has no span
    cuts: Sequence[int] = ()  # no token may cross these, which makes a quoted control token plain text
    is_chat: bool = True  # a chat template writes its own BOS
    weighted: Sequence[tuple[int, int, float]] = ()  # the spans of messages whose weight labels alone can't tell
    awaits_unrolling: bool = False  # it is the last example of a long chat, whose others may not be worth making
    is_extra: bool = False  # it would not be there without unrolling
    images: Sequence[ImageFile] = ()  # one for each image token of the text
    exchanges_to_unroll: int = 0  # if it awaits unrolling, those with an answer that lacks its prompt in this text

    @property
    def is_document(self) -> bool:
        """Plain text that has no prompt, so it may be split anywhere."""
        return not self.is_chat and self.spans is None and self.answers is None and not self.images

    def may_exceed(self, tokens: float) -> bool:
        """Return whether the text could have more than `tokens` tokens.

        No token is shorter than a byte, and few are added.
        """
        return 4 * len(self.text) + 16 > tokens or (bool(self.images) and tokens < math.inf)

    def with_events(self, *events: str) -> "Rendered":
        return self._replace(events=[*self.events, *events]) if events else self


def answers_in(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


@dataclass(eq=False)
class ChatRenderer:
    """Renders with one template variant. `trained` lists the messages to train, or is None for the whole text.

    `documents` go to the template with every chat. They change no turn, so `grammar` is learned without them.
    """

    grammar: Grammar
    block: ReasoningBlock | None
    settings: Settings
    is_thinking_off: bool
    documents: list[Row] | None = None

    def __post_init__(self) -> None:
        grammar, settings, documents = self.grammar, self.settings, self.documents
        markers = [marker for marker in (settings.response_template, settings.instruction_template) if marker]
        self.markers = Markers(markers[:1], markers[1:], grammar.final_stops) if markers else None
        template = grammar.template.with_options({"documents": documents}) if documents else grammar.template
        self.reader = Reader(grammar, template, self.block, markers)
        self.layouts = Layouts(self.reader)
        allowed = {"tools", "reasoning", "system", "text", "turns"} if settings.on_unrendered == "omit" else set()
        if self.is_thinking_off:
            allowed.add("reasoning")
        self.omissions = Omissions(grammar, allowed, self._missing_when_last)
        self._by_roles: dict[tuple[str, ...], tuple[bool, list[AnchoredTurn], tuple[Any, ...]]] = {}
        self.sanitizes = settings.sanitize_control_tokens
        if self.sanitizes is None and getattr(grammar.template.tokenizer, "sanitize_control_tokens", False):
            self.sanitizes = True

    def read(self, messages: list[Message], tools: Tools) -> Reading:
        has_layout = not self.documents
        if any("weight" in message for message in messages):
            # Masking a prompt by its weight takes the tracers of the exact path.
            has_layout &= all(m.get("weight", 1) == 1 or m["role"] == "assistant" for m in messages)
            messages = [cast(Message, {k: v for k, v in message.items() if k != "weight"}) for message in messages]
        return (self.layouts.read(messages, tools) if has_layout else None) or self.reader.read(messages, tools)

    def render_plain(self, chat: Chat, trained_in: Callable[[Chat], list[int] | None]) -> Rendered | None:
        """Render a chat that has a layout, in half the time. All but its text and spans is cached by its roles."""
        if self.markers or chat.tools or chat.documents:
            return None
        roles, contents = tuple(map(_ROLE, chat.messages)), list(map(_CONTENT, chat.messages))
        if (filled := self.layouts.fill(roles, contents, chat.messages, None)) is None or filled.misplaced:
            return None
        if (known := self._by_roles.get(roles)) is None:
            trained = trained_in(chat)
            turns = [turn for turn in filled.turns if trained is None or turn[0] in trained]
            known = (
                trained is None,
                turns,
                self._example(chat.messages, None, filled.reading(chat.messages), trained)[3:],
            )
            self._by_roles |= {roles: known} if len(self._by_roles) < 2048 else {}
        (is_whole, turns, rest), starts = known, filled.starts
        spans = [(starts[a] + x, starts[b] + y) for _, a, x, b, y, _ in turns]
        if is_whole and spans:
            return Rendered(filled.text, None, (spans[0][0], spans[-1][1]), *rest)
        return Rendered(filled.text, spans, None, *rest)

    def render(
        self, messages: list[Message], tools: Tools, trained: list[int] | None, reach: float | None = math.inf
    ) -> list[Rendered]:
        """Return the chat's examples.

        Unrolling is quadratic. So the turns that start beyond `reach` characters, where nothing is trained, stay in the
        last example. If `reach` isn't known yet, a long chat gives that example alone.
        """
        messages, events = self._without_final_stops(messages), []
        if self.block and self.block.is_added:
            messages = [with_reasoning_apart(message, self.block) for message in messages]
        block = self.block if self._prompt_ends_reasoning else None
        if block and any(reasoning_of(messages[index], block) for index in trained or ()):
            messages = [without_reasoning(message, block) for message in messages]
            events.append(self.omissions.event("reasoning"))
        answers = {i for i in answers_in(messages) if messages[i].get("weight") != 0} if trained is None else {*trained}
        for index in sorted(answers):
            message = messages[index]
            if "tool_calls" in message and message.get("content", "").strip() and self.grammar.stops_before_a_call:
                events.append(self.omissions.text_event(index, "stops the turn after"))
                messages[index] = message | {"content": ""}
        if trained is None or not self.settings.unroll_reasoning:
            examples = [self._example(messages, tools, self._finished(messages, tools, trained), trained)]
        else:
            examples = self._unrolled(messages, tools, trained, reach)
        events += self.omissions.turn_events(messages, answers)
        return [example.with_events(*events) for example in examples]

    def as_turns(self, chat: Chat, render: Callable[[Chat], list[Rendered]]) -> list[Rendered]:
        """Render the messages as the model reads and writes them."""
        if any(message["role"] == "developer" for message in chat.messages):
            chat = chat.rewritten(self.grammar.template.with_known_roles)
        chat = self._writable(chat)
        has_calls = any("tool_calls" in message or message["role"] == "tool" for message in chat.messages)
        examples = self._with_calls(chat, render) if has_calls else render(chat)
        return [example.with_events(*chat.events) for example in examples]

    def _with_calls(self, chat: Chat, render: Callable[[Chat], list[Rendered]]) -> list[Rendered]:
        tags = self.grammar.result_tags
        chat = chat.rewritten(lambda part: self.reader.with_objects_as_needed(untag_results(part, tags)))
        if len((joined := chat.rewritten(join_calls)).messages) == len(chat.messages):
            return render(chat)
        try:
            return render(joined)
        except BadRow as problem:
            as_one_turn = problem
        try:  # separate turns do no harm where the first isn't trained
            return [example.with_events("calls_in_own_turns") for example in render(chat)]
        except BadRow as problem:
            # An option that accepts the joined turn is the better fix.
            raise (as_one_turn if isinstance(as_one_turn, NeverRendered) else problem) from None

    def _writable(self, chat: Chat) -> Chat:
        """Remove the system prompt, if the template takes none and the user chose to go on without it."""
        if chat.messages[0]["role"] not in SYSTEM_ROLES or len(chat.messages) == 1 or self.grammar.renders_system:
            return chat
        rest = chat.rewritten(lambda part: [message for message in part if message["role"] not in SYSTEM_ROLES])
        if any(message["content"].strip() for message in chat.messages if message["role"] in SYSTEM_ROLES):
            rest.events = [*chat.events, self.omissions.event("system")]
        return rest

    def _without_final_stops(self, messages: list[Message]) -> list[Message]:
        """Remove the stop token that an answer was saved with, since the template adds it."""
        stops, trimmed = tuple(self.grammar.final_stops), list(messages)
        for index in answers_in(messages):
            while (text := trimmed[index].get("content", "").rstrip()).endswith(stops):
                trimmed[index] = trimmed[index] | {"content": text.removesuffix(next(filter(text.endswith, stops)))}
        return trimmed

    @cached_property
    def _prompt_ends_reasoning(self) -> bool:
        with suppress(BadRow):
            return self.block is not None and self.block.is_closed_after(self.grammar.prompt_after("user", "", None))
        return False

    def _finished(self, messages: list[Message], tools: Tools, trained: list[int] | None) -> Reading:
        """Read the chat with its last answer as at inference, if that is trained.

        With the loss on every token, the text stays the template's own unless reasoning would be lost.
        """
        reading, last, prompts = self.read(messages, tools), len(messages) - 1, self.reader.prompts
        if isinstance(reading.turns, BadRow) or (trained is not None and last not in trained[-1:]):
            return reading
        if (trained and last in reading.misplaced) or prompts.lacks_reasoning(reading):
            reading = prompts.with_last_answer_prompted(reading, tools)
        return prompts.with_last_answer_stopped(reading)

    def _unrolled(
        self, messages: list[Message], tools: Tools, waiting: list[int], reach: float | None
    ) -> list[Rendered]:
        examples: list[Rendered] = []
        while True:
            reading = self._finished(messages, tools, waiting)
            near = cut = self._cut(messages, tools, reading, waiting)
            if self.settings.is_auto and len(waiting) > MAX_UNROLLED and not examples:
                _refuse_long_exchange(messages, reading.misplaced.intersection(waiting))
            if cut and reach is None and len(waiting) > _TURNS_ALWAYS_UNROLLED:
                count = len(_per_exchange(messages, reading.misplaced.intersection(waiting)))
                last = self._example(messages, tools, reading, waiting)
                return [last._replace(awaits_unrolling=True, exchanges_to_unroll=count)]
            if cut and reach and not examples and not isinstance(reading.turns, BadRow):
                near = min([cut, *(turn.message for turn in reading.turns if turn.start > reach)])
            in_this_one = [index for index in waiting if index >= near]
            if in_this_one or not cut:
                examples.append(self._example(messages, tools, reading, in_this_one)._replace(is_extra=bool(examples)))
            if near < cut and in_this_one:  # these turns are too far in to get their own examples
                events = [e for e in examples[0].events if e not in ("reasoning_not_rendered", "prompt_differs")]
                examples[0] = examples[0]._replace(events=[*events, "not_unrolled"])
            if not (waiting := [index for index in waiting if index < near]):
                return [example.with_events("unrolled") for example in reversed(examples)] if examples[1:] else examples
            messages, reach = messages[: waiting[-1] + 1], math.inf

    def _cut(self, messages: list[Message], tools: Tools, reading: Reading, trained: list[int]) -> int:
        """Return the message before which turns need an example that ends earlier, or 0 if none do."""
        if not reading.missing and not reading.misplaced:
            return 0
        missing = Counter(tracer.message for tracer in reading.missing)
        for index in reversed(trained):
            if index == len(messages) - 1:
                continue
            if missing[index] and len(self._missing_when_last(messages[index], tools)) < missing[index]:
                # Later calls of the same exchange saw this reasoning at inference, so they go with it.
                return next((i for i in range(index, len(messages)) if messages[i]["role"] == "user"), index + 1)
            if index in reading.misplaced:
                return index + 1
        return 0

    def _missing_when_last(self, message: Message, tools: Tools) -> tuple[Tracer, ...]:
        return self._finished([{"role": "user", "content": "?"}, message], tools, [1]).missing

    def _example(self, messages: list[Message], tools: Tools, reading: Reading, trained: list[int] | None) -> Rendered:
        events = self.omissions.events(reading, tools, trained)
        quotes = self._quoted_control_tokens(messages, reading)
        if quotes:
            events.append("quotes_control_token")
        answers = None
        spans: list[tuple[int, int]] | None
        if trained is None:
            turns = [] if isinstance(reading.turns, BadRow) else reading.turns
            turns = [turn for turn in turns if messages[turn.message].get("weight") != 0]
            has_an_answer = any(messages[index].get("weight") != 0 for index in answers_in(messages))
            spans = _all_but_weightless(messages, reading) if has_an_answer else []
            answers = (turns[0].start, turns[-1].end) if turns else None
            cause = self._why_nothing(messages, [])
        else:
            if self.markers:
                turns = self._marked_turns(self.markers, messages, reading, trained)
                if turns and _misses_an_answer(turns, reading, trained):
                    events.append("answer_without_marker")
            else:
                chosen = set(trained)
                turns = [turn for turn in reading.require_turns() if turn.message in chosen]
            spans = [(turn.start, turn.end) for turn in turns]
            if not reading.misplaced.isdisjoint(trained):
                events.append("prompt_differs")
            cause = "empty" if turns else self._why_nothing(messages, trained)
        # A turn may come in several spans, of which the last should stop it.
        stops = list({turn.message: turn.stop for turn in turns}.values())
        weighted = self._weighted(messages, reading, trained) if any("weight" in m for m in messages) else ()
        cuts = sorted(position for position, is_text in quotes.items() if is_text)
        return Rendered(reading.text, spans, answers, stops, events, cause, cuts, True, weighted)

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

    def _quoted_control_tokens(self, messages: list[Message], reading: Reading) -> dict[int, bool]:
        """Map a position in each quoted control token to whether it is tokenized as text.

        An answer must not end its own turn.
        """
        quotes, control = {}, self.grammar.control_tokens
        for position, tracer in reading.found:
            if tracer.kind is Traced.QUOTE and (quoted := tracer.text):
                is_answer = tracer.message >= 0 and messages[tracer.message]["role"] == "assistant"
                for token in [quoted] if quoted in control else [token for token in control if token in quoted]:
                    by_default = is_answer and token in self.grammar.turn_tokens
                    quotes[position + quoted.index(token)] = by_default if self.sanitizes is None else self.sanitizes
        return quotes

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


def _per_exchange(messages: list[Message], answers: Collection[int]) -> Counter[int]:
    exchanges = list(accumulate(message["role"] == "user" for message in messages))
    return Counter(exchanges[index] for index in answers)


def _refuse_long_exchange(messages: list[Message], unrolled: Collection[int]) -> None:
    """Raise if one exchange would unroll into too many examples.

    A chat can be cut between exchanges to bound the cost of unrolling, and one exchange can't be.
    """
    most = max(_per_exchange(messages, unrolled).values(), default=0)
    if most > MAX_UNROLLED:
        raise BadRow(
            f"one exchange has {most} answers that each need an example of their own under this template, at a cost "
            "that grows with the square of that. Set unroll_reasoning=False to train them in one example, or "
            "max_length=None to pay for it"
        )


def _misses_an_answer(marked: list[Turn], reading: Reading, trained: list[int]) -> bool:
    """Return whether the markers reach no part of some answer, as far as the template shows where the answers are."""
    if isinstance(reading.turns, BadRow):
        return False
    ends, reached = [turn.end for turn in marked], set()
    for turn in reading.turns:
        at = bisect_right(ends, turn.start)
        if at < len(marked) and marked[at].start < turn.end:
            reached.add(turn.message)
    return not reached.issuperset(trained)


def _spans_of(chosen: set[int], messages: list[Message], reading: Reading) -> list[tuple[int, int, int]]:
    """Return where these messages lie, in order: an answer's whole turn, or another message's content."""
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
    """Return the spans around the messages of weight 0, or None if there are none."""
    weightless = {index for index, message in enumerate(messages) if message.get("weight") == 0}
    if not weightless:
        return None
    edges = [0, *(edge for hole in _spans_of(weightless, messages, reading) for edge in hole[:2]), len(reading.text)]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]

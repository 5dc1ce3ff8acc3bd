"""Rows of any shape to text and the spans to train."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

from trl_ext.errors import BadRow, DataError
from trl_ext.files import as_utf8
from trl_ext.report import Counts, unused_name
from trl_ext.rows import SYSTEM_ROLES, Chat, Message, RowReader, Text, further_keys, join_calls, texts_in, untag_results
from trl_ext.settings import Settings
from trl_ext.spans.chat import ChatRenderer, Rendered, answers_in
from trl_ext.spans.markers import Markers
from trl_ext.spans.split_turns import split_turns
from trl_ext.support import Json, Row, SourceRows, python_rows
from trl_ext.templates import CallForm, ChatTemplate, Grammar, Lexer
from trl_ext.tokenizer import ProcessingClass, tokenizer_of

Outcome = list[Rendered] | BadRow  # of one row


class Texts(NamedTuple):
    source: SourceRows
    outcomes: list[Outcome]


class Renderer:
    def __init__(self, processing_class: ProcessingClass, settings: Settings, reader: RowReader | None = None) -> None:
        self.processing_class, self.settings = processing_class, settings
        self.reader = reader or RowReader((), settings)
        self.tokenizer = tokenizer_of(processing_class)
        self._chat_renderer = lru_cache(256)(self._new_chat_renderer)
        throws_ends_away = settings.overlong not in ("split", "keep") and settings.truncation_mode == "keep_start"
        is_bounded = settings.max_length and (throws_ends_away or settings.overlong == "split_turns")
        self._reach = None if is_bounded else math.inf  # only the tokenizer can tell
        self._eos = self.tokenizer.eos_token or ""

    @cached_property
    def _lexer(self) -> Lexer:
        return Lexer(token.content for token in getattr(self.tokenizer, "added_tokens_decoder", {}).values())

    def _new_chat_renderer(self, with_tools: bool, kwargs_as_json: str) -> ChatRenderer:
        template = ChatTemplate(self.processing_class, with_tools, json.loads(kwargs_as_json))
        return ChatRenderer(Grammar(template, self._lexer, with_tools), self.settings)

    @cached_property
    def stops(self) -> list[str]:
        """The texts that end a turn: EOS, and the chat template's own if there is one."""
        with suppress(DataError, BadRow):
            plain = self._chat_renderer(False, "{}").grammar
            return (self._chat_renderer(True, "{}").grammar if plain.template.needs_tools else plain).final_stops
        return [self._eos] if self._eos else []

    def call_form(self) -> CallForm | None:
        with suppress(DataError, BadRow):
            return CallForm(self._chat_renderer(True, "{}").grammar)
        return None

    @cached_property
    def _markers(self) -> Markers:
        response, instruction = self.settings.response_template, self.settings.instruction_template
        return Markers([response or ""], [instruction] if instruction else [], self.stops)

    def __call__(self, rows: SourceRows) -> tuple[Texts, Counts]:
        """The stage. It is pure Python, and may run in another process."""
        outcomes: list[Outcome] = []
        unused: Counter[str] = Counter()
        for row in python_rows(rows.batch):
            try:
                if (parsed := self.parse(row)).left_out:
                    outcomes.append([Rendered("", [], cause=parsed.left_out)])
                    continue
                examples = self.render(parsed, self._reach)
                if parsed.events:
                    examples[0] = examples[0]._replace(events=[*examples[0].events, *parsed.events])
                for example in examples:
                    if not example.text.isascii():
                        as_utf8(example.text)
                outcomes.append(examples)
                if parsed.unused or not (isinstance(parsed, Text) or parsed.is_plain):
                    unused.update([*parsed.unused, *self._unused_keys(parsed, examples)])
            except BadRow as problem:
                outcomes.append(problem)
        return Texts(rows, outcomes), Counts(rows_in=len(outcomes), unused=dict(unused))

    def _unused_keys(self, row: Chat | Text, examples: list[Rendered]) -> Collection[str]:
        """A message's key is used if the template names it, and any text that it holds reached an example."""
        if isinstance(row, Text) or not (further := list(further_keys(row.messages))):
            return ()
        names = self._renderer_for(row).grammar.template.names

        def is_used(key: str, value: Json) -> bool:
            texts = list(texts_in(value)) if key in names else None
            return texts == [] or any(text in example.text for text in texts or () for example in examples)

        return dict.fromkeys(unused_name("message", key) for key, value in further if not is_used(key, value))

    def parse(self, row: Row) -> Chat | Text:
        parsed, system = self.reader.read(row), self.settings.system_prompt
        if system and isinstance(parsed, Chat) and parsed.messages[0]["role"] not in SYSTEM_ROLES:
            parsed.messages = [{"role": "system", "content": system}, *parsed.messages]
            parsed.prompt_length = parsed.prompt_length and parsed.prompt_length + 1
        return parsed

    def render(self, row: Chat | Text, reach: float | None = math.inf) -> list[Rendered]:
        """`reach` is as `ChatRenderer.render` takes it."""
        if isinstance(row, Text):
            return [self._text(row)]
        renderer = self._renderer_for(row)
        if row.is_plain and (example := renderer.render_plain(row, self._trained)):
            return [example]
        return self._as_turns(row, lambda chat: renderer.render(chat.messages, chat.tools, self._trained(chat), reach))

    def render_split(self, row: Chat, fits: Callable[[list[Rendered]], bool]) -> list[Rendered]:
        renderer = self._renderer_for(row)

        def render(messages: list[Message], trained: list[int] | None) -> list[Rendered]:
            return renderer.render(messages, row.tools, trained)

        return self._as_turns(row, lambda chat: split_turns(chat.messages, self._trained(chat), render, fits))

    def _as_turns(self, chat: Chat, render: Callable[[Chat], list[Rendered]]) -> list[Rendered]:
        """Render the messages as the model reads and writes them."""
        messages, renderer = chat.messages, self._renderer_for(chat)
        roles = {message["role"] for message in messages}
        if "developer" in roles:
            chat = chat.rewritten(renderer.grammar.template.with_known_roles)
        if "tool" not in roles and not any("tool_calls" in message for message in messages):
            return render(chat)
        tags = renderer.grammar.result_tags
        chat = chat.rewritten(lambda part: renderer.reader.with_objects_as_needed(untag_results(part, tags)))
        if len((joined := chat.rewritten(join_calls)).messages) == len(chat.messages):
            return render(chat)
        with suppress(BadRow):
            return render(joined)
        return [example._replace(events=[*example.events, "calls_in_own_turns"]) for example in render(chat)]

    def _renderer_for(self, chat: Chat) -> ChatRenderer:
        kwargs = json.dumps(chat.template_kwargs, default=str) if chat.template_kwargs else "{}"
        return self._chat_renderer(bool(chat.tools), kwargs)

    def loss_on(self, row: Chat | Text) -> str:
        if self.settings.response_template:
            return "what follows the response marker"
        if row.prompt_length is not None and self.settings.completion_only_loss is not False:
            return "the completion"
        return "the assistant's turns" if self.settings.wants_answers_only else "every token"

    def _trained(self, chat: Chat) -> list[int] | None:
        settings, messages = self.settings, chat.messages
        first = chat.prompt_length if settings.completion_only_loss is not False else None
        if first is None and not (settings.wants_answers_only or settings.response_template):
            return None
        answers = answers_in(messages)
        if first:
            answers = [index for index in answers if index >= first]
        if settings.train_on_turns == "last" or (settings.response_template and not settings.instruction_template):
            answers = answers[-1:]
        return [index for index in answers if messages[index].get("weight") != 0]

    def _text(self, row: Text) -> Rendered:
        settings, text = self.settings, row.text
        if not text.rstrip().endswith(self._eos):
            text += self._eos
        if settings.response_template:
            turns = self._markers.find(text)[-1 if settings.train_on_turns == "last" else 0 :]
            first = (row.prompt_length or 0) if settings.completion_only_loss is not False else 0
            turns = [turn for turn in turns if turn.end > first]
            spans, stops = [(max(turn.start, first), turn.end) for turn in turns], [turn.stop for turn in turns]
            return Rendered(text, spans, stops, cause="empty" if turns else "marker_not_found", is_chat=False)
        if self.loss_on(row) == "every token":
            return Rendered(text, None, [self._eos or None], is_chat=False)
        if row.prompt_length is None:
            raise DataError(
                "assistant_only_loss, completion_only_loss and train_on_turns need to know where the answer is, and "
                f"the {settings.dataset_text_field!r} column is plain text. Set response_template to the text before "
                "each answer, or bring 'messages' or 'prompt' and 'completion' columns."
            )
        end = len(text.rstrip()) if self._eos else len(text)
        return Rendered(text, [(row.prompt_length, end)], [self._eos or None], is_chat=False)

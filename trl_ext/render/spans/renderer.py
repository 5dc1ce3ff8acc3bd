"""The stage that renders each row as text, with the spans to train."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple, cast

from trl_ext.core import Json, ProcessingClass, RawRows, Row, Settings, as_utf8, tokenizer_of
from trl_ext.dialects import Chat, Message, ReadRows, Text, Tools, further_keys, images_of, texts_in
from trl_ext.errors import BadRow, DataError
from trl_ext.render.spans.answers import require_answers, require_completion
from trl_ext.render.spans.chat import ChatRenderer, Rendered, answers_in
from trl_ext.render.spans.markers import Markers
from trl_ext.render.spans.split_turns import split_turns
from trl_ext.render.templates.answer_form import AnswerForm
from trl_ext.render.templates.calls import CallForm
from trl_ext.render.templates.grammar import Grammar
from trl_ext.render.templates.lexer import Lexer
from trl_ext.render.templates.reasoning import ReasoningBlock, reasoning_of, thinking_switches, without_reasoning
from trl_ext.render.templates.template import ChatTemplate
from trl_ext.report import Counts, in_common, unused_name

Outcome = list[Rendered] | BadRow  # of one row


class Texts(NamedTuple):
    """A batch after rendering."""

    raw: RawRows
    outcomes: list[Outcome]
    long_chats: dict[int, Chat]  # those that may have to be cut or unrolled, which only the tokenizer can tell


class Renderer:
    def __init__(self, processing_class: ProcessingClass, settings: Settings) -> None:
        self.processing_class, self.settings = processing_class, settings
        self.tokenizer = tokenizer_of(processing_class)
        self._chat_renderer = lru_cache(256)(self._new_chat_renderer)
        self._switches = lru_cache(256)(self._find_switches)
        throws_ends_away = settings.overlong not in ("split", "keep") and settings.truncation_mode == "keep_start"
        is_bounded = settings.max_length and (throws_ends_away or settings.cuts_between_turns)
        self._reach = None if is_bounded else math.inf  # only the tokenizer can tell
        self._cut_beyond = settings.limit if settings.limit and settings.cuts_between_turns else math.inf
        self._eos = self.tokenizer.eos_token or ""

    @cached_property
    def _lexer(self) -> Lexer:
        return Lexer(token.content for token in getattr(self.tokenizer, "added_tokens_decoder", {}).values())

    def _new_chat_renderer(self, with_tools: bool, kwargs_as_json: str) -> ChatRenderer:
        template = ChatTemplate(self.processing_class, with_tools, json.loads(kwargs_as_json))
        grammar, switches = Grammar(template, self._lexer), self._switches(template.jinja, with_tools)
        # With thinking off, a template may show no sign of its block.
        thinking = template.with_options(dict.fromkeys(switches, True))
        block = ReasoningBlock.of(Grammar(thinking, self._lexer))
        is_thinking_off = any(template.kwargs.get(name) is False for name in switches)
        return ChatRenderer(grammar, block, self.settings, is_thinking_off)

    def _find_switches(self, jinja: str | None, with_tools: bool) -> list[str]:
        return list(thinking_switches(ChatTemplate(self.processing_class, with_tools, {"chat_template": jinja})))

    @cached_property
    def stops(self) -> list[str]:
        """The texts that end a turn: EOS, and the chat template's own if there is one."""
        with suppress(DataError, BadRow):
            plain = self._chat_renderer(False, "{}").grammar
            return (self._chat_renderer(True, "{}").grammar if plain.template.needs_tools else plain).final_stops
        return [self._eos] if self._eos else []

    @property
    def header(self) -> str:
        """What the chat template writes before an answer, if there is a template."""
        with suppress(DataError, BadRow):
            return self._chat_renderer(False, "{}").grammar.header.strip()
        return ""

    def call_form(self) -> CallForm | None:
        with suppress(DataError, BadRow):
            return CallForm(self._chat_renderer(True, "{}").grammar)
        return None

    @cached_property
    def answer_form(self) -> AnswerForm:
        """Learn it from an answer with reasoning and one without. Text that is no chat has nothing around it."""

        def written(**further: str) -> str:
            answer = cast(Message, {"role": "assistant", "content": "zAnswer", **further})
            with suppress(DataError, BadRow):
                example = self.render(Chat([{"role": "user", "content": "zQuestion"}, answer], prompt_length=1))[-1]
                if example.spans and example.stops:
                    return example.text[slice(*example.spans[-1])].removesuffix(example.stops[-1] or "")
            return ""

        opening, answer, closing = written().partition("zAnswer")
        if not answer:
            return AnswerForm()
        between = written(reasoning_content="zThought").partition("zThought")[2].partition("zAnswer")[0]
        block = self._chat_renderer(False, "{}").block
        edges = (between.strip(), block.closing_tag if block else "")
        return AnswerForm(opening, tuple(filter(None, edges)), closing)

    @cached_property
    def _markers(self) -> Markers:
        response, instruction = self.settings.response_template, self.settings.instruction_template
        return Markers([response or ""], [instruction] if instruction else [], self.stops)

    def __call__(self, read: ReadRows) -> tuple[Texts, Counts]:
        """Render a batch. This is pure Python, and may run in another thread or process."""
        texts, loss_on = Texts(read.raw, [], {}), ""
        unused: Counter[str] = Counter()
        options: Row | None = None
        for index, row in enumerate(read.rows):
            outcome = row if isinstance(row, BadRow) else self._outcome(row)
            texts.outcomes.append(outcome)
            if isinstance(row, BadRow) or isinstance(outcome, BadRow):
                continue
            loss_on = loss_on or self.loss_on(row)
            if isinstance(row, Chat) and not row.left_out and options != {}:
                options = in_common(options, self.template_options(row))
            if isinstance(row, Chat) and any(map(self._may_be_redone, outcome)):
                texts.long_chats[index] = row
            is_plain = isinstance(row, Text) or (row.is_plain and not row.documents)
            if not row.left_out and (row.unused or not is_plain):
                unused.update([*row.unused, *self._unused_keys(row, outcome)])
        return texts, Counts(loss_on=loss_on, rows_in=len(read.rows), unused=dict(unused), chat_template_kwargs=options)

    def _outcome(self, row: Chat | Text) -> Outcome:
        if row.left_out:
            return [Rendered("", [], cause=row.left_out)]
        try:
            if self.settings.on_bad_answers != "keep":
                self._require_answers(row)
            examples = self.render(row, self._reach)
            for example in examples:
                if not example.text.isascii():
                    as_utf8(example.text)
        except BadRow as problem:
            return problem
        return examples

    def _require_answers(self, row: Chat | Text) -> None:
        if isinstance(row, Chat):
            if not row.is_plain or not all(message["content"].strip() for message in row.messages):  # for speed
                template = self._variant(row, row.template_kwargs).grammar.template
                require_answers(row, self._trained(row), template, by_role=not self.settings.response_template)
        elif self.settings.completion_only_loss is not False:
            require_completion(row)

    def _may_be_redone(self, example: Rendered) -> bool:
        return example.awaits_unrolling or example.may_exceed(self._cut_beyond)

    def _unused_keys(self, row: Chat | Text, examples: list[Rendered]) -> Collection[str]:
        """Return the row's keys that the template doesn't use.

        A message's key is used if the template names it, and any text that it contains reached an example.
        """
        if isinstance(row, Text) or not ((further := list(further_keys(row.messages))) or row.documents):
            return ()
        template = self._variant(row, row.template_kwargs).grammar.template
        names, unread = template.names, ["documents"] if row.documents and not template.reads_documents else []

        def is_used(key: str, value: Json) -> bool:
            texts = list(texts_in(value)) if key in names else None
            return texts == [] or any(text in example.text for text in texts or () for example in examples)

        keys = dict.fromkeys(unused_name("message", key) for key, value in further if not is_used(key, value))
        return [*keys, *(unused_name("column", name) for name in unread)]

    def render(self, row: Chat | Text, reach: float | None = math.inf) -> list[Rendered]:
        """Return a row's examples. `reach` is as `ChatRenderer.render` takes it."""
        if isinstance(row, Text):
            text = self._text(row).with_events(*row.events)
            return [text._replace(images=row.images) if row.images else text]
        if row.is_plain and (example := self._variant(row, row.template_kwargs).render_plain(row, self._trained)):
            return [example.with_events(*row.events)]
        renderer = self._renderer_for(row)
        return renderer.as_turns(
            row, lambda chat: self._examples(renderer, chat.messages, chat.tools, self._trained(chat), reach)
        )

    def render_split(self, row: Chat, fits: Callable[[list[Rendered]], bool]) -> list[Rendered]:
        renderer = self._renderer_for(row)

        def render(messages: list[Message], trained: list[int] | None) -> list[Rendered]:
            return self._examples(renderer, messages, row.tools, trained)

        return renderer.as_turns(row, lambda chat: split_turns(chat.messages, self._trained(chat), render, fits))

    def _examples(
        self,
        renderer: ChatRenderer,
        messages: list[Message],
        tools: Tools,
        trained: list[int] | None,
        reach: float | None = math.inf,
    ) -> list[Rendered]:
        """Render the messages, and give each example its images. One that ends early has only the first ones."""
        if not (images := images_of(Chat(messages))):
            return renderer.render(messages, tools, trained, reach)
        messages = [cast(Message, {key: value for key, value in m.items() if key != "images"}) for m in messages]
        examples, token = renderer.render(messages, tools, trained, reach), str(self.processing_class.image_token)
        counts = [example.text.count(token) for example in examples]
        written = counts[-1] if counts[-1] >= len(images) else renderer.read(messages, tools).text.count(token)
        if written != len(images):
            raise BadRow(f"the chat template writes {token!r} {written} times for its {len(images)} images")
        return [example._replace(images=images[:count]) for example, count in zip(examples, counts, strict=True)]

    def _variant(self, chat: Chat, kwargs: Row | None) -> ChatRenderer:
        if self.settings.chat_template_kwargs:
            given = {name: value for name, value in (kwargs or {}).items() if value is not None}
            kwargs = self.settings.chat_template_kwargs | given
        return self._chat_renderer(bool(chat.tools), json.dumps(kwargs, default=str) if kwargs else "{}")

    def answers_in(self, row: Chat | Text) -> list[str]:
        """Return what the assistant says in a row, without the reasoning that the template knows."""
        if isinstance(row, Text):
            return [] if row.prompt_length is None else [row.text[row.prompt_length :].strip()]
        messages = [message for message in row.messages[row.prompt_length :] if message["role"] == "assistant"]
        with suppress(DataError, BadRow):
            if block := self._variant(row, row.template_kwargs).block:
                messages = [without_reasoning(message, block) for message in messages]
        return [str(message.get("content") or "").strip() for message in messages if message.get("weight") != 0]

    def template_options(self, chat: Chat) -> Row:
        """Return the `chat_template_kwargs` under which a chat is trained."""
        return self._renderer_for(chat).grammar.template.kwargs

    def thinking_switched_off(self, rows: Iterable[Chat | Text | None]) -> Row:
        """Return the options that turn thinking off, if it is on for a chat among `rows` that has no reasoning."""
        with suppress(DataError, BadRow):
            template = self._chat_renderer(False, "{}").grammar.template
            off = dict.fromkeys(self._switches(template.jinja, False), False)
            if off and template.with_options(off).first_prompt() != template.first_prompt():
                chats = (row for row in rows if isinstance(row, Chat) and not row.left_out)
                if any(all(self.template_options(chat).get(name) is None for name in off) for chat in chats):
                    return off
        return {}

    def _renderer_for(self, chat: Chat) -> ChatRenderer:
        """Return a chat's renderer, with thinking on if the row has reasoning and doesn't set that switch itself."""
        renderer, given = self._variant(chat, chat.template_kwargs), chat.template_kwargs or {}
        switches = self._switches(renderer.grammar.template.jinja, bool(chat.tools))
        is_unset = switches and all(given.get(name) is None for name in switches)
        if is_unset and any(reasoning_of(message, renderer.block) for message in chat.messages):
            renderer = self._variant(chat, given | dict.fromkeys(switches, True))
        reads_documents = chat.documents and renderer.grammar.template.reads_documents
        return replace(renderer, documents=chat.documents) if reads_documents else renderer

    def loss_on(self, row: Chat | Text) -> str:
        if self.settings.response_template:
            return "what follows the response marker"
        if row.prompt_length is not None and self.settings.completion_only_loss is not False:
            return "the completion"
        return "the assistant's turns" if self._trains_answers_only(row) else "every token"

    def _trains_answers_only(self, row: Chat | Text) -> bool:
        """Return whether only answers are trained.

        A chat's are by default, unless completion_only_loss=False asks for its prompt too.
        """
        is_unasked = self.settings.assistant_only_loss is None and isinstance(row, Chat) and row.prompt_length is None
        return is_unasked or self.settings.wants_answers_only

    def _trained(self, chat: Chat) -> list[int] | None:
        settings, messages = self.settings, chat.messages
        first = chat.prompt_length if settings.completion_only_loss is not False else None
        if first is None and not (self._trains_answers_only(chat) or settings.response_template):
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
            return Rendered(text, spans, None, stops, cause="empty" if turns else "marker_not_found", is_chat=False)
        if self.loss_on(row) == "every token":
            answer = None if row.prompt_length is None else (row.prompt_length, len(text))
            return Rendered(text, None, answer, [self._eos or None], is_chat=False)
        if row.prompt_length is None:
            raise DataError(
                "assistant_only_loss, completion_only_loss and train_on_turns need to know where the answer is, and "
                f"the {settings.dataset_text_field!r} column is plain text. Set response_template to the text before "
                "each answer, or bring 'messages' or 'prompt' and 'completion' columns."
            )
        end = len(text.rstrip()) if self._eos else len(text)
        return Rendered(text, [(row.prompt_length, end)], None, [self._eos or None], is_chat=False)

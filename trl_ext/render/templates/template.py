"""The user's chat template, as a function from messages to text."""

import copy
import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, Self

from jinja2 import TemplateSyntaxError

from trl_ext.core import Json, ProcessingClass, Row, as_json, chat_template_of, tokenizer_of
from trl_ext.dialects import IMAGE_MARK, Message, Tools, shown_role
from trl_ext.errors import BadRow, DataError, UnsupportedByTemplate, from_data

if TYPE_CHECKING:
    from minijinja import Environment

_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
# A text that the template looks for in another, as in `'/no_think' in content`. A plain word is a key.
_TRIGGER = re.compile(r"""(["'])(?!\w*\1)([^"'\\\n]{3,64})\1\s+(?:not\s+)?in\s|with\(\s*(["'])([^"'\\\n]{3,64})\3""")
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
PROBE_TOOLS = [{"type": "function", "function": {"name": "zTool", "description": "A tool.", "parameters": _PARAMETERS}}]
_PROBE_CHAT: list[Message] = [{"role": "user", "content": "zQuestion"}, {"role": "assistant", "content": "zAnswer"}]


class TemplateRefusal(UnsupportedByTemplate):
    """The template raised an error on a conversation."""


def replace_generation_tags(jinja: str, opening: str = "", closing: str = "") -> str:
    """Write text in place of each generation tag, keeping the tag's effect on the whitespace around it."""
    return _GENERATION_TAG.sub(
        lambda tag: f"{{%{tag[1]} if true %}}{closing if tag[2] else opening}{{% endif {tag[3]}%}}", jinja
    )


class ChatTemplate:
    """One variant of the template, with one set of `chat_template_kwargs`."""

    def __init__(self, processing_class: ProcessingClass, with_tools: bool, kwargs: Row) -> None:
        self.tokenizer = tokenizer_of(processing_class)
        self.kwargs = dict(kwargs)
        self.jinja = _choose_jinja(processing_class, with_tools, self.kwargs.pop("chat_template", None))
        self.has_generation_tags = bool(_GENERATION_TAG.search(self.jinja or ""))
        self._triggers = sorted({found[2] or found[4] for found in _TRIGGER.finditer(self.jinja or "")})
        self._knows_developer = bool(re.search(r"""["']developer["']""", self.jinja or ""))
        self.probe_tools, self.needs_tools = PROBE_TOOLS if with_tools else None, False
        self._wants_parts = self.tokenizer is not processing_class
        if not self._wants_parts and not self._shows("zAnswer", _PROBE_CHAT, self.probe_tools):
            self.needs_tools = self._shows("zAnswer", _PROBE_CHAT, PROBE_TOOLS)
            self._wants_parts = True
            self._wants_parts = not self.needs_tools and self._shows("zAnswer", _PROBE_CHAT, self.probe_tools)

    def with_options(self, options: Row) -> Self:
        other = copy.copy(self)
        other.kwargs = self.kwargs | options
        other.stop_rendering_quickly()  # MiniJinja's environment has the old ones
        return other

    def first_prompt(self) -> str:
        return self.render(_PROBE_CHAT[:1], PROBE_TOOLS if self.needs_tools else self.probe_tools, prompt=True)

    def triggers_in(self, text: str) -> list[str]:
        """Return the substrings of `text` that the template may act on."""
        return [trigger for trigger in self._triggers if trigger in text]

    def renders_a_plain_chat(self) -> bool:
        return self._shows("", _PROBE_CHAT, None)

    def _shows(self, text: str, messages: list[Message], tools: Tools) -> bool:
        with suppress(TemplateRefusal):
            return text in self._apply(messages, tools, messages[-1]["role"] == "user", None)
        return False

    @cached_property
    def loses_system_once_answered(self) -> bool:
        """Whether the template writes the system prompt only into a question that ends the conversation."""
        chat: list[Message] = [{"role": "system", "content": "zSystem"}, *_PROBE_CHAT]
        tools = self.probe_tools
        return not self._shows("zSystem", chat, tools) and self._shows("zSystem", chat[:-1], tools)

    def render(
        self, messages: list[Message], tools: Tools = None, *, prompt: bool = False, jinja: str | None = None
    ) -> str:
        text = self._apply(messages, tools, prompt, jinja)
        ends_in_an_answer = len(messages) > 2 and (messages[-2]["role"], messages[-1]["role"]) == ("user", "assistant")
        if ends_in_an_answer and messages[0]["role"] == "system" and self.loses_system_once_answered:
            # As at inference: the prompt with the system prompt in it, and then the answer.
            bare, given = (self._apply(messages[first:-1], tools, True, jinja) for first in (1, 0))
            prefix = commonprefix([bare, text])
            if given.endswith(bare[len(prefix) :]) and messages[-2]["content"].strip() in prefix:
                return given.removesuffix(bare[len(prefix) :]) + text[len(prefix) :]
        return text

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool, jinja: str | None) -> str:
        if self._wants_parts:
            messages = [_with_parts(message) for message in messages]
        options = {"tools": tools, **self.kwargs, "add_generation_prompt": prompt, "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(messages, chat_template=jinja or self.jinja, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            if isinstance(error, TemplateSyntaxError) and jinja is None:  # no row is at fault
                raise DataError(
                    f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message} Fix it, or "
                    "set chat_template_path to another."
                ).blaming_the_template() from error
            if self.needs_tools and not tools:
                raise TemplateRefusal(
                    "the chat template fails on it, as it needs `tools` and the row has none"
                ) from error
            roles = ", ".join(shown_role(message["role"]) for message in messages[:12])
            if len(messages) > 12:
                roles += ", ..."
            raise TemplateRefusal(f"the chat template fails on it (roles: {roles}): {from_data(str(error))}") from error

    def with_known_roles(self, messages: list[Message]) -> list[Message]:
        """Rename the role `developer` to `system`, unless the template knows OpenAI's newer name."""
        if self._knows_developer:
            return messages
        return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]

    @cached_property
    def names(self) -> set[str]:
        """The keys that the template may look up in a message."""
        return set(re.findall(r"""(?<=\.)\w+|(?<=["'])[\w-]+(?=["'])""", self.jinja or ""))

    @cached_property
    def reads_documents(self) -> bool:
        with suppress(TemplateRefusal):
            return self.with_options({"documents": [{"title": "z", "text": "z"}]}).first_prompt() != self.first_prompt()
        return bool(re.search(r"\bdocuments\b", self.jinja or ""))  # it may want other keys in them

    def render_quickly(self, messages: list[Message], tools: Tools) -> str | None:
        """Render with MiniJinja, or return None.

        It is close to Jinja2 but not the same, so it only ever confirms a text.
        """
        if (environment := self._minijinja) is None:
            return None
        try:
            return environment.render_template("chat", messages=messages, tools=self.kwargs.get("tools", tools))
        except Exception:
            return None

    def stop_rendering_quickly(self) -> None:
        self._minijinja = None

    @cached_property
    def _minijinja(self) -> "Environment | None":
        if self._wants_parts or not self.jinja:
            return None
        try:
            import minijinja

            names = {"documents": None, **self.tokenizer.special_tokens_map, **self.kwargs}
            return minijinja.Environment(
                templates={"chat": replace_generation_tags(self.jinja)},
                filters={"tojson": _to_json},
                globals=names
                | {"add_generation_prompt": False, "strftime_now": lambda form: datetime.now().strftime(form)},
                trim_blocks=True,
                lstrip_blocks=True,
                debug=False,
            )
        except Exception:
            return None


def _to_json(value: Json, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options}) if options else as_json(value)


def _choose_jinja(processing_class: ProcessingClass, with_tools: bool, requested: str | None) -> str | None:
    tokenizer = tokenizer_of(processing_class)
    templates = chat_template_of(processing_class)
    if isinstance(templates, dict):
        name = requested or ("tool_use" if with_tools and "tool_use" in templates else "default")
        if name not in templates and "{" not in name:
            raise BadRow(
                f"the tokenizer has the chat templates {sorted(templates)} and none named {from_data(repr(name))}"
            )
        return templates.get(name, name)
    # mistral-common's tokenizers render chats in code, and have no template to show.
    if not (requested or templates) and "MistralCommon" not in type(tokenizer).__name__:
        raise DataError(
            "The data is conversational, but the tokenizer has no chat template. Use the model's instruct variant, "
            "or set chat_template_path."
        ).blaming_the_template()
    return requested or templates


def _with_parts(message: Message) -> Message:
    if not isinstance(content := message.get("content"), str):
        return message
    if IMAGE_MARK not in content:
        return message if message["role"] == "tool" else message | {"content": [{"type": "text", "text": content}]}
    pieces = filter(None, re.split(f"({IMAGE_MARK})", content))
    parts = [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}

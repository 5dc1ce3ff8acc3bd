"""The two kinds of row that every dialect is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Final, Required, TypedDict

from trl_ext.core import Json, Row

SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS: Final = ("reasoning_content", "thinking", "reasoning", "thought")
# Stands in a text for an image. Unicode keeps its character out of texts, and as a tag it gets no tracer of its own.
IMAGE_MARK = "<\ufdd0>"
REDACTED = "reasoning_redacted"  # an event, and until the row is read the key that marks its message


class Message(TypedDict, total=False):
    """A message as chat templates read it. Any further keys of the user's are passed on."""

    role: Required[str]
    content: Json  # text, except that a tool's result may be an object
    tool_calls: list[Row]
    reasoning_content: str
    thinking: str
    reasoning: str
    thought: str
    weight: float
    images: list[Json]  # one for each mark in the content


Tools = list[Row] | None


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: Tools = None
    template_kwargs: Row | None = None
    prompt_length: int | None = None  # how many messages are the prompt, in prompt/completion data
    unused: Sequence[str] = ()  # the row's columns that were not used, for the report
    is_plain: bool = False  # known to have only the usual three roles, and no key but the content
    documents: list[Row] | None = None  # for a template that reads `documents`
    left_out: str | None = None  # the key of `report.CAUSES` for which the row itself asks not to be trained
    events: Sequence[str] = ()  # keys of `report.EVENTS`

    def rewritten(self, rewrite: Callable[[list[Message]], list[Message]]) -> "Chat":
        """Return a copy with `rewrite` applied separately to the prompt and to the rest of the messages."""
        prompt = rewrite(self.messages[: self.prompt_length]) if self.prompt_length else []
        messages = prompt + rewrite(self.messages[self.prompt_length :])
        return replace(self, messages=messages, prompt_length=self.prompt_length and len(prompt), is_plain=False)


@dataclass(slots=True)
class Text:
    text: str
    prompt_length: int | None = None  # in characters
    unused: Sequence[str] = ()
    left_out: str | None = None
    events: Sequence[str] = ()
    images: Sequence[Json] = ()

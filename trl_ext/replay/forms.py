"""How a question is put to the model: as the run will be served, and as the model came."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

from trl_ext.core import ProcessingClass, Settings, tokenizer_of
from trl_ext.dialects import SYSTEM_ROLES, Chat, Message, Text
from trl_ext.errors import BadRow, DataError
from trl_ext.render import ChatTemplate, Renderer

_MARK = "zQuestion"
_ROWS_READ = 200


class ChatForm(NamedTuple):
    template: ChatTemplate
    system_prompt: str | None = None

    def render(self, question: str, answer: str | None = None) -> str:
        messages: list[Message] = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        messages.append({"role": "user", "content": question})
        if answer is not None:
            messages.append({"role": "assistant", "content": answer})
        return self.template.render(messages, prompt=answer is None)

    def encode(self, text: str) -> list[int]:
        return self.template.tokenizer.encode(text, add_special_tokens=False)

    @property
    def around_the_question(self) -> tuple[str, str]:
        before, _, after = self.render(_MARK).partition(_MARK)
        return before, after

    @property
    def length(self) -> int:
        """Return the tokens of a prompt beside its question's."""
        return len(self.encode("".join(self.around_the_question)))


@dataclass(frozen=True)
class ChatForms:
    """The run's form comes first, with its system prompt and template options. The template's defaults come last.

    A model without a template of its own has no form, and writes plain text.
    """

    forms: tuple[ChatForm, ...] = ()
    stops: tuple[str, ...] = ()  # that end an answer

    @classmethod
    def of(cls, processing_class: ProcessingClass, settings: Settings, rows: Iterable[Chat | Text | None] = ()) -> Self:
        """A system prompt that most of the training `rows` have is the run's too."""
        forms: dict[str, ChatForm] = {}
        runs = settings.chat_template_kwargs or {}, _usual_system_prompt(rows, settings.system_prompt)
        for options, system_prompt in (runs, ({}, None)):
            with suppress(BadRow, DataError):
                form = ChatForm(ChatTemplate(processing_class, False, options), system_prompt)
                if _MARK in form.render(_MARK, "zAnswer") and _MARK in form.render(_MARK):
                    forms[form.render(_MARK)] = form
        has_stops = forms and tokenizer_of(processing_class).eos_token
        return cls(tuple(forms.values()), tuple(Renderer(processing_class, settings).stops) if has_stops else ())


def _usual_system_prompt(rows: Iterable[Chat | Text | None], default: str | None) -> str | None:
    firsts = [row.messages[0] for row in islice(rows, _ROWS_READ) if isinstance(row, Chat) and row.messages]
    prompts = Counter(first["content"] if first["role"] in SYSTEM_ROLES else default for first in firsts)
    return next((prompt for prompt, count in prompts.items() if 2 * count > len(firsts)), default)

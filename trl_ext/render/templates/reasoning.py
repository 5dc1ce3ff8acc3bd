"""Learn how a template marks a model's reasoning, and which of its options switches that on."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Self, cast

from trl_ext.dialects import REASONING_KEYS, Message
from trl_ext.errors import BadRow
from trl_ext.render.templates.grammar import Grammar
from trl_ext.render.templates.template import ChatTemplate

_TAG = re.compile(r"([<\[])/?((?:\w+:)?(?:think|thought|reason)\w*[>\]])", re.IGNORECASE)
_OPTION = re.compile(r"\b(?!no_|disable|skip)[a-z_]*(?:think|reason)[a-z_]*\b")


class ReasoningBlock(NamedTuple):
    r"""The text that a template writes before and after reasoning.

    <think>\nHm.\n</think>\n\nDawn.
    └opening┘   └──closing──┘
    """

    opening: str
    closing: str
    closing_tag: str
    is_written: bool  # by the template, around a message's reasoning. Others only open it, or cut it out.
    is_added: bool = False  # also to content that has a block of its own

    @classmethod
    def of(cls, grammar: Grammar) -> Self | None:
        for before, after in grammar.around_reasoning():
            openings, closing_tag = grammar.lexer.tags(before), grammar.lexer.first_tag(after)
            if openings and closing_tag:
                opening = before[before.rindex(openings[-1]) :]
                written = grammar.answered_with(f"{opening}zThought{closing_tag}zAnswer")
                return cls(opening, after, closing_tag, True, written.count(closing_tag) > 1)
        if tag := _TAG.search(grammar.template.jinja or ""):
            closing_tag = f"{tag[1]}/{tag[2]}"
            return cls(tag[1] + tag[2], f"\n{closing_tag}\n\n", closing_tag, False)
        return None

    def is_open_after(self, prompt: str) -> bool:
        return prompt[-200:].rstrip().endswith(self.opening.strip())

    def is_closed_after(self, prompt: str) -> bool:
        return prompt[-200:].rstrip().endswith(self.closing_tag)

    def without_opening(self, text: str) -> str:
        opening = self.opening.strip()
        return text.lstrip().removeprefix(opening).lstrip() if text.lstrip().startswith(opening) else text

    def without_empty_block(self, text: str) -> str:
        rest = self.without_opening(text).lstrip()
        return rest.removeprefix(self.closing_tag).lstrip() if rest.startswith(self.closing_tag) else text


def reasoning_of(message: Message, block: ReasoningBlock | None) -> list[str]:
    """Return a message's reasoning, from its own key or from between the template's tags in the content."""
    if message["role"] != "assistant":
        return []
    thoughts = [str(message.get(key) or "") for key in REASONING_KEYS]
    if block:
        thoughts.append(block.without_opening(message.get("content", "").rpartition(block.closing_tag)[0]))
    return list(dict.fromkeys(filter(None, map(str.strip, thoughts))))


def without_reasoning(message: Message, block: ReasoningBlock) -> Message:
    if not reasoning_of(message, block):
        return message
    rest = cast(Message, {key: value for key, value in message.items() if key not in REASONING_KEYS})
    return rest | {"content": message.get("content", "").rpartition(block.closing_tag)[2].lstrip()}


def with_reasoning_apart(message: Message, block: ReasoningBlock) -> Message:
    """Move a reasoning block at the start of the content to the key from which the template writes it."""
    content = message.get("content", "")
    if message["role"] != "assistant" or block.without_opening(content) == content or block.closing_tag not in content:
        return message
    rest = without_reasoning(message, block) | {"content": content.rpartition(block.closing_tag)[2].lstrip()}
    return rest | {"reasoning_content": "\n".join(reasoning_of(message, block))}


def thinking_switches(template: ChatTemplate) -> Iterator[str]:
    """Yield the options, such as `enable_thinking`, whose truth decides how the first question is prompted."""
    for name in sorted(set(_OPTION.findall(template.jinja or ""))):
        with suppress(BadRow):
            on, off = (template.with_options({name: value}).first_prompt() for value in (True, False))
            if on != off and on.lower().count("true") == off.lower().count("true"):  # else it prints a level
                yield name

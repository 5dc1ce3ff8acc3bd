"""Regroup tool calls and results into the turns that a model writes and reads."""

import re
from collections.abc import Collection
from typing import cast

from trl_ext.core import Row
from trl_ext.dialects.canonical import REASONING_KEYS, Message

_USUAL_TAGS = ("<tool_response>", "</tool_response>")


def join_calls(messages: list[Message]) -> list[Message]:
    """Join adjacent calls, and the text before them, into the one turn in which a model writes them."""
    joined = messages[:1]
    for message in messages[1:]:
        if "tool_calls" in message and _continues(joined[-1], message):
            joined[-1] = _joined(dict(joined[-1]), dict(message))
        else:
            joined.append(message)
    return joined


def _continues(before: Message, call: Message) -> bool:
    return before["role"] == "assistant" and before.get("weight", 1) == call.get("weight", 1)


def _joined(before: Row, call: Row) -> Message:
    message = call | before | {"tool_calls": before.get("tool_calls", []) + call["tool_calls"]}
    for key in ("content", *REASONING_KEYS):
        if key in message:
            message[key] = "\n".join(part[key] for part in (before, call) if part.get(key))
    return cast(Message, message)


def untag_results(messages: list[Message], template_tags: Collection[tuple[str, str]]) -> list[Message]:
    """Remove the tags around tool results, which the template would add again. Each tagged one becomes a message.

    >>> results = [{"role": "tool", "content": "<r>\\n1\\n</r>\\n<r>2</r>"}]
    >>> [message["content"] for message in untag_results(results, [("<r>", "</r>")])]
    ['1', '2']
    """
    untagged: list[Message] = []
    for message in messages:
        text = message["content"].strip() if message["role"] == "tool" and type(message["content"]) is str else ""
        for opening, closing in (*template_tags, _USUAL_TAGS) if text else ():
            if text.startswith(opening) and text.endswith(closing):
                results = re.split(rf"{re.escape(closing)}\s*{re.escape(opening)}", text[len(opening) : -len(closing)])
                untagged += [message | {"content": result.strip("\n")} for result in results]
                break
        else:
            untagged.append(message)
    return untagged

"""Read a message's remaining keys: loss flags, a thought, and an API's status."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import cast

from trl_ext.core import Json, Row, plain_name
from trl_ext.dialects.canonical import REASONING_KEYS, REDACTED, Chat, Message
from trl_ext.dialects.columns.flags import LOSS_FLAGS, MASK_FLAGS, as_boolean, as_flag, is_blank
from trl_ext.dialects.columns.unused import contains
from trl_ext.dialects.messages.normalize import with_reasoning_of
from trl_ext.errors import BadRow, from_data

_SETTLED = frozenset(Message.__annotations__) - {"thought"} | {"name", "tool_call_id"}
_UNTRAINED_IF = MASK_FLAGS | dict.fromkeys(LOSS_FLAGS, False)
_LIKE_A_FLAG = re.compile(r"(^|[\W_])(loss|mask(ed)?|train(able|ed|ing)?|learn|skip|ignored?|supervised?)([\W_]|$)")


def read_message_keys(chat: Chat, ignored: Collection[str]) -> Chat:
    if all(message.keys() <= _SETTLED for message in chat.messages):
        return chat
    if any(REDACTED in message for message in chat.messages):
        chat = replace(chat, events=[*chat.events, REDACTED])

    def rewrite(messages: list[Message]) -> list[Message]:
        read: list[Message] = []
        for message in reversed(messages):
            kept = {k: v for k, v in message.items() if k in _SETTLED or plain_name(_bare(k)) not in ignored}
            kept.pop(REDACTED, None)
            is_only_thought = _read_thought(kept)
            _read_status(kept)
            _read_flags(kept)
            message = cast(Message, kept)
            read.append(with_reasoning_of(message, read.pop() if read else None) if is_only_thought else message)
        return read[::-1]

    return chat.rewritten(rewrite)


def _bare(key: str) -> str:
    return key.removeprefix("part.").removeprefix("call.")


def _read_thought(message: Row) -> bool:
    """Read the `thought` key, and return whether the whole message is a thought, as Gemini marks one."""
    if is_blank(thought := message.pop("thought", None)) or thought is False:
        return False
    if message["role"] != "assistant" or not isinstance(thought, str | bool):
        raise _unreadable("thought", "which must be text, in an assistant's message")
    if isinstance(thought, bool):
        return True
    others = [message[key] for key in REASONING_KEYS if message.get(key)]
    if not any(contains(text, thought) for text in (message.get("content"), *others)):
        if others:
            raise _unreadable("thought", "beside other reasoning")
        message["thought"] = message["reasoning_content"] = thought  # a template may read either
    return False


def _read_status(message: Row) -> None:
    for key in ("status", "call.status", "part.status"):
        if message.get(key) == "completed":
            del message[key]
        elif message.get(key) in ("incomplete", "in_progress") and message["role"] == "assistant":
            raise BadRow(f"an answer has the status {message[key]!r}, so it would teach the model to stop midway")


def _read_flags(message: Row) -> None:
    for key in [key for key in message if key not in _SETTLED]:
        name, value = plain_name(_bare(key)), message[key]
        if name not in _UNTRAINED_IF:
            if _is_unknown_flag(name, value):
                raise _unreadable(key, "which looks like a loss flag, but is not a known one")
        elif is_blank(value):
            del message[key]
        elif (flag := as_flag(value)) is None:
            raise _unreadable(key, "which is neither true nor false")
        elif flag != _UNTRAINED_IF[name]:
            if message["role"] == "assistant" or not flag:  # a flag can't train a prompt, so it is reported there
                del message[key]
        elif key != _bare(key):
            raise _unreadable(key, "on one of its parts or calls, and only a whole message can be left untrained")
        else:
            del message[key]
            message["weight"] = 0


def _is_unknown_flag(name: str, value: Json) -> bool:
    if name == "label":
        return as_boolean(value) is not None
    is_mask = isinstance(value, list) and bool(value) and not isinstance(value[0], str)
    return bool(_LIKE_A_FLAG.search(name)) and (is_mask or as_flag(value) is not None)


def _unreadable(key: str, why: str) -> BadRow:
    name = from_data(repr(_bare(key)[:100]))
    return BadRow(f"a message has {name}, {why}; to train without that key, name it in ignore_columns")

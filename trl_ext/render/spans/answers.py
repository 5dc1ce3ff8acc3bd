"""Refuse a row whose answer is blank, or wouldn't be trained as it was written."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from trl_ext.dialects import REASONING_KEYS, SYSTEM_ROLES, Chat, Message, Text, further_keys, shown_role, texts_in
from trl_ext.errors import BadRow, from_data
from trl_ext.render.spans.chat import answers_in
from trl_ext.render.templates.template import ChatTemplate

_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_CALLS = re.compile(r"(function|func|tool|api)[_ -]?(call|use|invocation)s?|calls", re.IGNORECASE)
_TEACHES_SILENCE = 'which teaches the model to say nothing; if that is meant, set on_bad_answers="keep"'


def require_completion(row: Text) -> None:
    if row.prompt_length is not None and not row.text[row.prompt_length :].strip():
        raise BadRow(f"the completion is blank, {_TEACHES_SILENCE}")


def require_answers(chat: Chat, trained: list[int] | None, template: ChatTemplate, *, by_role: bool) -> None:
    """Raise if a trained answer is blank, or if an answer or its calls are where nothing reads them.

    Without `by_role`, the user's markers find the answers, under whatever role.
    """
    messages = chat.messages
    if not chat.is_plain:
        for key, value in further_keys(messages):
            has_calls = _CALLS.fullmatch(key) and set(texts_in(value)) - {"[]", "{}", "null"}
            if has_calls and key not in template.names:
                raise BadRow(
                    f"a message has {from_data(repr(key))}, which the chat template doesn't read; put its calls under "
                    "'tool_calls', or name that key in ignore_columns to train without them"
                )
        for index in _in_an_answers_place(messages):
            role = messages[index]["role"]
            is_wanted = index >= (chat.prompt_length or 0) and messages[index].get("weight") != 0
            if by_role and is_wanted and not _is_a_role_of_its_own(role, template):
                raise BadRow(
                    f"message {index} stands where an answer would, and its role {shown_role(role)} is never trained; "
                    "if it is an answer, give it the role 'assistant', and if not, the weight 0"
                )
    for index in answers_in(messages) if trained is None else trained:
        if not messages[index].get("content", "").strip() and _says_nothing(messages[index : index + 2], template):
            raise BadRow(f"message {index} is a blank answer, {_TEACHES_SILENCE}")


def _in_an_answers_place(messages: list[Message]) -> Iterator[int]:
    """Yield the messages of unknown roles that follow a question, and that no answer follows.

    user  chatgpt  user        chatgpt is one
    user  search   assistant   search is not
    customer  agent            agent is one
    """
    for is_known, group in groupby(range(len(messages)), lambda index: messages[index]["role"] in _ROLES):
        run = list(group)
        before = messages[run[0] - 1]["role"] if run[0] else None
        after = messages[run[-1] + 1]["role"] if run[-1] + 1 < len(messages) else None
        has_own_question = after is None and len({messages[index]["role"] for index in run}) > 1
        if not is_known and after != "assistant" and (before in ("user", "tool") or has_own_question):
            yield run[-1]


def _is_a_role_of_its_own(role: str, template: ChatTemplate) -> bool:
    """Return whether the template knows a role, other than as a name for the assistant, as Cohere's `chatbot` is."""
    if role not in template.names:
        return False
    question: Message = {"role": "user", "content": "?"}
    with suppress(BadRow):
        own, answer = (template.render([question, {"role": name, "content": "!"}]) for name in (role, "assistant"))
        return own != answer
    return True


def _says_nothing(from_answer: list[Message], template: ChatTemplate) -> bool:
    """Return whether an answer without text has nothing else. Calls in the next message are part of its turn."""
    answer = from_answer[0]
    if answer.get("weight") == 0 or any("tool_calls" in message for message in from_answer):
        return False
    read = [value for key, value in further_keys([answer]) if key in template.names and key != "name"]
    return not any(texts_in([*read, *map(answer.get, REASONING_KEYS)]))

"""Convert the many ways to write a message to the one that chat templates read."""

import unicodedata
from typing import cast

from trl_ext.core import Json, Row, as_text, decoded, is_weight, take
from trl_ext.dialects.canonical import REASONING_KEYS, REDACTED, Message
from trl_ext.dialects.columns.flags import LOSS_FLAGS, WEIGHT_KEYS, as_flag
from trl_ext.dialects.messages.parts import (
    contains_parts,
    is_responses_item,
    is_text_part,
    parted,
    read_parts,
    speaker_of,
)
from trl_ext.dialects.messages.tools import calls_of_message, is_canonical_call, listed_calls, normalize_call
from trl_ext.errors import BadRow, from_data

_ROLES = {
    "system": "system",
    "developer": "developer",
    "function_call": "function_call",
    "tool_call": "function_call",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response"), "tool"),
}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "author"), ("content", "value", "parts", "text")
_QUESTION_KEYS = ("human", "user", "question", "query", "prompt", "instruction", "input")
_ANSWER_KEYS = ("assistant", "gpt", "bot", "answer", "response", "completion", "output")
_CALL_KEYS = ("tool_calls", "function_call", "toolCalls", "functionCall")
_REASONING_TEXTS = tuple(key for key in REASONING_KEYS if key != "thought")  # that one may also be true or false
_PLAIN, _RESULT_KEYS = frozenset(("system", "user", "assistant")), {"role", "content", "name", "tool_call_id"}
PLAIN_ROLES = {written: role for written, role in _ROLES.items() if role in _PLAIN}


def normalize_messages(value: Json, column: str) -> list[Message]:
    """Convert a conversation to standard messages. A list of plain roles and texts is returned as the same object.

    >>> normalize_messages([{"from": "Human", "value": [{"type": "text", "text": "Hi"}]}], "conversations")
    [{'role': 'user', 'content': 'Hi'}]
    >>> normalize_messages([["Tide?", "Dawn."]], "history")
    [{'role': 'user', 'content': 'Tide?'}, {'role': 'assistant', 'content': 'Dawn.'}]
    """
    items = value if type(value) is list else decoded(value, repr(column))
    if not isinstance(items, list) or not items:
        raise BadRow(f"{column!r} is null or empty" if not items else f"{column!r} must be a list of messages")
    if _are_plain(items):
        return items
    messages: list[Message] = []
    thoughts = []  # the indices of messages that contain only the next message's reasoning
    for index, item in enumerate(items):
        if _is_canonical(item):
            messages.append(item)
            continue
        for raw in _spelled_out(item, index):
            messages += _normalize(raw, index, messages)
        if isinstance(item, dict) and (item.get("type") == "reasoning" or _is_only_redacted(messages[-1])):
            thoughts.append(len(messages) - 1)
    for place in reversed(thoughts):
        messages[place : place + 2] = [with_reasoning_of(*messages[place : place + 2])]
    return messages


def _is_only_redacted(message: Message) -> bool:
    return REDACTED in message and not any(map(message.get, ("content", "tool_calls", *REASONING_KEYS)))


def with_reasoning_of(thought: Message, answer: Message | None = None) -> Message:
    """Merge a reasoning message into the answer that follows it."""
    if answer is None or answer["role"] != "assistant":
        raise BadRow("it has reasoning that no answer or call follows")
    reasoning = parted(
        thought.get("reasoning_content") or thought.get("content", ""), answer.get("reasoning_content", "")
    )
    carried = {key: value for key, value in thought.items() if key not in ("content", "reasoning_content")}
    return cast(Message, carried | dict(answer) | ({"reasoning_content": reasoning} if reasoning else {}))


def _are_plain(items: list[Json]) -> bool:
    try:
        for item in items:
            if len(item) != 2 or type(item["content"]) is not str or item["role"] not in _PLAIN:
                return False
    except (KeyError, TypeError):
        return False
    return True


def _is_canonical(item: Json) -> bool:
    if type(item) is not dict or type(item.get("content")) is not str or type(role := item.get("role")) is not str:
        return False
    if role == "tool":
        return item.keys() <= _RESULT_KEYS and set(map(type, item.values())) == {str}
    if len(item) == 3 and role == "assistant" and type(calls := item.get("tool_calls")) is list:
        return bool(calls) and all(map(is_canonical_call, calls))
    return len(item) == 2 and role in _PLAIN


def is_message(item: Json) -> bool:
    return (
        isinstance(item, dict)
        and any(isinstance(role := item.get(key), str) and _known_role(role) for key in _ROLE_KEYS)
        and any(key in item for key in (*_CONTENT_KEYS, "tool_calls", "function_call"))
    )


def are_messages(items: list[Json]) -> bool:
    """Return whether `items` are messages, as opposed to a value to be written as JSON."""
    if any(map(is_responses_item, items)):
        return True
    return bool(items) and all(is_message(item) and "author" not in item for item in items)


def _known_role(written: str) -> str | None:
    """Return the standard name of a role, or None if it is unknown.

    >>> [_known_role(written) for written in ("GPT", " Human: ", "ｕｓｅｒ.", "narrator")]
    ['assistant', 'user', 'user', None]
    """
    return _ROLES.get(written) or _ROLES.get(unicodedata.normalize("NFKC", written).strip().rstrip(".:").lower())


def shown_role(role: str) -> str:
    """Format a role for a `BadRow`. A role that we don't know may be the message's text in the wrong field."""
    return repr(role) if _known_role(role) else from_data(repr(role))


def _spelled_out(item: Json, index: int) -> list[Row]:
    """Return the messages that an item of a conversation stands for, each a copy with a role and without nulls."""
    if isinstance(item, list) and len(item) == 2:
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    if not isinstance(item, dict):
        raise BadRow(f"message {index} must be an object with a role and content, not {type(item).__name__}")
    # pandas writes NaN for none.
    rest = {key: value for key, value in item.items() if value is not None and (value == value or key in WEIGHT_KEYS)}
    if (role := take(rest, *_ROLE_KEYS)) is not None:
        return [{"role": role, **rest}]
    if role := speaker_of(rest):
        flags = {key: rest.pop(key) for key in (*WEIGHT_KEYS, *LOSS_FLAGS, "loss_mask", "disable_loss") if key in rest}
        return [{"role": role, "content": [rest], **flags}]
    if isinstance(parts := rest.get("parts"), list) and (index == 0 or contains_parts(parts)):  # Gemini's default
        return [{"role": "user", **rest}]
    if str(kind := rest.get("type")).endswith(("_call", "_call_output")):
        raise BadRow(f"item {index} is a {from_data(repr(kind))}; a chat template can write only a function's calls")
    if rest.keys().isdisjoint(_QUESTION_KEYS + _ANSWER_KEYS):
        raise BadRow(f"message {index} has no role")
    system_turn = [{"role": "system", "content": system}] if (system := take(rest, "system")) else []
    question, answer = take(rest, *_QUESTION_KEYS), take(rest, *_ANSWER_KEYS)
    return [*system_turn, {"role": "user", "content": question}, {**rest, "role": "assistant", "content": answer}]


def _normalize(rest: Row, index: int, earlier: list[Message]) -> list[Message]:
    """Return one standard message, preceded by the tool results that it contains.

    Keys of `rest` that aren't used are passed on.
    """
    has_parts = "parts" in rest and "content" not in rest
    written_role, content = rest.pop("role"), take(rest, *_CONTENT_KEYS)
    if not isinstance(written_role, str) or not written_role.strip():
        raise BadRow(f"message {index} has no role")
    role = _known_role(written_role) or written_role
    name = f"message {index} (role {shown_role(written_role)})"
    calls, results = [], []
    for key in _CALL_KEYS:
        calls += listed_calls(rest.pop(key), name) if key in rest else []
    if role == "function_call":
        calls += listed_calls(content, name) if calls else calls_of_message(content, rest, name)
        role, content = "assistant", None
    if rest:
        _read_weight(rest, role, name)
        for key in _REASONING_TEXTS:
            if key in rest:
                rest[key] = as_text(rest[key], f"{key!r} of {name}")
        if not content and rest.get("refusal"):
            content = rest.pop("refusal")
    if isinstance(content, dict) and role != "tool":
        is_gemini = content.keys() - {"role"} == {"parts"}
        content = [content] if is_text_part(content) else content["parts"] if is_gemini else content
    if isinstance(content, list) and (role != "tool" or has_parts or contains_parts(content)):
        parts = read_parts(content, name)
        if rest.get("images") and "images" in parts.rest:
            raise BadRow(f"{name} has images both in its content and under 'images'; give them in one place")
        content, calls, rest = parts.text, calls + parts.calls, rest | parts.rest
        if parts.reasoning:
            rest["reasoning_content"] = parted(rest.get("reasoning_content", ""), parts.reasoning)
        results = [_as_result(result, name, earlier) for result in parts.results]
    has_reasoning = any(map(rest.get, _REASONING_TEXTS))
    if (calls or has_reasoning) and role != "assistant":
        raise BadRow(f"{name} contains tool calls or reasoning, which only the assistant's messages can")
    if results and (calls or has_reasoning or (content and role == "assistant")):
        raise BadRow(f"{name} contains a tool's result within an answer; give the result a message of its own")
    if results and not content:
        return [cast(Message, result | rest) for result in results]

    message: Row = {"role": role}
    if role == "tool" and isinstance(content, dict | list):
        message["content"] = content
    elif content is not None or not (calls or has_reasoning):
        message["content"] = as_text(content, f"the content of {name}", objects=role == "assistant")
    for call in calls:
        normal, left = normalize_call(call, name)
        message.setdefault("tool_calls", []).append(normal)
        rest |= left
    return cast(list[Message], [*results, message | rest])


def _as_result(result: Row, name: str, earlier: list[Message]) -> Row:
    if not isinstance(result["content"], dict | list):
        result["content"] = as_text(result["content"], f"a tool's result in {name}")
    if "name" not in result and "tool_call_id" in result:  # some templates write it, and only the call has it
        calls = next((message["tool_calls"] for message in reversed(earlier) if "tool_calls" in message), [])
        for call in calls:
            if call.get("id") == result["tool_call_id"]:
                result["name"] = call["function"]["name"]
    return result


def _read_weight(rest: Row, role: str, name: str) -> None:
    if weights := [rest.pop(key) for key in WEIGHT_KEYS if key in rest]:
        if not all(is_weight(weight) and weight == weights[0] for weight in weights):
            written = from_data(" and ".join(map(repr, weights)))
            raise BadRow(f"{name} has weight {written}; a weight must be one finite number from 0 up")
        rest["weight"] = weights[0]
    for key in LOSS_FLAGS:
        trains = as_flag(rest.get(key))
        if trains is False:
            rest["weight"] = 0
        # No flag makes a prompt an answer, so there it stays, to be reported as unused.
        if trains is False or (trains and role == "assistant"):
            del rest[key]

"""The many ways to write a message, mapped to the one that chat templates read."""

from typing import Final, Required, TypedDict, cast

from trl_ext.errors import BadRow, from_data
from trl_ext.files import as_text, decoded
from trl_ext.settings import is_weight
from trl_ext.support import Json, Row


class Message(TypedDict, total=False):
    """A message as chat templates read it. Any further keys of the user's are passed on."""

    role: Required[str]
    content: Json  # text, except that a tool's result may be an object
    tool_calls: list[Row]
    reasoning_content: str
    thinking: str
    reasoning: str
    weight: float


Tools = list[Row] | None

REASONING_KEYS: Final = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    "system": "system",
    "developer": "developer",
    "function_call": "function_call",
    "tool_call": "function_call",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response"), "tool"),
}
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
_PLAIN_ROLES = frozenset(("system", "user", "assistant"))


def normalize_messages(value: Json, column: str) -> list[Message]:
    """
    >>> normalize_messages([{"from": "Human", "value": [{"type": "text", "text": "Hi"}]}], "conversations")
    [{'role': 'user', 'content': 'Hi'}]
    """
    messages = value if type(value) is list else decoded(value, repr(column))
    if not isinstance(messages, list) or not messages:
        raise BadRow(f"{column!r} is null or empty" if not messages else f"{column!r} must be a list of messages")
    return [raw if _is_plain(raw) else _normalize(raw, index) for index, raw in enumerate(messages)]


def shown_role(role: str) -> str:
    """For a `BadRow`. A role that we don't know may be the message's text in the wrong field."""
    return repr(role) if role.strip().lower() in _ROLES else from_data(repr(role))


def _is_plain(raw: Json) -> bool:
    try:
        return len(raw) == 2 and type(raw["content"]) is str and raw["role"] in _PLAIN_ROLES
    except (KeyError, TypeError):
        return False


def _normalize(raw: Json, index: int) -> Message:
    if not isinstance(raw, dict):
        raise BadRow(f"message {index} must be an object with a role and content, not {type(raw).__name__}")
    rest = {key: value for key, value in raw.items() if value is not None}
    written_role, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", rest.pop("value", None))
    if not isinstance(written_role, str) or not written_role.strip():
        raise BadRow(f"message {index} has no role")
    role = _ROLES.get(written_role.strip().lower(), written_role)
    name = f"message {index} (role {shown_role(written_role)})"
    if weights := [rest.pop(key) for key in _WEIGHT_KEYS if key in rest]:
        if not all(is_weight(weight) and weight == weights[0] for weight in weights):
            written = from_data(" and ".join(map(repr, weights)))
            raise BadRow(f"{name} has weight {written}; a weight must be one finite number from 0 up")
        rest["weight"] = weights[0]

    calls = _listed(rest.pop("tool_calls", None), name) + _listed(rest.pop("function_call", None), name)
    if role == "function_call":
        role, calls, content = "assistant", calls + _listed(content, name), None
    if isinstance(content, list) and (role != "tool" or _are_parts(content)):
        content = _read_parts(content, rest, calls, name)
    for key in REASONING_KEYS:
        if key in rest:
            rest[key] = as_text(rest[key], f"{key!r} of {name}")
    has_reasoning = any(rest.get(key) for key in REASONING_KEYS)
    if (calls or has_reasoning) and role != "assistant":
        raise BadRow(f"{name} holds tool calls or reasoning, which only the assistant's messages can")

    message: Row = {"role": role}
    if role == "tool" and isinstance(content, dict | list):
        message["content"] = content
    elif content is not None or not (calls or has_reasoning):
        message["content"] = as_text(content, f"the content of {name}")
    if calls:
        message["tool_calls"] = [_normalize_call(call, name) for call in calls]
    return cast(Message, message | rest)


def _listed(calls: Json, name: str) -> list[Json]:
    calls = decoded(calls, f"the tool call in {name}")
    return [] if calls is None else list(calls) if isinstance(calls, list) else [calls]


def _are_parts(items: list[Json]) -> bool:
    return bool(items) and all(isinstance(item, dict) and item.keys() == {"type", "text"} for item in items)


def _read_parts(parts: list[Json], message: Row, calls: list[Json], name: str) -> str:
    """Return the text of `parts`, moving their reasoning into `message` and their tool calls into `calls`."""
    text = ""
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if isinstance(part, str):
            text += part
        elif kind in ("text", "input_text", "output_text"):
            text += as_text(_first(part, "text", "content", "value"), f"a text part of {name}")
        elif kind in ("reasoning", "thinking"):
            thought = as_text(_first(part, kind, "text", "content", "value"), f"a reasoning part of {name}")
            message["reasoning_content"] = message.get("reasoning_content", "") + thought
        elif kind in ("tool_call", "tool_use", "function_call", "function"):
            inner = _first(part, "tool_call", "value")
            calls += _listed(inner or {key: value for key, value in part.items() if key != "type"}, name)
        else:
            raise BadRow(
                f"{name} has a part of type {from_data(repr(kind))}; only text, reasoning and tool calls can be trained"
            )
    return text


def _first(part: Row, *keys: str) -> Json:
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _normalize_call(call: Json, name: str) -> Row:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f"a tool call in {name} has no function name")
    arguments = decoded(_first(function, "arguments", "input", "parameters", "args"), f"'arguments' in {name}")
    if not isinstance(arguments, dict | None):
        raise BadRow(f"'arguments' in {name} must be a JSON object, not {type(arguments).__name__}")
    outer = call if function is not call else {key: call[key] for key in ("id",) if key in call}
    return {"type": "function", **outer, "function": {"name": function["name"], "arguments": arguments or {}}}


def normalize_tools(value: Json) -> Tools:
    """A list of schemas, or None: Llama's template writes its tool preamble even for an empty list."""
    tools = decoded(value, "'tools'")
    if not tools:
        return None
    schemas = [decoded(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(schema, dict) for schema in schemas):
        raise BadRow("'tools' must be a list of JSON schemas")
    return schemas

"""Read content that is a list of parts.

OpenAI and Anthropic give a part a `type`; Gemini and Bedrock name it by its one key.
"""

from dataclasses import dataclass, field
from functools import reduce

from trl_ext.core import Json, Row, as_text, take
from trl_ext.dialects.canonical import IMAGE_MARK, REDACTED
from trl_ext.dialects.columns.unused import carried
from trl_ext.dialects.messages.image_parts import GEMINI_FILES, IMAGE_TYPES, is_image_part, take_image
from trl_ext.dialects.messages.tools import CALL_ID_KEYS, listed_calls
from trl_ext.errors import BadRow, from_data

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning", "thinking", "redacted_thinking", "reasoningContent")
_CALL = ("tool_call", "tool_use", "function_call", "function", "functionCall", "toolUse")
_RESULT = ("tool_result", "function_call_output", "function_response", "functionResponse", "toolResult")
_IMAGE = (*IMAGE_TYPES, *GEMINI_FILES)
_MEDIA = (*_IMAGE, "document")
_KINDS = (*_TEXT, *_REASONING, *_CALL, *_RESULT, *_IMAGE, "cachePoint")
_TEXT_KEYS = ("text", "content", "value")


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    results: list[Row] = field(default_factory=list)  # each a message of its own
    rest: Row = field(default_factory=dict)


def read_parts(parts: list[Json], name: str) -> Parts:
    """Sort a message's parts into text, images, reasoning, tool calls and tool results.

    >>> read_parts([{"text": "Hm.", "thought": True}, {"type": "text", "value": "Dawn.", "lang": "en"}], "it")
    Parts(text='Dawn.', reasoning='Hm.', calls=[], results=[], rest={'part.lang': 'en'})
    """
    read = Parts()
    # Anthropic cuts a sentence into blocks wherever a citation begins or ends.
    is_cited = any(isinstance(part, dict) and part.get("citations") for part in parts)
    for part in parts:
        if isinstance(part, str):
            read.text = parted(read.text, part)
            continue
        kind, rest = _kind(part), dict(part) if isinstance(part, dict) else {}
        if kind == "text" and rest.get("thought") is True:
            kind = "thinking"
        if kind in _TEXT:
            text = as_text(take(rest, kind, *_TEXT_KEYS), f"a text part of {name}")
            read.text = read.text + text if is_cited else parted(read.text, text)
        elif kind in _REASONING:
            if (thought := _reasoning(rest, kind, name)) is None:
                read.rest[REDACTED] = True
                continue
            read.reasoning = parted(read.reasoning, thought)
        elif kind in _CALL:
            if kind == "function" or not (inner := take(rest, kind, "tool_call", "value")):
                inner, rest = {key: value for key, value in rest.items() if key != "type"}, {}
            read.calls += listed_calls(inner, name)
        elif kind in _RESULT:
            inner, rest = (rest.pop(kind), rest) if isinstance(rest.get(kind), dict) else (rest, {})
            read.results.append(_result(dict(inner), name))
        elif kind in _IMAGE:
            read.text += IMAGE_MARK
            read.rest.setdefault("images", []).append(take_image(rest, name))
        elif kind != "cachePoint":
            raise BadRow(
                f"{name} has a part of type {from_data(repr(kind))}; only text, images, reasoning, tool calls "
                "and their results can be trained"
            )
        read.rest |= carried(rest, "part")
    return read


def parted(before: str, after: str) -> str:
    """Join two blocks of text, with a newline between them unless they have white space there.

    >>> parted("Be brief.", "Use metric."), parted("High ", "water")
    ('Be brief.\\nUse metric.', 'High water')
    """
    are_words = before[-1:].strip() and after[:1].strip() and not before.endswith(IMAGE_MARK)
    return f"{before}\n{after}" if are_words else before + after


def _reasoning(rest: Row, kind: str, name: str) -> str | None:
    """Return the text of a reasoning part, or None if the provider withheld it."""
    if kind == "redacted_thinking":
        return None
    if _is_reasoning_item(rest):
        content, summary, _ = (rest.pop(key, None) for key in ("content", "summary", "encrypted_content"))
        blocks = content or summary or []
        texts = [block.get("text") if isinstance(block, dict) else block for block in blocks]
        return reduce(parted, (as_text(text, f"a reasoning part of {name}") for text in texts), "") or None
    thought = take(rest, kind, *_TEXT_KEYS)
    while isinstance(thought, dict):  # Bedrock nests it
        if thought.get("redactedContent"):
            return None
        thought = thought.get("reasoningText", thought.get("text"))
    return as_text(thought, f"a reasoning part of {name}")


def _is_reasoning_item(item: Row) -> bool:
    lists = [item[key] for key in ("content", "summary") if item.get(key) is not None]
    has_any = bool(lists or item.get("encrypted_content"))
    return item.get("type") == "reasoning" and has_any and all(isinstance(each, list) for each in lists)


def _kind(part: Json) -> Json:
    if not isinstance(part, dict):
        return type(part).__name__
    keys = [key for key, value in part.items() if value is not None]
    named = (key for key in keys if key in _KINDS)
    return part.get("type") or next(named, "text" if {*keys} & {*_TEXT_KEYS} else next(iter(keys), "text"))


def speaker_of(item: Row) -> str | None:
    """Return the role that an item's type implies, if any.

    OpenAI's Responses API lists reasoning, calls and their results between the messages, with no role.
    """
    kind = item.get("type")
    return "assistant" if kind in _CALL or kind == "reasoning" else "tool" if kind in _RESULT else None


def is_responses_item(item: Json) -> bool:
    """Return whether `item` is unmistakably an item of OpenAI's Responses API."""
    if not isinstance(item, dict) or not isinstance(kind := item.get("type"), str):
        return False
    if kind == "message":
        return "role" in item and "content" in item
    is_of_a_call = kind.endswith(("_call", "_call_output")) and bool(item.get("call_id"))
    return is_of_a_call or (kind == "function_call" and "arguments" in item) or _is_reasoning_item(item)


def is_text_part(item: Json) -> bool:
    """Return whether `item` is unmistakably a text part."""
    return (
        isinstance(item, dict)
        and item.get("type") in _TEXT
        and any(isinstance(item.get(key), str) for key in _TEXT_KEYS)
        and len(item.keys() - {"type", "cache_control", "annotations", "citations"}) == 1
    )


def contains_parts(result: list[Json]) -> bool:
    """Return whether a tool's result is a list of parts, as opposed to a list of data."""
    return bool(result) and (
        all(is_text_part(item) or is_image_part(item) for item in result)
        or any(isinstance(item, dict) and (item.get("type") in _RESULT or item.keys() & _RESULT) for item in result)
    )


def _result(rest: Row, name: str) -> Row:
    content = take(rest, "content", "response", "output")
    message = {"role": "tool", "content": "" if content is None else content}
    if isinstance(content, list) and content and all(map(_is_block, content)):
        values = [block["json"] for block in content if "json" in block]
        if len(values) == len(content) == 1:
            message["content"] = values[0]
        else:
            blocks = [as_text(block["json"], name, objects=True) if "json" in block else block for block in content]
            parts = read_parts(blocks, name)
            message |= {"content": parts.text, **parts.rest}
    if isinstance(rest.get("parts"), list):  # Gemini has a result's files beside its response
        files = read_parts(rest.pop("parts"), name)
        message |= {"content": as_text(message["content"], name, objects=True) + files.text, **files.rest}
    links = {
        "tool_call_id": take(rest, "tool_use_id", "tool_call_id", "call_id", *CALL_ID_KEYS),
        "name": take(rest, "name"),
    }
    # Templates have no word for a failed call, so the report says that one is lost.
    if rest.get("status") in ("success", "completed"):
        del rest["status"]
    if rest.get("is_error"):
        rest["is_error"] = "true"
    return message | {key: value for key, value in links.items() if value is not None} | carried(rest, "part")


def _is_block(item: Json) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("type") in (*_TEXT, *_MEDIA) or (len(item) == 1 and next(iter(item)) in ("text", "json", *_MEDIA))

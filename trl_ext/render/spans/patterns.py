"""Split a chat into a pattern, which many chats share, and the texts that fill it."""

import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import TypeAlias, cast

from trl_ext.core import Json, as_json
from trl_ext.dialects import IMAGE_MARK, Message

STEM = "zSlot"
# A placeholder for a text shows by its quote whether the template escapes it. One for an object is that object's JSON.
SLOT = re.compile(rf'''({STEM}\d+\\?"z|\{{"{STEM}\d+": "z"\}})''')
_TEXT, _OBJECT, _EMPTY = range(3)

# A role stands for a message of that role and a text. Any other message is its role and the shape of each other key.
Pattern: TypeAlias = tuple[Json, ...]


def taken_apart(messages: list[Message], writes_arguments_as_json: Callable[[], bool]) -> tuple[Pattern, list[str]]:
    """Return the pattern of `messages`, and the texts that fill it.

    >>> taken_apart([{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Dawn."}], bool)
    (('user', 'assistant'), ['Tide?', 'Dawn.'])
    """
    pattern: list[Json] = []
    values: list[str] = []

    def shape(value: Json) -> Json:
        if value == "":  # templates often test for that
            return _EMPTY
        if isinstance(value, dict | list):
            values.append(as_json(value))
            return _OBJECT
        values.append(value if type(value) is str else as_json(value))
        return _TEXT

    def shape_around_images(content: str) -> Json:
        return "".join(str(shape(text)) for text in content.split(IMAGE_MARK))

    def shape_of_call(call: Json) -> Json:
        others = tuple([(key, shape(value)) for key, value in call.items() if key not in ("type", "function")])
        name, arguments = shape(call["function"]["name"]), call["function"]["arguments"]
        if isinstance(arguments, dict) and not writes_arguments_as_json():
            return str(call["type"]), others, name, tuple([(key, shape(value)) for key, value in arguments.items()])
        return str(call["type"]), others, name, shape(arguments)

    for message in messages:
        if type(content := message.get("content")) is str and IMAGE_MARK in content:
            others = [(key, shape(value)) for key, value in message.items() if key not in ("role", "content")]
            pattern.append((message["role"], (*others, ("content", shape_around_images(content)))))
        elif len(message) == 2 and type(content) is str:
            pattern.append(message["role"])
            values.append(content)
        else:
            keys = [
                (key, tuple(map(shape_of_call, cast(list[Json], value))) if key == "tool_calls" else shape(value))
                for key, value in message.items()
                if key != "role"
            ]
            pattern.append((message["role"], tuple(keys)))
    return tuple(pattern), values


def placeholders(pattern: Pattern) -> list[Message]:
    """Return messages of this pattern, numbered in the order in which `taken_apart` lists the texts."""
    numbers: Iterator[int] = count()

    def value(shape: Json) -> Json:
        if isinstance(shape, str):  # the shapes of the texts around images
            return IMAGE_MARK.join(value(int(digit)) for digit in shape)
        if isinstance(shape, tuple):
            return {key: value(inner) for key, inner in shape}
        if shape == _EMPTY:
            return ""
        return f'{STEM}{next(numbers)}"z' if shape == _TEXT else {f"{STEM}{next(numbers)}": "z"}

    def call(kind: str, others: Json, name: Json, arguments: Json) -> Json:
        return {"type": kind, **value(others), "function": {"name": value(name), "arguments": value(arguments)}}

    def message(role: str, keys: Json) -> Json:
        fields = {key: [call(*each) for each in shape] if key == "tool_calls" else value(shape) for key, shape in keys}
        return {"role": role, **fields}

    return [message(item, [("content", _TEXT)]) if isinstance(item, str) else message(*item) for item in pattern]

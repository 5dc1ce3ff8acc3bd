"""Put a row's images in their places. A message lists its own under `images`, and its text has a mark for each."""

import re
from collections.abc import Callable
from dataclasses import replace

from trl_ext.core import Json, Row, decoded, plain_name
from trl_ext.dialects.canonical import IMAGE_MARK, Chat, Message, Text
from trl_ext.dialects.columns.flags import is_blank
from trl_ext.errors import BadRow
from trl_ext.images import grounding_placeholder

IMAGE_COLUMNS = frozenset({"image", "images"})
TYPED_MARK = "<image>"
_TYPED = re.compile(rf"\n?{TYPED_MARK}\n?")  # the template writes what stands between an image and its text


def listed_images(value: Json) -> list[Json]:
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'{\]]""", value):  # as a CSV file has a list
        value = decoded(value, "the list of images")
    return value if isinstance(value, list) else [] if is_blank(value) else [value]


def take_images(row: Row) -> list[Json]:
    found = [images for name in sorted(IMAGE_COLUMNS) if (images := listed_images(row.pop(name, None)))]
    if len(found) > 1 and found[0] != found[1]:
        raise BadRow("it has both 'image' and 'images'; name the one that isn't meant in ignore_columns")
    return found[0] if found else []


def images_of(row: Chat | Text) -> list[Json]:
    if isinstance(row, Text):
        return list(row.images)
    return [] if row.is_plain else [image for message in row.messages for image in message.get("images") or ()]


def with_each_image(row: Chat | Text, convert: Callable[[Json], Json]) -> Chat | Text:
    if isinstance(row, Text):
        return replace(row, images=list(map(convert, row.images)))
    return replace(row, messages=messages_with(row.messages, convert))


def messages_with(messages: list[Message], convert: Callable[[Json], Json]) -> list[Message]:
    return [m | {"images": list(map(convert, listed_images(m["images"])))} if m.get("images") else m for m in messages]


def with_images(row: Chat | Text, given: list[Json]) -> Chat | Text:
    """Give the images of the row's column to the parts that lack one, or to its `<image>` marks.

    With neither, they open the first question, as in TRL.
    """
    if isinstance(row, Text):
        return replace(row, images=given) if given else row
    if not given and not images_of(row):
        return row
    messages = [_with_own_marks(message) for message in row.messages]
    if not any(message.get("images") for message in messages):
        messages = list(map(_with_typed_marks, messages))
    if not any(message.get("images") for message in messages):
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        messages[first] = _with_own_marks(messages[first] | {"images": [None] * len(given)})
    if (places := sum(image is None for m in messages for image in m.get("images") or ())) != len(given):
        raise BadRow(f"it has {len(given)} in its column of images, and its messages mark a place for {places}")
    if any(image is None for image in given):
        raise BadRow("its list of images has a null")
    if any(message.get("images") and message["role"] not in ("user", "tool") for message in messages):
        raise BadRow("it has an image outside the user's messages and the tools' results")
    for message in messages:
        if mark := grounding_placeholder(str(message.get("content")), is_answer=message["role"] == "assistant"):
            raise BadRow(f"it has the placeholder {mark}; write the names and boxes of 'objects' into the text")
    waiting = iter(given)
    filled = messages_with(messages, lambda image: next(waiting) if image is None else image)
    return replace(row, messages=filled, is_plain=False)


def without_images(chat: Chat) -> Chat:
    def bare(message: Message) -> Message:
        if (message := _with_typed_marks(message)).get("images") and isinstance(message.get("content"), str):
            message = message | {"content": message["content"].replace(IMAGE_MARK, "")}
        return message | {"images": []} if message.get("images") else message

    return replace(chat, messages=list(map(bare, chat.messages)), is_plain=False)


def with_columns_of_images(row: Row, convert: Callable[[Json], Json]) -> Row:
    """Convert the images in a row's own columns, and leave a single one single."""
    for name in [name for name in row if plain_name(name) in IMAGE_COLUMNS]:
        if images := listed_images(row[name]):
            converted = list(map(convert, images))
            row[name] = converted[0] if images[0] is row[name] else converted
    return row


def _with_own_marks(message: Message) -> Message:
    """A message may list images that its text has no marks for, as in Ollama's API. They come first."""
    if not message.get("images"):
        return message
    images, text = listed_images(message["images"]), message.get("content", "")
    if isinstance(text, str) and IMAGE_MARK not in text:
        text = _TYPED.sub(IMAGE_MARK, text)
    if not isinstance(text, str) or text.count(IMAGE_MARK) not in (0, len(images)):
        raise BadRow("a message lists 'images' that have no place in its content")
    return message | {"images": images, "content": text if IMAGE_MARK in text else IMAGE_MARK * len(images) + text}


def _with_typed_marks(message: Message) -> Message:
    if message["role"] == "assistant" or not isinstance(message.get("content"), str):
        return message
    text, count = _TYPED.subn(IMAGE_MARK, message["content"])
    return message | {"content": text, "images": [None] * count} if count else message

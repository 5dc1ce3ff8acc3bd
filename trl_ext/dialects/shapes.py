"""Recognise a row's dialect by its columns, and turn the row into a `Chat` or a `Text`."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from trl_ext.core import TOKEN_COLUMNS, WEIGHTS, Row
from trl_ext.dialects.canonical import Chat, Text
from trl_ext.dialects.columns.marks import as_number
from trl_ext.dialects.columns.optional import CONTENT_COLUMNS
from trl_ext.dialects.converters import (
    CHAT_OPTIONS,
    SYSTEM_COLUMNS,
    read_as_written,
    read_conversation,
    read_exchange,
    read_messages,
    read_prompt_completion,
    read_text,
    read_tokens,
)
from trl_ext.dialects.messages.normalize import normalize_messages
from trl_ext.dialects.preferences import PAIRS, QUESTION_COLUMNS


class Shape(NamedTuple):
    """A dialect's columns and its converter.

    `convert` takes what it uses out of a row, and gives messages, prompt/completion, text or input_ids.
    """

    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    convert: Callable[[Row], Row]
    looks_at: tuple[str, ...] = ()  # another shape's columns, which `convert` may take instead

    @property
    def columns(self) -> tuple[str, ...]:
        return self.required + self.optional

    @property
    def is_preference(self) -> bool:
        """Whether this is a preference pair.

        Such a row is loaded as written, so that the report can say how it was used.
        """
        return self.required in PAIRS


def _exchange(name: str, asked: str, answered: str, additions: tuple[str, ...], *optional: str) -> Shape:
    read = partial(read_exchange, asked=asked, answered=answered, additions=additions)
    return Shape(name, (asked, answered), (*additions, *optional, *CHAT_OPTIONS), read)


def _conversation(name: str, column: str, *optional: str) -> Shape:
    return Shape(name, (column,), (*optional, *CHAT_OPTIONS), partial(read_conversation, column=column))


# A shape's optional columns are those that loading merges. A checkpoint stores a digest of the result, so a column
# that every dialect should read belongs in `columns/optional.py`.
_DIALECTS = [
    _exchange("Alpaca", "instruction", "output", ("input", "context"), "system", "history"),
    _exchange("question/answer", "question", "answer", (), "system"),
    _conversation("conversation", "conversation", *SYSTEM_COLUMNS),
    _exchange("Dolly", "instruction", "response", ("input", "query", "context"), *SYSTEM_COLUMNS, "history"),
    *(
        _exchange(f"{asked}/response", asked, "response", ("input", "context"), *SYSTEM_COLUMNS, "history")
        for asked in ("query", "prompt", "question")
    ),
    _exchange("input/output", "input", "output", ("context",), *SYSTEM_COLUMNS, "history"),
    _conversation("Gemini", "contents", *SYSTEM_COLUMNS),
    *(Shape("preference", pair, (*QUESTION_COLUMNS, *CHAT_OPTIONS), read_as_written) for pair in PAIRS),
]


def known_shapes(text_field: str = "text", *, prefer_text: bool = True) -> list[Shape]:
    """Return every shape, in order of precedence. With `prefer_text`, a text column wins wherever it does in TRL."""

    def read_sharegpt(row: Row) -> Row:
        if prefer_text and row.get(text_field):
            listed = row.get("conversations")
            if not (isinstance(listed, list) and any(isinstance(item, dict) and "from" in item for item in listed[:1])):
                return read_text(row, text_field)
        return read_conversation(row, "conversations")

    text = [Shape("text", (text_field,), (), partial(read_text, column=text_field))]
    return [
        Shape("pre-tokenized", ("input_ids",), (*TOKEN_COLUMNS, WEIGHTS), read_tokens),
        Shape("prompt/completion", ("prompt", "completion"), CHAT_OPTIONS, read_prompt_completion),
        Shape("messages", ("messages",), ("system", *CHAT_OPTIONS), read_messages),
        Shape("ShareGPT", ("conversations",), ("system", *CHAT_OPTIONS), read_sharegpt, looks_at=(text_field,)),
        *(text + _DIALECTS if prefer_text else _DIALECTS + text),
    ]


# Each column that could get into an example's text, by its name in lower case.
TEXT_COLUMNS = {name.lower() for shape in known_shapes() for name in (*shape.columns, *CONTENT_COLUMNS)}


def as_loaded(shape: Shape) -> Shape:
    """Return the shape for rows that loading has converted, so that they are only taken out of their columns."""
    if shape.name not in ("messages", "prompt/completion"):
        return shape
    names = (*shape.required, "tools", "chat_template_kwargs")
    return shape._replace(convert=lambda row: {name: row.pop(name, None) for name in names})


def matching(shapes: list[Shape], columns: Collection[str]) -> list[Shape]:
    return [shape for shape in shapes if all(name in columns for name in shape.required)]


def shape_of(row: Row, shapes: list[Shape]) -> Shape:
    """Return the shape that a row fills. In a mixture, a row has nulls in the columns of the other datasets."""
    if len(shapes) == 1:
        return shapes[0]
    begun = [shape for shape in shapes if any(row.get(name) is not None for name in shape.required)] or shapes
    # Chat datasets often repeat their first question in a `prompt` column, which has no completion.
    if len(begun) > 1 and begun[0].name == "prompt/completion" and row.get("completion") is None:
        del begun[0]
    begun = [shape for shape in begun if not is_metadata(row, shape)] or begun
    # Dialects share columns. A row that lacks its answer must still not be read as plain text.
    whole = (shape for shape in begun if all(row.get(name) is not None for name in shape.required))
    return next((shape for shape in whole if shape.name != "text" or shape is begun[0]), begun[0])


def is_metadata(row: Row, shape: Shape) -> bool:
    """Whether the shape's one column is really a count of messages, or a setting of an OpenAI response."""
    value = row.get(shape.required[0])
    if shape.name in ("messages", "ShareGPT", "conversation") and isinstance(value, int | float | str):
        return as_number(value) is not None
    is_response = isinstance(row.get("output"), list)
    return shape.name in ("text", "conversation") and is_response and isinstance(value, dict | None)


def convert(row: Row, shape: Shape) -> tuple[Row, Row]:
    """Return the row in one of TRL's shapes, and the columns that didn't go into it."""
    offered = {name: value for name, value in row.items() if name in shape.columns or name in shape.looks_at}
    others = {name: value for name, value in row.items() if name not in offered}
    return shape.convert(offered), others | offered


def parse(converted: Row) -> Chat | Text:
    """Turn a row in one of TRL's shapes into a `Chat` or a `Text`.

    >>> parse({"prompt": "2+2=", "completion": "4"})
    Text(text='2+2=4', prompt_length=4, unused=(), left_out=None, events=(), images=())
    """
    tools, kwargs = converted.get("tools"), converted.get("chat_template_kwargs")
    if "messages" in converted:
        messages = normalize_messages(converted["messages"], "messages")
        return Chat(messages, tools, kwargs, None, (), messages is converted["messages"])
    if len(converted) == 1:
        return Text(*converted.values())
    prompt, completion = converted["prompt"], converted["completion"]
    if isinstance(prompt, str):
        return Text(prompt + completion, len(prompt))
    prompt = normalize_messages(prompt, "prompt")
    return Chat(prompt + normalize_messages(completion, "completion"), tools, kwargs, len(prompt))

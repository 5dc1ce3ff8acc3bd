"""Recognise a dataset's shape by its columns, and turn each row into a `Chat` or a `Text`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from trl_ext.errors import BadRow
from trl_ext.files import as_text, decoded
from trl_ext.rows.messages import Message, Tools, normalize_messages, normalize_tools
from trl_ext.support import Json, Row

TOKEN_COLUMNS = ("labels", "assistant_masks", "completion_mask", "attention_mask", "seq_lengths")
WEIGHTS, SOURCES = "trl_ext_weights", "trl_ext_sources"  # for each token of prepared data, where it needs them
IMAGE_COLUMNS = frozenset({"image", "images"})  # either sends a dataset down TRL's vision path
SYSTEM_ROLES = ("system", "developer")
_CHAT_OPTIONS = ("tools", "functions", "chat_template_kwargs")
EXPECTED_COLUMNS = (
    "'messages', 'conversations', 'prompt' with 'completion', 'instruction' with 'output', "
    "'question' with 'answer', 'text', or 'input_ids'"
)


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: Tools = None
    template_kwargs: Row | None = None
    prompt_length: int | None = None  # how many messages are the prompt, in prompt/completion data


@dataclass(slots=True)
class Text:
    text: str
    prompt_length: int | None = None  # in characters


class Shape(NamedTuple):
    """`convert` gives a row in one of TRL's own shapes: messages, prompt/completion, text or input_ids."""

    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    convert: Callable[[Row], Row]


def _chat_options(row: Row) -> Row:
    options: Row = {}
    if (tools := row.get("tools") or row.get("functions")) and (tools := normalize_tools(tools)):
        options["tools"] = tools
    if (kwargs := row.get("chat_template_kwargs")) and (kwargs := decoded(kwargs, "'chat_template_kwargs'")):
        if not isinstance(kwargs, dict):
            raise BadRow("'chat_template_kwargs' must be an object")
        options["chat_template_kwargs"] = kwargs
    return options


def _with_system(messages: Json, row: Row) -> Json:
    """A `system` column opens a conversation that has no system message."""
    if (system := row.get("system")) and system == system:  # pandas writes NaN for none
        messages = normalize_messages(messages, "messages")
        if messages[0]["role"] not in SYSTEM_ROLES:
            return normalize_messages([{"role": "system", "content": system}], "system") + messages
    return messages


def _messages(row: Row) -> Row:
    return {"messages": _with_system(decoded(row.get("messages"), "'messages'"), row), **_chat_options(row)}


def _as_chat(messages: list[Message], row: Row) -> Row:
    converted = {"messages": _with_system(messages, row), **_chat_options(row)}
    if "tools" in converted:  # these formats list bare functions, and templates expect OpenAI's wrapper
        converted["tools"] = [
            tool if "function" in tool else {"type": "function", "function": tool} for tool in converted["tools"]
        ]
    return converted


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _sharegpt(row: Row) -> Row:
    return _as_chat(normalize_messages(row.get("conversations"), "conversations"), row)


def _alpaca(row: Row) -> Row:
    history = decoded(row.get("history"), "'history'") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("'history' must be a list of [question, answer] pairs")
    messages = [message for pair in history for message in _exchange(*(as_text(side, "'history'") for side in pair))]
    question = as_text(row.get("instruction"), "'instruction'")
    if row.get("input") not in (None, ""):
        question += "\n\n" + as_text(row["input"], "'input'")
    return _as_chat(messages + _exchange(question, as_text(row.get("output"), "'output'")), row)


def _question_answer(row: Row) -> Row:
    return _as_chat(_exchange(as_text(row.get("question"), "'question'"), as_text(row.get("answer"), "'answer'")), row)


def _prompt_completion(row: Row) -> Row:
    prompt, completion = row.get("prompt"), row.get("completion")
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return {"prompt": as_text(prompt, "'prompt'"), "completion": as_text(completion, "'completion'")}
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": as_text(prompt, "'prompt'")}]
    if not isinstance(completion, list):
        completion = [{"role": "assistant", "content": as_text(completion, "'completion'")}]
    return {"prompt": prompt, "completion": completion, **_chat_options(row)}


def _tokens(row: Row) -> Row:
    converted = {name: decoded(row.get(name), repr(name)) for name in ("input_ids", *TOKEN_COLUMNS)}
    for name, values in converted.items():
        is_list = isinstance(values, list) and all(isinstance(value, int) for value in values)
        if not is_list and (values is not None or name == "input_ids"):
            raise BadRow(f"{name!r} must be a list of whole numbers")
    converted[WEIGHTS] = row.get(WEIGHTS)
    return {name: values for name, values in converted.items() if values is not None}


def known_shapes(text_field: str = "text", *, prefer_text: bool = True) -> list[Shape]:
    """Every shape, the one that wins first. With `prefer_text`, a text column wins wherever it does in TRL."""

    def convert_text(row: Row) -> Row:
        value = row.get(text_field)
        if isinstance(value, list):
            raise BadRow(f"{text_field!r} holds a list; a conversation belongs in a column named 'messages'")
        return {text_field: as_text(value, repr(text_field))}

    def convert_sharegpt(row: Row) -> Row:
        conversation = row.get("conversations")
        has_from = isinstance(conversation, list) and any(isinstance(m, dict) and "from" in m for m in conversation[:1])
        return convert_text(row) if prefer_text and row.get(text_field) and not has_from else _sharegpt(row)

    text = [Shape("text", (text_field,), (), convert_text)]
    pairs = [
        Shape("Alpaca", ("instruction", "output"), ("input", "system", "history", *_CHAT_OPTIONS), _alpaca),
        Shape("question/answer", ("question", "answer"), ("system", *_CHAT_OPTIONS), _question_answer),
    ]
    return [
        Shape("pre-tokenized", ("input_ids",), (*TOKEN_COLUMNS, WEIGHTS), _tokens),
        Shape("prompt/completion", ("prompt", "completion"), _CHAT_OPTIONS, _prompt_completion),
        Shape("messages", ("messages",), ("system", *_CHAT_OPTIONS), _messages),
        Shape("ShareGPT", ("conversations",), ("system", *_CHAT_OPTIONS), convert_sharegpt),
        *(text + pairs if prefer_text else pairs + text),
    ]


def matching(shapes: list[Shape], columns: Collection[str]) -> list[Shape]:
    return [shape for shape in shapes if all(name in columns for name in shape.required)]


def shape_of(row: Row, shapes: list[Shape]) -> Shape:
    """In a mixture, a row has nulls in the columns of the other datasets."""
    if len(shapes) == 1:
        return shapes[0]
    begun = [shape for shape in shapes if any(row.get(name) is not None for name in shape.required)] or shapes
    # Chat datasets often repeat their first question in a `prompt` column, which has no completion.
    if len(begun) > 1 and begun[0].name == "prompt/completion" and row.get("completion") is None:
        return begun[1]
    return begun[0]


def parse(converted: Row) -> Chat | Text:
    """
    >>> parse({"prompt": "2+2=", "completion": "4"})
    Text(text='2+2=4', prompt_length=4)
    """
    tools, kwargs = converted.get("tools"), converted.get("chat_template_kwargs")
    if "messages" in converted:
        return Chat(normalize_messages(converted["messages"], "messages"), tools, kwargs)
    if len(converted) == 1:
        return Text(*converted.values())
    prompt, completion = converted["prompt"], converted["completion"]
    if isinstance(prompt, str):
        return Text(prompt + completion, len(prompt))
    messages = normalize_messages(prompt, "prompt") + normalize_messages(completion, "completion")
    return Chat(messages, tools, kwargs, len(prompt))


def parse_row(row: Row, shapes: list[Shape]) -> Chat | Text:
    return parse(shape_of(row, shapes).convert(row))

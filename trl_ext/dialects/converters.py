"""Convert each dialect's row to one of TRL's shapes. Each function removes the columns that it uses."""

import re
from contextlib import suppress
from typing import cast

from trl_ext.core import TOKEN_COLUMNS, WEIGHTS, Json, Row, as_text, decoded, is_python_literal, take
from trl_ext.dialects.canonical import SYSTEM_ROLES, Message, Tools
from trl_ext.dialects.columns.unused import contains
from trl_ext.dialects.messages.image_parts import is_image_part
from trl_ext.dialects.messages.normalize import are_messages, is_message, normalize_messages
from trl_ext.dialects.messages.parts import is_responses_item, is_text_part
from trl_ext.dialects.messages.tools import normalize_tools
from trl_ext.errors import BadRow

CHAT_OPTIONS = ("tools", "functions", "chat_template_kwargs", "toolConfig")
_STARTS_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*\{|\{\s*["']messages["'])""")
_SPAN_KEYS = {"text", "answer_start"}
SYSTEM_COLUMNS = ("system", "system_prompt", "systemInstruction", "system_instruction")


def chat_options(row: Row, *, wrap_tools: bool) -> Row:
    options: Row = {}
    tools = _tools_in(row, "tools", wrap=wrap_tools) or _tools_in(row, "functions", wrap=True)
    config = row.get("toolConfig")
    if isinstance(config, str) and config.lstrip().startswith("{"):
        config = decoded(config, "'toolConfig'")
    if not tools and isinstance(config, dict) and "tools" in config:
        tools = normalize_tools(config["tools"], wrap=True)
        del row["toolConfig"]
    if tools:
        options["tools"] = tools
    if kwargs := decoded(take(row, "chat_template_kwargs"), "'chat_template_kwargs'"):
        if not isinstance(kwargs, dict):
            raise BadRow("'chat_template_kwargs' must be an object")
        options["chat_template_kwargs"] = kwargs
    return options


def _tools_in(row: Row, column: str, *, wrap: bool) -> Tools:
    """A column that holds no JSON object, such as a list of drills and saws, stays data."""
    text = str(row.get(column) or "").strip()
    return normalize_tools(take(row, column), wrap=wrap) if "{" in text or text in ("", "[]", "null", "nan") else None


def _with_system(messages: Json, row: Row) -> Json:
    """Insert the system column as the first message. If there is a different one, the column stays unused."""
    for column in SYSTEM_COLUMNS:
        if (system := row.get(column)) and system == system:  # pandas writes NaN for none
            system_turn = normalize_messages([{"role": "system", "content": system}], column)
            messages = normalize_messages(messages, "messages")
            if messages[0]["role"] not in SYSTEM_ROLES:
                messages = system_turn + messages
            if messages[0].get("content") == system_turn[0]["content"]:
                del row[column]
    return messages


def _as_chat(messages: list[Message], row: Row) -> Row:
    return {"messages": _with_system(messages, row), **chat_options(row, wrap_tools=True)}


def read_messages(row: Row) -> Row:
    """Read a `messages` row, and leave the messages as written, since this is TRL's shape already."""
    messages = _with_system(decoded(take(row, "messages"), "'messages'"), row)
    return {"messages": messages, **chat_options(row, wrap_tools=False)}


def read_conversation(row: Row, column: str) -> Row:
    return _as_chat(normalize_messages(take(row, column), column), row)


def read_exchange(row: Row, asked: str, answered: str, additions: tuple[str, ...]) -> Row:
    """Read a question and its answer, after any history.

    Each of `additions` follows the question after a blank line.
    """
    question, answer = row.pop(asked, None), _span_text(row.pop(answered, None), answered)
    messages = read_history(take(row, "history"))
    if answered == "answer" and isinstance(answer, list) and all(isinstance(item, str) for item in answer):
        raise BadRow("'answer' must be text, not a list: it may be one answer, or several to choose from")
    messages += read_side(unwrapped(question, row), "user", asked)
    for column in additions:
        if (more := take(row, column)) not in (None, "", [], {}):
            if isinstance(more, list) and any(map(is_image_part, more)):
                raise BadRow(f"{column!r} has an image; put it in {asked!r}, or in a column named 'images'")
            text = as_text(more, repr(column), objects=True)
            if column != "context" or not contains(messages[-1].get("content"), text):
                messages[-1] = followed_by(messages[-1], text)
    return _as_chat(messages + read_side(answer, "assistant", answered), row)


def _span_text(answer: Json, column: str) -> Json:
    """Return the text of SQuAD's `answers`: an object of two lists, or a list of objects. Any other answer is kept."""
    if isinstance(answer, dict) and "answer_start" in answer and isinstance(answer.get("text"), list):
        texts = answer["text"]
    elif isinstance(answer, list) and answer and all(type(a) is dict and a.keys() == _SPAN_KEYS for a in answer):
        texts = [span["text"] for span in answer]
    else:
        return answer
    if not texts or any(text != texts[0] for text in texts):
        found = "several answers to choose from" if texts else "no answer"
        raise BadRow(f"{column!r} lists {found}, in SQuAD's form; put the one text to train in its place")
    return texts[0]


def read_history(value: Json) -> list[Message]:
    history = decoded(value, "'history'") or []
    if not isinstance(history, list) or not all(isinstance(item, dict | list) for item in history):
        raise BadRow("'history' must be a list of [question, answer] pairs")
    return normalize_messages(history, "history") if history else []


def followed_by(message: Message, text: str) -> Message:
    return message | {"content": f"{message.get('content', '')}\n\n{text}"}


def unwrapped(question: Json, row: Row) -> Json:
    """Return the messages of an OpenAI request and move its other keys to `row`.

    Any other question is returned as is.
    """
    if not _is_request(question):
        return question
    row |= {key: value for key, value in question.items() if key != "messages" and not row.get(key)}
    return normalize_messages(question["messages"], "messages")


def _is_request(value: Json) -> bool:
    messages = value.get("messages") if isinstance(value, dict) else None
    return isinstance(messages, list) and any(map(is_message, messages))


def read_side(value: Json, role: str, column: str) -> list[Message]:
    """Read a question or an answer, given as text, parts, messages or a value, into messages."""
    if isinstance(value, dict | list):
        items = value if isinstance(value, list) else [value]
        if are_messages(items):
            return normalize_messages(items, column)
        if items and all(is_text_part(item) or (role == "user" and is_image_part(item)) for item in items):
            return normalize_messages([{"role": role, "content": items}], column)
    is_writable = role == "assistant" or isinstance(value, dict)
    return [cast(Message, {"role": role, "content": as_text(value, repr(column), objects=is_writable)})]


def read_prompt_completion(row: Row) -> Row:
    prompt, completion = row.pop("prompt", None), _span_text(row.pop("completion", None), "completion")
    if isinstance(completion, dict) and is_message(completion):
        completion = [completion]
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return {"prompt": as_text(prompt, "'prompt'"), "completion": as_text(completion, "'completion'", objects=True)}
    if not isinstance(prompt, list):
        prompt = read_side(prompt, "user", "prompt")
    if not isinstance(completion, list):
        completion = read_side(completion, "assistant", "completion")
    return {"prompt": prompt, "completion": completion, **chat_options(row, wrap_tools=False)}


def as_exchange(prompt: str, completion: str) -> Row:
    """The one space that parts a completion from its prompt is no part of an answer."""
    answer = {"role": "assistant", "content": re.sub("^ (?! )", "", completion)}
    return {"prompt": [{"role": "user", "content": prompt}], "completion": [answer]}


def with_message_cells(row: Row, columns: tuple[str, ...], *, is_table_row: bool) -> Row:
    """Parse the cells that contain a conversation as text, as a table stores it.

    Messages in the answer alone, or as JSON in just one column, stay text.
    """
    if not is_table_row and columns != ("prompt", "completion"):
        return row
    spelled = {column: spelled_messages(row.get(column)) for column in columns}
    lists = {name: items for name, items in spelled.items() if items and (type(items) is list or name == "input")}
    is_from_pandas = is_table_row and columns[0] in lists and is_python_literal(row[columns[0]])
    is_response = columns == ("input", "output") and any(map(is_responses_item, lists.get("output", ())))
    return row | lists if len(lists) == 2 or is_from_pandas or is_response else row


def spelled_messages(cell: Json) -> Json:
    """Parse a text that is a list of messages, or a request with such a list. Return None for anything else."""
    if type(cell) is str and _STARTS_LIKE_MESSAGES.match(cell):
        with suppress(BadRow):
            if _is_request(items := decoded(cell, "the cell")):
                return items
            if isinstance(items, list) and (all(map(is_message, items)) or any(map(is_responses_item, items))):
                return items
    return None


def read_as_written(row: Row) -> Row:
    return {name: row.pop(name) for name in list(row)}


def read_text(row: Row, column: str) -> Row:
    if isinstance(value := row.pop(column, None), list):
        raise BadRow(f"{column!r} contains a list; a conversation belongs in a column named 'messages'")
    return {column: as_text(value, repr(column))}


def read_tokens(row: Row) -> Row:
    converted = {name: decoded(take(row, name), repr(name)) for name in ("input_ids", *TOKEN_COLUMNS)}
    for name, values in converted.items():
        is_list = isinstance(values, list) and all(isinstance(value, int) for value in values)
        if not is_list and (values is not None or name == "input_ids"):
            raise BadRow(f"{name!r} must be a list of whole numbers")
    converted[WEIGHTS] = take(row, WEIGHTS)
    return {name: values for name, values in converted.items() if values is not None}

"""Read the optional columns of every dialect. Each step takes what it uses out of the row, and leaves the rest as data.

They are read after loading, from the row in TRL's shape, so that no dialect can treat them differently.
"""

import re
from contextlib import suppress
from dataclasses import replace

from trl_ext.core import Json, Row, as_text, decoded
from trl_ext.dialects.canonical import REASONING_KEYS, SYSTEM_ROLES, Chat, Message, Text
from trl_ext.dialects.columns.flags import is_blank
from trl_ext.dialects.columns.marks import MARK_COLUMNS
from trl_ext.dialects.columns.unused import contains
from trl_ext.dialects.converters import SYSTEM_COLUMNS, followed_by, read_history, read_side
from trl_ext.dialects.messages.normalize import normalize_messages
from trl_ext.dialects.preferences import PAIRS
from trl_ext.errors import BadRow, DataError

REASONING_COLUMNS = ("reasoning", "reasoning_content", "thinking", "thought")
CONTENT_COLUMNS = (
    *(name for pair in PAIRS for name in pair),
    *("input", "context", "history", *REASONING_COLUMNS, *SYSTEM_COLUMNS, "instructions", "documents"),
)
OPTIONAL_COLUMNS = {name.lower(): name for name in (*CONTENT_COLUMNS, *MARK_COLUMNS)}  # by their names in lower case
# A `reasoning` column often says only whether the answer has any, or how much.
_SETTING = re.compile(r"on|off|true|false|yes|no|none|null|nan|n/a|auto|(en|dis)abled|minimal|low|medium|x?high|[\d.]+")


def with_optional_columns(chat: Chat, row: Row) -> Chat:
    if _roles(chat).count("user") == 1:
        chat = _with_history(_with_context(chat, row), row)
    if _roles(chat).count("user") == _roles(chat).count("assistant") == 1:
        chat = _with_reasoning(chat, row)
    chat = _with_instructions(_with_system(chat, row), row)
    if documents := _documents(row.get("documents")):
        del row["documents"]
        chat = replace(chat, documents=documents)
    return chat


def text_with_optional_columns(text: Text, row: Row) -> Text:
    """Add a row's optional columns to a text prompt.

    A text prompt leads straight into its completion, so the system prompt and the context go before it.
    """
    if text.prompt_length is None:
        return text
    for name, reasoning in _reasoning_in(row):
        if not contains(text.text, reasoning):
            raise DataError(
                f"The column {name!r} has no place in a prompt and completion that are plain text. To have the chat "
                f"template write it, set prompt_as_chat. To train without it, set ignore_columns={[name]}."
            )
    prompt, prefix = text.text[: text.prompt_length], ""
    for name in (*SYSTEM_COLUMNS, "instructions", "input", "context"):
        is_system = name in SYSTEM_COLUMNS and not is_blank(row.get(name))
        for more in [_system_message(row.pop(name), name)["content"]] if is_system else _take_texts(row, name):
            prefix += "" if contains(prefix + prompt, more) else f"{more}\n\n"
    return replace(text, text=prefix + text.text, prompt_length=len(prefix + prompt))


def _roles(chat: Chat) -> list[str]:
    return [message["role"] for message in chat.messages]


def _take_texts(row: Row, name: str) -> list[str]:
    """Remove and return the column's text, or each passage of a context.

    A number is text, as it would be in a table.
    """
    # An `input` with its `output` is what the row was made from.
    if is_blank(value := row.get(name)) or (name == "input" and row.get("output")):
        return []
    items = list(map(_passage, value)) if name == "context" and isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float | None) and not isinstance(item, bool) for item in items):
        return []
    del row[name]
    return [as_text(item, repr(name)) for item in items if not is_blank(item)]


def _passage(item: Json) -> Json:
    """Return a passage's text. A retriever gives each passage as an object, with its score and its id."""
    if isinstance(item, dict) and isinstance(item.get("text"), str):
        return f"{item['title']}\n{item['text']}" if item.get("title") else item["text"]
    return item


def _replaced(chat: Chat, index: int, message: Message) -> Chat:
    return replace(chat, messages=[*chat.messages[:index], message, *chat.messages[index + 1 :]], is_plain=False)


def _inserted(chat: Chat, index: int, messages: list[Message]) -> Chat:
    prompt_length = chat.prompt_length and chat.prompt_length + len(messages)
    messages = [*chat.messages[:index], *messages, *chat.messages[index:]]
    return replace(chat, messages=messages, prompt_length=prompt_length, is_plain=False)


def _with_context(chat: Chat, row: Row) -> Chat:
    asked = _roles(chat).index("user")
    for name in ("input", "context"):
        prompt = [message.get("content") for message in chat.messages if message["role"] != "assistant"]
        for more in _take_texts(row, name):
            if not any(contains(text, more) for text in prompt):
                chat = _replaced(chat, asked, followed_by(chat.messages[asked], more))
    return chat


def _with_history(chat: Chat, row: Row) -> Chat:
    """Insert the earlier turns of `history`. A `history` that isn't earlier turns is data, such as a patient's."""
    try:
        history = read_history(None if is_blank(row.get("history")) else row["history"])
    except BadRow:
        return chat
    row.pop("history", None)
    if not history or history[-1] in chat.messages:
        return chat
    return _inserted(chat, _roles(chat).index("user"), history)


def _reasoning_in(row: Row) -> list[tuple[str, str]]:
    texts = [(name, row[name]) for name in REASONING_COLUMNS if isinstance(row.get(name), str)]
    return [(name, text) for name, text in texts if text.strip() and not _SETTING.fullmatch(text.strip().lower())]


def _with_reasoning(chat: Chat, row: Row) -> Chat:
    index = _roles(chat).index("assistant")
    for name, reasoning in _reasoning_in(row):
        answer = chat.messages[index]
        content, own = answer.get("content", ""), [answer[key] for key in REASONING_KEYS if answer.get(key)]
        if any(contains(text, reasoning) for text in (content, *own)):
            del row[name]
        elif not own and "</think>" not in content:
            chat = _replaced(chat, index, answer | {"reasoning_content": row.pop(name)})
    return chat


def _system_message(value: Json, name: str) -> Message:
    return normalize_messages([{"role": "system", "content": value}], name)[0]


def _with_system(chat: Chat, row: Row) -> Chat:
    """Insert the system column as the first message. If the chat has a different one, the column stays unused."""
    for name in SYSTEM_COLUMNS:
        if not is_blank(row.get(name)) and row[name]:
            system = _system_message(row[name], name)
            if chat.messages[0]["role"] not in SYSTEM_ROLES:
                chat = _inserted(chat, 0, [system])
            if chat.messages[0].get("content") == system["content"]:
                del row[name]
    return chat


def _with_instructions(chat: Chat, row: Row) -> Chat:
    """Put `instructions` at the start of the system prompt.

    OpenAI's Responses API puts them before all of the input, its system messages included.
    """
    value = row.get("instructions")
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        return _inserted(chat, 0, read_side(row.pop("instructions"), "system", "instructions"))
    text, first = "".join(_take_texts(row, "instructions")), chat.messages[0]
    if not text or any(contains(message.get("content"), text) for message in chat.messages):
        return chat
    if first["role"] in SYSTEM_ROLES:  # many templates take only one
        return _replaced(chat, 0, first | {"content": f"{text}\n\n{first['content']}"})
    return _inserted(chat, 0, [{"role": "system", "content": text}])


def _documents(value: Json) -> list[Row] | None:
    """Return documents as transformers gives them to a template: a list of objects, each with its `text`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            value = decoded(value, "'documents'")
    items = value if isinstance(value, list) else [] if is_blank(value) else [value]
    if not all(isinstance(item, str | dict) for item in items):
        return None
    return [{"text": item} if isinstance(item, str) else item for item in items]

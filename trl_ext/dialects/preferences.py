"""Read a preference pair as its question and its chosen answer."""

import re
from dataclasses import replace
from os.path import commonprefix

from trl_ext.core import Json, Row, as_text, take
from trl_ext.dialects.canonical import SYSTEM_ROLES, Chat, Message, Text
from trl_ext.dialects.columns.flags import is_blank
from trl_ext.dialects.converters import chat_options, read_side, spelled_messages, unwrapped
from trl_ext.errors import BadRow

PAIRS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
QUESTION_COLUMNS = ("prompt", "instruction", "question", "query", "input")
_EVENTS = ("chosen_trained",)
# By name, since an answer's own lines start with labels too, such as "Note:".
_SPEAKER = re.compile(r"^(#+ Response|(#+ )?(Human|User|Assistant|AI|Bot|GPT)):", re.MULTILINE | re.IGNORECASE)


def read_pair(row: Row, pair: tuple[str, ...]) -> Chat | Text:
    """Read a preference row that has no other dialect's columns, removing what is used from `row`."""
    asked = next((name for name in QUESTION_COLUMNS if not is_blank(row.get(name))), "prompt")
    question = unwrapped(_value(take(row, asked)), row)
    if asked == "prompt" and isinstance(question, str | None) and isinstance(_value(row.get(pair[0])), str):
        return _as_text(question or "", *(take(row, name) for name in pair))
    messages = [] if is_blank(question) else read_side(question, "user", asked)
    options = chat_options(row, wrap_tools=True)
    return _answered(Chat(messages, options.get("tools"), options.get("chat_template_kwargs")), row, pair)


def with_chosen(chat: Chat, row: Row) -> Chat:
    """Append the chosen answer to a conversation that ends before its answer."""
    if chat.messages[-1]["role"] != "assistant":
        for pair in PAIRS:
            if isinstance(chosen := row.get(pair[0]), str | list | dict) and not is_blank(chosen):
                return _answered(chat, row, pair)
    return chat


def _value(cell: Json) -> Json:
    """Parse a cell that contains a message, or a list of them, as text."""
    return (spelled_messages(cell) or spelled_messages(f"[{cell}]") or cell) if isinstance(cell, str) else cell


def _as_text(prompt: str, chosen: str, rejected: Json) -> Text:
    """Return the pair as prompt/completion text, which gets no chat template."""
    rejected = as_text(rejected, "'rejected'", objects=True) if rejected is not None else ""
    if not (prompt := prompt or _shared_prompt(chosen, rejected)):
        raise BadRow("it has no question: no 'prompt', and none that 'chosen' and 'rejected' both start with")
    if chosen.startswith(prompt) and rejected.startswith(prompt):
        chosen = chosen.removeprefix(prompt)
    return Text(prompt + chosen, len(prompt), events=_EVENTS)


def _shared_prompt(chosen: str, rejected: str) -> str:
    """Return the shared prefix: through its last speaker's label, or else up to the first word that differs."""
    shared = commonprefix([chosen, rejected])
    if labels := list(_SPEAKER.finditer(shared)):
        return shared[: labels[-1].end()]
    last_word = re.search(r"\s\S*\Z", shared)
    return shared[: last_word.start()] if last_word else shared


def _answered(chat: Chat, row: Row, pair: tuple[str, ...]) -> Chat:
    """Add the chosen answer as the completion. Earlier answers belong to the prompt, as nobody preferred them."""
    chosen, rejected = (_value(take(row, name)) for name in pair)
    prompt, answer = chat.messages, read_side(chosen, "assistant", pair[0])
    if answer[0]["role"] != "assistant":  # it is the whole conversation
        shared = _shared_turns(answer, read_side(rejected, "assistant", pair[1]) if rejected else [])
        system_turn = [] if answer[0]["role"] in SYSTEM_ROLES else [m for m in prompt[:1] if m["role"] in SYSTEM_ROLES]
        is_continued = bool(prompt) and prompt[-1]["role"] == "assistant" and answer[: len(prompt)] != prompt
        prompt, answer = (prompt if is_continued else system_turn) + answer[:shared], answer[shared:]
    if not prompt:
        raise BadRow(f"it has no question: none of {list(QUESTION_COLUMNS)}, and none in {pair[0]!r}")
    return replace(chat, messages=prompt + answer, prompt_length=len(prompt), is_plain=False, events=_EVENTS)


def _shared_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """Return how many messages come before the first answer in which the two differ, or else before the last."""
    answers = [index for index, message in enumerate(chosen) if message["role"] == "assistant"] or [len(chosen)]
    if len(rejected) < 2:
        return answers[-1]
    return next((index for index in answers if chosen[: index + 1] != rejected[: index + 1]), answers[-1])

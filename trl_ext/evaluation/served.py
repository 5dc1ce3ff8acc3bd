"""Ask a server what the run was asked, and find where its answers differ from the run's."""

import io
import json
import os
import unicodedata
from base64 import b64encode
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import cast

from datasets import Dataset
from tqdm.auto import tqdm

from trl_ext.answering import Asked, Prediction
from trl_ext.core import Json, Row, Settings, Tokenizer, column_names, numbered, read_batches
from trl_ext.dialects import IMAGE_MARK, Chat, Message, RowReader
from trl_ext.errors import BadRow, DataError, warn
from trl_ext.evaluation.server import Refused, Reply, Server
from trl_ext.exporting import takes_default
from trl_ext.images import decoded_image, inspect_image
from trl_ext.load import scope_of
from trl_ext.metrics import Answer
from trl_ext.render import CallForm, Renderer

# Two engines round differently, which now and then tips a greedy answer.
_LEAST_SHARE_OF_SAME_ANSWERS = 0.9
_AT_A_TIME = 8  # requests
_ASPECTS = {"prompt": "Same prompt length", "answer": "Same answer", "stop": "Same stopping", "calls": "Same tool call"}


class Comparison:
    """`findings` has, for each prompt, what differs in each aspect that could be compared, or None if nothing does."""

    def __init__(self, server: Server, findings: list[tuple[str, dict[str, str | None]]]) -> None:
        self.server, self.findings = server, findings

    def _counts(self, aspect: str) -> tuple[int, int]:
        compared = [found[aspect] for _, found in self.findings if aspect in found]
        return compared.count(None), len(compared)

    @property
    def agreeing(self) -> int:
        return sum(not any(found.values()) for _, found in self.findings)

    @property
    def passes(self) -> bool:
        """Each aspect counts by itself, so that a few prompts with calls can't hide among the others."""
        counts = [(self.agreeing, len(self.findings)), *map(self._counts, _ASPECTS)]
        is_exact = all(same == compared for same, compared in map(self._counts, ("accepted", "prompt")))
        return is_exact and all(same >= _LEAST_SHARE_OF_SAME_ANSWERS * compared for same, compared in counts)

    @property
    def first_difference(self) -> str | None:
        """A prompt that differs goes first, as it causes the other differences."""
        said = (
            f"{row}: {found[key]}" for key in ("accepted", *_ASPECTS) for row, found in self.findings if found.get(key)
        )
        return next(map(self.server.without_key, said), None)

    def to_dict(self) -> Row:
        counts = {f"same_{aspect}": self._counts(aspect) for aspect in _ASPECTS}
        return {
            "url": self.server.url,
            "model": self.server.model,
            "passes": self.passes,
            "asked": len(self.findings),
            "agreeing": self.agreeing,
            **{name: same if compared else None for name, (same, compared) in counts.items()},
            "first_difference": self.first_difference,
        }

    def lines(self) -> Iterator[str]:
        verdict = "answers as the run does" if self.passes else "DOES NOT answer as the run does"
        yield f"{self.server.model} at {self.server.url} {verdict}."
        for aspect, label in _ASPECTS.items():
            if (counts := self._counts(aspect))[1]:
                yield f"  {label:<20}{counts[0]} of {counts[1]}"
        if not self._counts("prompt")[1]:
            yield "  The server counts no prompt tokens, so its template was not checked."
        if self.first_difference:
            yield f"First difference, in {self.first_difference}"


def compare_with_server(
    server: Server,
    answers: list[Row],
    rows: Dataset,
    tokenizer: Tokenizer,
    settings: Settings,
    trained: Row | None = None,
) -> Comparison:
    """`answers` are the run's own, to prompts of the `rows`. `trained` are the run's `chat_template_kwargs`."""
    renderer = Renderer(tokenizer, settings)
    chats, calls = dict(_chats(rows, renderer, settings)), renderer.call_form()
    asked = [(Answer(**own), chats[key]) for own in answers if (key := _key(own["prompt"])) in chats]
    if not asked:
        raise DataError(
            "A server is asked with chats, and these rows give none. Name conversations that aren't tokenized."
        )
    system = settings.system_prompt
    default = system if system and takes_default(tokenizer, tokenizer.get_chat_template(), system) else None
    findings: list[tuple[str, dict[str, str | None]]] = []
    for own, chat in tqdm(asked, "Asking the server", delay=1):
        try:
            findings.append(
                (
                    own.row,
                    _differences(
                        own,
                        server.ask(_request(chat, default, renderer.template_options(chat), trained or {}), own.room),
                        chat,
                        renderer,
                        calls,
                        tokenizer,
                    ),
                )
            )
        except Refused as refusal:
            if not findings:
                raise
            findings.append((own.row, {"accepted": f"the server refused the prompt. {refusal}"}))
    return Comparison(server, findings)


def server_predictions(
    server: Server, renderer: Renderer, room: int, asked: list[Asked]
) -> Iterator[dict[int, Prediction]]:
    """Ask a few prompts at a time, each with the system prompt and the template's options that the run had."""
    if not all(each.chat for each in asked):
        raise DataError("A server is asked with chats, and the run was trained on plain text. Leave --server out.")
    for start in range(0, len(asked), _AT_A_TIME):
        some = asked[start : start + _AT_A_TIME]
        chats = [cast(Chat, each.chat) for each in some]
        requests = [_request(chat, None, renderer.template_options(chat), {}) for chat in chats]
        with ThreadPoolExecutor(_AT_A_TIME) as pool:
            replies = list(pool.map(partial(server.ask, max_tokens=room), requests))
        found = {}
        for number, (each, chat, reply) in enumerate(zip(some, chats, replies, strict=True), start):
            if reply.prompt_tokens and reply.prompt_tokens != len(each.prompt.ids) and not each.prompt.images:
                warn(
                    "The server's prompts have other lengths than the run's, so it may have another template. "
                    "`trl-ext evaluate RUN --server URL` checks it."
                )
            text = _as_written(reply, chat, renderer) if reply.calls else reply.text
            content = renderer.answer_form.content(text).strip()
            found[number] = Prediction(text, content, reply.stops, content)
        yield found


def _key(prompt: str) -> str:
    """Decoding gives a text back up to its spaces and its normal form."""
    return "".join(unicodedata.normalize("NFKC", prompt).split())


def _chats(rows: Dataset, renderer: Renderer, settings: Settings) -> Iterator[tuple[str, Chat]]:
    """Yield the prompt of each answer in the rows, with its chat up to that answer's end."""
    columns = column_names(rows)
    if "input_ids" in columns:
        return
    reader = RowReader(columns, settings, scope_of(rows, settings, columns))
    for raw in numbered(read_batches(rows, [name for name in columns if name in reader.columns])):
        for chat in (row for row in reader(raw).rows if isinstance(row, Chat)):
            for index in (at for at, message in enumerate(chat.messages) if at and message["role"] == "assistant"):
                with suppress(BadRow):
                    part = replace(chat, messages=chat.messages[: index + 1], prompt_length=index)
                    if (example := renderer.render(part)[-1]).spans:
                        yield _key(example.text[: example.spans[0][0]]), part


def _request(chat: Chat, default: str | None, template_options: Row, trained: Row) -> Row:
    """Return what a client would send. That lacks the export's defaults: a system prompt, and `trained` options."""
    first, *others = messages = chat.messages[:-1]
    is_default = default and (first["role"], first.get("content")) == ("system", default)
    options = {name: value for name, value in template_options.items() if trained.get(name) != value}
    further = {"tools": chat.tools, "chat_template_kwargs": options}
    return {"messages": _as_sent(others if is_default else messages)} | {k: v for k, v in further.items() if v}


def _as_sent(messages: list[Message]) -> list[Row]:
    """The protocol wants a call's arguments as text, and an id that its result names."""
    sent: list[Row] = []
    unanswered: list[str] = []
    for message in messages:
        own: Row = {"content": ""} | {key: value for key, value in message.items() if key != "weight"}
        if images := own.pop("images", None):
            own["content"] = list(_parts_as_sent(own["content"], images))
        if own.get("tool_calls"):
            own["tool_calls"] = [
                _call_as_sent(call, f"c{len(sent):04}{n:04}") for n, call in enumerate(own["tool_calls"])
            ]
            unanswered = [call["id"] for call in own["tool_calls"]]
        elif own["role"] == "tool" and unanswered:
            own.setdefault("tool_call_id", unanswered.pop(0))
        sent.append(own)
    return sent


def _parts_as_sent(content: str, images: list[Json]) -> Iterator[Row]:
    for text, image in zip_longest(content.split(IMAGE_MARK), images):
        if text:
            yield {"type": "text", "text": text}
        if image is not None:
            decoded_image(inspect_image(image)).save(file := io.BytesIO(), "PNG")
            yield {
                "type": "image_url",
                "image_url": {"url": f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"},
            }


def _call_as_sent(call: Row, spare_id: str) -> Row:
    function = call["function"]
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": spare_id, "type": "function"} | call | {"function": function | {"arguments": text}}


def _differences(
    own: Answer, reply: Reply, chat: Chat, renderer: Renderer, form: CallForm | None, tokenizer: Tokenizer
) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    if reply.prompt_tokens:
        found["prompt"] = None
        if reply.prompt_tokens != own.prompt_tokens:
            found["prompt"] = (
                f"the server's prompt has {reply.prompt_tokens:,} tokens, where {own.prompt_tokens:,} were trained. "
                "It has another template or system prompt, or it changes the tools."
            )
    before, calls = form.split(own.text) if form and own.stops else (own.text, [])
    if any(calls) or reply.calls:
        is_same = calls == reply.calls and not _text_difference(before, reply, tokenizer)
        if reply.calls and not is_same:  # not every template's calls can be parsed, and all can be written
            is_same = _key(own.text) == _key(_as_written(reply, chat, renderer))
        theirs = f"calls {reply.calls}, with" if reply.calls else "gives no call, but"
        difference = f"the server {theirs} the text {reply.text[:200]!r}, and the run writes {own.text[:400]!r}."
        found["answer"] = found["calls"] = None if is_same else difference
    else:
        found["answer"] = _text_difference(own.text, reply, tokenizer)
    found["stop"] = None
    if own.stops != reply.stops:
        found["stop"] = (
            "the run stops, and the server runs on." if own.stops else "the server stops, and the run doesn't."
        )
    elif leaked := [stop for stop in renderer.render(chat)[-1].stops if stop and stop in reply.text]:
        found["stop"] = f"the server writes the stop token {leaked[0]} into its answer."
    return found


def _as_written(reply: Reply, chat: Chat, renderer: Renderer) -> str:
    """Return the reply as the template would write it in the place of the chat's last answer."""
    calls = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in reply.calls]
    message: Message = {"role": "assistant", "content": reply.text, "tool_calls": calls}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    try:
        example = renderer.render(replace(chat, messages=[*chat.messages[:-1], message]))[-1]
    except BadRow:
        return ""
    return example.text[slice(*example.spans[-1])].removesuffix(example.stops[-1] or "") if example.spans else ""


def _text_difference(ours: str, reply: Reply, tokenizer: Tokenizer) -> str | None:
    """A server leaves control tokens out, and may hand the reasoning over apart from the answer."""
    theirs = f"{reply.reasoning} {reply.text}"
    for token in tokenizer.get_added_vocab():
        if token.strip():
            ours, theirs = ours.replace(token, " " if reply.reasoning else ""), theirs.replace(token, "")
    ours, theirs = (" ".join(text.split()) if reply.reasoning else text.strip() for text in (ours, theirs))
    if ours == theirs:
        return None
    same = len(os.path.commonprefix([ours, theirs]))
    after = f"after {ours[max(same - 30, 0) : same]!r}, " if same else ""
    return f"{after}the server writes {theirs[same : same + 60]!r} and the run {ours[same : same + 60]!r}."

"""Ask a server what the run was asked, and find where its answers differ from the run's."""

import json
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

from datasets import Dataset
from tqdm.auto import tqdm

from trl_ext.core import Row, Settings, Tokenizer, column_names, numbered, read_batches
from trl_ext.dialects import Chat, Message, RowReader
from trl_ext.errors import BadRow, DataError
from trl_ext.evaluation.answers import Answer
from trl_ext.evaluation.server import Refused, Reply, Server
from trl_ext.load import class_columns, origin_of
from trl_ext.render import CallForm, Renderer

# Two engines round differently, which now and then tips a greedy answer.
_LEAST_SHARE_OF_SAME_ANSWERS = 0.9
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
        same, compared = self._counts("prompt")
        return same == compared and self.agreeing >= _LEAST_SHARE_OF_SAME_ANSWERS * len(self.findings)

    @property
    def first_difference(self) -> str | None:
        """A prompt that differs goes first, as it causes the other differences."""
        return next(
            (f"{row}: {found[key]}" for key in _ASPECTS for row, found in self.findings if found.get(key)), None
        )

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
    server: Server, answers: list[Row], rows: Dataset, tokenizer: Tokenizer, settings: Settings
) -> Comparison:
    """`answers` are the run's own, to prompts of the `rows`."""
    renderer = Renderer(tokenizer, settings)
    requests, calls = dict(_requests(rows, renderer, settings)), renderer.call_form()
    asked = [(Answer(**own), requests[key]) for own in answers if (key := _key(own["prompt"])) in requests]
    if not asked:
        raise DataError(
            "A server is asked with chats, and these rows give none. Name conversations that aren't tokenized."
        )
    findings: list[tuple[str, dict[str, str | None]]] = []
    for own, request in tqdm(asked, "Asking the server", delay=1):
        try:
            findings.append((own.row, _differences(own, server.ask(request, own.room), calls, tokenizer)))
        except Refused as refusal:
            if not findings:
                raise
            findings.append((own.row, {"answer": f"the server refused the prompt. {refusal}"}))
    return Comparison(server, findings)


def _key(prompt: str) -> str:
    """Decoding gives a text back up to its spaces and its normal form."""
    return "".join(unicodedata.normalize("NFKC", prompt).split())


def _requests(rows: Dataset, renderer: Renderer, settings: Settings) -> Iterator[tuple[str, Row]]:
    """Yield the prompt of each answer in the rows, with the request that a client would send for it."""
    columns = column_names(rows)
    if "input_ids" in columns:
        return
    reader = RowReader(columns, settings, class_columns(rows), is_converted=origin_of(rows).is_converted)
    for raw in numbered(read_batches(rows, [name for name in columns if name in reader.columns])):
        for chat in (row for row in reader(raw).rows if isinstance(row, Chat)):
            for index in (at for at, message in enumerate(chat.messages) if at and message["role"] == "assistant"):
                try:
                    example = renderer.render(replace(chat, messages=chat.messages[: index + 1], prompt_length=index))[
                        -1
                    ]
                except BadRow:
                    continue
                further = {"tools": chat.tools, "chat_template_kwargs": chat.template_kwargs}
                request = {"messages": _as_sent(chat.messages[:index])} | {k: v for k, v in further.items() if v}
                if example.spans:
                    yield _key(example.text[: example.spans[0][0]]), request


def _as_sent(messages: list[Message]) -> list[Row]:
    """The protocol wants a call's arguments as text, and an id that its result names."""
    sent: list[Row] = []
    unanswered: list[str] = []
    for message in messages:
        own: Row = {"content": ""} | {key: value for key, value in message.items() if key != "weight"}
        if own.get("tool_calls"):
            own["tool_calls"] = [
                _call_as_sent(call, f"c{len(sent):04}{n:04}") for n, call in enumerate(own["tool_calls"])
            ]
            unanswered = [call["id"] for call in own["tool_calls"]]
        elif own["role"] == "tool" and unanswered:
            own.setdefault("tool_call_id", unanswered.pop(0))
        sent.append(own)
    return sent


def _call_as_sent(call: Row, spare_id: str) -> Row:
    function = call["function"]
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": spare_id, "type": "function"} | call | {"function": function | {"arguments": text}}


def _differences(own: Answer, reply: Reply, calls: CallForm | None, tokenizer: Tokenizer) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    if reply.prompt_tokens:
        found["prompt"] = None
        if reply.prompt_tokens != own.prompt_tokens:
            found["prompt"] = (
                f"the server's prompt has {reply.prompt_tokens:,} tokens, where {own.prompt_tokens:,} were trained. "
                "It has another template or system prompt, or it changes the tools."
            )
    call = calls.call_in(own.text) if calls and own.stops else None
    if call or reply.calls:
        is_same = bool(call and reply.calls and _is_same_call(call, reply.calls[0]))
        theirs = f"calls {reply.calls[0]}" if reply.calls else f"gives no call, but the text {reply.text[:200]!r}"
        ours = f"calls {call}" if call else f"writes {own.text[:200]!r}"
        found["answer"] = found["calls"] = None if is_same else f"the server {theirs}, and the run {ours}."
    else:
        found["answer"] = _text_difference(own.text, reply, tokenizer)
    found["stop"] = None
    if own.stops != reply.stops:
        found["stop"] = (
            "the run stops, and the server runs on." if own.stops else "the server stops, and the run doesn't."
        )
    return found


def _is_same_call(ours: tuple[str, object], theirs: tuple[str, object]) -> bool:
    """Where a template's calls aren't JSON, ours has the arguments as text, in which each value must stand."""
    if isinstance(ours[1], str) and isinstance(theirs[1], dict):
        values = [{str(value), json.dumps(value, ensure_ascii=False)} for value in theirs[1].values()]
        named = all(name in ours[1] for name in theirs[1])
        return ours[0] == theirs[0] and named and all(any(text in ours[1] for text in forms) for forms in values)
    return ours == theirs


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

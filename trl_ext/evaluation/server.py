"""A client for the OpenAI-compatible server that the user names. Nothing else gets to read a request."""

import json
import os
import re
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import NamedTuple, Self
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener, getproxies

from trl_ext.core import Json, Row
from trl_ext.errors import ServerError

_MOST_BYTES = 16 << 20


class Refused(ServerError):
    """The server is there, and didn't take this request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Reply(NamedTuple):
    text: str
    reasoning: str
    calls: list[tuple[str, Json]]
    stops: bool
    prompt_tokens: int | None


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None  # the rows and the key would go where the user didn't send them


@dataclass
class Server:
    url: str
    model: str | None = None
    timeout: float = 300
    key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.username or parts.password or parts.query:
            raise ValueError("The server's URL must hold no user, password or query. Give a key in the environment.")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"{self.url!r} is no server's URL. Write it like http://127.0.0.1:8080.")
        if not 0 < self.timeout <= 86_400:
            raise ValueError("The server's time-out must be above 0, and at most a day.")
        self.key = (self.key or "").strip() or None
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise ValueError("The server's key has characters that a header can't carry.")
        self.url = self.url.rstrip("/").removesuffix("/chat/completions")
        self.url += "" if urlsplit(self.url).path else "/v1"

    @classmethod
    def found(cls, url: str, model: str | None, timeout: float, run: str) -> Self:
        """Reach the server, with the key that the environment has."""
        server = cls(url, model, timeout, os.environ.get("TRL_EXT_SERVER_KEY"))
        server.find_model(run)
        return server

    def find_model(self, run: str) -> None:
        """Take the only model that the server lists, or the one named like the run."""
        try:
            listed = self._call("/models")
        except Refused as refusal:
            if refusal.status in (401, 403) or refusal.status < 400:
                raise
            listed = {}  # not every server lists its models
        entries = listed.get("data") if isinstance(listed.get("data"), list) else []
        names = [str(entry["id"]) for entry in entries or () if isinstance(entry, dict) and "id" in entry]
        own = re.split(r"[/\\]", run.rstrip("/"))[-1].lower()
        fitting = names if len(names) == 1 else [name for name in names if own in name.lower()]
        if not self.model and len(fitting) != 1:
            raise ValueError(f"Name the model with --server_model. The server lists {', '.join(names[:8]) or 'none'}.")
        self.model = self.model or fitting[0]

    def ask(self, request: Row, max_tokens: int) -> Reply:
        """Ask for the greedy answer."""
        found = self._call(
            "/chat/completions",
            request | {"model": self.model, "temperature": 0, "max_tokens": max_tokens, "stream": False},
        )
        try:
            choice = found["choices"][0]
            message, calls = choice["message"], [call["function"] for call in choice["message"].get("tool_calls") or ()]
            return Reply(
                str(message.get("content") or ""),
                str(message.get("reasoning_content") or message.get("reasoning") or ""),
                [(call["name"], _parsed(call["arguments"])) for call in calls],
                choice.get("finish_reason") != "length",
                (found.get("usage") or {}).get("prompt_tokens"),
            )
        except (LookupError, TypeError, AttributeError):
            raise ServerError(f"{self.url} gave no chat completion, but: {self._quoted(json.dumps(found))}") from None

    def _call(self, path: str, body: Row | None = None) -> Row:
        url = self.url + path
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        request = Request(url, None if body is None else json.dumps(body).encode(), headers)
        # A proxy could read plain HTTP, with the key and the rows.
        tunnels = {scheme: proxy for scheme, proxy in getproxies().items() if scheme == "https"}
        try:
            with build_opener(_NoRedirects, ProxyHandler(tunnels)).open(request, timeout=self.timeout) as response:
                text = response.read(_MOST_BYTES).decode(errors="replace")
        except HTTPError as error:
            with error:
                said = self._quoted(error.read(4096).decode(errors="replace"))
            fix = " Set TRL_EXT_SERVER_KEY to its key." if error.code in (401, 403) else ""
            fix = " Redirects are not followed: name the final URL." if error.code < 400 else fix
            raise Refused(f"{url} answered {error.code}: {said}{fix}", error.code) from None
        except (OSError, HTTPException) as error:
            if isinstance(reason := getattr(error, "reason", error), TimeoutError):
                raise ServerError(
                    f"{url} gave no answer in {self.timeout:g} seconds. Raise --server_timeout."
                ) from None
            raise ServerError(f"Can't reach {url}: {self._quoted(str(reason))}. Is the server running?") from None
        if not isinstance(found := _parsed(text), dict):
            raise ServerError(f"{url} is not OpenAI-compatible. It gave: {self._quoted(text)}")
        return found

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "(the key)") if self.key else text

    def _quoted(self, text: str) -> str:
        return " ".join(self.without_key(text).split())[:300]


def _parsed(value: Json) -> Json:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value

"""`trl-ext chat`."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image

from trl_ext.cli.flags import PASSED, own_parser
from trl_ext.core import Row
from trl_ext.errors import DataError, UsageError, warn
from trl_ext.evaluation import Conversation, open_image
from trl_ext.report import printable
from trl_ext.runs import Run


def run(arguments: list[str]) -> int:
    asked = own_parser("chat").parse_args(arguments)
    if asked.max_new_tokens < 1 or not asked.temperature >= 0:
        raise UsageError("--max_new_tokens must be at least 1, and --temperature at least 0.")
    opening = list(map(open_image, asked.image))
    chat = Conversation(Run.of_model(asked.run), asked.system_prompt, trust_remote_code=asked.trust_remote_code)
    for question, images in _questions(chat.history):
        try:
            chat.ask(
                question, images if chat.history else opening + images, asked.max_new_tokens, asked.temperature, _show
            )
        except DataError as error:
            if not sys.stdin.isatty():  # skipping it would shift the answers against the questions
                raise DataError(f"{error} Shorten the question that begins {question[:40]!r}.") from None
            warn(f"{error} Starting anew.")
            chat.history.clear()
    return PASSED


def _show(text: str) -> None:
    print("\t".join(map(printable, text.split("\t"))), end="", flush=True)


def _as_dropped(text: str) -> str:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    with suppress(ValueError):
        return " ".join(shlex.split(text)) if not Path(text).exists() else text
    return text


def _questions(history: list[Row]) -> Iterator[tuple[str, list[Image.Image]]]:
    """Yield each question with its images, and clear the history where a new chat begins."""
    images: list[Image.Image] = []
    for line in _lines(history):
        if not line.startswith("/image "):
            yield line, images
            images = []
            continue
        try:
            images.append(open_image(_as_dropped(line.removeprefix("/image ").strip())))
        except UsageError as error:
            if not sys.stdin.isatty():
                raise
            warn(str(error))


def _lines(history: list[Row]) -> Iterator[str]:
    """Yield each line, and clear the history where a new chat begins."""
    if not sys.stdin.isatty():
        for line in filter(None, map(str.strip, sys.stdin)):
            history.clear()
            yield line
        return
    print("An empty line starts a new chat, `/image FILE` adds an image to the next question, and Ctrl-D ends.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> ").strip():
                yield line
            else:
                history.clear()
    print()

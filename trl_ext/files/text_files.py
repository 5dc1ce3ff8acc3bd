"""Bytes on disk to lines of text."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import chardet
from datasets import is_progress_bar_enabled
from tqdm.auto import tqdm

from trl_ext.errors import BadRow
from trl_ext.files.values import MAX_ROW_CHARACTERS, TOO_LARGE
from trl_ext.support import Row

# A row, or what is wrong with it, and the line on which it starts.
Record = tuple[int, Row | BadRow]

_BLOCK = 1 << 20
# Other scripts come in words of high bytes. Without one, chardet would take a lone "è" or "£" for another letter.
_WITHOUT_FOREIGN_WORDS = ("cp1252", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


class TextFile:
    """A text file, gzipped or not. Bytes that don't decode are kept as surrogates, which fail their own row alone."""

    def __init__(self, path: Path, encoding: str | None, guessed: Callable[[str], None]) -> None:
        self.path = path
        self.guessed = guessed
        self.encoding = encoding or self._find_encoding()

    @contextmanager
    def _bytes(self) -> Iterator[tuple[io.BufferedReader, io.BufferedReader | gzip.GzipFile]]:
        with self.path.open("rb") as raw:
            yield raw, gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw

    def _find_encoding(self) -> str:
        with self._bytes() as (_, stream):
            blocks = iter(lambda: stream.read(_BLOCK) + stream.readline(_BLOCK), b"")
            sample = next((block for block in blocks if not block.isascii() or 0 in block[:2]), b"")
        # UTF-8 with a few stray bytes is UTF-8 with bad rows, not another encoding.
        text = sample.decode(errors="ignore")
        decoded, stray = len(text) - len(text.encode("ascii", "ignore")), len(sample) - len(text.encode())
        if sample.startswith(codecs.BOM_UTF8) or (0 not in sample[:2] and decoded >= stray):
            return "utf-8"
        only = None if re.search(rb"[\x80-\xff]{2}", sample) else _WITHOUT_FOREIGN_WORDS
        era = chardet.EncodingEra.MODERN_WEB
        guess = chardet.detect(
            sample, encoding_era=era, max_bytes=len(sample), include_encodings=only, prefer_superset=True
        )
        encoding = (guess["encoding"] or "utf-8").lower()
        if guess["confidence"] < 1:  # a byte order mark is no guess
            self.guessed(f"{self.path} is not UTF-8; guessed the encoding {encoding}. `dataset_encoding` sets another.")
        return encoding

    def lines(self, *, progress: bool = True) -> Iterator[str]:
        """Lines with their endings. One over the size limit is cut short, still over the limit."""
        size = self.path.stat().st_size
        quiet = not (progress and is_progress_bar_enabled())
        bar = tqdm(desc=f"Reading {self.path.name}", total=size, unit="B", unit_scale=True, delay=1, disable=quiet)
        with self._bytes() as (raw, stream), bar:
            text = io.TextIOWrapper(stream, self.encoding, "surrogateescape", newline="")
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")):
                if number % 256 == 0:
                    bar.update(raw.tell() - bar.n)
                yield line if number else line.removeprefix("\ufeff")
                while len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
                    line = text.readline(MAX_ROW_CHARACTERS + 1)
            bar.update(size - bar.n)

    def read(self) -> str:
        with self._bytes() as (_, stream):
            return io.TextIOWrapper(stream, self.encoding, "surrogateescape").read().removeprefix("\ufeff")


def read_document(file: TextFile, text_field: str) -> Iterator[Record]:
    """Plain text is one document, so that no blank line or paragraph break is lost."""
    lines, size = [], 0
    for line in file.lines():
        if (size := size + len(line)) > MAX_ROW_CHARACTERS:
            yield 1, BadRow(TOO_LARGE)
            return
        lines.append(line.rstrip("\r\n") + "\n" * line.endswith(("\r", "\n")))
    if (text := "".join(lines)).strip():
        yield 1, {text_field: text}

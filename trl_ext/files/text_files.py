"""Bytes on disk to lines of text."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datasets import is_progress_bar_enabled
from tqdm.auto import tqdm

from trl_ext.errors import BadRow, DataError
from trl_ext.files.values import MAX_ROW_CHARACTERS, TOO_LARGE

# A row, or what is wrong with it, and the line on which it starts.
Record = tuple[int, dict[str, Any] | BadRow]

_BLOCK = 1 << 20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has accents here and there; whole words of high bytes are Cyrillic, Greek or East Asian.
_UNDECODED_WORD = re.compile("[\udc80-\udcff]{5}")


class TextFile:
    """A text file, gzipped or not. Bytes that don't decode are kept as surrogates, which fail their own row alone."""

    def __init__(self, path: Path, encoding: str | None, guessed: Callable[[str], None]) -> None:
        self.path = path
        self.guessed = guessed
        self.encoding = encoding or self._find_encoding()

    @contextmanager
    def _bytes(self) -> Iterator[tuple[Any, Any]]:
        with self.path.open("rb") as raw:
            yield raw, gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw

    def _find_encoding(self) -> str:
        with self._bytes() as (_, stream):
            block = stream.read(_BLOCK)
            for mark, encoding in _BYTE_ORDER_MARKS.items():
                if block.startswith(mark):
                    return encoding
            if block[:4].count(0) == 2 and 0 in block[:2] and not block.startswith(b"\0\0"):
                return self._guess("utf-16-le" if block[0] else "utf-16-be")
            decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
            is_utf8 = True
            while block:
                if not (text := decoder.decode(block)).isascii():
                    if len(_DECODED_NON_ASCII.findall(text)) >= len(_UNDECODED.findall(text)):
                        return "utf-8"
                    if _UNDECODED_WORD.search(text):
                        raise DataError(
                            f"{self.path} is neither UTF-8, UTF-16 nor Windows-1252. Save it as UTF-8, or name its "
                            "encoding with `dataset_encoding` (`encoding` in load_data)."
                        )
                    is_utf8 = False
                    break
                block = stream.read(_BLOCK)
        return "utf-8" if is_utf8 else self._guess("windows-1252")

    def _guess(self, encoding: str) -> str:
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

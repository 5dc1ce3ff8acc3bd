"""Read a file's bytes as lines of text."""

import codecs
import gzip
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import chardet
from datasets import is_progress_bar_enabled
from tqdm.auto import tqdm

from trl_ext.core import MAX_ROW_CHARACTERS, TOO_LARGE, storable
from trl_ext.errors import BadRow
from trl_ext.load.files.records import Record, Tell

_BLOCK, _MOST_INFLATION = 1 << 20, 20


@contextmanager
def _bytes(path: Path) -> Iterator[tuple[io.BufferedReader, io.BufferedReader | gzip.GzipFile]]:
    with path.open("rb") as raw:
        yield raw, gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw


def find_encoding(path: Path) -> tuple[str, bool]:
    """Return the file's encoding, and whether that is a guess, as it is without a byte order mark."""
    sample = _first_block_beyond_ascii(path)
    # UTF-8 with a few stray bytes is UTF-8 with bad rows, not another encoding.
    text = sample.decode(errors="ignore")
    decoded, stray = len(text) - len(text.encode("ascii", "ignore")), len(sample) - len(text.encode())
    if sample.startswith(codecs.BOM_UTF8) or (0 not in sample[:2] and decoded >= stray):
        return "utf-8", False
    guess = chardet.detect(sample, max_bytes=len(sample), prefer_superset=True)
    has_mark = sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    return (guess["encoding"] or "utf-8").lower(), not has_mark


def _first_block_beyond_ascii(path: Path) -> bytes:
    """Return the first block that isn't ASCII.

    The search ends early in a file that inflates more than text does, as its row may be over the limit.
    """
    remaining = max(MAX_ROW_CHARACTERS, _MOST_INFLATION * path.stat().st_size)
    with _bytes(path) as (_, stream):
        while remaining > 0 and (block := stream.read(_BLOCK) + stream.readline(_BLOCK)):
            if not block.isascii() or 0 in block[:2]:
                return block
            remaining -= len(block)
    return b""


class TextFile:
    """A text file, gzipped or not. Bytes that don't decode are kept as surrogates, which fail their own row alone."""

    def __init__(self, path: Path, encoding: str, tell: Tell) -> None:
        self.path, self.encoding, self.tell = path, encoding, tell

    @contextmanager
    def _text(self, progress: bool) -> Iterator[tuple[io.TextIOWrapper, Callable[[], object]]]:
        """Yield the text, and a function that shows how far it has been read."""
        with _bytes(self.path) as (raw, stream):
            text = io.TextIOWrapper(stream, self.encoding, "surrogateescape", newline="")
            size = self.path.stat().st_size
            if not (progress and size > _BLOCK and is_progress_bar_enabled()):
                yield text, lambda: None
                return
            with tqdm(desc=f"Reading {self.path.name}", total=size, unit="B", unit_scale=True, delay=1) as bar:
                yield text, lambda: bar.update(raw.tell() - bar.n)
                bar.update(size - bar.n)

    def lines(self, *, progress: bool = True) -> Iterator[str]:
        """Yield lines with their endings. One over the size limit is cut short, still over the limit."""
        with self._text(progress) as (text, show):
            read = partial(text.readline, MAX_ROW_CHARACTERS + 1)
            for number, line in enumerate(iter(read, "")):
                if number % 256 == 0:
                    show()
                yield line if line[0] != "\ufeff" else line[1:]  # joined files keep each part's byte order mark
                while len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
                    line = read()

    def whole_lines(self, size: int) -> Iterator[str]:
        """Yield the first line, then about `size` characters at a time. A line over the limit is cut short."""
        with self._text(progress=True) as (text, show):
            start = ""
            while block := start + (end := text.readline(MAX_ROW_CHARACTERS + 1)):
                show()
                yield block
                while len(end) > MAX_ROW_CHARACTERS and not end.endswith("\n"):
                    end = text.readline(MAX_ROW_CHARACTERS + 1)
                start = text.read(size)

    def head(self, count: int, *, keep_blank: bool) -> list[str]:
        """Return the first lines, as far as they are within the size limit together."""
        lines, size = [], 0
        for line in self.lines(progress=False):
            if keep_blank or line.strip():
                lines.append(line)
            if len(lines) == count or (size := size + len(line)) > MAX_ROW_CHARACTERS:
                break
        return lines

    def blocks(self, *, progress: bool) -> Iterator[str]:
        with self._text(progress) as (text, show):
            for block in iter(partial(text.read, _BLOCK), ""):
                show()
                yield block


def read_document(file: TextFile, text_field: str) -> Iterator[Record]:
    """Read plain text as one document, so that no blank line or paragraph break is lost."""
    blocks, size = [], 0
    for block in file.blocks(progress=True):
        if (size := size + len(block)) > MAX_ROW_CHARACTERS:
            yield 1, BadRow(TOO_LARGE), 0
            return
        blocks.append(block)
    if (text := "".join(blocks).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")).strip():
        yield 1, storable({text_field: text}), size

"""Read a JSON text of any size, by walking its outer levels and leaving each value in them to `json`.

The streaming parsers refuse the NaN that pandas writes, and can't tell a row's line or continue after a bad one.
"""

import json
import re
from collections.abc import Iterator

from trl_ext.core import DECODER, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Json, checked, is_cut_off
from trl_ext.errors import BadRow, DataError
from trl_ext.load.files.text_files import TextFile

_NO_SPACE = re.compile(r"[^\s\ufeff]")
_LONGEST_WORD = 40  # a number or a word this close to the end of what was read may continue after it
_CLOSERS = {"[": "]", "{": "}"}


class JsonCursor:
    def __init__(self, file: TextFile, *, progress: bool) -> None:
        self.path, self._blocks = file.path, file.blocks(progress=progress)
        self._text, self._at = "", 0
        self._line, self._counted_to = 1, 0

    @property
    def line(self) -> int:
        """The line of the next value."""
        self.peek()
        return self._count_lines()

    def _count_lines(self) -> int:
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at
        return self._line

    def _read_more(self) -> bool:
        """Read more text, and return whether there was any.

        The buffer doubles, so that a long value isn't parsed again for each block.
        """
        self._count_lines()
        ahead, more, size = self._text[self._at :], [], 0
        for block in self._blocks:
            more.append(block)
            if (size := size + len(block)) >= min(len(ahead), MAX_ROW_CHARACTERS + _LONGEST_WORD - len(ahead)):
                break
        self._text, self._at, self._counted_to = "".join([ahead, *more]), 0, 0
        return bool(more)

    def peek(self) -> str:
        """Return the next character that isn't white space, or "" at the end."""
        while not (found := _NO_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def value(self) -> tuple[Json | BadRow, int]:
        """Return the next value or what is wrong with it, and its size."""
        self.peek()
        problem, decoder, has_more = None, DECODER, True
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._at)
                if len(self._text) - end > _LONGEST_WORD or not has_more:
                    break
            except BadRow as repeated_key:
                problem, decoder = repeated_key, json.JSONDecoder()
                continue
            except json.JSONDecodeError as error:
                if not has_more or not (is_cut_off(error) or len(self._text) - error.pos <= _LONGEST_WORD):
                    raise self._broken(error) from None
            except (RecursionError, ValueError) as error:
                raise self.refusal(TOO_DEEP if isinstance(error, RecursionError) else str(error)) from None
            if len(self._text) - self._at > MAX_ROW_CHARACTERS + _LONGEST_WORD:
                raise self.refusal(TOO_LARGE)
            has_more = self._read_more()
        text, self._at = self._text[self._at : end], end
        try:
            return problem or checked(value, text), len(text)
        except BadRow as bad:
            return bad, len(text)

    def entries(self) -> Iterator[str | int]:
        """Yield the keys of the object or the indices of the array that comes next.

        The caller reads each one's value.
        """
        closer = _CLOSERS[self.peek()]
        self._at += 1
        index = 0
        while self.peek() != closer:
            if closer == "]":
                yield index
            else:
                self._expect('"', "a key in double quotes")
                key, _ = self.value()
                if isinstance(key, BadRow):
                    raise self.refusal(str(key))
                self._expect(":", "':'")
                self._at += 1
                yield key
            index += 1
            self._expect(f",{closer}", f"',' or {closer!r}")
            if self.peek() == ",":
                self._at += 1
        self._at += 1

    def skip(self) -> None:
        """Skip a value, which may be larger than a row can be."""
        for _ in self.entries() if self.peek() in _CLOSERS else [0]:
            self.value()

    def _expect(self, characters: str, named: str) -> None:
        if not self.peek() or self.peek() not in characters:
            raise self._broken(json.JSONDecodeError(f"Expecting {named}", self._text, self._at))

    def refusal(self, cause: str) -> DataError:
        return DataError(f"{self.path}:{self.line}: {cause}. Only JSON Lines can be read past such a row.")

    def _broken(self, error: json.JSONDecodeError) -> DataError:
        line = self._count_lines() + self._text.count("\n", self._at, error.pos)
        around = self._text[max(0, error.pos - 20) : error.pos]
        cause = "the file is cut off" if is_cut_off(error) else f"{error.msg} after {around!r}"
        return DataError(
            f"{self.path}:{line}: not valid JSON: {cause}. Fix the file; only JSON Lines can be read past a broken row."
        )

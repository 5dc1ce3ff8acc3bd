"""Split text into tags, words and single characters, so that `<think>` and `</think>` share no prefix."""

import re
from collections.abc import Iterable
from itertools import takewhile

TAG = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{2,32}\]"


def any_of(texts: Iterable[str]) -> str:
    """Return a pattern for any of `texts`, the longest first."""
    return "|".join(map(re.escape, sorted(set(texts), key=lambda text: (-len(text), text)))) or "(?!)"


class Lexer:
    def __init__(self, added_tokens: Iterable[str]) -> None:
        odd_tokens = [token for token in added_tokens if token.strip() and not re.fullmatch(rf"{TAG}|\w+", token)]
        self._tag = re.compile(f"{any_of(odd_tokens)}|{TAG}")
        self._unit = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)

    def shared_length(self, known: str, text: str, start: int = 0) -> int:
        """Return how many characters of `known` match `text` at `start`, in whole units.

        >>> Lexer([]).shared_length("<a><think>", "<a></think>")
        3
        """
        if text.startswith(known, start):
            return len(known)
        return next(
            unit.start() for unit in self._unit.finditer(known) if not text.startswith(unit[0], start + unit.start())
        )

    def shared_but_for_space(self, known: str, other: str) -> str:
        """Return the prefix of `known` that `other` has too, ignoring white space.

        >>> Lexer([]).shared_but_for_space("</a><end>", "</a> <end><user>")
        '</a><end>'
        """
        ours, theirs = ([unit for unit in self._unit.finditer(text) if unit[0].strip()] for text in (known, other))
        shared = list(takewhile(lambda pair: pair[0][0] == pair[1][0], zip(ours, theirs, strict=False)))
        return known[: shared[-1][0].end()] if shared else ""

    def tags(self, text: str) -> list[str]:
        return self._tag.findall(text)

    def has_words(self, text: str) -> bool:
        return any(map(str.isalnum, self._tag.sub("", text)))

    def first_tag(self, text: str) -> str | None:
        """Return the tag that `text` starts with, whitespace aside."""
        tag = self._tag.match(text.lstrip())
        return tag[0] if tag else None

    def last_tag(self, text: str) -> str | None:
        """Return the tag that `text` ends with, whitespace aside."""
        ending = text.rstrip()[-200:]
        tags = self.tags(ending)
        return tags[-1] if tags and ending.endswith(tags[-1]) else None

"""Cut a long text into pieces that give the whole text's ids. `tokenizers` takes about 90 bytes for each character."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

PIECE_CHARACTERS = 200_000
_CONTEXT, _PLACES_TRIED, _IDS_COMPARED = 1024, 24, 8


class Piece(NamedTuple):
    """A piece of a text: tokenize `text[start:end]`, and drop the first `known` ids, which end the previous piece."""

    start: int
    end: int
    known: int


def pieces(text: str, encode: Callable[[str], list[int]]) -> Iterator[Piece]:
    """Yield pieces, cutting only where the tokens before the cut stay the same when more text follows."""
    start = known = 0
    for near in range(PIECE_CHARACTERS, len(text) - _CONTEXT, PIECE_CHARACTERS):
        for cut in _places(text, near):
            before = encode(text[cut - _CONTEXT : cut])
            is_edge = encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before
            # In a run of one character, where the tokens fall depends on where the run began.
            is_in_a_run = len(set(before[-2 * _IDS_COMPARED :])) < _IDS_COMPARED // 2
            if is_edge and before and (not is_in_a_run or _ends_alike(encode(text[start:cut]), before)):
                yield Piece(start, cut, known)
                start, known = cut - _CONTEXT, len(before)
                break
    yield Piece(start, len(text), known)


def _places(text: str, near: int) -> Iterator[int]:
    """Yield places to try a cut: first before a space that follows a word, which nearly always works, then anywhere."""
    spaces = (at for at in range(near, near + _CONTEXT // 2) if text[at] == " " and text[at - 1].isalnum())
    yield from islice(spaces, 3)
    yield from range(near, near + _PLACES_TRIED)


def _ends_alike(ids: list[int], other: list[int]) -> bool:
    return ids[-_IDS_COMPARED:] == other[-_IDS_COMPARED:]

"""Map each token to its bytes, which give text and positions from ids alone."""

import re
from functools import cached_property

import numpy as np
from tokenizers import AddedToken
from transformers.convert_slow_tokenizer import bytes_to_unicode

from trl_ext.core import Row, Tokenizer, component

_TO_BYTE = {ord(char): byte for byte, char in bytes_to_unicode().items()}
_IDS_AT_ONCE = 1 << 20  # a row may have 64 million, and a list or an index takes many times their memory
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


def steps(part: Row | None) -> list[Row]:
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    return [step for inner in part.values() if isinstance(inner, list) for item in inner for step in steps(item)]


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._pieces: dict[int, str] = {}
        self._lengths = np.zeros(0, np.int32)  # 0 until a token is first seen; a run meets a fraction of them

    @cached_property
    def added(self) -> dict[int, AddedToken]:
        return dict(getattr(self.tokenizer, "added_tokens_decoder", {}))

    @cached_property
    def is_byte_level(self) -> bool:
        return any(step["type"] == "ByteLevel" for step in steps(component(self.tokenizer, "pre_tokenizer")))

    @cached_property
    def covers_text_exactly(self) -> bool:
        """Whether the tokens' bytes, end to end, are the bytes of any text that is in NFC."""
        return (
            self.is_byte_level
            and all(step["type"] == "NFC" for step in steps(component(self.tokenizer, "normalizer")))
            and not any(step.get("add_prefix_space") for step in steps(component(self.tokenizer, "pre_tokenizer")))
        )

    def piece(self, token_id: int) -> str:
        """Return the token's bytes, one to a character (see `as_bytes`)."""
        if token_id not in self._pieces:
            self._pieces[token_id] = self._find_piece(token_id)
        return self._pieces[token_id]

    def _find_piece(self, token_id: int) -> str:
        if token_id in self.added:
            return as_bytes(self.added[token_id].content)
        token = self.tokenizer.convert_ids_to_tokens(token_id) or ""
        if self.is_byte_level:
            return token.translate(_TO_BYTE)
        if byte := _BYTE_FALLBACK.fullmatch(token):
            return chr(int(byte[1], 16))
        # Decoders drop the leading space of a text, so decode the token after another.
        anchor = self.tokenizer.convert_ids_to_tokens(self.tokenizer.encode("a", add_special_tokens=False))
        to_text = self.tokenizer.convert_tokens_to_string
        return as_bytes(to_text([*anchor, token])[len(to_text(anchor)) :])

    def text(self, ids: np.ndarray) -> str:
        starts = range(0, len(ids), _IDS_AT_ONCE)
        return "".join("".join(map(self.piece, ids[start : start + _IDS_AT_ONCE].tolist())) for start in starts)

    def edges(self, ids: np.ndarray) -> np.ndarray:
        """Return where each token starts in `text(ids)`, and where the last ends."""
        edges = np.zeros(len(ids) + 1, np.int32)  # three times as fast as int64
        for start in range(0, len(ids), _IDS_AT_ONCE):
            lengths = self._lengths_of(ids[start : start + _IDS_AT_ONCE])
            if int(edges[start]) + len(lengths) * int(lengths.max()) >= 1 << 31:
                edges = edges.astype(np.int64, copy=False)
            ends = edges[start + 1 : start + 1 + len(lengths)]
            np.cumsum(lengths, dtype=edges.dtype, out=ends)
            ends += edges[start]
        return edges

    def _lengths_of(self, ids: np.ndarray) -> np.ndarray:
        if (needed := int(ids.max()) + 1 - len(self._lengths)) > 0:
            self._lengths = np.pad(self._lengths, (0, needed))
        lengths = self._lengths.take(ids, mode="clip")
        if not lengths.all():
            unseen = np.flatnonzero(lengths == 0)
            new = np.unique(ids[unseen])
            self._lengths[new] = [len(self.piece(token_id)) for token_id in new.tolist()]
            lengths[unseen] = self._lengths[ids[unseen]]
        return lengths


def as_bytes(text: str) -> str:
    """Encode as UTF-8 with each byte as a character, so that code written for text can search it."""
    return text.encode().decode("latin-1")


def from_bytes(text: str) -> str:
    return text.encode("latin-1", "replace").decode(errors="replace")

"""Tokenize with `fastokens` where that is faster and agrees with the reference, else with the user's tokenizer."""

import threading
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np
from transformers import BatchEncoding, PreTrainedTokenizerFast

from trl_ext.core import Tokenizer, offsets_of
from trl_ext.prepare.tokens.long_texts import PIECE_CHARACTERS, Piece, pieces

# Loading the fast engine takes about as long as the reference takes for this much text.
CHARACTERS_TO_REPAY_LOADING = 8_000_000
_CHARACTERS_AT_ONCE = 2_000_000
_FIRST_SAMPLE_CHARACTERS, _SAMPLE_CHARACTERS = 100_000, 4_000


def reference_encode(tokenizer: Tokenizer, texts: list[str]) -> BatchEncoding:
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)


class Engine:
    def __init__(self, tokenizer: Tokenizer, *, allow_fast: bool, expected_characters: int = 0) -> None:
        self.tokenizer = tokenizer
        self.name = "tokenizers" if getattr(tokenizer, "is_fast", False) else type(tokenizer).__name__
        self.note = ""
        self.has_doubtful_output = False  # the fast engine disagreed after some of its output was used
        self._may_load = allow_fast and self.name == "tokenizers" and not tokenizer.split_special_tokens
        self._expected, self._seen, self._fast_batches = expected_characters, 0, 0
        self._fast: Any = None
        self._loader: threading.Thread | None = None

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return flat ids, and the offsets of each text in them."""
        if sum(map(len, texts)) <= _CHARACTERS_AT_ONCE and max(map(len, texts), default=0) <= 2 * PIECE_CHARACTERS:
            return self._encode(texts)
        parts = [(index, piece) for index, text in enumerate(texts) for piece in self.pieces(text)]
        sizes = np.cumsum([piece.end - piece.start for _, piece in parts])
        flat, lengths = [], np.zeros(len(texts), np.int64)
        for _, pairs in groupby(zip(sizes // _CHARACTERS_AT_ONCE, parts, strict=True), lambda pair: pair[0]):
            group = [part for _, part in pairs]
            ids, offsets = self._encode([texts[index][piece.start : piece.end] for index, piece in group])
            for (index, piece), start, end in zip(group, offsets, offsets[1:], strict=False):
                flat.append(ids[start + piece.known : end])
                lengths[index] += len(flat[-1])
        return np.concatenate(flat), offsets_of(lengths)

    def pieces(self, text: str) -> Iterator[Piece]:
        if len(text) <= 2 * PIECE_CHARACTERS:
            return iter([Piece(0, len(text), 0)])
        return pieces(text, lambda part: reference_encode(self.tokenizer, [part])["input_ids"][0])

    def _encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if self._may_load:
            self._seen += sum(map(len, texts))
            self.load_in_background()
        if self._loader:
            self._loader.join()
            self._loader = None
        if self._fast is not None and texts and (encoded := self._encode_fast(texts)):
            return encoded
        rows = self._encode_without_offsets(texts) if texts else []
        offsets = offsets_of([len(row) for row in rows])
        return np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1]), offsets

    def _encode_without_offsets(self, texts: list[str]) -> list[list[int]]:
        """Tokenize without tracking offsets, which doubles the cost, unless a subclass overrides the call."""
        kind, stock = type(self.tokenizer), PreTrainedTokenizerFast
        if any(getattr(kind, name, None) is not getattr(stock, name, ...) for name in ("__call__", "_encode_plus")):
            return reference_encode(self.tokenizer, texts)["input_ids"]
        reference_encode(self.tokenizer, [""])  # clears any truncation and padding that an earlier call left on
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def load_in_background(self) -> None:
        """Start loading the fast engine if it will pay."""
        if self._may_load and max(self._seen, self._expected) >= CHARACTERS_TO_REPAY_LOADING:
            self._may_load = False
            self._loader = threading.Thread(target=self._load)
            self._loader.start()

    def _load(self) -> None:
        try:
            import fastokens

            fast = fastokens.Tokenizer.from_json_str(self.tokenizer.backend_tokenizer.to_str())
            fast.no_truncation()
            fast.no_padding()
            self._fast = fast
        except Exception as error:
            self.note = f"Tokenized with tokenizers, as fastokens is not usable here: {error}"

    def _encode_fast(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray] | None:
        try:
            flat, edges = self._fast.encode_batch_flat(texts)
        except Exception as error:
            self.note = f"Some batches were tokenized with tokenizers, as fastokens failed on them: {error}"
            return None
        ids, offsets = np.frombuffer(flat, np.int32), np.frombuffer(edges, np.int64)
        sample = self._sample(texts)
        expected = self._encode_without_offsets([texts[i] for i in sample])
        if [ids[offsets[i] : offsets[i + 1]].tolist() for i in sample] != expected:
            self._fast, self.name, self.has_doubtful_output = None, "tokenizers", self._fast_batches > 0
            self.note = "Tokenized with tokenizers, as fastokens gave other ids on a sample of this data."
            return None
        self.name = "fastokens"
        self._fast_batches += 1
        return ids, offsets

    def _sample(self, texts: list[str]) -> list[int]:
        """Choose the texts of a batch to compare with the reference.

        Every other one is beyond ASCII, if any is: that is where engines differ.
        """
        budget = _SAMPLE_CHARACTERS if self._fast_batches else _FIRST_SAMPLE_CHARACTERS
        unusual = [index for index, text in enumerate(texts) if not text.isascii()]
        sample: dict[int, None] = {}
        for step in range(len(texts)):
            index = unusual[step // 2] if step % 2 == 0 and step // 2 < len(unusual) else len(texts) - 1 - step // 2
            sample[index] = None
            if (budget := budget - len(texts[index])) <= 0:
                break
        return list(sample)

"""Turn text and character spans into ids and labels. A token is trained if any of its characters lies in a span."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby, islice, pairwise
from os.path import commonprefix

import numpy as np
from tokenizers import Encoding

from trl_ext.core import BATCH_ROWS, IGNORE, Tokenizer, added_special_ids, offsets_of, tokenizer_of
from trl_ext.errors import DataError
from trl_ext.images import Vision
from trl_ext.prepare.tokens.engine import Engine, reference_encode
from trl_ext.prepare.tokens.examples import Examples, labels_for, tokens_in_spans
from trl_ext.prepare.tokens.images import spliced, with_margins
from trl_ext.prepare.tokens.long_texts import PIECE_CHARACTERS, Piece
from trl_ext.prepare.tokens.token_bytes import TokenBytes
from trl_ext.render import Rendered


def count_tokens(texts: Iterable[str], tokenizer: Tokenizer) -> list[int]:
    """Return the number of tokens in each text, without special tokens: `len(tokenizer.tokenize(text))`, batched."""
    if isinstance(texts, str | bytes):
        raise DataError("count_tokens takes a list of strings. For a single text, pass [text].")
    engine, remaining = Engine(tokenizer_of(tokenizer), allow_fast=False), iter(texts)
    counts: list[int] = []
    while batch := list(islice(remaining, BATCH_ROWS)):
        for index, text in enumerate(batch, start=len(counts)):
            if not isinstance(text, str):
                raise DataError(f"texts[{index}] is {type(text).__name__}, not a string. Remove it or convert it.")
        counts += np.diff(engine.encode(batch)[1]).tolist()
    return counts


class Encoder:
    def __init__(self, engine: Engine, vision: Vision | None = None) -> None:
        self.engine, self.tokenizer, self.vision = engine, engine.tokenizer, vision
        self.bytes = TokenBytes(self.tokenizer)

    def encode(self, rendered: list[Rendered]) -> Examples:
        if not (vision := self.vision):
            return self._encode_text(rendered)
        layouts = [[vision.layout(image.size) for image in example.images] for example in rendered]
        texts = [with_margins(example, own, vision.mark) for example, own in zip(rendered, layouts, strict=True)]
        return spliced(self._encode_text(texts), list(chain.from_iterable(layouts)), vision.mark_id)

    def _encode_text(self, rendered: list[Rendered]) -> Examples:
        countable = [index for index, example in enumerate(rendered) if self._needs_no_offsets(example)]
        examples, is_exact = self._by_byte_lengths([rendered[index] for index in countable])
        if len(countable) < len(rendered) or not is_exact.all():
            done = np.array(countable, np.int64)[is_exact]
            others = np.setdiff1d(np.arange(len(rendered)), done)
            parts = [examples.take(np.flatnonzero(is_exact)), *self._by_offsets([rendered[i] for i in others])]
            examples = Examples.join(parts).take(np.argsort(np.concatenate([done, others])))
        return self._with_special_tokens(examples, rendered)

    def _needs_no_offsets(self, example: Rendered) -> bool:
        if example.cuts or example.spans is None:
            return not example.cuts
        return self.bytes.covers_text_exactly and (
            example.text.isascii() or unicodedata.is_normalized("NFC", example.text)
        )

    def _by_byte_lengths(self, rendered: list[Rendered]) -> tuple[Examples, np.ndarray]:
        """Label by summing the tokens' byte lengths, and return for which texts that sum was exact."""
        ids, offsets = self.engine.encode([example.text for example in rendered])
        is_whole = np.array([example.spans is None for example in rendered], bool)
        if is_whole.all():
            return Examples(ids, ids, offsets), is_whole
        edges = self.bytes.edges(ids)
        bases = edges[offsets]
        positions = [_byte_positions(example) for example in rendered]
        is_exact = is_whole | (np.diff(bases) == [places.pop() for places in positions])
        counts = list(map(len, positions))
        flat = np.fromiter(chain.from_iterable(positions), np.int64) + np.repeat(bases[:-1], counts)
        spans = np.minimum(flat, np.repeat(bases[1:], counts)).reshape(-1, 2).astype(edges.dtype)
        trained = tokens_in_spans(edges[:-1], edges[1:], spans)
        if is_whole.any():
            trained |= np.repeat(is_whole, np.diff(offsets))
        return Examples(ids, labels_for(ids, trained), offsets), is_exact

    def _by_offsets(self, rendered: list[Rendered]) -> Iterable[Examples]:
        for example, encoding in zip(rendered, self._encodings(rendered), strict=True):
            spans = np.array([(0, len(example.text))] if example.spans is None else example.spans, np.int64).reshape(
                -1, 2
            )
            if example.cuts:
                edges = pairwise([0, *example.cuts, len(example.text)])
                parts = [
                    self._label_piece(example.text[a:b], np.clip(spans, a, b) - a, is_start=a == 0) for a, b in edges
                ]
                ids, trained = (np.concatenate(columns) for columns in zip(*parts, strict=True))
            else:
                ids, trained = self._label(example.text, spans, encoding)
            yield Examples(ids, labels_for(ids, trained), offsets_of([len(ids)]))

    def _encodings(self, rendered: list[Rendered]) -> Iterator[Encoding | None]:
        """Yield each text's encoding, in batches that use the tokenizer's threads.

        None means that `_label` must tokenize it.
        """
        sizes = np.cumsum([len(example.text) for example in rendered]) // PIECE_CHARACTERS
        for _, pairs in groupby(zip(sizes, rendered, strict=True), lambda pair: pair[0]):
            texts = [example.text for _, example in pairs]
            if getattr(self.tokenizer, "is_fast", False) and len(texts[0]) <= 2 * PIECE_CHARACTERS:
                yield from reference_encode(self.tokenizer, texts).encodings
            else:
                yield from [None] * len(texts)

    def _label_piece(self, text: str, spans: np.ndarray, *, is_start: bool) -> tuple[np.ndarray, np.ndarray]:
        if not is_start:
            # SentencePiece puts a space before a text. Let a throwaway newline take it.
            lead = self._ids("\n")
            ids, trained = self._label("\n" + text, spans + 1)
            if lead and ids[: len(lead)].tolist() == lead:
                return ids[len(lead) :], trained[len(lead) :]
        return self._label(text, spans)

    def _label(self, text: str, spans: np.ndarray, encoding: Encoding | None = None) -> tuple[np.ndarray, np.ndarray]:
        if not getattr(self.tokenizer, "is_fast", False):
            return self._label_by_prefixes(text, spans)
        columns = [_columns(encoding, Piece(0, len(text), 0))] if encoding else self._in_pieces(text)
        labelled = [(ids, self._is_trained(text, spans, ids, starts, ends)) for ids, starts, ends in columns]
        ids, trained = map(np.concatenate, zip(*labelled, strict=True))
        return ids, trained

    def _is_trained(
        self, text: str, spans: np.ndarray, ids: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        # A role token that swallows the whitespace beside it is not trained for that whitespace.
        for index in np.flatnonzero(np.isin(ids, self._stripping_ids)) if self._stripping_ids else ():
            covered = text[starts[index] : ends[index]]
            starts[index] += len(covered) - len(covered.lstrip())
            ends[index] = starts[index] + len(covered.strip())
        return tokens_in_spans(np.maximum.accumulate(starts), np.maximum.accumulate(ends), spans)

    def _in_pieces(self, text: str) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield ids and offsets piece by piece, as a long text's offsets take four times the memory of its ids."""
        return (
            _columns(reference_encode(self.tokenizer, [text[piece.start : piece.end]]).encodings[0], piece)
            for piece in self.engine.pieces(text)
        )

    def _label_by_prefixes(self, text: str, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Label without offsets: a position lies where the ids of the text before it stop agreeing."""
        ids = self._ids(text)
        trained = np.zeros(len(ids), bool)
        for start, end in spans[spans[:, 0] < spans[:, 1]]:
            before, through = self._ids(text[:start]), self._ids(text[:end])
            agreed = len(commonprefix([through, ids]))
            stop = agreed + 1 if agreed < len(through) else agreed
            trained[len(commonprefix([before, ids])) : stop] = True
        return np.array(ids, np.int32), trained

    def _ids(self, text: str) -> list[int]:
        return reference_encode(self.tokenizer, [text])["input_ids"][0]

    @cached_property
    def _stripping_ids(self) -> list[int]:
        return [
            id_ for id_, token in self.bytes.added.items() if (token.lstrip or token.rstrip) and token.content.strip()
        ]

    @cached_property
    def _special_ids(self) -> tuple[list[int], list[int]]:
        return added_special_ids(self.tokenizer)

    def _with_special_tokens(self, examples: Examples, rendered: list[Rendered]) -> Examples:
        """Add the tokenizer's BOS and EOS to plain text that doesn't have them yet.

        With images, a chat gets the BOS too, as a processor adds that at inference unless the template writes it.
        """
        is_plain = ~np.array([example.is_chat for example in rendered], bool)
        if not is_plain.any() and not self.vision:
            return examples
        is_whole = np.array([example.spans is None for example in rendered])
        for added, at_end in zip(self._special_ids, (False, True), strict=True):
            plain = np.flatnonzero((is_plain | bool(self.vision and not at_end)) & (examples.lengths > 0))
            if added and len(plain):
                edge = examples.offsets[plain + 1 if at_end else plain]
                lacks = examples.ids[edge - 1] != added[-1] if at_end else examples.ids[edge] != added[0]
                where, ids = np.repeat(edge[lacks], len(added)), np.tile(added, lacks.sum())
                labels = np.where(np.repeat(is_whole[plain[lacks]], len(added)), ids, IGNORE)
                lengths = examples.lengths
                lengths[plain[lacks]] += len(added)
                examples = Examples(
                    np.insert(examples.ids, where, ids), np.insert(examples.labels, where, labels), offsets_of(lengths)
                )
        return examples


def _columns(encoding: Encoding, piece: Piece) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ids that the piece adds, and where in the whole text each starts and ends."""
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)[piece.known :] + piece.start
    return np.array(encoding.ids[piece.known :], np.int32), offsets[:, 0], offsets[:, 1]


def _byte_positions(example: Rendered) -> list[int]:
    """Return the edges of the spans and then the end of the text, in bytes."""
    text = example.text
    spans: Sequence[tuple[int, int]] = example.spans or ()
    positions = [*chain.from_iterable(spans), len(text)]
    if text.isascii():
        return positions
    done = size = 0
    for index, position in enumerate(positions):
        size += len(text[done:position].encode())
        positions[index], done = size, position
    return positions

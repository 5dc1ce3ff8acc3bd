"""The trained answers of prepared rows, each with its prompt."""

import heapq
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from trl_ext.answering.generation import Prompt
from trl_ext.core import IGNORE, IMAGES, Settings, Tokenizer, as_text, offsets_of, tokenizer_of
from trl_ext.dialects import IMAGE_MARK, SYSTEM_ROLES, Chat, Text
from trl_ext.errors import DataError, DataWarning
from trl_ext.images import Placed, placed_in
from trl_ext.load import origin_of, readable_rows
from trl_ext.prepare import Prepared

MOST_QUESTIONS = 1000


class Question(NamedTuple):
    row: str
    turn: int  # counts the row's trained turns
    prompt: list[int]
    reference: list[int]  # through its stop token
    images: Sequence[Placed] = ()  # in the prompt
    asked: str = ""  # the last thing that the user or a tool says in the prompt

    @property
    def as_prompt(self) -> Prompt:
        return Prompt(self.prompt, self.images)

    def prompt_as_text(self, tokenizer: Tokenizer) -> str:
        edges = [0, *(edge for image in self.images for edge in (image.span.start, image.span.stop)), len(self.prompt)]
        texts = [tokenizer.decode(self.prompt[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
        names = [f"[image {Path(image.file.path).name}]" for image in self.images]
        return "".join(text + name for text, name in zip(texts, [*names, ""], strict=True))


def answer_spans(is_trained: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return where each answer's sequence starts, where the answer starts, and where it ends.

    The sequences are concatenated, and begin at `starts`. Trained tokens that open one have no prompt.

    >>> answer_spans(np.array([0, 1, 1, 1, 0, 0, 1, 0], bool), np.array([0, 3, 5])).tolist()
    [[0, 1, 3], [5, 6, 7]]
    """
    is_edge = np.diff(is_trained, prepend=False, append=False)
    is_edge[starts] = True
    edges = np.flatnonzero(is_edge)
    is_answer = is_trained[edges[:-1]] & np.isin(edges[:-1], starts, invert=True)
    begins, ends = edges[:-1][is_answer], edges[1:][is_answer]
    return np.stack([starts[np.searchsorted(starts, begins, side="right") - 1], begins, ends], 1)


def answers_in(table: pa.Table, stops: Collection[int] | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated ids of examples or packs, and the spans of the answers that end in one of `stops`."""
    ids, labels = (pc.list_flatten(table[name]).to_numpy() for name in ("input_ids", "labels"))
    is_packed = "seq_lengths" in table.column_names
    lengths = pc.list_flatten(table["seq_lengths"]) if is_packed else pc.list_value_length(table["input_ids"])
    spans = answer_spans(labels != IGNORE, offsets_of(lengths.to_numpy())[:-1])
    return ids, spans if stops is None else spans[np.isin(ids[spans[:, 2] - 1], list(stops))]


def questions_in(
    examples: Iterable[tuple[pa.Table, Sequence[str]]], stops: Collection[int] | None
) -> Iterator[Question]:
    """Yield each trained turn of tables whose examples have these names."""

    def unnumbered() -> Iterator[Question]:
        for table, names in examples:
            ids, spans = answers_in(table, stops)
            ends = np.cumsum(pc.list_value_length(table["input_ids"]).to_numpy())
            references = pc.list_flatten(table[IMAGES]) if IMAGES in table.column_names else None
            for (first, start, end), owner in zip(spans, np.searchsorted(ends, spans[:, 0], side="right"), strict=True):
                images = () if references is None else placed_in(enumerate(references[first:start].to_pylist()))
                yield Question(names[owner], 0, ids[first:start].tolist(), ids[start:end].tolist(), images)

    for _, of_a_row in groupby(unnumbered(), lambda question: question.row):
        yield from (question._replace(turn=turn) for turn, question in enumerate(of_a_row))


def with_only_answers_trained(prepared: Prepared, rows: Dataset | None = None) -> Prepared | None:
    """Chats have answers even when the loss is on every token, so prepare those, or some `rows` of them, again.

    Plain text has none, and gives None.
    """
    preparation = prepared.preparation
    if not (preparation.settings.prompt_loss_weight or prepared.report.loss_on == "every token"):
        return prepared
    if origin_of(preparation.original).prepared:
        return None
    settings = replace(preparation.settings, max_masked_fraction=1, prompt_loss_weight=0, source_shares=None)
    if not settings.response_template:
        settings = replace(settings, assistant_only_loss=True, completion_only_loss=None)
    original = preparation.original if rows is None else rows
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)
            return replace(preparation, original=original, settings=settings, split="eval", training=None).run()
    except DataError:
        return None


def questions_of(prepared: Prepared, stops: Collection[int], count: int = MOST_QUESTIONS) -> list[Question]:
    """Sample `count` of the trained turns, a whole row's at a time. A smaller count gives the first of these."""
    settings, answered = prepared.preparation.settings, with_only_answers_trained(prepared) if count else None
    if answered is None:
        return []

    def draw(question: Question) -> int:
        return xxhash.xxh3_64_intdigest(question.row.partition(" (")[0].encode(), settings.seed)  # without its file

    questions = heapq.nsmallest(count, questions_in(answered.examples(), stops), draw)
    return with_what_is_asked(questions, prepared)


def with_what_is_asked(questions: list[Question], prepared: Prepared) -> list[Question]:
    preparation = prepared.preparation
    rows, names = preparation.original, {question.row for question in questions}
    read = {} if preparation.formatting_func else _rows_named(names, rows, preparation.settings)
    tokenizer = tokenizer_of(preparation.processing_class)
    return [question._replace(asked=_asked(question, read.get(question.row), tokenizer)) for question in questions]


def _rows_named(names: Collection[str], rows: Dataset, settings: Settings) -> dict[str, Chat | Text | None]:
    origin, read = origin_of(rows), enumerate(readable_rows(rows, settings))
    return {name: row for number, row in read if (name := origin.name(number)) in names}


def _asked(question: Question, row: Chat | Text | None, tokenizer: Tokenizer) -> str:
    """Return the row's last message that is in the prompt and isn't the model's. Without one, return the prompt."""
    prompt, asked, at = tokenizer.decode(question.prompt), None, 0
    for message in row.messages if isinstance(row, Chat) else ():
        text = as_text(message.get("content") or "", "a message", objects=True)
        piece = max(text.split(IMAGE_MARK), key=len).strip()
        if message["role"] not in SYSTEM_ROLES and (found := prompt.find(piece, at)) >= 0:
            at = found + len(piece)
            asked = asked if message["role"] == "assistant" else text.replace(IMAGE_MARK, "").strip()
    images = [f"[image {Path(image.file.path).name}]" for image in question.images]
    return " ".join([*images, tokenizer.decode(question.prompt, skip_special_tokens=True) if asked is None else asked])

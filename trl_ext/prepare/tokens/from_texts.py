"""The stage from rendered rows to labelled examples."""

import math
from collections import Counter, defaultdict
from itertools import chain, compress, pairwise

import numpy as np

from trl_ext.core import IGNORE, IMAGES, WEIGHTS
from trl_ext.dialects import Chat
from trl_ext.errors import BadRow
from trl_ext.images import Vision
from trl_ext.prepare.tokens.encoder import Encoder
from trl_ext.prepare.tokens.engine import Engine
from trl_ext.prepare.tokens.examples import Examples, Labelled
from trl_ext.prepare.tokens.images import image_numbers
from trl_ext.render import MAX_UNROLLED, Outcome, Rendered, Renderer, Texts
from trl_ext.report import Counts, bad_rows, tallies

_TOO_MANY_EXAMPLES = (
    f"under this template the chat needs more than {MAX_UNROLLED} examples for each answer to follow its own prompt, "
    "at a cost that grows with the square of their number. Set max_length=None to pay for it, "
    "overlong_strategy='split_turns' to cut it into parts that lack the earlier exchanges, or unroll_reasoning=False "
    "to train it as one example"
)


class TextLabeller:
    """Tokenizes and labels rendered rows.

    Long chats are cut between turns or unrolled here, as only the tokenizer knows which chats are too long.
    """

    def __init__(self, renderer: Renderer, engine: Engine, vision: Vision | None) -> None:
        self.renderer, self.settings, self.engine, self.vision = renderer, renderer.settings, engine, vision
        self.encoder = Encoder(engine, vision)
        # Small calls don't repay the fast engine.
        self._measurer = Encoder(Engine(engine.tokenizer, allow_fast=False), vision)
        self._limit = self.settings.limit or math.inf

    def __call__(self, texts: Texts) -> tuple[Labelled, Counts]:
        outcomes, first = texts.outcomes, texts.raw.first
        rendered, indices = _flattened(outcomes)
        examples = self.encoder.encode(rendered)
        if redone := self._redone(texts.long_chats, rendered, indices, examples.lengths):
            kept = np.flatnonzero(~np.isin(indices, list(redone)))
            outcomes = [redone.get(index, outcome) for index, outcome in enumerate(outcomes)]
            rendered, indices = _flattened(outcomes)
            is_new = np.isin(indices, list(redone))
            new = self.encoder.encode(list(compress(rendered, is_new)))
            examples = Examples.join([examples.take(kept), new]).take(np.argsort(np.argsort(is_new, kind="stable")))
        rows, events = indices + first, defaultdict(list)
        for example, row in zip(rendered, rows.tolist(), strict=True):
            for event in example.events:
                events[event].append(row)
            if None in example.stops:
                events["no_stop_token"].append(row)
        counts = Counts(
            engine=self.engine.name,
            dropped=bad_rows({row: bad for row, bad in enumerate(outcomes, first) if isinstance(bad, BadRow)}),
            events=tallies(**events),
            stop_tokens=dict(Counter([stop for example in rendered for stop in example.stops if stop])),
            notes=[self.engine.note] if self.engine.note else [],
        )
        if self.settings.system_prompt and not all(example.is_chat for example in rendered):
            counts.notes.append("system_prompt applies only to conversations, not to plain text.")
        counts.tokens_rendered = len(examples.ids)
        chats = None
        if "unrolled" in events:
            is_extra = np.array([example.is_extra for example in rendered])
            counts.tokens_unrolled = int(examples.lengths[is_extra].sum())
            chats = np.cumsum(~is_extra) - ~is_extra  # a chat's extra examples come before its last
        causes, per_token = [example.cause for example in rendered], self._message_weights(rendered, examples)
        is_document = np.array([example.is_document for example in rendered], bool)
        answers = self._answers(rendered, examples.lengths)
        labelled = Labelled(texts.raw, examples, rows, causes, None, per_token, None, is_document, answers, chats)
        if vision := self.vision:
            files = [image for example in rendered for image in example.images]
            layouts = [vision.layout(file.size) for file in files]
            labelled = labelled._replace(
                per_token=per_token | {IMAGES: image_numbers(examples.ids, layouts, vision.placeholder)},
                images=[(file, len(layout.ids)) for file, layout in zip(files, layouts, strict=True)],
            )
        return labelled, counts

    def _answers(self, rendered: list[Rendered], lengths: np.ndarray) -> np.ndarray | None:
        """Return the first and last answer token of each overlong example.

        Where prompts are trained too, the labels don't show whether truncation leaves an answer.
        """
        overlong = np.flatnonzero(lengths > self._limit).tolist()
        if not (spans := {index: span for index in overlong if (span := rendered[index].answers)}):
            return None
        found = self.encoder.encode([rendered[index]._replace(spans=[span]) for index, span in spans.items()])
        answers = np.column_stack([np.zeros_like(lengths), lengths])
        for index, (start, end) in zip(spans, pairwise(found.offsets), strict=True):
            if (places := np.flatnonzero(found.labels[start:end] != IGNORE)).size:
                answers[index] = places[[0, -1]]
        return answers

    def _message_weights(self, rendered: list[Rendered], examples: Examples) -> dict[str, np.ndarray]:
        """Return each token's message weight.

        The tokens of each weight are found as labels are, so that one rule decides both.
        """
        parts = [
            (index, weight)
            for index, example in enumerate(rendered)
            if example.weighted
            for weight in sorted({span[2] for span in example.weighted})
        ]
        if not parts:
            return {}
        found = self.encoder.encode(
            [
                rendered[i]._replace(spans=[(a, b) for a, b, w in rendered[i].weighted if w == weight])
                for i, weight in parts
            ]
        )
        weights = np.ones(len(examples.ids), np.float32)
        for (index, weight), (start, end) in zip(parts, pairwise(found.offsets), strict=True):
            places = examples.offsets[index] + np.flatnonzero(found.labels[start:end] != IGNORE)
            weights[places if weight else places[examples.labels[places] == IGNORE]] = weight
        return {WEIGHTS: weights}

    def _redone(
        self, chats: dict[int, Chat], rendered: list[Rendered], indices: np.ndarray, lengths: np.ndarray
    ) -> dict[int, Outcome]:
        """Render again the chats that turn out too long, and those whose unrolling was put off."""
        redone: dict[int, Outcome] = {}
        if self.settings.cuts_between_turns:
            overlong = chats.keys() & set(indices[lengths > self._limit].tolist())
            redone = {index: parts for index in sorted(overlong) if (parts := self._split_turns(chats[index]))}
        for example, index in zip(rendered, indices.tolist(), strict=True):
            if example.awaits_unrolling and index not in redone:
                redone[index] = self._unrolled(chats[index], example)
        return redone

    def _unrolled(self, row: Chat, last: Rendered) -> Outcome:
        answers = sum(message["role"] == "assistant" for message in row.messages)
        if self.settings.is_auto and answers > MAX_UNROLLED and (outcome := self._within_bound(row, last)):
            return outcome
        try:
            examples = self.renderer.render(
                row, math.inf if self.settings.overlong in ("split", "keep") else self._reach(last.text)
            )
        except BadRow as problem:
            return problem
        # The last example fits, and an earlier one, which has its reasoning, may not.
        needs_cuts = self.settings.cuts_between_turns and not self._fits(examples)
        return (self._split_turns(row) if needs_cuts else None) or examples

    def _within_bound(self, row: Chat, last: Rendered) -> Outcome:
        """Unroll a chat that fits but may give too many examples. It loses history only if the user allows that."""
        may_cut = self.settings.overlong_strategy == "split_turns"
        if not may_cut and last.exchanges_to_unroll > MAX_UNROLLED:  # known without the cost of unrolling
            return BadRow(_TOO_MANY_EXAMPLES)
        parts = self._split_turns(row)
        if isinstance(parts, BadRow) or len(parts) <= MAX_UNROLLED:
            return parts
        return [part.with_events("cut_to_unroll") for part in parts] if may_cut else BadRow(_TOO_MANY_EXAMPLES)

    def _fits(self, examples: list[Rendered]) -> bool:
        if self.settings.is_auto and len(examples) > MAX_UNROLLED:
            return False
        unsure = [example._replace(spans=None) for example in examples if example.may_exceed(self._limit)]
        return not unsure or bool(self._measurer.encode(unsure).lengths.max() <= self._limit)

    def _reach(self, text: str) -> int:
        """Return a number of characters beyond which no token lies within max_length."""
        tokens = reach = (self.settings.limit or len(text)) + 16  # as the last few may differ in the whole text
        while reach < len(text) and len(self.engine.encode([text[:reach]])[0]) <= tokens:
            reach *= 2
        return reach if self.settings.truncation_mode == "keep_start" else len(text)

    def _split_turns(self, row: Chat) -> Outcome:
        try:
            return self.renderer.render_split(row, self._fits)
        except BadRow as problem:
            return BadRow(f"once split between turns, {problem.args[0]}")


def _flattened(outcomes: list[Outcome]) -> tuple[list[Rendered], np.ndarray]:
    """Return the examples, and the index of the outcome that each belongs to."""
    lists = [[] if isinstance(outcome, BadRow) else outcome for outcome in outcomes]
    return list(chain.from_iterable(lists)), np.repeat(np.arange(len(lists)), list(map(len, lists)))

"""Build the report's content, which the text and HTML views share."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from trl_ext.report.counts import CAUSES, EVENTS
from trl_ext.report.facts import Sample, SplitFacts

BRACKETS = {"trained": ("⟦", "⟧"), "cut": ("⟪", "⟫"), "masked": ("", ""), "weight": ("", ""), "image": ("", "")}
_RUN_CHARACTERS = 600
_BARS, _SOURCES_LISTED = 12, 12
# Spaces between words are plain to see. Those at an edge or beside other whitespace are not.
_HIDDEN_SPACE = re.compile(r"(?<!\S) | (?!\S)")


class Bar(NamedTuple):
    low: int
    high: int
    examples: int
    is_overlong: bool

    @property
    def label(self) -> str:
        return f"{self.low:,}-{self.high:,}" if self.high > self.low else f"{self.low:,}"


def printable(text: str) -> str:
    r"""Spell out whatever could act on a terminal or reorder the text around it.

    >>> printable("a\x1b[2J\u202e")
    'a\\x1b[2J\\u202e'
    """
    return "".join(ascii(char)[1:-1] if _is_invisible(char) else char for char in text)


def one_line(text: str) -> str:
    """Make `text` printable on one line.

    A name or a path may contain a newline, which must not start a line of the report.
    """
    return printable(text.replace("\n", "↵"))


def _is_invisible(char: str) -> bool:
    return char not in "\n \u200c\u200d" and (unicodedata.category(char)[0] in "CZ" or char in "⟦⟧⟪⟫")


def shortened(sample: Sample) -> Sample:
    """Keep a sample's last few runs, each with its first and last lines."""
    runs = sample.runs if len(sample.runs) <= 5 else [("[… earlier turns …]", "masked"), *sample.runs[-5:]]
    parts = [(text.split("\n"), kind) for text, kind in runs]
    cut = [
        (lines if len(lines) <= 4 else [lines[0], f"[… {len(lines) - 4:,} lines …]{lines[-3]}", *lines[-2:]], kind)
        for lines, kind in parts
    ]
    return replace(sample, runs=[("\n".join(lines), kind) for lines, kind in cut])


def visible_runs(sample: Sample, *, whole: bool) -> list[tuple[str, str]]:
    runs = []
    for text, kind in sample.runs:
        if not whole and (hidden := len(text) - _RUN_CHARACTERS) > 100:
            text = f"{text[: _RUN_CHARACTERS // 2]}[… {hidden:,} characters …]{text[-_RUN_CHARACTERS // 2 :]}"
        text = _HIDDEN_SPACE.sub("·", text).replace("\t", "→").replace("\n", "↵\n")
        runs.append((printable(text), kind))
    return runs


def sample_title(sample: Sample) -> str:
    title = f"row {sample.row} ({sample.place})" if sample.place else f"row {sample.row}"
    return one_line(f"{title}: {sample.remark}" if sample.remark else title)


def headline(report: SplitFacts) -> str:
    scope = {"stream": " (on the rows read so far)", "sample": " (on a sample)"}.get(report.scope, "")
    return printable(f"{report.split}: {'FAILS' if report.failure else 'passes'}{scope}")


def listed_unused(unused: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count:,} {'rows' if count > 1 else 'row'})" for name, count in unused.items())


def fact_lines(report: SplitFacts) -> list[tuple[str, str]]:
    lines = [("Rows", f"{report.rows_in:,} in = {report.rows_kept:,} kept + {report.rows_dropped:,} dropped")]
    for label, tallies, words in (("  dropped", report.dropped, CAUSES), ("  noted", report.events, EVENTS)):
        for key, tally in tallies.items():
            lines.append((label, f"{tally.count:,}  {words[key]}: {tally.where()}"))
            if tally.detail:
                lines.append(("", f"the first: {tally.detail}"))
    if report.columns:
        lines.append(("Columns", ", ".join(f"{name!r}: {reading}" for name, reading in report.columns.items())))
    if report.unused:
        lines.append(("Not used", listed_unused(report.unused)))
    for name, source in islice(report.sources.items(), _SOURCES_LISTED):
        tokens = f"{source.trained_tokens:,} trained tokens ({report.share_of(name):.1%}), {source.passes:.3g} passes"
        lines.append(("Source", f"{name}: {source.rows_kept:,} of {source.rows_in:,} rows, {tokens}"))
    if len(report.sources) > _SOURCES_LISTED:
        lines.append(("", f"and {len(report.sources) - _SOURCES_LISTED:,} more"))
    if report.loss_on:
        lines.append(("Loss on", report.loss_on))
    if report.tokens:
        trained = f"{report.trained_tokens:,} trained ({report.trained_tokens / report.tokens:.0%})"
        lines.append(("Tokens", f"{report.tokens:,} in {report.examples:,} examples, {trained}"))
    if report.images:
        tokens = f"{report.image_tokens:,} tokens, at most {report.largest_image:,} each and none trained"
        lines.append(("Images", f"{report.images:,} in {report.examples_with_images:,} examples, with {tokens}"))
    if report.tokens_unrolled:
        lines.append(("Unrolling", f"{report.unroll_multiple:.2f}x the tokens; unroll_reasoning=False turns it off"))
    if report.context and not report.max_length:
        lines.append(("max_length", f"unset: a chat may fill the context of {report.context:,}; plain text is split"))
    if report.max_length:
        # Splitting can lose a label and no token, as a fragment's first token is only context.
        lost = f"{report.tokens_lost:,} tokens and {report.trained_tokens_lost:,} labels"
        lost += f", {report.stop_tokens_lost:,} of them on stop tokens"
        is_lossy = report.tokens_lost or report.trained_tokens_lost
        lines.append((f"Lost to max_length={report.max_length}", lost if is_lossy else "nothing"))
    if report.fragments_dropped:
        lines.append(("  fragments", f"{report.fragments_dropped:,} dropped, with nothing to train"))
    if report.lengths:
        keeping = [
            f"{report.length_keeping(percent):,} for {name}"
            for percent, name in ((95, "95%"), (99, "99%"), (100, "all"))
        ]
        lines.append(("max_length to keep whole", ", ".join(keeping)))
    if report.fill is not None:
        packs = f"{report.packs:,} ({report.packing}), {report.fill:.1%} full, lower bound {report.packs_lower_bound:,}"
        lines.append(("Packs" if report.max_length else f"Packs of {report.pack_length:,}", packs))
    if report.distinct_tokens:
        lines.append(
            ("  distinct tokens", f"{report.distinct_tokens:,}, or 1 in {report.tokens / report.distinct_tokens:.1f}")
        )
    if report.steps_per_epoch is not None:
        lines.append(("Optimizer steps per epoch", f"{report.steps_per_epoch:,}"))
    if report.steps_per_epoch:
        lines.append(("Examples per step", f"{report.examples / report.steps_per_epoch:,.1f}"))
    if report.engine:
        lines.append(("Tokenized by", report.engine))
    return [(label, one_line(value)) for label, value in lines + [("Note", note) for note in report.notes]]


def length_bars(report: SplitFacts) -> list[Bar]:
    """Return a histogram with an edge at `max_length`. A last, wider bar takes the longest 1% if they lie far out."""
    if not report.lengths:
        return []
    low, longest = min(report.lengths), max(report.lengths)
    common = report.length_keeping(99)
    high = common if longest > 2 * common else longest
    width = -(-(high - low + 1) // _BARS)
    limit = report.max_length or longest
    anchor = limit if low <= limit < longest else low - 1
    edges = list(range(low - 1 - (low - 1 - anchor) % width, high + width, width))
    edges = sorted({*edges, *(edge for edge in (limit, longest) if edges[-1] < edge <= longest)})
    return [
        Bar(max(a + 1, 0), b, sum(count for length, count in report.lengths.items() if a < length <= b), a >= limit)
        for a, b in zip(edges, edges[1:], strict=False)
    ]

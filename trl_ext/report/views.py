"""Show the report as text, or as HTML with no script and nothing to fetch. Brackets repeat what the colours show."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from html import escape
from itertools import groupby
from typing import Any

import jinja2
from rich.console import Console
from rich.text import Text

from trl_ext.errors import DataWarning
from trl_ext.images import thumbnail
from trl_ext.report import content
from trl_ext.report.content import (
    BRACKETS,
    fact_lines,
    headline,
    length_bars,
    printable,
    sample_title,
    shortened,
    visible_runs,
)
from trl_ext.report.facts import SplitFacts

_STYLES = {"trained": "black on green", "cut": "red", "masked": "dim", "weight": "bold magenta", "image": "bold blue"}
_BAR_WIDTH = 40


def _styled(report: SplitFacts, whole: bool, histogram: bool = True) -> Text:
    # `Text.append` takes its argument literally, so no markup in the data takes effect.
    text = Text().append(headline(report) + "\n", "bold red" if report.failure else "bold green")
    lines = fact_lines(report)
    width = max(len(label) for label, _ in lines)
    for label, value in lines:
        text.append(f"  {label:<{width}}  ", "bold").append(value + "\n")
    if histogram and (bars := length_bars(report)):
        text.append("\nTokens per example\n", "bold")
        most = max(bar.examples for bar in bars)
        for bar in bars:
            blocks = "█" * -(-bar.examples * _BAR_WIDTH // most)
            text.append(f"  {bar.label:>15} ").append(blocks, "red" if bar.is_overlong else "blue")
            text.append(f" {bar.examples:,}{'  over max_length' if bar.is_overlong and bar.examples else ''}\n")
    if report.samples:
        text.append("\nExamples: ⟦trained⟧ ⟪beyond max_length⟫ ↵ newline · space\n", "bold")
    for sample in report.samples:
        text.append(f"\n-- {sample_title(sample)}\n", "bold yellow" if sample.remark else "bold")
        for run, kind in visible_runs(sample, whole=whole):
            opening, closing = BRACKETS[kind]
            text.append(opening + run + closing, _STYLES[kind])
        text.append("" if text.plain.endswith("\n") else "\n")
    return text


def print_report(report: SplitFacts, console: Console, *, whole: bool = False, max_lines: int | None = None) -> None:
    for text in _ever_shorter(report, whole):
        if max_lines is None or text.plain.count("\n") < max_lines:
            break
    console.print(text, soft_wrap=True)


def _ever_shorter(report: SplitFacts, whole: bool) -> Iterator[Text]:
    yield _styled(report, whole)
    samples = [shortened(next(parts)) for _, parts in groupby(report.samples, lambda sample: sample.row)]
    notes = (
        report.notes if len(report.notes) <= 8 else [*report.notes[:4], "… --json lists all notes.", *report.notes[-3:]]
    )
    for count in range(len(samples), -1, -1):
        for histogram in (True, False) if count <= 1 else (True,):
            yield _styled(replace(report, samples=samples[:count], notes=notes), whole, histogram)


def plain_text(report: SplitFacts) -> str:
    return _styled(report, whole=False).plain + (f"\n{printable(report.failure)}\n" if report.failure else "")


def html_page(reports: Iterable[SplitFacts], *, whole: bool = False, standalone: bool = True) -> str:
    loader = jinja2.PackageLoader("trl_ext", "report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.get_template("report.html", globals={"content": content, "thumbnail": thumbnail})
    return page.render(reports=reports, whole=whole, standalone=standalone)


def in_a_frame(page: str) -> str:
    """Show a whole page in a notebook. The frame keeps its styles from the notebook's."""
    return f'<iframe srcdoc="{escape(page)}" style="width: 100%; height: 32em; border: 0"></iframe>'


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each of our warnings in the block as a line of output, without a place in the source."""
    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message: Any, category: type[Warning], *where: Any, **options: Any) -> None:
            if issubclass(category, DataWarning):
                print(f"Warning: {printable(str(message))}", file=sys.stderr)
            else:
                show_other(message, category, *where, **options)

        warnings.showwarning = show
        warnings.simplefilter("default", DataWarning)
        yield

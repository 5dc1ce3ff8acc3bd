"""The page in a run's folder: the verdict, the curves, the answers and the data report."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import NamedTuple

from markupsafe import Markup

from trl_ext.core import Row
from trl_ext.evaluation.views import exchanges, figure_table, matrix_of, page, unrelated_parts
from trl_ext.replay import Drift
from trl_ext.report import Report, html_page

_COLOURS = ("#4a7fc1", "#d9730d", "#1f883d", "#7b2cbf", "#b3261e", "#0b7285", "#8a6d00", "#5c6673")
_NAMES = {"loss": "training", "eval_loss": "evaluation"}
_LEFT, _WIDTH, _BOTTOM, _HEIGHT = 50, 830, 224, 214

Series = dict[str, list[tuple[int, float]]]


class Curve(NamedTuple):
    name: str
    colour: str
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    curves: list[Curve]
    steps: list[tuple[float, str]]  # the ticks, each with its place
    losses: list[tuple[float, str]]


def run_page(
    subject: str,
    summary: list[str],
    logs: list[Row],
    judged: Row | None,
    suspects: list[Row],
    drift: Drift | None,
    setup: list[str],
    reports: Iterable[Report],
) -> str:
    return page(
        "Training run",
        subject=subject,
        summary=summary,
        unrelated=list(map(unrelated_parts, drift.examples if drift else ())),
        charts=list(_charts(logs)),
        table=judged and [["", "after training, with 95% confidence intervals"], *figure_table([judged])],
        matrix=judged and matrix_of(judged["confusion"], judged["classes"]),
        suspects=suspects,
        exchanges=list(exchanges([judged])) if judged else [],
        setup=setup,
        data=Markup(html_page(reports, standalone=False)),
    )


def _charts(logs: list[Row]) -> Iterator[Chart]:
    charts: dict[str, Series] = defaultdict(lambda: defaultdict(list))
    for entry in logs:
        for key, value in entry.items():
            kind, _, source = key.partition("/")
            if kind in _NAMES and math.isfinite(value):
                title = f"{_NAMES[kind].capitalize()} loss by source" if source else "Loss by step"
                charts[title][source or _NAMES[kind]].append((entry["step"], value))
    for title, series in sorted(charts.items(), key=lambda item: "source" in item[0]):
        yield _chart(title, series)


def _chart(title: str, series: Series) -> Chart:
    steps, losses = zip(*(point for points in series.values() for point in points), strict=True)
    across, up = _ticks(max(*steps, 5)), _ticks(max(*losses, 1e-6))
    last = max(*steps, 1)

    def x_of(step: float) -> float:
        return round(_LEFT + _WIDTH * step / last, 1)

    def y_of(loss: float) -> float:
        return round(_BOTTOM - _HEIGHT * loss / up[-1], 1)

    curves = [
        Curve(name, colour, [(x_of(step), y_of(loss)) for step, loss in points])
        for (name, points), colour in zip(sorted(series.items(), reverse=True), cycle(_COLOURS))
    ]
    shown = [(x_of(step), f"{step:,.0f}") for step in across if step <= last]
    return Chart(title, curves, shown, [(y_of(loss), f"{loss:g}") for loss in up])


def _ticks(top: float) -> list[float]:
    """Return round values from 0 to at least `top`.

    >>> _ticks(83)
    [0, 20, 40, 60, 80, 100]
    """
    unit = 10 ** math.floor(math.log10(top / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= top)
    return [gap * count for count in range(math.ceil(top / gap) + 1)]

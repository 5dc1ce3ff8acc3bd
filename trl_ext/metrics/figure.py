"""A figure over some rows, its confidence interval, and that of its difference between two models.

Each interval is a Bayesian bootstrap over the rows, with one made-up row added: the worst possible for the lower bound,
and the best for the upper. So 8 right of 8 doesn't look certain. For a share of independent answers that is the
Clopper-Pearson interval, and a difference's interval excludes 0 where McNemar's exact test rejects.
"""

from dataclasses import dataclass

import numpy as np

_TAIL = 0.025
_DRAWS, _LEAST_DRAWS, _MOST_WEIGHTS = 20_000, 500, 10_000_000
Interval = tuple[float, float]


@dataclass(frozen=True)
class Figure:
    """The mean, over its parts, of `sum(points) / sum(counts)`. Only macro F1 has several parts, one for each class."""

    points: np.ndarray  # for each row and each part
    counts: np.ndarray  # alike. A row that doesn't count has 0.
    worst: float = 0  # and best, of the points that one count can bring
    best: float = 1

    @property
    def value(self) -> float:
        return float((self.points.sum(0) / self.counts.sum(0)).mean())

    def interval(self) -> Interval:
        [(low, high)] = _draws([self])
        return _bounds(low, high, self.value)


def difference(one: Figure, other: Figure) -> tuple[float, Interval]:
    """Return `one` minus `other`, which are over the same rows."""
    (low, high), (others_low, others_high) = _draws([one, other])
    value = one.value - other.value
    return value, _bounds(low - others_high, high - others_low, value)


def _bounds(low: np.ndarray, high: np.ndarray, value: float) -> Interval:
    return min(float(np.quantile(low, _TAIL)), value), max(float(np.quantile(high, 1 - _TAIL)), value)


def _draws(figures: list[Figure]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each figure under the same random weights of the rows, with the worst row added and with the best."""
    table = np.hstack([part for figure in figures for part in (figure.points, figure.counts)])
    _, firsts, repeats = np.unique(table, axis=0, return_index=True, return_counts=True)
    random, count = np.random.default_rng(0), np.clip(_MOST_WEIGHTS // max(table[firsts].shape), _LEAST_DRAWS, _DRAWS)
    weights = random.standard_gamma(repeats, (count, len(repeats)))  # equal rows' exponential weights, added up
    made_up_weight = random.standard_exponential((count, 1))
    drawn = []
    for figure in figures:
        made_up = made_up_weight * figure.counts[figure.counts.any(1)].mean(0)
        points, counts = weights @ figure.points[firsts], weights @ figure.counts[firsts] + made_up
        low, high = (((points + end * made_up) / counts).mean(1) for end in (figure.worst, figure.best))
        drawn.append((low, high))
    return drawn

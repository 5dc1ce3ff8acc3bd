"""The `metric` option: a kind of answers, or the user's own function."""

import math
import pkgutil
import runpy
from collections.abc import Callable
from typing import NamedTuple, Self, cast

from trl_ext.core import AUTO
from trl_ext.errors import UsageError
from trl_ext.metrics.task import KINDS, Kind

MetricFunction = Callable[[str, str], float]
MetricOption = str | MetricFunction | None


class Metric(NamedTuple):
    kind: Kind | None = None  # None leaves it to be inferred
    function: MetricFunction | None = None

    @classmethod
    def of(cls, option: MetricOption) -> Self:
        if option in (None, AUTO):
            return cls()
        if option in KINDS:
            return cls(cast(Kind, option))
        metric = cls(function=option if callable(option) else _imported(option))
        if metric.name.endswith("loss"):  # transformers would take it for the loss, of which less is better
            raise UsageError(f"The metric's function is named {metric.name}, as the loss is. Rename it.")
        return metric

    @property
    def name(self) -> str:
        """Return the name under which the function's figure is reported."""
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "score"

    def score(self, prediction: str, reference: str, row: str) -> float:
        try:
            value = float(cast(MetricFunction, self.function)(prediction, reference))
        except Exception as error:
            raise UsageError(
                f"The metric {self.name} failed on {row}, with the prediction {prediction[:200]!r}: {error!r}. It must "
                "return a number for any prediction and reference."
            ) from error
        if not math.isfinite(value):
            raise UsageError(f"The metric {self.name} gave {value} for {row}. It must return a finite number.")
        return value


def name_of(option: MetricOption) -> str | None:
    """Return the option as text, for what is logged or stored."""
    if not callable(option):
        return option
    return f"{getattr(option, '__module__', '')}:{getattr(option, '__qualname__', type(option).__name__)}"


def require_metric(option: object) -> None:
    if not (callable(option) or option in (None, AUTO, *KINDS) or (isinstance(option, str) and ":" in option)):
        raise UsageError(
            f"metric={option!r} is not valid. Choose from {', '.join(map(repr, (AUTO, *KINDS)))}, or name your own "
            "function of the prediction and the reference, as in checks.py:is_right."
        )


def _imported(name: object) -> MetricFunction:
    require_metric(name)
    source, _, function = str(name).rpartition(":")
    try:
        found = runpy.run_path(source)[function] if source.endswith(".py") else pkgutil.resolve_name(str(name))
    except Exception as error:
        raise UsageError(f"metric={name!r} can't be imported: {error!r}. Write FILE.py:FUNCTION.") from error
    if not callable(found):
        raise UsageError(f"metric={name!r} is no function.")
    return found

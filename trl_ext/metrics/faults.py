"""Find the answers that break the form which all the others have."""

from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from typing import NamedTuple

from trl_ext.metrics.forms import class_key, json_value, unfenced
from trl_ext.metrics.task import Counts, Kind

_RARE = 1 / 4  # as often as the usual spelling. Two that are both common may be meant, as "US" and "us" are.


class Fault(NamedTuple):
    answer: str
    problem: str


def likely_typos(classes: Counts) -> Iterator[tuple[str, str]]:
    """Yield each class that comes once and is spelled nearly as a common one. It may be meant, as Iceland is.

    >>> list(likely_typos({"timetable": 14, "billing": 9, "timetabel": 1, "pets": 1}))
    [('timetabel', 'timetable')]
    """
    common = [name for name, count in classes.items() if count * _RARE >= 1]
    for name in (name for name, count in classes.items() if count == 1):
        yield from ((name, near) for near in get_close_matches(name, common, 1, 0.85))


def faults_among(answers: Counts, kind: Kind) -> Iterator[Fault]:
    """`answers` are as they are trained, with any spaces around them."""
    if kind == "classes":
        usual: dict[str, str] = {}
        for answer, count in Counter(answers).most_common():
            first = usual.setdefault(class_key(answer), answer)
            if count <= _RARE * answers[first]:
                yield Fault(answer, f"is a rare spelling of the class {first!r}, which {answers[first]:,} answers have")
    if kind == "json":
        for answer in answers:
            if (text := unfenced(answer.strip())).startswith(("{", "[")):
                try:
                    json_value(text)
                except ValueError as error:
                    yield Fault(answer, f"opens as JSON and doesn't parse ({error}), where nearly all others do")

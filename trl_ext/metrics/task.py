"""The kind of a run's answers, which is inferred once from its training rows."""

import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from trl_ext.metrics.forms import before_the_last_number, class_key, is_json

Kind = Literal["classes", "json", "tool_calls", "number", "text"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Counts = Mapping[str, int]  # how often each answer occurs

_NEARLY_ALL, _LEAST_SHARE_OF_CALLS = 0.9, 0.2
_USUAL_WORDS, _MOST_WORDS, _MOST_CHARACTERS = 4, 8, 64  # of a class
_LEAST_ANSWERS, _LEAST_ANSWERS_PER_CLASS = 12, 3
_MOST_SINGLE_ANSWERS, _MOST_SENTENCES = 0.05, 0.02  # as shares of all answers
_MOST_NUMBERED_CLASSES = 12  # as for ratings. More different numbers are results, and the next may be a new one.
_DESCRIPTIONS = {"json": "JSON", "tool_calls": "tool calls", "number": "text that ends in a number", "text": "text"}


@dataclass(frozen=True)
class Task:
    kind: Kind = "text"
    longest: int = 0  # of the training answers, in tokens
    classes: dict[str, int] = field(default_factory=dict)  # each with its count, the commonest first
    # The tokens that were trained for each class, through the stop token. Without them, classes are generated.
    branches: dict[str, list[int]] = field(default_factory=dict)

    @property
    def description(self) -> str:
        return f"{len(self.classes):,} classes" if self.kind == "classes" else _DESCRIPTIONS[self.kind]

    def for_others(self) -> "Task":
        """A rare class may be a stray cell of private data. Without all its branches, a model generates its classes."""
        common = {name: count for name, count in self.classes.items() if count >= _LEAST_ANSWERS_PER_CLASS}
        return self if common == self.classes else replace(self, classes=common, branches={})


def kind_of(answers: Counts, share_of_calls: float = 0) -> Kind:
    if share_of_calls >= _LEAST_SHARE_OF_CALLS:
        return "tool_calls"
    if _share(answers, is_json) >= _NEARLY_ALL:
        return "json"
    if are_classes(answers):
        return "classes"
    return "number" if _are_results(answers) else "text"


def is_a_label(answer: str) -> bool:
    """An FAQ's sentence is none, however short it is."""
    words = len(answer.split())
    is_a_sentence = (words > 1 and answer[-1] in ".?!") or (len(answer) > _USUAL_WORDS and answer[-1] in "。？！")
    return 0 < words <= _MOST_WORDS and len(answer) <= _MOST_CHARACTERS and not (is_a_sentence or is_json(answer))


def may_be_classes(sample: Counts) -> bool:
    """A sample can't show whether the answers repeat enough."""
    return _share(sample, is_a_label) >= _NEARLY_ALL


def classes_among(answers: Counts) -> dict[str, int]:
    """A sentence that comes once is a stray, and any other answer is a class."""
    return {name: count for name, count in Counter(answers).most_common() if name and (count > 1 or is_a_label(name))}


def are_classes(answers: Counts) -> bool:
    """The share of answers that come only once estimates how often a new prompt needs one that was never seen."""
    total, classes = sum(answers.values()), classes_among(answers)
    counts: Counter[str] = Counter()
    for name, count in classes.items():
        counts[class_key(name)] += count
    if total < _LEAST_ANSWERS or not 1 < len(counts) <= total / _LEAST_ANSWERS_PER_CLASS:
        return False
    return (
        may_be_classes(answers)
        and statistics.median(len(name.split()) for name in classes) <= _USUAL_WORDS
        and list(counts.values()).count(1) <= max(1, _MOST_SINGLE_ANSWERS * total)
        and total - counts.total() <= max(1, _MOST_SENTENCES * total)
        and not (len(counts) > _MOST_NUMBERED_CLASSES and _are_results(answers))
    )


def add_classes(answers: Counts, classes: Counts) -> bool:
    """Whether short answers leave a classifier one. A few rows can't show that they don't."""
    return sum(answers.values()) < _LEAST_ANSWERS or are_classes(Counter(answers) + Counter(classes))


def _are_results(answers: Counts) -> bool:
    """A result follows its working, or the same few words each time. The year of a date does neither."""
    leads, worked = Counter[str](), 0
    for answer, count in answers.items():
        if (lead := before_the_last_number(answer)) is None:
            continue
        if len(lead.split()) > _MOST_WORDS or "=" in lead or "\n" in lead:
            worked += count
        else:
            leads[lead.rstrip("$€£")] += count
    return worked + max(leads.values(), default=0) >= _NEARLY_ALL * (sum(answers.values()) or 1)


def _share(answers: Counts, has_form: Callable[[str], bool]) -> float:
    return sum(count for answer, count in answers.items() if has_form(answer)) / (sum(answers.values()) or 1)

"""What a stage did with a batch. The counts of stages and of batches add up to those of a split."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Any, Self

from trl_ext.errors import BadRow

ROWS_LISTED = 10
UNUSED_LISTED, FURTHER_UNUSED = 100, "further keys"

# Why a row had no token to train on. These count towards `max_masked_fraction`.
MASKED_CAUSES = {
    "answer_beyond_max_length": "the answer lies beyond max_length",
    "marker_not_found": "the response marker was not found",
    "no_assistant_turn": "there is no assistant turn",
    "zero_weights": "the row, or each turn to train, has weight 0",
    "labels_masked": "the labels are masked in the input",
    "masked_in_batch": "the collated batch has no label for it",
}
CAUSES = MASKED_CAUSES | {
    "empty": "there is no text to train on",  # nothing is lost, and a corpus of lines has many blank ones
    "bad_row": "the row is malformed",
    "undesirable": "it is marked as an undesirable answer",
    "switched_off": "one of its columns says not to train on it",
    "below_min_tokens": "shorter than min_tokens",
    "above_max_tokens": "longer than max_tokens",
    "overlong": "longer than max_length",
    "duplicate": "it repeats an earlier row",
    "over_share": "its source had reached its share",
}
# What happened to rows that were not dropped for it.
EVENTS = {
    "truncated": "truncated to max_length",
    "split": "split into fragments",
    "answer_cut_from_prompt": "split so that an answer is trained without all of its prompt",
    "split_between_turns": "split between exchanges",
    "unrolled": "unrolled into several examples, so that each answer follows the prompt that it has at inference",
    "cut_to_unroll": "cut between exchanges though they fit, to bound the cost of unrolling them",
    "not_unrolled": "not unrolled far beyond max_length, so the count of lost tokens lacks the reasoning there",
    "example_dropped": "kept only in part: one of their examples was filtered out or had nothing to train",
    "reasoning_not_rendered": "missing reasoning that the chat template left out",
    "prompt_differs": "trained on an answer that doesn't follow the prompt that it has at inference",
    "tools_not_rendered": "missing their tools, which the chat template does not render",
    "system_not_rendered": "trained wholly or in part without their system prompt, which the template leaves out",
    "text_not_rendered": "missing the text beside a tool call, which the chat template can't write in the call's turn",
    "calls_in_own_turns": "trained with adjacent calls as separate turns, as the chat template can't write them as one",
    "quotes_control_token": "quoting a control token in their content",
    "answer_without_marker": "kept with an answer untrained, as no response marker comes before it",
    "no_stop_token": "trained on a turn that ends without a stop token",
    "chosen_trained": "trained on the chosen answer of a preference pair",
    "reasoning_redacted": "trained without reasoning that the provider had redacted",
    "duplicate": "repeating an earlier row's tokens and labels",
    "other_answer": "giving an earlier row's prompt another answer",
    "also_in_train": "also in the training data",
}


@dataclass
class Tally:
    """A count of rows, with the first few of them."""

    count: int = 0
    rows: list[int] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # "file:line", where the rows came from a file
    detail: str = ""  # where the first bad row is and what is wrong with it, without its text
    problem: str = field(default="", compare=False, repr=False)  # the same with its text, so never saved
    template_fix: str = field(default="", compare=False, repr=False)  # if the template may be at fault for that row

    def __add__(self, other: "Tally") -> "Tally":
        # Rows that a file's reader skipped have no number, and come first.
        first, second = sorted((self, other), key=lambda tally: (not tally.count, tally.rows))
        rows, places = sorted(self.rows + other.rows), first.places + second.places
        return replace(first, count=self.count + other.count, rows=rows[:ROWS_LISTED], places=places[:ROWS_LISTED])

    def where(self) -> str:
        """List the first rows and their places in the files.

        >>> Tally(3, [0, 4], ["a.csv:2", "a.csv:7"]).where()
        'rows 0, 4, ... (a.csv:2, a.csv:7)'
        """
        places = ", ".join(self.places[:5])
        if not self.rows:
            return places
        rows = ", ".join(map(str, self.rows[:5])) + (", ..." if self.count > len(self.rows[:5]) else "")
        return f"{'rows' if self.count > 1 else 'row'} {rows}" + (f" ({places})" if places else "")


@dataclass
class SourceCounts:
    rows_in: int = 0
    rows_kept: int = 0
    rows_masked: int = 0
    tokens_per_pass: int = 0  # trained ones
    trained_tokens: int = 0  # in the mixture

    def __add__(self, other: "SourceCounts") -> "SourceCounts":
        return SourceCounts(*map(operator.add, astuple(self), astuple(other)))

    @property
    def passes(self) -> float:
        return self.trained_tokens / self.tokens_per_pass if self.tokens_per_pass else 0.0


def unused_name(place: str, key: str) -> str:
    """Describe an unused key, for the report.

    >>> unused_name("column", "notes"), unused_name("message", "thought"), unused_name("message", "part.lang")
    ("the column 'notes'", "'thought' in a message", "'lang' in a part")
    """
    if place == "message" and key.startswith(("part.", "call.")):
        place, _, key = key.partition(".")
    return f"the column {key[:100]!r}" if place == "column" else f"{key[:100]!r} in a {place}"


def add_unused(earlier: Mapping[str, int], later: Mapping[str, int]) -> dict[str, int]:
    """Add up counts of unused keys. Data may have as many names as rows, so only the first are counted separately."""
    total = dict(earlier)
    for name, count in later.items():
        name = name if name in total or len(total) < UNUSED_LISTED else FURTHER_UNUSED
        total[name] = total.get(name, 0) + count
    return total


def in_common(earlier: dict[str, Any] | None, later: dict[str, Any] | None) -> dict[str, Any] | None:
    if earlier is None or later is None:
        return later if earlier is None else earlier
    return {name: value for name, value in earlier.items() if value is not None and later.get(name) == value}


@dataclass
class Counts:
    """What happened to the rows and tokens of a batch or a split.

    `rows_in == rows_kept + rows_dropped` once a batch has passed all stages, and each dropped row has one cause.
    """

    loss_on: str = field(default="", metadata={"add": lambda earlier, later: earlier or later})
    engine: str = field(default="", metadata={"add": lambda earlier, later: later or earlier})
    rows_in: int = 0
    rows_kept: int = 0
    dropped: dict[str, Tally] = field(default_factory=dict)
    events: dict[str, Tally] = field(default_factory=dict)
    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0  # those that the loss sees
    tokens_lost: int = 0
    trained_tokens_lost: int = 0
    stop_tokens_lost: int = 0
    fragments_dropped: int = 0
    tokens_rendered: int = 0  # before fitting
    tokens_unrolled: int = 0  # of those, in the examples that unrolling added
    tokens_over_pack_length: int = 0  # in the examples that are too long for a pack, and so are one of their own
    images: int = 0  # in the examples, each as often as it stands there
    image_tokens: int = 0
    largest_image: int = field(default=0, metadata={"add": max})  # in tokens
    examples_with_images: int = 0
    stop_tokens: dict[str, int] = field(default_factory=dict)
    # Those that all chats were rendered with, or None before the first chat.
    chat_template_kwargs: dict[str, Any] | None = field(default=None, metadata={"add": in_common})
    lengths: dict[int, int] = field(default_factory=dict)  # before fitting to max_length
    length_to_reach_answers: int = field(default=0, metadata={"add": max})
    length_to_keep_answers: int = field(default=0, metadata={"add": max})
    lengths_to_reach: dict[int, int] = field(default_factory=dict)  # how many dropped rows each length would keep
    sources: dict[str, SourceCounts] = field(default_factory=dict)
    # How each column was read. Loading, which comes later in the sum, knows the names that the user gave them.
    columns: dict[str, str] = field(default_factory=dict, metadata={"add": operator.or_})
    unused: dict[str, int] = field(default_factory=dict, metadata={"add": add_unused})  # the rows that have each key
    notes: list[str] = field(default_factory=list, metadata={"add": lambda a, b: list(dict.fromkeys(a + b))})

    def __add__(self, other: "Counts") -> Self:
        rules = {spec.name: spec.metadata.get("add", _add) for spec in fields(Counts)}
        return replace(self, **{name: add(getattr(self, name), getattr(other, name)) for name, add in rules.items()})

    @property
    def rows_dropped(self) -> int:
        return sum(tally.count for tally in self.dropped.values())

    def share_of(self, source: str) -> float:
        return self.sources[source].trained_tokens / max(1, sum(each.trained_tokens for each in self.sources.values()))

    @property
    def rows_masked(self) -> int:
        return sum(tally.count for cause, tally in self.dropped.items() if cause in MASKED_CAUSES)


def _add(a: Any, b: Any) -> Any:
    return a | {key: a[key] + n if key in a else n for key, n in b.items()} if isinstance(a, dict) else a + b


def tallies(**rows_by_key: Iterable[int]) -> dict[str, Tally]:
    numbers = {key: sorted(set(map(int, rows))) for key, rows in rows_by_key.items()}
    return {key: Tally(len(rows), rows[:ROWS_LISTED]) for key, rows in numbers.items() if rows}


def bad_rows(problems: Mapping[int, BadRow]) -> dict[str, Tally]:
    if not problems:
        return {}
    rows = sorted(problems)
    first = problems[rows[0]]
    detail = f"row {rows[0]}: {first.redacted()}"
    return {"bad_row": Tally(len(rows), rows[:ROWS_LISTED], [], detail, str(first), first.template_fix)}

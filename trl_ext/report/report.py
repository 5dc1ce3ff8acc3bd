"""What happened to each row of a split, as plain data."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

REPORT_VERSION = 1
REPORT_FILE = "data_report.json"
ROWS_LISTED = 10

# Why a row had no token to train on. These count towards `max_masked_fraction`.
MASKED_CAUSES = {
    "answer_beyond_max_length": "the answer lies beyond max_length",
    "marker_not_found": "the response marker was not found",
    "no_assistant_turn": "there is no assistant turn",
    "zero_weights": "each turn to train has weight 0",
    "labels_masked": "the labels are masked in the input",
    "empty": "there is no text to train on",
    "masked_in_batch": "the collated batch has no label for it",
}
CAUSES = MASKED_CAUSES | {
    "bad_row": "the row is malformed",
    "below_min_tokens": "shorter than min_tokens",
    "above_max_tokens": "longer than max_tokens",
    "overlong": "longer than max_length",
}
# What happened to rows that were not dropped for it.
EVENTS = {
    "truncated": "truncated to max_length",
    "split": "split into fragments",
    "answer_cut_from_prompt": "split so that an answer is trained without all of its prompt",
    "split_between_turns": "split between exchanges",
    "unrolled": "unrolled into several examples to keep their reasoning",
    "example_dropped": "kept only in part: one of their examples was filtered out or had nothing to train",
    "reasoning_not_rendered": "missing reasoning that the chat template left out",
    "tools_not_rendered": "missing their tools, which the chat template does not render",
    "quotes_control_token": "quoting a control token in their content",
    "answer_without_marker": "kept with an answer untrained, as no response marker comes before it",
    "no_stop_token": "trained on a turn that ends without a stop token",
}


@dataclass
class Tally:
    """A count of rows, with the first few of them."""

    count: int = 0
    rows: list[int] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # "file:line", where the rows came from a file
    detail: str = ""

    def add(self, rows: Iterable[int]) -> None:
        numbers = [int(row) for row in rows]
        self.count += len(numbers)
        self.rows = sorted(self.rows + numbers)[:ROWS_LISTED]

    def where(self) -> str:
        """
        >>> Tally(3, [0, 4], ["a.csv:2", "a.csv:7"]).where()
        'rows 0, 4, ... (a.csv:2, a.csv:7)'
        """
        places = ", ".join(self.places[:5])
        if not self.rows:
            return places
        rows = ", ".join(map(str, self.rows[:5])) + (", ..." if self.count > len(self.rows[:5]) else "")
        return f"row{'s' * (self.count > 1)} {rows}" + (f" ({places})" if places else "")


@dataclass
class Sample:
    """One example as runs of text, each "trained", "masked" or "cut" (beyond max_length)."""

    row: int
    place: str
    remark: str
    runs: list[tuple[str, str]]


@dataclass
class Report:
    """`rows_in == rows_kept + rows_dropped`, and `dropped` gives each dropped row one cause."""

    split: str = "train"
    scope: str = "all"  # or "stream" (the rows read so far), or "sample"
    loss_on: str = ""
    engine: str = ""
    max_length: int | None = None
    rows_in: int = 0
    rows_kept: int = 0
    dropped: dict[str, Tally] = field(default_factory=dict)
    events: dict[str, Tally] = field(default_factory=dict)
    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    tokens_lost: int = 0
    trained_tokens_lost: int = 0
    stop_tokens_lost: int = 0
    fragments_dropped: int = 0
    stop_tokens: dict[str, int] = field(default_factory=dict)
    lengths: dict[int, int] = field(default_factory=dict)  # before fitting to max_length
    length_to_reach_answers: int = 0
    length_to_keep_answers: int = 0
    packing: str | None = None
    packs: int | None = None
    steps_per_epoch: int | None = None
    notes: list[str] = field(default_factory=list)
    failure: str | None = None
    # Never saved: `output_dir` may be pushed to the Hub, and samples hold the dataset's text.
    samples: list[Sample] = field(default_factory=list, compare=False, repr=False)

    def drop(self, cause: str, rows: Iterable[int], detail: str = "") -> None:
        _add(self.dropped, cause, rows, detail)

    def record(self, event: str, rows: Iterable[int]) -> None:
        _add(self.events, event, rows, "")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @property
    def rows_dropped(self) -> int:
        return sum(tally.count for tally in self.dropped.values())

    @property
    def rows_masked(self) -> int:
        return sum(tally.count for cause, tally in self.dropped.items() if cause in MASKED_CAUSES)

    @property
    def fill(self) -> float | None:
        return self.tokens / (self.packs * self.max_length) if self.packs and self.max_length else None

    @property
    def packs_lower_bound(self) -> int | None:
        return -(-self.tokens // self.max_length) if self.packs and self.max_length else None

    def length_keeping(self, percent: int) -> int:
        """The smallest `max_length` that keeps `percent` of the examples whole.

        >>> Report(lengths={10: 95, 50: 4, 900: 1}).length_keeping(99)
        50
        """
        missing = sum(self.lengths.values()) * percent
        for length, count in sorted(self.lengths.items()):
            missing -= count * 100
            if missing <= 0:
                return length
        return 0

    def to_dict(self) -> dict[str, Any]:
        stored = asdict(self)
        del stored["samples"]
        return stored | {
            "lengths": {str(length): count for length, count in sorted(self.lengths.items())},
            "rows_dropped": self.rows_dropped,
            "rows_masked": self.rows_masked,
            "fill": self.fill,
            "packs_lower_bound": self.packs_lower_bound,
            "max_length_to_keep": {str(percent): self.length_keeping(percent) for percent in (95, 99, 100)},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        report = cls(**{spec.name: stored[spec.name] for spec in fields(cls) if spec.name in stored})
        report.dropped = {cause: Tally(**tally) for cause, tally in stored["dropped"].items()}
        report.events = {event: Tally(**tally) for event, tally in stored["events"].items()}
        report.lengths = {int(length): count for length, count in stored["lengths"].items()}
        return report


def _add(tallies: dict[str, Tally], key: str, rows: Iterable[int], detail: str) -> None:
    if numbers := list(rows):
        tallies.setdefault(key, Tally(detail=detail)).add(numbers)


def report_document(reports: Mapping[str, Report]) -> dict[str, Any]:
    """The content of `data_report.json`."""
    return {"format_version": REPORT_VERSION, "splits": {name: report.to_dict() for name, report in reports.items()}}

"""What happened to each row of a split, as plain data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Self

from trl_ext.core import Json
from trl_ext.report.counts import Counts, SourceCounts, Tally

REPORT_VERSION = 1
REPORT_FILE = "data_report.json"


@dataclass
class Sample:
    """One example as runs of text, each "trained", "masked" or "cut" (beyond max_length).

    A run of the kind "weight" is no text of the example, but the weight of the run before it. One of the kind "image"
    stands for an image's tokens.
    """

    row: int
    place: str
    remark: str
    runs: list[tuple[str, str]]
    images: list[str] = field(default_factory=list)  # their files


@dataclass
class Report(Counts):
    """The counts of a split. It shows itself when printed, or as the result of a notebook cell."""

    split: str = "train"
    scope: str = "all"  # or "stream" (the rows read so far), or "sample"
    max_length: int | None = None  # if the user set one
    context: int | None = None  # the model's, which is the limit otherwise
    pack_length: int | None = None
    packing: str | None = None
    packs: int | None = None
    distinct_tokens: int | None = None  # in packs that share prefixes, which `pack_length` then bounds
    steps_per_epoch: int | None = None
    failure: str | None = None
    # Never saved: `output_dir` may be pushed to the Hub, and samples contain the dataset's text.
    samples: list[Sample] = field(default_factory=list, compare=False, repr=False)

    def note(self, text: str) -> None:
        self.notes = (self + Counts(notes=[text])).notes

    def __str__(self) -> str:
        from trl_ext.report.views import plain_text

        return plain_text(self)

    def _repr_html_(self) -> str:
        from trl_ext.report.views import html_page

        return html_page([self], standalone=False)

    @property
    def tokens_in_packs(self) -> int:
        """The tokens in packs, without those by which a long chat exceeds its pack."""
        return (self.distinct_tokens or self.tokens) - self.tokens_over_pack_length

    @property
    def unroll_multiple(self) -> float:
        """How many times as many tokens there are as without unrolling."""
        return self.tokens_rendered / (self.tokens_rendered - self.tokens_unrolled) if self.tokens_unrolled else 1.0

    @property
    def fill(self) -> float | None:
        return self.tokens_in_packs / (self.packs * self.pack_length) if self.packs and self.pack_length else None

    @property
    def packs_lower_bound(self) -> int | None:
        return -(-self.tokens_in_packs // self.pack_length) if self.packs and self.pack_length else None

    def length_keeping(self, percent: int) -> int:
        """Return the smallest `max_length` that keeps `percent` of the examples whole.

        >>> Report(lengths={10: 95, 50: 4, 900: 1}).length_keeping(99)
        50
        """
        missing = sum(self.lengths.values()) * percent
        for length, count in sorted(self.lengths.items()):
            missing -= count * 100
            if missing <= 0:
                return length
        return 0

    def to_dict(self) -> dict[str, Json]:
        stored = asdict(self, dict_factory=lambda items: {k: v for k, v in items if k not in ("samples", "problem")})
        return stored | {
            "lengths": {str(length): count for length, count in sorted(self.lengths.items())},
            "lengths_to_reach": {str(length): count for length, count in sorted(self.lengths_to_reach.items())},
            "sources": {
                name: asdict(source) | {"share": self.share_of(name), "passes": source.passes}
                for name, source in self.sources.items()
            },
            "rows_dropped": self.rows_dropped,
            "rows_masked": self.rows_masked,
            "unroll_multiple": self.unroll_multiple,
            "fill": self.fill,
            "packs_lower_bound": self.packs_lower_bound,
            "max_length_to_keep": {str(percent): self.length_keeping(percent) for percent in (95, 99, 100)},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Json]) -> Self:
        report = cls(**{spec.name: stored[spec.name] for spec in fields(cls) if spec.name in stored})
        report.pack_length = stored.get("pack_length", report.max_length)
        report.dropped = {cause: Tally(**tally) for cause, tally in stored["dropped"].items()}
        report.events = {event: Tally(**tally) for event, tally in stored["events"].items()}
        report.lengths = {int(length): count for length, count in stored["lengths"].items()}
        report.lengths_to_reach = {int(length): count for length, count in report.lengths_to_reach.items()}
        names = [spec.name for spec in fields(SourceCounts)]
        report.sources = {
            name: SourceCounts(*(source[key] for key in names)) for name, source in stored.get("sources", {}).items()
        }
        return report


def report_document(reports: Mapping[str, Report]) -> dict[str, Json]:
    """Return the content of `data_report.json`."""
    return {"format_version": REPORT_VERSION, "splits": {name: report.to_dict() for name, report in reports.items()}}

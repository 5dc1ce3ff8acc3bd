"""A split's report: its facts, which show themselves and are saved in `data_report.json`."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Self

from trl_ext.core import Json, Row
from trl_ext.report.counts import SourceCounts, Tally
from trl_ext.report.facts import SplitFacts
from trl_ext.report.views import html_page, plain_text

REPORT_VERSION = 1
REPORT_FILE = "data_report.json"


class Report(SplitFacts):
    """It shows itself when printed, or as the result of a notebook cell."""

    def __str__(self) -> str:
        return plain_text(self)

    def _repr_html_(self) -> str:
        return html_page([self], standalone=False)

    def to_dict(self) -> dict[str, Json]:
        stored = asdict(self, dict_factory=_saved)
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


def _saved(items: list[tuple[str, Json]]) -> Row:
    """Leave out the fields that quote the data, and a template's fix where there is none."""
    kept = {name: value for name, value in items if name not in ("samples", "problem")}
    if not kept.get("template_fix"):
        kept.pop("template_fix", None)
    return kept


def report_document(reports: Mapping[str, Report]) -> dict[str, Json]:
    """Return the content of `data_report.json`."""
    return {"format_version": REPORT_VERSION, "splits": {name: report.to_dict() for name, report in reports.items()}}

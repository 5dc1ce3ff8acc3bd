"""Count what happened to the rows, decide whether the run may go on, and show the result."""

from trl_ext.report.content import facts, headline, one_line, printable
from trl_ext.report.counts import (
    CAUSES,
    EVENTS,
    MASKED_CAUSES,
    Counts,
    SourceCounts,
    Tally,
    add_unused,
    bad_rows,
    tallies,
    unused_name,
)
from trl_ext.report.guard import alarms, enforce, refusal, template_hint, warn_of_losses
from trl_ext.report.report import REPORT_FILE, REPORT_VERSION, Report, Sample, report_document
from trl_ext.report.views import html_page, print_report

"""Count what happened to the rows, decide whether the run may go on, and show the result."""

from trl_ext.report.content import (
    BRACKETS,
    fact_lines,
    headline,
    one_line,
    printable,
    sample_title,
    shortened,
    visible_runs,
)
from trl_ext.report.counts import (
    CAUSES,
    EVENTS,
    MASKED_CAUSES,
    Counts,
    SourceCounts,
    Tally,
    add_unused,
    bad_rows,
    in_common,
    tallies,
    unused_name,
)
from trl_ext.report.facts import Sample
from trl_ext.report.guard import alarms, enforce, refusal, warn_of_losses
from trl_ext.report.report import REPORT_FILE, REPORT_VERSION, Report, report_document
from trl_ext.report.views import html_page, in_a_frame, plain_warnings, print_report

"""Counts that add up, the verdict on them, and their views."""

from trl_ext.report.content import facts, headline, printable
from trl_ext.report.guard import enforce, warn_of_losses
from trl_ext.report.page import html_page
from trl_ext.report.report import (
    CAUSES,
    EVENTS,
    REPORT_FILE,
    REPORT_VERSION,
    ROWS_LISTED,
    Report,
    Sample,
    Tally,
    report_document,
)
from trl_ext.report.terminal import print_report
from trl_ext.report.viewable import ViewableReport

"""The report in a terminal, a notebook and a page."""

from trl_ext.report.page import html_fragment
from trl_ext.report.report import Report
from trl_ext.report.terminal import plain_text


class ViewableReport(Report):
    """A report that shows itself when printed, or as the result of a notebook cell."""

    def __str__(self) -> str:
        return plain_text(self)

    def _repr_html_(self) -> str:
        return html_fragment([self])

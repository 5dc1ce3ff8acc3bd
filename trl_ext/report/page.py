"""The report as HTML, with no script and nothing to fetch."""

from collections.abc import Iterable
from functools import cache

import jinja2

from trl_ext.report import content
from trl_ext.report.report import Report


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("trl_ext", "report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("report.html", globals={"content": content})


def html_fragment(reports: Iterable[Report]) -> str:
    return _template().render(reports=reports, whole=False, standalone=False)


def html_page(reports: Iterable[Report], *, whole: bool = False) -> str:
    return _template().render(reports=reports, whole=whole, standalone=True)

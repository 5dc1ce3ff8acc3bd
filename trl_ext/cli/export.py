"""`trl-ext export`."""

import shlex

from trl_ext.cli.flags import PASSED, own_parser
from trl_ext.errors import usage_errors
from trl_ext.exporting import export
from trl_ext.report import printable


def run(arguments: list[str]) -> int:
    asked = own_parser("export").parse_args(arguments)
    with usage_errors():
        outcome = export(**vars(asked))
    checking = shlex.join(["trl-ext", "evaluate", asked.run, "--server", "URL"])
    print(printable(f"{outcome}\nOnce it is served, check it: {checking}"))
    return PASSED

"""`trl-ext predict`."""

from trl_ext.cli.flags import PASSED, own_parser
from trl_ext.cli.parsing import template
from trl_ext.errors import usage_errors
from trl_ext.evaluation import predict
from trl_ext.report import printable


def run(arguments: list[str]) -> int:
    asked = own_parser("predict").parse_args(arguments)
    asked.prompt = asked.prompt and template(asked.prompt)
    with usage_errors():
        print(printable(f"Wrote {predict(**vars(asked))}."))
    return PASSED

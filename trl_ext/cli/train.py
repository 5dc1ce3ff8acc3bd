"""`trl-ext train`."""

from trl_ext.cli.flags import PASSED
from trl_ext.cli.parsing import parse
from trl_ext.planning import train_request


def run(arguments: list[str]) -> int:
    train_request(parse("train", arguments)[0])
    return PASSED

"""`trl-ext evaluate`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from trl_ext.cli.flags import FAILED, PASSED
from trl_ext.cli.parsing import parse
from trl_ext.core import write_text
from trl_ext.errors import usage_errors
from trl_ext.planning import evaluate_request

_PASSED_ON = ("samples", "suspects", "max_new_tokens", "server", "server_model", "server_timeout")


def run(arguments: list[str]) -> int:
    with redirect_stdout(sys.stderr):
        request, asked = parse("evaluate", arguments)
        compare = [True] if asked.compare == [] else asked.compare or []  # the flag alone means the base
        result = evaluate_request(request, compare=compare, **{name: getattr(asked, name) for name in _PASSED_ON})
    if asked.html:
        with usage_errors(f"Can't write --html {asked.html}: "):
            write_text(Path(asked.html), result.to_html())
    print(json.dumps(result.to_dict(), indent=2) if asked.json else result)
    return FAILED if result.server and not result.server.passes else PASSED

"""The `trl-ext` command. Nothing heavy is imported until a command runs."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from trl_ext.cli.flags import answer_at_once
from trl_ext.cli.status import COMMANDS, DATA_FAILURE, USAGE_ERROR, UsageError
from trl_ext.errors import DataError, DataWarning, Interrupted, ModelError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="trl-ext",
        description="Supervised fine-tuning on TRL. Start with `trl-ext train MODEL DATA`.",
        epilog="Exit status: 0 passed, 1 the data or model failed, 2 usage error. See `trl-ext COMMAND --help`.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command

    try:
        answer_at_once(command, arguments[1:])
    except UsageError as error:
        print("Error:", *(ascii(line)[1:-1] for line in str(error).split("\n")), file=sys.stderr)
        return USAGE_ERROR

    from trl_ext.report import printable

    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message: Any, category: type[Warning], *where: Any, **options: Any) -> None:
            if issubclass(category, DataWarning):
                print(f"Warning: {printable(str(message))}", file=sys.stderr)
            else:
                show_other(message, category, *where, **options)

        warnings.showwarning = show
        warnings.simplefilter("default", DataWarning)  # they are part of what the command says
        try:
            return import_module(f"trl_ext.cli.{command}").run(arguments[1:])
        except Interrupted as stopped:
            print(f"{printable(str(stopped))} The same command does that.", file=sys.stderr)
            return 128 + stopped.signal
        except (DataError, ModelError, UsageError, OSError) as error:
            label = "Error" if isinstance(error, UsageError | OSError) else type(error).__name__
            print(f"{label}: {printable(str(error))}", file=sys.stderr)
            for note in getattr(error, "__notes__", ()):
                print(printable(note), file=sys.stderr)
            return USAGE_ERROR if isinstance(error, UsageError) else DATA_FAILURE

"""The `trl-ext` command. Nothing heavy is imported until a command runs."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from trl_ext.cli.flags import COMMANDS, FAILED, USAGE_ERROR, answer_at_once
from trl_ext.errors import (
    DataError,
    IncompatibleLibrary,
    Interrupted,
    MaskedDataError,
    ModelError,
    UsageError,
    library_imports,
)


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
        with library_imports():
            run = import_module(f"trl_ext.cli.{command}").run
    except (UsageError, IncompatibleLibrary) as error:
        print("Error:", *(ascii(line)[1:-1] for line in str(error).split("\n")), file=sys.stderr)
        return USAGE_ERROR if isinstance(error, UsageError) else FAILED

    from trl_ext.report import plain_warnings, printable
    from trl_ext.training import surviving_closed_output

    with plain_warnings():
        try:
            return run(arguments[1:])
        except KeyboardInterrupt as stopped:
            with surviving_closed_output():
                print(printable(str(stopped) or "Stopped by SIGINT."), file=sys.stderr)
            return 128 + (stopped.signal if isinstance(stopped, Interrupted) else signal.SIGINT)
        except (DataError, ModelError, UsageError, IncompatibleLibrary, OSError) as error:
            public = (kind.__name__ for kind in (MaskedDataError, DataError, ModelError) if isinstance(error, kind))
            label = next(public, "Error")
            print(printable("\n".join([f"{label}: {error}", *getattr(error, "__notes__", ())])), file=sys.stderr)
            return USAGE_ERROR if isinstance(error, UsageError) else FAILED

"""Flags and a YAML file to a `Request`."""

import argparse
import codecs
import os
import re
from pathlib import Path

import yaml

from trl_ext.cli.flags import own_parser
from trl_ext.core import Row
from trl_ext.errors import UsageError
from trl_ext.option_names import refuse_unknown
from trl_ext.planning import Request, as_typed, option_parser
from trl_ext.runs import RECIPE_FILE, Run

_NAMES = ("model_name_or_path", "dataset_name")
_MARKERS = ("response_template", "instruction_template")
_TEMPLATES = ("prompt", "answer", "system", "reasoning")


def parse(command: str, arguments: list[str]) -> tuple[Request, argparse.Namespace]:
    """Return the request, and the flags of this command alone."""
    usage = "%(prog)s [--config FILE] [options]"
    parser, actions = option_parser(prog=f"trl-ext {command}", usage=usage)
    if "--help-all" in arguments:
        parser.print_help()
        raise SystemExit(0)
    asked, flags = own_parser(command).parse_known_args(arguments)
    if len(compared := getattr(asked, "compare", None) or []) > 1 and Path(compared[-1]).is_file():
        flags.append(asked.compare.pop())  # no model is a file, so that is DATA
    recipe_file = Path(asked.config) if asked.config else None
    recipe = _read_recipe(recipe_file, actions) if recipe_file else {}

    for name in _MARKERS:  # YAML has done its own unescaping
        actions[name].type = _marker
    for name in _TEMPLATES:
        actions[name].type = template
    # argparse leaves a name alone if the namespace has it, so only the flags that are there replace the mark.
    namespace, stray = parser.parse_known_args(flags, argparse.Namespace(**dict.fromkeys(actions, ...)))
    refuse_unknown([flag for flag in stray if flag.startswith("-")], [*actions, *vars(asked)], "option")
    flagged = {name: value for name, value in vars(namespace).items() if value is not ...}
    named = _positional(command, stray, flagged)
    given = recipe | flagged | named
    if not given.get("model_name_or_path"):
        form = "RUN" if command == "evaluate" else "MODEL DATA"
        short = "" if command == "prepare" else f"as in `trl-ext {command} {form}`, or "
        raise UsageError(f"Name the model {short}with --model_name_or_path, or in the file given as --config.")
    return Request(given, chooses=bool(named) and command != "evaluate", recipe_file=recipe_file), asked


def _positional(command: str, words: list[str], flagged: Row) -> Row:
    """Return the options that the words without a flag stand for."""
    if not words:
        return {}
    first, is_recipe = words[0], words[0].endswith((".yaml", ".yml"))
    named = dict(zip(_NAMES, words, strict=False))
    counts = {"check": (2,), "train": (2,), "evaluate": (1, 2)}.get(command, ())
    if command in ("check", "train") and len(words) == 1 and not (is_recipe or flagged.keys() & _NAMES):
        raise UsageError(f"{first} needs a second argument: `trl-ext {command} MODEL DATA`.")
    if is_recipe or len(words) not in counts or flagged.keys() & named.keys():
        flag = "--model_name_or_path" if Run(first).has_model or not Path(first).exists() else "--dataset_name"
        short = f" Or write `trl-ext {command} MODEL DATA`, with a glob in quotes." if counts else ""
        raise UsageError(
            f"{first} stands without an option. Did you mean {'--config' if is_recipe else flag} {first}?{short}"
        )
    return named


def _marker(text: str) -> str:
    r"""A shell passes \n as two characters, and the user means a newline."""
    return codecs.decode(text.encode("latin-1", "backslashreplace"), "unicode_escape")


def template(text: str) -> str:
    r"""Only \n is a newline, and \\ a backslash, so that \boxed{{}} stays as it is."""
    return re.sub(r"\\([n\\])", lambda found: "\n" if found[1] == "n" else "\\", text)


def _read_recipe(path: Path, actions: dict[str, argparse.Action]) -> Row:
    """Return the file's options, and put its `env` into the environment."""
    try:
        recipe = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Can't read --config {path}: {error}") from error
    if not isinstance(recipe, dict) or not isinstance(recipe.get("env", {}), dict):
        raise UsageError(f"{path} must hold `option: value` lines, and `env`, if it is there, `NAME: value` lines.")
    os.environ.update({name: str(value) for name, value in recipe.pop("env", {}).items()})
    refuse_unknown([str(key) for key in recipe if key not in actions], actions, f"key in {path}")
    if path.name == RECIPE_FILE:
        recipe = {name: value for name, value in Run(path.parent).recipe_from_here.items() if name != "env"}
    return as_typed(recipe, actions, f"{path}: ")

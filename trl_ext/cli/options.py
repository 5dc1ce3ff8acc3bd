"""Flags and YAML to TRL's dataclasses and ours."""

import argparse
import codecs
import copy
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, TrlParser

from trl_ext.cli.flags import own_parser, refuse_unknown
from trl_ext.cli.status import UsageError, usage_errors
from trl_ext.config import SFTConfig
from trl_ext.core import AUTO, FIRST_DEFAULTS, Json, Row, Settings
from trl_ext.errors import require_positive
from trl_ext.load import is_prepared
from trl_ext.model import RECIPE_FILE, is_adapter
from trl_ext.train import configured_checkpoint, stored_options

_NO_HARDWARE = {
    "use_cpu": True,
    "report_to": "none",
    **dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "torch_compile"), False),
    **dict.fromkeys(("tf32", "deepspeed", "fsdp", "fsdp_config", "parallelism_config", "ddp_backend"), None),
}
_MARKERS = ("response_template", "instruction_template")


@dataclass
class RunArguments:
    dataset_columns: str | None = field(
        default=None, metadata={"help": "Renames columns: Query=question,Reply=answer, or a mapping in YAML or JSON."}
    )
    dataset_encoding: str | None = field(
        default=None, metadata={"help": "The encoding of text files, if not guessed rightly."}
    )
    eval_dataset_name: str | None = field(default=None, metadata={"help": "A file, folder or Hub name to evaluate on."})
    num_processes: int | None = field(
        default=None, metadata={"help": "Processes to train with, or for `check` to count steps for. Unset, one a GPU."}
    )

    def __post_init__(self) -> None:
        if self.num_processes is not None:
            require_positive("num_processes", self.num_processes)

    def column_mapping(self) -> dict[str, str]:
        value: Json = self.dataset_columns or {}
        try:
            if isinstance(value, str):
                value = json.loads(value) if value.startswith("{") else [pair.split("=") for pair in value.split(",")]
            return {str(old): new.strip() for old, new in dict(value).items()}
        except (ValueError, TypeError, AttributeError):
            raise UsageError(
                f"dataset_columns={self.dataset_columns!r} is not valid. Write Query=question,Reply=answer."
            ) from None


@dataclass
class _ConfigWithoutHardware(SFTConfig):
    """A recipe for a GPU cluster must be usable on a laptop by the commands that load no model."""

    def __post_init__(self) -> None:
        for name, value in _NO_HARDWARE.items():
            setattr(self, name, value)
        super().__post_init__()


@dataclass
class _ConfigOnOneDevice(SFTConfig):
    def __post_init__(self) -> None:
        kept = ("use_cpu", "bf16", "fp16") if torch.cuda.is_available() else ()
        self.__dict__.update({name: value for name, value in _NO_HARDWARE.items() if name not in kept})
        super().__post_init__()


class Options(NamedTuple):
    script: ScriptArguments
    config: SFTConfig
    model: ModelConfig
    mixture: DatasetMixtureConfig
    run: RunArguments
    command: argparse.Namespace  # the flags of this command alone
    chosen: Row  # each option that has another value than its default, and each that was chosen for the user
    given: frozenset[str]  # the options that the user set, whatever their values
    is_short: bool  # the form `COMMAND MODEL DATA`, which leaves the other options to us


def parse(
    command: str,
    arguments: list[str],
    before_building: Callable[[Row], None] = lambda chosen: None,
    choices: Row | None = None,
    *,
    is_draft: bool = False,
) -> Options:
    """Read the flags and the YAML file, and take `choices` for what neither sets.

    `before_building` gets the chosen values before any device is touched. In a draft, choices are still to come.
    """
    config_class = {"train": SFTConfig, "evaluate": _ConfigOnOneDevice}.get(command, _ConfigWithoutHardware)
    kinds = (ScriptArguments, config_class, ModelConfig, DatasetMixtureConfig, RunArguments)
    parser = TrlParser(kinds, prog=f"trl-ext {command}", usage="%(prog)s [--config FILE] [options]", allow_abbrev=False)
    actions = {action.dest: action for action in reversed(parser._actions)}
    defaults = {name: _parsed_default(action) for name, action in actions.items()}
    if "--help-all" in arguments:
        parser.print_help()
        raise SystemExit(0)
    for name in _MARKERS:
        actions[name].type = _marker
    actions["max_length"].type = length
    asked, flags = own_parser(command).parse_known_args(arguments)
    recipe = _read_recipe(Path(asked.config)) if asked.config else {}
    os.environ.update({name: str(value) for name, value in recipe.pop("env", {}).items()})

    refuse_unknown([str(key) for key in recipe if key not in actions], actions, f"key in {asked.config}")
    for name in _MARKERS:  # argparse sends a default through `type` too, and YAML has done its own unescaping
        if isinstance(recipe.get(name), str):
            recipe[name] = recipe[name].replace("\\", "\\\\")
    flagged, stray = parser.parse_known_args(flags, argparse.Namespace(**dict.fromkeys(actions, ...)))
    refuse_unknown([flag for flag in stray if flag.startswith("-")], actions, "option")
    by_flag = {name for name, value in vars(flagged).items() if value is not ...}
    named = _positional(command, stray, by_flag)
    is_short, given = bool(named) and command != "evaluate", frozenset({*recipe, *by_flag, *named})
    choices = {name: value for name, value in (choices or {}).items() if name not in given}
    if is_short and "output_dir" not in given:
        choices["output_dir"] = _folder_for(*stray)
    parser.set_defaults_with_config(**choices | recipe | named)
    values = vars(parser.parse_known_args(flags)[0])
    spelled_out = {*choices, *given & {"learning_rate"}}  # its default depends on the method
    chosen = copy.deepcopy({name: v for name, v in values.items() if v != defaults.get(name) or name in spelled_out})
    before_building(chosen)
    values["eval_fraction"] = values["eval_fraction"] or None  # a flag can't say None
    values["load_best_model_at_end"] &= not (is_short and is_draft)  # it is checked against options that are still open
    try:
        with usage_errors():
            script, config, model, mixture, run = (_built(kind, values) for kind in kinds)
    except TypeError as error:  # YAML can put any value under any key
        raise UsageError(f"An option has a value of the wrong kind: {error}") from error
    options = Options(script, config, model, mixture, run, asked, chosen, given, is_short)
    if not options.model.model_name_or_path:
        form = "RUN" if command == "evaluate" else "MODEL DATA"
        short = "" if command == "prepare" else f"as in `trl-ext {command} {form}`, or "
        raise UsageError(f"Name the model {short}with --model_name_or_path, or in the file given as --config.")
    if not options.script.dataset_name and not options.mixture.datasets and command != "evaluate":
        raise UsageError("Name the data with --dataset_name, or list `datasets` in the file given as --config.")
    is_saved = asked.config and Path(asked.config).name == RECIPE_FILE
    lora = sorted(name for name in chosen if name.startswith("lora_") or name in ("use_dora", "use_rslora"))
    is_open = is_short and "use_peft" not in given
    if lora and not (
        model.use_peft or is_open or is_saved or command == "evaluate" or is_adapter(model.model_name_or_path)
    ):
        raise UsageError(f"{', '.join(lora)}: these are for LoRA. Set use_peft, or remove them to train all weights.")
    if options.config.eval_fraction and options.run.eval_dataset_name:
        raise UsageError("eval_fraction and eval_dataset_name both choose the evaluation rows. Set only one.")
    _inherit(options, command, recipe if is_saved else None)
    template = options.config.chat_template_path
    if template and not Path(template).exists() and (template.endswith((".jinja", ".j2")) or template[0] in "./~"):
        raise UsageError(f"chat_template_path: {template} does not exist. The working directory is {Path.cwd()}.")
    return options


def _positional(command: str, words: list[str], by_flag: set[str]) -> Row:
    """Return the options that the words without a flag stand for."""
    if not words:
        return {}
    is_recipe = words[0].endswith((".yaml", ".yml"))
    named = dict(zip(("model_name_or_path", "dataset_name"), words, strict=False))
    counts = {"check": (2,), "train": (2,), "evaluate": (1, 2)}.get(command, ())
    if is_recipe or len(words) not in counts or by_flag & named.keys():
        is_model = is_adapter(words[0]) or Path(words[0], "config.json").is_file() or not Path(words[0]).exists()
        flag = "--config" if is_recipe else "--model_name_or_path" if is_model else "--dataset_name"
        short = f" Or write `trl-ext {command} MODEL DATA`, with a glob in quotes." if counts else ""
        raise UsageError(f"{words[0]} stands without an option. Did you mean {flag} {words[0]}?{short}")
    if Path(words[0]).is_file():
        raise UsageError(f"{words[0]} is a file, and the model comes first: `trl-ext {command} MODEL DATA`.")
    return named


def _folder_for(model: str, data: str) -> str:
    names = (
        Path(model).resolve().name,
        Path(data).name.partition(".")[0].strip("*?") or Path(data).resolve().parent.name,
    )
    return str(Path("outputs", re.sub(r"[^\w.-]+", "_", "-".join(names))))


def _parsed_default(action: argparse.Action) -> object:
    """Return the default as argparse would, which sends one that is text through the action's type."""
    return action.type(action.default) if isinstance(action.default, str) and callable(action.type) else action.default


def _built(kind: type, values: Row) -> Any:
    return kind(**{spec.name: values[spec.name] for spec in fields(kind) if spec.init and spec.name in values})


def _inherit(options: Options, command: str, saved_recipe: Row | None) -> None:
    """Give unset options the values of the run that is resumed, evaluated or repeated."""
    if command == "evaluate":  # perhaps on other data, so only what decides how that is read and held out
        stored = stored_options(Path(options.model.model_name_or_path))
        stored = {name: value for name, value in stored.items() if name in FIRST_DEFAULTS}
    else:
        stored = stored_options(checkpoint) if (checkpoint := configured_checkpoint(options.config)) else {}
    # A run's recipe spells these out, unless it is older than their defaults. A prepared folder has its own values.
    if saved_recipe is not None and not is_prepared(Path(options.script.dataset_name or "")):
        stored = {name: value for name, value in FIRST_DEFAULTS.items() if name not in saved_recipe} | stored
    if saved_recipe is not None and "learning_rate" not in options.given:  # from before adapters had their own rate
        options.config.learning_rate = options.chosen["learning_rate"] = float(options.config.learning_rate)
    inherited = Settings.from_args(options.config).inherited(stored)
    for name, value in inherited.items():
        setattr(options.config, name, value)
    options.chosen.update(inherited)


def length(text: str) -> int | str:
    return AUTO if text == AUTO else int(text)


def _marker(text: str) -> str:
    r"""A shell passes \n as two characters, and the user means a newline."""
    return codecs.decode(text.encode("latin-1", "backslashreplace"), "unicode_escape")


def _read_recipe(path: Path) -> Row:
    try:
        recipe = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Can't read --config {path}: {error}") from error
    if not isinstance(recipe, dict) or not isinstance(recipe.get("env", {}), dict):
        raise UsageError(f"{path} must hold `option: value` lines, and `env`, if it is there, `NAME: value` lines.")
    # YAML reads a bare `no` as false.
    return {key: "no" if str(key).endswith("_strategy") and value is False else value for key, value in recipe.items()}

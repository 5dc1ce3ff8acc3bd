"""Flags and YAML to TRL's dataclasses and ours."""

import argparse
import codecs
import copy
import difflib
import json
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, TrlParser

from trl_ext.cli.status import COMMANDS, UsageError, usage_errors
from trl_ext.config import SFTConfig
from trl_ext.core import AUTO, FIRST_DEFAULTS, Json, Row, Settings
from trl_ext.errors import require_positive
from trl_ext.load import is_prepared
from trl_ext.model import RECIPE_FILE, is_adapter
from trl_ext.train import configured_checkpoint, stored_options

# TRL's options that nearly every run sets. The short help lists these beside ours.
_COMMON = {
    "model_name_or_path": "The model: a Hub name or a folder.",
    "dataset_name": "A file, folder, glob, prepared folder or Hub name.",
    "output_dir": "Where the result is written.",
    "packing": "Put several examples in each row.",
}
_COMMON_IN_TRAINING = {
    "learning_rate": "The peak learning rate.",
    "num_train_epochs": "Passes over the data.",
    "per_device_train_batch_size": "Rows (packs, when packing) per step on each device.",
    "use_peft": "Train a LoRA adapter instead of all weights.",
    "resume_from_checkpoint": "A checkpoint folder, or true for the last complete one.",
}
_NO_HARDWARE = {
    "use_cpu": True,
    "report_to": "none",
    **dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "torch_compile"), False),
    **dict.fromkeys(("tf32", "deepspeed", "fsdp", "fsdp_config", "parallelism_config", "ddp_backend"), None),
}
# What ms-swift, axolotl and unsloth call our options.
_PEERS_NAMES = {
    **dict.fromkeys(("loss_scale", "train_on_inputs", "train_on_responses_only"), "assistant_only_loss"),
    **dict.fromkeys(("sequence_len", "max_seq_length"), "max_length"),
    **dict.fromkeys(("truncation_strategy", "excess_length_strategy"), "overlong_strategy"),
    **dict.fromkeys(("columns", "field_messages"), "dataset_columns"),
    **dict.fromkeys(("split_dataset_ratio", "val_set_size"), "eval_fraction"),
    **dict.fromkeys(("model", "base_model"), "model_name_or_path"),
    **dict.fromkeys(("val_dataset", "test_datasets"), "eval_dataset_name"),
    "roles_to_train": "train_on_turns",
    "message_field_training": "`weight` on a message",
    "train_on_eos": "assistant_only_loss, which always trains the stop token",
    "instruction_part": "instruction_template",
    "response_part": "response_template",
    "min_sample_len": "min_tokens",
    "sample_packing": "packing",
    "sample_packing_sequentially": "packing_strategy: sequential",
    "dataset_prepared_path": "`trl-ext prepare`",
    "lora_rank": "lora_r",
    "micro_batch_size": "per_device_train_batch_size",
    "num_epochs": "num_train_epochs",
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
    chosen: Row  # each option that the file or a flag gave another value than its default


def parse(
    command: str,
    arguments: list[str],
    command_flags: dict[str, dict[str, Any]] | None = None,
    before_building: Callable[[Row], None] = lambda chosen: None,
) -> Options:
    """Read the flags and the YAML file. `before_building` gets the chosen values before any device is touched."""
    config_class = {"train": SFTConfig, "evaluate": _ConfigOnOneDevice}.get(command, _ConfigWithoutHardware)
    kinds = (ScriptArguments, config_class, ModelConfig, DatasetMixtureConfig, RunArguments)
    parser = TrlParser(kinds, prog=f"trl-ext {command}", usage="%(prog)s [--config FILE] [options]", allow_abbrev=False)
    actions = {action.dest: action for action in reversed(parser._actions)}
    defaults = {name: _parsed_default(action) for name, action in actions.items()}
    front = _front_parser(command, command_flags or {})
    if "--help-all" in arguments or "--help" in arguments or "-h" in arguments:
        (parser if "--help-all" in arguments else _with_main_options(front, command, actions)).print_help()
        raise SystemExit(0)
    for name in _MARKERS:
        actions[name].type = _marker
    actions["max_length"].type = length
    asked, flags = front.parse_known_args(arguments)
    recipe = _read_recipe(Path(asked.config)) if asked.config else {}
    os.environ.update({name: str(value) for name, value in recipe.pop("env", {}).items()})

    _refuse_unknown([str(key) for key in recipe if key not in actions], actions, f"key in {asked.config}")
    for name in _MARKERS:  # argparse sends a default through `type` too, and YAML has done its own unescaping
        if isinstance(recipe.get(name), str):
            recipe[name] = recipe[name].replace("\\", "\\\\")
    parser.set_defaults_with_config(**recipe)
    namespace, stray = parser.parse_known_args(flags)
    _refuse_unknown([flag for flag in stray if flag.startswith("-")], actions, "option")
    if stray:
        flag = "--config" if stray[0].endswith((".yaml", ".yml")) else "--dataset_name"
        flag = "--model_name_or_path" if is_adapter(stray[0]) or Path(stray[0], "config.json").is_file() else flag
        raise UsageError(f"{stray[0]} stands without an option. Did you mean {flag} {stray[0]}?")
    values = vars(namespace)
    chosen = copy.deepcopy({name: value for name, value in values.items() if value != defaults.get(name)})
    before_building(chosen)
    try:
        with usage_errors():
            script, config, model, mixture, run = (_built(kind, values) for kind in kinds)
    except TypeError as error:  # YAML can put any value under any key
        raise UsageError(f"An option has a value of the wrong kind: {error}") from error
    options = Options(script, config, model, mixture, run, asked, chosen)
    if not options.model.model_name_or_path:
        raise UsageError("Name the model with --model_name_or_path, or in the file given as --config.")
    if not options.script.dataset_name and not options.mixture.datasets and command != "evaluate":
        raise UsageError("Name the data with --dataset_name, or list `datasets` in the file given as --config.")
    is_saved = asked.config and Path(asked.config).name == RECIPE_FILE
    lora = sorted(name for name in chosen if name.startswith("lora_") or name in ("use_dora", "use_rslora"))
    if lora and not (model.use_peft or is_saved or command == "evaluate" or is_adapter(model.model_name_or_path)):
        raise UsageError(f"{', '.join(lora)}: these are for LoRA. Set use_peft, or remove them to train all weights.")
    if options.config.eval_fraction and options.run.eval_dataset_name:
        raise UsageError("eval_fraction and eval_dataset_name both choose the evaluation rows. Set only one.")
    _inherit(options, command, recipe if is_saved else None)
    template = options.config.chat_template_path
    if template and not Path(template).exists() and (template.endswith((".jinja", ".j2")) or template[0] in "./~"):
        raise UsageError(f"chat_template_path: {template} does not exist. The working directory is {Path.cwd()}.")
    return options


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
    inherited = Settings.from_args(options.config).inherited(stored)
    for name, value in inherited.items():
        setattr(options.config, name, value)
    options.chosen.update(inherited)


def length(text: str) -> int | str:
    return AUTO if text == AUTO else int(text)


def _marker(text: str) -> str:
    r"""A shell passes \n as two characters, and the user means a newline."""
    return codecs.decode(text.encode("latin-1", "backslashreplace"), "unicode_escape")


def _front_parser(command: str, command_flags: dict[str, dict[str, Any]]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"trl-ext {command}",
        usage="%(prog)s [--config FILE] [options]",
        description=COMMANDS[command],
        epilog="Every option of `trl sft` works too; --help-all lists them.",
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of options. Flags override it.")
    for flag, options in command_flags.items():
        parser.add_argument(flag, **options)
    return parser


def _with_main_options(
    front: argparse.ArgumentParser, command: str, actions: dict[str, argparse.Action]
) -> argparse.ArgumentParser:
    ours = [*RunArguments.__annotations__, *SFTConfig.__annotations__]
    groups: dict[str, dict[str, Any]] = {
        "common options": _COMMON | (_COMMON_IN_TRAINING if command == "train" else {}),
        "options that trl_ext adds": {name: actions[name].help for name in ours if name != "train_sampling_strategy"},
    }
    for title, helps in groups.items():
        group = front.add_argument_group(title)
        for name, text in helps.items():
            action = actions[name]
            default = "" if action.default is None or name == "max_length" else f" (default: {action.default})"
            metavar = None if action.choices else "BOOL" if action.nargs == "?" else "VALUE"
            group.add_argument(
                f"--{name}", choices=action.choices, nargs=action.nargs, metavar=metavar, help=f"{text}{default}"
            )
    return front


def _read_recipe(path: Path) -> Row:
    try:
        recipe = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Can't read --config {path}: {error}") from error
    if not isinstance(recipe, dict) or not isinstance(recipe.get("env", {}), dict):
        raise UsageError(f"{path} must hold `option: value` lines, and `env`, if it is there, `NAME: value` lines.")
    # YAML reads a bare `no` as false.
    return {key: "no" if str(key).endswith("_strategy") and value is False else value for key, value in recipe.items()}


def _refuse_unknown(names: list[str], known: Collection[str], what: str) -> None:
    problems = []
    for name in names:
        plain = name.lstrip("-").partition("=")[0].replace("-", "_")
        close = [_PEERS_NAMES[plain]] if plain in _PEERS_NAMES else difflib.get_close_matches(plain, known, 1)
        problems.append(f"Unknown {what}: {name}." + (f" Did you mean {close[0]}?" if close else " See --help-all."))
    if problems:
        raise UsageError("\n".join(problems))

"""What the user asked for, and the config and the other values that follow from it."""

import argparse
import copy
import json
import os
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import ParallelismConfig
from accelerate.utils import parse_flag_from_env
from transformers.integrations import get_available_reporting_integrations
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, TrlParser

from trl_ext import legacy
from trl_ext.config import SFTConfig, as_length, without_secrets
from trl_ext.core import AUTO, Hardware, Row, Settings, parallelism_in
from trl_ext.errors import UsageError, require_positive, usage_errors
from trl_ext.load import DataSpec, is_prepared
from trl_ext.metrics import name_of
from trl_ext.runs import RECIPE_FILE, Run, configured_checkpoint

# Building a config with these needs the hardware or the library that they name.
_NEED_HARDWARE = {
    "report_to": "none",
    **dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "fp16_full_eval"), False),
    **dict.fromkeys(("tf32", "deepspeed", "fsdp", "fsdp_config", "parallelism_config", "ddp_backend"), None),
}
_OF_A_GPU = {"bf16", "fp16", "load_in_4bit", "load_in_8bit"}
_NOT_REPEATED = ("resume_from_checkpoint", "local_rank")


@dataclass
class RunArguments:
    prompt: str | None = field(default=None, metadata={"help": "A template over the columns: {passage}\\n{question}."})
    answer: str | None = field(default=None, metadata={"help": "With prompt, the template of what is trained."})
    system: str | None = field(default=None, metadata={"help": "With prompt, the template of the system prompt."})
    reasoning: str | None = field(default=None, metadata={"help": "With prompt, the template of the reasoning."})
    image_folder: str | None = field(default=None, metadata={"help": "Where the paths of the images start."})
    dataset_columns: str | None = field(
        default=None, metadata={"help": "Renames columns: Query=question,Reply=answer, or a mapping in YAML or JSON."}
    )
    dataset_encoding: str | None = field(
        default=None, metadata={"help": "The encoding of text files, if not guessed rightly."}
    )
    eval_dataset_name: str | None = field(default=None, metadata={"help": "A file, folder or Hub name to evaluate on."})
    num_processes: int | None = field(
        default=None, metadata={"help": "Processes to train with, or to plan for. Unset, one for each GPU."}
    )

    def __post_init__(self) -> None:
        if self.num_processes is not None:
            require_positive("num_processes", self.num_processes)


OPTION_CLASSES = (ScriptArguments, SFTConfig, ModelConfig, DatasetMixtureConfig, RunArguments)
DEFAULTS = {
    spec.name: spec.default if spec.default_factory is MISSING else spec.default_factory()
    for kind in OPTION_CLASSES
    for spec in fields(kind)
    if spec.init
}


def option_parser(**looks: Any) -> tuple[TrlParser, dict[str, argparse.Action]]:
    """Return the parser of all options, and the action of each."""
    parser = TrlParser(OPTION_CLASSES, allow_abbrev=False, **looks)
    actions = {action.dest: action for action in reversed(parser._actions) if action.dest != "help"}
    actions["max_length"].type, actions["learning_rate"].type = as_length, learning_rate
    actions["fsdp"].type = lambda text: {"true": True, "false": False}.get(text.lower(), text)  # else a list of words
    return parser, actions


def learning_rate(text: str) -> float | str:
    return AUTO if text == AUTO else float(text)


def as_typed(values: Row, actions: dict[str, argparse.Action], place: str = "") -> Row:
    """Read each text as its flag would. YAML gives 1e-3 as text, and a bare `no` as false."""
    typed = dict(values)
    for name, value in values.items():
        convert = actions[name].type
        if name.endswith("_strategy") and value is False:
            typed[name] = "no"
        elif isinstance(value, str) and callable(convert):
            try:
                typed[name] = convert(value)
            except (ValueError, TypeError, argparse.ArgumentTypeError):
                raise UsageError(f"{place}{name}={value!r} is not valid. See `trl-ext train --help-all`.") from None
    return typed


class Choice(NamedTuple):
    values: Row
    reason: str


@dataclass(frozen=True)
class Request:
    given: Row  # each option that the user set, whatever its value
    rows: object = None  # data from Python, in place of `dataset_name`
    chooses: bool = False  # the two-argument form, which leaves the other options to us
    choices: tuple[Choice, ...] = ()  # those that are made
    recipe_file: Path | None = None  # that gave some of the options

    def __post_init__(self) -> None:
        if self.given.get("learning_rate") in (AUTO, None):
            self.given.pop("learning_rate", None)

    @property
    def values(self) -> Row:
        return {name: value for choice in self.choices for name, value in choice.values.items()} | self.given

    @property
    def repeats_a_run(self) -> bool:
        return bool(self.recipe_file and self.recipe_file.name == RECIPE_FILE)


class Options:
    """Unless the options are `for_training`, a recipe for a GPU cluster works on a laptop too."""

    def __init__(self, request: Request, *, for_training: bool = False, for_evaluation: bool = False) -> None:
        self.request, self.given = request, frozenset(request.given)
        if Path(model := str(request.given["model_name_or_path"])).is_file():
            raise UsageError(f"{model} is a file, and the model comes first, as a Hub name or a folder.")
        self.values = legacy.with_learning_rate(request.values) if request.repeats_a_run else request.values
        values = copy.deepcopy(self.values)
        values["eval_fraction"] = values.get("eval_fraction") or None  # a flag can't say None
        if request.chooses:  # it is checked against options that are still open
            values.pop("load_best_model_at_end", None)
        try:
            with usage_errors():
                self.config = _built(SFTConfig, values) if for_training else _config_without_hardware(values)
                self.model: ModelConfig = _built(ModelConfig, values)
                self.num_processes: int | None = _built(RunArguments, values).num_processes
                self.data = DataSpec.from_options(values, rows=request.rows)
        except TypeError as error:  # YAML can put any value under any key
            raise UsageError(f"An option has a value of the wrong kind: {error}") from error
        access = {"revision": self.model.model_revision} | (self.config.model_init_kwargs or {})
        self.run = Run.of_model(self.model.model_name_or_path, **access)
        # What the recipe spells out: each choice, and each given value that is no default.
        self.changed = {
            name: value
            for name, value in self.values.items()
            if value != DEFAULTS[name] or name not in self.given or name == "learning_rate"
        }
        self._require_consistent(for_training=for_training, for_evaluation=for_evaluation)
        self._inherit(for_evaluation=for_evaluation)
        if "model_init_kwargs" in self.changed:  # as a flag it is text, which the config has parsed
            self.changed["model_init_kwargs"] = without_secrets(self.config.model_init_kwargs or {})
        self.config.model_init_kwargs = self._loading_options()

    def _require_consistent(self, *, for_training: bool, for_evaluation: bool) -> None:
        lora = sorted(name for name in self.changed if name.startswith("lora_") or name in ("use_dora", "use_rslora"))
        may_be_lora = self.trains_lora or self.run.is_adapter or self.request.repeats_a_run or for_evaluation
        if lora and not may_be_lora:
            raise UsageError(
                f"{', '.join(lora)}: these are for LoRA. Set use_peft, or remove them to train all weights."
            )
        if self.config.eval_fraction and self.data.eval_name:
            raise UsageError("eval_fraction and eval_dataset_name both choose the evaluation rows. Set only one.")
        template = self.config.chat_template_path
        is_path = template and (template.endswith((".jinja", ".j2")) or template[0] in "./~")
        if is_path and not Path(template).exists():
            raise UsageError(f"chat_template_path: {template} does not exist. The working directory is {Path.cwd()}.")
        if for_training and (absent := set(self.config.report_to) - set(get_available_reporting_integrations())):
            raise UsageError(
                f"report_to names {min(absent)!r}, which is not installed. Install it, or set report_to to none."
            )

    def _inherit(self, *, for_evaluation: bool) -> None:
        """Give unset options the values of the run that is resumed, evaluated or repeated."""
        stored = {}
        if for_evaluation:  # perhaps on other data, so only what decides how that is read and held out
            stored = {name: value for name, value in self.run.data_options.items() if name in legacy.FIRST_DEFAULTS}
        elif checkpoint := configured_checkpoint(self.config):
            stored = checkpoint.data_options
        if self.request.repeats_a_run and not is_prepared(Path(self.data.name)):  # that has its own values
            stored = legacy.defaults_of_recipe(self.given) | stored
        inherited = Settings.from_args(self.config).inherited(stored)
        self.config.__dict__.update(inherited)
        self.changed |= inherited

    def _loading_options(self) -> Row:
        model = self.model
        loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation}
        loading["dtype"] = model.dtype
        if self.run.record:  # which says how to load it
            loading = {name: value for name, value in loading.items() if name in self.changed}
            recipe = self.request.recipe_file
            is_its_own = self.request.repeats_a_run and recipe and recipe.parent.samefile(self.run.folder)
            if is_its_own and self.run.recipe.get("dtype") == loading.get("dtype"):
                loading.pop("dtype", None)  # that was the base's
        return loading | (self.config.model_init_kwargs or {})

    @property
    def trains_lora(self) -> bool:
        return self.model.use_peft or (self.request.chooses and "use_peft" not in self.given)

    @property
    def bits(self) -> int | None:
        if self.model.load_in_4bit:
            return 4
        return 8 if self.model.load_in_8bit else None

    @property
    def processes(self) -> int:
        if self.num_processes or self.config.world_size > 1:
            return self.num_processes or self.config.world_size
        return 1 if self.values.get("use_cpu") else max(torch.cuda.device_count(), 1)

    @property
    def is_launched_in_float16(self) -> bool:
        return self.hardware.device_type == "cuda" and _set_by_accelerate().get("precision") == "fp16"

    @cached_property
    def hardware(self) -> Hardware:
        """Return what the options ask for. Any that only a GPU has asks about one, also from a machine without."""
        values, launched = self.values, _set_by_accelerate()
        zero = values.get("deepspeed") or launched.get("deepspeed")
        stage = 3 if values.get("fsdp") or launched.get("fsdp") else None
        if zero:
            zero = zero if isinstance(zero, dict) else json.loads(Path(zero).read_bytes())
            stage = zero.get("zero_optimization", {}).get("stage", 0)
        is_half = bool(values.get("bf16") or values.get("fp16"))
        asks_for_a_gpu = any(values[name] for name in self.given & _OF_A_GPU) or (stage and not launched)
        device = "cuda" if torch.cuda.is_available() or asks_for_a_gpu else "cpu"
        device = "cpu" if values.get("use_cpu") else "mps" if device == "cpu" and torch.mps.is_available() else device
        is_mixed = (
            is_half or launched.get("precision", "no") != "no" or (device != "cpu" and values.get("bf16") is None)
        )
        parallelism = parallelism_in(values.get("parallelism_config") or launched.get("parallelism_config"))
        return Hardware(device, self.processes, is_mixed, stage, bool(zero), **parallelism)

    def recipe(self, learning_rate: float) -> Row:
        """Return the options that repeat the run, as values that YAML can hold."""
        recipe = {name: value for name, value in without_secrets(self.changed).items() if name not in _NOT_REPEATED}
        recipe |= {name: getattr(self.config, name) for name in legacy.FIRST_DEFAULTS}  # else they'd be the old ones
        recipe |= {"metric": name_of(recipe["metric"])} if "metric" in recipe else {}
        return _as_plain(recipe | {"learning_rate": learning_rate})

    def notices(self, context: int | None) -> Iterator[str]:
        """Yield a warning for each option that will do nothing, or not what it seems to."""
        config, data, settings = self.config, self.data, Settings.from_args(self.config)
        has_eval_rows = config.eval_strategy != "no" or config.eval_fraction or data.eval_name
        packs = config.packing or config.eval_packing or settings.keeps_order
        idle = {
            "dataset_name": data.mixture.datasets and "`datasets` is set, and is used in its place, as in TRL",
            "eval_steps": config.eval_strategy != "steps" and "eval_strategy is not 'steps'",
            "save_steps": config.save_strategy != "steps" and "save_strategy is not 'steps'",
            "dataset_test_split": not has_eval_rows and "eval_strategy is 'no'",
            "packing_strategy": not packs and "packing is off",
            "dataset_streaming": data.mixture.datasets and "a mixture has its own option, `streaming`",
            "test_split_size": config.eval_fraction and "eval_fraction is set",
        }
        for name, reason in idle.items():
            if reason and name in self.changed:
                yield f"{name} has no effect, as {reason}."
        if context and config.max_length not in (None, AUTO) and context < settings.pack_length:
            yield f"max_length={config.max_length} is beyond the {context} positions that the model was made for."


def _set_by_accelerate() -> Row:
    """Return what the config of `accelerate launch` has put in the environment."""
    found: Row = {}
    if precision := os.environ.get("ACCELERATE_MIXED_PRECISION"):
        found["precision"] = precision
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        found["fsdp"] = True
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        stage = {"zero_optimization": {"stage": int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2))}}
        file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        found["deepspeed"] = stage if file == "none" else file
    if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        found["parallelism_config"] = ParallelismConfig()
    return found


def _built(kind: type, values: Row) -> Any:
    return kind(**{spec.name: values[spec.name] for spec in fields(kind) if spec.init and spec.name in values})


def _config_without_hardware(values: Row) -> SFTConfig:
    """Return a config that reads as it was asked for, though it has started nothing that only training needs."""
    kept = ("bf16", "fp16") if torch.cuda.is_available() else ()
    blanks = {name: blank for name, blank in _NEED_HARDWARE.items() if name not in kept}
    config = _built(SFTConfig, values | blanks)
    vars(config).update({name: values[name] for name in blanks if name in values})
    return config


def _as_plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, dict):
        return {key: _as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_as_plain, sorted(value) if isinstance(value, set | frozenset) else value))
    if isinstance(value, int | float | str | None):
        return json.loads(json.dumps(value))  # YAML takes no subclass, such as numpy's float
    return _as_plain(value.to_dict()) if hasattr(value, "to_dict") else str(value).removeprefix("torch.")

"""Fit LoRA's defaults to the model: the learning rate, and targets that reach experts and skip a vision tower."""

import copy
import math
import re
from typing import NamedTuple

import transformers
from peft import LoraConfig, PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from trl_ext.core import Row, language_model_of, without_weights
from trl_ext.errors import warn
from trl_ext.model.targets import check_targets

_TOWER_NOTE = (
    "LoRA's default targets leave the vision tower and its projector frozen. To adapt them too, name layers such as "
    "q_proj in lora_target_modules, or in Python set exclude_modules=[]."
)
_RATE, _AT_HIDDEN_SIZE, _AT_ALPHA = 1e-3, 576, 32
_LEAST_RATE = 3e-4  # in tinker-cookbook's sweep, no model with a hidden size of 4,096 or more did best below it


def hidden_size_of(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "hidden_size", None) or 4096


def adapter_rate(config: PreTrainedConfig, adapter: PeftConfig | None) -> float:
    """Return a learning rate that falls with the hidden size, from the one measured at 576 to a floor of 3e-4.

    LoRA's step grows with alpha, so a large one lowers the rate.
    """
    alpha = getattr(adapter, "lora_alpha", _AT_ALPHA)
    if adapter is not None and getattr(adapter, "use_rslora", False):
        alpha *= math.sqrt(adapter.r)
    by_size = max(_RATE * min(_AT_HIDDEN_SIZE / hidden_size_of(config), 1) ** 0.8, _LEAST_RATE)
    by_alpha = math.sqrt(min(_AT_ALPHA / max(alpha, 1), 1))
    return float(f"{by_size * by_alpha:.1e}")


class FittedAdapter(NamedTuple):
    adapter: PeftConfig
    notes: list[str]


def fit_adapter(
    adapter: PeftConfig,
    model: nn.Module | PreTrainedConfig,
    *,
    has_images: bool,
    resumed: Row | None = None,
    trust_remote_code: bool = False,
) -> FittedAdapter:
    """Return the adapter that is trained on this model, or raise if its targets miss. `adapter` isn't changed.

    `resumed` is the adapter config of the checkpoint that the run resumes, whose weights must all find their places.
    """
    if not hasattr(adapter, "target_modules"):  # as in prompt tuning
        return FittedAdapter(adapter, [])
    model = model if isinstance(model, nn.Module) else weightless_model(model, trust_remote_code)
    adapter = copy.copy(adapter)
    frozen = note = None
    if isinstance(adapter, LoraConfig):
        if not resumed or resumed.get("target_parameters"):
            _add_experts(adapter, model)
        if resumed:
            adapter.exclude_modules = resumed.get("exclude_modules")
        else:
            frozen, note = _frozen_modules(adapter, model, has_images)
    missed = None if resumed else check_targets(adapter, model, re.compile(frozen) if frozen else None)
    if frozen:
        adapter.exclude_modules = _together(frozen, adapter.exclude_modules)
    return FittedAdapter(adapter, list(filter(None, (note, missed))))


def adopt_tower(model: PeftModel, stored: Row) -> None:
    """Add the layers that the adapter config `stored` has in a tower, as a text run of an earlier release did."""
    config, tuner, name = model.active_peft_config, model.base_model, model.active_adapter
    if not isinstance(config, LoraConfig) or not stored.get("target_modules") or not (towers := _towers(tuner.model)):
        return
    theirs = copy.copy(config)
    theirs.target_modules, theirs.exclude_modules = stored["target_modules"], stored.get("exclude_modules")
    lacking = {
        path
        for path, module in tuner.model.named_modules()
        if re.fullmatch(towers, path) and check_target_module_exists(theirs, path)
        if not isinstance(module, BaseTunerLayer)
    }
    if not lacking:
        return
    config.exclude_modules = theirs.exclude_modules
    # Only these, as some ways to initialize a layer change its base, and mustn't do so twice.
    theirs.target_modules, theirs.target_parameters = lacking, None
    theirs.modules_to_save = theirs.trainable_token_indices = None
    model.peft_config[name] = theirs
    try:
        tuner.inject_adapter(tuner.model, name)
    finally:
        model.peft_config[name] = config


def _add_experts(adapter: LoraConfig, model: nn.Module) -> None:
    """Let "all-linear" reach experts that are stacked in one tensor, as PEFT does for only some models."""
    if adapter.target_modules != "all-linear" or adapter.target_parameters is not None:
        return
    stacks = {
        ".".join(name.split(".")[-2:])
        for name, w in model.named_parameters()
        if len(getattr(w, "ds_shape", w.shape)) == 3
    }
    if not (experts := sorted(name for name in stacks if name.startswith("experts."))):
        return
    if adapter.lora_dropout:
        warn(f"lora_dropout={adapter.lora_dropout} is turned off, as PEFT can't apply it to this model's experts.")
    adapter.target_parameters, adapter.lora_dropout = experts, 0.0


def _frozen_modules(adapter: LoraConfig, model: nn.Module, has_images: bool) -> tuple[str | None, str | None]:
    """Return a pattern of the towers' modules that get no adapter, and a note on that.

    Text gives a tower no gradient, and few servers take an adapter of one.
    """
    if not (towers := _towers(model)):
        return None, None
    has_defaults, excluded = adapter.target_modules in (None, "all-linear"), adapter.exclude_modules
    if not has_images and (excluded is None or excluded):
        return towers, None
    if has_defaults:
        return (towers, _TOWER_NOTE) if excluded is None else (None, None)
    # A tower may give a layer's name to a wrapper around it, which PEFT would fail on.
    modules = ((name, module) for name, module in model.named_modules() if re.fullmatch(towers, name))
    matched = {name: module for name, module in modules if check_target_module_exists(adapter, name)}
    wrappers = [name for name, module in matched.items() if _is_wrapper(module)]
    if not wrappers:
        return None, None
    patterns = {re.sub(r"\d+", r"\\d+", re.escape(name)) for name in wrappers}
    inner = f"{wrappers[0].rpartition('.')[2]}.{next(matched[wrappers[0]].named_children())[0]}"
    note = f"LoRA skips the layers that the vision tower wraps. To adapt them, name the inner ones, such as {inner}."
    is_reached = any(name.rpartition(".")[0] in wrappers for name in matched)
    return "|".join(sorted(patterns)), None if is_reached else note


def _is_wrapper(module: nn.Module) -> bool:
    return len(list(module.children())) == 1 and not list(module.parameters(recurse=False))


def _towers(model: nn.Module) -> str | None:
    """Return a pattern of the modules beside the language model: vision and audio towers, and their projectors."""
    backbone = model.base_model
    decoder, head = language_model_of(backbone), model.get_output_embeddings()
    configs = [getattr(model.config, name, None) for name in ("vision_config", "audio_config")]

    def is_tower(child: nn.Module) -> bool:
        if decoder is not backbone:
            return child is not decoder and child is not head and bool(list(child.parameters()))
        return any(getattr(module, "config", None) in filter(None, configs) for module in child.modules())

    names = [re.escape(name) for name, child in backbone.named_children() if is_tower(child)]
    return rf"(\w+\.)?({'|'.join(names)})(\..*)?" if names else None


def _together(pattern: str, excluded: str | list[str] | None) -> str:
    """PEFT takes either a pattern or a list of names' ends."""
    if excluded and not isinstance(excluded, str):
        excluded = rf"(.*\.)?({'|'.join(map(re.escape, sorted(excluded)))})"
    return f"{excluded}|{pattern}" if excluded else pattern


def weightless_model(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Build the class that TRL will load."""
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    with without_weights():
        if kind := getattr(transformers, (config.architectures or [""])[0], None):
            return kind(config)
        sees = AutoModelForImageTextToText.__name__ in (getattr(config, "auto_map", None) or ())
        auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        return auto.from_config(config, trust_remote_code=trust_remote_code)

"""Fit LoRA's default targets to the model: reach its experts, and leave its vision tower alone."""

import copy
import re

import torch
from peft import LoraConfig, PeftConfig
from torch import nn
from transformers import AutoModel, PreTrainedConfig

from trl_ext.core import language_model_of
from trl_ext.errors import warn

TOWER_NOTE = (
    "LoRA's default targets leave the vision tower and its projector frozen. To adapt them too, name layers such as "
    "q_proj in lora_target_modules, or in Python set exclude_modules=[]."
)


def with_experts(
    adapter: PeftConfig,
    config: PreTrainedConfig | None,
    model: nn.Module | None = None,
    *,
    trust_remote_code: bool = False,
) -> PeftConfig:
    """Let "all-linear" reach experts that are stacked in one tensor, as PEFT does for only some models."""
    is_all_linear = isinstance(adapter, LoraConfig) and adapter.target_modules == "all-linear"
    if not is_all_linear or adapter.target_parameters is not None or "expert" not in str(config):
        return adapter
    model = _shape_of(config, trust_remote_code) if model is None else model
    stacks = {
        ".".join(name.split(".")[-2:])
        for name, w in model.named_parameters()
        if len(getattr(w, "ds_shape", w.shape)) == 3
    }
    if not (experts := sorted(name for name in stacks if name.startswith("experts."))):
        return adapter
    if adapter.lora_dropout:
        warn(f"lora_dropout={adapter.lora_dropout} is turned off, as PEFT can't apply it to this model's experts.")
    adapter = copy.copy(adapter)
    adapter.target_parameters, adapter.lora_dropout = experts, 0.0
    return adapter


def without_the_tower(
    adapter: PeftConfig,
    config: PreTrainedConfig | None,
    model: nn.Module | None = None,
    *,
    trust_remote_code: bool = False,
) -> PeftConfig:
    """Keep "all-linear", and PEFT's own default, to the language model. Few servers take an adapter of the rest."""
    has_defaults = isinstance(adapter, LoraConfig) and adapter.target_modules in (None, "all-linear")
    if not has_defaults or adapter.exclude_modules is not None:
        return adapter
    backbone = _shape_of(config, trust_remote_code) if model is None else model.base_model
    decoder = language_model_of(backbone)
    others = [name for name, child in backbone.named_children() if child is not decoder and list(child.parameters())]
    if decoder is backbone or not others:
        return adapter
    adapter = copy.copy(adapter)
    adapter.exclude_modules = rf"(\w+\.)?({'|'.join(map(re.escape, others))})(\..*)?"
    return adapter


def _shape_of(config: PreTrainedConfig, trust_remote_code: bool) -> nn.Module:
    with torch.device("meta"):
        return AutoModel.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)

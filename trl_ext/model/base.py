"""An adapter is saved without its base. Find out whether the base in memory can be had again, and if not, save it."""

import json
import re
import warnings
from itertools import groupby
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils.save_and_load import get_base_model_state_dict
from safetensors import safe_open
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from trl_ext.core import is_peft_model, new_folder, write_json
from trl_ext.errors import ModelError
from trl_ext.model.loading import ADAPTER_FILE, stored_adapter
from trl_ext.model.record import folder_of
from trl_ext.model.restoring import stored_tensors
from trl_ext.model.saving import repair_config

_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
PUSHING_FIX = "To publish the whole model, run `trl-ext export` on the saved run, and upload that folder."


def require_trained_weights_saved(model: nn.Module) -> None:
    """Raise if a weight of the base is trained beside an adapter that won't contain it."""
    if not is_peft_model(model):
        return
    of_base = set(map(_address, get_base_model_state_dict(model).values())) - {0}
    trained = {name: w for name, w in model.named_parameters() if w.requires_grad and _address(w) in of_base}
    saved = set(map(_address, get_peft_model_state_dict(model).values())) if trained else set()
    if lost := [name for name, weight in trained.items() if weight.data_ptr() not in saved]:
        modules = sorted(
            {name.removesuffix(".base_layer.weight").removesuffix(".weight").rpartition(".")[2] for name in lost}
        )
        raise ModelError(
            f"{len(lost)} weights of the base are trainable, such as {lost[0]}, and the adapter would be saved without "
            f"them. Name their modules in its config, as in modules_to_save={modules[:8]}, or freeze them."
        )


def require_adapter_loads(model: PeftModel) -> None:
    """Raise if PEFT can't load what it would save of this adapter, as where its renaming of the keys goes wrong."""
    with warnings.catch_warnings(action="ignore"):
        own = get_peft_model_state_dict(model, save_embedding_layers=False)
        unplaced = set_peft_model_state_dict(model, dict(own)).unexpected_keys
    if lost := [key for key in unplaced if ".lora_" in key]:
        raise ModelError(
            f"PEFT would not load {len(lost)} weights of this adapter again, such as {min(lost)}. Leave those modules "
            "out, with exclude_modules or target_modules."
        )


def _address(weight: Tensor) -> int:
    return 0 if hasattr(weight, "to_local") else weight.data_ptr()


def init_changes_base(model: PeftModel) -> bool:
    return str(getattr(model.active_peft_config, "init_lora_weights", "")).startswith(_INITS_THAT_CHANGE_THE_BASE)


def why_base_differs(model: PeftModel, revision: str | None, *, was_given_loaded: bool) -> str | None:
    """Say why the base in memory isn't the one that its name gives, if so."""
    name = model.config.name_or_path
    if init_changes_base(model):
        return f"init_lora_weights={model.active_peft_config.init_lora_weights!r} changes the base's weights"
    folder = folder_of(name, revision) if name else None
    if folder and not Path(name).is_dir() and _loses_a_resize(model, folder):
        return "its embedding was resized"
    if not was_given_loaded:
        return None
    if not name or (Path(name).is_absolute() and not Path(name).is_dir()):
        return "the base was not loaded from a folder that exists"
    if folder is None or getattr(model, "is_quantized", False) or not (stored := stored_tensors(folder)):
        return None  # nothing to compare with, so the check on loading decides
    changed = _first_changed(model, stored)
    return changed and f"{changed} is not as in {name}"


def _loses_a_resize(model: PeftModel, folder: Path) -> bool:
    """PEFT saves a resized embedding with the adapter only if it can ask the Hub for the base's size."""
    stored, size = json.loads((folder / "config.json").read_bytes()), model.config.get_text_config().vocab_size
    if stored.get("text_config", stored).get("vocab_size", size) == size:
        return False
    return not any(tensor.shape[:1] == (size,) for tensor in get_peft_model_state_dict(model).values())


def _first_changed(model: PeftModel, stored: dict[str, Path]) -> str | None:
    base, weights, seen = model.get_base_model(), get_base_model_state_dict(model), set()
    own = {}
    for name, tensor in weights.items():
        if tensor.numel() and not tensor.is_meta and type(tensor) is Tensor and tensor.data_ptr() not in seen:
            own[name] = tensor  # of tied weights, the first
            seen.add(tensor.data_ptr())
    # A layer at a time, as taking the stored form may copy.
    for _, names in groupby(own, lambda name: re.sub(r"(\.\d+\.).*", r"\1", name)):
        for name, tensor in revert_weight_conversion(base, {name: own[name] for name in names}).items():
            key = name if name in stored else name.removeprefix(f"{base.base_model_prefix}.")
            if key not in stored:
                return name
            with safe_open(stored[key], "pt") as file:
                original = file.get_tensor(key)
            if tensor.ndim and len(tensor) != len(original):  # a resized embedding, which is saved with the adapter
                tensor, original = tensor[: len(original)], original[: len(tensor)]
            if not torch.equal(tensor.cpu(), original.to(tensor.dtype)):
                return name
    return None


def save_base(model: PeftModel, folder: Path) -> None:
    repair_config(model.get_base_model())
    with new_folder(folder) as partial:
        model.get_base_model().save_pretrained(partial, state_dict=get_base_model_state_dict(model))


def point_adapter_at(base: Path, folder: Path) -> None:
    """Make the saved adapter name this base, for PEFT's own loaders too. Its first values are in that base already."""
    adapter = stored_adapter(folder) | {"base_model_name_or_path": str(base.resolve()), "revision": None}
    if str(adapter.get("init_lora_weights")).startswith(_INITS_THAT_CHANGE_THE_BASE):
        adapter["init_lora_weights"] = True
    write_json(folder / ADAPTER_FILE, adapter)

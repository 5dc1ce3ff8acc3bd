"""Put a checkpoint's weights back into the model in memory, each in its place."""

import copy
import json
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from trl_ext.core import is_peft_model
from trl_ext.errors import ModelError
from trl_ext.model.loading import key_problem, misplaced_weights


def stored_tensors(folder: Path) -> dict[str, Path]:
    """Return the file of each tensor in a folder of weights."""
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else ["model.safetensors"]
    found: dict[str, Path] = {}
    for file in (folder / name for name in names if index.is_file() or (folder / name).is_file()):
        with safe_open(file, "pt") as tensors:
            found |= dict.fromkeys(tensors.keys(), file)
    return found


def restore_weights(model: nn.Module, checkpoint: Path, load_as_stock: Callable[[], None]) -> None:
    """Load the checkpoint, or raise if a weight finds no place.

    transformers renames and splits weights as it saves them, and its trainer doesn't undo that. Where the names are the
    model's own, `load_as_stock` does the work.
    """
    problem = None
    if is_peft_model(model):
        problem = _restore_adapter(model, checkpoint, load_as_stock)
    elif (stored := stored_tensors(checkpoint)) and not _has_own_names(model, stored):
        problem = _restore_renamed(model, checkpoint)
    else:
        load_as_stock()
    if problem:
        raise ModelError(
            f"{checkpoint} doesn't fit the model: {problem} Build the model as that run did, with the same class and "
            "adapter options."
        )


def _restore_adapter(model: PeftModel, checkpoint: Path, load_as_stock: Callable[[], None]) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys")
            if len(model.peft_config) == 1 and not model.active_peft_config.is_prompt_learning:
                return misplaced_weights(model, checkpoint, is_trainable=True)
            load_as_stock()
        return None
    except RuntimeError as error:  # of shapes
        return " ".join(str(error).split("\n")[:2])


def _has_own_names(model: nn.Module, stored: Collection[str]) -> bool:
    own = model.state_dict()
    loaded = {own[name].data_ptr() for name in stored if name in own}  # of tied weights, one is stored
    return own.keys() >= set(stored) and all(tensor.data_ptr() in loaded for tensor in own.values())


def _restore_renamed(model: PreTrainedModel, checkpoint: Path) -> str | None:
    """Let `from_pretrained` undo the renaming, on a second copy in the host's memory."""
    dtypes = {weight.dtype for weight in model.parameters()}
    kind: Any = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers"))
    try:
        copy_, info = kind.from_pretrained(
            checkpoint,
            config=copy.deepcopy(model.config),
            dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
            output_loading_info=True,
        )
    except RuntimeError as error:
        return str(error)
    if problem := key_problem(info["missing_keys"], info["unexpected_keys"]):
        return problem
    result = model.load_state_dict(copy_.state_dict(), strict=False)
    return key_problem(result.missing_keys, result.unexpected_keys)

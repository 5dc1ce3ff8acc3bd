"""Look at a model, or run it for a check, without changing it or the run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers.modeling_utils import set_zero3_state


def uses_tf32(model: nn.Module, device: torch.device) -> bool:
    """Whether float32 may be rounded to 10 bits.

    cuDNN's convolutions do so by default. So may the Triton kernels of recurrent layers, which all have a convolution.
    """
    if device.type != "cuda":
        return False
    has_convolutions = any(isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) for module in model.modules())
    return has_convolutions or torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def without_weights() -> Iterator[None]:
    """Build models on the meta device in the block. Under ZeRO-3, transformers would have DeepSpeed shard them."""
    with torch.device("meta"), set_zero3_state():
        yield


@contextmanager
def untouched(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Turn gradients and dropout off for the block, and restore the modes and the random state after it."""
    modes = [(module, module.training) for module in model.modules()]
    devices = [] if device.type in ("cpu", "xla") else [device]
    for module, _ in modes:
        module.training = False
    try:
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def is_peft_model(model: nn.Module) -> bool:
    """Whether PEFT wraps the model. accelerate's function reads the packages' metadata at each call."""
    return hasattr(model, "active_peft_config")


def transformers_class_of(model: nn.Module) -> type[nn.Module]:
    """Return the model's own class, from under PEFT's wrapper and the subclass that FSDP2 makes of it."""
    inner = model.get_base_model() if is_peft_model(model) else model
    return next(kind for kind in type(inner).__mro__ if not kind.__name__.startswith("FSDP"))


def language_model_of(backbone: nn.Module) -> nn.Module:
    """Return the part of a model's backbone that is no vision tower or the like."""
    return next((getattr(backbone, n) for n in ("language_model", "text_model") if hasattr(backbone, n)), backbone)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard, under FSDP or ZeRO-3."""
    return tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "ds_tensor", tensor)

"""Checks on a model's weights: that they can be trained, and that they are finite."""

import torch
from torch import nn

from trl_ext.core import failing_together, is_peft_model, local_shard
from trl_ext.errors import ModelError

NAN_FIX = (
    "Train in bfloat16, or keep the weights in float32 and set fp16=True; lower the learning rate; and check that the "
    "model that you loaded has no NaN."
)


def require_trainable(model: nn.Module) -> None:
    if not any(weight.requires_grad for weight in model.parameters()):
        fix = "Unfreeze the weights to train."
        if getattr(model, "peft_config", None):
            fix = (
                "A saved adapter is loaded frozen: use PeftModel.from_pretrained(base, folder, is_trainable=True), or "
                "pass the adapter's folder as the model."
            )
        raise ModelError(f"The model has no trainable parameter, so the run would change nothing. {fix}")


def require_finite(model: nn.Module, when: str) -> None:
    """Raise if a weight that would be saved is NaN or infinite. Every rank must call this."""
    with failing_together(), torch.no_grad():
        for name, parameter in model.named_parameters():
            weight, is_saved = local_shard(parameter), parameter.requires_grad or not is_peft_model(model)
            has_values = (
                weight.numel() and weight.is_floating_point() and weight.element_size() > 1 and not weight.is_meta
            )
            # The extremes need no copy of the weight, and show any NaN or infinity.
            if is_saved and has_values and not torch.stack(weight.aminmax()).isfinite().all():
                raise ModelError(
                    f"{when}, {name} ({weight.dtype}) holds NaN or infinity. Nothing of it was saved. {NAN_FIX}"
                )

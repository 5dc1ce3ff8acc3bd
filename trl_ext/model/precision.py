"""Keep the weights in a form that trains. In half precision, most of an optimizer step rounds away."""

import logging

import torch
from torch import nn

# PEFT imports bitsandbytes for any adapter. That then asks for `trust_remote_code`, to fetch a kernel for the repacked
# weights that `keep_4bit_weights_trainable` prevents.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))


def half_precision_weights(model: nn.Module) -> list[nn.Parameter]:
    """Return the weights to upcast, so that each trained one is in float32 and the model still runs."""
    halves = [weight for weight in model.parameters() if weight.dtype in (torch.bfloat16, torch.float16)]
    trained = [weight for weight in halves if weight.requires_grad]
    # LoRA casts its own input. Any other layer needs its neighbours' dtype.
    own = {id(weight) for name, weight in model.named_parameters() if "lora_" in name}
    return trained if all(id(weight) in own for weight in trained) else halves


def upcast(model: nn.Module, *, is_autocast: bool) -> str | None:
    """Turn the trained weights to float32, and return a note if any weren't. Under autocast, frozen ones can stay."""
    weights = [weight for weight in half_precision_weights(model) if weight.requires_grad or not is_autocast]
    if not weights:
        return None
    dtype, size = str(weights[0].dtype).removeprefix("torch."), sum(weight.numel() for weight in weights)
    for weight in weights:
        weight.data = weight.data.float()
    return (
        f"In {dtype}, small updates would round away, so {size:,} weights are kept and saved in float32. "
        "upcast_trainable_weights=False leaves them, at half the memory."
    )


def keep_4bit_weights_trainable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking its weights for inference, after which their backward pass is wrong.

    It does that for good at the first forward pass in eval mode, on a CPU with AVX-512 BF16.
    """
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                module.state_dict()  # which restores the layout of a model that the user has run already

"""Refuse an export for which the system would kill the process.

Weights are mapped from their files, and so need no memory of their own until they are cast or merged.
"""

from contextlib import suppress

import torch
from peft import load_peft_weights
from safetensors import SafetensorError
from transformers import AutoConfig

from trl_ext.core import Row, in_units
from trl_ext.errors import ModelError
from trl_ext.memory import room_on_the_host
from trl_ext.model import weightless_model
from trl_ext.runs import Run


def require_room(run: Run, dtype: str | None, base: str | None, trust: Row) -> None:
    needed, room = 0, room_on_the_host()
    with suppress(OSError, ValueError, KeyError, SafetensorError):  # loading says what is wrong
        needed = _least_bytes(run, dtype, base, trust)
    if needed > room:
        other = ", or serve the adapter unmerged" if run.is_adapter else ""
        raise ModelError(
            f"Exporting {run} needs at least {in_units(needed)} of this machine's memory, which has {in_units(room)} "
            f"left. Copy the run's folder to a machine with more, which needs no GPU, or add swap{other}."
        )


def _least_bytes(run: Run, dtype: str | None, base: str | None, trust: Row) -> int:
    config = AutoConfig.from_pretrained(base or run.base, **trust if base else run.base_options(trust))
    stored = config.dtype or torch.float32
    loaded = getattr(torch, run.record.dtype) if run.record else stored
    exported = getattr(torch, dtype) if dtype else loaded
    if stored != exported or (run.is_adapter and stored != loaded):
        return weightless_model(config, trust["trust_remote_code"]).num_parameters() * exported.itemsize
    weights = load_peft_weights(str(run.folder), device="cpu") if run.is_adapter else {}
    pairs = (
        (weight, weights[name.replace("lora_A", "lora_B")]) for name, weight in weights.items() if "lora_A" in name
    )
    return sum(lora_A[0].numel() * len(lora_B) for lora_A, lora_B in pairs) * exported.itemsize

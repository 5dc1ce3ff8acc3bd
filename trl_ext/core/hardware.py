"""Where a run computes, as a value: the trainer reads it from accelerate, and a plan from the options."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from accelerate import Accelerator, DistributedType


@dataclass(frozen=True)
class Hardware:
    device_type: str
    processes: int = 1
    is_mixed_precision: bool = False
    zero_stage: int | None = None  # DeepSpeed's stage, 3 under FSDP, and None without either
    is_deepspeed: bool = False
    is_sequence_parallel: bool = False  # or context parallel
    is_tensor_parallel: bool = False

    @classmethod
    def of(cls, accelerator: Accelerator) -> Self:
        deepspeed, parallelism = accelerator.state.deepspeed_plugin, accelerator.parallelism_config
        zero_stage = None
        if deepspeed is not None:
            zero_stage = deepspeed.zero_stage
        elif getattr(accelerator.state, "fsdp_plugin", None) is not None:
            zero_stage = 3
        return cls(
            accelerator.device.type,
            accelerator.num_processes,
            accelerator.mixed_precision != "no",
            zero_stage,
            accelerator.distributed_type == DistributedType.DEEPSPEED,
            **parallelism_in(parallelism),
        )

    @property
    def is_sharded(self) -> bool:
        """Whether DeepSpeed or FSDP wraps the model, so that it only runs through that wrapper, on all ranks."""
        return self.zero_stage is not None

    @property
    def shards_weights(self) -> bool:
        return self.zero_stage == 3


def parallelism_in(config: object) -> dict[str, bool]:
    """Read accelerate's `ParallelismConfig`, or None, into the fields of `Hardware`."""
    context, sequence, tensor = (getattr(config, f"{kind}_enabled", False) for kind in ("cp", "sp", "tp"))
    return {"is_sequence_parallel": context or sequence, "is_tensor_parallel": tensor}


def cpu_has_bfloat16() -> bool:
    """Whether torch will use instructions for it. Other CPUs emulate it, more slowly than they compute in float32."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities().get(
        "avx512_bf16", False
    )


def sent_to(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to a device. Only a copy from pinned memory doesn't wait for the kernels that a GPU has queued."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

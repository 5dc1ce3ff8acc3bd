"""What a process has of its device's memory, and what an optimizer will take."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

# An allowance for the driver's context and the libraries' workspaces, which torch doesn't count.
GPU_CONTEXT = 600 << 20
_KEPT_FREE = 0.05


def host_memory() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # in a container, psutil sees the host
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def used_and_free(device: torch.device) -> tuple[int, int]:
    """Return the bytes that this process uses, and those that it could still have, less a margin."""
    if device.type == "cpu":
        used, free = psutil.Process().memory_info().rss, psutil.virtual_memory().available
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        free = min(free, host_memory() - used * processes) // processes
    elif device.type == "mps":
        used = torch.mps.current_allocated_memory()
        free = torch.mps.recommended_max_memory() - used
    else:
        module = torch.get_device_module(device)
        allocated = module.memory_allocated(device)
        used, free = (
            allocated + GPU_CONTEXT,
            module.mem_get_info(device)[0] + module.memory_reserved(device) - allocated,
        )
    return used, int(free * (1 - _KEPT_FREE))


def memory_in_use(device: torch.device) -> int:
    """Between two updates little is allocated, so on a GPU this is what torch has reserved."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else used_and_free(device)[0]


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


def optimizer_ratio(args: TrainingArguments, optimizer: torch.optim.Optimizer | None = None) -> float:
    """Return the size of the optimizer's state, as a multiple of the trained weights', from a step on one matrix."""
    name = str(args.optim).lower()
    if getattr(args, "memory_limit", None) is None and any(word in name for word in ("paged", "galore", "apollo")):
        return 0  # it pages its state out or projects it, so its size is no reason to refuse
    if "8bit" in name or "4bit" in name:  # their steps may need a GPU
        return 0.5
    weight = nn.Parameter(torch.zeros(256, 256))
    weight.grad = torch.ones_like(weight)
    try:
        kind, options = (
            (type(optimizer), optimizer.defaults) if optimizer else Trainer.get_optimizer_cls_and_kwargs(args)
        )
        trial = kind([{"params": [weight], **options}], **({} if optimizer else options))
        trial.step()
    except Exception:  # it needs the model, or a library or device that isn't here
        return 2.0
    return sum(part.nbytes for part in trial.state[weight].values() if torch.is_tensor(part)) / weight.nbytes

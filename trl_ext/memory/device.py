"""What a process has of its device's memory, and what an optimizer will take."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from trl_ext.core import Hardware, as_size
from trl_ext.memory.cgroups import cgroup_limit

# An allowance for the driver's context and the libraries' workspaces, which torch doesn't count.
GPU_CONTEXT = 600 << 20
_KEPT_FREE = 0.05
_GLIBC = ctypes.CDLL(None) if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "malloc_trim") else None
_M_MMAP_THRESHOLD = -3  # as in malloc.h


def limit_of(args: TrainingArguments) -> int | None:
    limit = getattr(args, "memory_limit", None)
    return None if limit is None else as_size("memory_limit", limit)


def total_memory(hardware: Hardware) -> int:
    """Return a process's share of its device's whole memory, which is the same on all ranks and at any time."""
    if hardware.device_type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    if hardware.device_type == "mps":
        return torch.mps.recommended_max_memory()
    return host_memory() // hardware.processes


def host_memory() -> int:
    total = psutil.virtual_memory().total
    return min(total, cgroup_limit() or total)


def keep_to(limit: int | None, device: torch.device) -> None:
    """Under a limit on a CPU, let freed tensors leave the process. glibc would keep those of up to 32 MiB."""
    if not (limit and device.type == "cpu"):
        return
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    # In bfloat16, oneDNN and torch would keep 0.6 MiB for each of 1,024 shapes. They read these at their first product.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")


@contextmanager
def allocator_capped(limit: int | None, device: torch.device) -> Iterator[None]:
    """Keep what torch reserves on a GPU within the limit. It would cache freed blocks until the card is full."""
    if not (limit and device.type == "cuda"):
        yield
        return
    index = torch.cuda.current_device() if device.index is None else device.index
    before, total = torch.cuda.get_per_process_memory_fraction(index), torch.cuda.mem_get_info(index)[1]
    torch.cuda.set_per_process_memory_fraction(min(before, max(limit - GPU_CONTEXT, 0) / total), index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, index)


def room_on_the_host() -> int:
    """Return the most that this process could still get, with swap. macOS adds swap as it is needed."""
    if sys.platform == "darwin":
        return sys.maxsize
    return host_memory() - psutil.Process().memory_info().rss + psutil.swap_memory().free


def used_and_free(device: torch.device) -> tuple[int, int]:
    """Return the bytes that this process uses, and those that it could still have, less a margin."""
    if device.type == "cpu":
        if _GLIBC:  # what a trial has freed would count as in use
            _GLIBC.malloc_trim(0)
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
    """Between two optimizer steps little is allocated, so on a GPU this is what torch has reserved."""
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else used_and_free(device)[0]


def is_out_of_memory(error: BaseException) -> bool:
    """torch has no error class for the CPU's allocator, MPS or cuBLAS, so only their words tell."""
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


def optimizer_ratio(args: TrainingArguments, optimizer: torch.optim.Optimizer | None = None) -> float:
    """Return the size of the optimizer's state, as a multiple of the trained weights', from a step on one matrix."""
    name = str(args.optim).lower()
    if limit_of(args) is None and any(word in name for word in ("paged", "galore", "apollo")):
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

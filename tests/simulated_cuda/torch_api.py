"""Let `torch.cuda` answer for the simulated card."""

import contextlib
import os
from types import SimpleNamespace

from simulated_cuda.card import CONTEXT, NAME, TOTAL, counts, shim

# isort: split
import torch

with contextlib.suppress(ImportError):
    import bitsandbytes  # noqa: F401  (before it can see a GPU, so that its plain-torch kernels are used)

import simulated_cuda.kernels  # noqa: F401

CAPABILITY = (7, 5) if NAME == "t4" else (8, 9)
PROPERTIES = SimpleNamespace(name=f"simulated {NAME}", total_memory=TOTAL, major=CAPABILITY[0], minor=CAPABILITY[1])
vars(PROPERTIES).update(multi_processor_count=100, memory_clock_rate=10501000, memory_bus_width=384)


class _Device(contextlib.nullcontext):
    pass


def _nothing(*_, **__):
    pass


def _pinned(tensor, *_):
    made = tensor.clone()
    made.was_pinned = True
    return made


MEMORY = {
    "memory_allocated": lambda device=None: counts.live,
    "memory_reserved": lambda device=None: counts.live,
    "max_memory_allocated": lambda device=None: counts.peak,
    "reset_peak_memory_stats": lambda device=None: setattr(counts, "peak", counts.live),
    "empty_cache": _nothing,
}
RANDOM = {
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state_all": lambda states: torch.set_rng_state(states[0]),
}
vars(torch.cuda).update(
    MEMORY | RANDOM,
    **dict.fromkeys(("_lazy_init", "init", "synchronize", "manual_seed", "manual_seed_all"), _nothing),
    _initialized=True,
    is_available=lambda: True,
    is_initialized=lambda: True,
    device=_Device,
    device_count=lambda: int(os.environ.get("SIMULATED_GPUS", 1)),
    current_device=lambda: shim.current_device(),
    set_device=lambda device: shim.set_device(device if isinstance(device, int) else torch.device(device).index or 0),
    get_device_capability=lambda device=None: CAPABILITY,
    get_device_name=lambda device=None: PROPERTIES.name,
    get_device_properties=lambda device=None: PROPERTIES,
    is_bf16_supported=lambda including_emulation=True: NAME != "t4" or including_emulation,
    is_current_stream_capturing=lambda: False,
    mem_get_info=lambda device=None: (TOTAL - CONTEXT - counts.live, TOTAL),
    get_per_process_memory_fraction=lambda device=None: counts.fraction,
    set_per_process_memory_fraction=lambda fraction, device=None: setattr(counts, "fraction", fraction),
)
vars(torch.cuda.random).update(RANDOM)
vars(torch.accelerator).update(MEMORY, get_memory_info=torch.cuda.mem_get_info)
torch.cuda.memory.mem_get_info = torch.cuda.mem_get_info
torch.Tensor.pin_memory = _pinned
# torch.load leaves a saved GPU tensor on the host, and load_state_dict moves it.
torch.serialization.register_package(1, _nothing, lambda storage, place: storage if place.startswith("cuda") else None)

"""The card's memory, and the counts of what it is asked to do. Import this before torch."""

import ctypes
import os
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field

from simulated_cuda import compiled_shim

shim = ctypes.CDLL(compiled_shim(), ctypes.RTLD_GLOBAL)

import torch  # noqa: E402

NAME = os.environ.get("SIMULATED_CARD", "ampere")
TOTAL, CONTEXT = int(float(os.environ.get("SIMULATED_BYTES", 24 << 30))), 600 << 20
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
_pointer_in.restype, _pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


@dataclass
class Counts:
    live: int = 0  # bytes
    peak: int = 0
    fraction: float = 1.0  # of the card that the allocator may use
    kernels: Counter = field(default_factory=Counter)
    moved: Counter = field(default_factory=Counter)  # the bytes that each kind of kernel reads and writes
    syncs: Counter = field(default_factory=Counter)  # by the line that waits for the device
    devices: set = field(default_factory=set)  # that have held a tensor

    def reset(self):
        for counter in (self.kernels, self.moved, self.syncs):
            counter.clear()
        self.peak = self.live

    def note_a_sync(self):
        frame = sys._getframe(1)
        while frame and any(part in frame.f_code.co_filename for part in ("simulated_cuda", "/torch/", "contextlib")):
            frame = frame.f_back
        self.syncs[
            f"{frame.f_code.co_filename.rpartition('packages/')[2]}:{frame.f_lineno}" if frame else "autograd"
        ] += 1

    def free(self, size):
        self.live -= size


counts = Counts()


def _relabelled(tensor, kind, index):
    capsule = torch._C._to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_pointer_in(capsule, b"dltensor") + 8)
    device[0], device[1] = kind, index
    return torch._C._from_dlpack(capsule)


def on_the_host(tensor):
    return _relabelled(tensor, _DLPACK_CPU, 0)


def on_the_card(tensor, index):
    index = shim.current_device() if index is None else index
    made = _relabelled(tensor, _DLPACK_CUDA, index)
    size = -(-made.untyped_storage().nbytes() // 512) * 512
    if counts.live + size > min(TOTAL - CONTEXT, counts.fraction * TOTAL):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
    counts.live += size
    counts.peak = max(counts.peak, counts.live)
    counts.devices.add(index)
    weakref.finalize(made.untyped_storage(), counts.free, size).atexit = False
    return made

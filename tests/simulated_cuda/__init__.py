"""A "cuda" device with real values, on a CPU build of torch. `python -m simulated_cuda SCRIPT` runs a script on it.

Tensors are plain tensors on cuda:N whose memory is the host's. Autocast, the loss scaler and autograd's device thread are
torch's own. Mixing devices raises, and so does a full card. It shows nothing of speed, real kernels' rounding,
fragmentation or NCCL, and its SDPA is the math kernel. So a result on it is never a result on a GPU.

SIMULATED_CARD is ampere or t4, SIMULATED_BYTES its memory, and SIMULATED_GPUS their number.
"""

import hashlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

_TORCH = Path(importlib.util.find_spec("torch").submodule_search_locations[0])
IS_POSSIBLE = sys.platform == "linux" and bool(shutil.which("g++")) and not (_TORCH / "lib/libtorch_cuda.so").exists()


def compiled_shim():
    """It is compiled once for each build of torch, beside the environment if that can be written."""
    source = Path(__file__).with_name("shim.cpp")
    key = hashlib.sha256(source.read_bytes() + (_TORCH / "version.py").read_bytes()).hexdigest()[:16]
    folder = Path(sys.prefix if sys.prefix != sys.base_prefix else tempfile.mkdtemp())
    shim = folder / f"simulated-cuda-{key}.so"
    with FileLock(shim.with_suffix(".lock")):
        if not shim.exists():
            partial, libraries = shim.with_suffix(".partial"), _TORCH / "lib"
            flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{_TORCH / 'include'}"]
            linked = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10"]
            subprocess.run(["g++", *flags, source, *linked, "-o", partial], check=True)
            partial.rename(shim)
    return shim

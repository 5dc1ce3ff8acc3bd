import os
import runpy
import sys

os.environ["TORCHDYNAMO_DISABLE"] = "1"
os.environ.setdefault("USE_HUB_KERNELS", "NO")

import simulated_cuda.torch_api  # noqa: E402, F401

del sys.argv[0]
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")

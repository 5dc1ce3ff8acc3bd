"""`trl-ext` under `accelerate launch`, with FSDP on CPU ranks. accelerate only sets that up for GPUs.

With AS_ON_GPUS, the plan is made for GPUs with that many bytes too few for a whole copy of the model.
"""

import sys

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

from trl_ext.cli import main

start = AcceleratorState.__init__


def start_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
    start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        self.fsdp_plugin, self.distributed_type = fsdp_plugin, DistributedType.FSDP
        PartialState().distributed_type = DistributedType.FSDP
        if self.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self.mixed_precision)


if __name__ == "__main__":
    AcceleratorState.__init__ = start_with_fsdp
    sys.exit(main(sys.argv[1:]))

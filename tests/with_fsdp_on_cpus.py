"""Run by `accelerate launch`: each argument is a command line of `trl-ext`, with FSDP on CPU ranks.

accelerate only sets that up for GPUs. With TOO_LARGE, the plan is told that only a sharded model fits. With STOP_AT,
rank 1 gets a SIGTERM at that step of the last command.
"""

import os
import signal
import sys

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

from trl_ext.cli import main
from trl_ext.memory import Forecast
from trl_ext.planning import sharding
from trl_ext.planning.progress import Progress

start = AcceleratorState.__init__


def start_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
    start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        self.fsdp_plugin, self.distributed_type = fsdp_plugin, DistributedType.FSDP
        PartialState().distributed_type = DistributedType.FSDP
        if self.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self.mixed_precision)


def stop(self, args, state, *_, **__):
    if args.process_index == 1 and str(state.global_step + 1) == os.environ.get("STOP_AT"):
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    AcceleratorState.__init__ = start_with_fsdp
    if os.environ.get("TOO_LARGE"):
        sharding.may_shard = lambda options, _: "fsdp" not in options.given
        Forecast.fits_in = lambda *_, sharded=False: sharded
    statuses = [main(command.split()) for command in sys.argv[1:-1]]
    Progress.on_step_begin = stop
    print("Statuses:", *statuses, main(sys.argv[-1].split()), flush=True)

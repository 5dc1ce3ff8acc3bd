"""One estimate of a run's memory, from the real model or a weightless one, and the micro-batch sizes that follow."""

from trl_ext.memory.batching import Batcher
from trl_ext.memory.device import (
    GPU_CONTEXT,
    allocator_capped,
    host_memory,
    is_out_of_memory,
    keep_to,
    limit_of,
    memory_in_use,
    optimizer_ratio,
    room_on_the_host,
    total_memory,
)
from trl_ext.memory.estimate import plan_before_step_one
from trl_ext.memory.evaluating import EvalMemory
from trl_ext.memory.forecast import Forecast, MemoryEstimate
from trl_ext.memory.plan import MOST_TOKENS, Budget, MemoryPlan
from trl_ext.memory.trace import Untraceable
from trl_ext.memory.weightless import ModelShape
from trl_ext.memory.workload import Workload, distinct_share, row_lengths

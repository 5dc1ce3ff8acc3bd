"""Count the FLOPs of matrix products and attention, with the operators that torch's counter leaves out."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from trl_ext.memory.stages import Stage, Stages

Shape = Sequence[int]


def _added_product(total: Shape, left: Shape, right: Shape, *_: object, **__: object) -> int:
    return 2 * left[0] * left[1] * right[1]


def _experts(left: Shape, right: Shape, *_: object, **__: object) -> int:
    """Each row meets one expert's matrix. For the matrices' gradient, each row adds to one of them."""
    return 2 * left[-2] * left[-1] * right[-1]


def _attention(query: Shape, key: Shape, *_: object, **__: object) -> int:
    return 2 * query[0] * query[1] * query[2] * key[2] * query[3]  # two products, over the causal half


def _attention_backward(gradient: Shape, query: Shape, key: Shape, *_: object, **__: object) -> int:
    return 5 * _attention(query, key) // 2


def count_flops(run: Callable[[], None], stages: Stages) -> int:
    aten = torch.ops.aten
    further = {
        aten.addmm_: _added_product,
        aten._grouped_mm: _experts,
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    }
    counter = FlopCounterMode(display=False, custom_mapping=further)
    starts: dict[Stage, int] = {}
    with counter, stages.announced(lambda stage: starts.update({stage: counter.get_total_flops()})):
        run()
    flops = dict(zip(starts, np.diff([*starts.values(), counter.get_total_flops()]).tolist(), strict=True))
    return sum(flops[stages.stand_in(stage) or stage] for stage in flops)

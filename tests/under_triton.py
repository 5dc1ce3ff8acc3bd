"""TRL's Triton output layer, which a GPU uses for sharded and unfolded steps, under Triton's interpreter."""

import triton.language as tl
import trl
import trl.kernels.chunked_logprob as kernels
import trl.trainer.utils
from folds import assert_same_steps, model, run, stock
from triton.language.extra import libdevice

from trl_ext import SFTTrainer


class Own(SFTTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


if __name__ == "__main__":
    expected, calls = stock(), []
    kernels._use_triton = trl.trainer.utils._use_triton = lambda *_: calls.append(1) or True
    libdevice.expm1 = lambda x: tl.exp(x) - 1
    for options in ({}, {"packing": True, "max_length": 256}):
        ours = run(Own, model(), **options)
        assert calls and not ours.warnings and ours.tokens[0] < 8 * 27
        assert_same_steps(ours, expected)

"""Decide whether an optimizer step takes our path: one prefix tree over all its batches, with our own loss.

Otherwise each batch goes through TRL's `compute_loss`. The trainer and the memory estimate both ask here. Each list
names what is supported, so whatever a newer TRL or transformers adds takes their path until it is listed.
"""

from collections.abc import Collection

import trl
from torch import nn

from trl_ext.core import Hardware
from trl_ext.errors import warn
from trl_ext.fold.probe import LossFunction
from trl_ext.fold.scorer import Scorer
from trl_ext.images import Vision

_LOSS_TYPES = ("nll",)
# These step once the backward pass is over. LOMO and the layerwise optimizers step inside it.
_OPTIMIZERS = """
    adafactor adagrad adamw_8bit adamw_anyprecision adamw_bnb_8bit adamw_torch adamw_torch_4bit adamw_torch_8bit
    adamw_torch_fused adamw_torch_npu_fused adamw_torch_xla ademamix ademamix_8bit apollo_adamw galore_adafactor
    galore_adamw galore_adamw_8bit grokadamw lion_32bit lion_8bit paged_adamw_32bit paged_adamw_8bit
    paged_ademamix_32bit paged_ademamix_8bit paged_lion_32bit paged_lion_8bit rmsprop rmsprop_bnb rmsprop_bnb_32bit
    rmsprop_bnb_8bit schedule_free_adamw schedule_free_radam schedule_free_sgd sgd stable_adamw
"""


def steps_after_backward(args: trl.SFTConfig) -> bool:
    return args.optim in _OPTIMIZERS.split()


def other_loss(args: trl.SFTConfig) -> str | None:
    """Return the option that makes the loss something other than cross-entropy, if one does."""
    if args.loss_type not in _LOSS_TYPES:
        return f"loss_type={args.loss_type!r}"
    return "label_smoothing_factor" if args.label_smoothing_factor else None


def takes_our_step(
    args: trl.SFTConfig,
    hardware: Hardware,
    scorer: Scorer,
    *,
    own_code: Collection[str] = (),
    trls_loss: LossFunction | None = None,
    wrapper: nn.Module | None = None,
    vision: Vision | None = None,
) -> bool:
    """Every rank must call this, as it may probe the model.

    Args:
        own_code: The user's functions that our step would not call, such as a subclass's `compute_loss`.
        trls_loss: TRL's `compute_loss`, which ours must match. A weightless (fake-tensor) model has no loss to compare.
        wrapper: What to call in place of the model, if that is sharded.
    """
    is_supported = (
        other_loss(args) is None
        and not own_code
        and steps_after_backward(args)
        and not args.neftune_noise_alpha  # its noise depends on the batch's padded length
        and not args.activation_offloading
        and not hardware.is_sequence_parallel
        and not hardware.is_tensor_parallel
        and not getattr(scorer.model, "is_distributed_loading_by_transformers", False)
        and scorer.shares_across_batches(wrapper=wrapper, vision=vision)
    )
    if not is_supported:
        return False
    if trls_loss and (difference := scorer.loss_difference(trls_loss, wrapper)):
        warn(f"Each batch goes through TRL's own compute_loss, which is slower: {difference}.")
        return False
    return True

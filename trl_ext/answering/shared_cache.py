"""A KV cache that holds the batch's shared prefix once, and attention that reads it once for all rows.

With a copy for each row, as transformers' own cache has, each new token would move all those copies twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PretrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

_IMPLEMENTATION = "trl_ext_shared_prefix"
_stock_attention = AttentionInterface()["sdpa"]


class _Layer(DynamicLayer):
    """Its own `keys` and `values` are those after the prefix."""

    def __init__(self, prefix: DynamicLayer, is_read_apart: bool) -> None:
        super().__init__()
        self.prefix, self.is_read_apart = (prefix.keys, prefix.values), is_read_apart

    def get_seq_length(self) -> int:
        return self.prefix[0].shape[-2] + super().get_seq_length()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        own = super().update(key_states, value_states, *args, **kwargs)
        if self.is_read_apart and key_states.shape[-2] == 1:
            own[0].shared_prefix = self.prefix  # a layer hands the attention function nothing else of its cache
            return own
        pairs = zip(self.prefix, own, strict=True)
        return tuple(torch.cat([shared.expand(len(rest), -1, -1, -1), rest], -2) for shared, rest in pairs)


def cache_after(prefix: Cache, config: PretrainedConfig) -> Cache:
    """Return a cache for rows that go on from the one row of `prefix`. No sliding window may fill up in it."""
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in prefix.layers):
        raise NotImplementedError("only attention can skip the padding after a prefix")
    is_read_apart = config.get_text_config()._attn_implementation == _IMPLEMENTATION
    return Cache([_Layer(layer, is_read_apart) for layer in prefix.layers])


@contextmanager
def shared_prefix_attention(config: PretrainedConfig) -> Iterator[None]:
    """Use ours in the place of SDPA for the block. Any other back end gets the prefix joined to each row."""
    text_config = config.get_text_config()
    previous = text_config._attn_implementation
    text_config._attn_implementation = _IMPLEMENTATION if previous == "sdpa" else previous
    try:
        yield
    finally:
        text_config._attn_implementation = previous


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if not hasattr(key, "shared_prefix"):
        return _stock_attention(module, query, key, value, attention_mask, **kwargs)
    (shared_keys, shared_values), (rows, heads, _, size) = key.shared_prefix, query.shape
    groups, length = key.shape[1], shared_keys.shape[-2]
    with torch.autocast(query.device.type, enabled=False):  # as SDPA does, it takes the softmax of float32 scores
        queries = query.float().view(rows, groups, -1, size) * (kwargs.get("scaling") or size**-0.5)
        own = queries @ key.float().mT
        if attention_mask is not None:
            own = own.masked_fill(~attention_mask[..., length:], -torch.inf)
        shared = torch.einsum("rghd,gkd->rghk", queries, shared_keys[0].float())
        weights = torch.cat([shared, own], -1).softmax(-1)
        output = torch.einsum("rghk,gkd->rghd", weights[..., :length], shared_values[0].float())
        output = output + weights[..., length:] @ value.float()
    return output.reshape(rows, 1, heads, -1).to(value.dtype), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])

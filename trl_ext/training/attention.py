"""Attention within each document of a pack, so that a pack costs its documents' squares and not its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig

IMPLEMENTATION = "trl_ext_documents"

_stock_attention, _stock_mask = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]


class _LazyMask:
    """Stands in for the dense mask, and builds only the blocks that a plain causal mask can't express."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.window: int | None = arguments.get("local_size")
        self.is_custom = bool(arguments.get("use_vmap"))  # the model laid a pattern of its own over the mask
        self.lengths: list[int] | None = None  # read from the device once, not in each layer
        self._blocks: dict[int, torch.Tensor] = {}

    def block(self, start: int, length: int) -> torch.Tensor | None:
        if not self.is_custom and (self.window is None or length <= self.window):
            return None
        if start not in self._blocks:
            row, at = divmod(start, self.arguments["q_length"])
            extent = {"q_length": length, "kv_length": length, "q_offset": at, "kv_offset": at}
            self._blocks[start] = _stock_mask(**self.arguments | extent | {"allow_is_causal_skip": False})[
                row : row + 1
            ]
        return self._blocks[start]


def _mask(**arguments: Any) -> Any:
    is_one_whole_pass = arguments.get("attention_mask") is None and arguments["q_length"] == arguments["kv_length"]
    return _LazyMask(arguments) if is_one_whole_pass else _stock_mask(**arguments)


def _attend(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    mask, boundaries = attention_mask, kwargs.get("cu_seq_lens_q")
    if not isinstance(mask, _LazyMask):
        return _stock_attention(module, query, key, value, mask, **kwargs)
    if boundaries is None or kwargs.get("position_bias") is not None or key.shape[2] != query.shape[2]:
        return _stock_attention(module, query, key, value, _stock_mask(**mask.arguments), **kwargs)
    if mask.lengths is None:
        mask.lengths = [length for length in boundaries.diff().tolist() if length]
    rows, heads, width, _ = query.shape
    flat = [states.transpose(1, 2).flatten(0, 1) for states in (query, key, value)]  # tokens, heads, features
    if _varlen_applies(query, value, mask, kwargs):
        output = _attend_varlen(flat, mask, boundaries, kwargs.get("scaling"))
    else:
        outputs, start = [], 0
        # One `split` has one `cat` for a gradient, where a slice per document would each make a pack-sized one.
        for length, *document in zip(mask.lengths, *(states.split(mask.lengths) for states in flat), strict=True):
            states = [part.transpose(0, 1)[None] for part in document]
            outputs.append(_stock_attention(module, *states, mask.block(start, length), **kwargs)[0][0])
            start += length
        output = torch.cat(outputs)
    return output.reshape(rows, width, heads, -1), None


def _compute_dtype(value: torch.Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else value.dtype


def _varlen_applies(query: torch.Tensor, value: torch.Tensor, mask: _LazyMask, kwargs: dict[str, Any]) -> bool:
    """The fused kernel needs half precision and Ampere or later, and has no dropout and no pattern but a window."""
    return (
        query.is_cuda
        and torch.__version__ >= (2, 13)
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and _compute_dtype(value) in (torch.float16, torch.bfloat16)
        and query.shape[-1] == value.shape[-1] <= 256
        and query.shape[-1] % 8 == 0
        and not kwargs.get("dropout")
        and not mask.is_custom
        and mask.window in (None, kwargs.get("sliding_window"))
    )


def _attend_varlen(
    flat: list[torch.Tensor], mask: _LazyMask, boundaries: torch.Tensor, scale: float | None
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = flat
    lengths = mask.lengths or []
    edges, longest = boundaries[: len(lengths) + 1].to(query.device), max(lengths)  # TRL pads them with empty documents
    states = [part.to(_compute_dtype(value)) for part in flat]
    window = (mask.window - 1 if mask.window else -1, 0)
    grouped = query.shape[1] != key.shape[1]
    return varlen_attn(*states, edges, edges, longest, longest, scale=scale, window_size=window, enable_gqa=grouped)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)


@contextmanager
def per_document_attention(config: PretrainedConfig) -> Iterator[None]:
    """Switch for one step alone, so that `generate` and the saved config never see it."""
    text_config = config.get_text_config()
    previous, text_config._attn_implementation = text_config._attn_implementation, IMPLEMENTATION
    try:
        yield
    finally:
        text_config._attn_implementation = previous

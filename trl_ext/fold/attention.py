"""Attention over a prefix tree: each token attends to the earlier tokens of its own sequence, wherever they lie."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig

from trl_ext.core import offsets_of, sent_to
from trl_ext.fold import varlen
from trl_ext.fold.recurrence import BOUNDARY_ARGUMENTS
from trl_ext.fold.tree import Tree

IMPLEMENTATION = "trl_ext_tree"
_BLOCK_QUERIES = 192
_PASSED_THROUGH = {"position_ids", "cache_position", "num_items_in_batch", "shift_labels", *BOUNDARY_ARGUMENTS}
# cuDNN is left out, as it would build a graph for each length.
_BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_stock_attention, _stock_mask = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]


class TreeMask:
    """This replaces the dense mask. A model that computes with its mask fails on it, which turns prefix sharing off.

    It isn't a dataclass, as FSDP2 would copy one for each layer, and the tree would lose its cache.
    """

    def __init__(self, tree: Tree, may_use_varlen: bool, window: int | None = None) -> None:
        self.tree, self.may_use_varlen, self.window = tree, may_use_varlen, window

    def __getitem__(self, index: tuple[object, ...]) -> "TreeMask":
        """Layers that share a KV cache slice their mask to the queries, which here leaves it whole."""
        if not all(isinstance(part, slice) and not part.start and part.stop is None for part in index):
            raise NotImplementedError("it slices its attention mask")
        return self


current_mask: ContextVar[TreeMask | None] = ContextVar("current_mask", default=None)


def _mask(**arguments: Any) -> TreeMask | Tensor | None:
    if (mask := current_mask.get()) is None:
        return _stock_mask(**arguments)
    window = arguments.get("local_size")
    if arguments.get("use_vmap") or window not in (None, getattr(arguments["config"], "sliding_window", None)):
        raise NotImplementedError("its attention has a pattern other than a sliding window")
    return TreeMask(mask.tree, mask.may_use_varlen, window)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **kwargs: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, TreeMask):
        if current_mask.get():
            raise NotImplementedError("it makes a mask of its own")
        return _stock_attention(module, query, key, value, attention_mask, **kwargs)
    # Such as a bias, or the keys that a sparse attention picks. These may only matter on texts longer than the probe's.
    unknown = [name for name, arg in kwargs.items() if isinstance(arg, Tensor) and name not in _PASSED_THROUGH]
    if unknown or kwargs.get("softcap") or key.shape[2] != query.shape[2]:
        raise NotImplementedError(f"its attention takes {', '.join(unknown) or 'a softcap or extra keys'}")
    batch_size, heads, seq_len, _ = query.shape
    query, key, value = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    output = attend(query, key, value, attention_mask, kwargs.get("scaling"), kwargs.get("dropout", 0.0))
    return output.reshape(batch_size, seq_len, heads, -1), None


def attend(query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float | None, dropout: float) -> Tensor:
    """Attend along the paths of the mask's tree. Each tensor has the shape (nodes, heads, head_dim)."""
    dtype = compute_dtype(value)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    is_causal = mask.tree.spans_under(mask.window) is None
    if mask.may_use_varlen and is_causal and not dropout and varlen.applies(query, value):
        return varlen.attend(query, key, value, mask.tree, scale, mask.window)
    if query.device.type != "cpu":  # there, grouped heads can send SDPA to its math kernel, whose memory is quadratic
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    blocks = mask.tree.cached(_blocks, mask.window, query.device, dtype)
    options = {"dropout_p": dropout, "scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    parts = blocks.queries.of(query), blocks.keys.of(key), blocks.keys.of(value)
    outputs = []
    with sdpa_kernel(_BACK_ENDS) if query.is_cuda else nullcontext():
        for bias, skipped, is_reversed, *states in zip(*blocks[2:], *parts, strict=True):
            states = [part.transpose(0, 1)[None] for part in states]
            output = scaled_dot_product_attention(*states, bias, is_causal=bias is None, **options)[0].transpose(0, 1)
            if skipped:
                output = output[skipped:]
            outputs.append(output.flip(0) if is_reversed else output)
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def compute_dtype(states: Tensor) -> torch.dtype:
    kind = states.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else states.dtype


class _Parts:
    """Gather once and split: a slice for each block would each allocate a full-sized gradient."""

    def __init__(self, nodes: list[np.ndarray], size: int, device: torch.device) -> None:
        self.sizes = list(map(len, nodes))
        joined = np.concatenate(nodes)
        self.index = None if np.array_equal(joined, np.arange(size)) else sent_to(joined, device)

    def of(self, states: Tensor) -> tuple[Tensor, ...]:
        return (states if self.index is None else states.index_select(0, self.index)).split(self.sizes)


class _Blocks(NamedTuple):
    queries: _Parts
    keys: _Parts
    biases: list[Tensor | None]
    skipped: list[int]  # how many leading queries only complete a causal square
    is_reversed: list[bool]  # whether the queries come last to first


def _blocks(tree: Tree, window: int | None, device: torch.device, dtype: torch.dtype) -> _Blocks:
    """Divide the tree into calls of SDPA.

    A segment with a short shared prefix attends causally over its whole sequence: a square. Others go in blocks under a
    small mask. In depth-first order, all that a block attends to lies in the block, or on the path to its first node.
    """
    positions, spans = tree.positions, tree.spans_under(window)
    last_to_see = np.zeros(len(positions), np.int64)
    blocks: list[tuple[int, int, np.ndarray, bool]] = []  # first node, end, ancestors, whether it is a square
    edges = offsets_of(tree.segment_lengths).tolist()
    for path, shared, (start, end) in zip(tree.paths, tree.shared, pairwise(edges), strict=True):
        last_to_see[path] = end - 1
        is_windowed = window is not None and len(path) > window
        step = max(window, _BLOCK_QUERIES) if window and is_windowed else end - start
        if spans is not None and spans[start:end].any():
            blocks += [(a, b, path[: positions[a]], False) for a, b in pairwise(_around_spans(spans, start, end, step))]
        elif shared <= end - start and not is_windowed:
            blocks.append((start, end, path[:shared], True))
        elif blocks and not blocks[-1][3] and end - blocks[-1][0] <= _BLOCK_QUERIES:
            blocks[-1] = (blocks[-1][0], end, blocks[-1][2], False)
        else:
            blocks += [(at, min(at + step, end), path[: positions[at]], False) for at in range(start, end, step)]
    queries, keys, skipped, is_reversed = [], [], [], []
    biases: list[Tensor | None] = []
    for start, end, ancestors, is_square in blocks:
        nodes = np.arange(start, end)
        if window:
            ancestors = ancestors[max(0, positions[nodes].min() - window + 1) :]
        seen = np.concatenate([ancestors, nodes])
        looks_ahead = spans is not None and spans[start:end].any()
        is_chain = not is_square and not window and not looks_ahead and positions[end - 1] == len(seen) - 1
        keys.append(seen)
        is_reversed.append(is_chain and device.type != "cuda")
        skipped.append(len(ancestors) if is_square else 0)
        if is_square:
            queries.append(seen)
            biases.append(None)
        elif is_chain:
            queries.append(nodes[::-1] if is_reversed[-1] else nodes)
            biases.append(_causal_after_a_prefix(len(nodes), len(seen), device, dtype))
        else:
            sees = (seen <= nodes[:, None]) & (nodes[:, None] <= last_to_see[seen])
            if spans is not None:
                sees |= (spans[seen] == spans[nodes, None]) & (spans[seen] > 0)
            if window:
                sees &= positions[nodes, None] - positions[seen] < window
            queries.append(nodes)
            biases.append(torch.where(sent_to(sees, device), 0.0, -math.inf).to(dtype))
    size = len(positions)
    return _Blocks(_Parts(queries, size, device), _Parts(keys, size, device), biases, skipped, is_reversed)


def _around_spans(spans: np.ndarray, start: int, end: int, step: int) -> list[int]:
    """Cut a segment at the edges of its bidirectional spans, and elsewhere every `step` nodes.

    >>> _around_spans(np.array([0, 1, 1, 1, 0, 0, 0]), 0, 7, 2)
    [0, 1, 4, 6, 7]
    """
    edges = np.flatnonzero(np.diff(spans[start:end])) + start + 1
    return sorted({*edges.tolist(), *(at for at in range(start, end, step) if not spans[at]), start, end})


def _causal_after_a_prefix(queries: int, keys: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a mask that takes no memory. Off CUDA it is for reversed queries, whose rows are windows on one vector."""
    if device.type == "cuda":
        return causal_lower_right(queries, keys)
    vector = torch.where(torch.arange(queries + keys, device=device) < keys, 0.0, -math.inf).to(dtype)
    return vector.as_strided((queries, keys), (1, 1))


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)


@contextmanager
def tree_attention(config: PretrainedConfig) -> Iterator[None]:
    """Use our attention for the block alone, so that `generate` and callbacks never see it."""
    text_config = config.get_text_config()
    previous = text_config._attn_implementation
    text_config._attn_implementation = IMPLEMENTATION
    try:
        yield
    finally:
        text_config._attn_implementation = previous

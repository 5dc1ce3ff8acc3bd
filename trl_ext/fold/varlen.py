"""Attention over a prefix tree on CUDA, by torch's variable-length flash kernel.

A segment's queries attend to the keys of its whole sequence. The kernel aligns its causal mask and its window to the
last key, so no mask is built.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_ext.core import offsets_of, sent_to
from trl_ext.fold.tree import Tree

# This bounds the copies of shared keys that exist at one time.
KEYS_PER_CALL = 1 << 16


def applies(query: Tensor, value: Tensor) -> bool:
    """The kernel needs half precision and Ampere or later."""
    return (
        query.is_cuda
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.shape[-1] == value.shape[-1] <= 256
        and query.shape[-1] % 8 == 0
    )


class _Call(NamedTuple):
    key_nodes: Tensor | None  # None where the keys are the queries' own
    query_edges: Tensor
    key_edges: Tensor
    longest_query: int
    longest_key: int


def attend(query: Tensor, key: Tensor, value: Tensor, tree: Tree, scale: float | None, window: int | None) -> Tensor:
    if torch.__version__ < (2, 13):  # the kernel supports grouped-query attention from then on
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    sizes, calls = tree.cached(_calls, query.device)
    left = window - 1 if window else -1
    parts = zip(query.split(sizes), calls, strict=True)
    outputs = [_forward(part, key, value, *call, scale, left)[0] for part, call in parts]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _calls(tree: Tree, device: torch.device) -> tuple[list[int], list[_Call]]:
    queries, keys = np.array(tree.segment_lengths), np.array([len(path) for path in tree.paths])
    shares = any(tree.shared)
    cuts = (np.flatnonzero(np.diff(offsets_of(keys)[:-1] // KEYS_PER_CALL)) + 1).tolist() if shares else []
    sizes, calls = [], []
    for a, b in pairwise([0, *cuts, len(keys)]):
        nodes = sent_to(np.concatenate(tree.paths[a:b]), device) if shares else None
        query_edges, key_edges = (sent_to(offsets_of(n[a:b]).astype(np.int32), device) for n in (queries, keys))
        sizes.append(int(queries[a:b].sum()))
        calls.append(_Call(nodes, query_edges, key_edges, int(queries[a:b].max()), int(keys[a:b].max())))
    return sizes, calls


def _gathered(key: Tensor, value: Tensor, nodes: Tensor | None) -> tuple[Tensor, Tensor]:
    return (key, value) if nodes is None else (key.index_select(0, nodes), value.index_select(0, nodes))


# A custom operator keeps no gathered key for the backward pass. And TRL's selective checkpointing saves the
# output of operators with "flash_attn" in their name, where it would recompute torch's.
@torch.library.custom_op("trl_ext::flash_attn_on_paths", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_nodes: Tensor | None,
    query_edges: Tensor,
    key_edges: Tensor,
    longest_query: int,
    longest_key: int,
    scale: float | None,
    left: int,
) -> tuple[Tensor, Tensor]:
    # Not torch's `varlen_attn`, which may pick cuDNN, whose causal mask is aligned to the first key.
    arguments = (query, *_gathered(key, value, key_nodes), query_edges, key_edges, longest_query, longest_key)
    return torch.ops.aten._flash_attention_forward(*arguments, 0.0, left < 0, False, **_options(scale, left))[:2]


def _options(scale: float | None, left: int) -> dict[str, float | None]:
    return {"scale": scale, "window_size_left": left, "window_size_right": 0}


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.numbers = inputs[6:]


def _backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, nodes, query_edges, key_edges, output, logsumexp = ctx.saved_tensors
    longest_query, longest_key, scale, left = ctx.numbers
    states = (grad_output.contiguous(), query, *_gathered(key, value, nodes), output, logsumexp)
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device)
    layout = (query_edges, key_edges, longest_query, longest_key)
    grad_query, *grad_kv = torch.ops.aten._flash_attention_backward(
        *states, *layout, 0.0, left < 0, no_dropout, query.new_empty(0), **_options(scale, left)
    )
    if nodes is not None:  # summed in fp32, as a shared key may have thousands of copies
        grad_kv = [
            key.new_zeros(key.shape, dtype=torch.float32).index_add_(0, nodes, part.float()).to(key.dtype)
            for part in grad_kv
        ]
    return grad_query, *grad_kv, *[None] * 7


_forward.register_autograd(_backward, setup_context=_save)

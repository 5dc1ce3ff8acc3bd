"""The kernels that a CPU lacks, or computes otherwise, from their definitions."""

from itertools import pairwise

import torch

from simulated_cuda import card

aten = torch.ops.aten


def _sequences(query, key, value, query_edges, key_edges, longest_query, longest_key, scale, is_causal, left, right):
    """Make the checks of flash attention's variable-length kernel, and yield each sequence's scores."""
    assert card.NAME != "t4", "FlashAttention only supports Ampere GPUs or newer."
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert query.shape[1] % key.shape[1] == 0 and query.shape[2] <= 256 and len(query_edges) == len(key_edges)
    for edges, states, longest in ((query_edges, query, longest_query), (key_edges, key, longest_key)):
        assert edges.dtype == torch.int32 and edges.is_contiguous()
        assert int(edges[-1]) == len(states) and int(edges.diff().max()) <= longest
    scale, right = query.shape[-1] ** -0.5 if scale is None else scale, 0 if is_causal else right
    for (a, b), (c, d) in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
        parts = (query[a:b], key[c:d], value[c:d])
        q, k, v = (part.float().repeat_interleave(query.shape[1] // part.shape[1], 1).transpose(0, 1) for part in parts)
        gap = torch.arange(b - a)[:, None] + (d - c) - (b - a) - torch.arange(d - c)
        sees = torch.ones_like(gap, dtype=torch.bool)
        if left is not None and left >= 0:
            sees &= gap <= left
        if right is not None and right >= 0:
            sees &= gap >= -right
        yield slice(a, b), slice(c, d), q, k, v, (q @ k.mT * scale).masked_fill(~sees, -torch.inf), scale


def _flash_forward(*arguments, scale=None, window_size_left=None, window_size_right=None, **_):
    query, is_causal = arguments[0], arguments[8]
    output, totals = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for rows, _, _, _, v, scores, _ in _sequences(
        *arguments[:7], scale, is_causal, window_size_left, window_size_right
    ):
        output[rows], totals[:, rows] = (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1)
    return output, totals, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def _flash_backward(
    grad, query, key, value, output, totals, *rest, scale=None, window_size_left=None, window_size_right=None
):
    assert grad.dtype == query.dtype == output.dtype
    grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))

    def by_key_head(of_heads):
        return of_heads.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    options = (scale, rest[5], window_size_left, window_size_right)
    for rows, keys, q, k, v, scores, factor in _sequences(query, key, value, *rest[:4], *options):
        weights, own = (scores - totals[:, rows, None]).exp(), grad[rows].float().transpose(0, 1)
        mean = (own * output[rows].float().transpose(0, 1)).sum(-1, keepdim=True)
        grad_scores = weights * (own @ v.mT - mean) * factor
        grad_query[rows] = (grad_scores @ k).transpose(0, 1)
        grad_key[keys], grad_value[keys] = by_key_head(grad_scores.mT @ q), by_key_head(weights.mT @ own)
    return grad_query, grad_key, grad_value


def _summed_in_float32(product):
    """A GPU does so too, and a CPU is slow in half precision."""

    def run(*args, **kwargs):
        dtypes = {part.dtype for part in args if torch.is_tensor(part)}
        if len(dtypes) > 1 or dtypes == {torch.float32}:
            return product(*args, **kwargs)
        return product(*(part.float() for part in args), **kwargs).to(*dtypes)

    return run


def _into_float32(product):
    def run(*args, out, **kwargs):
        *parts, dtype = args
        assert dtype == out.dtype == torch.float32 and parts[-1].dtype == parts[-2].dtype
        return out.copy_(product(*(part.float() for part in parts), **kwargs))

    return run


KERNELS = {
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten.addmm.dtype_out: _into_float32(torch.addmm),
    aten.histc.default: lambda values, *args, **kwargs: torch.histc(values.float(), *args, **kwargs).to(values.dtype),
    **{product: _summed_in_float32(product) for product in (aten.mm.default, aten.bmm.default, aten.addmm.default)},
}

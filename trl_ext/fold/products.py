"""Matrix products of half precision that are written in float32. CUDA does that in one kernel, and without rounding."""

from functools import cache

import torch
from torch import Tensor


def write_product(out: Tensor, left: Tensor, right: Tensor, scale: float = 1) -> Tensor:
    if writes_float32(left):
        return torch.addmm(out, left, right, out.dtype, beta=0, alpha=scale, out=out)
    product = torch.mm(left, right, out=out) if left.dtype == out.dtype else out.copy_(left @ right)
    return product if scale == 1 else product.mul_(scale)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> None:
    """A sum over many rows can overflow in float16, so it never exists in that."""
    if total is None:
        return
    if writes_float32(left):
        torch.addmm(total, left, right, total.dtype, out=total)
    elif left.dtype == torch.bfloat16:
        total += left @ right
    else:
        total.addmm_(left.float(), right.float())


def writes_float32(factor: Tensor) -> bool:
    return factor.is_cuda and factor.element_size() == 2 and _passes_a_trial(factor.device, factor.dtype)


@cache
def _passes_a_trial(device: torch.device, dtype: torch.dtype) -> bool:
    """Not every build has the kernel. The result needs more bits than half precision has."""
    ones, total = torch.ones(8, 8, dtype=dtype, device=device), torch.full((8, 8), torch.nan, device=device)
    try:
        torch.addmm(total, ones.T, ones, total.dtype, beta=0, alpha=4096, out=total)
        torch.addmm(total, ones, ones.T, total.dtype, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 8 * 4097).all())

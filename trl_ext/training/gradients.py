"""Reduce and inspect a model's gradients in bulk. Each collective and each read by the host has a latency."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor, nn

from trl_ext.core import local_shard

BUCKET_BYTES = 25 << 20  # as DDP's


def average_gradients(model: nn.Module) -> None:
    """Do what DDP does in a backward pass. A weight that no rank used keeps no gradient, and so takes no step."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    users = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32, device=weights[0].device)
    torch.distributed.all_reduce(users)
    gradients = []
    for weight in compress(weights, users.tolist()):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        gradients.append(weight.grad)
    for bucket in _buckets(gradients):
        joined = bucket[0] if len(bucket) == 1 else torch.cat([each.flatten() for each in bucket])
        torch.distributed.all_reduce(joined.div_(torch.distributed.get_world_size()))
        if len(bucket) > 1:
            parts = joined.split([each.numel() for each in bucket])
            torch._foreach_copy_(bucket, [part.view(each.shape) for part, each in zip(parts, bucket, strict=True)])


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group tensors of one kind up to a bucket's size. A larger one stays alone, and so is never copied."""
    for alike in _by_kind(tensors):
        bucket: list[Tensor] = []
        size = 0
        for tensor in alike:
            if bucket and size + tensor.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


def _by_kind(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return groups.values()


def finite_and_not_flat(losses: Sequence[Tensor], model: nn.Module) -> tuple[bool, bool]:
    """Return whether all losses are finite, and whether any gradient isn't zero.

    The last weight's usually isn't, so one read by the host answers both.
    """
    shards = (local_shard(weight.grad) for weight in model.parameters() if weight.grad is not None)
    gradients = [shard for shard in shards if shard.numel()]
    flags = [*(loss.isfinite().all() for loss in losses), *(each.any() for each in gradients[-1:])]
    found = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else []
    others = (torch.stack([each.any() for each in alike]).any() for alike in _by_kind(gradients[:-1]))
    return all(found[: len(losses)]), any(found[len(losses) :]) or any(others)

"""Give each operator a CUDA kernel, which counts the call and runs the CPU's on the same memory."""

import warnings
from functools import partial

from simulated_cuda.card import counts, on_the_card, on_the_host

# isort: split
import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map

from simulated_cuda.only_on_cuda import KERNELS

_MAY_MIX_DEVICES = {"copy_", "_to_copy", "_foreach_copy_", "_has_same_storage_numel"}
_TAKE_HOST_INDICES = {"index", "index_put_", "index_put", "_index_put_impl_"}
_SYNC = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount", "unique_consecutive"}
_TOUCH_NO_VALUES = {"set_", "is_set_to", "is_pinned", "_pin_memory", "record_stream", "resize_", "resize_as_", "lift"}
_TOUCH_NO_VALUES |= {
    "lift_fresh",
    "_unsafe_view",
    "is_same_size",
    "_has_same_storage_numel",
    "set_data",
    "unsafe_split",
}
_TOUCH_NO_VALUES |= {"_new_zeros_with_same_feature_meta", "unsafe_split_with_sizes"}
_TOUCH_FEW_VALUES = {"gather", "scatter_", "copy_"}  # of their first argument, if any
_ALREADY_APPLIED = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)
_ALREADY_APPLIED = _ALREADY_APPLIED | DispatchKeySet(DispatchKey.Python) | DispatchKeySet(DispatchKey.PythonTLSSnapshot)
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def _kernel(operator, name, /, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_ALREADY_APPLIED), torch._C._AutoDispatchBelowADInplaceOrView():
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        target = kwargs.get("device") or next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        _check(name, args, kwargs, tensors, target)
        if target is not None and target.type == "meta":
            dtype = kwargs.get("dtype") or args[0].dtype
            return torch.empty_strided(args[0].shape, args[0].stride(), dtype=dtype, device="meta")
        return _run(operator, name, args, kwargs, tensors, target)


def _check(name, args, kwargs, tensors, target):
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.ndim}
    if name in _TAKE_HOST_INDICES and args[0].is_cuda:
        if any(index is not None and (not index.is_cuda or index.dtype == torch.bool) for index in args[1]):
            counts.note_a_sync()
    elif len(devices) > 1 and name not in _MAY_MIX_DEVICES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices} in {name}")
    crosses = name == "_to_copy" and target.type != args[0].device.type
    crosses &= not (kwargs.get("non_blocking") and getattr(args[0] if args else None, "was_pinned", False))
    if name in _SYNC or crosses or (name == "copy_" and args[0].is_cuda != args[1].is_cuda):
        counts.note_a_sync()


def _run(operator, name, args, kwargs, tensors, target):
    twins = {id(tensor): (tensor, on_the_host(tensor)) for tensor in tensors if tensor.is_cuda}
    host_args, options = tree_map(lambda leaf: twins[id(leaf)][1] if id(leaf) in twins else leaf, (args, dict(kwargs)))
    if options.get("device") is not None:
        options["device"] = torch.device("cpu")
    if "pin_memory" in options:
        options["pin_memory"] = False
    unsized = [
        key for key in ("out", "values", "indices") if torch.is_tensor(kwargs.get(key)) and not kwargs[key].numel()
    ]
    options |= {key: torch.empty(0, dtype=kwargs[key].dtype) for key in unsized}
    result = KERNELS.get(operator, operator)(*host_args, **options)
    for key in unsized:
        kwargs[key].set_(on_the_card(options[key], target.index))
        twins[id(kwargs[key])] = kwargs[key], options[key]
    if not name.startswith(("empty", "new_empty", "_local_scalar_dense")):
        counts.kernels[name] += 1
        read = args[1:] if kwargs.get("beta") == 0 or name in _TOUCH_FEW_VALUES else args
        touched = tree_leaves((read, () if name == "scatter_" else result))
        counts.moved[name] += sum(each.nbytes for each in touched if torch.is_tensor(each))
    given = {id(twin): tensor for tensor, twin in twins.values()} | {
        id(each): each for each in tensors if not each.is_cuda
    }

    def placed(leaf):
        if not torch.is_tensor(leaf) or id(leaf) in given:
            return given.get(id(leaf), leaf)
        return on_the_card(leaf, target.index) if target.type == "cuda" else leaf

    return tuple(tree_map(placed, part) for part in result) if isinstance(result, tuple) else tree_map(placed, result)


def _resize(tensor, size, memory_format=None):
    made = torch.empty(size, dtype=tensor.dtype, device=tensor.device)
    return tensor.as_strided_(size, made.stride()) if made.numel() <= tensor.numel() else tensor.set_(made)


def _kernel_for(operator, full_name, name, overload):
    if name == "resize_":
        return _resize
    if name == "record_stream":
        return lambda *_: None
    if name == "set_" and not overload:
        return lambda tensor: tensor.set_(tensor.new_empty(0))
    if name in _TOUCH_NO_VALUES or operator.is_view or torch.Tag.inplace_view in operator.tags:
        return partial(operator.redispatch, DispatchKeySet(DispatchKey.CPU)) if _has_kernel(full_name, "CPU") else None
    keys = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return (
        partial(_kernel, operator, name)
        if operator in KERNELS or any(_has_kernel(full_name, k) for k in keys)
        else None
    )


library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith("aten::") and not _has_kernel(full_name, "CompositeImplicitAutograd"):
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
            if operator and (kernel := _kernel_for(operator, full_name, name, overload)):
                library.impl(operator, kernel, "CUDA")

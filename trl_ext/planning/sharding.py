"""Choose FSDP2 for a model of which no card holds a copy."""

import torch

from trl_ext.core import from_every_rank, in_units
from trl_ext.memory import Forecast, host_memory
from trl_ext.planning.options import Choice, Options

_FSDP2 = {"version": 2, "cpu_ram_efficient_loading": True}  # the first process sends each of the others its shard
_DECIDING = {"fsdp", "fsdp_config", "deepspeed", "parallelism_config", "device_map", "quantization_config"}
_USUAL_CARDS = 8  # of a node
_DTYPES = ("float32", "bfloat16", "float16")


def sharding(options: Options, forecast: Forecast, half: str, room: str) -> Choice | None:
    """`half` is the dtype of a frozen base, and `room` describes what must fit."""
    dtype = options.values.get("dtype", half if options.trains_lora else "float32")
    if dtype not in _DTYPES or not may_shard(options, forecast) or forecast.fits_in(dtype):
        return None
    stored = str(forecast.shape.config.dtype).removeprefix("torch.")
    if (
        "dtype" not in options.values
        and not options.trains_lora
        and stored == half
        and options.hardware.is_mixed_precision
    ):
        dtype = stored  # FSDP2 makes the float32 copy of trained weights itself
    if not forecast.fits_in(dtype, sharded=True):
        return None
    on_the_host = _bytes_on_the_host(forecast, dtype, stored)
    # Without a GPU, the plan is for another machine.
    if torch.cuda.is_available() and on_the_host > min(from_every_rank(host_memory())):
        return None
    reason = f"FSDP2 shards the model over {options.processes} GPUs, as a whole copy doesn't fit with {room}"
    reason += f"; loading takes {in_units(on_the_host)} of the host's memory" if on_the_host else ""
    return Choice({"dtype": dtype, "fsdp": True, "fsdp_config": _FSDP2}, reason)


def may_shard(options: Options, forecast: Forecast) -> bool:
    """A sharded model can neither skip its vision tower on one rank, nor train single rows of its embedding."""
    loading, record = options.config.model_init_kwargs or {}, options.run.record
    is_set = {*options.given, *loading} & _DECIDING or options.hardware.is_sharded
    is_quantized = (
        options.bits or hasattr(forecast.shape.config, "quantization_config") or (record and record.quantization)
    )
    report, adapter = forecast.prepared.report, forecast.shape.adapter
    needs_rows = adapter and (options.config.chat_template_path or getattr(adapter, "trainable_token_indices", None))
    has_gpus = options.processes > 1 and options.hardware.device_type == "cuda"
    return has_gpus and not (is_set or is_quantized or needs_rows or 0 < report.examples_with_images < report.examples)


def _bytes_on_the_host(forecast: Forecast, dtype: str, stored: str) -> int:
    """Each process loads the whole model. They share its mapped files, unless each casts a copy of its own."""
    weights = list(forecast.shape.on_meta_device(getattr(torch, dtype)).parameters())
    copies = 0 if dtype == stored else min(torch.cuda.device_count() or _USUAL_CARDS, forecast.hardware.processes)
    upcast = sum(4 * weight.numel() for weight in weights if weight.requires_grad and dtype != "float32")
    return copies * sum(weight.nbytes for weight in weights) + upcast

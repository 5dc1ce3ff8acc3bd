"""A weightless (fake-tensor) model, which is traced where the real one is absent or sharded."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Self

import torch
import trl
from peft import PeftConfig, get_peft_model
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from trl_ext.core import Hardware, Tokenizer, transformers_class_of, without_weights
from trl_ext.fold import FoldOptions, Scorer


@dataclass(frozen=True, eq=False)
class ModelShape:
    """All of a model that bears on its memory."""

    kind: type[PreTrainedModel]
    config: PreTrainedConfig
    dtype: torch.dtype
    adapter: PeftConfig | None = None
    bits: int | None = None  # of the frozen weights, if they are quantized

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        bits = next((bits for bits in (4, 8) if getattr(model, f"is_loaded_in_{bits}bit", False)), None)
        adapter = getattr(model, "active_peft_config", None)
        return cls(transformers_class_of(model), model.config, model.dtype, adapter, bits)

    def on_meta_device(self, dtype: torch.dtype) -> nn.Module:
        config = copy.deepcopy(self.config)
        vars(config).pop("quantization_config", None)
        is_eager = config._attn_implementation == "eager" or not self.kind._supports_sdpa
        with without_weights():
            model = self.kind._from_config(config, dtype=dtype, attn_implementation="eager" if is_eager else "sdpa")
            if self.adapter is None:
                return model
            adapter = copy.deepcopy(self.adapter)
            if hasattr(adapter, "init_lora_weights"):  # the other methods read the base's values
                adapter.init_lora_weights = True
            return get_peft_model(model, adapter)

    def scorer(self, tokenizer: Tokenizer, args: trl.SFTConfig, hardware: Hardware) -> Scorer:
        """Return a scorer of the weightless model, in the precision and with the checkpointing of the run."""
        model = self.on_meta_device(
            torch.bfloat16 if hardware.is_sharded and hardware.is_mixed_precision else self.dtype
        )
        if getattr(args, "upcast_trainable_weights", True) and not hardware.is_sharded:
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight.data = weight.data.float()
        if args.activation_checkpointing is not False and model.supports_gradient_checkpointing:
            every = (args.activation_checkpointing_kwargs or {}).get("every_n_layers", 1)
            model.activation_checkpointing_enable(every_n_layers=every)
        for module in model.modules():  # these kinds read the positions' values, and take no more memory for it
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                module.rope_type = "default"
        options = FoldOptions.for_run(
            args,
            hardware,
            self.config,
            attention=self.config._attn_implementation,
            device=torch.device("cpu"),
            autocast=partial(torch.autocast, "cpu", torch.bfloat16, hardware.is_mixed_precision),
        )
        return Scorer.without_weights(model, tokenizer, options)


class _ExpertsInAnyPrecision(TorchDispatchMode):
    """torch knows the shape of the experts' grouped product only in bfloat16, though it computes it in others too."""

    def __torch_dispatch__(self, function: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function is not torch.ops.aten._grouped_mm.default:
            return function(*args, **kwargs or {})
        left, right, ends = args[:3]
        groups = ends.shape if left.ndim == right.ndim else ()
        return left.new_empty(*groups, left.shape[-2], right.shape[-1])


@contextmanager
def faked(model: nn.Module) -> Iterator[None]:
    """Let a model on the meta device run in the block, with tensors that have shapes and no memory.

    They pass for a CPU's, since on the meta device attention would take its quadratic kernel, and autocast is off.
    """
    mode = vars(model).setdefault("_fake_mode", FakeTensorMode(allow_non_fake_inputs=True))
    with mode, _ExpertsInAnyPrecision():
        fakes: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
        for module in model.modules():
            for store in (module._parameters, module._buffers):
                for name, tensor in store.items():
                    if tensor is not None and tensor.is_meta:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                        is_weight = isinstance(tensor, nn.Parameter)
                        store[name] = fakes.setdefault(
                            tensor, nn.Parameter(fake, tensor.requires_grad) if is_weight else fake
                        )
        if is_deepspeed_zero3_enabled():  # TRL's LM head then asks each weight whether it must be gathered
            for weight in model.parameters():
                weight.ds_status = import_module("deepspeed").zero.ZeroParamStatus.AVAILABLE
        yield

"""A model without its weights, whose passes can be measured where the real one is absent or sharded."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig, PreTrainedModel

from trl_ext.fold.memory.recompute import layers_in


def meta_model(
    kind: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype, adapter: PeftConfig | None
) -> nn.Module:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        is_eager = config._attn_implementation == "eager" or not kind._supports_sdpa
        model = kind._from_config(config, dtype=dtype, attn_implementation="eager" if is_eager else "sdpa")
        if adapter is not None:
            adapter = copy.deepcopy(adapter)
            if hasattr(adapter, "init_lora_weights"):  # others read the base's values
                adapter.init_lora_weights = True
            model = get_peft_model(model, adapter)
    return model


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
        yield


@dataclass(frozen=True)
class Sizes:
    """The bytes of a model's weights."""

    weights: int
    trained: int  # also of their gradients
    gathered: int = 0  # what a sharded model has whole at one time

    @classmethod
    def of(cls, model: nn.Module) -> "Sizes":
        weights = list(model.parameters())
        return cls(
            sum(w.nbytes for w in [*weights, *model.buffers()]), sum(w.nbytes for w in weights if w.requires_grad)
        )

    @classmethod
    def in_float32(cls, model: nn.Module) -> "Sizes":
        """Return the sizes that the weights have once the trained ones are float32."""
        sizes, trained = cls.of(model), sum(4 * weight.numel() for weight in model.parameters() if weight.requires_grad)
        return cls(sizes.weights - sizes.trained + trained, trained)

    def sharded(self, model: nn.Module, processes: int) -> "Sizes":
        """What lies outside the layers is whole throughout. So are two layers, with the gradients of all these."""

        def whole(module: nn.Module) -> int:
            return sum(weight.nbytes * (1 + weight.requires_grad) for weight in module.parameters())

        layers = [whole(layer) for layer in layers_in(model)]
        gathered = whole(model) - sum(layers) + 2 * max(layers, default=0)
        return replace(self, weights=self.weights // processes, trained=self.trained // processes, gathered=gathered)

"""What a model gives on a fixed input, to tell later whether another copy is the same model."""

import base64
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from trl_ext.core import ModelInputs, Row, Tokenizer, chat_template_of, untouched, uses_tf32
from trl_ext.images import Vision
from trl_ext.model.capacity import Capacity

_TEXT = "Two ferries leave at 06:40. Which one calls at the island, and may a dog come along?"
_TOKENS, _SPREAD_COLUMNS = 48, 64
_HALVES = (torch.bfloat16, torch.float16)
# How far rounding in each dtype moves the logits, as a part of their spread.
_NOISE = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1}
_PART_OF_THE_EFFECT = 0.25


def dtype_name(model: nn.Module) -> str:
    return str(model.get_input_embeddings().weight.dtype).removeprefix("torch.")


def trial_ids(tokenizer: Tokenizer) -> list[int]:
    """Tokenize an exchange of ours in the template, so that the rows of the template's tokens are compared too."""
    if chat_template_of(tokenizer):
        chat = [{"role": "user", "content": _TEXT}, {"role": "assistant", "content": "The first."}]
        with suppress(jinja2.TemplateError, TypeError, ValueError):
            return tokenizer.apply_chat_template(chat)["input_ids"][-_TOKENS:]
    return tokenizer.encode(_TEXT)[:_TOKENS]


class _InFloat32(TorchDispatchMode):
    """Computes in float32, upcasting one weight at a time. The result then hardly depends on the device."""

    def __torch_dispatch__(self, function: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        def widened(value: object) -> object:
            if isinstance(value, Tensor):
                return value.float() if value.dtype in _HALVES else value
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value

        # A whole embedding or LM head in float32 could take more memory than a training step does.
        if function is torch.ops.aten.embedding.default:
            return widened(function(*args, **kwargs or {}))
        if function is torch.ops.aten.mm.default and args[1].dtype in _HALVES:
            return torch.cat([args[0].float() @ part.float() for part in args[1].split(4096, 1)], 1)
        if not function.is_view:
            args, kwargs = tree_map(widened, (args, kwargs))
        return function(*args, **kwargs or {})


class Logits(NamedTuple):
    values: Tensor  # for each id of the input, and some columns of the vocabulary
    precision: str  # in which they were computed

    def distance(self, other: "Logits") -> float:
        """Return how far `other` lies from these, as a part of their spread."""
        if self.values.shape != other.values.shape:
            return math.inf
        ours, theirs = (values - values.mean(-1, keepdim=True) for values in (self.values, other.values))
        return float((ours - theirs).norm() / ours.norm().clamp(min=1e-30))

    def to_dict(self) -> Row:
        data = base64.b64encode(self.values.numpy().astype("<f4").tobytes()).decode()
        return {"shape": list(self.values.shape), "precision": self.precision, "float32": data}

    @classmethod
    def from_dict(cls, stored: Row) -> "Logits":
        values = np.frombuffer(base64.b64decode(stored["float32"]), "<f4").reshape(stored["shape"])
        return cls(torch.tensor(values), stored["precision"])


@dataclass(frozen=True)
class Trial:
    """The fixed input, and the columns of the logits that are kept."""

    ids: list[int]
    columns: list[int]
    image: Callable[[], ModelInputs] | None = None  # gives the inputs, if an image comes before the ids

    @classmethod
    def of(cls, model: nn.Module, tokenizer: Tokenizer, vision: Vision | None = None) -> "Trial":
        capacity = Capacity(model)
        ids = [id_ for id_ in trial_ids(tokenizer) if id_ < capacity.vocabulary][: capacity.positions] or [0, 1]
        size = min(capacity.vocabulary, getattr(model.get_output_embeddings(), "out_features", capacity.vocabulary))
        spread = np.linspace(0, size - 1, _SPREAD_COLUMNS).astype(int).tolist()
        return cls(
            ids,
            sorted({*spread, *(id_ for id_ in ids if id_ < size)}),
            partial(vision.after_a_plain_image, ids) if vision else None,
        )

    def run(self, model: nn.Module, wrapper: nn.Module | None = None, device: torch.device | None = None) -> Logits:
        """Compute the model's logits. A sharded model runs through its `wrapper`, on all ranks."""
        device = device or model.device
        if max(self.columns) >= Capacity(model).vocabulary:  # a smaller model than the one that this is for
            return Logits(torch.zeros(0), "float32")

        inputs = self.image() if self.image else {"input_ids": torch.tensor([self.ids])}
        inputs = tree_map_only(Tensor, lambda value: value.to(device), inputs)

        def logits() -> Tensor:
            mask = torch.ones_like(inputs["input_ids"])
            output = (model if wrapper is None else wrapper)(**inputs, attention_mask=mask, use_cache=False)
            return output.logits[0, -len(self.ids) :, self.columns].float().cpu()

        with untouched(model, device):
            if wrapper is None and not getattr(model, "is_quantized", False):
                with suppress(RuntimeError, ValueError, AssertionError), _InFloat32():  # a kernel may insist on halves
                    return Logits(logits(), "float16" if uses_tf32(model, device) else "float32")
            return Logits(logits(), "bfloat16")  # it may be finer, but we can't know what each kernel does


@dataclass(frozen=True)
class Fingerprint:
    trial: Trial
    trained: Logits
    untrained: Logits | None

    def mismatch(self, found: Logits, rounded_in: str = "float32") -> str | None:
        """Say how `found` differs from the trained model, if by more than arithmetic explains.

        Weights that were `rounded_in` a coarser dtype may differ more, but far less than training changed the model.
        """
        error = self.trained.distance(found)
        effect = self.trained.distance(self.untrained) if self.untrained else math.inf
        noise = max(_NOISE[self.trained.precision], _NOISE[found.precision])
        limit = max(noise, min(_NOISE[rounded_in], _PART_OF_THE_EFFECT * effect))
        is_untrained = self.untrained and error > _NOISE["float32"] / 10 and self.untrained.distance(found) < error / 2
        if error <= limit and not is_untrained:
            return None
        beside = f", where training changed the logits by {effect:.2g}" if self.untrained else ""
        return f"its relative logit error is {error:.2g}{beside}"


def coarser(first: str, second: str) -> str:
    """Return the dtype to whose precision weights are rounded when they go from one to the other."""
    return "float32" if first == second else max(first, second, key=lambda name: _NOISE.get(name, 0))

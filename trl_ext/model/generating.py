"""Call `generate` on many prompts, without the penalties, beams and suppressed tokens that a model may ask for."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import GenerationConfig

from trl_ext.core import is_peft_model


@contextmanager
def plain_generation(model: nn.Module) -> Iterator[None]:
    """`generate` takes each option that isn't given from the model's generation config, so put that aside."""
    inner = model.get_base_model() if is_peft_model(model) else model
    own, inner.generation_config = inner.generation_config, GenerationConfig()
    try:
        yield
    finally:
        inner.generation_config = own

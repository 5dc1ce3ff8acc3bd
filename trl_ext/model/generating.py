"""Call `generate` on many prompts, without the penalties, beams and suppressed tokens that a model may ask for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from transformers import GenerationConfig

from trl_ext.core import ModelInputs, is_peft_model


@contextmanager
def plain_generation(model: nn.Module) -> Iterator[None]:
    """`generate` takes each option that isn't given from the model's generation config, so put that aside."""
    inner = model.get_base_model() if is_peft_model(model) else model
    own, inner.generation_config = inner.generation_config, GenerationConfig()
    try:
        yield
    finally:
        inner.generation_config = own


def padded_on_the_left(prompts: Sequence[list[int]], pad: int) -> ModelInputs:
    width = max(map(len, prompts))
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    return {"input_ids": ids, "attention_mask": mask.long()}

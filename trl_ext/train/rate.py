"""The learning rate of an adapter whose rate is unset."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import PeftConfig
from torch import nn
from transformers import PreTrainedConfig, TrainingArguments

from trl_ext.config import SFTConfig, UnsetRate
from trl_ext.train.resume import optimizer_options

_RATE, _AT_WIDTH, _AT_ALPHA = 1e-3, 576, 32


def width_of(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "hidden_size", None) or 4096


def adapter_rate(config: PreTrainedConfig, adapter: PeftConfig | None) -> float:
    """Return a rate that falls with the width, from the one measured at 576 to the usual 2e-4 at 4,096.

    LoRA's step grows with alpha, so a large one lowers the rate.
    """
    alpha = getattr(adapter, "lora_alpha", _AT_ALPHA)
    if adapter is not None and getattr(adapter, "use_rslora", False):
        alpha *= math.sqrt(adapter.r)
    rate = _RATE * min(_AT_WIDTH / width_of(config), 1) ** 0.8 * math.sqrt(min(_AT_ALPHA / max(alpha, 1), 1))
    return float(f"{rate:.1e}")


def settle_rate(args: TrainingArguments, model: nn.Module, checkpoint: Path | None) -> None:
    """Give an unset rate the checkpoint's value, or an adapter's. It stays unset for the config's next trainer."""
    if isinstance(args.learning_rate, UnsetRate):
        adapter = getattr(model, "active_peft_config", None)
        rate = adapter_rate(model.config, adapter) if adapter else SFTConfig.learning_rate
        args.learning_rate = UnsetRate(optimizer_options(checkpoint).get("learning_rate", rate) if checkpoint else rate)


@contextmanager
def plain_rate(args: TrainingArguments) -> Iterator[None]:
    """Make the rate a plain float for a run, so that its optimizer's state loads without this package."""
    rate, args.learning_rate = args.learning_rate, float(args.learning_rate)
    try:
        yield
    finally:
        args.learning_rate = rate

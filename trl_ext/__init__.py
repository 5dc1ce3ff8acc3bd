"""Supervised fine-tuning on TRL: the right tokens are trained, nothing is lost in silence, and it is faster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl_ext.config import SFTConfig
    from trl_ext.errors import DataError, MaskedDataError
    from trl_ext.packing import pack_dataset, plan_packs
    from trl_ext.pipeline import load_data, prepare_dataset
    from trl_ext.tokens import count_tokens
    from trl_ext.training import DataCollatorForCompletionOnlyLM, SFTTrainer

_HOMES = {
    "DataCollatorForCompletionOnlyLM": "training",
    "DataError": "errors",
    "MaskedDataError": "errors",
    "SFTConfig": "config",
    "SFTTrainer": "training",
    "count_tokens": "tokens",
    "load_data": "pipeline",
    "pack_dataset": "packing",
    "plan_packs": "packing",
    "prepare_dataset": "pipeline",
}
__all__ = [
    "DataCollatorForCompletionOnlyLM",
    "DataError",
    "MaskedDataError",
    "SFTConfig",
    "SFTTrainer",
    "count_tokens",
    "load_data",
    "pack_dataset",
    "plan_packs",
    "prepare_dataset",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `trl-ext --help` shouldn't pay.
    if name not in _HOMES:
        raise AttributeError(f"module 'trl_ext' has no attribute {name!r}")
    return getattr(import_module(f"trl_ext.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

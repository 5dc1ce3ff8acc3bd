"""Supervised fine-tuning on TRL: the right tokens are trained, nothing is lost in silence, and it is faster."""

from importlib import import_module
from typing import TYPE_CHECKING

from trl_ext.errors import DataError, MaskedDataError, library_imports

if TYPE_CHECKING:
    from trl_ext.config import SFTConfig
    from trl_ext.evaluation import evaluate, predict
    from trl_ext.exporting import export
    from trl_ext.load import DatasetConfig, load_data
    from trl_ext.planning import Plan, plan, train
    from trl_ext.prepare import count_tokens, pack_dataset, plan_packs, prepare_dataset
    from trl_ext.runs import Run
    from trl_ext.training import DataCollatorForCompletionOnlyLM, SFTTrainer

__all__ = [
    "DataCollatorForCompletionOnlyLM",
    "DataError",
    "DatasetConfig",
    "MaskedDataError",
    "Plan",
    "Run",
    "SFTConfig",
    "SFTTrainer",
    "count_tokens",
    "evaluate",
    "export",
    "load_data",
    "pack_dataset",
    "plan",
    "plan_packs",
    "predict",
    "prepare_dataset",
    "train",
]
_HOMES = ("load", "prepare", "config", "runs", "exporting", "training", "evaluation", "planning")


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `trl-ext --help` shouldn't pay. So the lightest home is tried first.
    if name not in __all__:
        raise AttributeError(f"module 'trl_ext' has no attribute {name!r}")
    with library_imports():
        homes = (import_module(f"trl_ext.{home}") for home in _HOMES)
        return next(getattr(home, name) for home in homes if hasattr(home, name))


def __dir__() -> list[str]:
    return __all__

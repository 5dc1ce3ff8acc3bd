"""Whether two recipes make the same run. An option counts unless it is known not to decide the weights."""

import os
import re
from pathlib import Path

import torch

from trl_ext.core import Json, Row
from trl_ext.runs.run import Run

# Where the run's output goes, how it is logged, and how its work is divided. The global batch is compared by itself.
_NEUTRAL = re.compile(
    r"output_dir|run_name|project|report_to|push_to_hub|disable_tqdm|debug|use_cpu|num_processes|trust_remote_code"
    r"|(hub|trackio|log|logging|ddp|do|dataloader|per_device)_\w+|\w*_accumulation_steps|(activation|gradient)_\w+"
    r"|memory_limit|checkpoint_minutes|save_(total_limit|only_model|on_each_node)|enable_jit_checkpoint"
    r"|include_num_input_tokens_seen|skip_memory_metrics|torch_empty_cache_steps|dataset_num_proc|tokenizer_engine"
    r"|max_masked_fraction|join_batches|resume_from_checkpoint|restore_callback_states_from_checkpoint"
)
# These show in the digests of the rows and of the template.
_NAMING_THE_DATA = re.compile(
    r"(eval_)?dataset_name|dataset_(config|\w+_split|columns|encoding)|datasets|test_split_size|image_folder"
    r"|prompt|answer|system|reasoning|chat_template_path"
)


def option_changes(checkpoint: Run, recipe: Row, defaults: Row, *, is_base_compared: bool) -> list[str]:
    """Describe the changes that a comparison of the checkpoint's identity and its base doesn't show."""
    identity, before, now = checkpoint.identity, defaults | checkpoint.recipe_from_here, defaults | recipe
    for options in (before, now):  # unset, these are off. Only where there is a GPU is `bf16` on.
        off = ["replay_fraction", *([] if torch.accelerator.is_available() else ["bf16"])]
        options |= {name: options[name] or None for name in off}
    compared = set(identity) - {"seed"}
    if identity.get("data"):
        compared |= set(filter(_NAMING_THE_DATA.fullmatch, now))
    if is_base_compared:
        compared |= {"model_name_or_path", "model_revision"}
    if not now["load_best_model_at_end"]:
        compared |= {"save_strategy", "save_steps"}
    return [
        f"{name} was {before[name]!r} and is now {now[name]!r}"
        for name in defaults
        if name not in compared and not _NEUTRAL.fullmatch(name) and _meaning(before[name]) != _meaning(now[name])
    ]


def _meaning(value: Json) -> object:
    """A path means its file, however it is spelled."""
    is_path = isinstance(value, str) and value and os.path.exists(value)
    return Path(value).resolve() if is_path else value

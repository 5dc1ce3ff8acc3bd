"""Find out before step 1 what would spoil the save."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
from accelerate.utils import is_peft_model
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from trl_ext.core import ProcessingClass, chat_template_of, write_text
from trl_ext.errors import warn
from trl_ext.model.loading import ADAPTER_FILE

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def repair_generation_config(model: PreTrainedModel) -> None:
    """Unset the options that have no effect, as transformers loads them and then refuses to save them."""
    config = getattr(model, "generation_config", None)
    if config is None or is_peft_model(model):
        return
    try:
        config.validate(strict=True)
    except ValueError as error:
        if idle := [name for name in re.findall(r"^- `(\w+)`", str(error), re.MULTILINE) if hasattr(config, name)]:
            values = ", ".join(f"{name}={getattr(config, name)!r}" for name in idle)
            warn(f"Unset {values} in the generation config, as that has no effect without do_sample or beams.")
            vars(config).update(dict.fromkeys(idle))


def stale_files(folder: Path, model: nn.Module, processing_class: ProcessingClass) -> str | None:
    """Say why a model saved into `folder` would not load as itself, if so."""
    has_adapter = bool(getattr(model, "peft_config", None))
    is_own_base = has_adapter and folder.resolve() == Path(model.config.name_or_path or "/").resolve()
    names = [ADAPTER_FILE] if not has_adapter else [] if is_own_base else list(_WEIGHT_FILES)
    if not chat_template_of(processing_class):
        names.append("chat_template.jinja")
    if found := [name for name in names if (folder / name).exists()]:
        return (
            f"{folder} holds {' and '.join(found)} from an earlier run, which would be loaded together with this run's "
            f"{'adapter' if has_adapter else 'weights'}. Choose another output_dir, or move the old files away."
        )
    return None


def obstacle_to_saving(
    model: PreTrainedModel, processing_class: ProcessingClass, args: TrainingArguments
) -> str | None:
    """Save all but the weights on trial, and say what stands in the way, if anything does."""
    folder = Path(args.output_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as trial:
            configs = [model.active_peft_config] if is_peft_model(model) else [model.config, model.generation_config]
            for part in filter(None, [*configs, processing_class]):
                part.save_pretrained(trial)
            torch.save(args, Path(trial, "args"))
    except Exception as error:
        return f"The result could not be saved in {folder}: {type(error).__name__}: {error} Fix that before training."
    needed = sum(
        w.numel() * w.element_size() for w in model.parameters() if w.requires_grad or not is_peft_model(model)
    )
    if needed > (free := shutil.disk_usage(folder).free) > 0:  # some network file systems report 0
        return f"The weights need {needed / 2**30:.1f} GiB, and {folder} has {free / 2**30:.1f} free. Make room first."
    return None


def name_the_models_in_card(card: Path, base: str, saved_as: str) -> None:
    """Fill in the names for which TRL's card says None, as those models aren't on the Hub."""
    text = card.read_text(encoding="utf-8")
    text = text.replace(
        "[None](https://huggingface.co/None)", f"`{Path(base).name.replace('`', '') or 'a local model'}`"
    )
    write_text(card, text.replace('model="None"', f"model={json.dumps(saved_as)}"))

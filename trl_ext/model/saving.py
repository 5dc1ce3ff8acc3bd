"""Find out before step 1 what would spoil the save."""

import copy
import json
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedModel, TrainingArguments

from trl_ext.core import ProcessingClass, is_peft_model, write_text
from trl_ext.errors import ModelError, warn

_GENERATION_SWITCHES = ("do_sample", "num_beams", "use_cache", "return_dict_in_generate")  # others depend on these


def repair_generation_config(model: PreTrainedModel) -> None:
    """Unset the options that have no effect, as transformers loads them and then refuses to save them."""
    config = getattr(model, "generation_config", None)
    if config is None or is_peft_model(model):
        return
    if _is_valid(config):
        return
    options = {name: value for name, value in config.to_diff_dict().items() if hasattr(config, name)}
    trial = copy.copy(config)
    vars(trial).update(dict.fromkeys(options))
    idle = []
    for name in sorted(options, key=lambda name: name not in _GENERATION_SWITCHES):
        setattr(trial, name, getattr(config, name))
        if not _is_valid(trial):
            setattr(trial, name, None)
            idle.append(name)
    values = ", ".join(f"{name}={getattr(config, name)!r}" for name in idle)
    warn(f"Unset {values} in the generation config, as that has no effect without do_sample or beams.")
    vars(config).update(dict.fromkeys(idle))


def _is_valid(config: GenerationConfig) -> bool:
    try:
        config.validate(strict=True)
    except ValueError:
        return False
    return True


def repair_config(model: PreTrainedModel) -> None:
    """Make the config build the model that is in memory again."""
    config, embedding = model.config, model.get_input_embeddings()
    # Training writes the tokenizer's pad token here. On loading, some models would zero its row, or fail on it.
    if isinstance(embedding, nn.Embedding) and not is_peft_model(model):
        config.get_text_config().pad_token_id = embedding.padding_idx
    # One class may serve several types. Loaded through that class, the config would be saved as the class's own type.
    if type(config).model_type != config.model_type and config.model_type in CONFIG_MAPPING:
        config.__class__ = CONFIG_MAPPING[config.model_type]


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
    return None


def name_the_models_in_card(card: Path, base: str, saved_as: str) -> None:
    """Fill in the names for which TRL's card says None, as those models aren't on the Hub."""
    text = card.read_text(encoding="utf-8")
    text = text.replace(
        "[None](https://huggingface.co/None)", f"`{Path(base).name.replace('`', '') or 'a local model'}`"
    )
    write_text(card, text.replace('model="None"', f"model={json.dumps(saved_as)}"))


@contextmanager
def writing_weights(folder: Path) -> Iterator[None]:
    """Turn a failed write, as on a full disk, into one message. torch reports it as a `RuntimeError`."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        if isinstance(error, RuntimeError) and raised_in != torch.serialization.__file__:
            raise
        raise ModelError(f"Can't write {folder}: {error}. Make room on its disk, or choose another folder.") from error

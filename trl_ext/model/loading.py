"""Load a model by its name or folder, whether that holds weights or an adapter."""

from pathlib import Path
from typing import Any

import trl
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import AutoProcessor, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from trl.trainer.utils import create_model_from_path

from trl_ext.core import ProcessingClass, Tokenizer, context_length, stored_context_length
from trl_ext.errors import ModelError
from trl_ext.model.token_rows import expose_output_bias

ADAPTER_FILE = "adapter_config.json"


def is_adapter(name: str) -> bool:
    """Whether the folder holds an adapter. One that also has weights counts as those, as in TRL."""
    return Path(name, ADAPTER_FILE).is_file() and not Path(name, "config.json").is_file()


def base_of(name: str) -> str:
    return PeftConfig.from_pretrained(name).base_model_name_or_path if is_adapter(name) else name


def load_model(
    name: str, *, is_trainable: bool = False, base: str | None = None, **options: Any
) -> PreTrainedModel | PeftModel:
    """Load the model, or an adapter on its base. `options` are for the weights' `from_pretrained`.

    `base` replaces the one that an adapter names.
    """
    if not is_adapter(name):
        return create_model_from_path(name, **options)
    adapter = PeftConfig.from_pretrained(name)
    if adapter.revision and not base and options.get("revision") in (None, "main"):
        options["revision"] = adapter.revision
    base = base or adapter.base_model_name_or_path
    try:
        model = create_model_from_path(base, **options)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{name} is an adapter for {base!r}, which can't be loaded from here: {error} If the base has moved, "
            f"correct base_model_name_or_path in its {ADAPTER_FILE}, or give `export` a --base_model."
        ) from error
    # PEFT stores the embedding whole if training resized it.
    prefix = next(path for path, module in model.named_modules() if module is model.get_input_embeddings())
    for key, weight in load_peft_weights(name, device="cpu").items():
        if f".{prefix}." in key and key.endswith(".weight") and "lora_" not in key:
            model.resize_token_embeddings(len(weight), mean_resizing=False)
    model = PeftModel.from_pretrained(model, name, is_trainable=is_trainable)
    expose_output_bias(model)
    return model


def load_processing_class(name: str, **options: Any) -> ProcessingClass:
    """Load the tokenizer or processor. An adapter that was saved without one has its base's."""
    owner = name if not is_adapter(name) or Path(name, "tokenizer_config.json").is_file() else base_of(name)
    has_processor = any(Path(owner, file).is_file() for file in ("processor_config.json", "preprocessor_config.json"))
    return (AutoProcessor if has_processor else AutoTokenizer).from_pretrained(owner, **options)


def context_of(
    model: str | PreTrainedModel, tokenizer: Tokenizer, config: trl.SFTConfig, revision: str | None = None
) -> int | None:
    """Return the model's context, as the config's `model_init_kwargs` would load it."""
    given = config.model_init_kwargs or {}
    if not isinstance(model, str) or isinstance(given.get("config"), PreTrainedConfig):
        return context_length(given["config"] if isinstance(model, str) else model.config)
    options = {"revision": revision, "trust_remote_code": config.trust_remote_code}
    options |= {name: given[name] for name in (*options, "max_position_embeddings", "rope_parameters") if name in given}
    return stored_context_length(base_of(model), tokenizer, **options)

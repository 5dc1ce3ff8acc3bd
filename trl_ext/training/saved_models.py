"""A name or a folder to a model, whether it holds weights or an adapter."""

from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import AutoProcessor, AutoTokenizer, PreTrainedModel
from trl.trainer.utils import create_model_from_path

from trl_ext.errors import ModelError
from trl_ext.tokenizer import ProcessingClass

ADAPTER_FILE = "adapter_config.json"


def is_adapter(name: str) -> bool:
    """A folder with weights of its own is taken for those, as TRL takes it."""
    return Path(name, ADAPTER_FILE).is_file() and not Path(name, "config.json").is_file()


def base_of(name: str) -> str:
    return PeftConfig.from_pretrained(name).base_model_name_or_path if is_adapter(name) else name


def load_model(
    name: str, *, is_trainable: bool = False, base: str | None = None, **options: Any
) -> PreTrainedModel | PeftModel:
    """`options` are for the weights' `from_pretrained`. `base` replaces the one that an adapter names."""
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
    return PeftModel.from_pretrained(model, name, is_trainable=is_trainable)


def load_processing_class(name: str, **options: Any) -> ProcessingClass:
    """An adapter that was saved without its tokenizer has its base's."""
    source = name if not is_adapter(name) or Path(name, "tokenizer_config.json").is_file() else base_of(name)
    has_processor = any(Path(source, file).is_file() for file in ("processor_config.json", "preprocessor_config.json"))
    return (AutoProcessor if has_processor else AutoTokenizer).from_pretrained(source, **options)

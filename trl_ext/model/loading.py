"""Load an adapter onto its base, with each of its weights in its place."""

import json
import warnings
from collections.abc import Collection
from pathlib import Path

import torch
from peft import PeftModel, load_peft_weights
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from trl.trainer.utils import create_model_from_path

from trl_ext.core import Row
from trl_ext.errors import ModelError
from trl_ext.model.record import ModelRecord
from trl_ext.model.token_rows import expose_output_bias

ADAPTER_FILE = "adapter_config.json"


def stored_adapter(folder: Path) -> Row:
    return json.loads((folder / ADAPTER_FILE).read_text(encoding="utf-8")) if (folder / ADAPTER_FILE).exists() else {}


def load_adapter(name: str, base: str, record: ModelRecord | None, options: Row, *, is_trainable: bool) -> PeftModel:
    """`options` are for the base's `from_pretrained`."""
    if not any(Path(name, file).is_file() for file in ("adapter_model.safetensors", "adapter_model.bin")):
        raise ModelError(f"{name} was not saved to the end: it has no weights. Use the run's last checkpoint.")
    # Without a record, the adapter's keys show whether it was trained on a multimodal base's text class.
    for architecture in [options.pop("architecture", None), *([] if record else [AutoModelForCausalLM])]:
        model = _load_base(name, base, record, options | {"architecture": architecture})
        # PEFT stores the embedding whole if training resized it.
        prefix = next(path for path, module in model.named_modules() if module is model.get_input_embeddings())
        for key, weight in load_peft_weights(name, device="cpu").items():
            if f".{prefix}." in key and key.endswith(".weight") and "lora_" not in key:
                model.resize_token_embeddings(len(weight), mean_resizing=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys")  # an error below
                model = PeftModel.from_pretrained(model, name, is_trainable=is_trainable, torch_device="cpu")
                problem = misplaced_weights(model, name, is_trainable=is_trainable)
        except (ValueError, RuntimeError) as error:
            problem = str(error).partition("\n")[0]
        if not problem:
            expose_output_bias(model)
            # A run that continues this adapter saves these, and may have started in another folder.
            model.active_peft_config.base_model_name_or_path = base
            model.active_peft_config.revision = options.get("revision")
            return model
    raise ModelError(f"The adapter {name} doesn't fit its base {base!r}: {problem}")


def _load_base(adapter: str, base: str | None, record: ModelRecord | None, options: Row) -> PreTrainedModel:
    try:
        if not base:
            raise OSError("it names none.")
        if Path(base).is_absolute() and not Path(base).is_dir():
            raise OSError("there is no such folder.")
        if record:
            where = {name: options[name] for name in ("revision", "trust_remote_code", "token") if name in options}
            kind = getattr(options["architecture"], "config_class", AutoConfig)
            options = record.overrides(kind.from_pretrained(base, **where)) | options
        return create_model_from_path(base, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"{adapter} is an adapter for {base!r}, which can't be loaded from here: {error} If the base has moved, "
            f"correct base_model_name_or_path in its {ADAPTER_FILE}, or give `export` a --base_model."
        ) from error


def misplaced_weights(model: PeftModel, folder: str | Path, *, is_trainable: bool) -> str | None:
    """Load the adapter's weights, and say which of them found no place, or are missing."""
    if model.active_peft_config.is_prompt_learning:  # it has one tensor, and PEFT fails without it
        return None
    result = model.load_adapter(  # unless it is told, PEFT reads them onto GPU 0, on every rank
        str(folder), model.active_adapter, is_trainable=is_trainable, strict_adapter_check="ignore", torch_device="cpu"
    )
    # PEFT stores a tied or a wrapped tensor twice, and loads one of the two.
    stored = load_peft_weights(str(folder), device="cpu") if result.unexpected_keys else {}
    unplaced = {key.replace(f".{model.active_adapter}", "") for key in result.unexpected_keys}
    placed = [tensor for key, tensor in stored.items() if key not in unplaced]
    lost = [key for key in unplaced if key not in stored or not any(torch.equal(stored[key], twin) for twin in placed)]
    return key_problem(result.missing_keys, lost)


def key_problem(missing: Collection[str], unexpected: Collection[str]) -> str | None:
    kinds = (("of its weights find no place in the model", unexpected), ("of the model's weights are missing", missing))
    found = [f"{len(keys)} {words}, such as {min(keys)}" for words, keys in kinds if keys]
    return "; ".join(found) + "." if found else None

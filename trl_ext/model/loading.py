"""Load a model by its name or folder, whether that holds weights or an adapter."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import trl
from peft import PeftConfig, PeftModel, load_peft_weights
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)
from trl.trainer.utils import create_model_from_path

from trl_ext.core import ProcessingClass, Row, Tokenizer, context_length, stored_context_length
from trl_ext.errors import ModelError
from trl_ext.model.record import ModelRecord
from trl_ext.model.run_files import ADAPTER_FILE, STATE_FILE
from trl_ext.model.token_rows import expose_output_bias


def is_adapter(name: str) -> bool:
    """Whether the folder holds an adapter. One that also has weights counts as those, as in TRL."""
    return Path(name, ADAPTER_FILE).is_file() and not Path(name, "config.json").is_file()


def base_of(name: str) -> str:
    """Return the model that an adapter is for, or `name` if it is none."""
    if not is_adapter(name):
        return name
    if (record := ModelRecord.read(name)) and record.own_base and (own := Path(name, record.own_base)).is_dir():
        return str(own.resolve())
    return PeftConfig.from_pretrained(name).base_model_name_or_path


def load_model(
    name: str, *, is_trainable: bool = False, base: str | None = None, **options: Any
) -> PreTrainedModel | PeftModel:
    """Load a model, or an adapter on its base, as its record says. Raise unless it is the model that was trained.

    `options` are for the weights' `from_pretrained`, and go before the record's. `base` replaces an adapter's own.
    """
    record = ModelRecord.read(name)
    if record and not Path(name, "tokenizer_config.json").is_file():
        raise ModelError(f"{name} was not saved to the end: it has no tokenizer. Use the run's last checkpoint.")
    options = (record.loading_options() if record else {}) | options
    with reading_weights(name):
        if is_adapter(name):
            model = _load_adapter(name, base, record, is_trainable, options)
        else:
            model = create_model_from_path(name, **options)
    if record:
        record.require_match(model, name)
    return model


@contextmanager
def reading_weights(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        if not Path(name, STATE_FILE).is_file():  # no run of ours, so the library's own words say more
            raise
        raise ModelError(
            f"{name} is damaged, or was not saved to the end: {error} Use the run's last complete checkpoint."
        ) from error


def _load_adapter(
    name: str, base: str | None, record: ModelRecord | None, is_trainable: bool, options: Row
) -> PeftModel:
    if not any(Path(name, file).is_file() for file in ("adapter_model.safetensors", "adapter_model.bin")):
        raise ModelError(f"{name} was not saved to the end: it has no weights. Use the run's last checkpoint.")
    adapter = PeftConfig.from_pretrained(name)
    is_recorded = record and record.base == adapter.base_model_name_or_path  # the user may have corrected that name
    revision = record.revision if record and is_recorded else adapter.revision
    if revision and not base and options.get("revision") in (None, "main"):
        options["revision"] = revision
    # Without a record, the adapter's keys show whether it was trained on a multimodal base's text class.
    for architecture in [options.pop("architecture", None), *([] if record else [AutoModelForCausalLM])]:
        model = _load_base(name, base or base_of(name), record, options | {"architecture": architecture})
        # PEFT stores the embedding whole if training resized it.
        prefix = next(path for path, module in model.named_modules() if module is model.get_input_embeddings())
        for key, weight in load_peft_weights(name, device="cpu").items():
            if f".{prefix}." in key and key.endswith(".weight") and "lora_" not in key:
                model.resize_token_embeddings(len(weight), mean_resizing=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys")  # an error below
                model = PeftModel.from_pretrained(model, name, is_trainable=is_trainable)
                problem = misplaced_weights(model, name, is_trainable=is_trainable)
        except (ValueError, RuntimeError) as error:
            problem = str(error).partition("\n")[0]
        if not problem:
            expose_output_bias(model)
            return model
    raise ModelError(f"The adapter {name} doesn't fit its base {base or base_of(name)!r}: {problem}")


def _load_base(adapter: str, base: str | None, record: ModelRecord | None, options: Row) -> PreTrainedModel:
    try:
        if not base:
            raise OSError("it names none.")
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
    result = model.load_adapter(
        str(folder), model.active_adapter, is_trainable=is_trainable, strict_adapter_check="ignore"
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


def load_processing_class(name: str, **options: Any) -> ProcessingClass:
    """Load the tokenizer or processor. An adapter that was saved without one has its base's."""
    owner = name if not is_adapter(name) or Path(name, "tokenizer_config.json").is_file() else base_of(name)
    if any(Path(owner, file).is_file() for file in ("processor_config.json", "preprocessor_config.json")):
        with suppress(ImportError):  # text needs no torchvision
            return AutoProcessor.from_pretrained(owner, **options)
    return AutoTokenizer.from_pretrained(owner, **options)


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

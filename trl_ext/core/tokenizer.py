"""Inspect and configure a tokenizer or a processor."""

import copy
import difflib
import json
import os
import re
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

from transformers import (
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TrainingArguments,
)

Tokenizer: TypeAlias = PreTrainedTokenizerBase
ProcessingClass: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin


def tokenizer_of(processing_class: ProcessingClass) -> Tokenizer:
    return processing_class.tokenizer if hasattr(processing_class, "get_attributes") else processing_class


def chat_template_of(processing_class: ProcessingClass) -> str | dict[str, str] | None:
    """Return the template's text, or a dict of named ones."""
    template = getattr(processing_class, "chat_template", None)
    return template or getattr(tokenizer_of(processing_class), "chat_template", None)


def added_special_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before and after a plain text, such as BOS."""
    bare, full = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = next(at for at in range(len(full) + 1) if full[at : at + len(bare)] == bare)
    return full[:start], full[start + len(bare) :]


def component(tokenizer: Tokenizer, name: str) -> dict[str, Any] | None:
    """Return a part of a `tokenizers` pipeline as plain data, or None."""
    part = getattr(getattr(tokenizer, "backend_tokenizer", None), name, None)
    try:
        return None if part is None else json.loads(part.__getstate__())
    except Exception:  # one written in Python can't be serialized
        return {"type": type(part).__name__}


def context_length(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that the model was made for. A recurrent one has no such number."""
    config = config.get_text_config()
    stated = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "seq_length"))
    longest = next((length for length in stated if isinstance(length, int) and length > 0), None)
    # YaRN is switched on beside the length that the model was trained at.
    rope = getattr(config, "rope_parameters", None) or {}
    if longest and rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(longest, int(rope["factor"] * rope.get("original_max_position_embeddings", longest)))
    return longest


def stated_context_length(tokenizer: Tokenizer) -> int | None:
    return tokenizer.model_max_length if tokenizer.model_max_length < 1 << 30 else None


def stored_context_length(tokenizer: Tokenizer) -> int | None:
    """Return the context length of the model beside the tokenizer, without loading the model."""
    try:
        return context_length(AutoConfig.from_pretrained(tokenizer.name_or_path))
    except (OSError, ValueError):  # a tokenizer on its own
        return stated_context_length(tokenizer)


def is_template_file(path: str) -> bool:
    """Return whether `path` is a Jinja file. Any other `chat_template_path` names a tokenizer to borrow from."""
    return os.path.isfile(path) and path.endswith((".jinja", ".j2"))


def shipped_templates() -> dict[str, Path]:
    """Return TRL's templates by name, without its variants for training, which inference doesn't use."""
    files = sorted(Path(str(resources.files("trl"))).glob("chat_templates/*.jinja"))
    return {file.stem: file for file in files if not file.stem.endswith("_training")}


def resolved_template(name: str) -> str:
    """Return the file of one of TRL's templates, or else `name`. A bare name that is close to theirs is a typo."""
    if os.path.exists(name) or "/" in name:
        return name
    shipped, plain = shipped_templates(), re.sub(r"[.-]", "_", name.lower().removesuffix(".jinja"))
    if plain in shipped and not name.endswith(".jinja"):
        return str(shipped[plain])
    if close := difflib.get_close_matches(plain, shipped, 3, 0.75):
        raise ValueError(f"chat_template_path: there is no template {name!r}. Did you mean {' or '.join(close)}?")
    return name


def configured_tokenizer(processing_class: ProcessingClass, args: TrainingArguments) -> ProcessingClass:
    """Return a copy with the tokens and `chat_template_path` of `args` applied, as the trainer does."""
    eos, pad, path = (getattr(args, name, None) for name in ("eos_token", "pad_token", "chat_template_path"))
    writes_pad = "pad_token" in str(chat_template_of(processing_class))
    if eos is None and pad is None and path is None and not writes_pad:
        return processing_class
    processing_class = copy.deepcopy(processing_class)
    tokenizer = tokenizer_of(processing_class)
    for name, token in (("eos_token", eos), ("pad_token", pad)):
        if token is not None:
            if token not in tokenizer.get_vocab():
                raise ValueError(f"{name}={token!r} is not in the tokenizer's vocabulary. Name one of its tokens.")
            setattr(tokenizer, name, token)
    if path is not None and is_template_file(path):
        processing_class.chat_template = Path(path).read_text(encoding="utf-8")
    elif path is not None:
        donor, vocabulary = AutoTokenizer.from_pretrained(path), tokenizer.get_vocab()
        tokenizer.add_tokens(
            [token for token in donor.added_tokens_decoder.values() if token.content not in vocabulary]
        )
        processing_class.chat_template, tokenizer.eos_token = donor.get_chat_template(), donor.eos_token
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return processing_class

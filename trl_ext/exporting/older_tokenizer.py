"""Rewrite a saved tokenizer's config so that transformers 4 and 5, Ollama and llama.cpp all read it."""

import json
from pathlib import Path

from trl_ext.core import Row, Tokenizer, added_special_ids, component, write_json


def widen_tokenizer_config(folder: Path, tokenizer: Tokenizer) -> None:
    """Write the template, the special tokens and the class into `tokenizer_config.json` in their older forms."""
    if not (file := folder / "tokenizer_config.json").is_file():
        return
    stored = json.loads(file.read_bytes())
    if isinstance(template := tokenizer.chat_template, dict):
        stored["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    elif template:
        stored["chat_template"] = template
    # In transformers 4, `extra_special_tokens` are those with a name, such as `image_token`.
    if not isinstance(stored.get("extra_special_tokens"), dict) and (
        unnamed := stored.pop("extra_special_tokens", None)
    ):
        stored["additional_special_tokens"] = unnamed
    for name in ("bos_token", "eos_token", "unk_token", "pad_token"):  # else the model type's class adds its own
        stored.setdefault(name, getattr(tokenizer, name))
    if named := stored.pop("model_specific_special_tokens", None):
        stored["extra_special_tokens"] = named
    if (folder / "tokenizer.json").is_file():
        stored |= _as_in_tokenizer_json(tokenizer, stored)
    write_json(file, stored)
    # Readers of a SentencePiece model look here for the tokens beyond it.
    added = {token: id_ for token, id_ in tokenizer.get_added_vocab().items() if id_ >= tokenizer.vocab_size}
    if added and (folder / "tokenizer.model").is_file():
        write_json(folder / "added_tokens.json", added)


def _as_in_tokenizer_json(tokenizer: Tokenizer, stored: Row) -> Row:
    """Return what transformers 5 takes from `tokenizer.json`, and older readers from the config or from defaults."""
    (before, after), splitter = added_special_ids(tokenizer), component(tokenizer, "pre_tokenizer") or {}
    settings = {
        "add_bos_token": before == [tokenizer.bos_token_id],
        "add_eos_token": after == [tokenizer.eos_token_id],
        "added_tokens_decoder": {id_: token.__getstate__() for id_, token in tokenizer.added_tokens_decoder.items()},
        "model_input_names": tokenizer.model_input_names,
        "padding_side": tokenizer.padding_side,
    }
    if "add_prefix_space" in splitter:
        settings["add_prefix_space"] = splitter["add_prefix_space"]
    # transformers 4 lacks the first class, and its SentencePiece classes rebuild the pipeline with other spaces.
    is_misread = stored["tokenizer_class"] == "TokenizersBackend" or splitter.get("type") == "Metaspace"
    if is_misread and "auto_map" not in stored:
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return settings

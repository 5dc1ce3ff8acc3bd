"""What a prepared dataset was made from, by content and never by name."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from trl_ext.files import ENTRY_COLUMN
from trl_ext.settings import NOT_IN_RESULT, Settings
from trl_ext.support import Batch, Json, digest
from trl_ext.tokenizer import ProcessingClass, Tokenizer, added_special_ids, chat_template_of, component, tokenizer_of

Identity = dict[str, Json]

_DIGESTS = {
    "data": "the data",
    "tokenizer": "the tokenizer",
    "chat_template": "the chat template",
    "entries": "the rows' sources",
}
# TRL adds these when it clones a template, to match the model's embedding size. No text holds them.
_FILLER_TOKEN = re.compile(r"<extra_id_\d+>")


def identity_of(processing_class: ProcessingClass, settings: Settings, data: str | None) -> Identity:
    options = {name: value for name, value in asdict(settings).items() if name not in NOT_IN_RESULT}
    if not settings.shuffle_dataset and not settings.source_shares:
        del options["seed"]
    tokenizer = tokenizer_of(processing_class)
    template = chat_template_of(processing_class)
    named = {name: token for name, token in tokenizer.special_tokens_map.items() if name in str(template)}
    digests = {"tokenizer": _tokenizer_digest(tokenizer), "chat_template": digest([template, named])}
    return {"data": data, **digests, **options}


def with_later_options(stored: Identity) -> Identity:
    """What was stored before an option existed was made as that option's default makes it."""
    defaults = {name: value for name, value in asdict(Settings()).items() if name not in (*NOT_IN_RESULT, "seed")}
    return stored | {name: value for name, value in defaults.items() if name not in stored and "tokenizer" in stored}


def differences(before: Identity, now: Identity) -> list[str]:
    """
    >>> differences({"data": "1f", "max_length": 512}, {"data": "c3", "max_length": 1024})
    ['the data changed', 'max_length was 512 and is now 1024']
    """
    return [
        f"{_DIGESTS[key]} changed" if key in _DIGESTS else f"{key} was {before[key]!r} and is now {now[key]!r}"
        for key in before
        if key in now and before[key] != now[key]
    ]


def _tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Everything that decides ids. Padding is left out, since the trainer sets it."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        vocabulary = xxhash.xxh3_128_hexdigest(backend.model.__getstate__())
    else:
        vocabulary = digest(tokenizer.get_vocab())
    added = getattr(tokenizer, "added_tokens_decoder", {}).items()
    tokens = [(id_, t.content, t.lstrip, t.rstrip) for id_, t in added if not _FILLER_TOKEN.fullmatch(t.content)]
    pipeline = [component(tokenizer, name) for name in ("normalizer", "pre_tokenizer")]
    flags = [bool(getattr(tokenizer, name, False)) for name in ("split_special_tokens", "sanitize_control_tokens")]
    special = [tokenizer.bos_token, tokenizer.eos_token, added_special_ids(tokenizer)]
    return digest([vocabulary, sorted(tokens), pipeline, flags, special])


class DataDigest:
    """A running digest of rows. Each leaf of the schema has its own, so Arrow's chunking makes no difference."""

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self._leaves: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        for batch in batches:
            self.update(batch)

    def update(self, batch: Batch) -> None:
        if isinstance(batch, list):
            self._leaves[""].update(json.dumps(batch, default=str).encode())
            return
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            for chunk in column.chunks if name != ENTRY_COLUMN else ():
                self._add(name, chunk)

    def _add(self, path: str, array: pa.Array) -> None:
        if isinstance(array, pa.ExtensionArray):
            path, array = f"{path}.{array.type.extension_name}", array.storage
        kind = array.type
        self._leaves[f"{path}?"].update(array.is_null().to_numpy(zero_copy_only=False))
        if pa.types.is_struct(kind):
            for position, (field, child) in enumerate(zip(kind, array.flatten(), strict=True)):
                self._add(f"{path}.{position}.{field.name}", child)
        elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
            self._leaves[f"{path}#"].update(pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64))
            self._add(f"{path}[]", array.flatten())
        elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            _, offsets, data = (texts := array.drop_null().cast(pa.large_binary())).buffers()
            if len(texts):
                edges = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
                self._leaves[f"{path}#"].update(np.diff(edges).data)
                self._leaves[path].update(memoryview(data or b"")[edges[0] : edges[-1]])
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
            self._leaves[f"{path}:{kind}"].update(array.drop_null().to_numpy())
        else:
            self._leaves[path].update("".join(f"{value!r}," for value in array.to_pylist()).encode())

    def hexdigest(self) -> str:
        return digest({path: leaf.hexdigest() for path, leaf in self._leaves.items()})

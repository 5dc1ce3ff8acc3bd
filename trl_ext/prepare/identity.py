"""Identify what a prepared dataset was made from, by content and never by name."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from itertools import repeat
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from trl_ext.core import (
    NOT_IN_RESULT,
    SOURCE_NAME,
    Batch,
    Identity,
    Json,
    ProcessingClass,
    Settings,
    Tokenizer,
    added_special_ids,
    chat_template_of,
    component,
    digest,
    tokenizer_of,
)
from trl_ext.dialects import ReadRows, images_of, with_each_image
from trl_ext.errors import BadRow
from trl_ext.images import Vision
from trl_ext.prepare.aliases import alias_of
from trl_ext.prepare.tokens.weights import column_values

# Increment when the same rows and options give different examples. An identity stored without it has 1.
RULES = 3

_DIGESTS = {
    "data": "the data",
    "tokenizer": "the tokenizer",
    "chat_template": "the chat template",
    "entries": "the rows' sources",
    "image_sizes": "how many tokens the images have",
}
_CONTENT = ("messages", "text", "images", "tools", "template_kwargs", "prompt_length", "documents")
# What these unset options do, wherever the value that says so is allowed.
_WHEN_UNSET = {
    "assistant_only_loss": True,
    "on_unrendered": "error",
    "on_bad_answers": "error",
    "hold_out_by": "prompt",
    "prompt_as_chat": False,
}
_SHOWN_BY_THE_DATA = ("rules", "read_columns_by_name")  # where they make a difference
# TRL adds these when it clones a template, to match the model's embedding size. No text contains them.
_FILLER_TOKEN = re.compile(r"<extra_id_\d+>")


def identity_of(processing_class: ProcessingClass, settings: Settings, data: str | None) -> Identity:
    options = {name: value for name, value in asdict(settings).items() if name not in NOT_IN_RESULT}
    if not settings.shuffle_dataset and not settings.source_shares:
        del options["seed"]
    del options["context"]  # it is the model's, and a prepared folder may serve several
    tokenizer = tokenizer_of(processing_class)
    template = chat_template_of(processing_class)
    named = {name: token for name, token in tokenizer.special_tokens_map.items() if name in str(template)}
    digests = {"tokenizer": _tokenizer_digest(tokenizer), "chat_template": digest([template, named])}
    return {"data": data, **digests, **options, "rules": RULES}


def by_content(read: ReadRows, vision: Vision, settings: Settings, source_column: str | None) -> pa.Table:
    """Return for each row its text with its images' digests, their numbers of tokens, and their paths."""
    columns: dict[str, list[str]] = {"data": [], "image_sizes": [], "image_paths": []}
    names = [name for name in (settings.weight_column, source_column) if name and name != SOURCE_NAME]
    further = zip(*(column_values(read.raw, name) for name in names), repeat(None))
    for row, values in zip(read.rows, further, strict=False):
        if isinstance(row, BadRow) or row.left_out:
            content, images = None, []
        else:
            hashed, images = with_each_image(row, attrgetter("digest")), images_of(row)
            content = [getattr(hashed, name, None) for name in _CONTENT]
        columns["data"].append(json.dumps([content, values], default=str))
        columns["image_sizes"].append(str([len(vision.layout(image.size).ids) for image in images]))
        columns["image_paths"].append(json.dumps([image.path for image in images]))
    return pa.table(columns)


def differences(before: Identity, now: Identity) -> list[str]:
    """Describe how two identities differ.

    >>> differences({"data": "1f", "max_length": 512}, {"data": "c3", "max_length": 1024})
    ['the data changed', 'max_length was 512 and is now 1024']
    """

    def meaning(key: str, value: Json) -> Json:
        if key == "source_shares" and value:  # a pushed checkpoint has only the sources' aliases
            return {alias_of(name): share for name, share in value.items()}
        return _WHEN_UNSET.get(key) if value is None else value

    return [
        f"{_DIGESTS[key]} changed" if key in _DIGESTS else f"{key} was {before[key]!r} and is now {now[key]!r}"
        for key in before
        if key in now and key not in _SHOWN_BY_THE_DATA and meaning(key, before[key]) != meaning(key, now[key])
    ]


def _tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Hash everything that decides ids. Padding is left out, since the trainer sets it."""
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


_Leaves = dict[str, xxhash.xxh3_128]


class DataDigest:
    """A running digest of rows. Each leaf of the schema has its own, so Arrow's chunking makes no difference."""

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self._columns: dict[str, _Leaves] = defaultdict(lambda: defaultdict(xxhash.xxh3_128))
        for batch in batches:
            self.update(batch)

    def update(self, batch: Batch) -> None:
        if isinstance(batch, list):
            self._columns[""][""].update(json.dumps(batch, default=str).encode())
            return
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            for chunk in column.chunks if name != SOURCE_NAME else ():
                _add(self._columns[name], name, chunk)

    def hexdigest(self, columns: Iterable[str] | None = None) -> str:
        chosen = (self._columns[name] for name in (self._columns if columns is None else columns))
        return digest({path: leaf.hexdigest() for leaves in chosen for path, leaf in leaves.items()})

    @property
    def columns(self) -> list[str]:
        return list(self._columns)


def _add(leaves: _Leaves, path: str, array: pa.Array) -> None:
    if isinstance(array, pa.ExtensionArray):
        path, array = f"{path}.{array.type.extension_name}", array.storage
    kind = array.type
    leaves[f"{path}?"].update(array.is_null().to_numpy(zero_copy_only=False))
    if pa.types.is_struct(kind):
        for position, (field, child) in enumerate(zip(kind, array.flatten(), strict=True)):
            _add(leaves, f"{path}.{position}.{field.name}", child)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        leaves[f"{path}#"].update(pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64))
        _add(leaves, f"{path}[]", array.flatten())
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        _, offsets, data = (texts := array.drop_null().cast(pa.large_binary())).buffers()
        if len(texts):
            edges = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
            leaves[f"{path}#"].update(np.diff(edges).data)
            leaves[path].update(memoryview(data or b"")[edges[0] : edges[-1]])
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        leaves[f"{path}:{kind}"].update(array.drop_null().to_numpy())
    else:
        leaves[path].update("".join(f"{value!r}," for value in array.to_pylist()).encode())

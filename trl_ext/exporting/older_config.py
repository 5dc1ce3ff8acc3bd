"""Repeat a model's settings under the names that transformers 4 and Ollama read."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path

from transformers import PreTrainedConfig

from trl_ext.core import Row, write_json

_BESIDE_THE_SCALING = ("rope_theta", "partial_rotary_factor")


def add_older_names(folder: Path, kind: type[PreTrainedConfig]) -> Iterator[str]:
    """Add `torch_dtype`, `rope_theta` and `rope_scaling` to the folder's config. Yield a remark if one can't be added.

    transformers 5 prefers some of the older names, so a name is left out if it would change what that reads.
    """
    stored = json.loads((folder / "config.json").read_bytes())
    expected = _rope_as_read(stored, folder, kind)
    for section in list(_sections(stored)):
        if section.get("dtype"):
            section["torch_dtype"] = section["dtype"]
        for name, value in _older_rope(section).items():
            before = dict(section)
            section[name] = value
            if _rope_as_read(stored, folder, kind) != expected:
                section.clear()
                section.update(before)
                if value:
                    yield f"The config has no {name} for transformers 4, as transformers 5 would misread it."
    write_json(folder / "config.json", stored)


def _sections(config: Row) -> Iterator[Row]:
    """Yield the config and those nested in it, such as `text_config`."""
    yield config
    for name, value in config.items():
        if name.endswith("config") and isinstance(value, dict):
            yield from _sections(value)


def _older_rope(section: Row) -> Row:
    """Return the section's `rope_parameters` in the older form.

    >>> _older_rope({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}})
    {'rope_theta': 500.0, 'rope_scaling': {'rope_type': 'linear', 'factor': 2.0}}
    """
    by_layer = section.get("rope_parameters") or {}
    rope = by_layer.get("full_attention") or by_layer
    if "rope_theta" not in rope:
        return {}
    older = {name: rope[name] for name in _BESIDE_THE_SCALING if name in rope}
    if local := by_layer.get("sliding_attention"):
        older["rope_local_base_freq"] = local.get("rope_theta")
    scaling = {name: value for name, value in rope.items() if name not in _BESIDE_THE_SCALING}
    if scaling.get("rope_type") == "longrope" and "original_max_position_embeddings" in section:
        # Older readers refuse this kind with any keys but its type and factors.
        scaling["type"] = scaling.pop("rope_type")
        scaling.pop("original_max_position_embeddings", None)
    return older | {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling}


def _rope_as_read(stored: Row, folder: Path, kind: type[PreTrainedConfig]) -> list[Row] | None:
    """Write the config, and return each section's `rope_parameters` as transformers reads them, or None if it can't."""
    write_json(folder / "config.json", stored)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            read = kind.from_pretrained(folder).to_dict()
    except Exception:  # each config class validates in its own way
        return None
    ropes = (section.get("rope_parameters") or {} for section in _sections(read))
    return [{name: value for name, value in rope.items() if name != "type"} for rope in ropes]

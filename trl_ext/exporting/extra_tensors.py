"""Carry over the base's multi-token prediction (MTP) weights, which servers use and the model's class doesn't load."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig

from trl_ext.core import write_json
from trl_ext.exporting.lineage import Ancestor, UnreachableError
from trl_ext.model import stored_tensors

SHARD_BYTES = 1 << 30
_ONE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MTP_MODULE = re.compile(r"(^|\.)mtp(_\w+)?\.")
_MTP_COUNT = re.compile(r"(?=.*(mtp|nextn))(?=.*num).*(layers|modules)")
_LAYER = re.compile(r"(.*?layers)\.(\d+)\.")


def copy_extra_tensors(ancestor: Ancestor, folder: Path, config: PreTrainedConfig) -> Iterator[str]:
    """Add the ancestor's MTP tensors to the folder's weights, as they are stored. Yield a remark on them."""
    own = stored_tensors(folder)
    try:
        stored = _files_by_tensor(ancestor)
        if not (names := _extra_names(stored, own, config)):
            return
        if json.loads(ancestor.fetch("config.json").read_bytes()).get("quantization_config"):
            raise UnreachableError("they are stored quantized.")
        files = {file: ancestor.fetch(file) for file in {stored[name] for name in names}}
        for file in files.values():
            _names_in(file)  # a damaged file fails here, before anything is written
    except (UnreachableError, OSError, SafetensorError) as error:
        yield f"If {ancestor.name} has weights for multi-token prediction, the export lacks them: {error}"
        return
    shards = sorted(set(own.values()))
    for tensors in _in_shards({name: files[stored[name]] for name in names}):
        shards.append(folder / f"extra-{len(shards)}.safetensors")
        save_file(tensors, shards[-1], {"format": "pt"})
    _write_index(shards, folder)
    yield f"It has the base's {len(names)} tensors for multi-token prediction, which were not trained."


def _files_by_tensor(ancestor: Ancestor) -> dict[str, str]:
    if _INDEX in ancestor.sizes:
        return json.loads(ancestor.fetch(_INDEX).read_bytes())["weight_map"]
    if _ONE_FILE not in ancestor.sizes:
        return {}
    is_at_hand = ancestor.is_at_hand(_ONE_FILE)
    names = _names_in(ancestor.fetch(_ONE_FILE)) if is_at_hand else ancestor.tensor_names_on_hub(_ONE_FILE)
    return dict.fromkeys(names, _ONE_FILE)


def _extra_names(stored: Collection[str], own: Collection[str], config: PreTrainedConfig) -> list[str]:
    """Return the tensors of a module named for MTP, and of the MTP layers that follow the model's last layer."""
    text = config.get_text_config().to_dict()
    declared = max((n for key, n in text.items() if _MTP_COUNT.fullmatch(key) and isinstance(n, int)), default=0)
    depth, stored_layers, own_layers = text.get("num_hidden_layers", 0), _layers_in(stored), _layers_in(own)
    # Where the base has yet more layers, the run cut the model short, and the next ones are no MTP layers.
    extra_layers = tuple(
        f"{stack}.{number}."
        for stack, number in stored_layers
        if number >= depth and (stack, depth - 1) in own_layers and (stack, depth + declared) not in stored_layers
    )
    return [name for name in stored if name not in own and (_MTP_MODULE.search(name) or name.startswith(extra_layers))]


def _layers_in(names: Collection[str]) -> set[tuple[str, int]]:
    return {(found[1], int(found[2])) for name in names if (found := _LAYER.match(name))}


def _names_in(file: Path) -> list[str]:
    with safe_open(file, "pt") as tensors:
        return list(tensors.keys())


def _in_shards(files: dict[str, Path]) -> Iterator[dict[str, Tensor]]:
    """Read the tensors, about `SHARD_BYTES` at a time. Each shard is emptied when the next is asked for."""
    shard: dict[str, Tensor] = {}
    for name, file in files.items():
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            yield shard
            shard.clear()
        with safe_open(file, "pt") as tensors:
            shard[name] = tensors.get_tensor(name)
    yield shard


def _write_index(shards: list[Path], folder: Path) -> None:
    """Number the shards as transformers does, and list their tensors."""
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(shards, 1):
        file = shard.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        weight_map |= dict.fromkeys(_names_in(file), file.name)
        with file.open("rb") as stream:  # 8 bytes with the header's length, the header, and the tensors
            size += file.stat().st_size - 8 - int.from_bytes(stream.read(8), "little")
    write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})

"""Check an adapter's targets. PEFT objects only if none matches, and one list may be meant for several models."""

import copy
import difflib
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from peft import PeftConfig
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from trl_ext.errors import ModelError


class _Block(NamedTuple):
    title: str
    path: re.Pattern[str]  # finds the block's layers in the model, whatever their own names
    names: set[str]  # what architectures call them, which tells what a name that misses was meant for


_BLOCKS = (
    _Block(
        "attention",  # or the recurrence in its place
        re.compile(r"attn|attention"),
        {
            *("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "kv_proj", "out_proj", "qkv", "q", "k", "v", "o"),
            *("query_key_value", "query", "key", "value", "dense", "c_attn", "q_attn", "att_proj", "attn_out"),
            *("wq", "wk", "wv", "wo", "wqkv", "Wqkv", "W_pack", "linear_qkv", "linear_proj"),
            *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "in_proj", "x_proj", "dt_proj"),
            *("in_proj_qkv", "in_proj_qkvz", "in_proj_z", "in_proj_a", "in_proj_b", "in_proj_ba"),
        },
    ),
    _Block(
        "the MLP",
        re.compile(r"mlp|ffn|feed_forward|experts"),
        {
            *("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3", "wi", "wi_0", "wi_1"),
            *("fc1", "fc2", "fc_in", "fc_out", "c_fc", "c_fc_0", "c_fc_1", "linear_fc1", "linear_fc2"),
            *("dense_h_to_4h", "dense_4h_to_h", "input_linear", "output_linear", "ff_proj", "ff_out"),
        },
    ),
)
_OF_NEITHER = {
    *("c_proj", "proj", "linear", "gate", "router", "shared_expert_gate", "lm_head", "output", "output_layer"),
    *("embed_tokens", "embed_in", "embed_out", "embeddings", "tok_embeddings", "word_embeddings", "wte", "wpe"),
}
_USUAL_PATH = re.compile(r"(\w+_)?(attn|attention|mlp|ffn|feed_forward|experts?|moe|mixer|mamba)")
_LAYER_NAMES = _OF_NEITHER.union(*(block.names for block in _BLOCKS))


def check_targets(adapter: PeftConfig, model: nn.Module, is_frozen: re.Pattern[str] | None) -> str | None:
    """Refuse a typo, and names that all miss attention or the MLP. Return a note on the other names that miss.

    `is_frozen` matches the modules that the adapter is kept out of.
    """
    every = [name for name, _ in model.named_modules()]
    for name in getattr(adapter, "modules_to_save", None) or ():
        if not any(each.endswith(name) for each in every):  # as PEFT matches these
            raise _typo("modules_to_save", name, every)
    names = [name for name in every if not (is_frozen and is_frozen.fullmatch(name))]
    targets = getattr(adapter, "target_modules", None)
    if isinstance(targets, str):
        if any(re.fullmatch(targets, name) for name in every) and not any(re.fullmatch(targets, n) for n in names):
            raise _none_matches(repr(targets))
        return None
    if not targets:
        return None

    # PEFT turns the names that experts once had into `target_parameters`.
    convert_peft_config_for_transformers(adapter := copy.deepcopy(adapter), model, None)
    missed = sorted(target for target in adapter.target_modules if not _named(names, [target]))
    for target in missed:
        if not _is_of_some_model(target, every):
            raise _typo("target_modules", target, names)
    if not missed:
        return None

    weights = [name for name, weight in model.named_parameters() if len(getattr(weight, "ds_shape", weight.shape)) > 1]
    layers = {name.rpartition(".")[0] for name in weights}.intersection(names)
    parameters = _named(weights, getattr(adapter, "target_parameters", None) or ())
    adapted = {*_named(names, adapter.target_modules), *(name.rpartition(".")[0] for name in parameters)}
    left_out = sorted(set(_layers_left_out(missed, layers, adapted, model)))
    if not adapted:
        raise _none_matches(", ".join(missed))
    note = f"These target_modules match nothing in the language model, and are skipped: {', '.join(missed)}."
    return f"{note} It has these layers, which get no adapter: {', '.join(left_out)}." if left_out else note


def _is_of_some_model(target: str, names: list[str]) -> bool:
    """Return whether each part of a target's path is this model's, or a usual one."""
    *path, last = target.split(".")
    own = {part for name in names for part in name.split(".")}
    return (last in own or last in _LAYER_NAMES) and all(part in own or _USUAL_PATH.fullmatch(part) for part in path)


def _layers_left_out(missed: list[str], layers: set[str], adapted: set[str], model: nn.Module) -> Iterator[str]:
    """Yield what the names that miss may have been meant for. Raise if a block that they name gets no adapter."""
    for block in _BLOCKS:
        meant = [target for target in missed if _last(target) in block.names]
        own = {name for name in layers if _block_of(name) is block}
        if not meant or not own:
            continue
        linear = {name for name in own if getattr(model.get_submodule(name), "weight", None) is not None}
        others = sorted({_last(name) for name in linear - adapted} & block.names)
        if own.isdisjoint(adapted):
            fix = f"Add some of {', '.join(others)}, or use" if others else "Remove those names, or use"
            raise ModelError(
                f"The names for {block.title} in target_modules ({', '.join(meant)}) all match nothing in the language "
                f"model, so {block.title} would not be trained. {fix} target_modules='all-linear'."
            )
        yield from others


def _block_of(layer: str) -> _Block | None:
    by_path = (block for block in _BLOCKS if block.path.search(layer))
    return next(by_path, None) or next((block for block in _BLOCKS if _last(layer) in block.names), None)


def _named(names: list[str], targets: Collection[str]) -> list[str]:
    """Return the names that PEFT matches with a list of targets."""
    ends = tuple(f".{target}" for target in targets)
    return [name for name in names if f".{name}".endswith(ends)]


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _typo(option: str, target: str, names: list[str]) -> ModelError:
    close = difflib.get_close_matches(_last(target), set(map(_last, names)), 1)
    hint = f"Did you mean {close[0]!r}? If not, remove it." if close else "Remove it."
    return ModelError(f"{option} names {target!r}, which matches nothing in the model. {hint}")


def _none_matches(targets: str) -> ModelError:
    return ModelError(
        f"target_modules ({targets}) match nothing in the language model, so nothing would be trained. Name its "
        "layers, or use target_modules='all-linear'."
    )

"""Train the embedding rows of tokens that the base never learned, which LoRA alone doesn't reach."""

import copy
import math

import pyarrow as pa
import pyarrow.compute as pc
import torch
from peft import PeftModel
from peft.utils.other import TrainableTokensWrapper, set_additional_trainable_modules
from torch import nn

from trl_ext.core import Row, Tokenizer, is_peft_model

# Rows that pre-training never used stay together. In SmolLM2-135M, <|im_end|> lies 0.02 typical distances from the
# next row; in its instruct variant 0.20, and a word about 1.
_CLOSEST_LEARNED = 0.1


def teach_unlearned_tokens(
    model: PeftModel, tokenizer: Tokenizer, tables: list[pa.Table], new_tokens: list[int], obstacle: str | None
) -> str | None:
    """Add the rows of the new and the unlearned tokens in `tables` to the adapter, and return a note on that.

    With an `obstacle`, which says what the user can do, nothing is added.
    """
    stuck = unlearned_tokens(model, tokenizer, tables)
    ids = sorted({*stuck, *(_added_in(tokenizer, tables, "input_ids").intersection(new_tokens) if new_tokens else ())})
    if not ids or (obstacle and not stuck):
        return None
    listed = ", ".join(map(repr, tokenizer.convert_ids_to_tokens(ids[:10])))
    fact = f"The base model never learned {listed}{', ...' if len(ids) > 10 else ''}"
    if obstacle:
        return f"{fact}, and the adapter doesn't reach those rows, so the model may never write them. {obstacle}"
    _train_rows(model, ids)
    return f"{fact}, so those rows of its embedding are trained too. train_unlearned_tokens=False turns that off."


def _added_in(tokenizer: Tokenizer, tables: list[pa.Table], column: str) -> set[int]:
    added = pa.array(list(getattr(tokenizer, "added_tokens_decoder", ())), pa.int32())
    values = (chunk.flatten() for table in tables for chunk in table[column].chunks)
    return {id_ for ids in values for id_ in ids.filter(pc.is_in(ids, added)).unique().to_pylist()}


@torch.no_grad()
def unlearned_tokens(model: PeftModel, tokenizer: Tokenizer, tables: list[pa.Table]) -> list[int]:
    """Return the trained added tokens whose frozen output row can't be told from another row, the mean row or zero."""
    table = model.get_output_embeddings().weight
    ids = sorted(id_ for id_ in _added_in(tokenizer, tables, "labels") if id_ < len(table))
    if not ids or table.requires_grad or table.is_meta:
        return []
    parts = table.split(4096)  # as a CPU would copy the whole table to float32
    rows, mean = table[ids].float(), torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(table)
    distances = torch.cat([torch.cdist(rows, part.float()) for part in parts], 1)
    distances[range(len(ids)), ids] = math.inf
    nearest = torch.stack([distances.amin(1), (rows - mean).norm(dim=1), rows.norm(dim=1)]).amin(0)
    typical = (table[:: len(table) // 4096 + 1].float() - mean).norm(dim=1).median()
    return [id_ for id_, is_close in zip(ids, nearest < _CLOSEST_LEARNED * typical, strict=True) if is_close]


def can_take_rows(model: nn.Module) -> bool:
    return is_peft_model(model) and getattr(model.active_peft_config, "trainable_token_indices", False) is None


def _train_rows(model: PeftModel, ids: list[int]) -> None:
    """Add these rows to the adapter, in each table that it doesn't train whole."""
    base = model.get_base_model()
    tables = [base.get_input_embeddings(), base.get_output_embeddings()]
    names = [name for name, module in base.named_modules() if module in tables and not list(module.children())]
    is_tied = len(names) == 2 and tables[0].weight is tables[1].weight
    if not names:
        return
    _wrap(model, ids if is_tied else dict.fromkeys(names, ids), [])


def adopt_rows(model: PeftModel, stored: Row) -> None:
    """Train what the adapter config `stored` trains of the embedding, in place of the rows that we chose."""
    for name, module in list(model.named_modules()):
        if isinstance(module, TrainableTokensWrapper):
            model.set_submodule(name, module.original_module)
    whole = [
        name
        for name in stored.get("modules_to_save") or ()
        if name not in (model.active_peft_config.modules_to_save or ())
    ]
    _wrap(model, stored.get("trainable_token_indices"), whole)


def _wrap(model: PeftModel, rows: list[int] | dict[str, list[int]] | None, whole_modules: list[str]) -> None:
    config, further = model.active_peft_config, copy.copy(model.active_peft_config)
    further.modules_to_save = whole_modules or None
    config.trainable_token_indices = further.trainable_token_indices = rows
    config.modules_to_save = [*(config.modules_to_save or ()), *whole_modules] or None
    is_tied = isinstance(rows, list) and getattr(model.config, "tie_word_embeddings", False)
    set_additional_trainable_modules(
        model.get_base_model(), further, {"tie_word_embeddings": is_tied}, model.active_adapter
    )
    for name, weight in model.named_parameters():
        if "trainable_tokens_delta" in name:
            weight.data = weight.data.float()  # in half precision, small updates would round away
    expose_output_bias(model)


def expose_output_bias(model: nn.Module) -> None:
    """Let TRL's LM head read `bias`, which PEFT's wrapper of the trained rows doesn't pass on."""
    if isinstance(head := model.get_output_embeddings(), TrainableTokensWrapper):
        vars(head)["bias"] = head.original_module.bias  # not as a parameter, which would be saved twice

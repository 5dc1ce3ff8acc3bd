"""Check the model before step 1, and put right what would spoil the run."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import torch
import trl
from datasets import Dataset
from torch import nn
from torch.distributed.tensor import DTensor

from trl_ext.config import SFTConfig
from trl_ext.core import Hardware, Tokenizer, failing_together, is_main_process, is_peft_model
from trl_ext.errors import ModelError
from trl_ext.fold import is_prompt_tuned
from trl_ext.model import (
    Capacity,
    adapter_rate,
    can_take_rows,
    expose_output_bias,
    repair_generation_config,
    require_adapter_loads,
    require_finite,
    require_trainable,
    require_trained_weights_saved,
    teach_unlearned_tokens,
    unlearned_tokens,
    upcast,
)
from trl_ext.prepare import Prepared
from trl_ext.report import Report
from trl_ext.runs import Run


class NeedsAWholeModel(ModelError):
    """The run would work without sharding."""


def choose_default_rate(args: trl.SFTConfig, model: nn.Module, checkpoint: Run | None) -> None:
    """Give an unset learning rate the checkpoint's value, or an adapter's."""
    if isinstance(args, SFTConfig) and args.has_default_rate:
        adapter = getattr(model, "active_peft_config", None)
        rate = adapter_rate(model.config, adapter) if adapter else SFTConfig.learning_rate
        args.set_default_rate(checkpoint.optimizer_options.get("learning_rate", rate) if checkpoint else rate)


def complete_adapter(
    model: nn.Module,
    tokenizer: Tokenizer,
    args: trl.SFTConfig,
    prepared: Prepared | None,
    new_tokens: list[int],
    *,
    has_optimizer: bool,
    is_sharded: bool,
) -> str | None:
    """Give the adapter the embedding rows that the `prepared` data needs. Return a note on that."""
    if not is_peft_model(model):
        return None
    expose_output_bias(model)
    if prepared is None:
        return None
    is_table = isinstance(prepared.dataset, Dataset)
    tables = [prepared.dataset.data.table] if is_table else [table for table, _ in prepared.examples()]
    if is_sharded:
        if getattr(args, "train_unlearned_tokens", True):
            _require_learned_tokens(model, tokenizer, tables)
        return None
    obstacle = None
    if not getattr(args, "train_unlearned_tokens", True):
        obstacle = "train_unlearned_tokens is off."
    elif has_optimizer or not can_take_rows(model):
        obstacle = "Name them in the adapter's trainable_token_indices."
    return teach_unlearned_tokens(model, tokenizer, tables, new_tokens, obstacle)


def _require_learned_tokens(model: nn.Module, tokenizer: Tokenizer, tables: list[pa.Table]) -> None:
    """Before it is sharded, only the main process may have the weights."""
    with failing_together():
        if is_main_process() and (ids := unlearned_tokens(model, tokenizer, tables)):
            raise NeedsAWholeModel(
                f"The base model never learned {', '.join(map(repr, tokenizer.convert_ids_to_tokens(ids[:10])))}, and "
                "a sharded adapter can't train single rows of its embedding, so it might never write them. Start from "
                "an instruct model, add lm_head to lora_modules_to_save, or train unsharded with load_in_4bit. "
                "train_unlearned_tokens=False trains it as it is."
            )


def require_images_in_all_or_none(report: Report) -> None:
    """In a sharded run, a rank without an image would skip the vision tower, and the others would wait forever."""
    if 0 < report.examples_with_images < report.examples:
        raise ModelError(
            f"{report.examples - report.examples_with_images:,} examples have no image. Under FSDP and DeepSpeed, each "
            "must have one if any has. Remove those rows, or train without sharding."
        )


def prepare_for_training(model: nn.Module, args: trl.SFTConfig, hardware: Hardware) -> str | None:
    """Return a note on what was changed."""
    require_trainable(model)
    require_trained_weights_saved(model)
    if is_peft_model(model) and not hardware.is_sharded and not is_prompt_tuned(model):
        require_adapter_loads(model)
    repair_generation_config(model)
    if args.activation_checkpointing is None:  # the memory plan then turns it off where a micro-batch fits without
        model.activation_checkpointing_enable(activation_checkpointing_kwargs=args.activation_checkpointing_kwargs)
    note = None
    has_own_float32_copy = hardware.is_deepspeed or (hardware.is_sharded and hardware.is_mixed_precision)
    if getattr(args, "upcast_trainable_weights", True) and not has_own_float32_copy:
        note = upcast(model, is_autocast=hardware.is_mixed_precision and is_peft_model(model))
    require_finite(model, "Before step 1")
    return note


def replace_unusable_pad_token(model: nn.Module, tokenizer: Tokenizer, collator: object) -> str | None:
    """Pad with EOS if the pad token lies beyond the embedding, as transformers then can't load the saved model."""
    pad, size = tokenizer.pad_token, Capacity(model).vocabulary
    if pad is None or tokenizer.pad_token_id < size:
        return None
    if tokenizer.eos_token is None or tokenizer.eos_token_id >= size:
        raise ModelError(
            f"The pad token {pad!r} has no row in the model's embedding. "
            "Call model.resize_token_embeddings(len(tokenizer))."
        )
    tokenizer.pad_token = tokenizer.eos_token
    for owner in (model.config.get_text_config(), model.generation_config, collator):
        if hasattr(owner, "pad_token_id"):
            owner.pad_token_id = tokenizer.pad_token_id
    return f"The pad token {pad!r} has no row in the model's embedding, so {tokenizer.pad_token!r} pads in its place."


@contextmanager
def gathering_the_lm_head(model: nn.Module) -> Iterator[None]:
    """Have FSDP2 gather a trained LM head where nothing else does, as in a model with a vision tower.

    TRL reads that layer's weight without calling it. From a weight that is still sharded, each rank's shard would
    get only that rank's gradient.
    """
    inner = model.get_base_model() if is_peft_model(model) else model

    def gather(*_: object) -> None:
        head = inner.get_output_embeddings()
        is_sharded = hasattr(head, "unshard") and isinstance(head.weight, DTensor)
        if torch.is_grad_enabled() and is_sharded and any(weight.requires_grad for weight in head.parameters()):
            head.unshard()

    with inner.base_model.register_forward_hook(gather):
        yield

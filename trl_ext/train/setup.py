"""Fit the model and the fold to a trainer that TRL's constructor has just built."""

from dataclasses import replace

import trl
from accelerate.utils import is_peft_model
from datasets import Dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.core import Settings, tokenizer_of
from trl_ext.fold import FoldOptions
from trl_ext.model import can_take_rows, expose_output_bias, teach_unlearned_tokens, unmatched_targets
from trl_ext.prepare import Prepared


def fold_options(trainer: trl.SFTTrainer, settings: Settings) -> FoldOptions:
    args, accelerator = trainer.args, trainer.accelerator
    parallelism, deepspeed = accelerator.parallelism_config, accelerator.state.deepspeed_plugin
    options = FoldOptions(
        share_prefixes=getattr(args, "share_prefixes", True),
        per_document_attention=getattr(args, "per_document_attention", True),
        flattens=trainer.padding_free,
        has_router_loss=trainer.aux_loss_enabled,
        has_fixed_shapes=args.torch_compile or args.device.type in ("xla", "neuron"),
        splits_sequences=parallelism is not None and (parallelism.cp_enabled or parallelism.sp_enabled),
        calls_layers_in_step=deepspeed is not None and deepspeed.zero_stage == 3,
        device=args.device,
        autocast=accelerator.autocast,
    )
    advice = "Packs of 'shared_prefix' then cost many times max_length; use packing_strategy='bfd'."
    return replace(options, advice=advice) if settings.packing and settings.strategy.shares else options


def is_sharded(trainer: trl.SFTTrainer) -> bool:
    return trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled


def must_isolate(trainer: trl.SFTTrainer) -> bool:
    """Whether packs must keep their documents apart. What a custom collator lets them see is its maker's business."""
    is_checked = getattr(trainer.args, "check_packing_isolation", True)
    return is_checked and isinstance(trainer.data_collator, DataCollatorForLanguageModeling)


def complete_adapter(
    trainer: trl.SFTTrainer, base: object, prepared: Prepared | None, new_tokens: list[int]
) -> list[str | None]:
    """Give the adapter its base's revision and the embedding rows that it needs. Return notes on that."""
    model, args = trainer.model, trainer.args
    if not is_peft_model(model):
        return []
    revision = (args.model_init_kwargs or {}).get("revision")
    if isinstance(base, str) and revision not in (None, "main"):
        model.active_peft_config.revision = revision  # else the adapter would be put on another base
    expose_output_bias(model)
    if prepared is None or is_sharded(trainer):
        return [*unmatched_targets(model)]
    obstacle = None
    if not getattr(args, "train_unlearned_tokens", True):
        obstacle = "train_unlearned_tokens is off."
    elif trainer.optimizer is not None or not can_take_rows(model):
        obstacle = "Name them in the adapter's trainable_token_indices."
    is_table = isinstance(prepared.dataset, Dataset)
    tables = [prepared.dataset.data.table] if is_table else [table for table, _ in prepared.examples()]
    note = teach_unlearned_tokens(model, tokenizer_of(trainer.processing_class), tables, new_tokens, obstacle)
    return [note, *unmatched_targets(model)]

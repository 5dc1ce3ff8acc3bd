"""Fit the model and the fold to a trainer that TRL's constructor has just built."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
import trl
from datasets import Dataset
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainingArguments
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.core import Settings, is_peft_model, tokenizer_of
from trl_ext.errors import ModelError
from trl_ext.fold import FoldOptions, is_prompt_tuned
from trl_ext.model import (
    Capacity,
    can_take_rows,
    expose_output_bias,
    repair_generation_config,
    require_adapter_loads,
    require_finite,
    require_trainable,
    require_trained_weights_saved,
    teach_unlearned_tokens,
    upcast,
)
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
        calls_layers_in_step=trainer.is_fsdp_enabled or (deepspeed is not None and deepspeed.zero_stage == 3),
        device=args.device,
        autocast=accelerator.autocast,
    )
    advice = "Packs of 'shared_prefix' then cost many times max_length; use packing_strategy='bfd'."
    return replace(options, advice=advice) if settings.packing and settings.strategy.shares else options


def is_sharded(trainer: trl.SFTTrainer) -> bool:
    return trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled


def _overrides(trainer: trl.SFTTrainer, own_class: type, *methods: str) -> bool:
    others = [vars(kind) for kind in type(trainer).__mro__ if kind not in own_class.__mro__]
    return any(name in own for own in [vars(trainer), *others] for name in methods)


def divides_by_the_count(trainer: trl.SFTTrainer, own_class: type) -> bool:
    """Whether the loss is sure to divide by the update's count of trained tokens, if it is given one.

    TRL's does, also for a model that declares that its own loss takes no count, as Qwen3.5 and Gemma 3 do. Without the
    count, an update is the mean of its batches' means, and a token of a short answer weighs more.
    """
    # Ulysses sequence parallelism reduces the model's own loss, so transformers withholds the count from it.
    uses_ulysses = getattr(trainer.accelerator.parallelism_config, "sp_enabled", False)
    return not (uses_ulysses or _overrides(trainer, own_class, "compute_loss"))


def has_plain_loss(trainer: trl.SFTTrainer, own_class: type) -> bool:
    """Whether the loss is a weighted sum of the targets' scores, from one model a rank, as `Updates` has it."""
    args, parallelism = trainer.args, trainer.accelerator.parallelism_config
    return not (
        _overrides(trainer, own_class, "compute_loss", "_prepare_inputs", "_prepare_input")
        or trainer.compute_loss_func
        or trainer.label_smoother
        or args.loss_type == "dft"
        or args.neftune_noise_alpha  # its noise goes by the batch's width
        or args.activation_offloading
        or args.n_gpu > 1
        or getattr(parallelism, "non_data_parallel_size", 1) > 1
        or trainer.is_distributed_loading_by_transformers
        or steps_in_backward(args)
    )


@contextmanager
def gathering_the_output_layer(trainer: trl.SFTTrainer) -> Iterator[None]:
    """Have FSDP2 gather the output layer, where nothing else does, as in a model with a vision tower.

    TRL reads that layer's weight without calling it. From a weight that is still sharded, each rank's shard would
    get only that rank's gradient.
    """

    def gather(*_: object) -> None:
        layer = model.get_output_embeddings()
        if torch.is_grad_enabled() and hasattr(layer, "unshard") and isinstance(layer.weight, DTensor):
            layer.unshard()

    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    model = model.get_base_model() if is_peft_model(model) else model
    is_trained = trainer.is_fsdp_enabled and any(w.requires_grad for w in model.get_output_embeddings().parameters())
    with model.base_model.register_forward_hook(gather) if is_trained else nullcontext():
        yield


def steps_in_backward(args: TrainingArguments) -> bool:
    return any(word in str(args.optim).lower() for word in ("lomo", "layerwise"))


def must_isolate(trainer: trl.SFTTrainer) -> bool:
    """Whether packs must keep their documents apart. What a custom collator lets them see is its maker's business."""
    is_checked = getattr(trainer.args, "check_packing_isolation", True)
    return is_checked and isinstance(trainer.data_collator, DataCollatorForLanguageModeling)


def require_images_in_step(trainer: trl.SFTTrainer, prepared: Prepared | None) -> None:
    """A rank whose batch has no image would skip the vision tower, and the others would wait for it forever."""
    report = prepared.report if prepared and is_sharded(trainer) else None
    if report and 0 < report.examples_with_images < report.examples:
        raise ModelError(
            f"{report.examples - report.examples_with_images:,} examples have no image. Under FSDP and DeepSpeed, each "
            "must have one if any has. Remove those rows, or train without sharding."
        )


def complete_adapter(
    trainer: trl.SFTTrainer, base: object, prepared: Prepared | None, new_tokens: list[int]
) -> str | None:
    """Give the adapter its base's revision and the embedding rows that it needs. Return a note on that."""
    model, args = trainer.model, trainer.args
    if not is_peft_model(model):
        return None
    revision = (args.model_init_kwargs or {}).get("revision")
    if isinstance(base, str) and revision not in (None, "main"):
        model.active_peft_config.revision = revision  # else the adapter would be put on another base
    expose_output_bias(model)
    if prepared is None or is_sharded(trainer):
        return None
    obstacle = None
    if not getattr(args, "train_unlearned_tokens", True):
        obstacle = "train_unlearned_tokens is off."
    elif trainer.optimizer is not None or not can_take_rows(model):
        obstacle = "Name them in the adapter's trainable_token_indices."
    is_table = isinstance(prepared.dataset, Dataset)
    tables = [prepared.dataset.data.table] if is_table else [table for table, _ in prepared.examples()]
    return teach_unlearned_tokens(model, tokenizer_of(trainer.processing_class), tables, new_tokens, obstacle)


def prepare_for_training(trainer: trl.SFTTrainer) -> list[str | None]:
    """Check the model before step 1, and put right what would spoil the run. Return notes on that."""
    model, notes = trainer.model, [_replace_unusable_pad_token(trainer)]
    require_trainable(model)
    require_trained_weights_saved(model)
    if is_peft_model(model) and not is_sharded(trainer) and not is_prompt_tuned(model):
        require_adapter_loads(model)
    repair_generation_config(model)
    is_mixed = trainer.accelerator.mixed_precision != "no"
    has_own_float32_copy = trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and is_mixed)
    if getattr(trainer.args, "upcast_trainable_weights", True) and not has_own_float32_copy:
        notes.append(upcast(model, is_autocast=is_mixed and is_peft_model(model)))
    require_finite(model, "Before step 1")
    is_ddp = any(isinstance(module, DistributedDataParallel) for module in trainer.model_wrapped.modules())
    if trainer.args.world_size > 1 and not is_sharded(trainer) and not is_ddp:
        # Evaluating marks the model as prepared. It would then get no DDP wrapper, and each rank would train alone.
        vars(model).pop("_is_accelerate_prepared", None)
        trainer.model_wrapped = model
    return notes


def _replace_unusable_pad_token(trainer: trl.SFTTrainer) -> str | None:
    """Pad with EOS if the pad token lies beyond the embedding, as transformers then can't load the saved model."""
    model, tokenizer = trainer.model, tokenizer_of(trainer.processing_class)
    pad, size = tokenizer.pad_token, Capacity(model).vocabulary
    if pad is None or tokenizer.pad_token_id < size:
        return None
    if tokenizer.eos_token is None or tokenizer.eos_token_id >= size:
        raise ModelError(
            f"The pad token {pad!r} has no row in the model's embedding. "
            "Call model.resize_token_embeddings(len(tokenizer))."
        )
    tokenizer.pad_token = tokenizer.eos_token
    for owner in (model.config.get_text_config(), model.generation_config, trainer.data_collator):
        if hasattr(owner, "pad_token_id"):
            owner.pad_token_id = tokenizer.pad_token_id
    return f"The pad token {pad!r} has no row in the model's embedding, so {tokenizer.pad_token!r} pads in its place."

"""Make a run's memory plan before step 1, or refuse the run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import trl
from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from transformers import TrainerCallback, TrainingArguments

from trl_ext.core import Row, Tokenizer, as_size, is_peft_model, read_batches, tokenizer_of
from trl_ext.errors import ModelError
from trl_ext.fold import (
    AS_CHOSEN,
    LADDER,
    MARGIN,
    Budget,
    MemoryPlan,
    PassMemory,
    Recompute,
    Scorer,
    Sizes,
    faked,
    is_out_of_memory,
    meta_model,
    optimizer_ratio,
    used_and_free,
)
from trl_ext.images import Vision
from trl_ext.model import stored_run
from trl_ext.prepare import Prepared
from trl_ext.train.setup import is_sharded


class AtTrainBegin(TrainerCallback):
    """Calls `work` once the model is wrapped and any checkpoint is loaded."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work = work

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.work()


def limit_of(args: TrainingArguments) -> int | None:
    limit = getattr(args, "memory_limit", None)
    return None if limit is None else as_size("memory_limit", limit)


def ladder_of(args: TrainingArguments, *, is_sharded: bool) -> tuple[Recompute, ...]:
    """Return the ways that the plan may choose from. A sharded block can't be tiled, as each call would gather it."""
    options = set(args.activation_checkpointing_kwargs or ()) - {"use_reentrant"}
    if options or not getattr(args.activation_checkpointing, "is_unset", False):
        return (AS_CHOSEN,)
    return tuple(how for how in LADDER if not (how.is_tiled and is_sharded))


def document_lengths(rows: Dataset) -> np.ndarray:
    if "seq_lengths" in rows.column_names:
        return pc.list_flatten(rows.data["seq_lengths"]).to_numpy()
    return pc.list_value_length(rows.data["input_ids"]).to_numpy()


def longest_in(rows: Dataset, *, documents: bool = True) -> int:
    """Return the length of prepared data's longest document, or of its longest row."""
    return int(document_lengths(rows if documents else rows.select_columns("input_ids")).max())


def most_tokens_in(prepared: Prepared, args: TrainingArguments) -> int:
    """Return the most tokens that one rank's part of an update can have."""
    tables = read_batches(prepared.dataset, ["input_ids"])
    lengths = np.concatenate([pc.list_value_length(cast(pa.Table, table)["input_ids"]).to_numpy() for table in tables])
    lengths = lengths if prepared.chats is None else np.bincount(prepared.chats, lengths)
    return int(np.sort(lengths)[-args.per_device_train_batch_size * args.gradient_accumulation_steps :].sum())


def plan_memory(
    trainer: trl.SFTTrainer, scorer: Scorer, prepared: Prepared | None, checkpoint: Path | None, *, folds_updates: bool
) -> MemoryPlan | None:
    """Return None where a pass can't be measured and no limit was set. A pass then takes what its batch would."""
    args, model, limit = trainer.args, scorer.model, limit_of(trainer.args)
    ladder = ladder_of(args, is_sharded=is_sharded(trainer)) if folds_updates else (AS_CHOSEN,)
    rows = prepared.dataset if prepared and isinstance(prepared.dataset, Dataset) else None
    if not (folds_updates or limit):
        return None
    try:
        if len({weight.device for weight in model.parameters()}) > 1:
            raise NotImplementedError("the model lies on several devices")
        if is_sharded(trainer):
            sizes, measure = _of_a_twin(trainer, scorer, tokenizer_of(trainer.processing_class))
        else:
            sizes, measure = Sizes.of(model), partial(scorer.pass_memory, as_stock=not folds_updates)
            if prepared and prepared.vision:
                # A batch that isn't folded has all its images encoded in one call.
                batch = args.per_device_train_batch_size * longest_in(rows, documents=False) if rows else 0
                at_once = prepared.report.largest_image if folds_updates else batch
                measure = partial(_with_the_tower, measure, scorer, prepared.vision, at_once)
        try:
            first = measure(ladder[0])
        except torch.OutOfMemoryError:  # an earlier model may still be waiting for the collector
            clear_device_cache(garbage_collection=True)
            first = measure(ladder[0])
    except Exception as error:
        if is_out_of_memory(error):
            raise ModelError(
                f"Not even a pass of a few tokens fits: {error} Use LoRA, load_in_4bit or more GPUs."
            ) from error
        if limit:
            raise ModelError(f"memory_limit can't be kept, as a pass can't be measured: {error}. Unset it.") from error
        return None
    if rows and not folds_updates:
        first = replace(first, width=longest_in(rows, documents=False))
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    state = int(
        sizes.trained * optimizer_ratio(args, optimizer if isinstance(optimizer, torch.optim.Optimizer) else None)
    )
    used, free = used_and_free(args.device)  # now that a pass has loaded its libraries and touched the weights
    runtime = max(used - sizes.weights - state * bool(getattr(optimizer, "state", None)), 0)
    budget = Budget(
        min(limit or used + free, used + free), sizes.weights + sizes.gathered, sizes.trained, state, runtime
    )
    stored = _stored_capacities(checkpoint, args)

    def settle(how: Recompute, tokens: int) -> int:
        """Cut as the checkpoint's run did, or its dropout would fall otherwise. What is free varies a little."""
        return stored[how] if stored.get(how, tokens) * (1 - MARGIN) <= tokens and how in stored else tokens

    plan = MemoryPlan(budget, ladder, lambda how: first if how == ladder[0] else measure(how), settle)
    for how in ladder[: max(len(stored), 1)]:
        plan.add(how)
    return plan


def fitted(
    plan: MemoryPlan | None, rows: Dataset | None, args: TrainingArguments, *, folds_updates: bool, is_sharded: bool
) -> MemoryPlan | None:
    """Raise unless the plan takes the worst of the prepared `rows`. Others are checked as their batches come."""
    if plan and not folds_updates:
        if rows is None:
            raise ModelError(
                "memory_limit can't be kept, as these batches can't be cut, and their size isn't known. Unset it."
            )
        if not plan.reach(tokens := args.per_device_train_batch_size * longest_in(rows, documents=False)):
            raise ModelError(
                f"{plan.refusal(tokens, 'A batch, which this run computes whole,')} Or lower the batch size."
            )
    elif (
        plan
        and is_sharded
        and not limit_of(args)
        and not plan.reach(longest_in(rows) if rows else args.max_length or 1)
    ):
        return None  # a twin knows nothing of offloading, so its figure is no reason to refuse
    elif plan and rows is not None:
        plan.require(longest_in(rows))
    return plan


def _with_the_tower(
    measure: Callable[[Recompute], PassMemory], scorer: Scorer, vision: Vision, at_once: int, how: Recompute
) -> PassMemory:
    return measure(how).with_images(*scorer.image_memory(how, vision, at_once), at_once)


def _of_a_twin(
    trainer: trl.SFTTrainer, scorer: Scorer, tokenizer: Tokenizer
) -> tuple[Sizes, Callable[[Recompute], PassMemory]]:
    """A pass of a sharded model would reduce its gradients over all ranks, so a twin without weights is measured."""
    model, args = scorer.model, trainer.args
    inner = model.get_base_model() if is_peft_model(model) else model
    kind = next(kind for kind in type(inner).__mro__ if not kind.__name__.startswith("FSDP"))
    dtype = torch.bfloat16 if args.bf16 or args.fp16 else inner.dtype
    twin = meta_model(kind, inner.config, dtype, getattr(model, "active_peft_config", None))
    if args.activation_checkpointing:
        twin.activation_checkpointing_enable()
    of_twin = Scorer.without_weights(twin, tokenizer, replace(scorer.options, device=torch.device("cpu")))

    def measure(how: Recompute) -> PassMemory:
        with faked(twin):
            return of_twin.pass_memory(how, args.device.type, as_stock=True)

    return Sizes.in_float32(twin).sharded(twin, args.world_size), measure


def storable(plan: MemoryPlan | None) -> list[list[int | None]]:
    return [[*how, tokens] for how, tokens in plan.capacities.items()] if plan else []


def stored_plan(args: TrainingArguments, of_ranks: list[list[list[int | None]]]) -> Row:
    return {"limit": limit_of(args), "capacities": of_ranks}


def _stored_capacities(checkpoint: Path | None, args: TrainingArguments) -> dict[Recompute, int]:
    stored = stored_run(checkpoint).get("memory_plan") if checkpoint else None
    if not stored or stored["limit"] != limit_of(args) or len(stored["capacities"]) != args.world_size:
        return {}
    return {Recompute(quarters, is_tiled): n for quarters, is_tiled, n in stored["capacities"][args.process_index]}

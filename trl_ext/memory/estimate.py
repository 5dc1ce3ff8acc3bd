"""The memory estimate. `check` makes it from a weightless model, and the trainer from the real one."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
import trl
from accelerate.utils.memory import clear_device_cache
from torch import nn

from trl_ext.core import Hardware, Tokenizer
from trl_ext.errors import ModelError, warn
from trl_ext.fold import AS_CONFIGURED, LEVELS, CheckpointLevel, Scorer, layers_in
from trl_ext.memory.device import GPU_CONTEXT, is_out_of_memory, keep_to, limit_of, optimizer_ratio, used_and_free
from trl_ext.memory.evaluating import EvalMemory
from trl_ext.memory.plan import Budget, MemoryPlan
from trl_ext.memory.trace import Activations, Tracer
from trl_ext.memory.weightless import ModelShape
from trl_ext.memory.workload import Workload

_BYTES_PER_WEIGHT = {4: 0.5 + 4 / 64, 8: 1.0}  # quantized. Each block of 64 has a scale.


def estimate_memory(
    scorer: Scorer, budget: Budget, workload: Workload, args: trl.SFTConfig, hardware: Hardware, *, can_split: bool
) -> MemoryPlan:
    """Return the plan, which traces the model when it is first asked. `can_split` says whether our step is taken."""
    tracer = Tracer(scorer)

    @cache
    def activations(level: CheckpointLevel) -> Activations:
        found = tracer.activations(level, hardware.device_type, as_stock=hardware.is_sharded or not can_split)
        if workload.vision and not scorer.is_weightless:
            # A batch that is computed whole has all its images encoded in one call.
            at_once = workload.largest_image if can_split else workload.batch_tokens
            found = found.with_images(*tracer.vision_tower(level, workload.vision, at_once), at_once)
        return found if can_split else replace(found, width=workload.longest_row)

    levels: tuple[CheckpointLevel, ...] = (AS_CONFIGURED,)
    if can_split and args.activation_checkpointing is None:
        # A sharded MLP can't be tiled, as each call would gather its weights.
        levels = tuple(level for level in LEVELS if not (level.is_tiled and hardware.is_sharded))
    return MemoryPlan(budget, levels, activations, workload, can_split)


def budget_for(
    model: nn.Module,
    args: trl.SFTConfig,
    hardware: Hardware,
    bits: int | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> Budget:
    """Size the weights, gradients and optimizer state of one process. `bits` quantizes a weightless model."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    weights = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
    gradients = sum(weight.nbytes for weight in trained)
    if hardware.is_sharded:  # both wrappers keep trained weights in float32
        in_float32 = sum(4 * weight.numel() for weight in trained)
        weights, gradients = weights - gradients + in_float32, in_float32
    whole = 0  # what is dequantized or gathered at one time
    if bits:
        linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
        head = model.get_output_embeddings()
        frozen = [layer.weight for layer in linear if layer is not head and not layer.weight.requires_grad]
        weights -= sum(weight.nbytes - int(weight.numel() * _BYTES_PER_WEIGHT[bits]) for weight in frozen)
        whole = max(weight.nbytes for weight in frozen)
    state = int(gradients * optimizer_ratio(args, optimizer))

    stage, processes = hardware.zero_stage or 0, hardware.processes
    if stage == 3:
        weights //= processes
        whole = _gathered_bytes(model)
    elif stage:  # each rank has the weights in half precision, and its part of their float32 copy
        weights += gradients // processes - gradients // 2 * hardware.is_mixed_precision
    if stage >= 2:
        gradients //= processes
    if stage >= 1:
        state //= processes
    return Budget(0, weights + whole, gradients, state, 0)


def _gathered_bytes(model: nn.Module) -> int:
    """What lies outside the layers is whole throughout. So are two layers, with the gradients of all these."""

    def whole(module: nn.Module) -> int:
        return sum(weight.nbytes * (1 + weight.requires_grad) for weight in module.parameters())

    layers = [whole(layer) for layer in layers_in(model)]
    return whole(model) - sum(layers) + 2 * max(layers, default=0)


def predicted_runtime(budget: Budget, hardware: Hardware) -> int:
    """Return what the trainer will find in use beside the weights."""
    libraries = GPU_CONTEXT if hardware.device_type == "cuda" else used_and_free(torch.device("cpu"))[0]
    is_ddp = hardware.processes > 1 and not hardware.is_sharded
    return libraries + (budget.gradients if is_ddp else 0)  # DDP's buckets are as large as the gradients


def plan_before_step_one(
    scorer: Scorer,
    tokenizer: Tokenizer,
    workload: Workload,
    args: trl.SFTConfig,
    hardware: Hardware,
    optimizer: torch.optim.Optimizer | None,
    stored: dict[CheckpointLevel, int],
    *,
    can_split: bool,
    evaluation: EvalMemory | None = None,
) -> MemoryPlan | None:
    """Plan for the model in memory, or refuse the run. Without a plan, a micro-batch takes what its batch would."""
    limit = limit_of(args)
    if evaluation and (limit or args.eval_strategy != "no"):
        evaluation.require_room_for_logits()
    if not (can_split or limit or getattr(args, "join_batches", False)):
        return None
    keep_to(limit, args.device)
    try:
        if len({weight.device for weight in scorer.model.parameters()}) > 1:
            raise NotImplementedError("the model lies on several devices")
        bits = None
        if hardware.is_sharded:  # a trial of the real model would reduce its gradients over all ranks
            shape = ModelShape.of(scorer.model)
            scorer, bits = shape.scorer(tokenizer, args, hardware), shape.bits
        budget = budget_for(scorer.model, args, hardware, bits, optimizer)
        if args.device.type == "cpu" and not scorer.is_weightless and _lacks_room_for(budget.gradients, limit):
            # The run will be refused, and a trial's gradients could get the process killed before that.
            scorer = ModelShape.of(scorer.model).scorer(tokenizer, args, hardware)
        plan = estimate_memory(scorer, budget, workload, args, hardware, can_split=can_split)
        _with_a_second_try(lambda: plan.activations(plan.levels[0]))
        if evaluation and limit:
            plan.evaluation = evaluation.need()
    except Exception as error:
        if is_out_of_memory(error) and (can_split or limit):
            raise ModelError(f"Not even a few tokens fit: {error} Use LoRA, load_in_4bit or more GPUs.") from error
        if limit:
            raise ModelError(f"memory_limit can't be kept, as the model can't be traced: {error}. Unset it.") from error
        if can_split:
            warn(f"Each batch is a forward pass of its own, as the model's memory can't be measured: {error}.")
        return None

    used, free = used_and_free(args.device)  # now that a trial has loaded its libraries and touched the weights
    resident = budget.weights - (_gathered_bytes(scorer.model) if hardware.shards_weights else 0)
    if optimizer and optimizer.state:  # as in a run that resumes
        resident += budget.optimizer
    plan.budget = replace(budget, limit=min(limit or used + free, used + free), runtime=max(used - resident, 0))
    plan.stored = stored
    for level in plan.levels[: max(len(stored), 1)]:
        plan.capacity(level)

    # The estimate knows nothing of offloading, and a step that isn't ours runs as it would in TRL.
    if (hardware.is_sharded or not can_split) and not limit:
        return plan if plan.fits(plan.least_tokens) else None
    is_checked_by_batch = can_split and not workload.is_known
    if obstacle := plan.eval_obstacle() if is_checked_by_batch else plan.obstacle():
        raise ModelError(obstacle)
    return plan


def _lacks_room_for(size: int, limit: int | None) -> bool:
    used, free = used_and_free(torch.device("cpu"))
    return size > min(free, limit - used if limit else free)


def _with_a_second_try(trace: Callable[[], object]) -> None:
    try:
        trace()
    except torch.OutOfMemoryError:  # an earlier model may still be waiting for the garbage collector
        clear_device_cache(garbage_collection=True)
        trace()

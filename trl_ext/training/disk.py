"""The disk space that a run needs."""

import math
import shutil

from torch import nn
from transformers import TrainerState, TrainingArguments

from trl_ext.core import in_units, is_peft_model
from trl_ext.memory import optimizer_ratio
from trl_ext.runs import Run


def saved_bytes(model: nn.Module, args: TrainingArguments) -> tuple[int, int]:
    """Return the size of the saved weights, and of the optimizer's state."""
    sizes = [(getattr(w, "ds_numel", w.numel()) * w.element_size(), w.requires_grad) for w in model.parameters()]
    trained = sum(size for size, is_trained in sizes if is_trained)
    weights = trained if is_peft_model(model) else sum(size for size, _ in sizes)
    return weights, int(trained * optimizer_ratio(args, None))


def lacks_room(folder: str, needed: int) -> bool:
    return 0 < shutil.disk_usage(folder).free < needed  # some network file systems report 0


def lack_of_room(model: nn.Module, args: TrainingArguments, state: TrainerState) -> str | None:
    """Compare the free space with the most that the result and the checkpoints will take at one time."""
    weights, optimizer = saved_bytes(model, args)
    checkpoint, count = weights + optimizer * (not args.save_only_model), _saves_to_come(args, state)
    needed = count * checkpoint + weights
    if args.save_total_limit:  # the new one is written before an old one goes
        there = len(Run(args.output_dir).checkpoints) if state.global_step else 0
        needed = min(needed, max(args.save_total_limit + 1 - there, 1) * checkpoint)
    if not lacks_room(args.output_dir, needed):
        return None
    free = in_units(shutil.disk_usage(args.output_dir).free)
    fix = f" A checkpoint takes {in_units(checkpoint)}: lower save_total_limit, or save none." if count else ""
    return f"The run needs {in_units(needed)} of disk, and {args.output_dir} has {free} free. Make room.{fix}"


def _saves_to_come(args: TrainingArguments, state: TrainerState) -> int:
    if args.save_strategy == "no" or state.global_step >= state.max_steps:
        return 0
    if args.save_strategy == "epoch":
        return state.num_train_epochs - int(state.epoch or 0)
    if args.save_strategy == "steps" and state.save_steps:
        return math.ceil(state.max_steps / state.save_steps) - state.global_step // state.save_steps
    return 1

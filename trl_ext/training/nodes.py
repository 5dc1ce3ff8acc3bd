"""Checkpoints of a run whose nodes don't share a disk."""

from pathlib import Path

from transformers import TrainingArguments

from trl_ext.core import Hardware, from_every_rank, nodes_and_disks
from trl_ext.errors import ModelError, warn
from trl_ext.runs import Run


def save_on_each_disk(args: TrainingArguments, hardware: Hardware) -> None:
    """Each rank loads a checkpoint from its own disk, to resume and to take the best."""
    if args.save_on_each_node or args.save_strategy == "no":
        return
    nodes, disks = nodes_and_disks(Path(args.output_dir))
    if _reaches_all(nodes, disks, is_sharded=hardware.is_sharded):
        args.save_on_each_node = disks > 1
        return
    problem = f"Not all nodes share {args.output_dir}, so some can't load this run's checkpoints"
    if args.load_best_model_at_end:
        raise ModelError(f"{problem}. Put output_dir on a disk that all share, or unset load_best_model_at_end.")
    warn(f"{problem}. To resume it, first copy each node's checkpoint to the others.")


def can_load_checkpoints(args: TrainingArguments, *, is_sharded: bool) -> bool:
    """Every rank must call this."""
    return _reaches_all(*nodes_and_disks(Path(args.output_dir)), is_sharded=is_sharded)


def _reaches_all(nodes: int, disks: int, *, is_sharded: bool) -> bool:
    """Only the first process has a sharded model's weights, and two nodes must never write to one disk."""
    return disks == 1 or (disks == nodes and not is_sharded)


def require_same_checkpoint(checkpoint: Run | None) -> None:
    """A node that was killed as it saved would go on from an earlier step than the others."""
    steps = from_every_rank(checkpoint.trainer_state["global_step"] if checkpoint and checkpoint.is_complete else None)
    if len(set(steps)) > 1:
        rank = next(rank for rank, step in enumerate(steps) if step != steps[0])
        found = [f"step {step:,}" if step else "no whole checkpoint" for step in (steps[0], steps[rank])]
        raise ModelError(
            f"Rank 0 would resume from {found[0]}, and rank {rank} from {found[1]}. Name a checkpoint that each node "
            "has, or copy one to the nodes that lack it."
        )

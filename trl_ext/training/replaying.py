"""Add the replayed rows to each optimizer step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext

import trl
from accelerate import Accelerator
from torch import nn
from transformers import TrainerCallback, TrainerState

from trl_ext.core import Hardware, from_every_rank, is_main_process
from trl_ext.errors import ModelError, warn
from trl_ext.fold import SoftBatch
from trl_ext.replay import Pools, Predictor, ReplayPlan
from trl_ext.runs import Run
from trl_ext.training.step import syncing_at_the_last


class Replayer(TrainerCallback):
    """Holds the samples of one run. Without `replay_fraction`, it has only those that measure drift.

    Every rank must make each call.
    """

    def __init__(self, plan: ReplayPlan, args: trl.SFTConfig, steps: int | None) -> None:
        self.plan, self.args = plan, args
        self.pools = Pools()
        self.stored: bytes | None = None  # the pools, as they are saved with the run
        self._own_samples = plan.own_samples_for(args, steps)
        self._replayed_step: int | None = None

    def resume(self, checkpoint: Run, starting_model: Predictor | None) -> None:
        """Take the checkpoint's samples. If it has too few, write them again while the starting model is at hand."""
        self.stored = from_every_rank(checkpoint.replay_samples if is_main_process() else None)[0]
        self.pools = Pools.from_bytes(self.stored) if self.stored else Pools()
        is_enough = self.stored and len(self.pools.own) >= self._own_samples
        if starting_model and not is_enough:
            self.write_samples(starting_model)
        elif self._own_samples and not self.pools.own:
            raise ModelError(
                f"Can't resume with replay: the samples of {checkpoint} are neither beside it nor in the cache, and "
                "the starting model isn't at hand to write them again. Copy the run's _trl_ext_replay_* file next to "
                "the checkpoint, or set replay_fraction=0."
            )

    def write_samples(self, starting_model: Predictor) -> None:
        try:
            pools = self.plan.pools(starting_model, self.args, self._own_samples)
        except Exception as error:  # a model may train, and still fail to generate
            if self._own_samples:
                raise ModelError(
                    f"The model couldn't write samples to replay: {error} To train without, set replay_fraction=0."
                ) from error
            warn(f"Drift won't be measured, as the model couldn't write samples: {error}")
            return
        if self._own_samples and not pools.own:
            raise ModelError("The model wrote no samples to replay. To train without, set replay_fraction=0.")
        pools.earlier = self.pools.earlier or pools.earlier
        self.pools, self.stored = pools, pools.to_bytes()

    def due(self, step: int, size: int | None = None) -> list[SoftBatch]:
        """Return this rank's batches of up to `size` rows, unless the step has had them."""
        return self.plan.batches(self.pools, step, self.args, size) if self.is_due(step) else []

    def is_due(self, step: int) -> bool:
        return bool(self._own_samples) and step != self._replayed_step

    def mean_divergence(self, step: int, loss: float) -> float:
        """Note that the step has had its rows. Return their KL divergence per token, from each rank's `loss`."""
        self._replayed_step = step
        weight = sum(weight for _, weight in self.plan.rows_of_step(self.pools, step, self.args))
        return sum(from_every_rank(loss)) / self.args.world_size / weight

    def on_pre_optimizer_step(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        if self.is_due(state.global_step):
            raise ValueError(
                "replay_fraction is set, and this trainer's training_step doesn't replay. Have it call "
                "super().training_step, or unset replay_fraction."
            )


def replay_alone(
    model: nn.Module,
    batches: list[SoftBatch],
    accelerator: Accelerator,
    around_forward: Callable[[], AbstractContextManager[object]],
) -> float:
    """Take the batches' gradients, for a step that isn't ours, and return their loss. The data's batches then sync."""
    hardware, total = Hardware.of(accelerator), 0.0
    is_ddp = hardware.processes > 1 and not hardware.is_sharded
    model.train()
    with closing(syncing_at_the_last([*batches, None], accelerator)) as in_turn:
        for batch in filter(None, in_turn):
            with accelerator.no_sync(model) if is_ddp else nullcontext():
                with around_forward():
                    loss = batch.loss(model, accelerator.device)
                accelerator.backward(loss, **{"scale_wrt_gas": False} if hardware.is_deepspeed else {})
            total += float(loss.detach())
    return total

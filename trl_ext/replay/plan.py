"""What a run replays in each optimizer step, and with which weight. It is known before the weights are loaded."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import trl

from trl_ext.core import AnyDataset, Hardware, ProcessingClass, Settings
from trl_ext.fold import SoftBatch, steps_after_backward
from trl_ext.load import origin_of, readable_rows
from trl_ext.memory import Workload
from trl_ext.prepare import Prepared
from trl_ext.replay.earlier_rows import EarlierRows, earlier_rows
from trl_ext.replay.forms import ChatForms
from trl_ext.replay.predictor import Predictor
from trl_ext.replay.samples import Pools, Sample, soft_batch
from trl_ext.replay.writing import Writer, longest_sample
from trl_ext.runs import HeldOut, Run, data_seed

USUAL_FRACTION = 0.5
# Beside an example's. A higher weight leaves less drift, and fewer right answers to new wordings.
_WEIGHT_OF_A_SAMPLE = 0.5
_LEAST_SAMPLES, _MOST_SAMPLES = 32, 256
_SHORT_ROW = 512  # An earlier row may have this many tokens, or as many as the longest example.


def replay_obstacle(args: trl.SFTConfig, hardware: Hardware) -> str | None:
    """Return what keeps a run from adding a second loss on rows of its own, if anything does."""
    if not steps_after_backward(args):
        return f"optim={args.optim.value!r}"
    if hardware.is_sequence_parallel or hardware.is_tensor_parallel:
        return "sequence or tensor parallelism"
    return None


@dataclass(frozen=True)
class ReplayPlan:
    forms: ChatForms
    earlier: EarlierRows = field(default_factory=EarlierRows)
    examples: int | None = None  # of the run's own data, if that is known

    @classmethod
    def of(cls, processing_class: ProcessingClass, settings: Settings, rows: AnyDataset, *, is_base: bool) -> Self:
        """`is_base` says that the model has borrowed its only template."""
        if is_base:
            return cls(ChatForms())
        if folder := origin_of(rows).prepared:
            settings = replace(settings, **settings.inherited(folder.identity))
        return cls(ChatForms.of(processing_class, settings, readable_rows(rows, settings)))

    def with_earlier_rows(
        self,
        parent: Run,
        splits: Iterable[object],
        prepared: Prepared | None,
        processing_class: ProcessingClass,
        settings: Settings,
        args: trl.SFTConfig,
    ) -> Self:
        """`splits` are the run's rows as they were given, and `prepared` is its training split."""
        if not (args.replay_earlier_rows and HeldOut.seen_by(parent)):
            return self
        longest = max(Workload.of(prepared, args).longest_sequence, _SHORT_ROW)
        found = earlier_rows(parent, splits, settings, processing_class, min(longest, settings.context or longest))
        return replace(self, earlier=found, examples=prepared.report.examples if prepared else None)

    def in_a_step(self, args: trl.SFTConfig, earlier: int, processes: int) -> tuple[int, int, int]:
        """Return how many rows of the data, own samples and earlier rows an optimizer step has, on all ranks.

        Earlier rows have the share that they would have in the data, up to half of it.
        """
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * processes
        share = min(earlier / (self.examples or math.inf), 1)
        return batch, math.ceil(batch * args.replay_fraction), max(math.ceil(batch * share), min(earlier, 1))

    def workload(self, of_the_data: Workload, args: trl.SFTConfig, processes: int) -> Workload:
        longest = max([longest_sample(self.forms), *(len(passage.ids) for passage in self.earlier.passages)])
        rows = math.ceil(sum(self.in_a_step(args, len(self.earlier.passages), processes)[1:]) / processes)
        return replace(
            of_the_data,
            longest_sequence=max(of_the_data.longest_sequence, longest),
            longest_row=max(of_the_data.longest_row, longest),
            batch_tokens=max(of_the_data.batch_tokens, min(args.per_device_train_batch_size, rows) * longest),
            step_tokens=of_the_data.step_tokens + rows * longest,
        )

    def pools(self, predictor: Predictor, args: trl.SFTConfig, own: int) -> Pools:
        """Let the starting model write `own` samples and predict the earlier rows. Every rank must call this."""
        writer = Writer(predictor, self.forms)
        earlier = predictor.samples_of(self.earlier.passages) if args.replay_fraction else []
        return Pools(writer.unreplayed(), writer.own(own), earlier)

    def own_samples_for(self, args: trl.SFTConfig, steps: int | None) -> int:
        """Return how many samples a run needs, so that none comes twice before it must."""
        if not args.replay_fraction:
            return 0
        drawn = self.in_a_step(args, 0, args.world_size)[1] * (steps or _MOST_SAMPLES)
        return min(max(drawn, _LEAST_SAMPLES), _MOST_SAMPLES)

    def rows_of_step(self, pools: Pools, step: int, args: trl.SFTConfig) -> list[tuple[Sample, float]]:
        """Return the samples of an optimizer step, on all ranks, each with the weight of its mean KL divergence."""
        batch, own, earlier = self.in_a_step(args, len(pools.earlier), args.world_size)
        weight = _WEIGHT_OF_A_SAMPLE * args.replay_fraction / own
        rows = [(sample, weight) for sample in _drawn(pools.own, step, own, data_seed(args))]
        return rows + [(sample, 1 / batch) for sample in _drawn(pools.earlier, step, earlier, data_seed(args))]

    def batches(self, pools: Pools, step: int, args: trl.SFTConfig, size: int | None) -> list[SoftBatch]:
        """Return this rank's part of a step, weighted for the mean of the ranks' gradients.

        With a `size`, each rank gets equally many batches of at most that many rows.
        """
        rows, ranks = self.rows_of_step(pools, step, args), args.world_size
        own = [(sample, weight * ranks) for sample, weight in rows[args.process_index :: ranks]]
        if size and len(own) < math.ceil(len(rows) / ranks):
            own.append((rows[0][0], 0.0))
        parts = [own[start : start + (size or len(own))] for start in range(0, len(own), size or len(own) or 1)]
        return [soft_batch(*zip(*part, strict=True)) for part in parts]

    def lines(self, *, is_on: bool) -> Iterator[str]:
        earlier = self.earlier
        if not is_on:
            names = " and ".join([*(earlier.found_of if earlier.count else ()), *earlier.lost_of])
            forgets = f", and may forget the rows that {names} trained" if names else ""
            yield f"Replay is off, so the model may change on every prompt{forgets}."
            return
        yield (
            "Replay: the model will mostly stay as it was on unrelated prompts. --replay_fraction 0 changes it "
            "everywhere."
        )
        if earlier.found_of:
            sample = f" (a sample of {_count(earlier)})" if _count(earlier) < earlier.count else ""
            yield (
                f"  {earlier.count:,} rows that {' and '.join(earlier.found_of)} trained have a prompt that this data "
                f"lacks, and are replayed too{sample}. --replay_earlier_rows false stops that."
            )
        if earlier.replaced:
            yield f"  Later data replaces {earlier.replaced:,} more. Other wordings of a corrected fact stay in."
        if earlier.unusable:
            yield f"  {earlier.unusable:,} earlier rows have images, are too long or don't render, and are left out."
        if earlier.lost_of:
            cause = "can't be found" if earlier.is_comparable else "can't be compared with tokenized or streamed data"
            yield (
                f"  The rows that {' and '.join(earlier.lost_of)} trained {cause}, so the model may forget them. Add "
                "them to the data. --replay_earlier_rows false stops the search."
            )


def _count(earlier: EarlierRows) -> int:
    return len(earlier.passages) + earlier.unusable


def _drawn(pool: Sequence[Sample], step: int, count: int, seed: int) -> Iterator[Sample]:
    """Go through the pool in a new order each time. The step alone decides the place, so resuming needs no state."""
    for place in range(step * count, (step + 1) * count) if pool else ():
        epoch, index = divmod(place, len(pool))
        yield pool[np.random.default_rng([seed, epoch]).permutation(len(pool))[index]]

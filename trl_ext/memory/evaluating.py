"""What the trainer's evaluation takes: a batch's forward pass, and the logits that it gathers for `compute_metrics`."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import psutil
import torch
import trl
from datasets import Dataset
from torch import Tensor
from torch.utils._pytree import tree_leaves
from trl.kernels.chunked_logprob import TOKEN_CHUNK_SIZE

from trl_ext.core import Hardware, ModelInputs, in_units, untouched
from trl_ext.errors import ModelError
from trl_ext.fold import MicroBatch, Scorer
from trl_ext.memory.device import keep_to, limit_of, total_memory, used_and_free
from trl_ext.memory.forward import Footprint, footprints, scoring_footprint, trial_batch
from trl_ext.memory.plan import MOST_TOKENS, NO_NEED, Need, drift_of, most_that_fits
from trl_ext.memory.workload import row_lengths, sequence_lengths

_KEEP_LESS = (
    "pass preprocess_logits_for_metrics, such as lambda logits, labels: logits.argmax(-1), or set "
    "batch_eval_metrics=True, so that no logits are kept"
)


@dataclass(frozen=True)
class EvalMemory:
    """Only sets of token ids whose lengths are known count, so a stream doesn't."""

    scorer: Scorer
    args: trl.SFTConfig
    hardware: Hardware
    datasets: Collection[object]
    can_split: bool  # whether our step computes the loss
    returns_logits: bool
    keeps_batches: bool  # False if `compute_metrics` takes one at a time
    preprocess: Callable[[Tensor, Tensor], object] | None

    @cached_property
    def _sets(self) -> list[Dataset]:
        known = [rows for rows in self.datasets if isinstance(rows, Dataset) and "input_ids" in rows.column_names]
        return [rows for rows in known if len(rows) and rows.format["type"] != "custom"]

    def need(self) -> Need:
        """Return the most that evaluating takes beside the model and the optimizer. It runs the model."""
        if not self._sets or self.hardware.is_sharded:
            return NO_NEED
        if self.can_split and not self.returns_logits:
            longest = max(int(sequence_lengths(rows).max()) for rows in self._sets)
            what = f"Evaluating an example of {longest:,} tokens"
            return Need(self._our_step.needed(1, longest), what, "lower max_length")
        return max(self._in_whole_batches(row_lengths(rows)) for rows in self._sets)

    def require_fit_now(self, *, has_trained: bool) -> int:
        """Check an evaluation outside training, and return the most tokens for one of our step's micro-batches."""
        self.require_room_for_logits()
        if not (limit := limit_of(self.args)) or self.scorer.model.device.type != self.args.device.type:
            return MOST_TOKENS
        keep_to(limit, self.args.device)
        need = self.need()
        used, _ = used_and_free(self.args.device)
        runtime = max(used - sum(weight.nbytes for weight in self.scorer.model.parameters()), 0)
        # What was accepted before step 1 isn't refused after the last one, when the process has grown a little.
        if need.size and used + need.size > limit + has_trained * drift_of(runtime):
            raise ModelError(need.refusal(used, limit, used + need.size, runtime))
        if not self.can_split or self.returns_logits:
            return MOST_TOKENS
        return most_that_fits(lambda tokens: self._our_step.needed(1, tokens), limit - used)

    def require_room_for_logits(self) -> None:
        """Refuse logits that can't possibly be gathered. That needs no trial, and so holds without a limit too."""
        if not (self.returns_logits and self.keeps_batches and self._sets) or self.preprocess:
            return
        args, model, hardware = self.args, self.scorer.model, self.hardware
        tokens = max(int(row_lengths(rows).sum()) for rows in self._sets)
        copies = 2 if args.eval_do_concat_batches else 1
        size = tokens * model.config.get_text_config().vocab_size * model.dtype.itemsize * copies
        rooms = {"machine": total_memory(Hardware("cpu")) + psutil.swap_memory().total}
        if hardware.device_type == "cuda" and not args.eval_accumulation_steps:
            rooms["GPU"] = total_memory(hardware)
        for place, room in rooms.items():
            if size > room:
                raise ModelError(
                    f"Gathering the logits of {tokens:,} evaluation tokens takes at least {in_units(size)}, and the "
                    f"{place} has {in_units(room)}. Fix: {_KEEP_LESS}; evaluate on fewer rows."
                )

    def _in_whole_batches(self, lengths: np.ndarray) -> Need:
        args, width = self.args, int(lengths.max())
        rows = min(args.per_device_eval_batch_size, len(lengths))
        shape = (1, rows * width) if self.scorer.options.flattens else (rows, width)
        what = f"Evaluating a batch of {rows:,} x {width:,} tokens"
        fix = "lower per_device_eval_batch_size" if rows > 1 else "lower max_length"
        forward = self._trls_step.needed(*shape)
        if not self.returns_logits:
            return Need(forward, what, fix)
        forward = max(forward, self._with_logits.needed(*shape))
        per_row = self._kept_of_a_row(width)
        at_once = min(rows * self.hardware.processes, len(lengths))
        if not self.keeps_batches:
            return Need(forward + per_row * at_once * (self.hardware.processes > 1), f"{what}, with its logits,", fix)
        count = len(lengths)
        if self.hardware.device_type != "cpu" and args.eval_accumulation_steps:  # the others are on the host
            count = min(count, at_once * args.eval_accumulation_steps)
        # The loop still holds one batch's result as it computes the next, and joins each to a copy of the others.
        gathered, copies = per_row * count, 2 if args.eval_do_concat_batches else 1
        if 2 * gathered > forward:
            fix = "evaluate on fewer rows" if self.preprocess else f"{_KEEP_LESS}; {fix}"
        size = max(gathered * copies, forward + gathered * (count > at_once))
        return Need(size, f"{what}, and gathering the logits of {count:,} rows ({in_units(gathered)}),", fix)

    @cached_property
    def _our_step(self) -> Footprint:
        scorer = self.scorer

        def run(batch: ModelInputs) -> None:
            part = MicroBatch.synthetic(batch["input_ids"].numel())
            with scorer.scoring_micro_batch(part, np.zeros(len(part.targets))):
                pass

        tile = scorer.tile_on(self.hardware.device_type) if scorer.uses_own_head(as_stock=False) else TOKEN_CHUNK_SIZE
        return footprints(scorer.model, run, tile)[0]

    @cached_property
    def _trls_step(self) -> Footprint:
        return scoring_footprint(self.scorer)

    @cached_property
    def _with_logits(self) -> Footprint:
        return footprints(self.scorer.model, self._predictions)[0]

    def _predictions(self, batch: ModelInputs) -> object:
        with self.scorer.options.autocast():
            logits = self.scorer.model(**batch, use_cache=False).logits
        if self.preprocess is None:
            return logits
        with suppress(Exception):  # it may look for something in the labels, and most likely keeps little
            return self.preprocess(logits, batch["input_ids"])
        return logits.argmax(-1)

    def _kept_of_a_row(self, width: int) -> int:
        """Return the bytes that are gathered for a row, with its labels and inputs."""
        sizes, model = [], self.scorer.model
        for tokens in (8, 16):
            with untouched(model, model.device):
                parts = tree_leaves(self._predictions(batch := trial_batch(tokens, model.device)))
            # numpy gets bfloat16 as float32.
            total = sum(part.numel() * max(part.element_size(), 4) for part in parts if torch.is_tensor(part))
            sizes.append(total / len(batch["input_ids"]) + 2 * batch["input_ids"][0].nbytes)
        return int(sizes[0] + max(sizes[1] - sizes[0], 0) * (width - 8) / 8)

"""The guard for the model: a run whose weights can't move, turn to NaN, or can't take the data is stopped."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from weakref import proxy

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import trl
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainerCallback, TrainerState, TrainingArguments

from trl_ext.errors import ModelError
from trl_ext.support import failing_together, offsets_of, on_any_rank
from trl_ext.training.batch_guard import ModelInputs

MAX_BAD_STEPS, MAX_SKIPPED_STEPS = 19, 100
_NAN_FIX = (
    "Train in bfloat16, or keep the weights in float32 and set fp16=True; lower the learning rate; and check that the "
    "model that you loaded has no NaN."
)


def require_trainable(model: nn.Module) -> None:
    if not any(weight.requires_grad for weight in model.parameters()):
        fix = "Unfreeze the weights to train."
        if getattr(model, "peft_config", None):
            fix = (
                "A saved adapter is loaded frozen: use PeftModel.from_pretrained(base, folder, is_trainable=True), or "
                "pass the adapter's folder as the model."
            )
        raise ModelError(f"The model has no trainable parameter, so the run would change nothing. {fix}")


def _local(tensor: Tensor) -> Tensor:
    """This rank's shard, under FSDP or ZeRO-3."""
    return tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "ds_tensor", tensor)


def require_finite(model: nn.Module, when: str) -> None:
    """Of the weights that would be saved. Every rank must call this."""
    with failing_together(), torch.no_grad():
        for name, parameter in model.named_parameters():
            weight, is_saved = _local(parameter), parameter.requires_grad or not is_peft_model(model)
            has_values = (
                weight.numel() and weight.is_floating_point() and weight.element_size() > 1 and not weight.is_meta
            )
            # The extremes need no copy of the weight, and show any NaN or infinity.
            if is_saved and has_values and not torch.stack(weight.aminmax()).isfinite().all():
                raise ModelError(
                    f"{when}, {name} ({weight.dtype}) holds NaN or infinity. Nothing of it was saved. {_NAN_FIX}"
                )


class StepWatch(TrainerCallback):
    """The trainer gives it each loss. It stops on NaN, and on gradients that stay zero."""

    def __init__(self, trainer: trl.SFTTrainer) -> None:
        self.trainer = proxy(trainer)
        self.losses: list[Tensor] = []
        self.has_unlogged_nan = self._has_gradient = False
        self._nan_steps = self._flat_steps = self._skipped_steps = 0

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._nan_steps = self._flat_steps = self._skipped_steps = 0

    def on_pre_optimizer_step(self, args: TrainingArguments, *_: object, **__: object) -> None:
        if self.trainer.is_deepspeed_enabled:
            self._has_gradient = self.trainer.model_wrapped.get_global_grad_norm() != 0
        else:
            gradients = (w.grad for w in self.trainer.model.parameters() if w.grad is not None)
            steps_in_backward = any(word in str(args.optim).lower() for word in ("lomo", "layerwise"))
            self._has_gradient = steps_in_backward or any(_local(gradient).any() for gradient in gradients)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        losses, self.losses = self.losses, []
        is_nan, has_gradient = on_any_rank(not all(loss.isfinite() for loss in losses)), on_any_rank(self._has_gradient)
        self.has_unlogged_nan |= is_nan
        self._nan_steps = self._nan_steps + 1 if is_nan else 0
        self._flat_steps = 0 if has_gradient else self._flat_steps + 1
        self._skipped_steps = self._skipped_steps + 1 if self.trainer.accelerator.optimizer_step_was_skipped else 0
        stopped = f"Stopped at step {state.global_step}"
        if is_nan:  # one such step is harmless if it left the weights alone, as a loss scaler sees to
            require_finite(self.trainer.model, f"{stopped}: the loss is NaN")
        if self._nan_steps >= MAX_BAD_STEPS or self._skipped_steps >= MAX_SKIPPED_STEPS:
            steps = max(self._nan_steps, self._skipped_steps)
            raise ModelError(f"{stopped}: the loss or its gradients were NaN for {steps} steps in a row. {_NAN_FIX}")
        if self._flat_steps > MAX_BAD_STEPS or 1 < self._flat_steps == state.global_step == state.max_steps:
            raise ModelError(
                f"{stopped}: all gradients were zero for {self._flat_steps} steps in a row, so nothing is learned. "
                "Check that the trainable weights take part in the loss, and that any adapter is enabled."
            )


class Capacity:
    """The ids and the lengths that a model can take."""

    def __init__(self, model: PreTrainedModel) -> None:
        config, embedding = model.config.get_text_config(), model.get_input_embeddings()
        self.vocabulary = max(getattr(embedding, "num_embeddings", 0), getattr(config, "vocab_size", 0))
        longest = getattr(config, "max_position_embeddings", None) or 0
        # Some tables keep two rows for themselves.
        sizes = [
            m.num_embeddings
            for name, m in model.named_modules()
            if isinstance(m, nn.Embedding) and re.search("pos|wpe", name.rpartition(".")[2])
        ]
        self.positions = longest if any(0 <= size - longest <= 2 for size in sizes) else None

    def excess(self, ids: np.ndarray, offsets: np.ndarray) -> tuple[int, str] | None:
        """The first document that doesn't fit, and what is wrong with it."""
        if len(ids) and ids.max() >= self.vocabulary:
            place = int((ids >= self.vocabulary).argmax())
            return int(np.searchsorted(offsets, place, side="right")) - 1, (
                f"has the token id {ids[place]}, and the model's embedding has {self.vocabulary} rows. After adding "
                "tokens, call model.resize_token_embeddings(len(tokenizer)); else check the tokenizer"
            )
        if self.positions and (too_long := np.flatnonzero(np.diff(offsets) > self.positions)).size:
            return int(too_long[0]), (
                f"has {np.diff(offsets)[too_long[0]]} tokens, and the model's table of learned positions has "
                f"{self.positions}. Set max_length={self.positions} or less"
            )
        return None

    def require_fit(self, split: str, tables: Iterable[tuple[pa.Table, Sequence[str]]]) -> None:
        """Each table comes with the name of each of its rows."""
        for table, names in tables:
            rows = offsets_of(pc.list_value_length(table["input_ids"]).to_numpy())
            documents = (
                offsets_of(pc.list_flatten(table["seq_lengths"]).to_numpy())
                if "seq_lengths" in table.column_names
                else rows
            )
            for column in {"input_ids", "labels"}.intersection(table.column_names):
                if found := self.excess(pc.list_flatten(table[column]).to_numpy(), documents):
                    row = int(np.searchsorted(rows, documents[found[0]], side="right")) - 1
                    raise ModelError(f"{split} {names[row]} {found[1]}.")

    def require_batch_fits(self, batch: ModelInputs, step: int) -> None:
        ids, positions = batch["input_ids"].cpu().numpy(), batch.get("position_ids")
        starts = np.arange(len(ids)) * ids.shape[1] if positions is None else np.flatnonzero(positions.cpu() == 0)
        if found := self.excess(ids.ravel(), np.append(starts, ids.size)):
            raise ModelError(f"A row of step {step} {found[1]}.")


def unmatched_targets(model: nn.Module) -> Iterator[str]:
    """PEFT refuses only when no target at all matches."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    for option in ("target_modules", "modules_to_save") if is_peft_model(model) else ():
        targets = getattr(model.active_peft_config, option, None)
        for target in () if isinstance(targets, str) else sorted(targets or ()):
            if not any(name.endswith(target) for name in names):
                close = difflib.get_close_matches(target, {name.rpartition(".")[2] for name in names}, 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                yield f"{option} names {target!r}, which matches nothing in the model.{hint}"

"""`Scorer`: a model's per-token scores for a batch, with padding skipped and each shared prefix computed once."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor, nn
from trl.trainer.utils import add_fused_lm_head

from trl_ext.core import ModelInputs, Tokenizer, is_peft_model, without_token_columns
from trl_ext.fold.plan import FoldOptions, Planner


class TokenScores(NamedTuple):
    """For each position of a batch but the last, about the label that follows it. Without a label, all are 0."""

    log_probs: Tensor
    is_top1: Tensor
    has_label: Tensor


class Scorer:
    """Runs a model folded, as far as the probe confirms that to be exact. No hook outlasts a batch."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, options: FoldOptions | None = None) -> None:
        self.model, self.options = model, options or FoldOptions()
        _add_output_layer(model)
        self._planner = Planner(model, tokenizer, self.options)
        self._folding = self._planner.folding

    def score(self, batch: ModelInputs) -> TokenScores:
        """Score a collated batch. The result has gradients, unless those are turned off."""
        device = self.options.device or self.model.device
        inputs = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}
        with self.options.autocast(), self.folding(inputs):
            output = self.model(**without_token_columns(inputs), fused_lm_head=True)
        self.fold_backward_too(output.log_probs)
        own = slice(1 - batch["labels"].shape[1], None)  # prompt tuning puts tokens in front
        return TokenScores(output.log_probs[:, own], output.is_top1[:, own], output.label_mask[:, own])

    def probe(self, *, packed: bool, must_isolate: bool = True) -> None:
        """Decide now what the first batch would. With `must_isolate`, raise if a pack's documents would meet."""
        self._planner.decide(self.model, packed=packed, must_isolate=must_isolate)

    @contextmanager
    def folding(
        self, batch: ModelInputs, *, wrapper: nn.Module | None = None, must_isolate: bool = True
    ) -> Iterator[None]:
        """Fold each pass that the model makes in the block, for code that calls it itself. Blocks may nest.

        `wrapper` is what to call for the probe, if the model is sharded and can't run without it.
        """
        self._folding.end_backward()
        if self._folding.is_active:
            yield
            return
        packed = "position_ids" in batch and "attention_mask" not in batch
        self._planner.decide(self.model if wrapper is None else wrapper, packed=packed, must_isolate=must_isolate)
        self._planner.warn_if_unfolded()
        with self._folding.following(self._planner.plan):
            yield

    @property
    def is_folding(self) -> bool:
        return self._folding.is_active

    def fold_backward_too(self, result: Tensor) -> None:
        """Let the backward pass of `result` come after the block of `folding` that computed it has ended."""
        self._folding.follow_in_backward(result)


def _add_output_layer(model: nn.Module) -> None:
    """Give the model TRL's output layer, which scores tokens without building all logits, unless it has it."""

    def is_fused(forward: Callable[..., object]) -> bool:
        return "fused_lm_head" in inspect.signature(forward, follow_wrapped=False).parameters

    base = model.get_base_model() if is_peft_model(model) else model
    if not is_fused(inspect.unwrap(base.forward, stop=is_fused)):
        add_fused_lm_head(base, outputs=("log_probs", "is_top1"))

"""`Scorer` computes a model's per-token scores for a batch, skipping padding and computing a shared prefix once."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from trl.trainer.utils import add_fused_lm_head

from trl_ext.core import ModelInputs, Tokenizer, has_hooks, is_peft_model, sent_to, untouched, without_token_columns
from trl_ext.fold import head
from trl_ext.fold.adapters import fast_adapters
from trl_ext.fold.checkpointing import AS_CONFIGURED, CheckpointLevel, checkpointing, layers_in
from trl_ext.fold.head import MicroBatchScores, tile_rows
from trl_ext.fold.hooks import Strategy
from trl_ext.fold.images import ImageFeatures
from trl_ext.fold.micro_batches import MicroBatch
from trl_ext.fold.probe import LossFunction
from trl_ext.fold.soft_targets import FIRST_SOFT_LABEL, SoftTargets, as_tokens
from trl_ext.fold.strategy import FoldOptions, StrategyFinder
from trl_ext.images import Vision


class TokenScores(NamedTuple):
    """These score the next label at each position of a batch but the last. Where there is no label, all are 0."""

    log_probs: Tensor
    is_top1: Tensor
    has_label: Tensor


class Scorer:
    """This runs a model with prefix sharing, as far as the probe confirms it to be exact. No hook outlasts a batch."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, options: FoldOptions | None = None) -> None:
        self.model, self.options = model, options or FoldOptions()
        _add_fused_lm_head(model)
        self._finder = StrategyFinder(model, tokenizer, self.options)
        self._hooks = self._finder.hooks
        self.backbone = self._hooks.backbone
        self.layers = layers_in(self._hooks.decoder)
        self._tower_layers = [layer for layer in layers_in(self.backbone) if layer not in self.layers]
        self.has_recurrence = bool(self._hooks.recurrent_layers)
        self.is_weightless = False
        self._loss_difference: str | None = None  # until it is probed

    @classmethod
    def without_weights(cls, model: nn.Module, tokenizer: Tokenizer, options: FoldOptions) -> Self:
        """Return a scorer for measuring memory on a weightless (fake-tensor) model, which can't be probed."""
        scorer = cls(model, tokenizer, options)
        scorer._finder.assume()
        scorer.is_weightless = True
        return scorer

    def score(self, batch: ModelInputs, wrapper: nn.Module | None = None) -> TokenScores:
        """Score a collated batch, with gradients unless those are turned off. `wrapper` runs a sharded model."""
        runnable = self.model if wrapper is None else wrapper
        inputs = {name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in batch.items()}
        with self.options.autocast(), self.folding(inputs, wrapper=wrapper):
            output = runnable(**without_token_columns(inputs), fused_lm_head=True)
        self.fold_backward_too(output.log_probs)
        own = slice(1 - batch["labels"].shape[1], None)  # prompt tuning puts tokens in front
        return TokenScores(output.log_probs[:, own], output.is_top1[:, own], output.label_mask[:, own])

    def score_a_trial(self, batch: ModelInputs) -> None:
        with self._finder.on_trial_batches():
            self.score(batch)

    def shares_across_batches(self, *, wrapper: nn.Module | None = None, vision: Vision | None = None) -> bool:
        """Return whether sequences of different batches may share a micro-batch. This may probe, so all ranks ask."""
        self._finder.decide(wrapper, packed=False, must_isolate=False)
        folds = self.strategy.folds and not self._hooks.rope_depends_on_length  # each batch has its own length
        if not folds or vision is None:
            return folds
        if self.is_weightless:
            return wrapper is None
        return self._finder.folds_images(vision, is_sharded=wrapper is not None)

    def loss_difference(self, trls_loss: LossFunction, wrapper: nn.Module | None) -> str:
        """Say how `trls_loss` differs from mean cross-entropy on a tiny batch, if it does. All ranks must ask."""
        if self._loss_difference is None:
            with self.options.autocast():
                self._loss_difference = self._finder.new_probe(wrapper).loss_difference(trls_loss) or ""
        return self._loss_difference

    def image_features(self) -> ImageFeatures:
        """Return a cache of image features for the micro-batches of one optimizer step."""
        return ImageFeatures(self.backbone, self._hooks.decoder, self.device)

    @contextmanager
    def scoring_micro_batch(
        self,
        batch: MicroBatch,
        weights: np.ndarray,
        level: CheckpointLevel = AS_CONFIGURED,
        wrapper: nn.Module | None = None,
        around_forward: Callable[[], AbstractContextManager[object]] = nullcontext,
        features: ImageFeatures | None = None,
        soft: SoftTargets | None = None,
    ) -> Iterator[MicroBatchScores]:
        """Score a micro-batch, with a loss weight for each target. Its backward pass belongs in the block."""
        # ZeRO-3 counts the outputs that reach the loss, and all ranks must agree on that.
        uses_soft = wrapper is not None or batch.targets[-1] >= FIRST_SOFT_LABEL
        soft = soft.named_by(batch.targets, self.device) if soft and uses_soft else None
        tile = self.tile_on(self.device.type) if self.uses_own_head(as_stock=wrapper is not None) else None
        with self._set_up(level, as_stock=wrapper is not None):
            with around_forward():
                if features:
                    with self._uncached_autocast():
                        batch = batch._replace(selection=features.selection_for(batch, self.strategy.bidirectional))
                scores = self._scores(batch, weights, wrapper, tile, soft)
            yield scores

    @contextmanager
    def _set_up(self, level: CheckpointLevel, *, as_stock: bool) -> Iterator[None]:
        """Hook the model for one micro-batch. `as_stock` keeps PEFT's own layers, as sharded weights need."""
        self._hooks.end_backward()
        with ExitStack() as stack:
            stack.enter_context(checkpointing(self.layers, level))
            stack.enter_context(checkpointing(self._tower_layers, level._replace(is_tiled=False)))
            if not as_stock:
                with self.options.autocast():
                    stack.enter_context(fast_adapters(self.model))
            stack.enter_context(self._hooks.following(self.strategy))
            yield

    @contextmanager
    def _uncached_autocast(self) -> Iterator[None]:
        """Autocast's cache would keep a copy of each trained weight, even for the layers that are checkpointed."""
        with self.options.autocast(), ExitStack() as stack:
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            yield

    def _scores(
        self,
        batch: MicroBatch,
        weights: np.ndarray,
        wrapper: nn.Module | None,
        tile: int | None,
        soft: SoftTargets | None = None,
    ) -> MicroBatchScores:
        """With a `tile`, our LM head scores the targets, that many at a time. Otherwise TRL's does."""
        arrays = (batch.ids, as_tokens(batch.targets), weights.astype(np.float32))
        ids, targets, loss_weights = (sent_to(array, self.device) for array in arrays)
        with self._uncached_autocast(), self._hooks.given(batch.selection):
            if tile:
                hidden = self.backbone(input_ids=ids[None], use_cache=False)[0][0]
                return head.score(self.model.get_output_embeddings(), hidden, targets, loss_weights, tile, soft)
            runnable = self.model if wrapper is None else wrapper
            inputs = {"input_ids": ids[None], "shift_labels": targets[None]}
            if soft:
                inputs["score_ids"] = nn.functional.pad(soft.ids, (0, 0, len(targets) - len(soft.ids), 0))[None]
            output = runnable(**inputs, use_cache=False, fused_lm_head=True)
        log_probs = output.log_probs
        if soft:
            hard = len(targets) - len(soft.ids)
            divergences = soft.divergence(output.score_log_probs[:, hard:].to(self.device))
            log_probs = torch.cat([log_probs[:, :hard], -divergences.to(log_probs.device)], 1)
        values = [log_probs, torch.zeros_like(log_probs) if output.entropy is None else output.entropy, output.is_top1]
        loss = -(log_probs * loss_weights.to(log_probs.device)).sum()
        return MicroBatchScores(loss, torch.cat([value.detach().float() for value in values]))

    @contextmanager
    def training_trial(self, level: CheckpointLevel, *, as_stock: bool) -> Iterator[None]:
        """Set the model up as for a training micro-batch, and leave its mode and the random state as they were."""
        with untouched(self.model, self.device), torch.enable_grad(), self._set_up(level, as_stock=as_stock):
            self.model.train()
            yield

    def run_trial(self, batch: MicroBatch, tile: int | None) -> None:
        """Run forward and backward inside `training_trial`. With a `tile`, our LM head scores the targets."""
        self._scores(batch, np.zeros(len(batch.targets)), None, tile).loss.backward()

    def encode_image(self, inputs: ModelInputs) -> list[Tensor]:
        """Run the vision tower as a training micro-batch does."""
        with self._uncached_autocast():
            return tree_leaves(self.image_features().encode(inputs).outputs)

    def tile_on(self, device_type: str) -> int:
        return tile_rows(self.model.get_output_embeddings(), device_type)

    def uses_own_head(self, *, as_stock: bool) -> bool:
        """Our LM head bypasses the model's `forward`, so it isn't used if the user has put hooks on that."""
        return self._finder.has_plain_head and not as_stock and not has_hooks(self.model)

    @property
    def strategy(self) -> Strategy:
        return self._finder.strategy

    @property
    def device(self) -> torch.device:
        return self.options.device or self.model.device

    @property
    def is_folding(self) -> bool:
        return self._hooks.is_active

    def probe(self, *, packed: bool, must_isolate: bool = True) -> None:
        """Probe now, not at the first batch. With `must_isolate`, raise if a pack's sequences would see each other."""
        self._finder.decide(None, packed=packed, must_isolate=must_isolate)

    @contextmanager
    def folding(
        self, batch: ModelInputs, *, wrapper: nn.Module | None = None, must_isolate: bool = True
    ) -> Iterator[None]:
        """Share prefixes in each forward pass of the block, for code that calls the model itself. Blocks may nest.

        `wrapper` is what to call for the probe, if the model is sharded and can't run without it.
        """
        self._hooks.end_backward()
        if self._hooks.is_active:
            yield
            return
        packed = "position_ids" in batch and "attention_mask" not in batch
        self._finder.decide(wrapper, packed=packed, must_isolate=must_isolate)
        self._finder.warn_sharing_off(self._finder.obstacle)
        with self._hooks.following(self.strategy):
            yield

    def fold_backward_too(self, result: Tensor) -> None:
        """Let the backward pass of `result` come after the block of `folding` that computed it has ended."""
        self._hooks.follow_in_backward(result)


def _add_fused_lm_head(model: nn.Module) -> None:
    """Give the model TRL's fused LM head, which scores tokens without building all logits, unless it has it."""

    def is_fused(forward: Callable[..., object]) -> bool:
        return "fused_lm_head" in inspect.signature(forward, follow_wrapped=False).parameters

    base = model.get_base_model() if is_peft_model(model) else model
    if not is_fused(inspect.unwrap(base.forward, stop=is_fused)):
        add_fused_lm_head(base, outputs=("log_probs", "is_top1"))

"""`Scorer`: a model's per-token scores for a batch, with padding skipped and each shared prefix computed once."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from trl.kernels.chunked_logprob import TOKEN_CHUNK_SIZE
from trl.trainer.utils import add_fused_lm_head

from trl_ext.core import ModelInputs, Tokenizer, has_hooks, is_peft_model, untouched, without_token_columns
from trl_ext.fold import head
from trl_ext.fold.adapters import fast_adapters
from trl_ext.fold.head import PassScores, tile_rows
from trl_ext.fold.images import ImageFeatures
from trl_ext.fold.memory.flops import count_flops
from trl_ext.fold.memory.recompute import AS_CHOSEN, Recompute, layers_in, recomputing
from trl_ext.fold.memory.stages import Stages
from trl_ext.fold.memory.trace import PassMemory, measure, measure_encoder
from trl_ext.fold.passes import Pass
from trl_ext.fold.plan import FoldOptions, Planner
from trl_ext.images import Vision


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
        self._layers = layers_in(self._folding.decoder)
        self._tower_layers = [layer for layer in layers_in(self._folding.backbone) if layer not in self._layers]
        self._stages = Stages(self._folding.backbone, self._layers)

    @classmethod
    def without_weights(cls, model: nn.Module, tokenizer: Tokenizer, options: FoldOptions) -> Self:
        """Return a scorer that takes for granted what the probe would check. It serves to measure memory."""
        scorer = cls(model, tokenizer, options)
        scorer._planner.assume()
        scorer._stages.skips_repeats = True
        return scorer

    def score(self, batch: ModelInputs) -> TokenScores:
        """Score a collated batch. The result has gradients, unless those are turned off."""
        inputs = {name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in batch.items()}
        with self.options.autocast(), self.folding(inputs):
            output = self.model(**without_token_columns(inputs), fused_lm_head=True)
        self.fold_backward_too(output.log_probs)
        own = slice(1 - batch["labels"].shape[1], None)  # prompt tuning puts tokens in front
        return TokenScores(output.log_probs[:, own], output.is_top1[:, own], output.label_mask[:, own])

    def folds_updates(self, *, wrapper: nn.Module | None = None, vision: Vision | None = None) -> bool:
        """Whether documents of different batches may share a pass. If the plan isn't known, all ranks must ask."""
        self._planner.decide(self.model if wrapper is None else wrapper, packed=False, must_isolate=False)
        folds = self._planner.plan.folds and not self._folding.rope_depends_on_length  # on its batch's, that is
        return folds and (vision is None or self._planner.folds_images(vision, is_sharded=wrapper is not None))

    def image_features(self) -> ImageFeatures:
        """Return a store for the passes of one update to share."""
        return ImageFeatures(self._folding.backbone, self._folding.decoder, self.device)

    @contextmanager
    def scoring_pass(
        self,
        part: Pass,
        weights: np.ndarray,
        how: Recompute = AS_CHOSEN,
        wrapper: nn.Module | None = None,
        around_forward: Callable[[], AbstractContextManager[object]] = nullcontext,
        features: ImageFeatures | None = None,
    ) -> Iterator[PassScores]:
        """Score a pass, with a weight for each of its targets. Its backward pass belongs in the block."""
        with self._set_for_a_pass(how, as_stock=wrapper is not None) as uses_own_head:
            with around_forward():
                if features:
                    with self.options.autocast(), _casts_not_kept():
                        part = part._replace(selection=features.selection_for(part, self._planner.plan.both_ways))
                scores = self._scores(part, weights, wrapper, tile_rows(self.device.type) if uses_own_head else None)
            yield scores

    @contextmanager
    def _set_for_a_pass(self, how: Recompute, *, as_stock: bool) -> Iterator[bool]:
        """Yield whether our output layer is used. `as_stock` keeps TRL's and PEFT's own, as sharded weights need."""
        self._folding.end_backward()
        with ExitStack() as stack:
            stack.enter_context(recomputing(self._layers, how))
            stack.enter_context(recomputing(self._tower_layers, how._replace(is_tiled=False)))
            if not as_stock:
                with self.options.autocast():
                    stack.enter_context(fast_adapters(self.model))
            # It takes the place of the model's `forward`, whose hooks would then not be called.
            uses_own_head = self._planner.has_plain_head and not as_stock and not has_hooks(self.model)
            stack.enter_context(self._folding.following(self._planner.plan))
            yield uses_own_head

    def _scores(self, part: Pass, weights: np.ndarray, wrapper: nn.Module | None, tile: int | None) -> PassScores:
        """With a `tile`, our output layer scores the pass, so many rows at a time."""
        ids, targets, shares = (
            torch.from_numpy(array).to(self.device) for array in (part.ids, part.targets, weights.astype(np.float32))
        )
        with self.options.autocast(), _casts_not_kept(), self._folding.given(part.selection):
            if tile:
                hidden = self._folding.backbone(input_ids=ids[None], use_cache=False)[0][0]
                return head.score(self.model.get_output_embeddings(), hidden, targets, shares, tile)
            runnable = self.model if wrapper is None else wrapper
            output = runnable(input_ids=ids[None], shift_labels=targets[None], use_cache=False, fused_lm_head=True)
        log_probs = output.log_probs
        values = [log_probs, torch.zeros_like(log_probs) if output.entropy is None else output.entropy, output.is_top1]
        return PassScores(
            -(log_probs * shares.to(log_probs.device)).sum(), torch.cat([v.detach().float() for v in values])
        )

    def pass_memory(self, how: Recompute, device_type: str | None = None, *, as_stock: bool = False) -> PassMemory:
        """Measure what a training pass takes, if need be for another kind of device. The model mustn't be sharded."""
        plan, config = self._planner.plan, self.model.config.get_text_config()
        # Recurrent layers pad a document to whole chunks.
        chunks = [n for name, n in vars(config).items() if name.endswith("chunk_size") and isinstance(n, int)]
        unit = max(64, *(n for n in [0, *chunks] if n <= 1024)) if self.has_recurrence else 32
        documents = 2 if plan.folds and not plan.recurrence else 1  # two share a token, so that attention gathers

        with self._on_trial(how, as_stock=as_stock) as uses_own_head:

            def run(tokens: int) -> None:
                part = Pass.made_up(tokens, documents)
                self._scores(part, np.zeros(len(part.targets)), None, tokens if uses_own_head else None).loss.backward()

            tile = tile_rows(device_type or self.device.type) if uses_own_head else TOKEN_CHUNK_SIZE
            sizes = (unit, 2 * unit, 3 * unit) if config._attn_implementation == "eager" else (unit, 2 * unit)
            return measure(run, sizes, self.model, self._stages, tile)

    def image_memory(self, how: Recompute, vision: Vision, largest: int) -> tuple[float, float]:
        """Return what the vision tower keeps for the backward pass, and what more it takes for a while, per token."""
        trials = sorted(vision.trial_images(), key=lambda trial: len(trial[1]))
        image, ids = next((trial for trial in reversed(trials) if len(trial[1]) <= largest), trials[0])
        inputs = vision.pixel_inputs(ids, [[image]])

        def encode() -> list[Tensor]:
            with self.options.autocast(), _casts_not_kept():
                return tree_leaves(self.image_features().encode(inputs).outputs)

        with self._on_trial(how, as_stock=False):
            kept, peak = measure_encoder(encode, self.model)
        return kept / len(ids), (peak - kept) / len(ids)

    def pass_flops(self, how: Recompute, tokens: int, trained_share: float) -> int:
        """Count the FLOPs of a training pass over one document. It leaves gradients, so it is for a twin."""
        part = Pass.made_up(tokens, trained_share=trained_share)
        with self._on_trial(how, as_stock=False) as uses_own_head:
            tile = tokens if uses_own_head else None
            weights = np.zeros(len(part.targets))
            return count_flops(lambda: self._scores(part, weights, None, tile).loss.backward(), self._stages)

    @contextmanager
    def _on_trial(self, how: Recompute, *, as_stock: bool) -> Iterator[bool]:
        with (
            untouched(self.model, self.device),
            torch.enable_grad(),
            self._set_for_a_pass(how, as_stock=as_stock) as own,
        ):
            self.model.train()
            yield own

    @property
    def device(self) -> torch.device:
        return self.options.device or self.model.device

    @property
    def has_recurrence(self) -> bool:
        return bool(self._folding.recurrent_layers)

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


@contextmanager
def _casts_not_kept() -> Iterator[None]:
    """Autocast would keep its copy of each trained weight through the pass, also of the layers that are recomputed."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _add_output_layer(model: nn.Module) -> None:
    """Give the model TRL's output layer, which scores tokens without building all logits, unless it has it."""

    def is_fused(forward: Callable[..., object]) -> bool:
        return "fused_lm_head" in inspect.signature(forward, follow_wrapped=False).parameters

    base = model.get_base_model() if is_peft_model(model) else model
    if not is_fused(inspect.unwrap(base.forward, stop=is_fused)):
        add_fused_lm_head(base, outputs=("log_probs", "is_top1"))

"""Check a strategy on the real model, on its device, with a few tiny sequences. All ranks get the same answers."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.core import IGNORE, ModelInputs, Tokenizer, from_every_rank, offsets_of, on_any_rank, untouched, uses_tf32
from trl_ext.fold import head
from trl_ext.fold.attention import TreeMask, attend, compute_dtype
from trl_ext.fold.hooks import ModelHooks, Strategy
from trl_ext.fold.tree import fold

LossFunction = Callable[[nn.Module, ModelInputs], Tensor]

_LENGTH, _TRIALS = 8, 3
_LONGEST_WINDOW_TRIED = 64  # a longer one would cost as much as a real step; `attention_problem` tries windows too


class Probe:
    def __init__(
        self, model: nn.Module, hooks: ModelHooks, tokenizer: Tokenizer, device: torch.device, *, flattens: bool
    ) -> None:
        self.model, self.hooks, self.device, self.flattens = model, hooks, device, flattens
        self.config = hooks.model.config.get_text_config()
        self._generator = torch.Generator().manual_seed(0)
        size = min(len(tokenizer), getattr(self.config, "vocab_size", len(tokenizer)), 2000)
        self._ids = torch.tensor(sorted(set(range(size)) - set(getattr(tokenizer, "added_tokens_decoder", ()))))
        embedding = hooks.model.get_input_embeddings().weight
        self.dtype = compute_dtype(torch.zeros(0, dtype=embedding.dtype, device=device))
        self.is_low_precision = (
            self.dtype != torch.float32
            or any(weight.dtype != torch.float32 for weight in hooks.model.parameters())
            or uses_tf32(hooks.model, device)
        )
        window = vars(self.config).get("sliding_window")
        prefix = self.random_ids(max(12, window if isinstance(window, int) and window <= _LONGEST_WINDOW_TRIED else 0))
        siblings = [prefix + self.random_ids(5), prefix + self.random_ids(3), prefix[:4] + self.random_ids(11)]
        self._sequences = [*siblings, self.random_ids(7), siblings[0], prefix[:6], self.random_ids(2)]

    def random_ids(self, length: int) -> list[int]:
        return self._ids[torch.randint(len(self._ids), (length,), generator=self._generator)].tolist()

    def _states(self, sequences: list[list[int]], strategy: Strategy, *, packed: bool) -> Tensor:
        """Return the last hidden state of each token that has a successor. Padding has none."""
        if packed:
            rows = [sequences[:3], sequences[3:]] if len(sequences) > 3 else [sequences]
            packs = [{"input_ids": sum(row, []), "seq_lengths": list(map(len, row))} for row in rows]
            batch = DataCollatorForLanguageModeling(0, padding_free=self.flattens)(packs)
        else:
            batch = DataCollatorForLanguageModeling(0)([{"input_ids": ids} for ids in sequences])
        batch = {name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in batch.items()}
        is_scored = batch["labels"][:, 1:] != IGNORE
        kept = []

        def keep(backbone: nn.Module, _: object, output: tuple[Tensor, ...]) -> None:
            if selection := self.hooks.selection:
                kept.append(output[0][0, selection.slots])
            else:  # prompt tuning puts tokens in front
                kept.append(output[0][:, -is_scored.shape[1] - 1 : -1][is_scored.to(output[0].device)])

        hooks = self.hooks
        with untouched(self.model, self.device), hooks.following(strategy), hooks.backbone.register_forward_hook(keep):
            self.model(**batch, fused_lm_head=True)
        return kept[-1].float()

    @cached_property
    def _reference(self) -> Tensor:
        return self._states(self._sequences, Strategy(), packed=False)

    @cached_property
    def _rounding(self) -> float:
        """Measure how a quantized model's outputs depend on the rest of the batch, by which LLM.int8 scales."""
        if not getattr(self.hooks.model, "is_quantized", False):
            return 0.0
        alone = torch.cat([self._states([ids], Strategy(), packed=False) for ids in self._sequences])
        return min(float(distance_between(self._reference, alone).quantile(0.9)), 0.15)

    def has_plain_head(self) -> bool:
        """Check that our LM head matches TRL's, on logits so large that a softcap or a scale would show."""
        layer = self.hooks.model.get_output_embeddings()
        if layer.weight.is_meta:  # it is offloaded
            return False
        ids = torch.tensor([self._sequences[0]], device=self.device)
        kept = []

        def enlarge(backbone: nn.Module, _: object, output: ModelOutput) -> None:
            states = torch.randn(output[0].shape, generator=self._generator).to(output[0])
            scale = 10 / layer(states.to(layer.weight.dtype)).float().std()
            output["last_hidden_state"] = states = states * scale.to(states)
            kept.append(states[0, :-1])

        with untouched(self.model, self.device), self.hooks.backbone.register_forward_hook(enlarge):
            try:
                theirs = self.hooks.model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs[0]
                with torch.enable_grad():  # so that the products of its gradients run on this device too
                    states = kept[0].detach().requires_grad_()
                    ours = head.score(layer, states, ids[0, 1:], torch.ones_like(theirs), len(theirs)).values[0]
            except (RuntimeError, TypeError, ValueError):  # TRL's LM head stays in use, and reports what is wrong
                return False
        return bool(distance_between(theirs, ours) <= (1e-2 if self.is_low_precision else 1e-5))

    def loss_difference(self, trls_loss: LossFunction) -> str | None:
        """Compare `trls_loss` with the mean cross-entropy of the same forward pass, which is what our step computes."""
        batch = DataCollatorForLanguageModeling(0)([{"input_ids": ids} for ids in self._sequences[2:4]])
        batch = {name: value.to(self.device) for name, value in batch.items()}
        batch["labels"][:, :3] = IGNORE
        with untouched(self.model, self.device):
            self.hooks.model.training = True  # TRL reads the mode there, and the layers' dropout stays off
            output = self.model(**batch, use_cache=False, fused_lm_head=True)
            ours = -float(output.log_probs.float().sum() / output.label_mask.sum())
            theirs = float(trls_loss(self.model, batch))
        difference = None
        if abs(ours - theirs) > (1e-3 if self.is_low_precision else 1e-5) * abs(ours):
            difference = f"on a trial batch it gives {theirs:.6g}, and plain cross-entropy {ours:.6g}"
        return first_of_any_rank(difference)

    def overflows(self) -> bool:
        """Return whether the model's own outputs aren't finite, which makes every comparison meaningless."""
        try:
            is_finite = bool(self._reference.isfinite().all())
        except Exception:
            is_finite = True  # `problem` names the failure
        return on_any_rank(not is_finite)

    def difference(self, reference: Tensor, found: Tensor) -> float:
        distance = distance_between(reference, found)
        # In half precision, rounding can route an occasional token to another expert.
        return float(distance.quantile(0.9) if self.is_low_precision else distance.max())

    def allows(self, difference: float) -> bool:
        return difference <= (5e-2 if self.is_low_precision else 1e-4) or difference <= 2 * self._rounding

    def problem(self, strategy: Strategy, *, packed: bool) -> str | None:
        """Say why `strategy` changes the outputs that the model gives each sequence alone, if it does."""
        problem = None
        try:
            difference = self.difference(self._reference, self._states(self._sequences, strategy, packed=packed))
            if not self.allows(difference):
                problem = f"the model's outputs would differ by {difference:.2g}"
        except Exception as error:
            problem = f"the model fails with it ({type(error).__name__}: {error})"
        if problem := first_of_any_rank(problem):
            return problem
        return "sequences would see each other" if self.evidence_of_a_leak(strategy, packed=packed) else None

    def evidence_of_a_leak(self, strategy: Strategy, *, packed: bool) -> str | None:
        """Say so if a sequence's outputs depend on its neighbours. Rounding hides a small leak from `problem`.

        The neighbours swap places. The batch has the same tokens, so a mixture of experts gives each expert the same
        work, and a model without a leak repeats itself to the last bit or nearly. A leak shows in every trial; rounding
        doesn't. A prefix tree sorts by token, so there the sort order is reversed. The neighbours then differ in
        length, which also exposes a model that ignores `position_ids`.
        """
        middle = slice(_LENGTH, 2 * _LENGTH)
        for _ in range(_TRIALS):
            a, b, c = ([first, *self.random_ids(_LENGTH)] for first in self._ids[:3].tolist())
            c += self.random_ids(_LENGTH if strategy.folds else 0)
            try:
                same, again = (self._states([a, b, c], strategy, packed=packed)[middle] for _ in range(2))
                self.hooks.reverses_order = strategy.folds
                swapped = self._states([a, b, c] if strategy.folds else [c, b, a], strategy, packed=packed)[middle]
            except ValueError as error:  # as when its layers need a kernel to keep sequences apart
                return str(error).rstrip(".")
            finally:
                self.hooks.reverses_order = False
            noise = max(1e-5, 4 * distance_between(same, again).max())
            if not on_any_rank(bool(distance_between(same, swapped).max() > noise)):  # NaN, an overflow, is no leak
                return None
        return "changing one sequence changed the outputs of the next"

    def attention_problem(self, *, may_use_varlen: bool) -> str | None:
        """Compare our attention with a reference, forward and backward, with the model's heads and with a window."""
        lengths = np.array([len(ids) for ids in self._sequences])
        tree = fold(np.concatenate(self._sequences), offsets_of(lengths)[:-1], lengths)
        sizes = self.config.to_dict()  # the attributes raise where layers differ
        heads = sizes.get("num_attention_heads") or 4
        kv_heads = sizes.get("num_key_value_heads") or heads
        head_dim = sizes.get("head_dim") or (sizes.get("hidden_size") or 64 * heads) // heads
        sees = torch.zeros(len(tree.token_at), len(tree.token_at), dtype=torch.bool)
        for path in map(torch.from_numpy, tree.paths):
            sees[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
        distances = torch.from_numpy(tree.positions[:, None] - tree.positions)
        problem = None
        try:
            for window in (None, 5):
                query, key, value, grad_output = (
                    torch.randn(len(sees), count, head_dim, generator=self._generator).to(self.dtype).float()
                    for count in (heads, kv_heads, kv_heads, heads)
                )
                with torch.enable_grad():
                    exact = [states.requires_grad_() for states in (query, key, value)]
                    cast = [states.detach().to(self.device, self.dtype).requires_grad_() for states in exact]
                    expected = _reference_attention(exact, sees & (distances < (window or math.inf)))
                    got = attend(cast[0], cast[1], cast[2], TreeMask(tree, may_use_varlen, window), None, 0.0)
                    wanted = [expected.detach(), *torch.autograd.grad(expected, exact, grad_output)]
                    found = [got.detach(), *torch.autograd.grad(got, cast, grad_output.to(got))]
                errors = [float((a - b.float().cpu()).norm() / a.norm()) for a, b in zip(wanted, found, strict=True)]
                if not all(error <= (3e-2 if self.is_low_precision else 1e-4) for error in errors):
                    problem = f"the attention kernel is off by {max(errors):.2g} on this device"
        except Exception as error:
            problem = f"the attention kernel fails on this device ({type(error).__name__}: {error})"
        return first_of_any_rank(problem)


def _reference_attention(states: list[Tensor], sees: Tensor) -> Tensor:
    query, key, value = (part.repeat_interleave(states[0].shape[1] // part.shape[1], 1).double() for part in states)
    scores = torch.einsum("qhf,khf->hqk", query, key) / math.sqrt(query.shape[-1])
    return torch.einsum("hqk,khf->qhf", scores.masked_fill(~sees, -math.inf).softmax(-1), value).float()


def first_of_any_rank(problem: str | None) -> str | None:
    return next(filter(None, from_every_rank(problem)), None)


def distance_between(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (reference - other).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-12)

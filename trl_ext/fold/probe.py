"""Check a plan on the real model, on its device, with a few tiny documents. All ranks get the same answers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.core import (
    IGNORE,
    Tokenizer,
    from_every_rank,
    is_peft_model,
    offsets_of,
    on_any_rank,
    untouched,
    uses_tf32,
)
from trl_ext.fold import head
from trl_ext.fold.attention import TreeMask, attend, compute_dtype
from trl_ext.fold.hooks import Folding, Plan
from trl_ext.fold.tree import fold

_LENGTH, _TRIALS = 8, 3
_LONGEST_WINDOW_TRIED = 64  # a longer one would make the probe a real step; `attention_problem` tries windows too


class Probe:
    def __init__(
        self, model: nn.Module, folding: Folding, tokenizer: Tokenizer, device: torch.device, *, flattens: bool
    ) -> None:
        self.model, self.folding, self.device, self.flattens = model, folding, device, flattens
        self.config = folding.model.config.get_text_config()
        self._generator = torch.Generator().manual_seed(0)
        size = min(len(tokenizer), getattr(self.config, "vocab_size", len(tokenizer)), 2000)
        self._ids = torch.tensor(sorted(set(range(size)) - set(getattr(tokenizer, "added_tokens_decoder", ()))))
        embedding = folding.model.get_input_embeddings().weight
        self.dtype = compute_dtype(torch.zeros(0, dtype=embedding.dtype, device=device))
        self.is_rough = (
            self.dtype != torch.float32
            or any(weight.dtype != torch.float32 for weight in folding.model.parameters())
            or (device.type == "cuda" and uses_tf32())
        )
        window = vars(self.config).get("sliding_window")
        prefix = self.random_ids(max(12, window if isinstance(window, int) and window <= _LONGEST_WINDOW_TRIED else 0))
        tails = [
            prefix + self.random_ids(5),
            prefix + self.random_ids(3),
            prefix[:4] + self.random_ids(11),
            self.random_ids(7),
        ]
        self._documents = [*tails, tails[0], prefix[:6], self.random_ids(2)]

    def random_ids(self, length: int) -> list[int]:
        return self._ids[torch.randint(len(self._ids), (length,), generator=self._generator)].tolist()

    def _states(self, documents: list[list[int]], plan: Plan, *, packed: bool) -> Tensor:
        """Return the last hidden state of each token that has a successor. Padding has none."""
        if packed:
            rows = [documents[:3], documents[3:]] if len(documents) > 3 else [documents]
            packs = [{"input_ids": sum(row, []), "seq_lengths": list(map(len, row))} for row in rows]
            batch = DataCollatorForLanguageModeling(0, padding_free=self.flattens)(packs)
        else:
            batch = DataCollatorForLanguageModeling(0)([{"input_ids": ids} for ids in documents])
        batch = {name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in batch.items()}
        is_scored, kept = batch["labels"][:, 1:] != IGNORE, []

        def keep(backbone: nn.Module, _: object, output: tuple[Tensor, ...]) -> None:
            if selection := self.folding.selection:
                kept.append(output[0][0, selection.slots])
            else:  # prompt tuning puts tokens in front
                kept.append(output[0][:, -is_scored.shape[1] - 1 : -1][is_scored.to(output[0].device)])

        with (
            untouched(self.model, self.device),
            self.folding.following(plan),
            self.folding.backbone.register_forward_hook(keep),
        ):
            self.model(**batch, fused_lm_head=True)
        return kept[-1].float()

    @cached_property
    def _reference(self) -> Tensor:
        return self._states(self._documents, Plan(), packed=False)

    @cached_property
    def _rounding(self) -> float:
        """How far a quantized model's own outputs move with their company, as LLM.int8 scales by the whole batch."""
        if not getattr(self.folding.model, "is_quantized", False):
            return 0.0
        alone = torch.cat([self._states([ids], Plan(), packed=False) for ids in self._documents])
        return min(float(distance_between(self._reference, alone).quantile(0.9)), 0.15)

    def has_plain_head(self) -> bool:
        """Whether our output layer gives what TRL's does, also for logits so large that a cap or a scale would show."""
        layer, ids = self.folding.model.get_output_embeddings(), torch.tensor([self._documents[0]], device=self.device)
        if layer.weight.is_meta:  # it is offloaded
            return False
        kept = []

        def enlarge(backbone: nn.Module, _: object, output: ModelOutput) -> None:
            states = torch.randn(output[0].shape, generator=self._generator).to(output[0])
            output["last_hidden_state"] = states = states * (
                10 / layer(states.to(layer.weight.dtype)).float().std()
            ).to(states)
            kept.append(states[0, :-1])

        with untouched(self.model, self.device), self.folding.backbone.register_forward_hook(enlarge):
            try:
                theirs = self.folding.model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs[0]
                ours = head.score(layer, kept[0], ids[0, 1:], torch.ones_like(theirs), len(theirs)).values[0]
            except (RuntimeError, TypeError, ValueError):  # TRL's stays, and says what is wrong
                return False
        return bool(distance_between(theirs, ours) <= (1e-2 if self.is_rough else 1e-5))

    def overflows(self) -> bool:
        """Whether the model's own outputs aren't finite, so that no comparison says anything."""
        try:
            is_finite = bool(self._reference.isfinite().all())
        except Exception:
            is_finite = True  # `problem` names the failure
        return on_any_rank(not is_finite)

    def difference(self, reference: Tensor, found: Tensor) -> float:
        distance = distance_between(reference, found)
        # In half precision, rounding can send the odd token to another expert.
        return float(distance.quantile(0.9) if self.is_rough else distance.max())

    def allows(self, difference: float) -> bool:
        return difference <= (5e-2 if self.is_rough else 1e-4) or difference <= 2 * self._rounding

    def problem(self, plan: Plan, *, packed: bool) -> str | None:
        """Say why `plan` doesn't give each document what the model gives it alone, or None if it does."""
        problem = None
        try:
            difference = self.difference(self._reference, self._states(self._documents, plan, packed=packed))
            if not self.allows(difference):
                problem = f"the model's outputs would differ by {difference:.2g}"
        except Exception as error:
            problem = f"the model fails with it ({type(error).__name__}: {error})"
        if problem := _of_any_rank(problem):
            return problem
        return self.evidence_of_a_leak(plan, packed=packed) and "documents would see each other"

    def evidence_of_a_leak(self, plan: Plan, *, packed: bool) -> str | None:
        """Whether a document's outputs move when its neighbours change. Rounding hides a small leak from `problem`.

        The neighbours swap places. The batch has the same tokens, so a mixture of experts gives each expert the same
        work, and an isolated model repeats itself to the last bit or nearly. A leak shows in every trial; rounding
        doesn't. A fold sorts by tokens, so there it sorts the other way round. The neighbours then differ in length,
        which also shows a model that counts places in the row and ignores the positions.
        """
        firsts, middle = self._ids[:3].tolist(), slice(_LENGTH, 2 * _LENGTH)
        for _ in range(_TRIALS):
            a, b, c = ([first, *self.random_ids(_LENGTH)] for first in firsts)
            c += self.random_ids(_LENGTH * plan.folds)
            try:
                same, again = (self._states([a, b, c], plan, packed=packed)[middle] for _ in range(2))
                self.folding.reverses_order = plan.folds
                swapped = self._states([a, b, c] if plan.folds else [c, b, a], plan, packed=packed)[middle]
            except ValueError as error:  # as when its layers need a kernel to part documents
                return str(error).rstrip(".")
            finally:
                self.folding.reverses_order = False
            # Never true of NaN: an overflow is no leak.
            if not on_any_rank(
                bool(distance_between(same, swapped).max() > max(1e-5, 4 * distance_between(same, again).max()))
            ):
                return None
        return "changing one moved the outputs of the next"

    def attention_problem(self, *, may_use_varlen: bool) -> str | None:
        """Compare our attention with its definition, forward and backward, with the model's heads and with a window."""
        lengths = np.array([len(ids) for ids in self._documents])
        tree = fold(np.concatenate(self._documents), offsets_of(lengths)[:-1], lengths)
        sizes = self.config.to_dict()  # the attributes raise where layers differ
        heads = sizes.get("num_attention_heads") or 4
        width, groups = sizes.get("head_dim") or 64, sizes.get("num_key_value_heads") or heads
        sees = torch.zeros(len(tree.token_at), len(tree.token_at), dtype=torch.bool)
        for path in map(torch.from_numpy, tree.paths):
            sees[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
        distances = torch.from_numpy(tree.positions[:, None] - tree.positions)
        problem = None
        try:
            for window in (None, 5):
                query, key, value, gradient = (
                    torch.randn(len(sees), count, width, generator=self._generator).to(self.dtype).float()
                    for count in (heads, groups, groups, heads)
                )
                with torch.enable_grad():
                    exact = [states.requires_grad_() for states in (query, key, value)]
                    rough = [states.detach().to(self.device, self.dtype).requires_grad_() for states in exact]
                    expected = _by_definition(exact, sees & (distances < (window or math.inf)))
                    got = attend(rough[0], rough[1], rough[2], TreeMask(tree, may_use_varlen, window), None, 0.0)
                    wanted = [expected, *torch.autograd.grad(expected, exact, gradient)]
                    found = [got, *torch.autograd.grad(got, rough, gradient.to(got))]
                errors = [
                    float((a.detach() - b.detach().float().cpu()).norm() / a.detach().norm())
                    for a, b in zip(wanted, found, strict=True)
                ]
                if not all(error <= (3e-2 if self.is_rough else 1e-4) for error in errors):
                    problem = f"the attention kernel is off by {max(errors):.2g} on this device"
        except Exception as error:
            problem = f"the attention kernel fails on this device ({type(error).__name__}: {error})"
        return _of_any_rank(problem)


@contextmanager
def acting_adapters(model: nn.Module) -> Iterator[None]:
    """Give an adapter's weights that start at zero some effect for the block, or the probe would see the base alone."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        weights = [weight for weight in model.parameters() if weight.requires_grad] if is_peft_model(model) else []
        idle = [weight for weight in weights if weight.numel() and not weight.is_meta and not weight.any()]
    try:
        for weight in idle:
            weight.data.copy_(0.02 * torch.randn(weight.shape, generator=generator))
        yield
    finally:
        for weight in idle:
            weight.data.zero_()


def _by_definition(states: list[Tensor], sees: Tensor) -> Tensor:
    query, key, value = (part.repeat_interleave(states[0].shape[1] // part.shape[1], 1).double() for part in states)
    scores = torch.einsum("qhf,khf->hqk", query, key) / math.sqrt(query.shape[-1])
    return torch.einsum("hqk,khf->qhf", scores.masked_fill(~sees, -math.inf).softmax(-1), value).float()


def _of_any_rank(problem: str | None) -> str | None:
    return next(filter(None, from_every_rank(problem)), None)


def distance_between(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (reference - other).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-12)

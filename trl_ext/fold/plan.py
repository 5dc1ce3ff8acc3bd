"""Decide how much of the fold a model gets: all that the options allow and the probe confirms."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from trl_ext.core import Tokenizer, from_every_rank, is_peft_model
from trl_ext.errors import warn
from trl_ext.fold import head
from trl_ext.fold.hooks import Folding, Plan
from trl_ext.fold.image_probe import ImageProbe
from trl_ext.fold.probe import Probe, acting_adapters
from trl_ext.fold.recurrence import Method
from trl_ext.images import Vision


@dataclass(frozen=True)
class FoldOptions:
    """What the fold must know of a run. The defaults suit a model that is whole on one device."""

    share_prefixes: bool = True
    per_document_attention: bool = True
    flattens: bool = False  # the collator joins a batch of packs into one row
    has_router_loss: bool = False
    has_fixed_shapes: bool = False
    splits_sequences: bool = False
    calls_layers_in_step: bool = False  # all ranks must call each module equally often, as under ZeRO-3 and FSDP
    device: torch.device | None = None  # if it isn't that of the weights, which may be sharded or offloaded
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    advice: str = "share_prefixes=False silences this."  # for the warning that batches aren't folded


class Planner:
    """Finds the `plan` for one model, once for plain batches and once for packs."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, options: FoldOptions) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.folding = Folding(model, self._warn_unfolded)
        self.plan, self.has_plain_head = Plan(), False
        self._has_warned = self._has_planned = self._has_planned_packs = False
        self._folds_images: bool | None = None

        config = model.config.get_text_config()
        self._has_attention = "num_attention_heads" in {*vars(config), *config.attribute_map}
        self._wants_fold = options.share_prefixes and options.per_document_attention
        against_hooks = _first(
            {
                "sequences are split over devices": options.splits_sequences,
                "the model is compiled for fixed shapes": options.has_fixed_shapes,
                "prompt tuning puts its tokens before each row": is_prompt_tuned(model),
            }
        )
        back_end, adapter = config._attn_implementation, getattr(model, "active_peft_config", None)
        # Our output layer is called after the backbone, so the model's own `forward` may have nothing else to do.
        is_plain_adapter = adapter is None or (adapter.peft_type == "LORA" and not adapter.arrow_config)
        self._may_use_own_head = (
            is_plain_adapter and head.is_plain(model.get_output_embeddings()) and not options.calls_layers_in_step
        )
        self._selects = not against_hooks
        self._may_attend = back_end == "sdpa" and options.per_document_attention and not against_hooks
        self._against_folding = against_hooks or _first(
            {
                f"the attention back end is {back_end!r}, not 'sdpa' or flash attention": (
                    self._has_attention and back_end != "sdpa" and "flash" not in str(back_end)
                ),
                "an adapter other than LoRA can't be probed in a sharded model": (
                    options.calls_layers_in_step and not is_plain_adapter
                ),
                "aLoRA acts from a place in each row": getattr(adapter, "alora_invocation_tokens", None),
                "the router's auxiliary loss counts every token (router_aux_loss_coef=0 turns it off)": (
                    options.has_router_loss
                ),
                "the model's config sets output_router_logits": getattr(config, "output_router_logits", False),
            }
        )

    def warn_if_unfolded(self) -> None:
        if self._against_folding:
            self._warn_unfolded(self._against_folding)

    def _warn_unfolded(self, reason: str) -> None:
        if self._wants_fold and not self._has_warned:
            self._has_warned, advice = True, self.options.advice
            warn(f"Batches are not folded, so padding and shared prefixes are computed in full: {reason}. {advice}")

    def decide(self, runnable: nn.Module, *, packed: bool, must_isolate: bool) -> None:
        """Probe whatever hasn't been. `runnable` is the model, or its wrapper if it is sharded."""
        if self._has_planned and (self._has_planned_packs or not packed):
            return
        options = self.options
        self._has_warned, has_warned = True, self._has_warned  # the probe's batches aren't the user's
        # A sharded model's gathered copies would keep the values that make an adapter act.
        with options.autocast(), nullcontext() if options.calls_layers_in_step else acting_adapters(self.model):
            device = options.device or self.model.device
            probe = Probe(runnable, self.folding, self.tokenizer, device, flattens=options.flattens)
            if not self._has_planned:
                self._plan_fold(probe)
            if packed and not options.splits_sequences:
                self._plan_packs(probe, must_isolate)
        self._has_planned, self._has_planned_packs, self._has_warned = True, packed, has_warned

    def folds_images(self, vision: Vision, *, is_sharded: bool) -> bool:
        """Probe a model whose text is folded with two images. Every rank must ask."""
        if self._folds_images is None:
            plan: Plan | None = None
            problem: str | None = "the ranks of a sharded model must all call its vision tower equally often"
            if not is_sharded:
                with self.options.autocast(), acting_adapters(self.model):
                    device = self.options.device or self.model.device
                    probe = Probe(self.model, self.folding, self.tokenizer, device, flattens=False)
                    plan, problem = ImageProbe(probe, vision).plan_for(self.plan)
            if problem := next(filter(None, from_every_rank(problem)), None):
                self._warn_unfolded(problem)
            self._folds_images, self.plan = not problem, plan or self.plan
        return self._folds_images

    def _plan_fold(self, probe: Probe) -> None:
        self.plan = Plan(self._selects)
        if not self._wants_fold or self._against_folding:
            return
        if probe.overflows():
            self._against_folding = "the model's outputs aren't finite, so the fold can't be checked"
            return
        attending, self._against_folding = self._attending(probe) if self._has_attention else (self.plan, None)
        for plan in () if self._against_folding else self._with_recurrence(attending._replace(folds=True)):
            self._against_folding = probe.problem(plan, packed=False)
            if not self._against_folding:
                self.plan, self.has_plain_head = plan, self._may_use_own_head and probe.has_plain_head()
                return

    def assume(self) -> None:
        """Plan as if the probe confirmed all, for a model without weights."""
        self.plan, self._has_planned = Plan(self._selects), True
        if self._wants_fold and not self._against_folding:
            self.plan = self._with_recurrence(Plan(True, True, self._has_attention))[-1]
            self.has_plain_head = self._may_use_own_head

    def _plan_packs(self, probe: Probe, must_isolate: bool) -> None:
        """Find a plan that keeps a pack's documents apart, also in a pass that isn't folded."""
        plain, problem = Plan(self._selects), None
        if self.plan.folds:
            if not (problem := probe.problem(self.plan._replace(folds=False), packed=True)):
                return
            self._against_folding = problem
        candidates = self._with_recurrence(plain) if self.folding.recurrent_layers else []
        if self._may_attend:
            attending, problem = self._attending(probe)
            candidates = ([] if problem else self._with_recurrence(attending)) + candidates
        if probe.overflows():
            self.plan = self._with_recurrence(plain)[-1]
            return
        self.plan = plain
        for plan in candidates:
            if not (found := probe.problem(plan, packed=True)):
                self.plan = plan
                break
            problem = problem or found
        if self.plan == plain and must_isolate and (evidence := probe.evidence_of_a_leak(plain, packed=True)):
            raise ValueError(
                f"With packing, {type(self.model).__name__} lets the documents of a pack see each other: {evidence}. "
                "Set packing=False (and padding_free=False), or accept the leak with packing_strategy='wrapped' or "
                "check_packing_isolation=False."
            )
        if self._may_attend and not self.plan.attends:
            warn(f"Packed steps use the slower dense mask, not per-document attention: {problem}.")

    def _attending(self, probe: Probe) -> tuple[Plan, str | None]:
        plan = Plan(self._selects, attends=True, may_use_varlen=True)
        if not (problem := probe.attention_problem(may_use_varlen=True)):
            return plan, None
        if not (remaining := probe.attention_problem(may_use_varlen=False)):
            warn(f"Attention runs as a loop over documents, which is slower: {problem}.")
        return plan._replace(may_use_varlen=False), remaining

    def _with_recurrence(self, plan: Plan) -> list[Plan]:
        if not self.folding.recurrent_layers:
            return [plan]
        methods: list[Method] = ["in step"] if self.options.calls_layers_in_step else ["boundaries", "rows"]
        return [plan._replace(recurrence=method) for method in methods]


def is_prompt_tuned(model: nn.Module) -> bool:
    return is_peft_model(model) and model.active_peft_config.is_prompt_learning


def _first(reasons: dict[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)

"""How much of the fold a run gets: all that the options allow and the probe confirms."""

from contextlib import AbstractContextManager

import trl
from accelerate import Accelerator
from accelerate.utils import is_peft_model
from torch import nn

from trl_ext.errors import warn
from trl_ext.settings import Settings
from trl_ext.tokenizer import Tokenizer
from trl_ext.training.folding import Folding, Plan
from trl_ext.training.probe import Probe
from trl_ext.training.recurrence import Method


class StepPlanner:
    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        args: trl.SFTConfig,
        accelerator: Accelerator,
        *,
        has_router_loss: bool,
        flattens: bool,
    ) -> None:
        self.model, self.tokenizer, self.args, self.accelerator, self.flattens = (
            model,
            tokenizer,
            args,
            accelerator,
            flattens,
        )
        self.folding = Folding(model, self.say_unfolded)
        self.plan, self._has_said = Plan(), False
        self._has_planned = self._has_planned_packs = False

        config, parallelism = model.config.get_text_config(), accelerator.parallelism_config
        self._splits_sequences = parallelism is not None and (parallelism.cp_enabled or parallelism.sp_enabled)
        self._has_attention = "num_attention_heads" in {*vars(config), *config.attribute_map}
        wants_attention = getattr(args, "per_document_attention", True)
        self._wants_fold = getattr(args, "share_prefixes", True) and wants_attention
        against_hooks = _first(
            {
                "sequences are split over devices": self._splits_sequences,
                "the model is compiled for fixed shapes": args.torch_compile or args.device.type in ("xla", "neuron"),
                "prompt tuning puts its tokens before each row": is_peft_model(model)
                and model.active_peft_config.is_prompt_learning,
            }
        )
        is_sdpa = config._attn_implementation == "sdpa"
        self._selects, self._may_attend = not against_hooks, is_sdpa and wants_attention and not against_hooks
        self._against_folding = against_hooks or _first(
            {
                f"the attention back end is {config._attn_implementation!r}, not 'sdpa'": self._has_attention
                and not is_sdpa,
                "the router's auxiliary loss counts every token (router_aux_loss_coef=0 turns it off)": has_router_loss,
                "the model's config sets output_router_logits": getattr(config, "output_router_logits", False),
            }
        )

    def step(self, model: nn.Module, *, packed: bool, must_isolate: bool) -> AbstractContextManager[None]:
        self.decide(model, packed=packed, must_isolate=must_isolate)
        if self._against_folding:
            self.say_unfolded(self._against_folding)
        return self.folding.following(self.plan)

    def say_unfolded(self, reason: str) -> None:
        if self._wants_fold and not self._has_said:
            self._has_said = True
            advice = "share_prefixes=False silences this."
            if self.args.packing and Settings.from_args(self.args).strategy.shares:
                advice = "Packs of 'shared_prefix' then cost many times max_length; use packing_strategy='bfd'."
            warn(f"Batches are not folded, so padding and shared prefixes are computed in full: {reason}. {advice}")

    def decide(self, model: nn.Module, *, packed: bool, must_isolate: bool) -> None:
        """`model` is the one that can run: a sharded one only does so wrapped."""
        if self._has_planned and (self._has_planned_packs or not packed):
            return
        self._has_said, has_said = True, self._has_said  # the probe's batches aren't the user's
        with self.accelerator.autocast():
            probe = Probe(model, self.folding, self.tokenizer, self.args.device, flattens=self.flattens)
            if not self._has_planned:
                self._plan_fold(probe)
            if packed and not self._splits_sequences:
                self._plan_packs(probe, must_isolate)
        self._has_planned, self._has_planned_packs, self._has_said = True, packed, has_said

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
                self.plan = plan
                return

    def _plan_packs(self, probe: Probe, must_isolate: bool) -> None:
        """A pack that isn't folded, as when its logits are asked for, needs its documents kept apart too."""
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
        plugin = self.accelerator.state.deepspeed_plugin
        methods: list[Method] = ["one call"] if plugin and plugin.zero_stage == 3 else ["boundaries", "rows"]
        return [plan._replace(recurrence=method) for method in methods]


def _first(reasons: dict[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)

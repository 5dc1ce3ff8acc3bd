"""Choose a model's `Strategy`: all of prefix sharing that the options allow and the probe confirms."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
import trl
from torch import nn
from transformers import PreTrainedConfig

from trl_ext.core import Hardware, Tokenizer, is_peft_model
from trl_ext.errors import warn
from trl_ext.fold import head
from trl_ext.fold.adapters import nonzero_adapters
from trl_ext.fold.hooks import ModelHooks, Strategy
from trl_ext.fold.image_probe import ImageProbe
from trl_ext.fold.probe import Probe, first_of_any_rank
from trl_ext.fold.recurrence import Method
from trl_ext.images import Vision

_EAGER_DEVICES = ("cpu", "cuda", "mps", "xpu", "npu", "mlu", "musa")  # others may compile a graph for each shape


@dataclass(frozen=True)
class FoldOptions:
    """These are the facts of a run that prefix sharing depends on. The defaults suit a whole model on one device."""

    share_prefixes: bool = True
    per_document_attention: bool = True
    flattens: bool = False  # the collator joins a batch of packs into one row
    has_router_loss: bool = False
    has_fixed_shapes: bool = False
    splits_sequences: bool = False
    needs_lockstep: bool = False  # all ranks must call each module equally often, as under ZeRO-3 and FSDP
    device: torch.device | None = None  # if it isn't that of the weights, which may be sharded or offloaded
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    advice: str = "share_prefixes=False silences this."  # ends the warning that prefix sharing is off
    attention: str | None = None  # the run's back end, if a weightless model has another in its place

    @classmethod
    def for_run(cls, args: trl.SFTConfig, hardware: Hardware, config: PreTrainedConfig, **further: Any) -> Self:
        """Read the options of a run whose model has this `config`."""
        text_config = config.get_text_config()
        coefficient = args.router_aux_loss_coef
        if coefficient is None:
            coefficient = getattr(text_config, "router_aux_loss_coef", 0)
        return cls(
            share_prefixes=getattr(args, "share_prefixes", True),
            per_document_attention=getattr(args, "per_document_attention", True),
            has_router_loss=hasattr(text_config, "output_router_logits") and bool(coefficient),
            has_fixed_shapes=args.torch_compile or hardware.device_type not in _EAGER_DEVICES,
            splits_sequences=hardware.is_sequence_parallel,
            needs_lockstep=hardware.shards_weights,
            **further,
        )


class StrategyFinder:
    """This finds the `strategy` for one model, once for unpacked batches and once for packs."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, options: FoldOptions) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.hooks = ModelHooks(model, self.warn_sharing_off)
        self.has_plain_head = self._has_warned = self._has_probed = self._has_probed_packs = False
        self._folds_images: bool | None = None
        self.strategy = Strategy()

        config = model.config.get_text_config()
        self._has_attention = "num_attention_heads" in {*vars(config), *config.attribute_map}
        self._wants_sharing = options.share_prefixes and options.per_document_attention
        back_end = options.attention or config._attn_implementation
        adapter = getattr(model, "active_peft_config", None)
        # Our LM head is called right after the backbone, so the model's own `forward` must have nothing else to do.
        is_plain_adapter = adapter is None or (adapter.peft_type == "LORA" and not adapter.arrow_config)
        self._may_use_own_head = (
            is_plain_adapter and head.is_plain(model.get_output_embeddings()) and not options.needs_lockstep
        )
        self._selects = not (options.splits_sequences or options.has_fixed_shapes or is_prompt_tuned(model))
        self._may_attend = back_end == "sdpa" and options.per_document_attention and self._selects
        self.obstacle: str | None = None  # why prefix sharing is off
        if options.splits_sequences:
            self.obstacle = "the run uses sequence parallelism"
        elif options.has_fixed_shapes:
            self.obstacle = "the model is compiled for fixed shapes"
        elif is_prompt_tuned(model):
            self.obstacle = "prompt tuning puts its virtual tokens before each row"
        elif self._has_attention and back_end != "sdpa" and "flash" not in str(back_end):
            self.obstacle = f"attn_implementation is {back_end!r}, not 'sdpa' or flash attention"
        elif options.needs_lockstep and not is_plain_adapter:
            self.obstacle = "an adapter other than LoRA can't be probed in a sharded model"
        elif getattr(adapter, "alora_invocation_tokens", None):
            self.obstacle = "aLoRA applies only after each row's invocation tokens"
        elif options.has_router_loss:
            self.obstacle = "the router's auxiliary loss counts every token (router_aux_loss_coef=0 turns it off)"
        elif getattr(config, "output_router_logits", False):
            self.obstacle = "the model's config sets output_router_logits"

    def warn_sharing_off(self, reason: str | None) -> None:
        if reason and self._wants_sharing and not self._has_warned:
            self._has_warned = True
            advice = self.options.advice
            warn(f"Prefix sharing is off, so padding and shared prefixes are computed in full: {reason}. {advice}")

    @contextmanager
    def on_trial_batches(self) -> Iterator[None]:
        """Give no warning in the block, whose batches aren't the user's."""
        had_warned, self._has_warned = self._has_warned, True
        try:
            yield
        finally:
            self._has_warned = had_warned

    def decide(self, wrapper: nn.Module | None, *, packed: bool, must_isolate: bool) -> None:
        """Probe whatever hasn't been probed yet. A sharded model is called through its `wrapper`."""
        if self._has_probed and (self._has_probed_packs or not packed):
            return
        # A sharded model's gathered copies would keep the random values.
        adapters = nullcontext() if self.options.needs_lockstep else nonzero_adapters(self.model)
        with self.on_trial_batches(), self.options.autocast(), adapters:
            probe = self.new_probe(wrapper)
            if not self._has_probed:
                self._probe_sharing(probe)
            if packed and not self.options.splits_sequences:
                self._probe_packs(probe, must_isolate)
        self._has_probed, self._has_probed_packs = True, packed

    def new_probe(self, wrapper: nn.Module | None) -> Probe:
        runnable = self.model if wrapper is None else wrapper
        device = self.options.device or self.model.device
        return Probe(runnable, self.hooks, self.tokenizer, device, flattens=self.options.flattens)

    def folds_images(self, vision: Vision, *, is_sharded: bool) -> bool:
        """Return whether prefix sharing, which is exact for text, is exact with images too. Every rank must ask."""
        if self._folds_images is None:
            problem: str | None = "the ranks of a sharded model must all call its vision tower equally often"
            if not is_sharded:
                with self.options.autocast(), nonzero_adapters(self.model):
                    self.strategy, problem = ImageProbe(self.new_probe(None), vision).strategy_for(self.strategy)
            problem = first_of_any_rank(problem)
            self.warn_sharing_off(problem)
            self._folds_images = not problem
        return self._folds_images

    def _probe_sharing(self, probe: Probe) -> None:
        self.strategy = base = Strategy(self._selects)
        if not self._wants_sharing or self.obstacle:
            return
        if probe.overflows():
            self.obstacle = "the model's outputs aren't finite, so the probe can't compare them"
        elif self._has_attention:
            base, self.obstacle = self._probe_attention(probe)
        if self.obstacle:
            return
        for strategy in self._with_recurrence(base._replace(folds=True)):
            self.obstacle = probe.problem(strategy, packed=False)
            if not self.obstacle:
                self.strategy = strategy
                self.has_plain_head = self._may_use_own_head and probe.has_plain_head()
                return

    def assume(self) -> None:
        """Choose the strategy as if the probe had confirmed everything, for a weightless (fake-tensor) model."""
        self._has_probed = True
        self.strategy = Strategy(self._selects)
        if self._wants_sharing and not self.obstacle:
            self.strategy = self._with_recurrence(Strategy(selects=True, folds=True, attends=self._has_attention))[-1]
            self.has_plain_head = self._may_use_own_head

    def _probe_packs(self, probe: Probe, must_isolate: bool) -> None:
        """Find a strategy that keeps a pack's sequences apart, also in a forward pass without prefix sharing."""
        plain = Strategy(self._selects)
        problem = None
        if self.strategy.folds:
            if not (problem := probe.problem(self.strategy._replace(folds=False), packed=True)):
                return
            self.obstacle = problem
        candidates = self._with_recurrence(plain) if self.hooks.recurrent_layers else []
        if self._may_attend:
            attending, problem = self._probe_attention(probe)
            if not problem:
                candidates = self._with_recurrence(attending) + candidates
        if probe.overflows():
            self.strategy = self._with_recurrence(plain)[-1]
            return
        self.strategy = plain
        for strategy in candidates:
            if not (found := probe.problem(strategy, packed=True)):
                self.strategy = strategy
                break
            problem = problem or found
        if self.strategy == plain and must_isolate and (evidence := probe.evidence_of_a_leak(plain, packed=True)):
            raise ValueError(
                f"With packing, {type(self.model).__name__} lets the sequences of a pack see each other: {evidence}. "
                "Set packing=False (and padding_free=False), or accept the leak with packing_strategy='wrapped' or "
                "check_packing_isolation=False."
            )
        if self._may_attend and not self.strategy.attends:
            warn(f"Packed batches use the slower dense mask, not per-sequence attention: {problem}.")

    def _probe_attention(self, probe: Probe) -> tuple[Strategy, str | None]:
        strategy = Strategy(self._selects, attends=True, may_use_varlen=True)
        if not (problem := probe.attention_problem(may_use_varlen=True)):
            return strategy, None
        if not (remaining := probe.attention_problem(may_use_varlen=False)):
            warn(f"Attention runs as a loop over sequences, which is slower: {problem}.")
        return strategy._replace(may_use_varlen=False), remaining

    def _with_recurrence(self, strategy: Strategy) -> list[Strategy]:
        if not self.hooks.recurrent_layers:
            return [strategy]
        methods: list[Method] = ["lockstep"] if self.options.needs_lockstep else ["boundaries", "rows"]
        return [strategy._replace(recurrence=method) for method in methods]


def is_prompt_tuned(model: nn.Module) -> bool:
    return is_peft_model(model) and model.active_peft_config.is_prompt_learning

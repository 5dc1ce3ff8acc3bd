"""What `check` predicts of a run's memory and time, from a twin of its model without weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, PeftConfig
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from trl import get_peft_config

from trl_ext.cli.inputs import loading_options
from trl_ext.cli.options import Options
from trl_ext.cli.sharing import folded_share
from trl_ext.cli.status import UsageError
from trl_ext.core import Row, Tokenizer, in_units
from trl_ext.fold import (
    AS_CHOSEN,
    GPU_CONTEXT,
    Budget,
    Cutting,
    FoldOptions,
    MemoryPlan,
    PassMemory,
    Recompute,
    Scorer,
    Sizes,
    faked,
    meta_model,
    optimizer_ratio,
    used_and_free,
)
from trl_ext.model import base_of, is_adapter
from trl_ext.prepare import Prepared
from trl_ext.train import (
    document_lengths,
    ladder_of,
    limit_of,
    longest_in,
    most_tokens_in,
    with_experts,
    without_the_tower,
)

_USUAL_LORA = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
_BYTES_IN = {4: 0.5 + 4 / 64, 8: 1.0}  # of a quantized weight. Each block of 64 has a scale.
TFLOPS = {"cuda": 100.0, "cpu": 0.1}


@dataclass(frozen=True, eq=False)
class Method:
    """How a model is trained, as far as that bears on its memory."""

    adapter: PeftConfig | None
    dtype: torch.dtype
    bits: int | None
    stage: int  # of ZeRO: from 1 on the optimizer is sharded, from 2 on the gradients, and at 3 or under FSDP all
    processes: int


class _Untraceable(ValueError):
    pass


@contextmanager
def _traced(twin: Scorer) -> Iterator[None]:
    try:
        with faked(twin.model):
            yield
    except Exception as error:  # a model's own code, which may branch on values
        raise _Untraceable(
            f"it can't be traced without its weights ({error!r:.120}). `train` measures it before step 1."
        ) from error


class Forecast:
    def __init__(self, options: Options, prepared: Prepared, tokenizer: Tokenizer) -> None:
        self.args, self.prepared, self.tokenizer = options.config, prepared, tokenizer
        chosen, model, loading = options.chosen, options.model, loading_options(options)
        name, bits = model.model_name_or_path, 4 if model.load_in_4bit else 8 if model.load_in_8bit else None
        adapter = PeftConfig.from_pretrained(name) if is_adapter(name) else get_peft_config(model)
        if adapter:
            adapter.inference_mode = False
        is_half = bool(chosen.get("bf16") or chosen.get("fp16"))
        has_gpu = torch.cuda.is_available() or is_half or bits or _stage(chosen)
        self.device_type = "cuda" if has_gpu and not chosen.get("use_cpu") else "cpu"
        self.is_mixed = is_half or (self.device_type == "cuda" and chosen.get("bf16") is None)
        self.runtime = GPU_CONTEXT if self.device_type == "cuda" else used_and_free(torch.device("cpu"))[0]

        dtype = loading.pop("dtype", None) or "auto"
        self.config = AutoConfig.from_pretrained(
            base_of(name), trust_remote_code=self.args.trust_remote_code, **loading
        )
        dtype = (
            (self.config.dtype or torch.float32)
            if dtype == "auto"
            else getattr(torch, str(dtype).removeprefix("torch."))
        )
        if adapter and prepared.vision and not is_adapter(name):
            adapter = without_the_tower(adapter, self.config)
        gpus = 0 if chosen.get("use_cpu") else torch.cuda.device_count()
        processes = options.run.num_processes or (self.args.world_size if self.args.world_size > 1 else max(gpus, 1))
        self.method = Method(adapter, dtype, bits, _stage(chosen), processes)
        named = (getattr(transformers, name, None) for name in self.config.architectures or ())
        self.kind = next(filter(None, named), None) or MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), None)
        if self.kind is None:
            raise UsageError(f"The config of {name} names no class of transformers under `architectures`. Add one.")
        self._twins: dict[tuple[int, torch.dtype, bool], Scorer] = {}
        self._memory = cache(self._measure)

        rows = prepared.dataset if isinstance(prepared.dataset, Dataset) else None
        self.longest = longest_in(rows) if rows else prepared.report.pack_length or prepared.report.context or 1024
        self.width = longest_in(rows, documents=False) if rows else self.longest
        self.batch_tokens = self.args.per_device_train_batch_size * self.width
        self.update_tokens = (
            most_tokens_in(prepared, self.args) if rows else self.batch_tokens * self.args.gradient_accumulation_steps
        )

    def _twin(self, method: Method) -> Scorer:
        is_sharded = method.stage == 3
        dtype = torch.bfloat16 if method.stage and self.is_mixed else method.dtype
        if (key := (id(method.adapter), dtype, is_sharded)) not in self._twins:
            model = meta_model(
                self.kind, self.config, dtype, method.adapter and with_experts(method.adapter, self.config)
            )
            for weight in model.parameters() if self.args.upcast_trainable_weights and not method.stage else ():
                weight.data = weight.data.float() if weight.requires_grad else weight.data
            if self.args.activation_checkpointing and model.supports_gradient_checkpointing:
                every = (self.args.activation_checkpointing_kwargs or {}).get("every_n_layers", 1)
                model.activation_checkpointing_enable(every_n_layers=every)
            text = self.config.get_text_config()
            coefficient = self.args.router_aux_loss_coef
            coefficient = getattr(text, "router_aux_loss_coef", 0) if coefficient is None else coefficient
            options = FoldOptions(
                share_prefixes=self.args.share_prefixes,
                per_document_attention=self.args.per_document_attention,
                has_router_loss=hasattr(text, "output_router_logits") and bool(coefficient),
                calls_layers_in_step=is_sharded,
                device=torch.device("cpu"),
                autocast=partial(torch.autocast, "cpu", torch.bfloat16, self.is_mixed),
            )
            self._twins[key] = Scorer.without_weights(model, self.tokenizer, options)
        return self._twins[key]

    def _measure(self, twin: Scorer, as_stock: bool, how: Recompute) -> PassMemory:
        with _traced(twin):
            return replace(twin.pass_memory(how, self.device_type, as_stock=as_stock), width=self.width)

    def _folds(self, method: Method) -> bool:
        args = self.args
        has_other_loss = args.loss_type == "dft" or args.label_smoothing_factor or args.neftune_noise_alpha
        return self._twin(method).folds_updates() and not has_other_loss

    def _budget(self, method: Method, model: nn.Module) -> Budget:
        sizes = Sizes.in_float32(model) if method.stage else Sizes.of(model)
        if method.bits:
            head = model.get_output_embeddings()
            frozen = [
                m.weight
                for m in model.modules()
                if isinstance(m, nn.Linear) and m is not head and not m.weight.requires_grad
            ]
            saved = sum(weight.nbytes - int(weight.numel() * _BYTES_IN[method.bits]) for weight in frozen)
            sizes = replace(sizes, weights=sizes.weights - saved, gathered=max(weight.nbytes for weight in frozen))
        weights, gradients, state = (
            sizes.weights + sizes.gathered,
            sizes.trained,
            int(sizes.trained * optimizer_ratio(self.args)),
        )
        if method.stage == 3:
            sizes = sizes.sharded(model, method.processes)
            weights, gradients = sizes.weights + sizes.gathered, sizes.trained
        elif method.stage:  # each rank has the weights in half precision, and its part of their float32 copy
            weights += sizes.trained // method.processes - sizes.trained // 2 * self.is_mixed
            gradients //= method.processes if method.stage == 2 else 1
        elif method.processes > 1:
            gradients *= 2  # DDP keeps buckets as large
        state //= method.processes if method.stage else 1
        return Budget(limit_of(self.args) or 0, weights, gradients, state, self.runtime)

    def _plan(self, method: Method) -> tuple[MemoryPlan, int]:
        """Return the plan, and the tokens that must fit in one pass."""
        twin, folds = self._twin(method), self._folds(method)
        ladder = ladder_of(self.args, is_sharded=bool(method.stage)) if folds else (AS_CHOSEN,)
        measure = partial(self._memory, twin, bool(method.stage) or not folds)
        return MemoryPlan(
            self._budget(method, twin.model), ladder, measure
        ), self.longest if folds else self.batch_tokens

    def _needed(self, method: Method) -> int:
        plan, tokens = self._plan(method)
        return plan.budget.needed(plan.memory(plan.ladder[-1]), tokens)

    def fits_in(self, limit: int, dtype: str) -> bool:
        """Whether the run fits with its weights loaded in `dtype`."""
        method = replace(self.method, dtype=getattr(torch, dtype))
        budget = self._budget(method, self._twin(method).model)
        # Tracing takes seconds. It is skipped where there is room for a copy of the weights for each 1,000 tokens.
        if budget.held + budget.gradients + budget.weights * (1 + self.longest / 1000) < limit / 2:
            return True
        with suppress(_Untraceable):
            self._measure_runtime(method)
            return self._needed(method) <= limit
        return budget.held + budget.gradients < 0.8 * limit  # the run measures the real model before step 1

    def _measure_runtime(self, method: Method) -> None:
        """A first pass loads libraries, which a run on a CPU holds too."""
        if self.device_type == "cpu":
            (plan := self._plan(method)[0]).memory(plan.ladder[0])
            self.runtime = used_and_free(torch.device("cpu"))[0]

    def memory(self) -> Row:
        self._measure_runtime(self.method)
        plan, tokens = self._plan(self.method)
        budget, fits = plan.budget, plan.reach(tokens)
        how = plan.way_for(tokens)
        if fits and self._folds(self.method):
            largest = Cutting.on(self.device_type, has_recurrence=False).largest(tokens)
            tokens = min(plan.capacities[how], largest, self.update_tokens)
        is_alone = self.update_tokens <= tokens
        peak = budget.held + plan.memory(how).peak(tokens, budget.gradients, is_alone=is_alone)
        peak = peak if fits else plan.needed(tokens)
        parts = {name: getattr(budget, name) for name in ("weights", "gradients", "optimizer", "runtime")}
        parts["activations"] = peak - sum(parts.values())
        return {
            "fits": fits,
            "peak_bytes": peak,
            "limit_bytes": budget.limit,
            **{f"{name}_bytes": size for name, size in parts.items()},
            "lacks_images": bool(self.prepared.vision),
            "device": self.device_type,
            "mixed_precision": self.is_mixed,
            "tokens_per_pass": tokens,
            "recomputing": str(how),
            "would_fit": [] if fits else self._what_would_fit(plan),
        }

    def _what_would_fit(self, plan: MemoryPlan) -> list[str]:
        method, limit, most = self.method, plan.budget.limit, max(plan.capacities.values())
        found = []
        if not self._folds(method) and (rows := most * self.args.per_device_train_batch_size // self.batch_tokens):
            found.append(f"--per_device_train_batch_size {rows}, with more gradient_accumulation_steps")
        elif most >= 64:
            found.append(f"--max_length {most // 64 * 64}" + ("" if self._folds(method) else " at a batch size of 1"))
        others = (
            {}
            if method.adapter
            else {"--use_peft --lora_target_modules all-linear": replace(method, adapter=_USUAL_LORA)}
        )
        if not method.bits and not method.stage:
            flags = f"{next(iter(others), '')} --load_in_4bit".strip()
            others[flags] = replace(method, adapter=method.adapter or _USUAL_LORA, bits=4)
        for flags, other in others.items():
            if (needed := self._needed(other)) <= limit:
                found.append(f"{flags} ({in_units(needed)})")
            elif self._folds(other) and (tokens := (theirs := self._plan(other)[0]).add(theirs.ladder[-1])) >= 64:
                found.append(f"{flags} --max_length {tokens // 64 * 64}")
        for processes in (2**n for n in range(1, 8) if 2**n >= method.processes):
            if (needed := self._needed(replace(method, stage=3, processes=processes))) <= limit:
                return [*found, f"FSDP or ZeRO-3 over {processes} GPUs ({in_units(needed)} on each)"]
        return found

    def work(self, tflops: float | None) -> Row:
        """Return the run's FLOPs and hours. A stream's aren't known."""
        args, report, twin = self.args, self.prepared.report, self._twin(self.method)
        if not report.steps_per_epoch:
            return {"flops": None, "hours": None}
        plan, _ = self._plan(self.method)
        plan.reach(self.longest)
        lengths = document_lengths(self.prepared.dataset)
        # Attention costs by the length of a token's document, and a recurrent layer's loops are slow to trace.
        typical = min(round(np.average(lengths, weights=lengths)), 256 if twin.has_recurrence else self.longest) + 1
        tokens = report.tokens * (folded_share(self.prepared, args) if self._folds(self.method) else 1)
        with _traced(twin):
            per_token = (
                twin.pass_flops(plan.way_for(typical), typical, min(report.trained_tokens / tokens, 1)) / typical
            )
        epochs = args.max_steps / report.steps_per_epoch if args.max_steps > 0 else args.num_train_epochs
        flops, tflops = per_token * tokens * epochs, tflops or TFLOPS[self.device_type]
        return {
            "flops": round(flops),
            "hours": flops / (tflops * 1e12 * 3600 * self.method.processes),
            "tflops": tflops,
        }


def _stage(chosen: Row) -> int:
    if zero := chosen.get("deepspeed"):
        zero = zero if isinstance(zero, dict) else json.loads(Path(zero).read_bytes())
        return zero.get("zero_optimization", {}).get("stage", 0)
    return 3 if chosen.get("fsdp") else 0


def forecast(options: Options, prepared: Prepared, tokenizer: Tokenizer) -> Row:
    made = Forecast(options, prepared, tokenizer)
    return made.memory() | made.work(options.command.tflops)


def forecast_lines(found: Row) -> list[str]:
    names = ("weights", "gradients", "optimizer", "activations", "runtime")
    device = "a GPU" if found["device"] == "cuda" else "a CPU (--bf16 true asks about a GPU)"
    lines = [
        f"Memory, predicted for {device}: {'fits' if found['fits'] else 'does not fit'}, with "
        f"{in_units(found['peak_bytes'])} of {in_units(found['limit_bytes'])}",
        "  " + ", ".join(f"{name} {in_units(found[f'{name}_bytes'])}" for name in names),
        f"  Passes of up to {found['tokens_per_pass']:,} tokens, {found['recomputing']}",
        *(f"  Would fit: {change}" for change in found["would_fit"]),
    ]
    if found["lacks_images"]:
        lines.append("  That lacks what the vision tower computes, which `train` measures before step 1.")
    if found["flops"]:
        lines.append("  Work: {flops:.2g} FLOPs, or {hours:.2g} hours at {tflops:g} TFLOP/s a process".format(**found))
    return lines

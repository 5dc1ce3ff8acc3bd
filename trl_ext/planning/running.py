"""Run a plan: train, save, and say whether it worked."""

from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np
import torch
import yaml
from accelerate.utils import patch_environment
from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from torch import nn
from transformers import PrinterCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from trl import get_peft_config, get_quantization_config

from trl_ext.core import Hardware, from_every_rank, group_kept_alive
from trl_ext.errors import usage_errors, warn
from trl_ext.load import is_local
from trl_ext.model import half_precision_weights
from trl_ext.planning.closing import log_test_loss, measured_drift, show_verdict
from trl_ext.planning.examining import Examiner
from trl_ext.planning.launch import launch_options, train_in_other_processes
from trl_ext.planning.options import DEFAULTS, Options, Request
from trl_ext.planning.planner import Purpose, make_plan
from trl_ext.planning.plans import Plan
from trl_ext.planning.progress import Progress
from trl_ext.report import BRACKETS, Report, fact_lines, headline, printable, sample_title, shortened, visible_runs
from trl_ext.runs import ModelSource, Owner, Run, checkpoint_to_resume, locked
from trl_ext.training import NeedsAWholeModel, PlannedTrainer, SaveCheck, overridden, planned_steps

_SAMPLED_TOKENS, _SAMPLED_ROWS = 4096, (4, 64)


def train_request(request: Request, planned: Plan | None = None) -> Run:
    """Train here, or in a process for each GPU. That is decided before anything touches a device."""
    options = launch_options(request.values, torch.cuda.device_count())
    return train_here(request, planned) if options is None else train_in_other_processes(request, options)


def train_here(request: Request, planned: Plan | None = None) -> Run:
    """`planned` is a plan of this request that the user has made already."""
    if planned:  # the trainer changes its config and its tokenizer, and the user may run the plan again
        options = Options(request, for_training=True)
        plan = replace(planned, options=options, source=ModelSource(options.run.name, options.config))
    else:
        plan = make_plan(request, Purpose.TRAIN)
    run = Run(plan.config.output_dir)
    # accelerate would set this variable for good, and a script's next run would be sharded too.
    sharding = {"ACCELERATE_USE_FSDP": "true"} if plan.config.fsdp and not plan.config.fsdp_config.get("xla") else {}
    with group_kept_alive(), locked(run.folder, plan.source.run.base), patch_environment(**sharding):
        if plan.failures:
            owner = Owner()  # on every rank
            if plan.config.should_save and getattr(plan.failures[0], "report", None):  # the guard's verdict
                owner.write_reports(run, plan.reports)
            raise plan.failures[0]
        anew = _train_unless_planned_anew(plan, run)
        clear_device_cache(garbage_collection=True)  # the caller may load the model again, to evaluate it
    return train_here(anew) if anew else run


def _train_unless_planned_anew(plan: Plan, run: Run) -> Request | None:
    """Return the request to plan in this one's place, if the loaded model shows that a choice was wrong."""
    try:
        training = _Training(plan, run)
    except NeedsAWholeModel:
        if "fsdp" in plan.options.given or not plan.config.fsdp:
            raise
        warn("The adapter must train rows of the embedding, which sharding rules out. Planning again without it.")
        return replace(
            plan.options.request, given=plan.options.request.given | {"fsdp": False}, choices=(), chooses=True
        )
    if plan.anew and not training.checkpoint:
        return plan.anew
    training.go()
    return None


class _Training(TrainerCallback):
    """Drives the trainer of one run, whose callback it is too. Every rank must make each call."""

    def __init__(self, plan: Plan, run: Run) -> None:
        self.plan, self.run, self.config = plan, run, plan.config
        self.is_held_out = "eval" in plan.rows
        counts_tokens = "include_num_input_tokens_seen" not in plan.options.changed
        if counts_tokens:  # with this, transformers logs tokens per second
            self.config.include_num_input_tokens_seen = "non_padding"
        if "logging_nan_inf_filter" not in plan.options.given:  # it waits for the device, and we log a NaN anyway
            self.config.logging_nan_inf_filter = False
        with usage_errors():
            self.checkpoint = checkpoint_to_resume(self.config)
            self.trainer = PlannedTrainer(
                plan.source,
                plan.done,
                plan.replay,
                plan.task,
                args=self.config,
                train_dataset=plan.rows["train"],
                eval_dataset=plan.rows.get("eval"),
                callbacks=[SaveCheck(will_save=True)],
                peft_config=get_peft_config(plan.options.model),
                quantization_config=get_quantization_config(plan.options.model),
            )
        self.trainer.counts_tokens_once = counts_tokens
        self.recipe = plan.options.recipe(self.config.learning_rate)  # which the trainer has chosen by now
        if self.config.resume_from_checkpoint is None and (unfinished := from_every_rank(self._unfinished())[0]):
            self.checkpoint = Run(unfinished)

    def go(self) -> None:
        trainer, say, progress = self.trainer, self.trainer.accelerator.print, Progress()
        for stock in (PrinterCallback, DEFAULT_PROGRESS_CALLBACK):
            trainer.remove_callback(stock)
        for callback in (self, progress):
            trainer.add_callback(callback)
        say(*map(printable, self._setup_lines()), sep="\n")
        for report in trainer.data_reports.values():
            say(headline(report), *(f"  {label}: {value}" for label, value in fact_lines(report)), sep="\n")
        if first := _first_example(trainer.data_reports["train"]):
            say(first)
        if self.config.resume_from_checkpoint is None and self.checkpoint:
            say(f"Resuming the unfinished run from {self.checkpoint}. --resume_from_checkpoint false would start anew.")
        with trainer.signals.catching():
            try:
                self._train_and_save()
            finally:
                progress.close()
            if number := trainer.signals.on_any_rank():
                trainer.signals.stop(number, f"after the model was saved in {self.run}. The same command finishes it.")
        self._close()

    def _unfinished(self) -> str | None:
        """Return where to resume the folder's run from, if it is unfinished and the same as this one."""
        run, trainer = self.run, self.trainer
        with suppress(ValueError, yaml.YAMLError):
            if not (run.is_unfinished and run.recipe and (run.is_complete or run.checkpoints)):
                return None
            is_saved = run.is_complete and not Hardware.of(trainer.accelerator).is_sharded
            checkpoint = run if is_saved else run.last_checkpoint()
            changes = trainer.differences_from(checkpoint, self.recipe, DEFAULTS)
            if not (is_saved or checkpoint.has_optimizer_state):
                changes.append("none of its checkpoints has the optimizer's state")
            if not changes:
                return checkpoint.name
            warn(f"The unfinished run in {run} is not resumed, as {'; '.join(changes)}.")
        return None

    def _train_and_save(self) -> None:
        trainer, checkpoint = self.trainer, self.checkpoint
        if checkpoint and checkpoint.name == self.run.name and self.run.is_unfinished:
            trainer.take_up(self.run)
            return
        trainer.train(checkpoint.name if checkpoint else None)
        with overridden(self.config, push_to_hub=False):  # a failed upload must find the run marked as saved
            trainer.save_model(self.run.name)
        trainer.save_state()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if self.config.should_save:  # now, so that the same command can tell an unfinished run for its own
            self.run.write_recipe(self.recipe)
            self.run.mark_as_unfinished(True)
        state.compute_steps(args, state.max_steps)  # transformers would log and save as the checkpoint's run did
        if state.global_step == 0:  # a checkpoint keeps the log for a run that resumes
            self._log_loss()
            Examiner(self.trainer, self.plan).before()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Leave the last evaluation until the model is saved: one that fails must not cost the run."""
        picks_the_best = args.load_best_model_at_end or args.save_strategy == "best" or args.metric_for_best_model
        if state.global_step >= state.max_steps and not picks_the_best:
            control.should_evaluate = False

    on_epoch_end = on_step_end

    def _log_loss(self) -> None:
        """Score the held-out rows, or else a sample of the training rows."""
        trainer, examples = self.trainer, self.trainer.train_dataset
        if self.is_held_out:
            losses = trainer.losses_on(trainer.get_eval_dataloader(), "eval")
        elif isinstance(examples, Dataset):
            count = _SAMPLED_TOKENS * len(examples) // max(trainer.data_reports["train"].tokens, 1)
            chosen = np.random.default_rng(0).permutation(len(examples))[: np.clip(count, *_SAMPLED_ROWS)]
            sample = examples.select(chosen, keep_in_memory=True)
            # The user asked for no evaluation, so only a training batch is known to fit.
            size = min(self.config.per_device_eval_batch_size, self.config.per_device_train_batch_size)
            with overridden(self.config, per_device_eval_batch_size=size):
                losses = trainer.losses_on(trainer.get_test_dataloader(sample), "sample")
        else:
            return
        trainer.state.log_history.append(losses | {"step": trainer.state.global_step})

    def _close(self) -> None:
        """Do all that comes after the model is saved. A run that is stopped here does it again."""
        trainer, name = self.trainer, self.plan.options.data.name
        # A file's path is no dataset id, and the Hub rejects a model card that gives it as one.
        dataset_id = name if name and not is_local(name) else None
        trainer.create_model_card(model_name=self.run.folder.resolve().name, dataset_name=dataset_id)
        if self.config.push_to_hub:
            trainer.push_to_hub(dataset_name=dataset_id)
        key, step = "eval_loss" if self.is_held_out else "sample_loss", trainer.kept_step or trainer.state.global_step
        if not any(key in entry and entry["step"] == step for entry in trainer.state.log_history):
            if self.is_held_out:
                trainer.evaluate()
            else:
                self._log_loss()
        log_test_loss(trainer, self.plan)
        findings, drift = Examiner(trainer, self.plan).after(), measured_drift(trainer, self.run)
        if trainer.is_world_process_zero():
            self.run.write_trainer_state(asdict(trainer.state))
            show_verdict(trainer, self.plan, self.run, findings, drift, self._setup_lines())
        if self.config.should_save:
            self.run.mark_as_unfinished(False)
        from_every_rank(None)  # so that no rank returns a run that the first is still writing

    def _setup_lines(self) -> list[str]:
        args, model, mixed = self.config, self.trainer.model, self.trainer.accelerator.mixed_precision
        weights = "quantized" if getattr(model, "is_quantized", False) else str(model.dtype).removeprefix("torch.")
        precision = f"{weights} weights"
        if args.upcast_trainable_weights and any(weight.requires_grad for weight in half_precision_weights(model)):
            precision += ", of which the trained ones become float32"
        if mixed != "no":
            precision += f", {mixed} mixed precision"
        size, accumulated = args.per_device_train_batch_size, args.gradient_accumulation_steps
        steps = planned_steps(args, self.trainer.data_reports["train"])
        return [
            *self.plan.lines(),
            _method_line(model, args.device.type),
            f"  Precision: {precision}",
            f"  Global batch: {size * accumulated * args.world_size} ({size} per device x {accumulated} gradient "
            f"accumulation steps x {args.world_size} processes)",
            f"  Steps: {steps:,}, at a learning rate of {args.learning_rate:g}",
        ]


def _first_example(report: Report) -> str | None:
    """Show an ordinary row's example, if there is one, as `check` does."""
    samples = sorted(report.samples, key=lambda sample: bool(sample.remark))
    if not samples:
        return None
    runs = visible_runs(shortened(samples[0]), whole=False)
    text = "".join(BRACKETS[kind][0] + run + BRACKETS[kind][1] for run, kind in runs)
    return f"An example, with what is ⟦trained⟧, from {sample_title(samples[0])}:\n{text.rstrip()}"


def _method_line(model: nn.Module, device: str) -> str:
    if adapter := getattr(model, "active_peft_config", None):
        method = f"LoRA of rank {adapter.r}" if hasattr(adapter, "r") else "An adapter"
        trainable, total = model.get_nb_trainable_parameters()
    else:
        method = "Full fine-tuning"
        sizes = [(getattr(weight, "ds_numel", weight.numel()), weight.requires_grad) for weight in model.parameters()]
        trainable, total = sum(size for size, is_trained in sizes if is_trained), sum(size for size, _ in sizes)
    return f"{method} on {device}: {trainable:,} of {total:,} parameters are trainable"

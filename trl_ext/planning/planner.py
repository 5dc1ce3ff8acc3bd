"""Make a plan. The data is read once and prepared once, and each choice is made as soon as its facts are known."""

import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

from datasets import Dataset, IterableDataset

from trl_ext.answering import Survey
from trl_ext.core import (
    ProcessingClass,
    Settings,
    chat_template_of,
    configured_tokenizer,
    context_length,
    failing_together,
    however_long,
    is_distributed,
    tokenizer_of,
)
from trl_ext.errors import DataError, DataWarning, ModelError, UsageError, usage_errors, warn
from trl_ext.load import Seen, first_rows, load_splits, origin_of, require_columns_settled, training_and_held_out
from trl_ext.memory import distinct_share
from trl_ext.metrics import Metric
from trl_ext.model import require_whole_stops
from trl_ext.planning import choices
from trl_ext.planning.judging import metric_choices
from trl_ext.planning.options import Choice, Options, Request
from trl_ext.planning.plans import Plan
from trl_ext.planning.templates import template_suggestion
from trl_ext.prepare import Prepared, steps_per_epoch
from trl_ext.replay import ReplayPlan, replay_obstacle, some_answers
from trl_ext.report import Report
from trl_ext.runs import HeldOut, ModelSource, checkpoint_to_resume, configured_checkpoint
from trl_ext.training import DataMode, TrainingData, choose_data_mode, stream_in


class Purpose(Enum):
    CHECK = auto()  # it reads only the images' headers, and a stream of local files to its end
    KEEP = auto()  # for the user to look at, save or train later. It has no `failures`.
    TRAIN = auto()  # its config starts the hardware


def make_plan(request: Request, purpose: Purpose, show_rows: Sequence[int] | None = None) -> Plan:
    """Raise `UsageError` for wrong options. A fault of the data is raised too, or goes into the plan's `failures`."""
    planner = _Planner(request, purpose, show_rows)
    plan = planner.plan
    with warnings.catch_warnings():
        if purpose is Purpose.CHECK:  # the reports say it all
            warnings.simplefilter("ignore", DataWarning)
        try:
            planner.read()
            planner.prepare()
        except DataError as error:
            planner.fail("train", error)
    if plan.failures and purpose is Purpose.KEEP:
        raise plan.failures[0]
    planner.finish()
    config = plan.source.config_if_any
    for notice in plan.options.notices(config and context_length(config)):
        warn(notice)
    return plan


class _Planner:
    def __init__(self, request: Request, purpose: Purpose, show_rows: Sequence[int] | None) -> None:
        self.request, self.purpose, self.show_rows = request, purpose, show_rows
        if request.chooses:
            self._choose(choices.from_the_names(request))
        options = self._options()
        if inherited := list(choices.from_the_folder(options)):
            self._choose(inherited)
            options = self._options()
        if not options.data.names_data:
            raise UsageError("Name the data with --dataset_name, or list `datasets` in the file given as --config.")
        if purpose is Purpose.TRAIN:
            with usage_errors(), failing_together():
                checkpoint_to_resume(options.config)
        self.plan = Plan(options, ModelSource(options.run.name, options.config))
        if inherited and options.config.resume_from_checkpoint is None:
            self.plan.anew = replace(request, given=request.given | {"resume_from_checkpoint": "false"})

    def _options(self) -> Options:
        return Options(self.request, for_training=self.purpose is Purpose.TRAIN)

    def _choose(self, made: Iterable[Choice]) -> None:
        """An option keeps the first value that it is given."""
        request = self.request
        self.request = replace(request, choices=request.choices + choices.left_open(made, request.values))

    def read(self) -> None:
        plan, config, chooses = self.plan, self.plan.config, self.request.chooses
        needs_eval = config.eval_strategy != "no"
        spec = replace(plan.options.data, needs_eval=needs_eval and not chooses, takes_eval=chooses)
        with usage_errors(), failing_together(), however_long():
            seen = HeldOut.seen_by(plan.source.run)
            plan.rows = load_splits(spec, Settings.from_args(config), seen=seen)
            if chooses:
                self._choose(choices.from_the_rows(plan.options, plan.rows, seen))
            if "eval" not in plan.rows and (fraction := self.request.values.get("eval_fraction")):
                config.eval_fraction = fraction
                config.hold_out_by = self.request.values.get("hold_out_by", config.hold_out_by)
                parts = training_and_held_out(plan.rows["train"], Settings.from_args(config), seen=seen)
                plan.rows = {
                    name: rows for name, rows in zip(("train", "eval"), parts, strict=True) if rows is not None
                }
            if not config.legacy_hold_out:
                self._leave_out_trained_rows(seen, Settings.from_args(config))
        if needs_eval and "eval" not in plan.rows:
            raise UsageError(
                "eval_strategy is set, and the data has no rows to evaluate on. Set eval_fraction or eval_dataset_name."
            )
        if isinstance(plan.rows["train"], IterableDataset) and config.max_steps <= 0:
            raise UsageError("A stream has no known length, so it needs max_steps. Set it, or turn streaming off.")

    def _leave_out_trained_rows(self, seen: Seen, settings: Settings) -> None:
        plan = self.plan
        for name, rows in list(plan.rows.items()):
            if name != "train" and isinstance(rows, Dataset):
                seen.warn_if_unsure(rows, settings)
                plan.rows[name], count = seen.after(plan.rows["train"], settings).leave_out(rows, settings)
                if count == len(rows):
                    plan.trained_splits.add(name)
                    warn(f"All {count:,} {name} rows are trained too, so their loss flatters the model.")
                elif count:
                    warn(f"{count:,} of the {len(rows):,} {name} rows are trained too, and are left out of evaluation.")
            elif name != "train" and seen and seen.leave_out(first_rows(rows, settings), settings)[1]:
                plan.trained_splits.add(name)
                warn(f"{seen.name} was trained on rows of the {name} stream. To leave them out, turn streaming off.")

    def prepare(self) -> None:
        """Prepare each split with the trainer's own part, so that the two can't disagree."""
        plan, config, source = self.plan, self.plan.config, self.plan.source
        absent = "" if source.run.folder.exists() else ", which is no folder here"
        with usage_errors(f"Can't load the tokenizer of {source.run}{absent}: "):
            mode = choose_data_mode(config, plan.rows["train"], None, source)
            plan.tokenizer = configured_tokenizer(mode.processor or source.processing_class, config)
        if mode.skips_preparation:
            if self.request.chooses or self.purpose is not Purpose.TRAIN:
                raise UsageError(
                    "With skip_prepare_dataset, or a processor that only TRL's collator supports, there is no "
                    "preparation to check, store or choose from. Train with --model_name_or_path and --dataset_name."
                )
            return
        if self.request.chooses:
            mode = self._settle_rendering(mode, plan.tokenizer)
        is_check = self.purpose is Purpose.CHECK
        how = {"keeps_columns": not config.remove_unused_columns, "decodes": not is_check}
        with usage_errors():
            rows = (plan.rows["train"], plan.rows.get("eval"))
            data = TrainingData(rows, config, mode, source, plan.reports, done=plan.done)
            for name, split in plan.rows.items():
                try:
                    data.prepare(split, name, plan.tokenizer, None, show_rows=self.show_rows, **how)
                    self._check(name, data.splits[name])
                    plan.splits[name] = data.splits[name]
                except (DataError, ModelError) as error:
                    self.fail(name, error, data.settings)
        if not plan.failures:
            self._settle_task(data.settings)
            self._settle_replay(plan.tokenizer, data.settings)

    def _settle_task(self, settings: Settings) -> None:
        plan, survey = self.plan, Survey(self.plan.splits["train"])
        plan.task = survey.task(Metric.of(plan.config.metric).kind, plan.source.run.task)
        if not (plan.task and self.request.chooses) or settings.on_bad_answers == "keep":
            return
        with suppress(DataError):  # a damaged checkpoint isn't resumed
            if (resumed := choices.likely_resumed(plan.options)) and "task" not in resumed.state:
                return  # an earlier release has begun to train these answers
        survey.require_one_form(plan.task, [split for name, split in plan.splits.items() if name != "train"])

    def _settle_replay(self, tokenizer: ProcessingClass, settings: Settings) -> None:
        """A run without replay needs its plan too, to measure drift."""
        plan, config, training = self.plan, self.plan.config, self.plan.splits["train"]
        is_open = self.request.chooses and "replay_fraction" not in self.request.values
        is_base = not chat_template_of(plan.source.processing_class)
        plan.replay = ReplayPlan.of(tokenizer, settings, plan.rows["train"], is_base=is_base)
        if not (is_open or config.replay_fraction):
            return
        obstacle = replay_obstacle(config, plan.options.hardware)
        if obstacle and config.replay_fraction:
            raise UsageError(f"Replay doesn't work with {obstacle}. Set replay_fraction=0.")
        splits = plan.rows.values()
        plan.replay = plan.replay.with_earlier_rows(plan.source.run, splits, training, tokenizer, settings, config)
        if is_open:
            answers = some_answers(plan.rows["train"], tokenizer, settings)
            self._choose([choices.from_the_answers(obstacle, answers, plan.replay.earlier.answers)])
            config.replay_fraction = self.request.values["replay_fraction"]

    def _settle_rendering(self, mode: DataMode, tokenizer: ProcessingClass) -> DataMode:
        """Ask whether a `text` has its label beside it, and choose how the chat template is applied."""
        rows, config = self.plan.rows["train"], self.plan.config
        if mode.settings.dataset_text_field in mode.first_row:
            require_columns_settled(rows, mode.settings, bool, doubts_text=True)
        self._choose(choices.from_the_prompts(rows, mode.settings, tokenizer))
        config.prompt_as_chat = self.request.values.get("prompt_as_chat", config.prompt_as_chat)
        settings = replace(mode.settings, prompt_as_chat=config.prompt_as_chat)
        if "chat_template_kwargs" not in self.request.values:
            self._choose(choices.from_the_template(rows, settings, tokenizer))
            off = self.request.values.get("chat_template_kwargs", settings.chat_template_kwargs)
            settings, config.chat_template_kwargs = replace(settings, chat_template_kwargs=off), off
        return mode._replace(settings=settings)

    def _check(self, name: str, prepared: Prepared) -> None:
        plan, stream = self.plan, stream_in(prepared.dataset)
        if stream and self.purpose is Purpose.CHECK and origin_of(plan.rows[name]).files:
            deque(stream.tables(), maxlen=0)
        if name == "train" and not configured_checkpoint(plan.config):
            require_whole_stops(tokenizer_of(plan.tokenizer), prepared.report.stop_tokens)

    def fail(self, name: str, error: DataError | ModelError, settings: Settings | None = None) -> None:
        plan = self.plan
        so_far = plan.reports.get(name, Report(split=name))
        plan.reports[name] = getattr(error, "report", None) or replace(so_far, failure=str(error))
        if settings and error.template_rows is not None and not (plan.failures or is_distributed()):
            error.add_note(template_suggestion(plan.tokenizer, plan.rows[name], settings, error.template_rows))
        plan.failures.append(error)

    def finish(self) -> None:
        plan, training = self.plan, self.plan.splits.get("train")
        options = plan.options
        if chooses := self.request.chooses and training:
            self._choose(choices.from_the_experts(options, plan.source.config_if_any))
            plan.config.router_aux_loss_coef = self.request.values.get("router_aux_loss_coef")
            options.model.lora_dropout = self.request.values.get("lora_dropout", options.model.lora_dropout)
            strategy = self.request.values.get("eval_strategy", "no") if "eval" in plan.rows else "no"
            self._choose(
                choices.from_the_examples(
                    options,
                    plan.forecast(),
                    is_prepared_folder=bool(origin_of(plan.rows["train"]).prepared),
                    eval_strategy=None if strategy == "no" else strategy,
                )
            )
            self.request = replace(self.request, chooses=False)
        if self.request is not options.request:
            options = self._options()
        plan.settle(options)
        if training and isinstance(training.dataset, Dataset):
            training.report.steps_per_epoch = steps_per_epoch(training, plan.config, options.processes)
            if self.purpose is Purpose.CHECK:
                saved = 1 - distinct_share(training, plan.config)
                note = f"Prefix sharing saves {saved:.0%} of an optimizer step's tokens, besides any padding."
                training.report.notes = [note, *training.report.notes]
        if chooses and not plan.failures and (made := list(metric_choices(plan))):
            self._choose(made)
            plan.settle(self._options())

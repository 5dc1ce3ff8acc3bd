"""`trl-ext train`."""

import math
import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path

import yaml
from transformers import (
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.integrations import get_available_reporting_integrations
from trl import get_peft_config, get_quantization_config

from trl_ext.cli.choices import Choice, choice_lines, options_with_choices
from trl_ext.cli.inputs import loading_options, splits_of
from trl_ext.cli.launch import Launched, launch_if_needed
from trl_ext.cli.notices import notices
from trl_ext.cli.options import Options
from trl_ext.cli.outcome import Outcome
from trl_ext.cli.progress import Progress
from trl_ext.cli.status import PASSED, UsageError, usage_errors
from trl_ext.cli.templates import template_suggestion
from trl_ext.config import without_secrets
from trl_ext.core import (
    FIRST_DEFAULTS,
    Row,
    failing_together,
    from_every_rank,
    group_kept_alive,
    is_distributed,
    write_text,
)
from trl_ext.errors import DataError, ModelError, warn
from trl_ext.evaluation import run_page
from trl_ext.load import is_local
from trl_ext.model import RECIPE_FILE, TRAINER_STATE_FILE, base_of, half_precision_weights
from trl_ext.report import facts, headline, printable
from trl_ext.train import SaveCheck, SFTTrainer, last_complete_checkpoint, locked

_NOT_REPEATED = ("resume_from_checkpoint", "local_rank")
PAGE_FILE = "_report.html"  # it quotes rows, and `push_to_hub` leaves out what starts with an underscore


def run(arguments: list[str]) -> int:
    try:
        options, choices = options_with_choices("train", arguments, partial(launch_if_needed, arguments))
    except Launched as launched:
        return launched.status
    with group_kept_alive(), locked(Path(options.config.output_dir), base_of(options.model.model_name_or_path)):
        try:
            _train(options, choices)
        except (DataError, ModelError) as error:
            if not is_distributed() and (suggestion := template_suggestion(options, str(error))):
                error.add_note(suggestion)
            raise
    return PASSED


class _SaveBeforeTheLastEvaluation(TrainerCallback):
    """Leaves the last evaluation to the command, which saves first: one that fails must not cost the run."""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        picks_the_best = args.load_best_model_at_end or args.save_strategy == "best" or args.metric_for_best_model
        if state.global_step >= state.max_steps and not picks_the_best:
            control.should_evaluate = False

    on_epoch_end = on_step_end


class _WriteRecipe(TrainerCallback):
    """Writes the run's options as it starts, so that the same command can tell an unfinished run for its own."""

    def __init__(self, recipe: Row) -> None:
        self.recipe = recipe

    def on_train_begin(self, args: TrainingArguments, *_: object, **__: object) -> None:
        if args.should_save:
            write_text(Path(args.output_dir, RECIPE_FILE), yaml.safe_dump(self.recipe, allow_unicode=True))


def _recipe(options: Options) -> Row:
    chosen = {name: value for name, value in without_secrets(options.chosen).items() if name not in _NOT_REPEATED}
    if "model_init_kwargs" in chosen:  # as a flag it is text, which the config has parsed
        chosen["model_init_kwargs"] = without_secrets(options.config.model_init_kwargs or {})
    return chosen | {name: options.config.to_dict()[name] for name in FIRST_DEFAULTS}  # unnamed, they'd be the old ones


def _unfinished(folder: Path, recipe: Row, trainer: SFTTrainer) -> str | None:
    """Return the last checkpoint of an unfinished run in the folder with these options, this base and this data."""
    if (folder / TRAINER_STATE_FILE).exists() or not (folder / RECIPE_FILE).is_file():
        return None
    with suppress(ValueError, yaml.YAMLError):
        if yaml.safe_load((folder / RECIPE_FILE).read_bytes()) == yaml.safe_load(yaml.safe_dump(recipe)):
            checkpoint = last_complete_checkpoint(str(folder))
            return checkpoint if trainer.has_the_base_and_data_of(checkpoint) else None
    return None


def _train(options: Options, choices: list[Choice]) -> None:
    config, model, folder = options.config, options.model, options.config.output_dir
    with usage_errors(), failing_together():
        checkpoint = _checkpoint(config.resume_from_checkpoint, folder)
        _require_reporters(config.report_to)
    for notice in notices(options):
        warn(notice)
    splits, repeated = splits_of(options), _recipe(options)
    config.model_init_kwargs = loading_options(options)
    if "include_num_input_tokens_seen" not in options.chosen:
        # With this, transformers logs tokens per second. In a pack it would take a stop token for padding.
        config.include_num_input_tokens_seen = "all" if config.packing else "non_padding"
    with usage_errors():
        trainer = SFTTrainer(
            model.model_name_or_path,
            config,
            train_dataset=splits["train"],
            eval_dataset=splits.get("eval"),
            callbacks=[SaveCheck(will_save=True), _WriteRecipe(repeated), _SaveBeforeTheLastEvaluation()],
            peft_config=get_peft_config(model),
            quantization_config=get_quantization_config(model),
        )
    repeated["learning_rate"] = float(config.learning_rate)  # which is settled now
    say, outcome, progress = trainer.accelerator.print, Outcome(trainer, splits), Progress()
    for stock in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(stock)
    for callback in (outcome, progress):
        trainer.add_callback(callback)
    say(*map(printable, choice_lines(choices)), *_what_will_run(trainer), sep="\n")
    for report in trainer.data_reports.values():
        say(headline(report), *(f"  {label}: {value}" for label, value in facts(report)), sep="\n")

    if config.resume_from_checkpoint is None and (
        checkpoint := from_every_rank(_unfinished(Path(folder), repeated, trainer))[0]
    ):
        say(f"Resuming the unfinished run from {checkpoint}. --resume_from_checkpoint false would start anew.")
    try:
        trainer.train(checkpoint)
    finally:
        progress.close()
    trainer.save_model(folder)
    trainer.save_state()
    # A file's path is no dataset id, and the Hub rejects a model card that gives it as one.
    dataset_id = (
        None
        if not options.script.dataset_name or is_local(options.script.dataset_name)
        else options.script.dataset_name
    )
    trainer.create_model_card(model_name=Path(folder).resolve().name, dataset_name=dataset_id)
    if config.push_to_hub:
        trainer.push_to_hub(dataset_name=dataset_id)
    outcome.note_after()
    trainer.save_state()
    if trainer.is_world_process_zero():
        _show(outcome, trainer, [*choice_lines(choices), *_what_will_run(trainer)])
    trainer.end()


def _show(outcome: Outcome, trainer: SFTTrainer, setup: list[str]) -> None:
    folder, verdict = trainer.args.output_dir, list(outcome.verdict())
    print("", *verdict, sep="\n", flush=True)
    answers = outcome.answers()
    lines = list(outcome.answer_lines(answers))
    page = run_page(verdict + lines[:1], trainer.state.log_history, answers, setup, trainer.data_reports.values())
    write_text(Path(folder, PAGE_FILE), page)
    print(*lines, "", sep="\n")
    print(printable(f"Saved the model in {folder}. {Path(folder, PAGE_FILE)} has the curves and the answers. Next:"))
    for command in ("chat", "evaluate", "export"):
        print(" ", printable(shlex.join(["trl-ext", command, folder])))


def _what_will_run(trainer: SFTTrainer) -> list[str]:
    args, model = trainer.args, trainer.model
    adapter = getattr(model, "active_peft_config", None)
    method = (
        f"LoRA of rank {adapter.r}"
        if adapter and hasattr(adapter, "r")
        else "An adapter"
        if adapter
        else "Full fine-tuning"
    )
    sizes = [(getattr(weight, "ds_numel", weight.numel()), weight.requires_grad) for weight in model.parameters()]
    trainable, total = (
        model.get_nb_trainable_parameters()
        if adapter
        else (sum(n for n, trains in sizes if trains), sum(n for n, _ in sizes))
    )
    weights = "quantized" if getattr(model, "is_quantized", False) else str(model.dtype).removeprefix("torch.")
    if args.upcast_trainable_weights and any(weight.requires_grad for weight in half_precision_weights(model)):
        weights += " weights, of which the trained ones become float32"
    else:
        weights += " weights"
    mixed = trainer.accelerator.mixed_precision
    factors = (args.per_device_train_batch_size, args.gradient_accumulation_steps, args.world_size)
    steps = (
        args.max_steps
        if args.max_steps > 0
        else math.ceil(args.num_train_epochs * (trainer.data_reports["train"].steps_per_epoch or 0))
    )
    return [
        f"{method} on {args.device.type}: {trainable:,} of {total:,} parameters are trainable",
        f"  Precision: {weights}" + ("" if mixed == "no" else f", {mixed} mixed precision"),
        f"  Global batch: {math.prod(factors)} ({{}} a device x {{}} accumulated x {{}} processes)".format(*factors),
        f"  Steps: {steps:,}, at a learning rate of {args.learning_rate:g}",
    ]


def _require_reporters(names: list[str]) -> None:
    if absent := sorted(set(names) - set(get_available_reporting_integrations())):
        raise UsageError(
            f"report_to names {absent[0]!r}, which is not installed. Install it, or set report_to to none."
        )


def _checkpoint(option: str | bool | None, output_dir: str) -> str | None:
    if not option or str(option).lower() == "false":
        return None
    if str(option).lower() == "true":
        return last_complete_checkpoint(output_dir)
    if not Path(str(option), TRAINER_STATE_FILE).is_file():
        raise UsageError(
            f"resume_from_checkpoint: {option} has no {TRAINER_STATE_FILE}. Name a complete checkpoint, or give true."
        )
    return str(option)

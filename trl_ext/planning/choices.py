"""Choose what the two-argument form leaves open, from the data and the model."""

import json
import math
import re
import shlex
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
import yaml
from datasets import Dataset
from transformers import PreTrainedConfig
from trl import get_peft_config

from trl_ext import legacy
from trl_ext.core import (
    AnyDataset,
    ProcessingClass,
    Row,
    Settings,
    chat_template_of,
    column_names,
    cpu_has_bfloat16,
    in_units,
)
from trl_ext.errors import DataError, UsageError
from trl_ext.load import NothingToHoldOut, Seen, origin_of, readable_rows, rows_in, training_and_held_out
from trl_ext.memory import Forecast
from trl_ext.model import adapter_rate, hidden_size_of
from trl_ext.planning.options import Choice, Options, Request
from trl_ext.planning.sharding import sharding
from trl_ext.planning.templates import control_tokens_of
from trl_ext.prepare import Prepared
from trl_ext.render import Renderer
from trl_ext.replay import USUAL_FRACTION, habit_of
from trl_ext.runs import Run, configured_checkpoint
from trl_ext.training import can_load_checkpoints

_LEAST_ROWS_FOR_A_HOLD_OUT, _HELD_OUT_ROWS = 400, (40, 500)
_LEAST_STEPS, _MOST_EPOCHS = 80, 12
_SMALL_DATA_ROWS, _SMALL_DATA_DROPOUT = 400, 0.1
_SHORT_RUN_ROWS, _SHORT_RUN_RATE = 2000, 2  # fewer rows than that get a few hundred optimizer steps at most
_BATCH_ROWS, _MOST_TRAINED_TOKENS = (4, 64), 1 << 16
_ROWS_FOR_A_SHARED_ANSWER, _USUAL_SHARED_ANSWERS = 8, 16
_EVALUATIONS, _LOGS = 5, 40


def left_open(choices: Iterable[Choice], given: Iterable[str]) -> tuple[Choice, ...]:
    """Take out of the choices what the user has set."""
    taken = set(given)
    kept = (Choice({name: v for name, v in values.items() if name not in taken}, reason) for values, reason in choices)
    return tuple(choice for choice in kept if choice.values)


def choice_lines(choices: Iterable[Choice]) -> Iterator[str]:
    for number, (values, reason) in enumerate(choices):
        if not number:
            yield "Chosen for this model and data. Any option that you set overrides its choice."
        yield "  " + " ".join(f"--{name} {_as_a_flag(value)}" for name, value in values.items() if value is not None)
        yield f"      {reason}"


def _as_a_flag(value: object) -> str:
    return shlex.quote(json.dumps(value)) if isinstance(value, bool | dict) else str(value)


def from_the_names(request: Request) -> Iterator[Choice]:
    model, data = request.given["model_name_or_path"], request.given.get("dataset_name") or "data"
    stem = Path(data).name.partition(".")[0].strip("*?") or Path(data).resolve().parent.name
    folder = Path("outputs", re.sub(r"[^\w.-]+", "_", f"{Path(model).resolve().name}-{stem}"))
    yield Choice({"output_dir": str(folder)}, "named after the model and the data")
    if request.given.get("use_peft", True) and not Run.of_model(model).is_adapter:
        lora = {"use_peft": True, "lora_target_modules": "all-linear", "lora_r": 16, "lora_alpha": 32}
        yield Choice(lora, "LoRA on every linear layer needs the least memory and disk")


def likely_resumed(options: Options) -> Run | None:
    """Return the checkpoint that is named, or else that of the folder's unfinished run, which may be another run."""
    run = Run(options.config.output_dir)
    if options.config.resume_from_checkpoint is None and run.is_unfinished:
        return run if run.is_complete else run.checkpoint_to_resume()
    return configured_checkpoint(options.config)


def from_the_folder(options: Options) -> Iterator[Choice]:
    """A run that is resumed keeps its own choices, where another release or another CPU would choose otherwise."""
    run, last = Run(options.config.output_dir), likely_resumed(options)
    with suppress(DataError, yaml.YAMLError):  # a damaged checkpoint isn't resumed
        if last and last.identity.get("legacy_hold_out") and options.config.resume_from_checkpoint is None:
            yield Choice({"legacy_hold_out": True}, f"the unfinished run in {run} is from an earlier release")
        if not (last and options.request.chooses and (recipe := last.recipe)):
            return
        if last.identity.get("legacy_hold_out"):
            reason = f"as an earlier release chose for {last.home}; --resume_from_checkpoint false starts anew"
            yield Choice(legacy.choices_in(recipe), reason)
        if options.hardware.device_type == "cpu" and bool(recipe.get("bf16")) != cpu_has_bfloat16():
            yield Choice({"bf16": bool(recipe.get("bf16"))}, f"the precision in which {last.home} began")


def from_the_rows(options: Options, splits: dict[str, AnyDataset], seen: Seen) -> Iterator[Choice]:
    config, given, rows = options.config, options.given, splits["train"]
    strategy = "epoch" if config.save_strategy == "epoch" else "steps"
    is_wanted = config.eval_strategy != "no" or "eval_steps" in given or options.values.get("load_best_model_at_end")
    if "eval" in splits and config.hold_out_by == "shared_answer" and not is_wanted:
        return  # they are too few to choose a checkpoint, also for a run that takes them from the one it resumes
    if "eval" in splits:
        yield Choice({"eval_strategy": strategy}, "the held-out rows are scored during the run")
        return
    if "eval_fraction" in options.values or not isinstance(rows, Dataset) or origin_of(rows).prepared:
        return
    if len(rows) < _LEAST_ROWS_FOR_A_HOLD_OUT and not is_wanted:
        yield _hold_out_of_small_data(rows, Settings.from_args(config), seen)
        return
    count = min(_within(len(rows) // 20, _HELD_OUT_ROWS), math.ceil(len(rows) / 10))
    fraction = float(f"{count / len(rows):.2g}")
    if seen and not is_wanted:
        count = _untrained_in_the_draw(rows, replace(Settings.from_args(config), eval_fraction=fraction), seen)
        if 2 * count < _HELD_OUT_ROWS[0]:
            yield Choice({"eval_fraction": 0}, f"too few rows are new to {seen.name} for a hold-out")
            return
    values = {"eval_fraction": fraction, "eval_strategy": strategy}
    yield Choice(values, f"about {count} of {len(rows):,} rows are held out")


def _hold_out_of_small_data(rows: Dataset, settings: Settings, seen: Seen) -> Choice:
    """Each row may hold a fact of its own, so only another wording of a trained answer can be spared."""
    count = min(len(rows) // _ROWS_FOR_A_SHARED_ANSWER, max(_USUAL_SHARED_ANSWERS, len(rows) // 10))
    values: Row = {"eval_fraction": float(f"{count / len(rows):.3g}") if count else 0, "hold_out_by": "shared_answer"}
    if count and settings.hold_out_by in (None, "shared_answer") and not settings.legacy_hold_out:
        with suppress(DataError):
            count = len(training_and_held_out(rows, replace(settings, **values), seen=seen)[1] or ())
            reason = (
                f"{count} of {len(rows):,} rows are held out as a test, each with an answer that trained rows share"
            )
            return Choice(values, f"{reason}; --eval_fraction 0 trains all")
    return Choice(
        {"eval_fraction": 0},
        f"{len(rows):,} rows can't spare any for a hold-out, as too few answers have a second wording",
    )


def _untrained_in_the_draw(rows: Dataset, settings: Settings, seen: Seen) -> int:
    try:
        return len(training_and_held_out(rows, settings, seen=seen)[1] or ())
    except NothingToHoldOut:
        return 0


def from_the_prompts(rows: AnyDataset, settings: Settings, tokenizer: ProcessingClass) -> Iterator[Choice]:
    """A chat model is asked through its template, so a prompt that is bare text should be trained in it too."""
    names = column_names(rows)
    is_open = not (settings.response_template or settings.read_columns_by_name or origin_of(rows).prepared)
    if not (
        is_open and {"prompt", "completion"} <= {*names} and "input_ids" not in names and chat_template_of(tokenizer)
    ):
        return
    control_tokens, has_text = control_tokens_of(tokenizer), False
    for row in rows_in(rows, ["prompt"]):
        if isinstance(prompt := row.get("prompt"), str):
            has_text = True
            if any(token in prompt for token in control_tokens):
                yield Choice({"prompt_as_chat": False}, "the prompts hold the chat template's control tokens already")
                return
    if has_text:
        yield Choice({"prompt_as_chat": True}, "the model has a chat template, and will be asked through it")


def from_the_template(rows: AnyDataset, settings: Settings, tokenizer: ProcessingClass) -> Iterator[Choice]:
    """With thinking on, an answer without reasoning would train the template's empty block of thoughts."""
    if origin_of(rows).prepared or settings.response_template:
        return
    if off := Renderer(tokenizer, settings).thinking_switched_off(readable_rows(rows, settings)):
        reason = "answers without reasoning are trained with thinking off, so the model isn't taught to skip it"
        yield Choice({"chat_template_kwargs": off}, reason)


def from_the_answers(obstacle: str | None, answers: list[str], earlier_answers: list[str]) -> Choice:
    """A habit that a continued run's earlier answers have is one that the model has already."""
    if obstacle:
        return Choice({"replay_fraction": 0}, f"replay doesn't work with {obstacle}")
    if (habit := habit_of(answers)) and not habit.is_shared_by(earlier_answers):
        return Choice(
            {"replay_fraction": 0},
            f"nearly all answers {habit.description}, so the data is meant for every prompt; "
            f"--replay_fraction {USUAL_FRACTION} would keep the model as it was on unrelated prompts",
        )
    reason = "the data teaches no opening, ending or form for all answers, so it isn't meant for every prompt"
    if not answers:
        reason = "unrelated prompts keep their answers; the data has no answers as text to show a persona or a form"
    return Choice({"replay_fraction": USUAL_FRACTION}, reason)


def from_the_experts(options: Options, config: PreTrainedConfig | None) -> Iterator[Choice]:
    text = config and config.get_text_config()
    if not (hasattr(text, "output_router_logits") and (options.trains_lora or options.run.is_adapter)):
        return
    if getattr(text, "router_aux_loss_coef", None):
        reason = "an adapter changes the routing little, and the router's loss would rule out prefix sharing"
        yield Choice({"router_aux_loss_coef": 0.0}, reason)
    if not options.run.is_adapter:
        yield Choice({"lora_dropout": 0.0}, "PEFT has no dropout for experts")


def from_the_examples(
    options: Options, forecast: Forecast, *, is_prepared_folder: bool, eval_strategy: str | None
) -> Iterator[Choice]:
    """`eval_strategy` is None if the run doesn't evaluate."""
    if options.is_launched_in_float16 and not options.given & {"bf16", "fp16"}:
        yield Choice({"fp16": True}, "the mixed precision that accelerate's config sets")
    yield (precision := _precision(options, forecast))
    if options.trains_lora or options.run.is_adapter:
        yield from _adapter(options, forecast)
    else:
        yield Choice({"learning_rate": 2e-5}, "TRL's learning rate for full fine-tuning")
    if not is_prepared_folder:
        yield Choice({"packing": False}, "padding is skipped anyway, and single rows shuffle better than packs")
    steps = yield from _batch_and_epochs(options, forecast.prepared)
    schedule = {"lr_scheduler_type": "linear", "warmup_steps": steps // 20, "logging_steps": max(steps // _LOGS, 1)}
    yield Choice(schedule, "a warm-up of 5% of the optimizer steps, rounded down; the learning rate then falls to 0")
    is_sharded = options.hardware.is_sharded or "fsdp" in precision.values
    yield _checkpoints(
        options, steps, eval_strategy, can_load=can_load_checkpoints(options.config, is_sharded=is_sharded)
    )


def _precision(options: Options, forecast: Forecast) -> Choice:
    on_gpu = forecast.hardware.device_type != "cpu"
    lacks_bfloat16 = (
        on_gpu and torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    )
    asks_for_float16 = options.values.get("fp16", options.is_launched_in_float16 and "bf16" not in options.given)
    half = "float16" if lacks_bfloat16 or (on_gpu and asks_for_float16) else "bfloat16"
    room = f"an example of {forecast.workload.longest_sequence:,} tokens in {in_units(forecast.limit)}"
    is_open = not on_gpu and not options.given & {"bf16", "fp16", "dtype"}
    if is_open and options.values.get("bf16", cpu_has_bfloat16()):
        base = half if options.trains_lora or options.run.is_adapter else "float32"
        if options.run.record and options.run.record.dtype == "float32":  # rounding would undo part of that run
            base = "float32"
        if base == "float32" or forecast.fits_in(base):
            reason = "this CPU has instructions for bfloat16; the trained weights stay in float32"
            return Choice({"dtype": base, "bf16": True}, reason)
    if sharded := sharding(options, forecast, half, room):
        return sharded
    if not options.trains_lora:
        return Choice({"dtype": "float32"}, "trained weights keep small updates only in float32")
    if "dtype" in options.given or options.bits or forecast.hardware.zero_stage:
        return Choice({"dtype": half if on_gpu else "float32"}, "the precision in which this device computes")
    if not on_gpu and forecast.fits_in("float32"):
        return Choice({"dtype": "float32"}, f"a CPU needs AVX-512 BF16 to compute faster, and it fits with {room}")
    if forecast.fits_in(half):
        return Choice({"dtype": half}, f"the frozen base fits in half precision, with {room}")
    if find_spec("bitsandbytes") or "load_in_4bit" in options.given:
        return Choice({"dtype": half, "load_in_4bit": True}, f"QLoRA, as half precision doesn't fit with {room}")
    raise UsageError(f"The model doesn't fit in half precision with {room}. For QLoRA: pip install bitsandbytes")


def _adapter(options: Options, forecast: Forecast) -> Iterator[Choice]:
    config = forecast.shape.config
    examples = forecast.prepared.report.examples if forecast.workload.is_known else math.inf
    rate = adapter_rate(config, get_peft_config(options.model))
    reason = f"an adapter's learning rate at a hidden size of {hidden_size_of(config):,}"
    if examples < _SHORT_RUN_ROWS:
        rate *= _SHORT_RUN_RATE
        reason += f", doubled below {_SHORT_RUN_ROWS:,} examples"
    yield Choice({"learning_rate": rate}, reason)
    if options.run.is_adapter:
        return
    if examples < _SMALL_DATA_ROWS:
        yield Choice({"lora_dropout": _SMALL_DATA_DROPOUT}, "each example is seen many times")
    else:
        yield Choice({"lora_dropout": 0.0}, "each example is seen only once or twice")


def _batch_and_epochs(options: Options, prepared: Prepared) -> Generator[Choice, None, int]:
    """Return the number of optimizer steps."""
    args, given, report, processes = options.config, options.given, prepared.report, options.processes
    rows = len(prepared.dataset) if isinstance(prepared.dataset, Dataset) else report.examples
    if prepared.chats is not None:
        rows = int(prepared.chats.max()) + 1

    wanted = min(math.sqrt(rows) / 4, _MOST_TRAINED_TOKENS * rows / max(report.trained_tokens, 1))
    wanted = _within(2 ** round(math.log2(max(wanted, 1))), (1, _BATCH_ROWS[1]) if args.packing else _BATCH_ROWS)
    size = args.per_device_train_batch_size if "per_device_train_batch_size" in given else 1
    accumulated = max(round(wanted / size / processes), 1)
    if "gradient_accumulation_steps" in given:
        accumulated = args.gradient_accumulation_steps
    batch = size * accumulated * processes
    joining = {} if "per_device_train_batch_size" in given else {"join_batches": True}
    yield Choice(
        {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulated} | joining,
        f"a global batch of {batch} for {rows:,} {'packs' if args.packing else 'examples'} with "
        f"{report.trained_tokens:,} trained tokens",
    )

    if args.max_steps > 0:
        return args.max_steps
    in_an_epoch = math.ceil(rows / batch)
    epochs = _within(math.ceil(_LEAST_STEPS / in_an_epoch), (1, _MOST_EPOCHS))
    if "num_train_epochs" in given:
        epochs = args.num_train_epochs
    steps = math.ceil(epochs * in_an_epoch)
    aim = f"{steps:,} optimizer steps in all; the aim is at least {_LEAST_STEPS}, within {_MOST_EPOCHS} epochs"
    yield Choice({"num_train_epochs": epochs}, aim)
    return steps


def _checkpoints(options: Options, steps: int, eval_strategy: str | None, *, can_load: bool) -> Choice:
    """The best checkpoint can only be kept if each one is evaluated, so what is unset follows what is set."""
    args, given = options.config, options.given
    kept = {} if given & {"save_strategy", "save_steps"} else {"save_total_limit": 1}
    if eval_strategy is None:
        return Choice(kept, "nothing is evaluated during the run, so the last checkpoint is kept")
    intervals = [getattr(args, name) for name in ("eval_steps", "save_steps") if name in given]
    every = intervals[0] if intervals else math.ceil(steps / _EVALUATIONS)
    is_by_epoch = eval_strategy == "epoch"
    saves_alike = "save_strategy" not in given or args.save_strategy.value == eval_strategy
    if not (saves_alike and can_load) or (intervals and intervals[-1] % every):
        reason = "the result is the last checkpoint" + ("" if can_load else ", as the nodes share no disk")
        return Choice({} if is_by_epoch else {"eval_steps": every}, reason)
    values: Row = {"save_strategy": "epoch"} if is_by_epoch else {"eval_steps": every, "save_steps": every}
    values |= {"load_best_model_at_end": True} | kept
    return Choice(values, "the best checkpoint is kept, by the held-out loss unless a metric is named")


def _within(value: int, bounds: tuple[int, int]) -> int:
    return min(max(value, bounds[0]), bounds[1])

"""Choose what `trl-ext train MODEL DATA` leaves open, from the data and the model."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

import torch
from datasets import Dataset
from transformers import PreTrainedConfig
from trl import get_peft_config

from trl_ext.cli.forecast import Forecast
from trl_ext.cli.inputs import preparations_without_model, splits_of
from trl_ext.cli.options import Options, parse
from trl_ext.cli.status import UsageError, usage_errors
from trl_ext.config import SFTConfig
from trl_ext.core import Row, in_units, main_first, tokenizer_of
from trl_ext.errors import DataError, DataWarning
from trl_ext.fold import host_memory
from trl_ext.load import origin_of
from trl_ext.model import is_adapter
from trl_ext.prepare import Prepared
from trl_ext.train import adapter_rate, limit_of, width_of

_LEAST_ROWS_FOR_A_HOLD_OUT, _HELD_OUT_ROWS = 400, (40, 500)
_LEAST_UPDATES, _MOST_EPOCHS = 80, 12
_SMALL_DATA_ROWS, _SMALL_DATA_DROPOUT = 400, 0.1
_SHORT_RUN_ROWS, _SHORT_RUN_RATE = 2000, 2  # fewer rows than that get a few hundred updates at most
_BATCH_ROWS, _MOST_TRAINED_TOKENS = (4, 64), 1 << 16
_EVALUATIONS, _LOGS = 5, 40


class Choice(NamedTuple):
    values: Row
    reason: str


def options_with_choices(
    command: str, arguments: list[str], before_building: Callable[[Row], None] = lambda chosen: None
) -> tuple[Options, list[Choice]]:
    """Parse the arguments. Each round of choices is made on the options that the earlier rounds gave."""
    options, choices = parse(command, arguments, before_building, is_draft=True), []
    if not options.is_short:
        return options, []
    # The command itself meets any fault in the data again, and says more about it.
    with warnings.catch_warnings(action="ignore", category=DataWarning), suppress(DataError):
        for choose in (_from_the_rows, _from_the_examples):
            for values, reason in choose(options):
                if open_values := {name: value for name, value in values.items() if name not in options.given}:
                    choices.append(Choice(open_values, reason))
            made = {name: value for choice in choices for name, value in choice.values.items()}
            options = parse(command, arguments, choices=made, is_draft=choose is not _from_the_examples)
    if "output_dir" not in options.given:
        choices.append(Choice({"output_dir": options.config.output_dir}, "named after the model and the data"))
    return options, choices


def choice_lines(choices: list[Choice]) -> Iterator[str]:
    if choices:
        yield "Chosen for this model and data. A flag overrides any of it."
    for values, reason in choices:
        shown = {name: str(value).lower() if isinstance(value, bool) else value for name, value in values.items()}
        yield "  " + " ".join(f"--{name} {value}" for name, value in shown.items())
        yield f"      {reason}"


def _from_the_rows(options: Options) -> Iterator[Choice]:
    if _trains_lora(options) and not is_adapter(options.model.model_name_or_path):
        lora = {"use_peft": True, "lora_target_modules": "all-linear", "lora_r": 16, "lora_alpha": 32}
        yield Choice(lora, "LoRA on every linear layer needs the least memory and disk")
    yield from _hold_out(options)


def _hold_out(options: Options) -> Iterator[Choice]:
    config, given = copy.copy(options.config), options.given
    is_wanted = config.eval_strategy != "no" or "eval_steps" in given or options.chosen.get("load_best_model_at_end")
    config.eval_strategy = "no"  # or data without an evaluation split would be refused
    splits = splits_of(options._replace(config=config), only_eval=True)
    if "eval" in splits:
        reason = "the held-out rows are scored during the run"
        yield Choice({"eval_strategy": _evaluation_strategy(options)}, reason)
        return
    rows = splits["train"]
    if "eval_fraction" in given or not isinstance(rows, Dataset) or origin_of(rows).prepared:
        return
    if len(rows) < _LEAST_ROWS_FOR_A_HOLD_OUT and not is_wanted:
        yield Choice({"eval_fraction": 0}, f"{len(rows):,} rows can't spare any for a hold-out")
    else:
        count = min(_within(len(rows) // 20, _HELD_OUT_ROWS), math.ceil(len(rows) / 10))
        values = {"eval_fraction": float(f"{count / len(rows):.2g}"), "eval_strategy": _evaluation_strategy(options)}
        yield Choice(values, f"about {count} of {len(rows):,} rows are held out")


def _evaluation_strategy(options: Options) -> str:
    return "epoch" if options.config.save_strategy == "epoch" else "steps"


def _trains_lora(options: Options) -> bool:
    return options.model.use_peft or "use_peft" not in options.given


def _from_the_examples(options: Options) -> Iterator[Choice]:
    preparations, name = preparations_without_model(options), options.model.model_name_or_path
    with usage_errors():
        prepared = main_first(preparations["train"].run)
    with usage_errors(f"Can't load the config of {name}: "):
        forecast = Forecast(options, prepared, tokenizer_of(preparations["train"].processing_class))
    yield from _precision(options, forecast)
    if _trains_lora(options) or is_adapter(name):
        yield from _adapter(options, forecast.config, prepared)
    else:
        yield Choice({"learning_rate": float(options.config.learning_rate)}, "TRL's rate for full tuning")
    if not origin_of(preparations["train"].original).prepared:
        yield Choice({"packing": False}, "the fold skips padding anyway, and single rows shuffle better than packs")
    yield from _updates(options, prepared, forecast.method.processes, has_hold_out="eval" in preparations)


def _adapter(options: Options, config: PreTrainedConfig, prepared: Prepared) -> Iterator[Choice]:
    examples = prepared.report.examples if isinstance(prepared.dataset, Dataset) else math.inf
    is_small, is_short = examples < _SMALL_DATA_ROWS, examples < _SHORT_RUN_ROWS
    rate = adapter_rate(config, get_peft_config(options.model)) * (_SHORT_RUN_RATE if is_short else 1)
    doubled = f", doubled below {_SHORT_RUN_ROWS:,} examples" if is_short else ""
    yield Choice({"learning_rate": rate}, f"an adapter's rate at a width of {width_of(config):,}{doubled}")
    if not is_adapter(options.model.model_name_or_path):
        dropout, seen = (_SMALL_DATA_DROPOUT, "many times") if is_small else (0.0, "about once")
        yield Choice({"lora_dropout": dropout}, f"each example is seen {seen}")


def _precision(options: Options, forecast: Forecast) -> Iterator[Choice]:
    """It goes by the device's whole memory, so that all ranks, and a run that resumes, choose alike."""
    on_gpu = forecast.device_type == "cuda"
    has_gpu = on_gpu and torch.cuda.is_available()
    limit = limit_of(options.config) or (
        torch.cuda.get_device_properties(0).total_memory if has_gpu else host_memory() // forecast.method.processes
    )
    half = "float16" if has_gpu and not torch.cuda.is_bf16_supported(including_emulation=False) else "bfloat16"
    room = f"{forecast.longest:,} tokens in {in_units(limit)}"
    if not _trains_lora(options):
        yield Choice({"dtype": "float32"}, "trained weights keep small updates only in float32")
    elif "dtype" in options.given or forecast.method.bits or forecast.method.stage:
        yield Choice({"dtype": half if on_gpu else "float32"}, "the precision in which this device computes")
    elif not on_gpu and forecast.fits_in(limit, "float32"):
        yield Choice({"dtype": "float32"}, f"it is the fastest on a CPU, and fits with {room}")
    elif forecast.fits_in(limit, half):
        yield Choice({"dtype": half}, f"the frozen base fits in half precision, with {room}")
    elif find_spec("bitsandbytes") or "load_in_4bit" in options.given:
        yield Choice({"dtype": half, "load_in_4bit": True}, f"QLoRA, as half precision doesn't fit with {room}")
    else:
        raise UsageError(f"The model doesn't fit in half precision with {room}. For QLoRA: pip install bitsandbytes")


def _updates(options: Options, prepared: Prepared, processes: int, *, has_hold_out: bool) -> Iterator[Choice]:
    args, given, report = options.config, options.given, prepared.report
    is_stream = not isinstance(prepared.dataset, Dataset)
    if is_stream and args.max_steps <= 0:
        raise UsageError("A stream has no known length, so training on it needs max_steps. Set it.")
    examples = report.examples if is_stream else len(prepared.dataset)
    rows = examples if prepared.chats is None else int(prepared.chats.max()) + 1

    wanted = min(math.sqrt(rows) / 4, _MOST_TRAINED_TOKENS * rows / max(report.trained_tokens, 1))
    wanted = _within(2 ** round(math.log2(max(wanted, 1))), (1, _BATCH_ROWS[1]) if args.packing else _BATCH_ROWS)
    size = args.per_device_train_batch_size if "per_device_train_batch_size" in given else 1
    batches = max(round(wanted / size / processes), 1)
    batches = args.gradient_accumulation_steps if "gradient_accumulation_steps" in given else batches
    batch = size * batches * processes
    yield Choice(
        {"per_device_train_batch_size": size, "gradient_accumulation_steps": batches},
        f"a global batch of {batch} for {rows:,} {'packs' if args.packing else 'examples'} with "
        f"{report.trained_tokens:,} trained tokens",
    )

    in_an_epoch, steps = math.ceil(rows / batch), args.max_steps
    if steps <= 0:
        epochs = _within(math.ceil(_LEAST_UPDATES / in_an_epoch), (1, _MOST_EPOCHS))
        epochs = args.num_train_epochs if "num_train_epochs" in given else epochs
        steps = math.ceil(epochs * in_an_epoch)
        aim = f"{steps:,} updates in all; the aim is at least {_LEAST_UPDATES}, within {_MOST_EPOCHS} epochs"
        yield Choice({"num_train_epochs": epochs}, aim)
    schedule = {"lr_scheduler_type": "linear", "warmup_steps": steps // 20, "logging_steps": max(steps // _LOGS, 1)}
    yield Choice(schedule, "any warm-up takes a twentieth of the updates, and the rate then falls to 0")
    yield _checkpoints(args, given, steps, is_evaluated=has_hold_out and args.eval_strategy != "no")


def _checkpoints(args: SFTConfig, given: frozenset[str], steps: int, *, is_evaluated: bool) -> Choice:
    """The best checkpoint can only be kept if each one is evaluated, so what is unset follows what is set."""
    kept = {} if given & {"save_strategy", "save_steps"} else {"save_total_limit": 1}
    if not is_evaluated:
        return Choice(kept, "with no held-out loss to choose by, the last checkpoint is kept")
    intervals = [getattr(args, name) for name in ("eval_steps", "save_steps") if name in given]
    every = intervals[0] if intervals else math.ceil(steps / _EVALUATIONS)
    is_by_epoch = args.eval_strategy == "epoch"
    values: Row = {"save_strategy": "epoch"} if is_by_epoch else {"eval_steps": every, "save_steps": every}
    saves_alike = "save_strategy" not in given or args.save_strategy.value == args.eval_strategy.value
    if not saves_alike or (intervals and intervals[-1] % every):
        return Choice({} if is_by_epoch else {"eval_steps": every}, "the result is the last checkpoint")
    values |= {"load_best_model_at_end": True} | kept
    return Choice(values, "the checkpoint with the lowest held-out loss is kept")


def _within(value: int, bounds: tuple[int, int]) -> int:
    return min(max(value, bounds[0]), bounds[1])

"""Store what a resumed run needs to see the same batches, and check it on resuming."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import yaml
from datasets import Dataset
from peft import PeftModel
from torch import nn
from transformers import BitsAndBytesConfig, TrainingArguments

from trl_ext.core import Identity, Row, Settings, read_batches, stored_json, with_later_options, write_json
from trl_ext.dialects import IMAGE_COLUMNS
from trl_ext.errors import DataError, DataWarning, ModelError, warn
from trl_ext.model import (
    RECIPE_FILE,
    STATE_FILE,
    STATE_VERSION,
    TRAINER_STATE_FILE,
    adopt_rows,
    stored_adapter,
    stored_run,
)
from trl_ext.prepare import RULES, DataDigest, Prepared, Stream, differences
from trl_ext.report import Report

_IN_THE_OPTIMIZER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_IN_THE_CONFIG = ("lr_scheduler_type", "warmup_steps", "max_grad_norm", "loss_type")
_IN_THE_WEIGHTS = ("r", "lora_alpha", "use_rslora")
_IN_THE_ADAPTER = (*_IN_THE_WEIGHTS, "lora_dropout")


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def unprepared_identity(dataset: object) -> Identity:
    """Return the identity of data that we didn't prepare, without its images, which would take too long."""
    if not isinstance(dataset, Dataset):
        return {}
    columns = [name for name in dataset.column_names if name not in IMAGE_COLUMNS]
    return {"data": DataDigest(read_batches(dataset, columns)).hexdigest(), "size": len(dataset)}


def run_identity(data: Identity, args: TrainingArguments, is_stream: bool) -> Identity:
    """Return the data's identity, and the options that decide which rows make up step k."""
    batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    order: Identity = {"global_batch_size": batch, "streaming": is_stream}
    if not is_stream:
        order |= {name: getattr(args, name) for name in ("train_sampling_strategy", "dataloader_drop_last")}
        if args.train_sampling_strategy != "sequential":
            order["data_seed"] = data_seed(args)
    return data | order


def save_state(
    folder: Path,
    identity: Identity,
    stream: Stream | None,
    model: nn.Module,
    args: TrainingArguments,
    report: Report,
    memory_plan: Row | None,
) -> None:
    quantization = getattr(model.config, "quantization_config", None)
    state = {
        "format_version": STATE_VERSION,
        "identity": identity,
        "stream_position": stream and stream.position,
        "options": _options(args),
        "dtype": str(model.get_input_embeddings().weight.dtype).removeprefix("torch."),
        "quantization": quantization.to_dict() if isinstance(quantization, BitsAndBytesConfig) else None,
        "stop_tokens": list(report.stop_tokens),
        "memory_plan": memory_plan,
    }
    write_json(folder / STATE_FILE, state)


def _options(args: TrainingArguments) -> Row:
    values = {name: getattr(args, name) for name in _IN_THE_OPTIMIZER + _IN_THE_CONFIG}
    return {name: getattr(value, "value", value) for name, value in values.items()}


def optimizer_options(checkpoint: Path) -> Row:
    """Return those of the checkpoint's run. Of an old one, only the learning rate is known."""
    options = stored_run(checkpoint).get("options", {})
    if not options and (checkpoint / "scheduler.pt").exists():
        rates = torch.load(checkpoint / "scheduler.pt", weights_only=True).get("base_lrs", [])
        return {"learning_rate": rates[0]} if len(set(rates)) == 1 else {}
    return options


def other_changes(checkpoint: Path, model: nn.Module, args: TrainingArguments) -> Iterator[str]:
    """Yield what differs from the checkpoint's run besides the data. Raise if the new value couldn't be used."""
    has_optimizer = any(any(checkpoint.glob(name)) for name in ("*optimizer*", "global_step*"))
    if checkpoint.is_dir() and not has_optimizer:
        yield (
            f"{checkpoint} has no optimizer state, so the optimizer and its schedule start anew. To go on where a run "
            "left off, resume from one of its checkpoint folders."
        )
    before, now = optimizer_options(checkpoint), _options(args)
    if adapter := getattr(model, "active_peft_config", None):
        before |= stored_adapter(checkpoint)
        now |= {name: getattr(adapter, name) for name in _IN_THE_ADAPTER if hasattr(adapter, name)}
    for name, value in now.items():
        if before.get(name, value) != value:
            change = f"{name} was {before[name]!r} in {checkpoint} and is now {value!r}"
            if name in _IN_THE_WEIGHTS or (has_optimizer and name in _IN_THE_OPTIMIZER):
                raise ModelError(
                    f"Can't resume: {change}. Set it back. Or start a new run from those weights, by naming "
                    f"{checkpoint} as the model."
                )
            yield f"{change}. Using the new value."


def configured_checkpoint(args: TrainingArguments) -> Path | None:
    """Return the checkpoint that the config names, if it is there. `train` says what is wrong with any other."""
    named = str(args.resume_from_checkpoint or "")
    if named.lower() == "true":
        with suppress(ValueError), warnings.catch_warnings(action="ignore", category=DataWarning):
            return Path(last_complete_checkpoint(args.output_dir))
    return Path(named) if named and Path(named, STATE_FILE).is_file() else None


def stored_options(folder: Path) -> Identity:
    stored = with_later_options(stored_run(folder).get("identity", {}))
    for recipe in (folder / RECIPE_FILE, folder.parent / RECIPE_FILE):
        if "tokenizer" in stored and "eval_fraction" not in stored and recipe.is_file():  # once stored only there
            stored["eval_fraction"] = yaml.safe_load(recipe.read_bytes()).get("eval_fraction")
    return stored


def with_stored_options(settings: Settings, checkpoint: Path) -> Settings:
    """Give each unset option the value that it had in the checkpoint's run."""
    stored = stored_options(checkpoint)
    if stored.get("rules", RULES) < RULES:  # that run passed the guard of its day, which let more rows through
        settings = replace(settings, max_masked_fraction=1)
    return replace(settings, **settings.inherited(stored))


def check_state(
    checkpoint: Path, identity: Identity, prepared: Prepared | None, stream: Stream | None, rows: object
) -> None:
    """`rows` are the training data as it was given."""
    if not (checkpoint / STATE_FILE).exists():
        if checkpoint.is_dir():
            warn(f"{checkpoint} has no {STATE_FILE}, so it can't be checked that the data is still the same.")
        return
    with stored_json(checkpoint / STATE_FILE, STATE_VERSION) as state:
        stored, position = with_later_options(state["identity"]), state["stream_position"]
    if stream and position:
        stream.position_to_verify = tuple(position)
    has_older_rules = stored.get("rules", RULES) < identity.get("rules", 0)
    follow_from_rules = []
    if prepared and prepared.vision and "tokenizer" not in stored:  # that release left rows with images to TRL
        has_older_rules = True
        if stored.get("data") == unprepared_identity(rows).get("data"):
            follow_from_rules = ["data", "size"]
    elif has_older_rules and prepared:
        is_same_data = stored["data"] == identity["data"] or prepared.had_digest(stored["data"])
        follow_from_rules = [key for key in ("data", "size") if is_same_data and stored.get(key) != identity.get(key)]
        if is_same_data:  # so a column that is ignored now wasn't read then either
            del stored["ignore_columns"]
    if changes := differences({key: stored[key] for key in stored if key not in follow_from_rules}, identity):
        reread = " If the files are the same, CHANGELOG.md says how to read them as then." if has_older_rules else ""
        raise DataError(
            f"Can't resume from {checkpoint}, as the run would not see the same batches: {'; '.join(changes)}. Undo "
            f"that, or set ignore_data_skip=True to go on regardless.{reread}"
        )
    if has_older_rules:
        outcome = "has changed the examples" if follow_from_rules else "may change some examples"
        warn(
            f"{checkpoint} is from an earlier release. The data is the same, and a correction in CHANGELOG.md "
            f"{outcome} made of it. The run goes on from its step, with its weights, optimizer and options."
        )


def last_complete_checkpoint(output_dir: str) -> str:
    """Return the latest checkpoint that has a whole `trainer_state.json`, which is written last."""
    folders = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for folder in sorted(folders, key=lambda path: -int(path.name.rpartition("-")[2])):
        try:
            json.loads((folder / TRAINER_STATE_FILE).read_text(encoding="utf-8"))
            return str(folder)
        except (OSError, ValueError):
            warn(f"Skipping {folder}, which was not written to the end.")
    raise ValueError(f"There is no complete checkpoint in {output_dir} to resume from. Unset resume_from_checkpoint.")


def match_token_rows(model: PeftModel, checkpoint: Path) -> None:
    """Train the embedding rows that the checkpoint's adapter trains, in place of those that we chose."""
    adapter = stored_adapter(checkpoint)
    if adapter and adapter.get("trainable_token_indices") != model.active_peft_config.trainable_token_indices:
        adopt_rows(model, adapter)
        warn(f"{checkpoint} trains other rows of the embedding than a new run would. Using the checkpoint's rows.")

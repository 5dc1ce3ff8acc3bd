"""Find the checkpoint to resume from, and check that the resumed run would see the same batches."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from datasets import Dataset
from peft import PeftModel
from torch import nn
from transformers import BitsAndBytesConfig, TrainingArguments

from trl_ext import legacy
from trl_ext.core import Identity, Row, Settings, read_batches
from trl_ext.dialects import IMAGE_COLUMNS
from trl_ext.errors import DataError, ModelError, UsageError, warn
from trl_ext.model import adopt_rows, dtype_name
from trl_ext.prepare import RULES, DataDigest, Prepared, Stream, differences
from trl_ext.report import Report
from trl_ext.runs.run import STATE_FILE, Run

_IN_THE_OPTIMIZER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_IN_THE_CONFIG = ("lr_scheduler_type", "warmup_steps", "max_grad_norm", "loss_type", "replay_fraction")
_IN_THE_WEIGHTS = ("r", "lora_alpha", "use_rslora")
_IN_THE_ADAPTER = (*_IN_THE_WEIGHTS, "lora_dropout")


def configured_checkpoint(args: TrainingArguments) -> Run | None:
    """Return the checkpoint that the config names, if it is there. `train` says what is wrong with any other."""
    named = str(args.resume_from_checkpoint or "")
    if named.lower() == "true":
        return Run(args.output_dir).checkpoint_to_resume()
    return Run(named) if named and Run(named).state else None


def checkpoint_to_resume(args: TrainingArguments) -> Run | None:
    """Return the checkpoint that the config names, and raise if that is missing or incomplete."""
    named = str(args.resume_from_checkpoint or "false")
    if named.lower() == "false":
        return None
    if named.lower() == "true":
        return Run(args.output_dir).last_checkpoint()
    if not Run(named).is_complete:
        raise UsageError(
            f"resume_from_checkpoint: {named} lacks trainer_state.json or a rank's state. Name a complete "
            "checkpoint, or give true."
        )
    return Run(named)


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


def run_state(
    identity: Identity, stream: Stream | None, model: nn.Module, args: TrainingArguments, report: Report
) -> Row:
    quantization = getattr(model.config, "quantization_config", None)
    return {
        "identity": identity,
        "stream_position": stream and stream.position,
        "options": _options(args),
        "dtype": dtype_name(model),
        "quantization": quantization.to_dict() if isinstance(quantization, BitsAndBytesConfig) else None,
        "stop_tokens": list(report.stop_tokens),
        "chat_template_kwargs": report.chat_template_kwargs,
    }


def _options(args: TrainingArguments) -> Row:
    values = {name: getattr(args, name, None) for name in _IN_THE_OPTIMIZER + _IN_THE_CONFIG}
    return {name: getattr(value, "value", value) for name, value in values.items()}


def changes_since(checkpoint: Run, model: nn.Module, args: TrainingArguments) -> Iterator[str]:
    """Yield what differs from the checkpoint's run besides the data. Raise if the new value couldn't be used."""
    if not (checkpoint.has_optimizer_state or checkpoint.is_unfinished):
        yield (
            f"{checkpoint} has no optimizer state, so the optimizer and its schedule start anew. To go on where a run "
            "left off, resume from one of its checkpoint folders."
        )
    before, now = checkpoint.optimizer_options, _options(args)
    if adapter := getattr(model, "active_peft_config", None):
        before |= checkpoint.adapter_config
        now |= {name: getattr(adapter, name) for name in _IN_THE_ADAPTER if hasattr(adapter, name)}
    for name, value in now.items():
        if before.get(name, value) != value:
            change = f"{name} was {before[name]!r} in {checkpoint} and is now {value!r}"
            if name in _IN_THE_WEIGHTS or (checkpoint.has_optimizer_state and name in _IN_THE_OPTIMIZER):
                raise ModelError(
                    f"Can't resume: {change}. Set it back. Or start a new run from those weights, by naming "
                    f"{checkpoint} as the model."
                )
            yield f"{change}. Using the new value."


def with_stored_options(settings: Settings, checkpoint: Run) -> Settings:
    """Give each unset option the value that it had in the checkpoint's run."""
    stored = checkpoint.data_options
    if stored.get("rules", RULES) < RULES:  # that run passed the guard of its day, which let more rows through
        settings = replace(settings, max_masked_fraction=1)
    return replace(settings, **settings.inherited(stored))


def require_same_batches(
    checkpoint: Run, identity: Identity, prepared: Prepared | None, stream: Stream | None, rows: object
) -> None:
    """`rows` are the training data as it was given."""
    if not (state := checkpoint.state):
        if checkpoint.folder.is_dir():
            warn(f"{checkpoint} has no {STATE_FILE}, so it can't be checked that the data is still the same.")
        return
    if stream and state["stream_position"]:
        stream.position_to_verify = tuple(state["stream_position"])
    stored, has_older_rules, has_other_examples = checkpoint.identity, False, False
    if prepared:
        stored, has_older_rules, has_other_examples = legacy.under_todays_rules(
            stored, identity, prepared.raw_digests(), partial(unprepared_identity, rows) if prepared.vision else None
        )
    if changes := differences(stored, identity):
        reread = " If the files are the same, CHANGELOG.md says how to read them as then." if has_older_rules else ""
        raise DataError(
            f"Can't resume from {checkpoint}, as the run would not see the same batches: {'; '.join(changes)}. Undo "
            f"that, or set ignore_data_skip=True to go on regardless.{reread}"
        )
    if has_older_rules:
        outcome = "has changed the examples" if has_other_examples else "may change some examples"
        warn(
            f"{checkpoint} is from an earlier release. The data is the same, and a correction in CHANGELOG.md "
            f"{outcome} made of it. The run goes on from its step, with its weights, optimizer and options."
        )


def match_token_rows(model: PeftModel, checkpoint: Run) -> None:
    """Train the embedding rows that the checkpoint's adapter trains, in place of those that we chose."""
    adapter = checkpoint.adapter_config
    if adapter and adapter.get("trainable_token_indices") != model.active_peft_config.trainable_token_indices:
        adopt_rows(model, adapter)
        warn(f"{checkpoint} trains other rows of the embedding than a new run would. Using the checkpoint's rows.")

"""What we must do to TRL: check the private methods that we build on, and have its constructor leave the data to us."""

import inspect
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from peft import PeftConfig
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    PreTrainedModel,
    TrainingArguments,
    set_seed,
)
from trl import clone_chat_template
from trl.trainer import sft_trainer

from trl_ext.config import SFTConfig
from trl_ext.core import AnyDataset, is_peft_model, is_template_file
from trl_ext.dialects import IMAGE_COLUMNS
from trl_ext.errors import BadRow, IncompatibleLibrary, warn
from trl_ext.images import sees_images
from trl_ext.metrics import name_of
from trl_ext.model import fit_adapter
from trl_ext.render import ChatTemplate
from trl_ext.runs import ModelSource, Run, configured_checkpoint
from trl_ext.training.collators import Collate
from trl_ext.training.data_mode import DataMode

_CHAT_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
_TEXT_COLLATORS = (sft_trainer.DataCollatorForLanguageModeling, DataCollatorForLanguageModeling, DataCollatorForSeq2Seq)
# The private methods that we override or call, and the arguments that they must start with.
_SEAMS = {
    "_prepare_dataset": ["dataset", "processing_class", "args", "packing", "formatting_func", "dataset_name"],
    "_get_dataloader": ["dataset", "description", "batch_size", "sampler_fn", "is_training"],
    "_get_train_sampler": ["train_dataset"],
    "_get_eval_sampler": ["eval_dataset"],
    "_save_checkpoint": ["model", "trial"],
    "_save": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_load_rng_state": ["checkpoint"],
    "_maybe_log_save_evaluate": ["tr_loss", "grad_norm", "model", "trial", "epoch", "ignore_keys_for_eval"],
    "_evaluate": ["trial", "ignore_keys_for_eval", "skip_scheduler"],
    "_determine_best_metric": ["metrics", "trial"],
    "_run_epoch": [],
    "save_model": ["output_dir", "_internal_call"],
    "_get_output_dir": ["trial"],
    "_get_collator_with_removed_columns": ["data_collator"],
    "_remove_unused_columns": ["dataset"],
    "_set_signature_columns_if_needed": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_best_model": [],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_finish_current_push": [],
    "_prepare_inputs": ["inputs"],
    "_track_num_input_tokens": ["inputs"],
}


def check_seams(base: type) -> None:
    for name, expected in _SEAMS.items():
        method = getattr(base, name, None)
        if method is None or list(inspect.signature(method).parameters)[1 : len(expected) + 1] != expected:
            raise IncompatibleLibrary("trl", f"SFTTrainer.{name} is gone or takes other arguments")


@contextmanager
def overridden(owner: object, **values: object) -> Iterator[None]:
    """Set attributes for one call into TRL that takes them from nowhere else. The user's own objects stay in place."""
    originals = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(originals)


def as_stored(args: TrainingArguments) -> AbstractContextManager[None]:
    """Put a metric's name in the place of its function for the block, as that may not pickle."""
    return overridden(args, **{"metric": name_of(args.metric)} if hasattr(args, "metric") else {})


def as_sft_config(args: TrainingArguments | None, model: str | PreTrainedModel) -> trl.SFTConfig:
    if args is None:
        name = model if isinstance(model, str) else model.config.name_or_path
        return SFTConfig(f"{name.rpartition('/')[2]}-SFT")
    if isinstance(args, TrainingArguments) and not isinstance(args, trl.SFTConfig):
        known = {spec.name for spec in fields(SFTConfig) if spec.init}
        values = {name: value for name, value in args.to_dict().items() if name in known}
        return SFTConfig(**values | {"hub_token": args.hub_token})  # `to_dict` blanks the token
    return args


class TrlConstructor:
    """Turns the arguments that the user gave into those that TRL's constructor gets."""

    def __init__(self, given: dict[str, Any], mode: DataMode, source: ModelSource) -> None:
        self.config, self.mode, self.source = given["args"], mode, source
        self.arguments: dict[str, Any] = given | {"data_collator": mode.collator}
        if mode.processor:
            self.arguments["processing_class"] = mode.processor
        self.notes: list[str] = []  # on the adapter
        self.new_tokens: list[int] = []  # those that a borrowed template added, where we loaded the model
        self.overrides = _config_overrides(self.config, mode, given.get("data_collator"))  # of the config
        self._load_if_trl_cant()
        # TRL would load the tokenizer without these.
        has_own_access = source.loaded is None and any(map(source.hub_options.get, ("token", "cache_dir")))
        if has_own_access and not source.sees_images and not self.arguments.get("processing_class"):
            self.arguments["processing_class"] = source.processing_class
        if source.sees_images and not self.arguments.get("processing_class"):
            self.arguments["processing_class"] = source.processing_class
            if self.config.ddp_find_unused_parameters is None and not sees_images(source.processing_class):
                self.config.ddp_find_unused_parameters = True  # as TRL sets it beside a processor
        if isinstance(adapter := self.arguments.get("peft_config"), PeftConfig):
            self._fit(adapter)

    def with_rows(self, train_rows: AnyDataset, eval_rows: object) -> dict[str, Any]:
        return self.arguments | {"train_dataset": self._rows_for_trl(train_rows), "eval_dataset": eval_rows}

    def _rows_for_trl(self, rows: AnyDataset) -> AnyDataset:
        """TRL looks at the first row before it hands the data to us. Hide what would crash or mislead it there."""
        first_row = self.mode.first_row
        chats = [first_row[name] for name in _CHAT_COLUMNS if isinstance(first_row.get(name), list)]
        is_ours = not self.mode.skips_preparation
        if is_ours and (self.mode.processor or (chats and not (all(chats) and self._renders_trls_test_chat()))):
            stand_in = Dataset.from_list([{"text": ""}])
            return stand_in if isinstance(rows, Dataset) else stand_in.to_iterable_dataset()
        blank = [] if self.mode.collates_images else sorted(IMAGE_COLUMNS.intersection(first_row))
        return rows.remove_columns(blank) if blank else rows  # their names alone mean vision data to TRL

    def _renders_trls_test_chat(self) -> bool:
        """Beside chats, TRL renders one of its own without tools, and a template that needs them would crash it."""
        path = self.config.chat_template_path
        with suppress(OSError, ValueError, BadRow):  # TRL says what is wrong
            if path and not is_template_file(path):
                return ChatTemplate(Run(path).load_processing_class(), False, {}).renders_a_plain_chat()
            kwargs = {"chat_template": Path(path).read_text(encoding="utf-8")} if path else {}
            return ChatTemplate(self.source.processing_class, False, kwargs).renders_a_plain_chat()
        return True

    def _fit(self, adapter: PeftConfig) -> None:
        model, mode = self.arguments["model"], self.mode
        model = self.source.config_if_any if isinstance(model, str) else model
        if model is None or is_peft_model(model):  # TRL says what is wrong
            return
        checkpoint = configured_checkpoint(self.config)
        may_add_images = mode.collator is not None and type(mode.collator) not in _TEXT_COLLATORS
        self.arguments["peft_config"], self.notes = fit_adapter(
            adapter,
            model,
            has_images=bool(mode.processor) or may_add_images,
            resumed=checkpoint.adapter_config if checkpoint else None,
            trust_remote_code=self.source.loading_options["trust_remote_code"],
        )

    def _load_if_trl_cant(self) -> None:
        """Load an adapter's folder, which TRL doesn't take, and a run of ours, which must be held to its record.

        So too when a borrowed template adds tokens, as the adapter that TRL then makes doesn't work.
        """
        arguments, config, run = self.arguments, self.config, self.source.run
        model, donor = arguments["model"], config.chat_template_path
        is_named = isinstance(model, str)
        is_sharded = config.deepspeed_plugin or config.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true"
        continues = is_named and run.is_adapter
        borrows = donor and not is_template_file(donor)
        has_no_rows = getattr(arguments.get("peft_config"), "trainable_token_indices", 0) is None
        adds_rows = borrows and has_no_rows and not is_sharded
        has_record = is_named and run.record is not None and not is_sharded
        if not (continues or adds_rows or has_record):
            return
        set_seed(config.seed)
        processing_class = self.mode.processor or self.source.processing_class
        if is_named:
            options = self.source.loading_options | ({"device_map": None} if config.world_size > 1 else {})
            if quantization := arguments.pop("quantization_config", None):
                options["quantization_config"] = quantization
            model = run.load_model(is_trainable=True, **options)
            self.overrides["model_init_kwargs"] = None
        if continues and arguments.pop("peft_config", None):
            warn(f"{run} is an adapter, and training continues it with its own rank and targets, not the new ones.")
        if borrows and (continues or adds_rows):
            self.overrides["chat_template_path"] = None
        if adds_rows and not continues:
            rows = len(model.get_input_embeddings().weight)
            model, processing_class, added = clone_chat_template(model, processing_class, donor)
            self.new_tokens = sorted({*added, *range(rows, len(processing_class))})
        arguments |= {"model": model, "processing_class": processing_class}


def _config_overrides(config: trl.SFTConfig, mode: DataMode, given_collator: Collate | None) -> dict[str, object]:
    settings = mode.settings
    # For text, TRL would swap the template under assistant_only_loss, or fail on one that it doesn't know.
    overrides: dict[str, object] = {"assistant_only_loss": mode.collates_images and bool(settings.assistant_only_loss)}
    overrides["enable_jit_checkpoint"] = False  # it reports a stopped run as finished, and we save on a signal anyway
    if config.activation_checkpointing is None:  # any micro-batch may need it, so TRL must set up for it
        overrides |= {"activation_checkpointing": True, "gradient_checkpointing": True}
    if settings.is_auto:
        overrides["max_length"] = None
    if mode.collates_images:
        return overrides
    if given_collator is not mode.collator:  # TRL's own collator takes its place, and pads as it would have
        layout = {name: getattr(given_collator, name) for name in ("padding_free", "pad_to_multiple_of")}
        overrides |= {name: value for name, value in layout.items() if value}
    if settings.response_template:
        overrides["completion_only_loss"] = False  # TRL refuses it beside a formatting_func
    # TRL isolates sequences only under the names that it knows.
    if "seq_lengths" in mode.first_row and mode.collator is None:
        overrides |= {"packing": True, "packing_strategy": "bfd"}
    elif settings.strategy.isolates and not settings.strategy.splits:
        overrides["packing_strategy"] = "bfd"
    return overrides

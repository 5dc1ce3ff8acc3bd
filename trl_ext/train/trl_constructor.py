"""What we must do to TRL's constructor, so that it sets up the model and the collator and leaves the data to us."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from peft import LoraConfig, PeftConfig
from torch import nn
from transformers import (
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
    TrainingArguments,
    set_seed,
)
from trl import clone_chat_template

from trl_ext.config import SFTConfig
from trl_ext.core import AnyDataset, ProcessingClass, is_template_file
from trl_ext.dialects import IMAGE_COLUMNS
from trl_ext.errors import BadRow, warn
from trl_ext.model import ModelRecord, is_adapter, load_model, load_processing_class, stored_adapter
from trl_ext.render import ChatTemplate
from trl_ext.train.adapters import TOWER_NOTE, with_experts, without_the_tower
from trl_ext.train.collated_labels import Collate
from trl_ext.train.data_mode import DataMode
from trl_ext.train.model_source import ModelSource
from trl_ext.train.resume import configured_checkpoint

_CHAT_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
# The private methods that we override or call, and the arguments that they must start with.
_SEAMS = {
    "_prepare_dataset": ["dataset", "processing_class", "args", "packing", "formatting_func", "dataset_name"],
    "_get_dataloader": ["dataset", "description", "batch_size", "sampler_fn", "is_training"],
    "_get_train_sampler": ["train_dataset"],
    "_save_checkpoint": ["model", "trial"],
    "save_model": ["output_dir", "_internal_call"],
    "_get_output_dir": ["trial"],
    "_get_collator_with_removed_columns": ["data_collator"],
    "_remove_unused_columns": ["dataset"],
    "_set_signature_columns_if_needed": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_best_model": [],
    "_prepare_inputs": ["inputs"],
}


def incompatible_trl(what: str) -> RuntimeError:
    return RuntimeError(
        f"trl_ext can't train safely with trl {trl.__version__} and this transformers: {what}. Upgrade trl_ext, or "
        "install the versions in its constraints.txt."
    )


def check_seams(base: type) -> None:
    for name, expected in _SEAMS.items():
        method = getattr(base, name, None)
        if method is None or list(inspect.signature(method).parameters)[1 : len(expected) + 1] != expected:
            raise incompatible_trl(f"SFTTrainer.{name} is gone or takes other arguments")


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
        self.note: str | None = None  # on the adapter
        self.new_tokens: list[int] = []  # those that a borrowed template added, where we loaded the model
        self._overrides = _config_overrides(mode, given.get("data_collator"))
        self._load_if_trl_cant()
        self._load_tokenizer_if_processor_cant()
        adapter = self.arguments.get("peft_config")
        lists = (getattr(adapter, name, None) for name in ("target_modules", "modules_to_save"))
        self.asked_targets = {name for names in lists if not isinstance(names, str) for name in names or ()}
        if isinstance(adapter, LoraConfig) and adapter.target_modules == "all-linear":
            self.arguments["peft_config"] = self._with_experts(adapter)
        if adapter and mode.processor:
            self._freeze_the_tower(self.arguments["peft_config"])

    @contextmanager
    def call(self, train_rows: AnyDataset, eval_rows: object) -> Iterator[dict[str, Any]]:
        """Yield the arguments. The user's config stays the trainer's `args`, so it is changed for the block alone."""
        datasets = {"train_dataset": self._rows_for_trl(train_rows), "eval_dataset": eval_rows}
        originals = {name: getattr(self.config, name) for name in self._overrides}
        vars(self.config).update(self._overrides)
        try:
            yield self.arguments | datasets
        finally:
            vars(self.config).update(originals)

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
                return ChatTemplate(load_processing_class(path), False, {}).renders_a_plain_chat()
            kwargs = {"chat_template": Path(path).read_text(encoding="utf-8")} if path else {}
            return ChatTemplate(self._processing_class(), False, kwargs).renders_a_plain_chat()
        return True

    def _processing_class(self) -> ProcessingClass:
        return self.arguments.get("processing_class") or self.source.processing_class()

    def _load_tokenizer_if_processor_cant(self) -> None:
        """For a model that sees images, TRL loads a processor. Text needs neither it nor the libraries it imports."""
        if self.arguments.get("processing_class") or not self.source.sees_images:
            return
        name, options = self.source.name, self.source.hub_options
        try:
            AutoProcessor.from_pretrained(name, **options)
        except (ImportError, OSError, ValueError):
            self.arguments["processing_class"] = AutoTokenizer.from_pretrained(name, **options)
            if self.config.ddp_find_unused_parameters is None:  # as TRL sets it beside a processor
                self.config.ddp_find_unused_parameters = True

    def _with_experts(self, adapter: LoraConfig) -> LoraConfig:
        if self._resumes_without("target_parameters"):
            return adapter
        return with_experts(adapter, self.source.config, self._loaded, trust_remote_code=self._trusts)

    def _freeze_the_tower(self, adapter: PeftConfig) -> None:
        if not self._resumes_without("exclude_modules"):
            frozen = without_the_tower(adapter, self.source.config, self._loaded, trust_remote_code=self._trusts)
            if frozen is not adapter:
                self.arguments["peft_config"], self.note = frozen, TOWER_NOTE

    def _resumes_without(self, option: str) -> bool:
        checkpoint = configured_checkpoint(self.config)
        return bool(checkpoint and not stored_adapter(checkpoint).get(option))

    @property
    def _loaded(self) -> nn.Module | None:
        return None if isinstance(model := self.arguments["model"], str) else model

    @property
    def _trusts(self) -> bool:
        return self.source.loading_options["trust_remote_code"]

    def _load_if_trl_cant(self) -> None:
        """Load an adapter's folder, which TRL doesn't take, and a run of ours, which must be held to its record.

        So too when a borrowed template adds tokens, as the adapter that TRL then makes doesn't work.
        """
        arguments, config = self.arguments, self.config
        name, donor, peft_config = arguments["model"], config.chat_template_path, arguments.get("peft_config")
        continues, borrows = isinstance(name, str) and is_adapter(name), donor and not is_template_file(donor)
        is_sharded = config.deepspeed_plugin or config.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true"
        adds_rows = borrows and not is_sharded and getattr(peft_config, "trainable_token_indices", 0) is None
        has_record = isinstance(name, str) and ModelRecord.read(name) is not None
        if not continues and not adds_rows and not (has_record and not is_sharded):
            return
        set_seed(config.seed)
        model, processing_class = name, self._processing_class()
        if isinstance(name, str):
            options = self.source.loading_options | ({"device_map": None} if config.world_size > 1 else {})
            if quantization := arguments.pop("quantization_config", None):
                options["quantization_config"] = quantization
            model, self._overrides["model_init_kwargs"] = load_model(name, is_trainable=True, **options), None
        if continues and arguments.pop("peft_config", None):
            warn(f"{name} is an adapter, and training continues it with its own rank and targets, not the new ones.")
        if borrows and (continues or adds_rows):
            self._overrides["chat_template_path"] = None
        if adds_rows and not continues:
            rows = len(model.get_input_embeddings().weight)
            model, processing_class, added = clone_chat_template(model, processing_class, donor)
            self.new_tokens = sorted({*added, *range(rows, len(processing_class))})
        arguments |= {"model": model, "processing_class": processing_class}


def _config_overrides(mode: DataMode, given_collator: Collate | None) -> dict[str, object]:
    settings = mode.settings
    # For text, TRL would swap the template under assistant_only_loss, or fail on one that it doesn't know.
    overrides: dict[str, object] = {"assistant_only_loss": mode.collates_images and bool(settings.assistant_only_loss)}
    overrides["enable_jit_checkpoint"] = False  # it reports a stopped run as finished, and we save on a signal anyway
    if settings.is_auto:
        overrides["max_length"] = None
    if mode.collates_images:
        return overrides
    if given_collator is not mode.collator:  # TRL's own collator takes its place, and pads as it would have
        layout = {name: getattr(given_collator, name) for name in ("padding_free", "pad_to_multiple_of")}
        overrides |= {name: value for name, value in layout.items() if value}
    if settings.response_template:
        overrides["completion_only_loss"] = False  # TRL refuses it beside a formatting_func
    # TRL isolates documents only under the names that it knows.
    if "seq_lengths" in mode.first_row and mode.collator is None:
        overrides |= {"packing": True, "packing_strategy": "bfd"}
    elif settings.strategy.isolates and not settings.strategy.splits:
        overrides["packing_strategy"] = "bfd"
    return overrides

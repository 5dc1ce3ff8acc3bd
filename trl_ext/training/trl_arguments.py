"""What TRL's constructor is shown, so that it sets up the model and the collator and leaves the data to us."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset, IterableDataset
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments, set_seed
from trl import clone_chat_template

from trl_ext.config import SFTConfig
from trl_ext.errors import BadRow, warn
from trl_ext.files import origin_of
from trl_ext.report import Report, enforce
from trl_ext.rows import IMAGE_COLUMNS, has_images
from trl_ext.settings import Settings
from trl_ext.support import AnyDataset, Row
from trl_ext.templates import ChatTemplate
from trl_ext.tokenizer import ProcessingClass, Tokenizer, context_length, is_template_file, stored_context_length
from trl_ext.tokens import IGNORE
from trl_ext.training.batch_guard import Collate
from trl_ext.training.collator import DataCollatorForCompletionOnlyLM
from trl_ext.training.saved_models import base_of, is_adapter, load_model, load_processing_class

_CHAT_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
_TEXT_ONLY_OPTIONS: tuple[str, ...] = (
    "response_template",
    "train_on_turns",
    "overlong_strategy",
    "min_tokens",
    "max_tokens",
)
_TEXT_ONLY_OPTIONS += ("weight_column", "prompt_loss_weight", "loss_reduction", "source_column", "source_shares")
_TEXT_ONLY_OPTIONS += ("on_duplicates", "system_prompt")


def as_sft_config(args: TrainingArguments | None, model: str | PreTrainedModel) -> trl.SFTConfig:
    if args is None:
        name = model if isinstance(model, str) else model.config.name_or_path
        return SFTConfig(f"{name.rpartition('/')[2]}-SFT")
    if isinstance(args, TrainingArguments) and not isinstance(args, trl.SFTConfig):
        known = {spec.name for spec in fields(SFTConfig) if spec.init}
        values = {name: value for name, value in args.to_dict().items() if name in known}
        return SFTConfig(**values | {"hub_token": args.hub_token})  # `to_dict` blanks the token
    return args


def context_of(
    model: str | PreTrainedModel, tokenizer: Tokenizer, config: trl.SFTConfig, revision: str | None = None
) -> int | None:
    """The model's context, as the config's `model_init_kwargs` would load it."""
    given = config.model_init_kwargs or {}
    if not isinstance(model, str) or isinstance(given.get("config"), PreTrainedConfig):
        return context_length(given["config"] if isinstance(model, str) else model.config)
    options = {"revision": revision, "trust_remote_code": config.trust_remote_code}
    options |= {name: given[name] for name in (*options, "max_position_embeddings", "rope_parameters") if name in given}
    return stored_context_length(base_of(model), tokenizer, **options)


class TrlArguments:
    def __init__(self, config: trl.SFTConfig, train_dataset: AnyDataset, collator: Collate | None) -> None:
        self.config, self.settings = config, Settings.from_args(config)
        self.collator: Collate | None = collator
        self.new_tokens: list[int] = []
        self._is_chat = self._hides_rows = False
        self._blank_columns: list[str] = []
        self._shown: dict[str, object] = {"max_length": None} if self.settings.is_auto else {}
        self._shown["assistant_only_loss"] = bool(self.settings.assistant_only_loss)

        first_row = self._first_row(train_dataset)
        self.has_images = not IMAGE_COLUMNS.isdisjoint(first_row) and has_images(
            train_dataset, self.settings.ignore_columns
        )
        self.skips_preparation = self.has_images or bool((config.dataset_kwargs or {}).get("skip_prepare_dataset"))
        if isinstance(collator, DataCollatorForCompletionOnlyLM) and not self.skips_preparation:
            self._take_markers(collator)
        self.labels_come_late = self.skips_preparation or self.collator is not None
        if self.skips_preparation:
            self._refuse_options_of_preparation()
        if prepared := origin_of(train_dataset).prepared:
            stored = prepared.identity
            if not self.settings.packing and self.settings.packing_strategy == "bfd":
                self.settings = replace(
                    self.settings, packing=stored["packing"], packing_strategy=stored["packing_strategy"]
                )
        if not self.has_images:
            self._hide_what_we_do_ourselves(first_row)

    def _first_row(self, dataset: AnyDataset) -> Row:
        if not isinstance(dataset, Dataset | IterableDataset):
            return {}  # TRL says what is wrong with it
        if (row := next(iter(dataset), None)) is None:
            enforce(Report(), self.settings)
        return row or {}

    def _take_markers(self, collator: DataCollatorForCompletionOnlyLM) -> None:
        markers = (collator.response_template, collator.instruction_template)
        if (
            self.settings.response_template
            and (self.settings.response_template, self.settings.instruction_template) != markers
        ):
            raise ValueError("The collator and the config have different markers. Set them in one place only.")
        if collator.ignore_index != IGNORE:
            raise ValueError(
                f"The trainer's loss ignores only the label {IGNORE}. Leave the collator's ignore_index unset."
            )
        self.settings = replace(self.settings, response_template=markers[0], instruction_template=markers[1])
        kind, ours = type(collator), DataCollatorForCompletionOnlyLM
        if kind.torch_call is ours.torch_call and kind.__call__ is ours.__call__:  # else a subclass has more to do
            self.collator = None
            self._shown |= {
                name: value for name in ("padding_free", "pad_to_multiple_of") if (value := getattr(collator, name))
            }

    def _refuse_options_of_preparation(self) -> None:
        unusable = [name for name in _TEXT_ONLY_OPTIONS if getattr(self.settings, name) != getattr(Settings, name)]
        if not self.has_images and self.collator is None and "response_template" in unusable:
            unusable.remove("response_template")  # `late_collator` applies it
        if unusable:
            cause = "Vision data goes through TRL's own collator" if self.has_images else "skip_prepare_dataset is set"
            raise ValueError(f"{cause}, so {', '.join(unusable)} would be ignored. Leave that unset.")

    def _hide_what_we_do_ourselves(self, first_row: Row) -> None:
        settings = self.settings
        # TRL would swap the template for this, or fail on one that it doesn't know.
        self._shown["assistant_only_loss"] = False
        if settings.response_template:
            self._shown["completion_only_loss"] = False  # TRL refuses it beside a formatting_func
        # TRL isolates documents only under the names that it knows.
        if "seq_lengths" in first_row and self.collator is None:
            self._shown |= {"packing": True, "packing_strategy": "bfd"}
        elif settings.strategy.isolates and not settings.strategy.splits:
            self._shown["packing_strategy"] = "bfd"
        # TRL reads the first message of the first row, and would crash before we could name the bad row.
        empty = [name for name in _CHAT_COLUMNS if isinstance(first_row.get(name), list) and not first_row[name]]
        self._is_chat = any(isinstance(first_row.get(name), list) for name in _CHAT_COLUMNS)
        self._hides_rows = bool(empty)
        self._blank_columns = sorted(IMAGE_COLUMNS.intersection(first_row))  # their names alone mean vision data to TRL

    def shown_rows(self, rows: AnyDataset) -> AnyDataset:
        if self._hides_rows and not self.skips_preparation:
            stand_in = Dataset.from_list([{"text": ""}])
            return stand_in if isinstance(rows, Dataset) else stand_in.to_iterable_dataset()
        return rows.remove_columns(self._blank_columns) if self._blank_columns else rows

    def avoid_trls_test_chat(self, arguments: dict[str, Any]) -> None:
        """Beside chats, TRL renders one of its own without tools, and a template that needs them would crash it."""
        if not self._is_chat:
            return
        config, model, path = self.config, arguments["model"], self.config.chat_template_path
        options = {"trust_remote_code": config.trust_remote_code}
        options["revision"] = (config.model_init_kwargs or {}).get("revision")
        name = model if isinstance(model, str) else model.config.name_or_path
        borrows = path and not is_template_file(path)
        with suppress(OSError, ValueError, BadRow):  # TRL says what is wrong
            given = None if borrows else arguments.get("processing_class")
            owner = given or load_processing_class(path if borrows else name, **{} if borrows else options)
            kwargs = {"chat_template": Path(path).read_text(encoding="utf-8")} if path and not borrows else {}
            if not ChatTemplate(owner, False, kwargs).renders_a_plain_chat():
                self._hides_rows = True

    def loaded(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments that change where we load the model, as TRL can't.

        It takes no adapter's folder. And when a borrowed template adds tokens, the adapter that it makes doesn't work.
        """
        config, model, donor = self.config, arguments["model"], self.config.chat_template_path
        continues = isinstance(model, str) and is_adapter(model)
        is_sharded = config.deepspeed_plugin or config.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true"
        borrows = donor and not is_template_file(donor)
        extends = (
            borrows and not is_sharded and getattr(arguments.get("peft_config"), "trainable_token_indices", 0) is None
        )
        if not continues and not extends:
            return {}
        set_seed(config.seed)
        options = {"trust_remote_code": config.trust_remote_code, **(config.model_init_kwargs or {})}
        name = model if isinstance(model, str) else model.config.name_or_path
        processing_class = arguments.get("processing_class") or load_processing_class(
            name, revision=options.get("revision"), trust_remote_code=options["trust_remote_code"]
        )
        changed: dict[str, Any] = {}
        if isinstance(model, str):
            options |= {"device_map": None} if config.world_size > 1 else {}
            options |= {name: arguments[name] for name in ["quantization_config"] if arguments.get(name)}
            model = load_model(model, is_trainable=True, **options)
            changed["quantization_config"] = self._shown["model_init_kwargs"] = None
        if continues:
            if arguments.get("peft_config"):
                warn(
                    f"{name} is an adapter, and training continues it. Its own rank and targets hold, not the new ones."
                )
            changed["peft_config"] = None
        if borrows:
            self._shown["chat_template_path"] = None
        if borrows and not continues:
            rows = len(model.get_input_embeddings().weight)
            model, processing_class, added = clone_chat_template(model, processing_class, donor)
            self.new_tokens = sorted({*added, *range(rows, len(processing_class))})
        return changed | {"model": model, "processing_class": processing_class}

    @contextmanager
    def config_for_trl(self) -> Iterator[None]:
        """The user's config stays the trainer's `args`, so it is changed for the constructor and then put back."""
        originals = {name: getattr(self.config, name) for name in self._shown}
        vars(self.config).update(self._shown)
        try:
            yield
        finally:
            vars(self.config).update(originals)

    def late_collator(self, processing_class: ProcessingClass) -> DataCollatorForCompletionOnlyLM | None:
        """With preparation skipped, only a collator can apply the config's markers."""
        if not self.settings.response_template:
            return None
        return DataCollatorForCompletionOnlyLM(
            self.settings.response_template,
            self.settings.instruction_template,
            tokenizer=processing_class,
            padding_free=self.config.padding_free,
            pad_to_multiple_of=self.config.pad_to_multiple_of,
        )

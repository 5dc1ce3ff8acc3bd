"""What can be known of a run's model before its weights are loaded: its config, its tokenizer and its processor."""

import copy
from contextlib import suppress
from functools import cached_property
from typing import Self

import trl
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from trl_ext.core import ProcessingClass, Row, Tokenizer, context_length, stated_context_length
from trl_ext.images import sees_images
from trl_ext.model import load_processor
from trl_ext.runs.run import Run

_HUB_OPTIONS = ("revision", "trust_remote_code", "token", "cache_dir")
_NOT_OF_THE_CONFIG = ("config", "dtype", "quantization_config")


class ModelSource:
    """A model by name, or one that is loaded. Each part is loaded once, when it is first needed."""

    def __init__(
        self, model: str | PreTrainedModel, args: trl.SFTConfig, given_class: ProcessingClass | None = None
    ) -> None:
        self.loaded = None if isinstance(model, str) else model
        self.given_class = given_class
        self._read(args)
        self.run = Run.of_model(model, **self.hub_options) if isinstance(model, str) else Run(model.config.name_or_path)

    def with_args(self, args: trl.SFTConfig) -> Self:
        """Return a source that keeps what is loaded, for a config that differs only in how the weights are loaded."""
        other = copy.copy(self)
        other._read(args)
        return other

    def _read(self, args: trl.SFTConfig) -> None:
        self.loading_options: Row = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        self.hub_options = {name: value for name, value in self.loading_options.items() if name in _HUB_OPTIONS}
        self._processor_settings = getattr(args, "processor_init_kwargs", None)

    @cached_property
    def config(self) -> PreTrainedConfig:
        """Return the config as the model will be loaded with it."""
        if self.loaded is not None:
            return self.loaded.config
        if isinstance(given := self.loading_options.get("config"), PreTrainedConfig):
            return given
        overrides = {name: value for name, value in self.loading_options.items() if name not in _NOT_OF_THE_CONFIG}
        overrides = self.run.base_options(overrides)
        config = AutoConfig.from_pretrained(self.run.base, **overrides)
        if self.run.is_adapter and self.run.record and (trained_with := self.run.record.overrides(config)):
            return AutoConfig.from_pretrained(self.run.base, **trained_with | overrides)
        return config

    @cached_property
    def config_if_any(self) -> PreTrainedConfig | None:
        """`check` needs only a tokenizer, and when training, TRL says what is wrong."""
        with suppress(OSError, ValueError):
            return self.config
        return None

    @property
    def sees_images(self) -> bool:
        return sees_images(self.given_class) or hasattr(self.config_if_any, "vision_config")

    def context(self, tokenizer: Tokenizer) -> int | None:
        if self.config_if_any is not None:
            return context_length(self.config)
        return stated_context_length(tokenizer)

    @cached_property
    def processing_class(self) -> ProcessingClass:
        """Return what TRL would load. Text needs neither a processor nor the libraries that one imports."""
        if self.given_class:
            return self.given_class
        if self.sees_images:
            with suppress(ImportError, OSError, ValueError):
                return AutoProcessor.from_pretrained(self.run.tokenizer_source, **self.hub_options)
        return AutoTokenizer.from_pretrained(self.run.tokenizer_source, **self.hub_options)

    @cached_property
    def processor(self) -> ProcessingClass | None:
        """Return the processor for rows with images. Without one, preparing such a row says what is missing."""
        found = self.given_class
        if found and self._processor_settings:
            raise ValueError("processor_init_kwargs are for loading the processor, and one was given. Unset either.")
        if not found and self.sees_images:
            found = load_processor(self.run.tokenizer_source, self._processor_settings, **self.hub_options)
        return found if sees_images(found) else None

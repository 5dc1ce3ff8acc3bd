"""What can be known of the trainer's model before TRL loads it: its config, its tokenizer and its processor."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from trl_ext.core import AnyDataset, ProcessingClass, Row, Settings
from trl_ext.dialects import sign_of_unread_images
from trl_ext.errors import DataError
from trl_ext.images import sees_images
from trl_ext.model import base_of, load_processing_class, load_processor

_HUB_OPTIONS = ("revision", "trust_remote_code", "token", "cache_dir")


class ModelSource:
    def __init__(self, given: dict[str, Any]) -> None:
        self.model, self.args, self.given_class = given["model"], given["args"], given.get("processing_class")

    @property
    def name(self) -> str:
        return self.model if isinstance(self.model, str) else self.model.config.name_or_path

    @property
    def loading_options(self) -> Row:
        return {"trust_remote_code": self.args.trust_remote_code, **(self.args.model_init_kwargs or {})}

    @property
    def hub_options(self) -> Row:
        return {name: value for name, value in self.loading_options.items() if name in _HUB_OPTIONS}

    @cached_property
    def config(self) -> PreTrainedConfig | None:
        if not isinstance(self.model, str):
            return getattr(self.model, "config", None)
        with suppress(OSError, ValueError):  # TRL says what is wrong
            return AutoConfig.from_pretrained(base_of(self.model), **self.hub_options)
        return None

    @property
    def sees_images(self) -> bool:
        return sees_images(self.given_class) or hasattr(self.config, "vision_config")

    def require_no_unread_images(self, dataset: AnyDataset, settings: Settings) -> None:
        if self.sees_images and (sign := sign_of_unread_images(dataset, settings)):
            raise DataError(sign)

    def processing_class(self) -> ProcessingClass:
        return self.given_class or load_processing_class(self.name, **self.hub_options)

    def processor(self) -> ProcessingClass | None:
        """Return the processor for rows with images. Without one, preparing such a row says what is missing."""
        settings = getattr(self.args, "processor_init_kwargs", None)
        if settings and self.given_class:
            raise ValueError("processor_init_kwargs are for loading the processor, and one was given. Unset either.")
        found = self.given_class or (self.sees_images and load_processor(self.name, settings, **self.hub_options))
        return found if sees_images(found) else None

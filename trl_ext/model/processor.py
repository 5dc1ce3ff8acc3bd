"""Load the processor of a model that sees images."""

from typing import Any

from transformers import AutoProcessor

from trl_ext.core import ProcessingClass, Row
from trl_ext.errors import ModelError


def load_processor(name: str, settings: Row | None = None, **options: Any) -> ProcessingClass:
    """`settings` override the stored ones, and `options` say where the files are."""
    try:
        processor = AutoProcessor.from_pretrained(name, **settings or {}, **options)
    except ImportError as error:
        raise ModelError(
            f"The processor of {name} needs a library that isn't installed. For torchvision: pip install "
            f"'trl-ext[vision]'. {str(error).strip().partition('.')[0]}."
        ) from error
    images = getattr(processor, "image_processor", None)
    known = {*vars(processor), *getattr(getattr(images, "valid_kwargs", None), "__annotations__", ())}
    if unknown := sorted(set(settings or ()) - known):
        raise ValueError(f"processor_init_kwargs has {unknown[0]!r}, which the processor of {name} doesn't take.")
    return processor

"""Read a part that is an image, as TRL, OpenAI, Anthropic, Gemini and Bedrock write it."""

from trl_ext.core import Json, Row, take
from trl_ext.errors import BadRow, from_data
from trl_ext.images import looks_like_an_image

IMAGE_TYPES = ("image", "image_url", "input_image")
GEMINI_FILES = ("inlineData", "inline_data", "fileData", "file_data")
_SOURCES = ("image", "image_url", "url", "path", "source", "base64", *GEMINI_FILES)
_VAGUE = ("value", "content")  # in a tool's result, these may describe an image
_SIZES = ("resized_height", "resized_width", "min_pixels", "max_pixels")  # which Qwen's own loader applies
_KEYS = {*_SOURCES, *_SIZES, "type", "detail", "file_id", "index", "text", "cache_control"}


def is_image_part(item: Json) -> bool:
    """Return whether `item` is unmistakably an image part, as opposed to data about an image."""
    if not isinstance(item, dict) or item.get("type") not in IMAGE_TYPES:
        return False
    return all(key in _KEYS or (key in _VAGUE and looks_like_an_image(value)) for key, value in item.items())


def take_image(part: Row, name: str) -> Json:
    """Remove and return the part's image. None stands for the next one of the row's column.

    >>> take_image({"image": {"format": "png", "source": {"bytes": "iVBOR"}}}, "it")
    'data:image/*;base64,iVBOR'
    """
    part.pop("detail", None)
    part |= {key: None for key in _VAGUE if part.get(key) in ("", "<image>")}
    found = dict(part)
    source = take(part, *_SOURCES, *_VAGUE)
    while isinstance(source, dict):
        found = source
        source = take(dict(found), "source", "s3Location", "data", "bytes", "url", "uri", "fileUri", "file_uri", "path")
        if not str(kind := take(dict(found), "mimeType", "mime_type") or "image/").startswith("image/"):
            raise BadRow(f"{name} has a file of type {from_data(repr(kind))}; of files, only images can be trained")
    if size := next((key for key in _SIZES if take(part | found, key)), None):
        raise BadRow(
            f"{name} sets {size} on an image, and only the processor sizes images; remove it, and resize the file or "
            "set the size of all images in processor_init_kwargs"
        )
    if source is None and found.get("file_id"):
        raise BadRow(f"{name} has an image that only its provider holds; download it, and give its path instead")
    is_base64 = isinstance(source, str) and source in (found.get(key) for key in ("data", "bytes", "base64"))
    return f"data:image/*;base64,{source}" if is_base64 and not source.startswith("data:") else source

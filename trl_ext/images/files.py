"""Turn an image, in whatever form a row has it, into a file with a digest and a size. Nothing is fetched."""

import base64
import filecmp
import io
import os
import re
import stat
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlparse
from urllib.request import url2pathname
from uuid import uuid4

import datasets
import numpy as np
import xxhash
from datasets.fingerprint import get_temporary_cache_files_directory
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from trl_ext.core import Json
from trl_ext.errors import BadRow, DataError, from_data

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # some others would start a program
_URL = re.compile(r"[a-zA-Z][\w+.-]+://")
_BASE64 = re.compile(r"(/9j/|iVBORw|UklGR|R0lGOD)[\w+/=\s]{40,}")  # JPEG, PNG, WebP and GIF, as Ollama takes them
_REMEMBERED = 1 << 18
_THUMBNAIL = (240, 160)


class ImageFile(NamedTuple):
    path: str
    digest: str  # of the file's bytes
    size: tuple[int, int]  # the width and the height, once it is upright


def portable(source: Json, roots: Sequence[Path]) -> Json:
    """Return an image as text that holds anywhere: a path from the root, or a data URL.

    A relative path may start at any root. What is no image is returned as it is, for `inspect_image` to refuse.
    """
    with suppress(BadRow):
        if isinstance(found := _path_or_bytes(source), bytes):
            return f"data:image/*;base64,{base64.b64encode(found).decode()}"
        places = dict.fromkeys((root / name).absolute() for name in (found, found.replace("\\", "/")) for root in roots)
        first, *others = [place for place in places if os.path.isfile(place)] or [next(iter(places))]
        if other := next(
            (other for other in others if not (first.samefile(other) or filecmp.cmp(first, other, False))), None
        ):
            raise DataError(
                f"The image {found!r} may be {first} or {other}, which differ. Write its whole path in the data, or "
                "move the file that isn't meant."
            )
        return str(first)
    return source


def inspect_image(source: Json) -> ImageFile:
    """Read an image's header. One that a row holds itself goes to the cache."""
    if isinstance(found := _path_or_bytes(source), bytes):
        with _reading("an image"):
            size = _upright_size(io.BytesIO(found))
        return ImageFile(_stored(found, digest := xxhash.xxh3_128_hexdigest(found)), digest, size)
    with _reading(_named(path := str(Path(found).absolute()))):
        if not stat.S_ISREG((state := os.stat(path)).st_mode):
            raise OSError("it is no file")
        return _from_header(path, (state.st_mtime_ns, state.st_ctime_ns, state.st_size))


@lru_cache(_REMEMBERED)
def require_pixels(file: ImageFile) -> ImageFile:
    """Decode an image, as a whole header may come before broken pixels."""
    with _reading(_named(file.path)):
        if _pixels(Path(file.path).read_bytes()).size != file.size:
            raise ValueError("its header gives another size or rotation than its pixels have; save it again")
    return file


def decoded_image(file: ImageFile) -> Image.Image:
    """Return the pixels upright and in RGB, with white behind what is transparent."""
    with suppress(OSError):
        if xxhash.xxh3_128_hexdigest(data := Path(file.path).read_bytes()) == file.digest:
            return _pixels(data)
    raise DataError(f"The image {file.path} was changed or removed since the data was prepared. Restore it.")


def thumbnail(path: str) -> str | None:
    """Return a small copy as a data URL, or None if the pixels are broken."""
    with suppress(BadRow), _reading(path):
        (image := _pixels(Path(path).read_bytes())).thumbnail(_THUMBNAIL)
        image.save(buffer := io.BytesIO(), "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return None


def _path_or_bytes(source: Json) -> str | bytes:
    if isinstance(source, dict):  # as `datasets` stores one
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, bytes):
        return source
    if isinstance(source, Image.Image):
        with _reading("an image"):
            _require_few_pixels(source)
            _require_wide_range(source)
            _as_rgb(source).save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return buffer.getvalue()
    if not isinstance(source, str | os.PathLike) or not (text := str(source).strip()):
        raise BadRow("an image is empty, or is none of a path, bytes, a data URL and a PIL image")
    if text.startswith("data:") or _BASE64.fullmatch(text):
        with _reading("an image's data URL"):
            return base64.b64decode(text.rpartition(",")[2])
    if text.startswith("file://"):
        return url2pathname(urlparse(text).path)
    if _URL.match(text):
        raise BadRow(
            f"the image {from_data(text[:300])} is a URL, and none is fetched; download it, and give its path instead"
        )
    return os.path.expanduser(text)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise BadRow(f"{name} does not exist") from None
    except UnidentifiedImageError:
        raise BadRow(f"{name} is broken, or in none of the formats {', '.join(_FORMATS)}; convert it") from None
    except Image.DecompressionBombError:
        raise BadRow(f"{name} has more than {MAX_PIXELS:,} pixels; scale it down") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise BadRow(f"{name} can't be read: {from_data(str(error)[:200])}") from None


def _require_few_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _require_wide_range(image: Image.Image) -> None:
    """Scanners store 12 bits or fewer in a 16-bit file, which doesn't say how many. Only such files are decoded."""
    if image.mode.startswith("I;16"):
        is_narrow = 0 < np.asarray(image).max() < 1 << 12
    elif any(re.search(";16[BLN]", str(tile[3])) for tile in getattr(image, "tile", ())):
        is_narrow = np.asarray(image.convert("RGB")).max() < 1 << 4  # of colour, Pillow keeps the upper 8 bits
    else:
        return
    if is_narrow:
        raise ValueError(
            "its 16-bit values all stay below 4,096, so it would be trained nearly black; scale them to the full "
            "range, or save it with 8 bits"
        )


def _upright_size(file: str | io.BytesIO) -> tuple[int, int]:
    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        Image.open(file, formats=_FORMATS) as image,
    ):
        _require_few_pixels(image)
        # A PNG's own `getexif` decodes it. A TIFF's size is upright already.
        is_turned = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = image.size[::-1] if is_turned else image.size
        _require_wide_range(image)
        return size


@lru_cache(_REMEMBERED)
def _from_header(path: str, version: object) -> ImageFile:
    size = _upright_size(path)
    return ImageFile(path, xxhash.xxh3_128_hexdigest(Path(path).read_bytes()), size)


def _named(path: str) -> str:
    return f"the image {from_data(path[:300])}"


def _pixels(data: bytes) -> Image.Image:
    return _as_rgb(Image.open(io.BytesIO(data), formats=_FORMATS))


def _as_rgb(image: Image.Image) -> Image.Image:
    """A plain conversion would make a black drawing on a clear ground all black, and 16 bits of grey all white."""
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits and no known range; save it with 8 or 16")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _stored(data: bytes, digest: str) -> str:
    root = datasets.config.HF_DATASETS_CACHE if datasets.is_caching_enabled() else get_temporary_cache_files_directory()
    path = Path(root, "trl_ext", "images", digest).absolute()
    if not path.is_file() or path.stat().st_size != len(data):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            (partial := path.with_suffix(f".{uuid4().hex}")).write_bytes(data)
            partial.replace(path)
        except OSError as error:
            raise DataError(
                f"Can't keep the rows' images in {path.parent}: {error}. Free some space, or set HF_DATASETS_CACHE."
            ) from error
    return str(path)

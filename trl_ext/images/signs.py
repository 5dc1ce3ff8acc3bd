"""Tell an image, or the trace of one, from ordinary text."""

import re

from trl_ext.core import Json

_IMAGE_FILE = re.compile(r"(?i)data:image/.*|[^\n]*\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic)", re.DOTALL)
_TAGGED = re.compile(r"<img>([^<>\n]+)</img>")
_OTHER_MARKUP = re.compile(r"</(?!(img|ref|box|quad)>)\w+>")  # those four are Qwen-VL's own
_WRITTEN_BOX = re.compile(r"</bbox>|<bbox>\W*\d")


def looks_like_an_image(value: Json) -> bool:
    if isinstance(value, dict):  # as `datasets` stores one, and a sound too
        return looks_like_an_image(value.get("path")) or looks_like_an_image(value.get("bytes"))
    if isinstance(value, bytes):
        return value.startswith((b"\xff\xd8\xff", b"\x89PNG"))
    return isinstance(value, str) and bool(_IMAGE_FILE.fullmatch(value))


def has_tagged_path(question: str) -> bool:
    """Return whether a question gives an image as Qwen-VL's first format does, and isn't just quoting markup.

    >>> [has_tagged_path(text) for text in ("<img>a.png</img>Who?", "<img>pier</img>", "<a><img>a.png</img></a>")]
    [True, False, False]
    """
    paths = (path.strip() for path in _TAGGED.findall(question))
    is_tagged = any(looks_like_an_image(path) or path.startswith(("http://", "https://", "/")) for path in paths)
    return is_tagged and not _OTHER_MARKUP.search(question)


def grounding_placeholder(text: str, *, is_answer: bool) -> str | None:
    """Return the placeholder in a message that ms-swift would fill from the column `objects`.

    A question may just ask for a `<bbox>` tag, and an answer may write its box in one.
    """
    if "<ref-object>" in text:
        return "<ref-object>"
    return "<bbox>" if is_answer and "<bbox>" in text and not _WRITTEN_BOX.search(text) else None

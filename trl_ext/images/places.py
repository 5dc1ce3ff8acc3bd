"""Where images lie among tokens. Prepared data has a reference at each image's first token, and null elsewhere."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from trl_ext.core import ModelInputs
from trl_ext.images.files import ImageFile


class Placed(NamedTuple):
    start: int
    length: int
    file: ImageFile

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.length)


def reference(file: ImageFile, length: int) -> str:
    return json.dumps([length, *file])


def placed_in(references: Iterable[tuple[int, str | None]]) -> list[Placed]:
    """Read the references, each given with its token's place."""
    found = ((start, json.loads(text)) for start, text in references if text)
    return [
        Placed(start, length, ImageFile(path, digest, tuple(size))) for start, (length, path, digest, size) in found
    ]


def keyed(ids: np.ndarray, images: Iterable[Placed]) -> np.ndarray:
    """Put a number made of its digest in the place of each image's tokens, which are the same for every image.

    >>> keyed(np.array([7, 9, 9, 8]), [Placed(1, 2, ImageFile("a.png", "0a", (8, 8)))]).tolist()
    [7, -11, -11, 8]
    """
    keys = ids.astype(np.int64)
    for image in images:
        keys[image.span] = ~(int(image.file.digest, 16) % (1 << 63))
    return keys


@dataclass(frozen=True)
class BatchImages:
    """The images of a flattened batch. It is no tuple, so that its pixels stay on the host until they are encoded."""

    placed: list[Placed]
    placeholder: int  # the id whose places the model fills with an image's features
    inputs: dict[str, ModelInputs] = field(default_factory=dict)  # what the processor makes of each, by its digest

    @classmethod
    def joined(cls, parts: Sequence[tuple[int, Self]]) -> Self:
        """Join the images of batches, each given with the place at which its batch starts."""
        placed = [image._replace(start=at + image.start) for at, part in parts for image in part.placed]
        inputs = {digest: own for _, part in parts for digest, own in part.inputs.items()}
        return cls(placed, parts[0][1].placeholder, inputs)

    def within(self, places: np.ndarray) -> Self:
        """Return the images of a row that is made of these places."""
        by_start = {image.start: image for image in self.placed}
        found = np.flatnonzero(np.isin(places, list(by_start))).tolist()
        return replace(self, placed=[by_start[places[at]]._replace(start=at) for at in found])

"""What a model's processor makes of images: the tokens that stand for one, and the model's inputs."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import ProcessorMixin

from trl_ext.core import ModelInputs, Row
from trl_ext.errors import BadRow, DataError

Size = tuple[int, int]
# Narrow, as a processor that cuts images into tiles then makes the fewest.
_TRIAL_SIZES = ((256, 60), (56, 256), (1280, 300))


class UnsupportedProcessor(DataError):
    """The processor doesn't just put each image's tokens in the place of a mark."""


@dataclass(frozen=True)
class Layout:
    """What stands for an image. The text at its edges may merge with the text around it, so it stays text."""

    before: str
    ids: tuple[int, ...]
    after: str

    @cached_property
    def array(self) -> np.ndarray:
        return np.array(self.ids, np.int32)


def sees_images(processing_class: object) -> bool:
    return isinstance(processing_class, ProcessorMixin) and hasattr(processing_class, "image_processor")


class Vision:
    def __init__(self, processor: ProcessorMixin) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        self._known: dict[object, list[tuple[float, Layout]]] = defaultdict(list)  # by aspect ratio
        self._layouts: dict[Size, Layout] = {}
        try:
            self._learn()
        except Exception as error:  # a processor's own code
            raise UnsupportedProcessor(
                f"The tokens that {type(processor).__name__} writes for an image can't be laid out in advance: {error}"
            ) from error

    def _learn(self) -> None:
        """Find the form of an image's tokens, and hold it to what the processor makes of a text with two images."""
        self.mark = str(getattr(self.processor, "image_token", None) or "")  # what a chat template writes
        if self.mark not in self.tokenizer.get_added_vocab():
            raise ValueError("it has no image token")
        self.mark_id, self._added = self.tokenizer.convert_tokens_to_ids(self.mark), self.tokenizer.added_tokens_decoder
        self._layouts = {size: self._measured(size) for size in _TRIAL_SIZES}
        first, second, _ = layouts = list(self._layouts.values())
        self.placeholder = int(np.bincount(first.ids).argmax())
        counts = [self._counted(size) for size in _TRIAL_SIZES]
        self._can_count = counts == [layout.ids.count(self.placeholder) for layout in layouts]
        self._is_bare = all(layout == _bare(self.placeholder, len(layout.ids)) for layout in layouts)

        text = "So:\n{}And {}\nWell?"
        output = self._process([text.format(self.mark, self.mark)], [list(map(_blank, _TRIAL_SIZES[:2]))])
        marked = text.format(*(layout.before + self.mark + layout.after for layout in (first, second)))
        parts = iter((first.ids, second.ids))
        expected = [
            id_
            for token in self.tokenizer.encode(marked, add_special_tokens=False)
            for id_ in (next(parts) if token == self.mark_id else [token])
        ]
        if (ids := output.pop("input_ids")).tolist() != [expected]:
            raise ValueError("it changes the text around an image")
        output.pop("attention_mask", None)
        self._type_names = [name for name, value in output.items() if getattr(value, "shape", ())[:2] == ids.shape]
        for name in self._type_names:
            if not torch.equal(output[name].long(), (ids == self.placeholder).long()):
                raise ValueError(f"its {name} depend on more than where the images are")

    @property
    def settings(self) -> str:
        return self.processor.image_processor.to_json_string()

    def layout(self, size: Size) -> Layout:
        """Return what stands for an image of this size. That takes the processor a blank image, so it is spared:

        Of two sizes with equally many tokens and the same layout, all the aspect ratios in between have it too.
        """
        if size in self._layouts:
            return self._layouts[size]
        count, _ = kind = self._kind(size)
        known, ratio = self._known[kind], size[0] / size[1]
        at = bisect_left(known, ratio, key=lambda pair: pair[0])
        if count and self._is_bare:
            layout = _bare(self.placeholder, count)
        elif at < len(known) and (known[at][0] == ratio or (at and known[at - 1][1] == known[at][1])):
            layout = known[at][1]
        else:
            try:
                layout = self._measured(size)
            except Exception as error:  # a processor's own code
                raise BadRow(f"the processor takes no image of {size[0]:,} by {size[1]:,} pixels: {error}") from None
            if layout.ids.count(self.placeholder) == count:
                known.insert(at, (ratio, layout))
        return self._layouts.setdefault(size, layout)

    def expect(self, sizes: Iterable[Size]) -> None:
        """Lay out the narrowest and the widest of each kind first, as those between them then follow."""
        kinds: dict[object, list[Size]] = defaultdict(list)
        for size in sorted(set(sizes) - self._layouts.keys(), key=lambda size: size[0] / size[1]):
            kinds[self._kind(size)].append(size)
        for alike in kinds.values():
            for size in (alike[0], alike[-1]):
                with suppress(BadRow):  # its row says so
                    self.layout(size)

    def _kind(self, size: Size) -> tuple[int | None, bool]:
        return self._counted(size) if self._can_count else None, size[0] >= size[1]

    def _counted(self, size: Size) -> int | None:
        with suppress(Exception):  # not every processor offers it, and `_measured` names what is wrong with a size
            return int(self.processor._get_num_multimodal_tokens(image_sizes=[size[::-1]]).num_image_tokens[0])
        return None

    def _measured(self, size: Size) -> Layout:
        quickly = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}
        ids = self._process([self.mark], [[_blank(size)]], **quickly)["input_ids"][0].tolist()
        tokens = [at for at, id_ in enumerate(ids) if id_ in self._added and self._added[id_].content.strip()]
        start, end = tokens[0], tokens[-1] + 1
        return Layout(self.tokenizer.decode(ids[:start]), tuple(ids[start:end]), self.tokenizer.decode(ids[end:]))

    def _process(self, texts: list[str], images: Sequence[Sequence[Image.Image]], **options: object) -> Row:
        options |= {"return_tensors": "pt", "add_special_tokens": False, "padding": len(texts) > 1}
        return dict(self.processor(text=texts, images=images, **options))

    def model_inputs(self, ids: Tensor, images: Sequence[Sequence[Image.Image]]) -> ModelInputs:
        """Return what the processor would give the model beside `ids`, whose rows have these images."""
        return self.pixel_inputs(ids, images) | {name: (ids == self.placeholder).long() for name in self._type_names}

    def pixel_inputs(self, ids: Tensor, images: Sequence[Sequence[Image.Image]]) -> ModelInputs:
        if not (images := [row for row in images if row]):
            return {}
        output = self._process([self.mark * len(row) for row in images], images)
        prepared, written = (int((each == self.placeholder).sum()) for each in (ids, output["input_ids"]))
        if prepared != written:
            raise DataError(
                f"The processor makes {written:,} tokens of images that were prepared with {prepared:,}. Don't change "
                "its settings once the trainer is built."
            )
        per_token = ("input_ids", "attention_mask", *self._type_names)
        return {name: value for name, value in output.items() if name not in per_token}

    def trial_images(self) -> list[tuple[Image.Image, Tensor]]:
        """Return three images of noise, each with its tokens. The last is the largest."""
        draw = np.random.default_rng(0)
        coarse = (Image.fromarray(draw.integers(0, 256, (4, 4, 3), np.uint8)) for _ in _TRIAL_SIZES)
        return [
            (image.resize(size), torch.tensor(self.layout(size).ids))
            for image, size in zip(coarse, _TRIAL_SIZES, strict=True)
        ]

    def after_a_plain_image(self, text: Sequence[int]) -> ModelInputs:
        """Return the inputs for a text after an image of one colour, which every way of resizing leaves the same."""
        ids = torch.tensor([[*self.layout(_TRIAL_SIZES[0]).ids, *text]])
        return {"input_ids": ids} | self.model_inputs(ids, [[_blank(_TRIAL_SIZES[0])]])


@lru_cache(4096)
def _bare(placeholder: int, count: int) -> Layout:
    return Layout("", (placeholder,) * count, "")


def _blank(size: Size) -> Image.Image:
    return Image.new("RGB", size, (200, 90, 30))

"""Score and generate in batches that fit in the memory that a loaded model leaves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import torch
from accelerate.utils.memory import clear_device_cache
from torch import nn

from trl_ext.core import ModelInputs, untouched
from trl_ext.errors import ModelError
from trl_ext.fold import Scorer, rope_depends_on_length
from trl_ext.memory.device import allocator_capped, is_out_of_memory, keep_to, used_and_free
from trl_ext.memory.forward import TRIAL_ROWS, Footprint, footprints, scoring_footprint, trial_batch
from trl_ext.memory.plan import Need

T = TypeVar("T")
_UNMEASURED_TOKENS = 2048  # Without a limit, a batch of this size isn't worth the trials.
_CHUNKS = [2**n for n in range(13, 3, -1)]


class Batcher:
    """Does work on as many consecutive rows at a time as fit in `limit`, or else in the device's free memory.

    A batch that runs out of memory all the same is halved. Only a `limit` is a reason to refuse a row.
    """

    def __init__(self, model: nn.Module, limit: int | None, *, has_images: bool = False) -> None:
        self.model, self.limit, self.has_images = model, limit, has_images
        # A vision tower isn't measured, so a limit lets it have one row at a time.
        self._most_rows = 1 if has_images and limit else None
        keep_to(limit, model.device)

    def scoring(
        self, scorer: Scorer, widths: Sequence[int], batch_size: int, work: Callable[[slice], T], answer_tokens: int
    ) -> Iterator[T]:
        """Call `work(rows)`. A refusal suggests a limit that also holds answers of `answer_tokens` afterwards."""
        measure, longest = cache(partial(scoring_footprint, scorer)), max(widths, default=0)
        if self.limit and (needed := measure().needed(1, longest)) > self._room:
            later = self._least_to_generate(1, longest, answer_tokens) if answer_tokens else 0
            raise self._refusal(Need(needed, f"Scoring an example of {longest:,} tokens", "lower max_length"), later)
        return self._in_batches(widths, batch_size, lambda rows, width: measure().needed(rows, width), work)

    def read_the_memory_again(self) -> None:
        """Training may have taken more of it since the last work."""
        vars(self).pop("_used_and_free", None)

    def require_answer(self, width: int, new_tokens: int) -> None:
        if self.limit and (needed := self._least_to_generate(1, width, new_tokens)) > self._room:
            what = f"An answer of up to {new_tokens:,} tokens to a prompt of {width:,}"
            raise self._refusal(Need(needed, what, "lower max_new_tokens or max_length"))

    def generating(self, widths: Sequence[int], new_tokens: int, work: Callable[[slice, int | None], T]) -> Iterator[T]:
        """Call `work(rows, prefill_chunk_size)`. Chunks come before fewer rows, as each new token reads all weights."""

        def needed(rows: int, width: int) -> int:
            whole = self._to_generate(rows, width, new_tokens, None)
            return whole if whole <= self._room else self._least_to_generate(rows, width, new_tokens)

        def with_a_chunk(span: slice) -> T:
            rows, width = len(widths[span]), max(widths[span])
            for chunk in self._chunks_for(width):
                if self._fits(partial(self._to_generate, new_tokens=new_tokens, chunk=chunk), rows, width):
                    break
            with _one_product_in_the_head(self.model):
                return work(span, chunk)

        return self._in_batches(widths, len(widths), needed, with_a_chunk)

    def _in_batches(
        self, widths: Sequence[int], batch_size: int, needed: Callable[[int, int], int], work: Callable[[slice], T]
    ) -> Iterator[T]:
        start = 0
        while start < len(widths):
            rows = min(len(widths) - start, batch_size, self._most_rows or batch_size)
            while rows > 1 and not self._fits(needed, rows, max(widths[start : start + rows])):
                rows -= 1
            try:
                with allocator_capped(self.limit, self.model.device):
                    result = work(slice(start, start + rows))
            except RuntimeError as error:
                if rows == 1 or not is_out_of_memory(error):
                    raise
            else:
                yield result
                start += rows
                continue
            self._most_rows = rows // 2
            clear_device_cache(garbage_collection=True)  # only now, as the error held the batch's tensors

    def _fits(self, needed: Callable[[int, int], int], rows: int, width: int) -> bool:
        if self.limit:
            return needed(rows, width) <= self._room
        with suppress(Exception):  # a model that can't be traced may still run
            return self.has_images or rows * width <= _UNMEASURED_TOKENS or needed(rows, width) <= self._room
        return True

    @cached_property
    def _used_and_free(self) -> tuple[int, int]:
        """This is first read after a trial, which loads libraries and touches the weights."""
        return used_and_free(self.model.device)

    @property
    def _room(self) -> int:
        used, free = self._used_and_free
        return min(free, self.limit - used) if self.limit else free

    def _refusal(self, need: Need, needed_later: int = 0) -> ModelError:
        used = self._used_and_free[0]
        runtime = max(used - sum(weight.nbytes for weight in self.model.parameters()), 0)
        return ModelError(need.refusal(used, used + self._room, used + max(need.size, needed_later), runtime))

    def _generate(self, batch: ModelInputs, **options: Any) -> Any:
        """Write exactly two tokens, which takes one pass over the prompts and one over the cache."""
        options |= {"min_new_tokens": 2, "max_new_tokens": 2, "eos_token_id": 0, "pad_token_id": 0}
        with _one_product_in_the_head(self.model):
            return self.model.generate(**batch, **options, do_sample=False, num_beams=1, use_cache=True)

    @cached_property
    def _passes(self) -> list[Footprint]:
        return footprints(self.model, self._generate)

    def _to_generate(self, rows: int, width: int, new_tokens: int, chunk: int | None) -> int:
        prefill, decoding = self._passes[0], self._passes[-1]
        # A row's logits and recurrent states don't grow with its tokens.
        of_rows = int(decoding.lines.fixed.max() * max(rows / TRIAL_ROWS - 1, 0))
        with_the_cache = decoding.needed(rows, width + new_tokens)
        if chunk is None:
            return of_rows + max(prefill.needed(rows, width), with_the_cache)
        return of_rows + prefill.needed(rows, chunk, width) + with_the_cache

    def _least_to_generate(self, rows: int, width: int, new_tokens: int) -> int:
        return min(self._to_generate(rows, width, new_tokens, chunk) for chunk in self._chunks_for(width))

    def _chunks_for(self, width: int) -> Iterator[int | None]:
        yield None
        if self._prefills_in_chunks:
            yield from (chunk for chunk in _CHUNKS if chunk < width)

    @cached_property
    def _prefills_in_chunks(self) -> bool:
        """Whether chunks give the whole prompt's logits. Some layers start anew at each, and an image must be whole."""
        model = self.model
        if self.has_images or rope_depends_on_length(model):
            return False
        batch, options = trial_batch(10, model.device), {"return_dict_in_generate": True, "output_logits": True}
        with untouched(model, model.device):
            whole = self._generate(batch, **options).logits[0]
            try:
                chunked = self._generate(batch, **options, prefill_chunk_size=4).logits[0]
            except Exception:  # the model's cache takes only one token at a time
                return False
        is_exact = model.dtype == torch.float32 and not torch.is_autocast_enabled(model.device.type)
        return bool((chunked - whole).norm() <= (1e-3 if is_exact else 0.03) * whole.norm())


def _one_product_in_the_head(model: nn.Module) -> AbstractContextManager[object]:
    """The prompts' last positions are a strided view, for which a CPU copies a bfloat16 LM head once for each row."""
    if (head := model.get_output_embeddings()) is None:
        return nullcontext()
    return head.register_forward_pre_hook(lambda _, args: tuple(part.contiguous() for part in args))

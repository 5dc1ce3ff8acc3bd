"""Talk to a run, a checkpoint or an export."""

import sys
from collections.abc import Callable, Sequence

import torch
from PIL import Image
from transformers import BatchEncoding, TextStreamer

from trl_ext.core import Row, Settings, Tokenizer, chat_template_of, context_length, tokenizer_of
from trl_ext.errors import BadRow, DataError, UsageError, usage_errors, warn
from trl_ext.evaluation.evaluator import settings_of_run
from trl_ext.images import decoded_image, inspect_image, require_pixels, sees_images
from trl_ext.model import load_processor, plain_generation
from trl_ext.runs import Run


class _Streamer(TextStreamer):
    """Hands an answer on as it grows, without its stop token."""

    def __init__(self, tokenizer: Tokenizer, stops: list[int], show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self.stops, self.show = stops, show

    def put(self, value: torch.Tensor) -> None:
        if value.ndim > 1 or int(value[0]) not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(f"{text}\n" if stream_end else text)


class Conversation:
    """`history` has the messages so far. Without a `system_prompt`, the run's own opens it."""

    def __init__(self, run: Run, system_prompt: str | None, *, trust_remote_code: bool) -> None:
        if run.folder.is_dir() and not run.has_model:
            raise UsageError(f"{run} holds no model. If its run didn't finish, train again or name a checkpoint.")
        self.run = run
        self._trust: Row = {"trust_remote_code": trust_remote_code}
        with usage_errors(f"Can't load {run}{'' if run.folder.exists() else ', which is no folder here'}: "):
            self.processor = run.load_processing_class(**self._trust)
            if not chat_template_of(self.processor):
                raise UsageError(f"{run} has no chat template, so it can't be asked questions.")
            self.model = run.load_model(**self._trust).eval()
        self.system_prompt = settings_of_run(run, Settings()).system_prompt if system_prompt is None else system_prompt
        self.stops = run.stop_ids(self.model, tokenizer_of(self.processor))
        self.history: list[Row] = []

    def ask(
        self,
        question: str,
        images: Sequence[Image.Image],
        max_new_tokens: int,
        temperature: float,
        show: Callable[[str], None],
    ) -> None:
        """`show` gets each piece of the answer. Raise `DataError` if the context has no room for one."""
        if images and not sees_images(self.processor):
            with usage_errors():
                self.processor = load_processor(self.run.tokenizer_source, **self._trust)
            if not sees_images(self.processor):
                raise UsageError(f"{self.run} takes no images.")
        self.history.append({"role": "user", "content": question, "images": images})
        prompt, tokenizer = self._prompt(), tokenizer_of(self.processor)
        length, context = prompt["input_ids"].shape[1], context_length(self.model.config) or sys.maxsize
        room = min(max_new_tokens, context - length)
        if room < 1:
            raise DataError(f"The chat has {length:,} tokens, which leaves no room in the context of {context:,}.")
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        with plain_generation(self.model):
            written = self.model.generate(
                **prompt.to(self.model.device),
                max_new_tokens=room,
                eos_token_id=self.stops,
                pad_token_id=self.stops[0],
                use_cache=True,
                streamer=_Streamer(tokenizer, self.stops, show),
                **sampling,
            )[0, length:].tolist()
        if written[-1] not in self.stops:
            warn(f"The answer was cut after {room:,} tokens, as it didn't stop.")
        text = tokenizer.decode([token for token in written if token not in self.stops])
        self.history.append({"role": "assistant", "content": text})

    def _prompt(self) -> BatchEncoding:
        def content(message: Row) -> str | list[Row]:
            if not sees_images(self.processor):
                return message["content"]
            images = [{"type": "image", "image": image} for image in message.get("images", ())]
            return [*images, {"type": "text", "text": message["content"]}]

        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        messages = [{"role": message["role"], "content": content(message)} for message in [*system, *self.history]]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.processor.apply_chat_template(messages, **self.run.chat_template_kwargs | options)


def open_image(path: str) -> Image.Image:
    try:
        return decoded_image(require_pixels(inspect_image(path)))
    except BadRow as problem:
        raise UsageError(f"Not added, as {problem}.") from None

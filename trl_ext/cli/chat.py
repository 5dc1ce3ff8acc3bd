"""`trl-ext chat`."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image
from transformers import BatchEncoding, TextStreamer

from trl_ext.cli.flags import own_parser
from trl_ext.cli.status import PASSED, UsageError, usage_errors
from trl_ext.core import ProcessingClass, Row, Settings, chat_template_of, context_length, tokenizer_of
from trl_ext.errors import BadRow, DataError, warn
from trl_ext.evaluation import forget_generation_config, settings_of_run
from trl_ext.images import decoded_image, inspect_image, require_pixels, sees_images
from trl_ext.model import load_model, load_processing_class, load_processor, trained_stop_ids
from trl_ext.report import printable


class _Printer(TextStreamer):
    """Prints an answer as it grows, without its stop token or anything that could act on the terminal."""

    stops: list[int]

    def put(self, value: torch.Tensor) -> None:
        if value.ndim > 1 or int(value[0]) not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print("\t".join(map(printable, text.split("\t"))), end="\n" if stream_end else "", flush=True)


def run(arguments: list[str]) -> int:
    asked = own_parser("chat").parse_args(arguments)
    if asked.max_new_tokens < 1 or not asked.temperature >= 0:
        raise UsageError("--max_new_tokens must be at least 1, and --temperature at least 0.")
    if Path(asked.run).is_dir() and not any(Path(asked.run).glob("*config.json")):
        raise UsageError(f"{asked.run} holds no model. If its run didn't finish, train again or name a checkpoint.")
    absent = "" if Path(asked.run).exists() else ", which is no folder here"
    with usage_errors(f"Can't load {asked.run}{absent}: "):
        system = settings_of_run(asked.run, Settings()).system_prompt
        processor = load_processing_class(asked.run, trust_remote_code=asked.trust_remote_code)
        tokenizer, opening = tokenizer_of(processor), list(map(_image, asked.image))
        if not chat_template_of(processor):
            raise UsageError(f"{asked.run} has no chat template, so it can't be asked questions.")
        model = load_model(asked.run, trust_remote_code=asked.trust_remote_code).eval()
    printer = _Printer(tokenizer, skip_prompt=True)
    printer.stops, context = trained_stop_ids(asked.run, model, tokenizer), context_length(model.config) or sys.maxsize
    forget_generation_config(model)
    sampling = {"do_sample": True, "temperature": asked.temperature, "top_k": 0} if asked.temperature else {}
    system = system if asked.system_prompt is None else asked.system_prompt
    history: list[Row] = []
    for question, images in _questions(history):
        images = images if history else opening + images
        if images and not sees_images(processor):
            with usage_errors():
                processor = load_processor(asked.run, trust_remote_code=asked.trust_remote_code)
            if not sees_images(processor):
                raise UsageError(f"{asked.run} takes no images.")
        history.append({"role": "user", "content": question, "images": images})
        prompt = _prompt(processor, [{"role": "system", "content": system}, *history] if system else history)
        if (room := min(asked.max_new_tokens, context - (length := prompt["input_ids"].shape[1]))) < 1:
            cause = f"The chat has {length:,} tokens, which leaves no room in the context of {context:,}."
            if not sys.stdin.isatty():  # skipping it would shift the answers against the questions
                raise DataError(f"{cause} Shorten the question that begins {question[:40]!r}.")
            warn(f"{cause} Starting anew.")
            history.clear()
            continue
        written = model.generate(
            **prompt.to(model.device),
            max_new_tokens=room,
            eos_token_id=printer.stops,
            pad_token_id=printer.stops[0],
            use_cache=True,
            streamer=printer,
            **sampling,
        )[0, length:].tolist()
        if written[-1] not in printer.stops:
            warn(f"The answer was cut after {room:,} tokens, as it didn't stop.")
        text = tokenizer.decode([token for token in written if token not in printer.stops])
        history.append({"role": "assistant", "content": text})
    return PASSED


def _prompt(processor: ProcessingClass, history: list[Row]) -> BatchEncoding:
    def content(message: Row) -> str | list[Row]:
        images = [{"type": "image", "image": image} for image in message.get("images", ())]
        return [*images, {"type": "text", "text": message["content"]}] if sees_images(processor) else message["content"]

    messages = [{"role": message["role"], "content": content(message)} for message in history]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def _image(path: str) -> Image.Image:
    try:
        return decoded_image(require_pixels(inspect_image(path)))
    except BadRow as problem:
        raise UsageError(f"Not added, as {problem}.") from None


def _as_dropped(text: str) -> str:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    with suppress(ValueError):
        return " ".join(shlex.split(text)) if not Path(text).exists() else text
    return text


def _questions(history: list[Row]) -> Iterator[tuple[str, list[Image.Image]]]:
    """Yield each question with its images, and clear the history where a new chat begins."""
    images: list[Image.Image] = []
    for line in _lines(history):
        if not line.startswith("/image "):
            yield line, images
            images = []
            continue
        try:
            images.append(_image(_as_dropped(line.removeprefix("/image ").strip())))
        except UsageError as error:
            if not sys.stdin.isatty():
                raise
            warn(str(error))


def _lines(history: list[Row]) -> Iterator[str]:
    """Yield each line, and clear the history where a new chat begins."""
    if not sys.stdin.isatty():
        for line in filter(None, map(str.strip, sys.stdin)):
            history.clear()
            yield line
        return
    print("An empty line starts a new chat, `/image FILE` adds an image to the next question, and Ctrl-D ends.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> ").strip():
                yield line
            else:
                history.clear()
    print()

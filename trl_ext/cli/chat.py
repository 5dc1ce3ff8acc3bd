"""`trl-ext chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from transformers import TextStreamer

from trl_ext.cli.flags import own_parser
from trl_ext.cli.status import PASSED, UsageError, usage_errors
from trl_ext.core import Row, Settings, context_length, tokenizer_of
from trl_ext.errors import DataError, warn
from trl_ext.evaluation import forget_generation_config, settings_of_run
from trl_ext.model import load_model, load_processing_class, trained_stop_ids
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
        tokenizer = tokenizer_of(load_processing_class(asked.run, trust_remote_code=asked.trust_remote_code))
        if not tokenizer.chat_template:
            raise UsageError(f"{asked.run} has no chat template, so it can't be asked questions.")
        model = load_model(asked.run, trust_remote_code=asked.trust_remote_code).eval()
    printer = _Printer(tokenizer, skip_prompt=True)
    printer.stops, context = trained_stop_ids(asked.run, model, tokenizer), context_length(model.config) or sys.maxsize
    forget_generation_config(model)
    sampling = {"do_sample": True, "temperature": asked.temperature, "top_k": 0} if asked.temperature else {}
    system = system if asked.system_prompt is None else asked.system_prompt
    history: list[Row] = []
    for question in _questions(history):
        history.append({"role": "user", "content": question})
        messages = [{"role": "system", "content": system}, *history] if system else history
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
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


def _questions(history: list[Row]) -> Iterator[str]:
    """Yield each question, and clear the history where a new chat begins."""
    if not sys.stdin.isatty():
        for line in filter(None, map(str.strip, sys.stdin)):
            history.clear()
            yield line
        return
    print("An empty line starts a new chat, and Ctrl-D ends.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> ").strip():
                yield line
            else:
                history.clear()
    print()

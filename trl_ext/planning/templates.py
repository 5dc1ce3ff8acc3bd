"""Suggest one of TRL's templates, where the model has none or its own can't write the data."""

import copy
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from datasets import Dataset

from trl_ext.core import AnyDataset, ProcessingClass, Settings, Tokenizer, shipped_templates, tokenizer_of
from trl_ext.errors import BadRow, DataError
from trl_ext.load import first_rows, select_rows
from trl_ext.model import require_whole_stops
from trl_ext.prepare import Preparation
from trl_ext.render import ChatTemplate

_TRIED, _ROWS = 12, 50
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]+>|<\w+_of_\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]")


def template_suggestion(
    processing_class: ProcessingClass, rows: AnyDataset, settings: Settings, failed_rows: Sequence[int]
) -> str:
    """Return a flag to paste. Each candidate is tried on the first rows, and on those that failed."""
    tokenizer, settings = copy.copy(tokenizer_of(processing_class)), replace(settings, source_shares=None)
    with warnings.catch_warnings(action="ignore"):
        rows = rows if isinstance(rows, Dataset) else first_rows(rows, settings)
        rows = select_rows(rows, np.intersect1d([*range(_ROWS), *failed_rows], range(len(rows))), keep_skipped=False)
        for name, template in _likeliest(tokenizer)[:_TRIED]:
            tokenizer.chat_template = template
            with suppress(ValueError):
                require_whole_stops(tokenizer, Preparation(rows, tokenizer, settings, "train").run().report.stop_tokens)
                return f"One of TRL's templates fits this tokenizer and these rows. Add: --chat_template_path {name}"
    return (
        "None of TRL's templates was found to fit this tokenizer and these rows. Another model's template brings its "
        "tokens along, as with: --chat_template_path Qwen/Qwen2.5-0.5B-Instruct"
    )


def control_tokens_of(processing_class: ProcessingClass) -> set[str]:
    """Return those that the chat template writes around a question."""
    with suppress(BadRow, DataError):  # preparation says what is wrong with the template
        prompt = ChatTemplate(processing_class, False, {}).first_prompt()
        added = tokenizer_of(processing_class).get_added_vocab()
        return {*_CONTROL_TOKEN.findall(prompt), *(token for token in added if token.strip() and token in prompt)}
    return set()


def _likeliest(tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """Put first the templates whose control tokens the tokenizer has, and of those the shortest."""
    known = set(tokenizer.get_added_vocab())

    def rank(item: tuple[str, str]) -> tuple[int, int, int]:
        used = set(_CONTROL_TOKEN.findall(item[1]))
        return len(used - known), -min(len(used & known), 2), len(item[1])

    return sorted(((name, file.read_text(encoding="utf-8")) for name, file in shipped_templates().items()), key=rank)

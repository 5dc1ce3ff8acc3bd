"""Suggest one of TRL's templates, where the model has none or its own can't write the data."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np
from datasets import Dataset

from trl_ext.cli.inputs import load_tokenizer, settings_of, splits_of
from trl_ext.cli.options import Options
from trl_ext.cli.status import UsageError
from trl_ext.core import Tokenizer, shipped_templates
from trl_ext.errors import DataError
from trl_ext.load import first_rows, select_rows
from trl_ext.model import require_whole_stops
from trl_ext.prepare import Preparation

_TRIED, _ROWS = 12, 50
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]+>|<\w+_of_\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]")


def template_suggestion(options: Options, failure: str) -> str | None:
    """Return a flag to paste, if `failure` asks for another template. Each candidate is tried on some of the rows."""
    if "chat_template_path" not in failure:
        return None
    with suppress(DataError, UsageError), warnings.catch_warnings(action="ignore"):
        tokenizer, rows = load_tokenizer(options), splits_of(options)["train"]
        settings = replace(settings_of(options, tokenizer), source_shares=None)
        rows = rows if isinstance(rows, Dataset) else first_rows(rows, settings)
        named = {int(number) for number in re.findall(r"\brow (\d+)", failure)}
        rows = select_rows(rows, np.intersect1d([*range(_ROWS), *named], range(len(rows))), keep_skipped=False)
        for name, template in _likeliest(tokenizer)[:_TRIED]:
            tokenizer.chat_template = template
            with suppress(DataError, ValueError):
                require_whole_stops(tokenizer, Preparation(rows, tokenizer, settings, "train").run().report.stop_tokens)
                return f"One of TRL's templates fits this tokenizer and these rows. Add: --chat_template_path {name}"
        return (
            "None of TRL's templates was found to fit this tokenizer and these rows. Another model's template brings "
            "its tokens along, as with: --chat_template_path Qwen/Qwen2.5-0.5B-Instruct"
        )
    return None


def _likeliest(tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """Put first the templates whose control tokens the tokenizer has, and of those the shortest."""
    known = set(tokenizer.get_added_vocab())

    def rank(item: tuple[str, str]) -> tuple[int, int, int]:
        used = set(_CONTROL_TOKEN.findall(item[1]))
        return len(used - known), -min(len(used & known), 2), len(item[1])

    return sorted(((name, file.read_text(encoding="utf-8")) for name, file in shipped_templates().items()), key=rank)

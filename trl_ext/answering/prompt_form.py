"""How a run's rows became prompts, so that rows without answers can become the same ones."""

import re
from dataclasses import dataclass, field
from itertools import islice

from trl_ext.answering.questions import questions_in
from trl_ext.core import column_names, plain_name, tokenizer_of
from trl_ext.dialects import Text
from trl_ext.load import finished_shape, loadings_of, origin_of, readable_rows
from trl_ext.prepare import Prepared
from trl_ext.render import Renderer


@dataclass(frozen=True)
class PromptForm:
    formats: list[str] = field(default_factory=list)  # of the rows, such as "Alpaca"
    is_plain: bool = False  # whether a lone question is text to continue, and no chat
    # A completion's first characters decide how the end of its prompt is tokenized. Only their form is kept.
    completion_start: str | None = None
    unread: list[str] = field(default_factory=list)  # the columns of the user's own dataset that were only data
    is_known: bool = True  # what a function or the user's own ids put around a question is not

    @classmethod
    def of(cls, prepared: Prepared) -> "PromptForm":
        preparation = prepared.preparation
        rows, settings, names = preparation.original, preparation.settings, column_names(preparation.original)
        if origin_of(rows).prepared:  # a folder has the report of its rows, and only their ids
            is_plain = not _has_turns(prepared)
            return cls(
                formats_in(prepared.report.columns), is_plain, _start_of_an_answer(prepared) if is_plain else None
            )
        if preparation.formatting_func or "input_ids" in names:
            return cls(is_plain=not _has_turns(prepared), is_known=False)
        own = finished_shape(rows, settings, names)
        formats = [own] if own else sorted(each.format for each in loadings_of(rows) if each.format)
        unread = [name for name in names if own and plain_name(name) in prepared.unread]
        row = next(filter(None, readable_rows(rows, settings)), None)
        if not isinstance(row, Text):
            return cls(formats, unread=unread)
        if row.prompt_length:
            return cls(formats, True, _start_of(row.text[row.prompt_length :]), unread)
        return cls(formats, not _has_turns(prepared), _start_of_an_answer(prepared), unread)

    def as_text(self, prompt: str) -> Text:
        """Return a plain prompt with a stand-in for its completion."""
        start = self.completion_start or " A"
        is_spaced_twice = prompt[-1].isspace() and not self.completion_start
        return Text(prompt + (start.lstrip() if is_spaced_twice else start), len(prompt))


def formats_in(columns: dict[str, str]) -> list[str]:
    """Return those of TRL's plain formats that the readings of a data report show."""
    shown = {"plain text": "text", "the completion": "prompt/completion"}
    return sorted({shown[reading] for reading in columns.values() if reading in shown})


def _has_turns(prepared: Prepared) -> bool:
    """Whether the first example has what the chat template writes before an answer."""
    preparation = prepared.preparation
    header = Renderer(preparation.processing_class, preparation.settings).header
    first: list[int] = next((table["input_ids"][0].as_py() for table, _ in prepared.examples() if len(table)), [])
    return bool(header) and header in tokenizer_of(preparation.processing_class).decode(first)


def _start_of_an_answer(prepared: Prepared) -> str | None:
    if prepared.report.loss_on == "every token":
        return None
    first = next(questions_in(islice(prepared.examples(), 1), None), None)
    return first and _start_of(tokenizer_of(prepared.preparation.processing_class).decode(first.reference))


def _start_of(completion: str) -> str:
    start = completion[: len(completion) - len(completion.lstrip()) + 1]
    return re.sub(r"\d", "1", re.sub(r"[^\W\d]", "A", start)) or "A"

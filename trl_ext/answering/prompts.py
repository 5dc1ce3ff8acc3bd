"""Make the prompts of rows that have no answers, by the stages that prepared the run's own rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import pyarrow as pa
from datasets import Dataset

from trl_ext.answering.generation import Prompt
from trl_ext.answering.prompt_form import PromptForm
from trl_ext.answering.questions import questions_in
from trl_ext.core import ProcessingClass, RawRows, Settings, numbered, read_batches
from trl_ext.dialects import IMAGE_MARK, MARK_COLUMNS, MEDIA, TYPED_MARK, Chat, Message, RowReader, Text, images_of
from trl_ext.errors import DROP_HINT, BadRow, DataError
from trl_ext.images import Vision
from trl_ext.load import NUMBER, STAND_IN, Origin, origin_of, scope_of
from trl_ext.prepare import Pipeline

_OF_A_PROMPT = ("chat_template_kwargs", "sanitize_control_tokens", "on_unrendered", "tokenizer_engine")


class Asked(NamedTuple):
    number: int  # of its row, as that was given
    prompt: Prompt
    chat: Chat | None  # with the stand-in answer, unless the row is plain text


def prompts_of(
    rows: Dataset, processor: ProcessingClass, settings: Settings, vision: Vision | None, form: PromptForm
) -> Iterator[Asked]:
    """Yield the prompt of each row's last answer."""
    marks = [name for name in MARK_COLUMNS if name not in MEDIA]  # which would leave a row out of training
    reading = replace(settings, ignore_columns=[*(settings.ignore_columns or ()), *marks])
    if form.is_plain:
        reading = replace(reading, system_prompt=None, prompt_as_chat=False)
    elif form.is_known:
        reading = replace(reading, prompt_as_chat=True)
    reader = RowReader(rows.column_names, reading, scope_of(rows, reading, sees_images=bool(vision)))
    kept = {name: getattr(settings, name) for name in _OF_A_PROMPT}
    plain = Settings(max_length=None, on_bad_rows="drop", **kept)
    pipeline = Pipeline(processor, plain, ["messages"], "", Origin(), rows.data.nbytes, vision=vision)
    columns = [name for name in rows.column_names if name in reader.columns]
    for batch, first in numbered(read_batches(rows, [NUMBER, *columns])):
        table = cast(pa.Table, batch)
        numbers, raw = table[NUMBER].to_pylist(), RawRows(table.select(columns), first)
        read = [_with_a_stand_in(row, form, settings, bool(vision)) for row in reader(raw).rows]
        fitted, outcomes = pipeline.run_on(read)
        found = {int(each.row): each for each in questions_in([(fitted.table(), list(map(str, fitted.rows)))], None)}
        for at, (row, outcome) in enumerate(zip(read, outcomes, strict=True)):
            question = found.get(at)
            if question and len(question.prompt) < (settings.context or math.inf):
                yield Asked(numbers[at], question.as_prompt, row if isinstance(row, Chat) else None)
            elif settings.on_bad_rows == "error":
                problem = outcome if isinstance(outcome, BadRow) else "it has no prompt"
                if question:
                    problem = (
                        f"its {len(question.prompt):,} tokens leave no room in the context of {settings.context:,}"
                    )
                raise DataError(f"{origin_of(rows).place(raw.first + at)}: {problem}. {DROP_HINT}")


def _with_a_stand_in(
    row: Chat | Text | BadRow, form: PromptForm, settings: Settings, sees_images: bool
) -> Chat | Text | BadRow:
    if isinstance(row, BadRow):
        return row
    messages: list[Message] = (
        list(row.messages) if isinstance(row, Chat) else [{"role": "user", "content": row.text[: row.prompt_length]}]
    )
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    images = images_of(row)
    if images and not sees_images:
        return BadRow("it has an image, and the model takes none")
    if not images and not any(str(each.get("content") or "").strip() for each in messages if each["role"] != "system"):
        return BadRow("its prompt is blank")
    if isinstance(row, Text) or (form.is_plain and len(messages) == 1):
        prompt = messages[0]["content"].replace(IMAGE_MARK, TYPED_MARK)
        if marker := settings.response_template:  # the text may have its answer already
            prompt = "".join(prompt.rpartition(marker)[:2]) or prompt
            form = replace(form, completion_start=None) if prompt[-1].isspace() else form
        return replace(form.as_text(prompt), images=images)
    answer: Message = {"role": "assistant", "content": STAND_IN}
    return replace(row, messages=[*messages, answer], prompt_length=len(messages), left_out=None)

"""The held-out rows as examples to score, and as questions to answer."""

import warnings
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from trl_ext.core import ProcessingClass, Settings, Tokenizer, as_text, collect, list_array, offsets_of, tokenizer_of
from trl_ext.dialects import IMAGE_MARK, SYSTEM_ROLES, Chat, Text
from trl_ext.errors import DataError, DataWarning
from trl_ext.evaluation.answers import Question, questions_in
from trl_ext.load import origin_of, readable_rows
from trl_ext.prepare import Preparation, Prepared


def single_examples(prepared: Prepared, settings: Settings) -> tuple[Dataset, list[str]]:
    """Take packs apart, which gives each row's loss, and name each example's row."""
    if settings.joins_examples:
        return prepared.dataset, [f"pack {number}" for number in range(len(prepared.dataset))]
    tables, places = [], []
    for table, rows in prepared.examples():
        if "seq_lengths" in table.column_names:
            lengths = table["seq_lengths"].combine_chunks()
            rows = [rows[index] for index in pc.list_parent_indices(lengths).to_pylist()]
            edges = offsets_of(lengths.flatten())
            table = pa.table(
                {name: list_array(table[name].combine_chunks().flatten(), edges) for name in table.column_names[:-1]}
            )
        tables.append(table)
        places += rows
    return collect(tables, tables[0].schema), places


def held_out_questions(
    rows: Dataset, tokenizer: ProcessingClass, settings: Settings, stops: list[int], count: int
) -> list[Question]:
    """Choose the questions to answer. Chats have some even when the loss is on every token; plain text has none."""
    if not origin_of(rows).prepared and not settings.response_template:
        settings = replace(settings, assistant_only_loss=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)
            prepared = Preparation(
                rows, tokenizer, replace(settings, max_masked_fraction=1, prompt_loss_weight=0), "eval"
            ).run()
    except DataError:
        return []
    examples, places = single_examples(prepared, replace(settings, packing=False))
    questions, origin = questions_in(examples, places, stops, count, settings.seed), origin_of(rows)
    names = {question.row for question in questions}
    read = {
        name: row for number, row in enumerate(readable_rows(rows, settings)) if (name := origin.name(number)) in names
    }
    return [each._replace(asked=_asked(each, read.get(each.row), tokenizer_of(tokenizer))) for each in questions]


def _asked(question: Question, row: Chat | Text | None, tokenizer: Tokenizer) -> str:
    """Return the row's last message that is in the prompt and isn't the model's. Without one, return the prompt."""
    prompt, asked, at = tokenizer.decode(question.prompt), None, 0
    for message in row.messages if isinstance(row, Chat) else ():
        text = as_text(message.get("content") or "", "a message", objects=True)
        piece = max(text.split(IMAGE_MARK), key=len).strip()
        if message["role"] not in SYSTEM_ROLES and (found := prompt.find(piece, at)) >= 0:
            at = found + len(piece)
            asked = asked if message["role"] == "assistant" else text.replace(IMAGE_MARK, "").strip()
    images = [f"[image {Path(image.file.path).name}]" for image in question.images]
    return " ".join([*images, tokenizer.decode(question.prompt, skip_special_tokens=True) if asked is None else asked])

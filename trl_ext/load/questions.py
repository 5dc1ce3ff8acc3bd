"""Ask what the prompt and the answer are, where a column that isn't read looks like part of the task."""

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import cast

import pyarrow as pa
from datasets import Dataset

from trl_ext.core import (
    SOURCE_NAME,
    AnyDataset,
    Json,
    Row,
    Settings,
    column_names,
    plain_name,
    python_rows,
    read_batches,
)
from trl_ext.dialects import (
    IMAGE_COLUMNS,
    MARK_COLUMNS,
    Chat,
    RowReader,
    Text,
    as_number,
    is_blank,
    shape_of,
    texts_in,
    words_in,
)
from trl_ext.errors import BadRow, DataError
from trl_ext.load.loaded import formats_with, loadings_of
from trl_ext.load.names import how_to_name, unknown_columns
from trl_ext.load.origin import origin_of
from trl_ext.load.scope import rows_in, scope_of
from trl_ext.load.templates import TEMPLATES

_CONVERSATIONS = {"messages", "ShareGPT", "conversation", "Gemini", TEMPLATES}
# These go by the last word of a name that says what the column is.
_OF_THE_PROMPT = re.compile(
    r"(question|instruction|prompt|problem|task|input|passage|paragraph|article|context|document|schema|table"
    r"|choice|option)s?|query|queries|history|docs|content|body|chunk|op[a-e]|[a-d]"
)
_OF_THE_ANSWER = re.compile(r"(answer|response|output|solution|completion|target|message|conversation)s?|cot")
_QUESTIONS = ("question", "instruction", "query", "prompt", "input")
_METADATA = re.compile(
    r"(id|idx|index|uuid|guid|key|hash|ur[li]|link|source|src|origin|dataset|subset|set|split|partition|dump|file|path"
    r"|filename|name|title|author|licen[cs]e|date|time|timestamp|created|updated|added|at|year|lang|language|meta"
    r"|metadata|version|length|len|size|count|token|word|page|line|chunk|unnamed)s?"
)
_ONLY_ITS_FORM = re.compile(r"text|body|content|html|markdown|md|json|str|list|\d+|[a-e]")
_ABOUT_ANOTHER = ("original", "source", "num", "n", "has", "is")
_SAMPLED_ROWS, _LEAST_SHARED = 50, 0.8
_TAG = re.compile(r"</?\w[^<>]*>|&\w+;")


def require_columns_settled(
    dataset: AnyDataset, settings: Settings, reads_documents: Callable[[], bool], *, doubts_text: bool = False
) -> None:
    """Refuse data of which a part would be left out unasked. `doubts_text` only asks whether plain text has a label."""
    if origin_of(dataset).prepared:
        return
    names = column_names(dataset)
    scope = scope_of(dataset, settings, names)
    reader = RowReader(names, settings, scope)
    if not reader.shapes:
        others = "" if loadings_of(dataset) else "\nThe trainer also takes a formatting_func, or dataset_text_field."
        raise DataError(f"The dataset has {unknown_columns(next(rows_in(dataset, names), {}))}{others}")
    if settings.read_columns_by_name or "input_ids" in names or (scope.finished_shape and not doubts_text):
        return
    is_text = reader.shapes[0].name == "text" and not settings.response_template
    telling = [] if doubts_text or is_text else _telling_prompts_apart(dataset, reader, names)

    def is_open(column: str) -> bool:
        if doubts_text and is_text and _may_be_a_label(dataset, column, reader):
            return _is_left_out(dataset, column, reader, names)
        if doubts_text or not (_is_of_the_task(column) or column in telling):
            return False
        if is_text and len(_words_of(column)[-1]) == 1:  # a letter names a choice, and plain text has none
            return False
        return _is_left_out(dataset, column, reader, names, reads_documents)

    taken = {settings.weight_column, settings.source_column, SOURCE_NAME}
    taken |= {name for name in names if plain_name(name) in reader.shapes[0].required}
    open_columns = [name for name in names if name not in taken and not reader.ignores(name) and is_open(name)]
    examples = {name: _filled_rows(dataset, name, [name])[0][name] for name in open_columns}
    first = origin_of(dataset).first_row or (next(rows_in(dataset, names), {}) if examples or "text" in names else {})
    is_text_left_out = not (is_text or scope.finished_shape or doubts_text or reader.ignores("text"))
    if (
        is_text_left_out
        and "text" not in origin_of(dataset).columns
        and _has_a_passage_as_text(first, formats_with("text", dataset))
    ):
        open_columns = list(dict.fromkeys(["text", *open_columns]))
    if open_columns:
        raise DataError(
            f"{open_columns} may be part of the task, and would not be trained on. {how_to_name(first | examples)}\n"
            f"Or train without: --ignore_columns {' '.join(map(shlex.quote, open_columns))} "
            f"(ignore_columns={open_columns})."
        )


def _words_of(column: str) -> list[str]:
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", column).lower())
    while len(words) > 1 and _ONLY_ITS_FORM.fullmatch(words[-1]):
        words.pop()
    return words or [""]


def _is_of_the_task(column: str) -> bool:
    """Go by the name alone.

    >>> [_is_of_the_task(name) for name in ("sql_context", "Option A", "B", "question_id", "original_question")]
    [True, True, True, False, False]
    """
    words = _words_of(column)
    return (
        any(names.fullmatch(words[-1]) for names in (_OF_THE_PROMPT, _OF_THE_ANSWER)) and words[0] not in _ABOUT_ANOTHER
    )


def _is_metadata(column: str) -> bool:
    """A bare `score` may be a review's stars, and one of some kind is a filter's."""
    first, last = _words_of(column)[0], _words_of(column)[-1]
    return bool(_METADATA.fullmatch(last)) or first in _ABOUT_ANOTHER or last == "score" != first


def _telling_prompts_apart(dataset: AnyDataset, reader: RowReader, names: list[str]) -> list[str]:
    """Return the columns of text that explain why many of the first rows answer one prompt differently.

    Whatever its name, the `email` beside "Summarize this." is the task's input.
    """
    unread = [name for name in names if name not in reader.columns and not reader.ignores(name)]
    if not (unread := [name for name in unread if not _is_metadata(name) or _words_of(name)[0] == "target"]):
        return []
    read = [name for name in names if name in reader.columns and plain_name(name) not in MARK_COLUMNS]
    rows = list(islice(rows_in(dataset, read + unread), 4 * _SAMPLED_ROWS))
    firsts: dict[str, tuple[str, Row]] = {}
    conflicts = []
    for row in rows:
        with suppress(BadRow, DataError):  # preparation says what is wrong
            prompt, answer = _prompt_and_answer(reader.read({name: row.get(name) for name in read}))
            other_answer, other = firsts.setdefault(prompt, (answer, row))
            conflicts += [(row, other)] if answer != other_answer else []
    if 4 * len(conflicts) < len(rows) or not IMAGE_COLUMNS.isdisjoint(map(plain_name, read + reader.marks)):
        return []
    texts = [name for name in unread if all(isinstance(row.get(name), str) for row, _ in conflicts)]
    texts = [name for name in texts if any(as_number(row[name]) is None for row, _ in conflicts)]
    return [name for name in texts if all(row[name] != other.get(name) for row, other in conflicts)]


def _prompt_and_answer(row: Chat | Text) -> tuple[str, str]:
    if isinstance(row, Chat):
        return str(row.messages[:-1]), str(row.messages[-1])
    return row.text[: row.prompt_length], row.text[row.prompt_length :]


def _may_be_a_label(dataset: AnyDataset, column: str, reader: RowReader) -> bool:
    is_mark = column in reader.marks and plain_name(column) != "label"
    if is_mark or _is_metadata(column):
        return False
    values = [row[column] for row in _filled_rows(dataset, column, [column])]
    return not any(as_number(value) is not None and "." in str(value) for value in values)  # a score from a filter


def _filled_rows(dataset: AnyDataset, column: str, names: list[str]) -> list[Row]:
    """Return the first rows that fill the column."""
    if not isinstance(dataset, Dataset):
        return [row for row in rows_in(dataset, names) if not is_blank(row.get(column))][:_SAMPLED_ROWS]
    found: list[Row] = []
    for table in cast(Iterator[pa.Table], read_batches(dataset, names)):  # `select` would copy every column's schema
        numbers = (at for at, row in enumerate(python_rows(table.select([column]))) if not is_blank(row[column]))
        found += python_rows(table.take(pa.array(list(islice(numbers, _SAMPLED_ROWS - len(found))), pa.int64())))
        if len(found) == _SAMPLED_ROWS:
            break
    return found


def _is_left_out(
    dataset: AnyDataset,
    column: str,
    reader: RowReader,
    names: list[str],
    reads_documents: Callable[[], bool] = bool,
) -> bool:
    """Whether the column says something that doesn't reach the model, in the first rows that fill it."""
    is_background = plain_name(column) in ("context", "documents")  # asked about beside a conversation too
    lost, formats = [], formats_with(column, dataset)
    for row in _filled_rows(dataset, column, [name for name in names if name in reader.columns or name == column]):
        offered = {name: row[name] for name in row if name in reader.columns and plain_name(name) not in MARK_COLUMNS}
        if is_background or not _is_a_conversation(offered, reader, formats):
            with suppress(BadRow, DataError):  # preparation says what is wrong
                read = reader.read(dict(offered))
                without = reader.read({name: cell for name, cell in offered.items() if name != column})
                is_read = replace(read, unused=()) != replace(without, unused=())
                is_read &= plain_name(column) != "documents" or reads_documents()
                lost.append(not is_read and not _adds_nothing(column, row[column], without))
    return any(lost) if is_background else 2 * sum(lost) > len(lost)


def _is_a_conversation(row: Row, reader: RowReader, formats: set[str | None]) -> bool:
    """Whether the row was a whole conversation as the user gave it."""
    shape = shape_of(row, reader.shapes)
    if shape.name == "messages" and formats - {None}:
        return formats - {None} <= _CONVERSATIONS
    return shape.name in _CONVERSATIONS or isinstance(row.get(shape.required[0]), list)


def _has_a_passage_as_text(row: Row, formats: set[str | None]) -> bool:
    """A `text` beside a question and its answer is usually both in one string, but not if it lacks the question."""
    cells = {plain_name(name): value for name, value in row.items() if isinstance(value, str) and value.strip()}
    question = next(filter(None, map(cells.get, _QUESTIONS)), None)
    is_a_conversation = "messages" in row or (bool(formats - {None}) and formats - {None} <= _CONVERSATIONS)
    return bool(question and "text" in cells and not is_a_conversation and not _restates(question, cells["text"]))


def _adds_nothing(column: str, value: Json, read: Chat | Text) -> bool:
    """Whether the column restates a part of the row as it is read, or only names the kind of its task."""
    kind = _words_of(column)[-1]
    if kind == "task" and len(str(value).split()) <= 2:
        return True
    is_of_the_prompt = bool(_OF_THE_PROMPT.fullmatch(kind))  # the answer repeats much of a sentence that it corrects
    if isinstance(read, Chat):
        messages = read.messages if _OF_THE_ANSWER.fullmatch(kind) else read.messages[:-1]
        return _restates(value, " ".join(texts_in([messages, read.tools])))
    if not _is_of_the_task(column):  # a label or a summary may be made of the text's own words
        return _restates(value, read.text) and _restates(read.text, " ".join(_leaves(value)))
    return _restates(value, read.text[: read.prompt_length] if is_of_the_prompt else read.text)


def _restates(value: Json, text: str) -> bool:
    """Whether nearly all of the value's words are in the text, as in a copy with markup."""
    known = set(words_in(text.lower()))
    words = [word for word in words_in(_TAG.sub(" ", " ".join(_leaves(value))).lower()) if word[0].isalnum()]
    return sum(word in known for word in words) >= _LEAST_SHARED * len(words)


def _leaves(value: Json) -> list[str]:
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item)]
    return [] if value is None else [str(value)]

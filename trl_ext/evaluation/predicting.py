"""Let a saved model, or a server, answer each row of some data."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch
from transformers import AutoConfig

from trl_ext.answering import Answerer, Asked, Prediction, prompts_of, room_for
from trl_ext.core import (
    Row,
    Settings,
    acting_alone,
    as_size,
    chat_template_of,
    context_length,
    digest,
    tokenizer_of,
)
from trl_ext.errors import Interrupted, UsageError, require_choice, require_positive, usage_errors, warn
from trl_ext.evaluation.evaluator import settings_of_run
from trl_ext.evaluation.journal import Journal, Predict, PredictedRows, Spool
from trl_ext.evaluation.served import server_predictions
from trl_ext.evaluation.server import Server
from trl_ext.evaluation.tables import require_new_table, write_table
from trl_ext.evaluation.tasks import engine_for, task_of
from trl_ext.images import Vision, sees_images
from trl_ext.load import UnansweredReader, has_images
from trl_ext.memory import keep_to
from trl_ext.metrics import KINDS, Kind, Task
from trl_ext.model import load_processor
from trl_ext.render import Renderer
from trl_ext.runs import Run

_ROOM_WITHOUT_A_TASK = 1024
_TYPES = {"prediction": pa.string(), "cut_off": pa.bool_(), "confidence": pa.float64()}


@acting_alone()
def predict(
    run: str | os.PathLike[str],
    data: object,
    output: str | os.PathLike[str] | None = None,
    *,
    prompt: str | None = None,
    metric: Kind | None = None,
    max_new_tokens: int | None = None,
    on_bad_rows: str = "error",
    encoding: str | None = None,
    image_folder: str | os.PathLike[str] | None = None,
    memory_limit: str | None = None,
    trust_remote_code: bool = False,
    server: str | None = None,
    server_model: str | None = None,
    server_timeout: float = 300,
) -> list[Row] | Path:
    """Answer each row, and give it `prediction`, `cut_off` and, for classes, `confidence`.

    Args:
        data: A file, a folder, a glob, a dataset, a DataFrame or rows. It is read as the run read its own.
        output: A new .csv, .tsv, .jsonl or .parquet file, whose path is returned. The same call continues one that was
            interrupted. Unset, the rows are returned.
        prompt: A template over the columns, in place of the run's.
        metric: A kind of answers in place of the run's. Only "classes" limits what the model may answer.
        max_new_tokens: Room for an answer. Unset, about twice the longest that the run trained.
        on_bad_rows: "error" stops before any row is answered. "drop" gives such a row no prediction.
        server: The URL of an OpenAI-compatible server, which answers in the run's place.
    """
    path = None if output is None else Path(output)
    trust: Row = {"trust_remote_code": trust_remote_code}
    if path:
        require_new_table(path)
    if metric is not None:
        require_choice("metric", metric, KINDS)
    if max_new_tokens is not None:
        require_positive("max_new_tokens", max_new_tokens)
    limit = None if memory_limit is None else as_size("memory_limit", memory_limit)
    run = Run.of_model(run)
    asked_server = None if server is None else Server.found(server, server_model, server_timeout, run.name)
    settings = replace(settings_of_run(run, Settings()), on_bad_rows=on_bad_rows)
    form = run.prompt_form
    settings = replace(settings, ignore_columns=[*(settings.ignore_columns or ()), *([] if prompt else form.unread)])
    reader = UnansweredReader(settings, run.readings, form.formats, form.is_known, prompt, encoding, image_folder)
    with ExitStack() as stack:
        cells, prompts = stack.enter_context(closing(Spool[Row]())), stack.enter_context(closing(Spool[Asked]()))
        rows = reader.read(data, cells.add)
        with usage_errors(f"Can't load {run}{'' if run.folder.exists() else ', which is no folder here'}: "):
            processor = tokenizer_of(run.load_processing_class(**trust))
            processor = load_processor(run.tokenizer_source, **trust) if has_images(rows, settings) else processor
        task = task_of(run, metric, processor, settings) or Task()
        if metric == "classes" and not task.classes:
            raise UsageError(f"The classes of {run} aren't known, as its training rows can't be found. Unset metric.")
        form = form if chat_template_of(processor) else replace(form, is_plain=True)
        options = (settings.chat_template_kwargs or {}) | run.chat_template_kwargs
        settings = replace(settings, chat_template_kwargs=options or None, context=_context_of(run, trust))
        vision = Vision(processor) if sees_images(processor) else None
        for asked in prompts_of(rows, processor, settings, vision, form):
            prompts.add(asked)

        room, renderer = (
            max_new_tokens or (room_for(task) if task.longest else _ROOM_WITHOUT_A_TASK),
            Renderer(processor, settings),
        )
        if asked_server:
            task, source = replace(task, branches={}), [asked_server.url, asked_server.model]
            answer: Predict = partial(server_predictions, asked_server, renderer, room)
        else:
            source = _weights_of(run)
            answer = partial(_own_predictions, _answerer(run, renderer, task, vision, limit, trust), room)
        journal = stack.enter_context(closing(Journal(path, digest([source, room, task.branches]))))
        try:
            journal.fill(prompts, answer)
        except (KeyboardInterrupt, Interrupted):
            if path:
                warn(f"The predictions so far are in {journal.path}. The same command continues from there.")
            raise

        table = PredictedRows(cells, prompts, journal, task)
        table.warn_of_gaps(room)
        if not path:
            return [row for chunk in table.chunks() for row in chunk]
        types = pa.schema([*(reader.types or ()), *((new, _TYPES[name]) for name, new in table.added.items())])
        write_table(path, table.columns, table.chunks, [table.added["prediction"]], types)
    journal.remove()
    return path


def _context_of(run: Run, trust: Row) -> int | None:
    with suppress(OSError):  # a server needs no base on this machine
        return context_length(AutoConfig.from_pretrained(run.base, **run.base_options(trust)))
    return None


def _weights_of(run: Run) -> list[str | None]:
    """Return what changes when the model does."""
    files = sorted(file for pattern in ("*.safetensors", "*.bin") for file in run.folder.glob(pattern))
    return [f"{file.resolve()} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in files] or [run.name]


def _answerer(
    run: Run, renderer: Renderer, task: Task, vision: Vision | None, limit: int | None, trust: Row
) -> Answerer:
    """On a GPU it computes in half precision, as `trl-ext evaluate` does."""
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        keep_to(limit, torch.device("cpu"))
    model, tokenizer = run.load_model(**trust), renderer.tokenizer
    half = torch.float16 if on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False) else torch.bfloat16
    engine = engine_for(run, model, tokenizer, half if on_gpu else None, limit)
    engine.vision = vision
    return Answerer(engine, renderer, run.stop_ids(model, tokenizer), task)


def _own_predictions(answerer: Answerer, room: int, asked: list[Asked]) -> Iterator[dict[int, Prediction]]:
    return answerer.predictions([each.prompt for each in asked], room)

"""Evaluate a saved model: on the rows that its run held out, with the options that its run had."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from transformers import AutoTokenizer, PreTrainedModel

from trl_ext.answering import MOST_QUESTIONS, Answerer, Engine, Survey, questions_of, room_for
from trl_ext.core import (
    AnyDataset,
    ProcessingClass,
    Row,
    Settings,
    Tokenizer,
    acting_alone,
    context_length,
    tokenizer_of,
)
from trl_ext.errors import DataError, ModelError, warn
from trl_ext.evaluation.results import Evaluation, answer_figures, differences, loss_figures
from trl_ext.evaluation.scores import score, single_examples
from trl_ext.evaluation.served import compare_with_server
from trl_ext.evaluation.server import Server
from trl_ext.evaluation.suspects import write_suspects
from trl_ext.evaluation.tables import require_new_table
from trl_ext.evaluation.tasks import engine_for, for_these, prepared_again, task_of
from trl_ext.fold import FoldOptions, Scorer
from trl_ext.images import sees_images
from trl_ext.load import (
    STREAMED_ROWS,
    DataSpec,
    Seen,
    first_rows,
    has_images,
    join,
    load_as_the_run_did,
    load_splits,
    loadings_of,
    origin_of,
    readable_rows,
)
from trl_ext.metrics import Metric, MetricOption, Task
from trl_ext.model import Capacity, load_processor
from trl_ext.prepare import Preparation
from trl_ext.render import Renderer
from trl_ext.replay import ChatForms, Pools, Predictor, Sample, Writer
from trl_ext.runs import HeldOut, Run, trained_among, trained_rows

_SERVER_SAMPLES = 32
Compared = bool | str | os.PathLike[str]  # True is the base


def evaluate(
    run: str | os.PathLike[str],
    data: object = None,
    *,
    compare: Compared | Sequence[Compared] = False,
    metric: MetricOption = None,
    samples: int | None = None,
    suspects: str | os.PathLike[str] | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 8,
    trust_remote_code: bool = False,
    server: str | None = None,
    server_model: str | None = None,
    server_timeout: float = 300,
) -> Evaluation:
    """Score a run, a checkpoint or an export, and judge its answers by its task.

    Args:
        data: A dataset, or what `load_data` takes. Unset, or if it is the run's own data, the run's held-out rows.
        compare: True to also evaluate the base, the name of another model, or a list of those.
        metric: A kind of answers in place of the inferred one, or a function of the prediction and the reference.
        samples: The most answers to generate. Unset, 1,000.
        suspects: A new CSV file for the run's training rows, ranked by how likely they are wrong.
        max_new_tokens: Room for an answer. Unset, about twice the longest that is known.
        server: The URL of an OpenAI-compatible server, whose answers are compared with the run's.
    """
    if not isinstance(run, str | os.PathLike):
        raise TypeError(
            f"evaluate takes a folder or a name, not a {type(run).__name__}. Train it, or call save_model()."
        )
    run = Run.of_model(run)
    trust: Row = {"trust_remote_code": trust_remote_code}
    evaluator = Evaluator(run, samples, max_new_tokens, compare, Metric.of(metric), suspects, batch_size, trust)
    if server is not None:
        evaluator.connect(server, server_model, server_timeout)
    settings = replace(settings_of_run(run, Settings()), eval_fraction=None)
    splits: dict[str, AnyDataset] = {}
    spec = None
    if data is not None:
        spec = DataSpec("", rows=data, train_split="all")
        spec = DataSpec(os.fspath(data)) if isinstance(data, str | os.PathLike) else spec
        is_loaded = isinstance(data, AnyDataset) and loadings_of(data)
        splits = {"train": data} if is_loaded else load_as_the_run_did(spec, settings, run.readings)
    elif named := run.data_to_evaluate():
        splits = load_splits(DataSpec.from_options(named), settings, only_eval=True)
        splits.pop("test", None)  # the run's held-out rows are the validation rows

    def load_tokenizer(rows: Dataset) -> ProcessingClass:
        load = load_processor if has_images(rows, settings) else AutoTokenizer.from_pretrained
        return load(run.tokenizer_source, **trust)

    return evaluator.evaluate(splits, settings, load_tokenizer, spec)


def settings_of_run(run: Run, settings: Settings, given: Collection[str] = ()) -> Settings:
    """Give the data options that aren't `given` the values that they had in the run."""
    if not run.has_model and run.checkpoints:
        raise ModelError(f"{run} has no saved model. Name {run.last_checkpoint()}, or finish and save the run.")
    return run.settings(settings, given)


def _rows_to_evaluate(run: Run, splits: dict[str, AnyDataset], settings: Settings) -> tuple[Dataset, bool]:
    """Choose among the `splits` of the data that was named, and say whether those rows are held out.

    A draw by `eval_fraction` changes with the seed and the file, so the run's own record goes before it.
    """
    held_out = run.held_out
    if not splits:
        if held_out and (rows := held_out.cached_rows()) is not None:
            return rows, True
        cause = "It records no held-out rows"
        if held_out:
            cause = "The rows that it held out aren't in this machine's cache, or their images have moved"
        if not run.folder.exists():
            cause = "It is no folder here"
        raise DataError(f"Name the data to evaluate {run} on, as `data` or --dataset_name. {cause}.")
    if any(isinstance(rows, IterableDataset) for rows in splits.values()):
        warn(f"Of a stream, the first {STREAMED_ROWS:,} rows are evaluated.")
    loaded = {name: rows if isinstance(rows, Dataset) else first_rows(rows, settings) for name, rows in splits.items()}
    if held_out and "train" in loaded and not origin_of(loaded["train"]).prepared:
        whole = join(list(loaded.values())) if len(loaded) > 1 else loaded["train"]
        if (rows := held_out.found_in(whole, settings)) is not None:
            return rows, True
    if "test" in loaded:
        return loaded["test"], True
    if "eval" not in loaded and _are_all_new(loaded["train"], run, settings):
        return loaded["train"], True
    if "eval" not in loaded:
        cause = "The run's held-out rows aren't in this data" if held_out else "No rows are held out"
        fix = " Name no data to evaluate on the held-out rows." if held_out else ""
        warn(f"{cause}, so all of the data is evaluated. If the model was trained on it, that flatters it.{fix}")
    return loaded.get("eval", loaded.get("train")), "eval" in loaded


def _are_all_new(rows: Dataset, run: Run, settings: Settings) -> bool:
    seen = HeldOut.seen_by(run)
    is_known = seen.is_whole and len(seen.trained) and not origin_of(rows).prepared
    return bool(is_known) and not seen.leave_out(rows, settings)[1]


def _untrained(rows: Dataset, runs: list[Run], settings: Settings, are_held_out: bool) -> tuple[Dataset, bool]:
    """Leave out the rows that any of the runs trained. If none would be left, return them all, and False."""
    seen = list(map(HeldOut.seen_by, runs))
    left, count = Seen(np.concatenate([each.trained for each in seen])).leave_out(rows, settings)
    if are_held_out:  # other rows have had their warning
        if count == len(rows):
            names = " or ".join(each.name for each in seen if len(each.trained))
            warn(f"{names} was trained on each of the {count:,} evaluation rows, which flatters it. Name other data.")
        for each in seen:
            each.warn_if_unsure(left, settings)
    return left, count < len(rows)


@dataclass
class Evaluator:
    run: Run
    samples: int | None
    max_new_tokens: int | None
    compare: Compared | Sequence[Compared]
    metric: Metric
    suspects: str | os.PathLike[str] | None
    batch_size: int
    loading: Row  # for `Run.load_model`
    mixed_precision: torch.dtype | None = None
    share_prefixes: bool = True
    memory_limit: int | None = None
    server: Server | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if (self.samples or 0) < 0 or (self.max_new_tokens is not None and self.max_new_tokens < 1):
            raise ValueError("samples must be at least 0, and max_new_tokens at least 1.")
        if self.suspects:
            require_new_table(Path(self.suspects))

    def connect(self, url: str, model: str | None, timeout: float) -> None:
        """Find the server to compare with. That comes first, so that one which isn't there costs no wait."""
        if self.samples == 0:
            raise ValueError("A server is checked by its answers, so --samples must be at least 1.")
        self.server = Server.found(url, model, timeout, self.run.name)

    @acting_alone()
    def evaluate(
        self,
        splits: dict[str, AnyDataset],
        settings: Settings,
        load_tokenizer: Callable[[Dataset], ProcessingClass],
        named: DataSpec | None,
    ) -> Evaluation:
        """`named` is the data that the user gave, of which `splits` are those to evaluate on."""
        rows, are_held_out = _rows_to_evaluate(self.run, splits, settings)
        trained = self._trained_rows(named, splits, settings) if self.suspects else None
        processor = load_tokenizer(rows)
        if self.server and sees_images(processor):
            raise ValueError("The rows have images, and a server is only asked with text. Name rows without any.")
        others, given = self._other_models(), len(rows)
        if are_held_out or others:
            rows, are_untrained = _untrained(rows, [self.run, *(run for run, _ in others)], settings, are_held_out)
            are_held_out &= are_untrained
        unrelated = _stored_samples(self.run) or self._samples_of_the_base(rows, settings)
        task, by = self._task(rows, processor, settings)
        own = self._figures(self.run, processor, rows, settings, self.loading, task, unrelated, trained)
        if not math.isfinite(own["eval_loss"]):
            raise ModelError(f"The loss of {self.run} is NaN. Its weights contain NaN, or overflow in this dtype.")
        own["task"] = {"kind": task.kind, "description": task.description, "by": by, "classes": task.classes}
        compared = [self._figures_to_compare(*other, processor, rows, settings, task) for other in others]
        for other in compared:
            other["differences"] = differences(own, other, task, self.metric)
        asked = (own["answers"][: self.samples or _SERVER_SAMPLES], rows, processor, settings)
        served = compare_with_server(self.server, *asked, self.run.chat_template_kwargs) if self.server else None
        own |= {"held_out": are_held_out, "trained_rows_left_out": given - len(rows)}
        return Evaluation(own, compared, served)

    def _task(self, rows: Dataset, processor: ProcessingClass, settings: Settings) -> tuple[Task, str]:
        """Return the task, and what decided its kind."""
        kind = self.metric.kind
        if task := task_of(self.run, kind, processor, settings):
            return task, "--metric" if kind else "the training rows"
        with suppress(DataError):  # evaluating them says what is wrong
            task = Survey(prepared_again(rows, processor, settings)).task(kind)
        # Choosing only among the classes of these very rows would flatter the model.
        return replace(task or Task(kind or "text"), branches={}), "--metric" if kind else "the evaluated rows"

    def _trained_rows(self, named: DataSpec | None, splits: dict[str, AnyDataset], settings: Settings) -> Dataset:
        """The data that the user names may be the training data, or only rows to evaluate on."""
        settings, rows = replace(settings, eval_fraction=None), splits.get("train") if len(splits) == 1 else None
        if named and rows is None:
            with suppress(DataError, ValueError):
                plain = replace(named, needs_eval=False, eval_name=None)
                rows = load_as_the_run_did(plain, settings, self.run.readings, only_eval=False)["train"]
        given = trained_among(rows, self.run, settings) if named and isinstance(rows, Dataset) else None
        own = trained_rows(self.run, settings)
        if not (found := [each for each in (given, own) if each is not None]):
            raise DataError(
                f"The training rows of {self.run} can't be found. Name its data after it. No stream will do."
            )
        is_known = len(HeldOut.seen_by(self.run).trained)  # otherwise any rows pass for trained ones
        return max(found, key=len) if is_known else found[-1]

    def _other_models(self) -> list[tuple[Run, bool]]:
        """Return each model to compare with, and whether it is the base."""
        names = [self.compare] if isinstance(self.compare, bool | str | os.PathLike) else list(self.compare or ())
        base = self.run.trained_from or ""
        if True in names and not base:
            raise ValueError(f"{self.run} doesn't say what it was tuned from. Name the model to compare it with.")
        return [(Run(base), True) if name is True else (Run.of_model(name), False) for name in names if name]

    @property
    def _loading_of_others(self) -> Row:
        return {key: value for key, value in self.loading.items() if key != "revision"}

    @property
    def _loading_of_the_base(self) -> Row:
        record = self.run.record
        return (record.loading_options() | {"revision": record.revision} if record else {}) | self._loading_of_others

    def _engine(self, model: PreTrainedModel, tokenizer: Tokenizer) -> Engine:
        return engine_for(self.run, model, tokenizer, self.mixed_precision, self.memory_limit)

    def _samples_of_the_base(self, rows: Dataset, settings: Settings) -> list[Sample]:
        """Let the base write the samples that measure drift, for a run that has none stored."""
        if self.samples == 0 or not (name := self.run.trained_from):
            return []
        base, loading = Run(name), self._loading_of_the_base
        try:
            access = {key: loading[key] for key in ("trust_remote_code", "revision", "token") if key in loading}
            processor, model = base.load_processing_class(**access), base.load_model(**loading)
            forms = ChatForms.of(processor, settings, readable_rows(rows, settings))
            return Writer(Predictor(self._engine(model, tokenizer_of(processor))), forms).unreplayed()
        except Exception as error:  # the other figures need no base
            warn(f"Drift is not measured, as {base} couldn't write samples: {error}")
            return []

    def _figures_to_compare(
        self, other: Run, is_base: bool, tokenizer: ProcessingClass, rows: Dataset, settings: Settings, task: Task
    ) -> Row:
        """The base is asked in the run's own template. Another model has its own tokenizer, and template if any."""
        if is_base:
            return self._figures(other, tokenizer, rows, settings, self._loading_of_the_base, task) | {"label": "base"}
        loading = self._loading_of_others
        trust = {"trust_remote_code": loading["trust_remote_code"]}
        if sees_images(tokenizer):
            theirs = load_processor(other.name, **trust)
        else:
            theirs = tokenizer_of(other.load_processing_class(**trust))
        if "input_ids" in rows.column_names and theirs.get_vocab() != tokenizer.get_vocab():
            raise DataError(f"The rows are tokenized already, and {other} has another vocabulary. Give it the text.")
        theirs.chat_template = theirs.chat_template or tokenizer.chat_template
        if (own := other.task) and own.kind == task.kind:
            task = replace(task, branches=own.branches)
        elif _spelling(theirs) != _spelling(tokenizer):
            task = replace(task, branches={})
        found = self._figures(other, theirs, rows, settings, loading, task, _stored_samples(other))
        return found | {"label": other.name}

    def _figures(
        self,
        run: Run,
        processor: ProcessingClass,
        rows: Dataset,
        settings: Settings,
        loading: Row,
        task: Task,
        unrelated: Sequence[Sample] = (),
        trained: Dataset | None = None,
    ) -> Row:
        model, tokenizer = run.load_model(**loading), tokenizer_of(processor)
        if len(tokenizer) > Capacity(model).vocabulary and not run.record:
            model.resize_token_embeddings(len(tokenizer))  # a base, under a template that adds tokens
        settings = for_these(rows, replace(settings, context=context_length(model.config)))
        prepared = Preparation(rows, processor, settings, "eval").run()
        engine, stops = self._engine(model, tokenizer), run.stop_ids(model, tokenizer)
        options = FoldOptions(share_prefixes=self.share_prefixes and not prepared.vision, autocast=engine.autocast)
        engine.scorer, engine.vision = Scorer(model, tokenizer, options), prepared.vision
        count = MOST_QUESTIONS if self.samples is None else self.samples
        questions = questions_of(prepared, stops, count)
        room = self.max_new_tokens or room_for(task, questions)
        how = (self.batch_size, prepared.vision, self.memory_limit, room if questions else 0)
        scores = score(engine.scorer, *single_examples(prepared, settings), *how)
        answerer = Answerer(engine, Renderer(processor, settings), stops, task)
        found = {"model": run.name, "is_capped": len(questions) == count} | loss_figures(
            scores, prepared.report.sources
        )
        found |= answer_figures(answerer.answers(questions, room), task, self.metric)
        found["drift"] = Predictor(engine).drift(unrelated) if unrelated else None
        if trained is not None and self.suspects:
            training = prepared_again(trained, processor, settings)
            engine.vision = training.vision
            path = Path(self.suspects)
            written = write_suspects(path, training, answerer, run.row_losses, self.samples, self.max_new_tokens)
            found["suspects"] = {"file": str(path), "rows": written}
        return found


def _spelling(processor: ProcessingClass) -> object:
    """Return what decides the tokens of a class."""
    return processor.chat_template, tokenizer_of(processor).get_vocab()


def _stored_samples(run: Run) -> list[Sample]:
    return Pools.from_bytes(stored).unreplayed if (stored := run.replay_samples) else []

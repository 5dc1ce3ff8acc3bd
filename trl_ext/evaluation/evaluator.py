"""Evaluate a saved model: on the rows that its run held out, with the options that its run had."""

import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from transformers import AutoTokenizer, PreTrainedModel

from trl_ext.core import AnyDataset, ProcessingClass, Row, Settings, Tokenizer, context_length, tokenizer_of
from trl_ext.errors import DataError, ModelError, warn
from trl_ext.evaluation.answers import Answer, answer
from trl_ext.evaluation.examples import held_out_questions, single_examples
from trl_ext.evaluation.results import Evaluation, figures
from trl_ext.evaluation.scores import score
from trl_ext.evaluation.served import compare_with_server
from trl_ext.evaluation.server import Server
from trl_ext.fold import FoldOptions, Scorer
from trl_ext.images import Vision, sees_images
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
from trl_ext.model import Capacity, load_processor
from trl_ext.prepare import Preparation
from trl_ext.render import Renderer
from trl_ext.replay import ChatForms, Pools, Predictor, Sample, Writer
from trl_ext.runs import HeldOut, Run

_KEY_VARIABLE = "TRL_EXT_SERVER_KEY"


def evaluate(
    run: str | os.PathLike[str],
    data: object = None,
    *,
    compare: bool | str = False,
    samples: int = 32,
    max_new_tokens: int | None = None,
    batch_size: int = 8,
    trust_remote_code: bool = False,
    server: str | None = None,
    server_model: str | None = None,
    server_timeout: float = 300,
) -> Evaluation:
    """Score a run, a checkpoint or an export, and let it answer some rows.

    Args:
        data: A dataset, or what `load_data` takes. Unset, or if it is the run's own data, the run's held-out rows.
        compare: True to also evaluate the base, or the name of another model.
        samples: How many answers to generate.
        max_new_tokens: Room for an answer. Unset, about twice its reference.
        server: The URL of an OpenAI-compatible server, whose answers are compared with the run's.
    """
    if not isinstance(run, str | os.PathLike):
        raise TypeError(
            f"evaluate takes a folder or a name, not a {type(run).__name__}. Train it, or call save_model()."
        )
    run = Run.of_model(run)
    trust: Row = {"trust_remote_code": trust_remote_code}
    evaluator = Evaluator(run, samples, max_new_tokens, compare, batch_size, trust)
    if server is not None:
        evaluator.connect(server, server_model, server_timeout)
    settings = replace(settings_of_run(run, Settings()), eval_fraction=None)
    splits = {}
    if isinstance(data, str | os.PathLike):
        splits = load_as_the_run_did(DataSpec(os.fspath(data)), settings, run.readings)
    elif data is not None:
        spec = DataSpec("", rows=data, train_split="all")
        splits = (
            {"train": data}
            if isinstance(data, AnyDataset) and loadings_of(data)
            else load_as_the_run_did(spec, settings, run.readings)
        )
    elif named := run.data_to_evaluate():
        splits = load_splits(DataSpec.from_options(named), settings, only_eval=True)
        splits.pop("test", None)  # the run's held-out rows are the validation rows

    def load_tokenizer(rows: Dataset) -> ProcessingClass:
        load = load_processor if has_images(rows, settings) else AutoTokenizer.from_pretrained
        return load(run.tokenizer_source, **trust)

    return evaluator.evaluate(splits, settings, load_tokenizer)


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
    if "eval" not in loaded:
        cause = "The run's held-out rows aren't in this data" if held_out else "No rows are held out"
        fix = " Name no data to evaluate on the held-out rows." if held_out else ""
        warn(f"{cause}, so all of the data is evaluated. If the model was trained on it, that flatters it.{fix}")
    return loaded.get("eval", loaded.get("train")), "eval" in loaded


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
    samples: int
    max_new_tokens: int | None
    compare: bool | str  # True for the base, or another model's name
    batch_size: int
    loading: Row  # for `Run.load_model`
    mixed_precision: torch.dtype | None = None
    share_prefixes: bool = True
    memory_limit: int | None = None
    server: Server | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.samples < 0 or (self.max_new_tokens is not None and self.max_new_tokens < 1):
            raise ValueError("samples must be at least 0, and max_new_tokens at least 1.")

    def connect(self, url: str, model: str | None, timeout: float) -> None:
        """Find the server to compare with. That comes first, so that one which isn't there costs no wait."""
        if not self.samples:
            raise ValueError("A server is checked by its answers, so --samples must be at least 1.")
        self.server = Server(url, model, timeout, os.environ.get(_KEY_VARIABLE))
        self.server.find_model(self.run.name)

    def evaluate(
        self, splits: dict[str, AnyDataset], settings: Settings, load_tokenizer: Callable[[Dataset], ProcessingClass]
    ) -> Evaluation:
        rows, are_held_out = _rows_to_evaluate(self.run, splits, settings)
        tokenizer = load_tokenizer(rows)
        if self.server and sees_images(tokenizer):
            raise ValueError("The rows have images, and a server is only asked with text. Name rows without any.")
        other, given = self._other_model(), len(rows)
        if are_held_out or other:
            rows, are_untrained = _untrained(rows, [self.run, *filter(None, [other])], settings, are_held_out)
            are_held_out &= are_untrained
        unrelated = _stored_samples(self.run) or self._samples_of_the_base(rows, settings)
        own = self._figures(self.run, tokenizer, rows, settings, self.loading, unrelated)
        if not math.isfinite(own["eval_loss"]):
            raise ModelError(f"The loss of {self.run} is NaN. Its weights contain NaN, or overflow in this dtype.")
        theirs = self._figures_to_compare(other, tokenizer, rows, settings) if other else None
        asked = (own["answers"], rows, tokenizer, settings, self.run.chat_template_kwargs)
        served = compare_with_server(self.server, *asked) if self.server else None
        return Evaluation(own | {"held_out": are_held_out, "trained_rows_left_out": given - len(rows)}, theirs, served)

    def _other_model(self) -> Run | None:
        if self.compare is not True:
            return Run.of_model(self.compare) if self.compare else None
        if not (base := self.run.trained_from):
            raise ValueError(f"{self.run} doesn't say what it was tuned from. Name the model to compare it with.")
        return Run(base)

    @property
    def _loading_of_others(self) -> Row:
        return {key: value for key, value in self.loading.items() if key != "revision"}

    @property
    def _loading_of_the_base(self) -> Row:
        record = self.run.record
        return (record.loading_options() | {"revision": record.revision} if record else {}) | self._loading_of_others

    def _predictor(self, model: PreTrainedModel, tokenizer: Tokenizer) -> Predictor:
        autocast = partial(torch.autocast, model.device.type, self.mixed_precision, bool(self.mixed_precision))
        return Predictor(model, tokenizer, model.device, autocast, self.memory_limit)

    def _samples_of_the_base(self, rows: Dataset, settings: Settings) -> list[Sample]:
        """Let the base write the samples that measure drift, for a run that has none stored."""
        if not (self.samples and (name := self.run.trained_from)):
            return []
        base, loading = Run(name), self._loading_of_the_base
        try:
            access = {key: loading[key] for key in ("trust_remote_code", "revision", "token") if key in loading}
            processor, model = base.load_processing_class(**access), base.load_model(**loading)
            forms = ChatForms.of(processor, settings, readable_rows(rows, settings))
            return Writer(self._predictor(model, tokenizer_of(processor)), forms).unreplayed()
        except Exception as error:  # the other figures need no base
            warn(f"Drift is not measured, as {base} couldn't write samples: {error}")
            return []

    def _figures_to_compare(self, other: Run, tokenizer: ProcessingClass, rows: Dataset, settings: Settings) -> Row:
        """The base is asked in the run's own template. Another model has its own tokenizer, and template if any."""
        if self.compare is True:
            return self._figures(other, tokenizer, rows, settings, self._loading_of_the_base, [])
        loading = self._loading_of_others
        trust = {"trust_remote_code": loading["trust_remote_code"]}
        if sees_images(tokenizer):
            theirs = load_processor(other.name, **trust)
        else:
            theirs = tokenizer_of(other.load_processing_class(**trust))
        if "input_ids" in rows.column_names and theirs.get_vocab() != tokenizer.get_vocab():
            raise DataError(f"The rows are tokenized already, and {other} has another vocabulary. Give it the text.")
        theirs.chat_template = theirs.chat_template or tokenizer.chat_template
        return self._figures(other, theirs, rows, settings, loading, _stored_samples(other))

    def _figures(
        self,
        run: Run,
        processor: ProcessingClass,
        rows: Dataset,
        settings: Settings,
        loading: Row,
        unrelated: list[Sample],
    ) -> Row:
        model, tokenizer = run.load_model(**loading), tokenizer_of(processor)
        if len(tokenizer) > Capacity(model).vocabulary and not run.record:
            model.resize_token_embeddings(len(tokenizer))  # a base, under a template that adds tokens
        settings = _for_these(rows, replace(settings, context=context_length(model.config)))
        prepared = Preparation(rows, processor, settings, "eval").run()
        predictor = self._predictor(model, tokenizer)
        options = FoldOptions(share_prefixes=self.share_prefixes and not prepared.vision, autocast=predictor.autocast)
        how = (self.batch_size, prepared.vision, self.memory_limit, self.samples and (self.max_new_tokens or 1024))
        scores = score(Scorer(model, tokenizer, options), *single_examples(prepared, settings), *how)
        sizes: Row = {"count": self.samples, "batch_size": self.batch_size, "memory_limit": self.memory_limit}
        answers = answers_to(rows, model, processor, settings, run, **sizes, max_new_tokens=self.max_new_tokens)
        drift = predictor.drift(unrelated) if unrelated else None
        return figures(run.name, scores, answers, prepared.report.sources) | {"drift": drift}


def _stored_samples(run: Run) -> list[Sample]:
    return Pools.from_bytes(stored).unreplayed if (stored := run.replay_samples) else []


def _for_these(rows: Dataset, settings: Settings) -> Settings:
    options = ("weight_column", "source_column")
    absent: Row = {option: None for option in options if getattr(settings, option) not in rows.column_names}
    return replace(settings, shuffle_dataset=False, source_shares=None, **absent)


def answers_to(
    rows: Dataset,
    model: PreTrainedModel,
    processor: ProcessingClass,
    settings: Settings,
    run: Run,
    *,
    count: int,
    batch_size: int,
    max_new_tokens: int | None = None,
    longest: int = 1024,
    memory_limit: int | None = None,
) -> list[Answer]:
    """Let a model, which was saved as `run`, answer `count` of the rows' prompts."""
    tokenizer = tokenizer_of(processor)
    stops, calls = run.stop_ids(model, tokenizer), Renderer(processor, settings).call_form()
    questions = held_out_questions(rows, processor, _for_these(rows, settings), stops, count)
    vision = Vision(processor) if any(question.images for question in questions) else None
    return answer(model, tokenizer, questions, stops, calls, batch_size, max_new_tokens, longest, vision, memory_limit)

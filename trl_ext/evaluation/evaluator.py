"""Evaluate a saved model: on the rows that its run held out, with the options that its run had."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset, IterableDataset
from transformers import AutoTokenizer, PreTrainedModel

from trl_ext.core import AnyDataset, ProcessingClass, Row, Settings, context_length, tokenizer_of
from trl_ext.dialects import has_images
from trl_ext.errors import DataError, ModelError, warn
from trl_ext.evaluation.answers import Answer, answer
from trl_ext.evaluation.examples import held_out_questions, single_examples
from trl_ext.evaluation.results import Evaluation, figures
from trl_ext.evaluation.scores import score
from trl_ext.fold import FoldOptions, Scorer
from trl_ext.images import Vision, sees_images
from trl_ext.load import STREAMED_ROWS, DataSpec, first_rows, join, load_data, load_splits, origin_of
from trl_ext.model import (
    Capacity,
    HeldOut,
    ModelRecord,
    base_of,
    is_adapter,
    load_model,
    load_processing_class,
    load_processor,
    recipe_of,
    trained_stop_ids,
)
from trl_ext.prepare import Preparation
from trl_ext.render import Renderer
from trl_ext.train import last_complete_checkpoint, stored_options


def evaluate(
    run: str | os.PathLike[str],
    data: object = None,
    *,
    compare: bool | str = False,
    samples: int = 32,
    max_new_tokens: int | None = None,
    batch_size: int = 8,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Score a run, a checkpoint or an export, and let it answer some rows.

    Args:
        data: A dataset, or what `load_data` takes. Unset, or if it is the run's own data, the run's held-out rows.
        compare: True to also evaluate the base, or the name of another model.
        samples: How many answers to generate.
        max_new_tokens: Room for an answer. Unset, about twice its reference.
    """
    if not isinstance(run, str | os.PathLike):
        raise TypeError(f"evaluate takes a folder or a name, not a {type(run).__name__}. Call save_model() first.")
    name = os.fspath(run)
    settings = replace(settings_of_run(name, Settings()), eval_fraction=None)
    splits = {}
    if isinstance(data, str | os.PathLike):
        splits = load_splits(DataSpec(os.fspath(data)), settings, only_eval=True)
    elif data is not None:
        splits = {"train": data if isinstance(data, AnyDataset) else load_data(data, split="all")}
    evaluator = Evaluator(samples, max_new_tokens, batch_size, {"trust_remote_code": trust_remote_code})
    rows, are_held_out = rows_to_evaluate(name, splits, settings)
    owner = name if Path(name, "tokenizer_config.json").is_file() else base_of(name)
    load = load_processor if has_images(rows, settings) else AutoTokenizer.from_pretrained
    tokenizer = load(owner, trust_remote_code=trust_remote_code)
    return evaluator.run(name, tokenizer, rows, settings, compare, are_held_out=are_held_out)


def settings_of_run(run: str, settings: Settings, chosen: Collection[str] = ()) -> Settings:
    """Give the data options that aren't `chosen` the values that they had in the run."""
    if not (is_adapter(run) or Path(run, "config.json").exists()) and any(Path(run).glob("checkpoint-*")):
        raise ModelError(f"{run} has no saved model. Name {last_complete_checkpoint(run)}, or finish and save the run.")
    stored, names = stored_options(Path(run)), {spec.name for spec in fields(Settings)}.difference(chosen)
    return replace(settings, **{name: value for name, value in stored.items() if name in names})


def rows_to_evaluate(run: str, splits: dict[str, AnyDataset], settings: Settings) -> tuple[Dataset, bool]:
    """Choose among the `splits` of the data that was named, and say whether those rows are held out.

    A draw by `eval_fraction` changes with the seed and the file, so the run's own record goes before it.
    """
    held_out = HeldOut.read(run)
    if not splits:
        if held_out and (rows := held_out.cached_rows()) is not None:
            return rows, True
        cause = (
            "The rows that it held out aren't in this machine's cache" if held_out else "It records no held-out rows"
        )
        raise DataError(f"Name the data to evaluate {run} on, as `data` or --dataset_name. {cause}.")
    if any(isinstance(rows, IterableDataset) for rows in splits.values()):
        warn(f"Of a stream, the first {STREAMED_ROWS:,} rows are evaluated.")
    loaded = {name: rows if isinstance(rows, Dataset) else first_rows(rows, settings) for name, rows in splits.items()}
    if held_out and "train" in loaded and not origin_of(loaded["train"]).prepared:
        whole = join(list(loaded.values())) if len(loaded) > 1 else loaded["train"]
        if (rows := held_out.found_in(whole, settings)) is not None:
            return rows, True
    if "eval" not in loaded:
        cause = "The run's held-out rows aren't in this data" if held_out else "No rows are held out"
        fix = " Name no data to evaluate on the held-out rows." if held_out else ""
        warn(f"{cause}, so all of the data is evaluated. If the model was trained on it, that flatters it.{fix}")
    return loaded.get("eval", loaded.get("train")), "eval" in loaded


@dataclass
class Evaluator:
    samples: int
    max_new_tokens: int | None
    batch_size: int
    loading: Row  # for `load_model`
    mixed_precision: torch.dtype | None = None
    share_prefixes: bool = True

    def __post_init__(self) -> None:
        if self.samples < 0 or (self.max_new_tokens is not None and self.max_new_tokens < 1):
            raise ValueError("samples must be at least 0, and max_new_tokens at least 1.")

    def run(
        self,
        name: str,
        tokenizer: ProcessingClass,
        rows: Dataset,
        settings: Settings,
        compare: bool | str,
        *,
        are_held_out: bool,
    ) -> Evaluation:
        """The base is asked in the run's own template. Another model has its own tokenizer, and template if any."""
        other = _trained_from(name) if compare is True else compare
        own = self._figures(name, tokenizer, rows, settings, self.loading) | {"held_out": are_held_out}
        if not math.isfinite(own["eval_loss"]):
            raise ModelError(f"The loss of {name} is NaN. Its weights contain NaN, or overflow in this dtype.")
        if not other:
            return Evaluation(own)
        loading = {key: value for key, value in self.loading.items() if key != "revision"}
        if compare is True and (record := ModelRecord.read(name)):
            loading = record.loading_options() | {"revision": record.revision} | loading
        elif compare is not True:
            trust = {"trust_remote_code": loading["trust_remote_code"]}
            theirs = (
                load_processor(other, **trust)
                if sees_images(tokenizer)
                else tokenizer_of(load_processing_class(other, **trust))
            )
            if "input_ids" in rows.column_names and theirs.get_vocab() != tokenizer.get_vocab():
                raise DataError(
                    f"The rows are tokenized already, and {other} has another vocabulary. Give it the text."
                )
            theirs.chat_template, tokenizer = theirs.chat_template or tokenizer.chat_template, theirs
        return Evaluation(own, self._figures(other, tokenizer, rows, settings, loading))

    def _figures(self, name: str, processor: ProcessingClass, rows: Dataset, settings: Settings, loading: Row) -> Row:
        model, tokenizer = load_model(name, **loading), tokenizer_of(processor)
        if len(tokenizer) > Capacity(model).vocabulary and not ModelRecord.read(name):
            model.resize_token_embeddings(len(tokenizer))  # a base, under a template that adds tokens
        settings = _for_these(rows, replace(settings, context=context_length(model.config)))
        prepared = Preparation(rows, processor, settings, "eval").run()
        autocast = partial(torch.autocast, model.device.type, self.mixed_precision, bool(self.mixed_precision))
        options = FoldOptions(share_prefixes=self.share_prefixes and not prepared.vision, autocast=autocast)
        scores = score(
            Scorer(model, tokenizer, options), *single_examples(prepared, settings), self.batch_size, prepared.vision
        )
        sizes = {"count": self.samples, "batch_size": self.batch_size}
        answers = answers_to(rows, model, processor, settings, name, **sizes, max_new_tokens=self.max_new_tokens)
        return figures(name, scores, answers, prepared.report.sources)


def _for_these(rows: Dataset, settings: Settings) -> Settings:
    options = ("weight_column", "source_column")
    absent: Row = {option: None for option in options if getattr(settings, option) not in rows.column_names}
    return replace(settings, shuffle_dataset=False, source_shares=None, **absent)


def answers_to(
    rows: Dataset,
    model: PreTrainedModel,
    processor: ProcessingClass,
    settings: Settings,
    run: str,
    *,
    count: int,
    batch_size: int,
    max_new_tokens: int | None = None,
    longest: int = 1024,
) -> list[Answer]:
    """Let a model, which was saved as `run`, answer `count` of the rows' prompts."""
    tokenizer = tokenizer_of(processor)
    stops, calls = trained_stop_ids(run, model, tokenizer), Renderer(processor, settings).call_form()
    questions = held_out_questions(rows, processor, _for_these(rows, settings), stops, count)
    vision = Vision(processor) if any(question.images for question in questions) else None
    return answer(model, tokenizer, questions, stops, calls, batch_size, max_new_tokens, longest, vision)


def _trained_from(name: str) -> str:
    record = ModelRecord.read(name)
    if is_adapter(name) and not (record and record.is_residual):
        return base_of(name)
    if record and record.base:
        return record.base
    if recipe := recipe_of(name):
        return recipe["model_name_or_path"]
    raise ValueError(f"{name} doesn't say what it was tuned from. Name the model to compare it with.")

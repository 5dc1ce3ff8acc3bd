"""From options to the datasets and the tokenizer that they name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
from datasets import Dataset
from transformers import AutoTokenizer

from trl_ext.cli.local import is_ours_to_read
from trl_ext.cli.mixture import load_mixture
from trl_ext.cli.options import Options
from trl_ext.cli.status import UsageError, usage_errors
from trl_ext.errors import DataError
from trl_ext.files import ENTRY_COLUMN, PartKey, origin_of
from trl_ext.pipeline import Loader, NoSuchSplit, Preparation, Splits, training_and_held_out
from trl_ext.rows import has_images
from trl_ext.settings import Settings
from trl_ext.support import AnyDataset, Row, failing_together
from trl_ext.tokenizer import Tokenizer, configured_tokenizer
from trl_ext.training import base_of, context_of


def load_splits(options: Options, *, only_eval: bool = False) -> dict[str, AnyDataset]:
    """The "train" split, and "eval" if the run evaluates. `only_eval` looks for one even if it doesn't."""
    script, config, mixture = options.script, options.config, options.mixture
    held_out, named = config.eval_fraction or mixture.test_split_size, options.run.eval_dataset_name
    streams = mixture.streaming if mixture.datasets else script.dataset_streaming
    test = None if script.dataset_test_split == "test" else script.dataset_test_split  # unset, validation will do
    evaluation, evaluated = None, set()
    with usage_errors(), failing_together():
        if named:
            with _opened(_naming(options, named), set()) as data:
                evaluation, evaluated = data.for_evaluation(test), data.evaluated
        if named and only_eval:
            return {"eval": evaluation}
        with _opened(options, evaluated) as data:
            needs_test = not held_out and not named and config.eval_strategy != "no"
            if needs_test or (only_eval and not held_out):
                evaluation = data.held_out(test)
            if needs_test and evaluation is None:
                raise data.absent(script.dataset_test_split)
            splits = {} if evaluation is None else {"eval": evaluation}
            if not (only_eval and splits):
                splits = {"train": data.rows(script.dataset_train_split)} | splits
            if held_out and origin_of(splits["train"]).prepared:
                splits["eval"] = data.held_out(test)
    if held_out and origin_of(splits["train"]).prepared and splits["eval"] is None:
        raise UsageError("This folder was prepared without an evaluation split. Prepare it again with eval_fraction.")
    if "train" in splits:
        with usage_errors():
            splits["train"], aside = training_and_held_out(splits["train"], Settings.from_args(config), share=held_out)
        splits |= {"eval": aside} if aside is not None and "eval" not in splits else {}
    return {role: _as_stream(split) if streams else split for role, split in splits.items()}


def _naming(options: Options, name: str) -> Options:
    script = replace(options.script, dataset_name=name, dataset_config=None)
    return options._replace(script=script, mixture=replace(options.mixture, datasets=[]))


@contextmanager
def _opened(options: Options, evaluated: set[PartKey]) -> Iterator[Splits]:
    """The data that the options name, less what is `evaluated`."""
    script, run, config = options.script, options.run, options.config
    ignored = config.ignore_columns or ()
    loader = Loader(run.column_mapping(), config.on_bad_rows, run.dataset_encoding, config.dataset_text_field, ignored)
    loader.evaluated = evaluated
    if options.mixture.datasets:
        data = Splits.of_datasets("The mixture", {"train": load_mixture(options.mixture, loader)}, ignored)
    elif is_ours_to_read(script.dataset_name, script.dataset_config):
        data = loader.open([script.dataset_name])
    else:
        _require_apart(script.dataset_name, script.dataset_config, script.dataset_train_split, evaluated)
        found = datasets.load_dataset(
            script.dataset_name, name=script.dataset_config, streaming=script.dataset_streaming
        )
        if loader.names.mapping:
            found = {name: loader.names.of_dataset(split) for name, split in found.items()}
        data = Splits.of_datasets(script.dataset_name, found, ignored)
    try:
        yield data
    except NoSuchSplit as error:
        fix = "Set dataset_train_split or dataset_test_split; or for evaluation, eval_dataset_name or eval_fraction."
        raise UsageError(f"{error.cause} {fix}") from None
    loader.names.require_mapping_used()


def _require_apart(name: str, config_name: str | None, split: str, evaluated: set[PartKey]) -> None:
    """A file can't be left out of a folder that `datasets` reads."""
    if evaluated and Path(name).is_dir():
        files = (datasets.load_dataset_builder(name, config_name).config.data_files or {}).get(split, ())
        if both := {Path(file).resolve() for file in files} & {file for file, _ in evaluated}:
            raise DataError(
                f"{min(both)} is named by eval_dataset_name, and is also in the {split!r} split of {name}. Move it out "
                "of that folder, or out of the `data_files` in the folder's README.md."
            )


def _as_stream(dataset: AnyDataset) -> AnyDataset:
    if not isinstance(dataset, Dataset) or origin_of(dataset).prepared:
        return dataset
    origin = origin_of(dataset)
    if origin.entries:
        dataset = dataset.add_column(ENTRY_COLUMN, np.array(origin.entries, object)[origin.entry_of_row])
    stream = dataset.to_iterable_dataset()
    stream.origin = origin
    return stream


def load_tokenizer(options: Options) -> Tokenizer:
    """As TRL's trainer would have it."""
    config, name = options.config, options.model.model_name_or_path
    revision = (config.model_init_kwargs or {}).get("revision", options.model.model_revision)
    absent = "" if Path(name).exists() else ", which is no folder here"
    with usage_errors(f"Can't load the tokenizer of {name}{absent}: "):
        source = base_of(name) if not Path(name, "tokenizer_config.json").exists() else name
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=config.trust_remote_code)
        return configured_tokenizer(tokenizer, config)


def loading_options(options: Options) -> Row:
    model = options.model
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    return loading | (options.config.model_init_kwargs or {})


def settings_of(options: Options, tokenizer: Tokenizer) -> Settings:
    """As the trainer would have them, once it has the model."""
    context = context_of(options.model.model_name_or_path, tokenizer, options.config, options.model.model_revision)
    return replace(Settings.from_args(options.config), context=context)


def preparations_without_model(options: Options, show_rows: list[int] | None = None) -> dict[str, Preparation]:
    """The preparation that `train` would run."""
    config, splits = options.config, load_splits(options)
    tokenizer = load_tokenizer(options)
    if has_images(splits["train"], config.ignore_columns):
        raise UsageError("Vision data is collated batch by batch during training, so it can't be checked or prepared.")
    if (config.dataset_kwargs or {}).get("skip_prepare_dataset"):
        raise UsageError("With skip_prepare_dataset, there is no preparation to check or to store. Unset it.")
    settings = settings_of(options, tokenizer)
    by_split = {"train": settings, "eval": settings.for_evaluation(config.eval_packing)}
    return {
        name: Preparation(rows, tokenizer, by_split[name], name, show_rows=show_rows) for name, rows in splits.items()
    }

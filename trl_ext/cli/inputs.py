"""Load the data and the tokenizer that the options name."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

import yaml
from transformers import AutoTokenizer

from trl_ext.cli.options import Options
from trl_ext.cli.status import UsageError, usage_errors
from trl_ext.core import (
    AnyDataset,
    ProcessingClass,
    Row,
    Settings,
    Tokenizer,
    configured_tokenizer,
    failing_together,
    tokenizer_of,
)
from trl_ext.dialects import has_images
from trl_ext.images import sees_images
from trl_ext.load import DataSpec, load_splits
from trl_ext.model import RECIPE_FILE, ModelRecord, base_of, context_of, load_processor
from trl_ext.prepare import Preparation
from trl_ext.train import ModelSource


def splits_of(options: Options, *, only_eval: bool = False) -> dict[str, AnyDataset]:
    script, run = options.script, options.run
    spec = DataSpec(
        script.dataset_name,
        script.dataset_config,
        options.mixture,
        eval_name=run.eval_dataset_name,
        train_split=script.dataset_train_split,
        test_split=script.dataset_test_split,
        columns=run.column_mapping(),
        encoding=run.dataset_encoding,
        streaming=script.dataset_streaming,
        needs_eval=options.config.eval_strategy != "no",
    )
    with usage_errors(), failing_together():
        return load_splits(spec, Settings.from_args(options.config), only_eval=only_eval)


def load_tokenizer(options: Options, data: Iterable[AnyDataset] = ()) -> ProcessingClass:
    """Load the tokenizer, or the processor if the `data` has images, configured as TRL's trainer would."""
    config, name = options.config, options.model.model_name_or_path
    revision = (config.model_init_kwargs or {}).get("revision", options.model.model_revision)
    absent = "" if Path(name).exists() else ", which is no folder here"
    with usage_errors(f"Can't load the tokenizer of {name}{absent}: "):
        owner = base_of(name) if not Path(name, "tokenizer_config.json").exists() else name
        where = {"revision": revision, "trust_remote_code": config.trust_remote_code}
        if any(has_images(rows, Settings.from_args(config)) for rows in data):
            return configured_tokenizer(
                load_processor(owner, cast(Row | None, config.processor_init_kwargs), **where), config
            )
        return configured_tokenizer(AutoTokenizer.from_pretrained(owner, **where), config)


def loading_options(options: Options) -> Row:
    model = options.model
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    if ModelRecord.read(model.model_name_or_path):  # which says how to load it
        loading = {name: value for name, value in loading.items() if name in options.chosen}
        recipe, saved = getattr(options.command, "config", None), Path(model.model_name_or_path, RECIPE_FILE)
        is_its_own = recipe and saved.is_file() and saved.samefile(recipe)
        if is_its_own and yaml.safe_load(saved.read_bytes()).get("dtype") == loading.get("dtype"):
            loading.pop("dtype", None)  # that was the base's
    return loading | (options.config.model_init_kwargs or {})


def settings_of(options: Options, tokenizer: Tokenizer) -> Settings:
    """Return the settings with the model's context, as the trainer would have them."""
    context = context_of(options.model.model_name_or_path, tokenizer, options.config, options.model.model_revision)
    return replace(Settings.from_args(options.config), context=context)


def preparations_without_model(options: Options, show_rows: list[int] | None = None) -> dict[str, Preparation]:
    """Return the preparation that `train` would run, for each split."""
    config, splits = options.config, splits_of(options)
    tokenizer = load_tokenizer(options, splits.values())
    if not sees_images(tokenizer):
        model = ModelSource({"model": options.model.model_name_or_path, "args": config})
        model.require_no_unread_images(splits["train"], Settings.from_args(config))
    if (config.dataset_kwargs or {}).get("skip_prepare_dataset"):
        raise UsageError("With skip_prepare_dataset, there is no preparation to check or to store. Unset it.")
    settings = settings_of(options, tokenizer_of(tokenizer))
    by_split = {"train": settings, "eval": settings.for_evaluation(config.eval_packing)}
    return {
        name: Preparation(rows, tokenizer, by_split[name], name, show_rows=show_rows, decodes=False)
        for name, rows in splits.items()
    }

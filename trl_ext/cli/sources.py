"""From options to the datasets and the tokenizer that they name."""

import datasets
import numpy as np
from datasets import Dataset
from transformers import AutoTokenizer

from trl_ext.cli.local import is_ours_to_read, load_local, require_splits
from trl_ext.cli.mixture import load_mixture
from trl_ext.cli.options import Options
from trl_ext.cli.status import UsageError, usage_errors
from trl_ext.errors import DataError, warn
from trl_ext.files import origin_of, select_rows
from trl_ext.pipeline import Loader, Preparation
from trl_ext.rows import IMAGE_COLUMNS
from trl_ext.settings import Settings
from trl_ext.support import AnyDataset, failing_together
from trl_ext.tokenizer import configured_tokenizer


def load_splits(options: Options) -> dict[str, AnyDataset]:
    """The "train" split, and "eval" if the run evaluates."""
    script, config, mixture = options.script, options.config, options.mixture
    held_out = options.files.eval_fraction or mixture.test_split_size
    wanted = {"train": script.dataset_train_split}
    if config.eval_strategy != "no" and not held_out:
        wanted["eval"] = script.dataset_test_split
    if mixture.datasets and script.dataset_name:
        warn("Both `datasets` and `dataset_name` are set. As in TRL, `datasets` is used.")
    streams = mixture.streaming if mixture.datasets else script.dataset_streaming

    with usage_errors(), failing_together():
        found = _load(options, set(wanted.values()))
    splits = {role: found[name] for role, name in wanted.items()}
    if held_out and origin_of(splits["train"]).prepared:
        if script.dataset_test_split not in found:
            raise UsageError(
                "This folder was prepared without an evaluation split. Prepare it again with eval_fraction."
            )
        splits["eval"] = found[script.dataset_test_split]
    elif held_out:
        splits = _hold_out(splits["train"], held_out, config.seed)
    return {role: _as_stream(split) if streams else split for role, split in splits.items()}


def _load(options: Options, wanted: set[str]) -> dict[str, AnyDataset]:
    script, files, config = options.script, options.files, options.config
    loader = Loader(files.column_mapping(), config.on_bad_rows, files.dataset_encoding, config.dataset_text_field)
    if options.mixture.datasets:
        found = {"train": load_mixture(options.mixture, loader)}
    elif is_ours_to_read(script.dataset_name, script.dataset_config):
        found = load_local(loader, script.dataset_name, wanted)
    else:
        found = datasets.load_dataset(
            script.dataset_name, name=script.dataset_config, streaming=script.dataset_streaming
        )
        if loader.names.mapping:
            found = {name: loader.names.of_dataset(split) for name, split in found.items()}
    fix = "Set dataset_train_split or dataset_test_split, or hold out rows for evaluation with eval_fraction."
    require_splits(found, wanted, "The data", fix)
    loader.names.require_mapping_used()
    return found


def _hold_out(dataset: AnyDataset, share: float, seed: int) -> dict[str, AnyDataset]:
    """Both parts keep their order, which `sequential` depends on."""
    if not isinstance(dataset, Dataset):
        raise UsageError("Rows can't be held out of a stream. Name an evaluation split with dataset_test_split.")
    count = int(share) if share >= 1 else max(1, round(share * len(dataset)))
    if count >= len(dataset):
        raise DataError(f"Holding out {count} of {len(dataset)} rows leaves none to train on. Lower eval_fraction.")
    is_held_out = np.random.default_rng(seed).permutation(len(dataset)) < count
    return {
        "train": select_rows(dataset, np.flatnonzero(~is_held_out)),
        "eval": select_rows(dataset, np.flatnonzero(is_held_out), keep_skipped=False),
    }


def _as_stream(dataset: AnyDataset) -> AnyDataset:
    if not isinstance(dataset, Dataset) or origin_of(dataset).prepared:
        return dataset
    stream = dataset.to_iterable_dataset()
    stream.origin = origin_of(dataset)
    return stream


def preparations_without_model(options: Options, show_rows: list[int] | None = None) -> dict[str, Preparation]:
    """The preparation that `train` would run, with the tokenizer loaded as TRL loads it."""
    config, splits = options.config, load_splits(options)
    revision = (config.model_init_kwargs or {}).get("revision", options.model.model_revision)
    with usage_errors(f"Can't load the tokenizer of {options.model.model_name_or_path}: "):
        tokenizer = AutoTokenizer.from_pretrained(
            options.model.model_name_or_path, revision=revision, trust_remote_code=config.trust_remote_code
        )
        tokenizer = configured_tokenizer(tokenizer, config)
    if IMAGE_COLUMNS & set(splits["train"].column_names or ()):
        raise UsageError("Vision data is collated batch by batch during training, so it can't be checked or prepared.")
    if (config.dataset_kwargs or {}).get("skip_prepare_dataset"):
        raise UsageError("With skip_prepare_dataset, there is no preparation to check or to store. Unset it.")
    settings = Settings.from_args(config)
    by_split = {"train": settings, "eval": settings.for_evaluation(config.eval_packing)}
    return {
        name: Preparation(rows, tokenizer, by_split[name], name, show_rows=show_rows) for name, rows in splits.items()
    }

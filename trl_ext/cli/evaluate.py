"""`trl-ext evaluate`."""

import json
import math
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel
from trl import get_quantization_config

from trl_ext.cli.inputs import load_tokenizer, loading_options, settings_of, splits_of
from trl_ext.cli.options import Options, parse
from trl_ext.cli.status import PASSED, UsageError, usage_errors
from trl_ext.config import SFTConfig
from trl_ext.core import Row, Tokenizer, write_text
from trl_ext.errors import ModelError, warn
from trl_ext.evaluation import (
    answer,
    evaluation_page,
    evaluation_text,
    figures,
    held_out_questions,
    score,
    single_examples,
)
from trl_ext.fold import FoldOptions, Scorer
from trl_ext.load import Loader, read_objects
from trl_ext.model import RECIPE_FILE, Capacity, base_of, is_adapter, load_model, trained_stop_ids
from trl_ext.prepare import Preparation
from trl_ext.render import Renderer

_FLAGS: dict[str, dict[str, Any]] = {
    "--samples": {"type": int, "default": 32, "metavar": "N", "help": "How many answers to generate (default: 32)."},
    "--max_new_tokens": {"type": int, "metavar": "N", "help": "Room for an answer. Unset, about twice its reference."},
    "--compare": {"nargs": "?", "const": "", "metavar": "MODEL", "help": "Also evaluate the base model, or this one."},
    "--json": {"action": "store_true", "help": "Print the result alone, as JSON."},
    "--html": {"metavar": "FILE", "help": "Also write the result, with all its answers, as one page."},
}
_STREAMED_ROWS = 1000


def run(arguments: list[str]) -> int:
    with redirect_stdout(sys.stderr):
        options = parse("evaluate", arguments, _FLAGS)
        asked, name = options.command, options.model.model_name_or_path
        if asked.samples < 0 or (asked.max_new_tokens is not None and asked.max_new_tokens < 1):
            raise UsageError("--samples must be at least 0, and --max_new_tokens at least 1.")
        trained = options.config.output_dir
        if Path(trained, RECIPE_FILE).exists() and not Path(name).is_dir():
            warn(f"This evaluates {name}. For the trained model, add --model_name_or_path {trained}.")
        names = [name] if asked.compare is None else [name, asked.compare or _base(name)]
        with usage_errors():
            results = _evaluate(options, names)
    if asked.html:
        with usage_errors(f"Can't write --html {asked.html}: "):
            write_text(Path(asked.html), evaluation_page(results))
    if asked.json:
        print(json.dumps(results[0] | ({"base": results[1]} if results[1:] else {}), indent=2))
    else:
        print(evaluation_text(results))
    if not math.isfinite(results[0]["eval_loss"]):
        raise ModelError(f"The loss of {name} is NaN. Its weights hold NaN, or overflow in this dtype.")
    return PASSED


def _base(name: str) -> str:
    if is_adapter(name):
        return base_of(name)
    for recipe in (Path(name, RECIPE_FILE), Path(name).parent / RECIPE_FILE):
        if recipe.is_file():
            return yaml.safe_load(recipe.read_bytes())["model_name_or_path"]
    raise UsageError(f"{name} doesn't say what it was tuned from. Name that model: --compare MODEL.")


def _held_out(options: Options) -> Dataset:
    splits = splits_of(options, only_eval=True)
    if "eval" not in splits:
        warn("No rows are held out, so all of the data is evaluated. If the model was trained on it, that flatters it.")
    rows = splits.get("eval", splits.get("train"))
    if isinstance(rows, IterableDataset):
        warn(f"Of a stream, the first {_STREAMED_ROWS:,} rows are evaluated.")
        loader = Loader(None, options.config.on_bad_rows, None, options.config.dataset_text_field)
        rows = loader.build([("row ", read_objects(rows.take(_STREAMED_ROWS), loader.names))])
    return rows


def _evaluate(options: Options, names: list[str]) -> list[Row]:
    config, asked, rows, tokenizer = options.config, options.command, _held_out(options), load_tokenizer(options)
    settings = replace(settings_of(options, tokenizer).for_evaluation(config.eval_packing), shuffle_dataset=False)
    prepared = Preparation(rows, tokenizer, settings, "eval").run()
    examples, places = single_examples(prepared, settings)
    calls = Renderer(tokenizer, settings).call_form()
    results: list[Row] = []
    for name in names:
        model = _model(name, options, tokenizer)
        stops = trained_stop_ids(name, model, tokenizer)
        if not results:
            questions = held_out_questions(rows, tokenizer, settings, stops, asked.samples)
        scores = score(_scorer(model, tokenizer, config), examples, places, config.eval_batch_size)
        answers = answer(model, tokenizer, questions, stops, calls, config.eval_batch_size, asked.max_new_tokens)
        results.append(figures(name, scores, answers, prepared.report.sources))
        del model
    return results


def _scorer(model: PreTrainedModel, tokenizer: Tokenizer, config: SFTConfig) -> Scorer:
    dtype = torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else None
    autocast = partial(torch.autocast, model.device.type, dtype, enabled=dtype is not None)
    return Scorer(model, tokenizer, FoldOptions(share_prefixes=config.share_prefixes, autocast=autocast))


def _model(name: str, options: Options, tokenizer: Tokenizer) -> PreTrainedModel:
    loading = loading_options(options) | {"trust_remote_code": options.config.trust_remote_code}
    if quantization := get_quantization_config(options.model):
        loading["quantization_config"] = quantization
    if options.config.use_cpu:
        loading["device_map"] = None
    model = load_model(name, **loading)
    if options.config.chat_template_path and len(tokenizer) > Capacity(model).vocabulary:
        model.resize_token_embeddings(len(tokenizer))  # a base, under a template that adds tokens
    return model

"""`trl-ext evaluate`."""

import json
import math
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import yaml
from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel
from trl import get_quantization_config

from trl_ext.cli.options import Options, parse
from trl_ext.cli.sources import load_splits, load_tokenizer, loading_options, settings_of
from trl_ext.cli.status import PASSED, UsageError, usage_errors
from trl_ext.errors import DataError, DataWarning, ModelError, warn
from trl_ext.files import origin_of, read_objects
from trl_ext.model import (
    Question,
    answer,
    evaluation_page,
    evaluation_text,
    figures,
    questions_in,
    score,
    trained_stop_ids,
)
from trl_ext.pipeline import Loader, Preparation, Prepared
from trl_ext.settings import Settings
from trl_ext.spans import Renderer
from trl_ext.support import Row, collect, list_array, offsets_of, write_text
from trl_ext.tokenizer import Tokenizer
from trl_ext.training import RECIPE_FILE, Capacity, base_of, is_adapter, load_model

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
    splits = load_splits(options, only_eval=True)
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
    examples, places = _examples(prepared, settings)
    hardware = {name: getattr(config, name) for name in ("use_cpu", "bf16", "fp16", "share_prefixes")}
    calls = Renderer(tokenizer, settings).call_form()
    results: list[Row] = []
    for name in names:
        model = _model(name, options, tokenizer)
        stops = trained_stop_ids(name, model, tokenizer)
        if not results:
            questions = _questions(rows, tokenizer, settings, stops, asked.samples)
        scores = score(model, tokenizer, examples, places, config.eval_batch_size, **hardware)
        answers = answer(model, tokenizer, questions, stops, calls, config.eval_batch_size, asked.max_new_tokens)
        results.append(figures(name, scores, answers, prepared.report.sources))
        del model
    return results


def _examples(prepared: Prepared, settings: Settings) -> tuple[Dataset, list[str]]:
    """Each document by itself, which costs nothing once it is folded, and tells the rows' losses apart."""
    if settings.joins_examples:
        return prepared.dataset, [f"pack {number}" for number in range(len(prepared.dataset))]
    tables, places = [], []
    for table, rows in prepared._examples():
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


def _questions(rows: Dataset, tokenizer: Tokenizer, settings: Settings, stops: list[int], count: int) -> list[Question]:
    """Chats have prompts and answers even when the loss is on every token. Plain text has none."""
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
    examples, places = _examples(prepared, replace(settings, packing=False))
    return questions_in(examples, places, stops, count, settings.seed)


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

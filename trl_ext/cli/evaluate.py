"""`trl-ext evaluate`."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from trl import get_quantization_config

from trl_ext.cli.flags import KEY_VARIABLE
from trl_ext.cli.inputs import load_tokenizer, loading_options, splits_of
from trl_ext.cli.options import Options, parse
from trl_ext.cli.status import DATA_FAILURE, PASSED, UsageError, usage_errors
from trl_ext.core import Settings, write_text
from trl_ext.errors import warn
from trl_ext.evaluation import Evaluator, Server, compare_with_server, rows_to_evaluate, settings_of_run
from trl_ext.images import sees_images
from trl_ext.model import RECIPE_FILE, HeldOut, recipe_of
from trl_ext.report import one_line


def run(arguments: list[str]) -> int:
    with redirect_stdout(sys.stderr):
        options = _with_the_runs_data(parse("evaluate", arguments), arguments)
        asked, name, config = options.command, options.model.model_name_or_path, options.config
        if Path(config.output_dir, RECIPE_FILE).exists() and not Path(name).is_dir():
            warn(f"This evaluates {name}. For the trained model, add --model_name_or_path {config.output_dir}.")
        key, server = os.environ.get(KEY_VARIABLE), None
        try:
            if asked.server is not None:
                if not asked.samples:
                    raise ValueError("A server is checked by its answers, so --samples must be at least 1.")
                server = Server(asked.server, asked.server_model, asked.server_timeout, key)
                server.find_model(name)  # first, so that a server which isn't there costs no wait
        except ValueError as error:
            raise UsageError(str(error)) from None
        with usage_errors():
            evaluator = _evaluator(options)
            settings = settings_of_run(name, Settings.from_args(config), options.chosen)
            splits = splits_of(options, only_eval=True) if _has_data(options) else {}
            rows, are_held_out = rows_to_evaluate(name, splits, settings)
            settings, tokenizer = settings.for_evaluation(config.eval_packing), load_tokenizer(options, [rows])
            if server and sees_images(tokenizer):
                raise UsageError("The rows have images, and a server is only asked with text. Name rows without any.")
            compare = asked.compare == "" or asked.compare or False
            result = evaluator.run(name, tokenizer, rows, settings, compare, are_held_out=are_held_out)
        served = compare_with_server(server, result.answers, rows, tokenizer, settings) if server else None
    if asked.html:
        with usage_errors(f"Can't write --html {asked.html}: "):
            write_text(Path(asked.html), result.to_html())
    if asked.json:
        print(json.dumps(result.to_dict() | ({"server": served.to_dict()} if served else {}), indent=2))
    else:
        print(result, *(map(one_line, ["", *served.lines()]) if served else ()), sep="\n")
    return DATA_FAILURE if served and not served.passes else PASSED


def _has_data(options: Options) -> bool:
    return bool(options.script.dataset_name or options.mixture.datasets or options.run.eval_dataset_name)


def _with_the_runs_data(options: Options, arguments: list[str]) -> Options:
    """If no data is named, and the run's held-out rows aren't at hand, take the data that its recipe names."""
    name = options.model.model_name_or_path
    held_out, recipe = HeldOut.read(name), recipe_of(name)
    if _has_data(options) or (held_out and held_out.cached_rows() is not None) or not recipe:
        return options
    names = ("dataset_", "datasets", "eval_dataset_name", "test_split_size", "streaming")
    choices = {key: value for key, value in recipe.items() if key.startswith(names)}
    # The recipe's paths start where the run was started, which its `output_dir` shows.
    here = Path(name).resolve()
    for start in here.parents:
        if here.is_relative_to(start / recipe.get("output_dir", name)):
            for key in choices.keys() & {"dataset_name", "eval_dataset_name"}:
                if choices[key] and (path := start / choices[key]).exists():
                    choices[key] = os.path.relpath(path)
            break
    return parse("evaluate", arguments, choices=choices)


def _evaluator(options: Options) -> Evaluator:
    config, asked = options.config, options.command
    loading = loading_options(options) | {"trust_remote_code": config.trust_remote_code}
    if quantization := get_quantization_config(options.model):
        loading["quantization_config"] = quantization
    if config.use_cpu:
        loading["device_map"] = None
    precision = torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else None
    return Evaluator(
        asked.samples, asked.max_new_tokens, config.eval_batch_size, loading, precision, config.share_prefixes
    )

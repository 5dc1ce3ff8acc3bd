"""`trl-ext evaluate`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from trl import get_quantization_config

from trl_ext.cli.inputs import load_tokenizer, loading_options, splits_of
from trl_ext.cli.options import Options, parse
from trl_ext.cli.status import PASSED, usage_errors
from trl_ext.core import Settings, write_text
from trl_ext.errors import warn
from trl_ext.evaluation import Evaluator, rows_to_evaluate, settings_of_run
from trl_ext.model import RECIPE_FILE

_FLAGS: dict[str, dict[str, Any]] = {
    "--samples": {"type": int, "default": 32, "metavar": "N", "help": "How many answers to generate (default: 32)."},
    "--max_new_tokens": {"type": int, "metavar": "N", "help": "Room for an answer. Unset, about twice its reference."},
    "--compare": {"nargs": "?", "const": "", "metavar": "MODEL", "help": "Also evaluate the base model, or this one."},
    "--json": {"action": "store_true", "help": "Print the result alone, as JSON."},
    "--html": {"metavar": "FILE", "help": "Also write the result, with all its answers, as one page."},
}


def run(arguments: list[str]) -> int:
    with redirect_stdout(sys.stderr):
        options = parse("evaluate", arguments, _FLAGS)
        asked, name, config = options.command, options.model.model_name_or_path, options.config
        if Path(config.output_dir, RECIPE_FILE).exists() and not Path(name).is_dir():
            warn(f"This evaluates {name}. For the trained model, add --model_name_or_path {config.output_dir}.")
        with usage_errors():
            evaluator = _evaluator(options)
            settings = settings_of_run(name, Settings.from_args(config), options.chosen)
            has_data = options.script.dataset_name or options.mixture.datasets or options.run.eval_dataset_name
            rows = rows_to_evaluate(name, splits_of(options, only_eval=True) if has_data else {}, settings)
            settings, compare = (
                settings.for_evaluation(config.eval_packing),
                asked.compare == "" or asked.compare or False,
            )
            result = evaluator.run(name, load_tokenizer(options), rows, settings, compare)
    if asked.html:
        with usage_errors(f"Can't write --html {asked.html}: "):
            write_text(Path(asked.html), result.to_html())
    print(json.dumps(result.to_dict(), indent=2) if asked.json else result)
    return PASSED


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

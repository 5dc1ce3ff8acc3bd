"""Evaluate a model under a command's options, which may name other data and other ways to read it."""

from dataclasses import replace

import torch
from datasets import Dataset
from trl import get_quantization_config

from trl_ext.core import ProcessingClass, Row, Settings, configured_tokenizer, tokenizer_of
from trl_ext.errors import UsageError, usage_errors, warn
from trl_ext.evaluation import Compared, Evaluation, Evaluator, settings_of_run
from trl_ext.load import DataSpec, has_images, load_as_the_run_did
from trl_ext.memory import keep_to, limit_of
from trl_ext.metrics import Metric
from trl_ext.planning.options import Options, Request
from trl_ext.runs import ModelSource, Run


def evaluate_request(
    request: Request,
    *,
    samples: int | None,
    max_new_tokens: int | None,
    compare: list[Compared],
    suspects: str | None,
    server: str | None,
    server_model: str | None,
    server_timeout: float,
) -> Evaluation:
    options = Options(request, for_evaluation=True)
    run, config, spec = options.run, options.config, options.data
    if Run(config.output_dir).recipe and not run.folder.is_dir():
        warn(f"This evaluates {run}. For the trained model, add --model_name_or_path {config.output_dir}.")
    is_data_named = spec.names_data or spec.eval_name
    is_split_named = "dataset_test_split" in options.given
    if not is_data_named:
        spec = DataSpec.from_options(run.data_to_evaluate(for_another_split=is_split_named) | options.values)
        if is_split_named and not (spec.names_data or spec.eval_name):
            raise UsageError(f"{run} doesn't say what its data was. Name that beside dataset_test_split.")

    def load_tokenizer(rows: Dataset) -> ProcessingClass:
        source = ModelSource(run.name, config)
        with usage_errors(
            f"Can't load the tokenizer of {run}{'' if run.folder.exists() else ', which is no folder'}: "
        ):
            processor = source.processor if has_images(rows, settings) else None
            return configured_tokenizer(processor or tokenizer_of(source.processing_class), config)

    if config.use_cpu or not torch.cuda.is_available():
        keep_to(limit_of(config), torch.device("cpu"))
    precision = None
    if torch.cuda.is_available() and (config.bf16 or config.fp16):
        precision = torch.bfloat16 if config.bf16 else torch.float16
    with usage_errors():
        how = (config.eval_batch_size, _loading(options), precision, config.share_prefixes, limit_of(config))
        evaluator = Evaluator(run, samples, max_new_tokens, compare, Metric.of(config.metric), suspects, *how)
        if server is not None:
            evaluator.connect(server, server_model, server_timeout)
        settings = settings_of_run(run, Settings.from_args(config), options.changed).for_evaluation(config.eval_packing)
        splits = {}
        if spec.names_data or spec.eval_name:
            spec = replace(spec, needs_eval=config.eval_strategy != "no")
            drawing = replace(settings, eval_fraction=config.eval_fraction, seed=config.seed)
            splits = load_as_the_run_did(spec, drawing, run.readings)
            if not (is_data_named or is_split_named):
                splits.pop("test", None)  # the run's held-out rows are the validation rows
        return evaluator.evaluate(splits, settings, load_tokenizer, spec if is_data_named else None)


def _loading(options: Options) -> Row:
    config = options.config
    loading = config.model_init_kwargs | {"trust_remote_code": config.trust_remote_code}
    if quantization := get_quantization_config(options.model):
        loading["quantization_config"] = quantization
    if config.use_cpu:
        loading["device_map"] = None
    return loading

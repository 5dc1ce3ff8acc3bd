"""Options that will do nothing, or not what they seem to."""

from collections.abc import Iterator
from contextlib import suppress

from transformers import AutoConfig

from trl_ext.cli.options import Options
from trl_ext.core import Settings, context_length
from trl_ext.model import base_of


def notices(options: Options) -> Iterator[str]:
    config, chosen, model = options.config, options.chosen, options.model
    evaluates = config.eval_strategy != "no"
    idle = {
        "dataset_name": options.mixture.datasets and "`datasets` is set, and is used in its place, as in TRL",
        "eval_steps": config.eval_strategy != "steps" and "eval_strategy is not 'steps'",
        "save_steps": config.save_strategy != "steps" and "save_strategy is not 'steps'",
        "dataset_test_split": not evaluates
        and not config.eval_fraction
        and not options.run.eval_dataset_name
        and "eval_strategy is 'no'",
        "packing_strategy": not (config.packing or config.eval_packing or Settings.from_args(config).keeps_order)
        and "packing is off",
        "dataset_streaming": options.mixture.datasets and "a mixture has its own option, `streaming`",
        "test_split_size": config.eval_fraction and "eval_fraction is set",
    }
    yield from (f"{name} has no effect, as {reason}." for name, reason in idle.items() if reason and name in chosen)
    with suppress(OSError, ValueError):  # `check` needs only a tokenizer
        stored = AutoConfig.from_pretrained(
            base_of(model.model_name_or_path), revision=model.model_revision, trust_remote_code=config.trust_remote_code
        )
        if (longest := context_length(stored)) and longest < (Settings.from_args(config).limit or 0):
            yield f"max_length={config.max_length} is beyond the {longest} positions that the model was made for."

"""Whether the saved model will stop where it is trained to."""

from contextlib import suppress
from typing import Any

from accelerate.utils import is_peft_model
from transformers import GenerationConfig

from trl_ext.errors import warn
from trl_ext.report import Report


def stop_ids(generation_config: Any) -> set[int]:
    ids = getattr(generation_config, "eos_token_id", None)
    return set() if ids is None else {ids} if isinstance(ids, int) else set(ids)


def warn_if_generation_runs_on(model: Any, tokenizer: Any, report: Report, ids_before: set[int] | None) -> None:
    """`ids_before` are the model's stop ids before TRL added to them, if it was passed as an object."""
    # Training adds the tokenizer's EOS to the generation config. But an adapter is saved without one.
    ids = stop_ids(getattr(model, "generation_config", None)) | {tokenizer.eos_token_id}
    fix = "Add it to model.generation_config.eos_token_id, or set eos_token."
    if is_peft_model(model):
        fix = "An adapter is saved without a generation config, so pass it as eos_token_id to generate()."
        if ids_before is not None:
            ids = ids_before
        else:
            with suppress(OSError):
                ids = stop_ids(GenerationConfig.from_pretrained(model.config.name_or_path))
    for stop, count in report.stop_tokens.items():
        last = tokenizer.encode(stop, add_special_tokens=False)[-1]
        if last not in ids:
            message = (
                f"{count:,} trained turns end in {stop!r} (id {last}), on which the saved model's generation config "
                f"would not stop (eos_token_id: {sorted(ids - {None})}). {fix}"
            )
            report.note(message)
            warn(message)

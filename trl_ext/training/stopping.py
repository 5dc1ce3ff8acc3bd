"""Whether the saved model will stop where it is trained to."""

from collections.abc import Iterator
from contextlib import suppress

from accelerate.utils import is_peft_model
from transformers import GenerationConfig, PreTrainedModel

from trl_ext.tokenizer import Tokenizer


def stop_ids(generation_config: GenerationConfig | None) -> set[int]:
    ids = getattr(generation_config, "eos_token_id", None)
    return set() if ids is None else {ids} if isinstance(ids, int) else set(ids)


def ignored_stops(
    model: PreTrainedModel, tokenizer: Tokenizer, stop_tokens: dict[str, int], ids_before: set[int] | None
) -> Iterator[str]:
    """A warning for each. `ids_before` are the stop ids of a model passed as an object, before TRL added to them."""
    # Training adds the tokenizer's EOS to the generation config. But an adapter is saved without one.
    ids = stop_ids(getattr(model, "generation_config", None)) | {tokenizer.eos_token_id}
    fix = "Add it to model.generation_config.eos_token_id, or set eos_token."
    if is_peft_model(model):
        fix = "An adapter has no generation config, so pass it as eos_token_id to generate(), or use `trl-ext export`."
        if ids_before is not None:
            ids = ids_before
        else:
            with suppress(OSError):
                ids = stop_ids(GenerationConfig.from_pretrained(model.config.name_or_path))
    for stop, count in stop_tokens.items():
        last = tokenizer.encode(stop, add_special_tokens=False)[-1]
        if last not in ids:
            yield (
                f"{count:,} trained turns end in {stop!r} (id {last}), on which the saved model's generation config "
                f"would not stop (eos_token_id: {sorted(ids - {None})}). {fix}"
            )

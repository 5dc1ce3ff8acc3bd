"""Whether the saved model will stop where it is trained to."""

from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np
from transformers import GenerationConfig, PreTrainedModel

from trl_ext.core import Tokenizer, is_peft_model
from trl_ext.errors import ModelError


def stop_ids(generation_config: GenerationConfig | None) -> set[int]:
    ids = getattr(generation_config, "eos_token_id", None)
    return set() if ids is None else {ids} if isinstance(ids, int) else set(ids)


def stop_ids_of(model: str | PreTrainedModel) -> set[int] | None:
    """Return the ids on which a loaded model stops, or None if it is only a name."""
    return None if isinstance(model, str) else stop_ids(getattr(model, "generation_config", None))


def require_whole_stops(tokenizer: Tokenizer, stops: Collection[str]) -> None:
    """Raise if the tokenizer spells a trained stop in several tokens, as `generate` and servers stop on one."""
    for stop in stops:
        if len(pieces := tokenizer.tokenize(stop)) > 1:
            raise ModelError(
                f"The chat template ends a turn with {stop!r}, which this tokenizer spells as {pieces}, so the served "
                "model would not stop. Set chat_template_path to a model that has this template and token, which adds "
                "the token, or to a template that ends its turns with the tokenizer's own."
            ).blaming_the_template()


def add_stops(
    model: PreTrainedModel, tokenizer: Tokenizer, stops: Collection[str], ids_before: set[int] | None
) -> Iterator[str]:
    """Make the model stop on each trained stop token. An adapter is saved without that, so yield a warning for it.

    `ids_before` are the stop ids of a model that was passed as an object, before TRL added to them.
    """
    spelled = {stop: tokenizer.encode(stop, add_special_tokens=False) for stop in stops}
    trained = {stop: ids[0] for stop, ids in spelled.items() if len(ids) == 1}
    config = getattr(model, "generation_config", None)
    if config and (new := sorted(set(trained.values()) - stop_ids(config))):
        config.eos_token_id = [*np.atleast_1d(config.eos_token_id if stop_ids(config) else []).tolist(), *new]
    if is_peft_model(model) and ids_before is None:
        with suppress(OSError):
            ids_before = stop_ids(GenerationConfig.from_pretrained(model.config.name_or_path))
    for stop, id_ in trained.items() if is_peft_model(model) and ids_before is not None else ():
        if id_ not in (ids_before or ()):
            yield (
                f"The trained turns end in {stop!r} (id {id_}), on which the base's generation config would not stop. "
                "An adapter has no generation config, so give it to generate() as eos_token_id, or export the run."
            )


def all_stop_ids(trained: Collection[str], model: PreTrainedModel, tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the `trained` stop tokens, then those on which the model stopped already."""
    spelled = [tokenizer.encode(stop, add_special_tokens=False) for stop in trained]
    found = [ids[0] for ids in spelled if len(ids) == 1]
    found += [tokenizer.eos_token_id, *sorted(stop_ids(model.generation_config))]
    return [id_ for id_ in dict.fromkeys(found) if id_ is not None]

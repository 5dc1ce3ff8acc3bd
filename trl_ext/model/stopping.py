"""Whether the saved model will stop where it is trained to."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from transformers import GenerationConfig, PreTrainedModel

from trl_ext.core import Settings, Tokenizer, is_peft_model, stored_json
from trl_ext.errors import ModelError
from trl_ext.model.run_files import stored_run
from trl_ext.render import Renderer
from trl_ext.report import REPORT_FILE, REPORT_VERSION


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
            )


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


def trained_stop_ids(run: str, model: PreTrainedModel, tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that ended the run's trained turns, then those on which the model stopped already."""
    stops = stored_run(Path(run)).get("stop_tokens")
    for folder in [Path(run), Path(run).parent] if Path(run).name.startswith("checkpoint-") else [Path(run)]:
        if stops is None and (folder / REPORT_FILE).exists():
            with stored_json(folder / REPORT_FILE, REPORT_VERSION) as document:
                stops = list(document["splits"]["train"]["stop_tokens"])
    stops = stops or (Renderer(tokenizer, Settings()).stops if stops is not None or Path(run).is_dir() else [])
    trained = [ids[0] for stop in stops if len(ids := tokenizer.encode(stop, add_special_tokens=False)) == 1]
    found = [*trained, tokenizer.eos_token_id, *sorted(stop_ids(model.generation_config))]
    return [id_ for id_ in dict.fromkeys(found) if id_ is not None]

"""Whether the saved model will stop where it is trained to."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from accelerate.utils import is_peft_model
from transformers import GenerationConfig, PreTrainedModel

from trl_ext.core import Settings, Tokenizer, stored_json
from trl_ext.model.run_files import stored_run
from trl_ext.render import Renderer
from trl_ext.report import REPORT_FILE, REPORT_VERSION


def stop_ids(generation_config: GenerationConfig | None) -> set[int]:
    ids = getattr(generation_config, "eos_token_id", None)
    return set() if ids is None else {ids} if isinstance(ids, int) else set(ids)


def stop_ids_of(model: str | PreTrainedModel) -> set[int] | None:
    """Return the ids on which a loaded model stops, or None if it is only a name."""
    return None if isinstance(model, str) else stop_ids(getattr(model, "generation_config", None))


def ignored_stops(
    model: PreTrainedModel, tokenizer: Tokenizer, stop_tokens: dict[str, int], ids_before: set[int] | None
) -> Iterator[str]:
    """Yield a warning for each trained stop token that the saved model wouldn't stop on.

    `ids_before` are the stop ids of a model that was passed as an object, before TRL added to them.
    """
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


def trained_stop_ids(run: str, model: PreTrainedModel, tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that ended the run's trained turns, then those on which the model stopped already."""
    stops = stored_run(Path(run)).get("stop_tokens")
    for folder in [Path(run), Path(run).parent] if Path(run).name.startswith("checkpoint-") else [Path(run)]:
        if stops is None and (folder / REPORT_FILE).exists():
            with stored_json(folder / REPORT_FILE, REPORT_VERSION) as document:
                stops = list(document["splits"]["train"]["stop_tokens"])
    stops = stops or (Renderer(tokenizer, Settings()).stops if stops is not None or Path(run).is_dir() else [])
    trained = [tokenizer.encode(stop, add_special_tokens=False)[-1] for stop in stops]
    ids = [*trained, tokenizer.eos_token_id, *sorted(stop_ids(model.generation_config))]
    return [id_ for id_ in dict.fromkeys(ids) if id_ is not None]

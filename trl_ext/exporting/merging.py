"""Merge a run into a plain transformers folder, and check that against the run before it gets its name."""

import gc
import os
from dataclasses import replace
from pathlib import Path

import torch
from peft import PeftModel
from torch import nn
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedModel
from trl.trainer.utils import create_model_from_path

from trl_ext.core import ProcessingClass, Row, chat_template_of, new_folder, tokenizer_of
from trl_ext.errors import ModelError
from trl_ext.exporting.outgoing import remove_local_names
from trl_ext.exporting.room import require_room
from trl_ext.exporting.whole import complete_folder
from trl_ext.images import sees_images
from trl_ext.model import (
    Fingerprint,
    ModelRecord,
    Trial,
    dtype_name,
    repair_config,
    trial_ids,
    writing_weights,
)
from trl_ext.runs import Run

# The run's answers are scored greedily, so of the base's generation config only what changes no answer is kept.
_KEPT_FOR_GENERATING = ("bos_token_id", "max_length", "max_new_tokens", "cache_implementation")


def write_plain_model(
    run: Run, target: Path, dtype: str | None, base_model: str | None, *, trust_remote_code: bool
) -> str:
    """Return what was measured on the way."""
    trust = {"trust_remote_code": trust_remote_code}
    require_room(run, dtype, base_model, trust)
    model, fingerprint, lines = _as_trained(run, base_model, trust)
    processing_class = run.load_processing_class(**trust)
    tokenizer, trained_in = tokenizer_of(processing_class), dtype_name(model)
    is_merged, dtype = isinstance(model, PeftModel), dtype or trained_in
    if is_merged:
        model = _merged(model.float() if dtype == "float32" else model)
    stops = run.stop_ids(model, tokenizer)
    kept = {name: getattr(model.generation_config, name) for name in _KEPT_FOR_GENERATING}
    model.generation_config = GenerationConfig(
        do_sample=False, eos_token_id=stops, pad_token_id=tokenizer.pad_token_id, **kept
    )
    model.config.get_text_config().use_cache = True  # training turns it off
    repair_config(model)
    record, config = ModelRecord.of(model, None), model.config
    with writing_weights(target), new_folder(target.resolve()) as partial:
        _cast(model, dtype).save_pretrained(partial, max_shard_size="5GB")  # a shard may be copied as it is written
        del model
        lines += complete_folder(partial, run, config, processing_class, base_model=base_model, **trust)
        remove_local_names(partial, run)  # now, so that the configs are checked as they will be
        reloaded = create_model_from_path(
            str(partial), **record.loading_options() | {"dtype": dtype, "device_map": None}, **trust
        )
        found = fingerprint.trial.run(reloaded)
        del reloaded
        gc.collect()  # Windows can't rename a folder whose weights are still mapped
        if mismatch := fingerprint.mismatch(found, dtype if is_merged or dtype != trained_in else "float32"):
            fix = "" if dtype == "float32" else f" Rounding to {dtype} may cause that: try --dtype float32."
            raise ModelError(f"The export was not kept, as {mismatch}.{fix}")
        if _behaviour(Run(partial).load_processing_class(**trust)) != _behaviour(processing_class):
            raise ModelError(
                f"The export's tokenizer, template or processor differs from that of {run}, so it was not kept."
            )
        origin = run.record or record
        record = replace(record, base=origin.base, revision=origin.revision, is_base_local=origin.is_base_local)
        if base_model:
            is_local = Path(base_model).is_dir()
            name = os.path.abspath(base_model) if is_local else base_model
            record = replace(record, base=name, revision=None, is_base_local=is_local)
        Run(partial).write_record(replace(record, dtype=dtype, fingerprint=replace(fingerprint, trained=found)))
        run.copy_state_to(Run(partial))
        remove_local_names(partial, run)
    difference = fingerprint.trained.distance(found)
    lines.insert(0, f"Reloaded in {dtype}, its relative logit error against the trained model is {difference:.1e}.")
    return "\n".join([*lines, f"It stops on {', '.join(tokenizer.convert_ids_to_tokens(stops))}."])


def _behaviour(processing_class: ProcessingClass) -> tuple[object, ...]:
    """Return what saving must not change: the template, the ids of a chat and a text, the added tokens, resizing."""
    tokenizer = tokenizer_of(processing_class)
    template = chat_template_of(processing_class)
    images = processing_class.image_processor.to_dict() if sees_images(processing_class) else None
    return template, trial_ids(tokenizer), tokenizer.encode("A text."), tokenizer.get_added_vocab(), images


def _as_trained(run: Run, base: str | None, trust: Row) -> tuple[nn.Module, Fingerprint, list[str]]:
    """Load the run in full precision. Return it with what the export must give, and remarks on that."""
    record, state = run.record, run.state
    options = {
        "base": base,
        "device_map": None,
        "dtype": record.dtype if record else state.get("dtype", "auto"),
        **trust,
    }
    trial, quantized = record and record.fingerprint and record.fingerprint.trial, None
    if run.is_adapter and (quantization := state.get("quantization")):
        model = run.load_model(**options, quantization_config=BitsAndBytesConfig.from_dict(quantization))
        trial = trial or Trial.of(model, tokenizer_of(run.load_processing_class(**trust)))
        quantized, options["quantization_config"] = trial.run(model), None
        del model
    model = run.load_model(**options)
    if run.is_adapter and getattr(model, "is_quantized", False):
        raise ModelError(f"{base or run.base} is stored quantized. Name its full-precision original with --base_model.")
    if record and record.fingerprint and quantized is None:
        return model, record.fingerprint, []
    trial, untrained = trial or Trial.of(model, tokenizer_of(run.load_processing_class(**trust))), None
    if isinstance(model, PeftModel):
        with model.disable_adapter():
            untrained = trial.run(model)
    fingerprint = Fingerprint(trial, trial.run(model), untrained)
    if quantized is None:
        return model, fingerprint, ["The run has no record of the trained model, so that is a reload of the run."]
    remark = (
        "The adapter was trained on a quantized base, and is merged into the full-precision one, with which the figure "
        f"above compares. That change of base moves the logits by {quantized.distance(fingerprint.trained):.1e}."
    )
    return model, fingerprint, [remark]


def _cast(model: PreTrainedModel, dtype: str) -> PreTrainedModel:
    """Cast the weights alone. Buffers such as the rotary frequencies keep their precision."""
    if dtype_name(model) != dtype:
        for weight in model.parameters():
            weight.data = weight.data.to(getattr(torch, dtype)) if weight.is_floating_point() else weight.data
    return model


def _merged(model: PeftModel) -> PreTrainedModel:
    if model.active_peft_config.is_prompt_learning:
        raise ModelError("A prompt-tuning adapter is a prompt, and can't be merged into weights. Serve it with PEFT.")
    base = model.get_base_model()
    # An adapter may have trained one of two tied tables, and merging would change both.
    table = next(weight for name, weight in base.get_input_embeddings().named_parameters() if name.endswith("weight"))
    for module in base.get_output_embeddings().modules():
        if vars(module)["_parameters"].get("weight") is table:
            module.weight = nn.Parameter(table.detach().clone())
    was_tied, base.config.tie_word_embeddings = getattr(base.config, "tie_word_embeddings", False), False
    try:
        merged = model.merge_and_unload()
    except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"This adapter can't be merged into weights: {error} Serve it with PEFT.") from error
    inputs, outputs = merged.get_input_embeddings(), merged.get_output_embeddings()
    is_tied = was_tied and torch.equal(inputs.weight, outputs.weight)
    merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
    if is_tied:
        outputs.weight = inputs.weight
    return merged

"""Export a run as a plain transformers folder, and check it against the run before it gets its name."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from peft import PeftModel
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from trl.trainer.utils import create_model_from_path

from trl_ext.core import ProcessingClass, Row, chat_template_of, new_folder, require_unused, tokenizer_of
from trl_ext.errors import ModelError, require_choice
from trl_ext.images import sees_images
from trl_ext.model.export_folder.whole import complete_folder
from trl_ext.model.fingerprint import Fingerprint, Trial, dtype_name, trial_ids
from trl_ext.model.loading import base_of, is_adapter, load_model, load_processing_class
from trl_ext.model.record import ModelRecord
from trl_ext.model.run_files import HELD_OUT_FILE, STATE_FILE, stored_run
from trl_ext.model.saving import repair_config, repair_generation_config, writing_weights
from trl_ext.model.stopping import trained_stop_ids

DTYPES = ("float32", "bfloat16", "float16")


def export(
    run: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    base_model: str | None = None,
    trust_remote_code: bool = False,
) -> str:
    """Write a run, or one of its checkpoints, as a plain transformers model. Return what was measured on the way.

    Args:
        output_dir: A folder that is new or empty.
        dtype: "float32", "bfloat16" or "float16". Unset, that of the run's weights.
        base_model: The base to merge into, and to take other files from, if not the one that the run names.
    """
    run, target, trust = os.fspath(run), Path(output_dir), {"trust_remote_code": trust_remote_code}
    _require_a_run(run)
    require_unused(target)
    if dtype:
        require_choice("dtype", dtype, DTYPES)
    model, fingerprint, lines = _as_trained(run, base_model, trust)
    processing_class = load_processing_class(run, **trust)
    tokenizer, trained_in = tokenizer_of(processing_class), dtype_name(model)
    is_merged, dtype = isinstance(model, PeftModel), dtype or trained_in
    if is_merged:
        model = _merged(model.float() if dtype == "float32" else model)
    stops = trained_stop_ids(run, model, tokenizer)
    model.generation_config.update(eos_token_id=stops, pad_token_id=tokenizer.pad_token_id)
    model.config.get_text_config().use_cache = True  # training turns it off
    model.generation_config.use_cache = None
    repair_generation_config(model)
    repair_config(model)
    record, config = ModelRecord.of(model, None), model.config
    with writing_weights(target), new_folder(target.resolve()) as partial:
        _cast(model, dtype).save_pretrained(partial)
        del model
        lines += complete_folder(partial, run, config, processing_class, base_model=base_model, **trust)
        reloaded = create_model_from_path(
            str(partial), **record.loading_options() | {"dtype": dtype, "device_map": None}, **trust
        )
        found = fingerprint.trial.run(reloaded)
        if mismatch := fingerprint.mismatch(found, dtype if is_merged or dtype != trained_in else "float32"):
            fix = "" if dtype == "float32" else f" Rounding to {dtype} may cause that: try --dtype float32."
            raise ModelError(f"The export was not kept, as {mismatch}.{fix}")
        if _behaviour(load_processing_class(str(partial), **trust)) != _behaviour(processing_class):
            raise ModelError(
                f"The export's tokenizer, template or processor differs from that of {run}, so it was not kept."
            )
        of_run = ModelRecord.read(run) or record
        replace(
            record,
            dtype=dtype,
            base=of_run.base,
            revision=of_run.revision,
            fingerprint=replace(fingerprint, trained=found),
        ).write(partial)
        for name in (STATE_FILE, HELD_OUT_FILE):  # for `evaluate`
            if Path(run, name).is_file():
                shutil.copyfile(Path(run, name), partial / name)
    difference = fingerprint.trained.distance(found)
    lines.insert(
        0, f"Reloaded in {dtype}, its logits differ from the trained model's by {difference:.1e} of their spread."
    )
    return "\n".join([*lines, f"It stops on {', '.join(tokenizer.convert_ids_to_tokens(stops))}."])


def _behaviour(processing_class: ProcessingClass) -> tuple[object, ...]:
    """Return what saving must not change: the template, the ids of a chat and a text, the added tokens, resizing."""
    tokenizer = tokenizer_of(processing_class)
    template = chat_template_of(processing_class)
    images = processing_class.image_processor.to_dict() if sees_images(processing_class) else None
    return template, trial_ids(tokenizer), tokenizer.encode("A text."), tokenizer.get_added_vocab(), images


def _require_a_run(run: str) -> None:
    if not is_adapter(run) and not Path(run, "config.json").is_file():
        checkpoints = sorted(Path(run).glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
        fix = f"Its last checkpoint is {checkpoints[-1]}." if checkpoints else "Name the output_dir of a finished run."
        raise ValueError(f"{run} contains neither an adapter nor a model. {fix}")


def _as_trained(run: str, base: str | None, trust: Row) -> tuple[nn.Module, Fingerprint, list[str]]:
    """Load the run in full precision. Return it with what the export must give, and remarks on that."""
    record, state = ModelRecord.read(run), stored_run(Path(run))
    options = {
        "base": base,
        "device_map": None,
        "dtype": record.dtype if record else state.get("dtype", "auto"),
        **trust,
    }
    trial, quantized = record and record.fingerprint and record.fingerprint.trial, None
    if is_adapter(run) and (quantization := state.get("quantization")):
        model = load_model(run, **options, quantization_config=BitsAndBytesConfig.from_dict(quantization))
        trial = trial or Trial.of(model, tokenizer_of(load_processing_class(run, **trust)))
        quantized, options["quantization_config"] = trial.run(model), None
        del model
    model = load_model(run, **options)
    if is_adapter(run) and getattr(model, "is_quantized", False):
        raise ModelError(
            f"{base or base_of(run)} is stored quantized. Name its full-precision original with --base_model."
        )
    if record and record.fingerprint and quantized is None:
        return model, record.fingerprint, []
    trial, untrained = trial or Trial.of(model, tokenizer_of(load_processing_class(run, **trust))), None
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

"""Export a run as a plain transformers folder, and check it against the run before it gets its name."""

import math
from contextlib import suppress
from pathlib import Path

import jinja2
import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from trl_ext.core import Tokenizer, chat_template_of, new_folder, require_unused, tokenizer_of
from trl_ext.errors import ModelError
from trl_ext.model.loading import base_of, is_adapter, load_model, load_processing_class
from trl_ext.model.run_files import stored_run
from trl_ext.model.saving import repair_generation_config
from trl_ext.model.stopping import trained_stop_ids

_TEXT = "Two ferries leave at 06:40. Which one calls at the island, and may a dog come along?"
# Of the logits' spread. Rounding the merged weights moves them that little.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.02}


def export_run(run: str, target: Path, *, dtype: str | None, base: str | None, trust_remote_code: bool) -> list[str]:
    """Write the export, and return lines that say what was measured."""
    require_unused(target)
    state, trust = stored_run(Path(run)), {"trust_remote_code": trust_remote_code}
    processing_class = load_processing_class(run, **trust)
    tokenizer = tokenizer_of(processing_class)
    ids = _trial_ids(tokenizer)
    as_trained = None
    if is_adapter(run) and (quantization := state.get("quantization")):
        quantized = {"quantization_config": BitsAndBytesConfig.from_dict(quantization), "dtype": state["dtype"]}
        as_trained = _logits(load_model(run, base=base, **quantized, **trust), ids)
    model = load_model(run, base=base, dtype=dtype or state.get("dtype", "auto"), device_map=None, **trust)
    if is_adapter(run) and getattr(model, "is_quantized", False):
        raise ModelError(
            f"{base or base_of(run)} is stored quantized. Name its full-precision original with --base_model."
        )
    expected = _logits(model, ids)
    untuned = None
    if isinstance(model, PeftModel):
        with model.disable_adapter():
            untuned = _logits(model, ids)
        model = _merged(model)
    stops = trained_stop_ids(run, model, tokenizer)
    model.generation_config.update(eos_token_id=stops, pad_token_id=tokenizer.pad_token_id)
    model.config.get_text_config().use_cache = True  # training turns it off
    model.generation_config.use_cache = None
    repair_generation_config(model)
    kind, precision = type(model), model.dtype
    with new_folder(target.resolve()) as partial:
        model.save_pretrained(partial)
        processing_class.save_pretrained(partial)
        del model
        reloaded = kind.from_pretrained(partial, dtype=precision, **trust)
        found = _logits(reloaded, ids)
        del reloaded
        difference = _difference(expected, found)
        # In half precision, rounding can swallow a small adapter and still be within the tolerance.
        is_untuned = untuned is not None and _difference(untuned, found) < 0.5 * difference
        if is_untuned or not difference <= _TOLERANCES[precision]:
            fix = "Its weights hold NaN." if math.isnan(difference) else "Try --dtype float32."
            raise ModelError(
                f"The export's logits differ from the run's by {difference:.2g}, so it was not kept. {fix}"
            )
        if _trial_ids(tokenizer_of(load_processing_class(str(partial), **trust))) != ids:
            raise ModelError(f"The export's tokenizer or template differs from that of {run}, so it was not kept.")
    lines = [f"Reloaded in {precision}, its logits differ from the run's by {difference:.1e} of their spread."]
    if as_trained is not None:
        agreeing = float((as_trained.argmax(-1) == found.argmax(-1)).float().mean())
        moved = _difference(as_trained, found)
        lines.append(
            "The adapter was trained on a quantized base, and is merged into the full-precision one. That moves the "
            f"logits by {moved:.1e}, and {agreeing:.0%} of the top tokens on a trial text stay."
        )
    return [*lines, f"It stops on {', '.join(tokenizer.convert_ids_to_tokens(stops))}."]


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
    merged = model.merge_and_unload()
    inputs, outputs = merged.get_input_embeddings(), merged.get_output_embeddings()
    is_tied = was_tied and torch.equal(inputs.weight, outputs.weight)
    merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
    if is_tied:
        outputs.weight = inputs.weight
    return merged


def _trial_ids(tokenizer: Tokenizer) -> list[int]:
    """Tokenize an exchange in the template, so that the rows of the template's tokens are compared too."""
    if chat_template_of(tokenizer):
        chat = [{"role": "user", "content": _TEXT}, {"role": "assistant", "content": "The first."}]
        with suppress(jinja2.TemplateError):
            return tokenizer.apply_chat_template(chat)["input_ids"][-64:]
    return tokenizer.encode(_TEXT)[:64]


@torch.no_grad()
def _logits(model: nn.Module, ids: list[int]) -> Tensor:
    return model.eval()(input_ids=torch.tensor([ids], device=model.device)).logits[0].float().cpu()


def _difference(expected: Tensor, found: Tensor) -> float:
    expected, found = (logits - logits.mean(-1, keepdim=True) for logits in (expected, found))
    return float((expected - found).norm() / expected.norm())

"""Every causal architecture at a tiny size, fully tuned and with LoRA: it resumes to the unbroken run's weights and
exports to the trained logits, or is refused before step 1.

Too slow for `make test`: `make round-trips` runs it.
"""

import warnings

import pytest
import torch
import transformers
from architectures import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, tiny
from folds import sharing_rows
from saved_runs import SAVING, build, logits, lora, save_base
from vocabularies import chatml_tokenizer

import trl_ext

_PAD_ROW = pytest.mark.xfail(strict=True, reason="loading zeroes the row of a pad token that the base's config names")


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=_PAD_ROW) if name == "youtu" else name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES],
)
def test_a_run_is_resumed_and_exported_as_it_was_trained(architecture):
    warnings.simplefilter("ignore")
    model = tiny(architecture)[0]
    try:
        save_base(model)
        transformers.AutoModelForCausalLM.from_pretrained("base")
    except Exception as error:
        pytest.skip(f"transformers can't save and load it at this size: {error!r:.100}")

    def trainer(method, folder):
        base, given = (
            transformers.AutoModelForCausalLM.from_pretrained("base"),
            {"processing_class": chatml_tokenizer()},
        )
        return build(base, lora() if method == "lora" else None, sharing_rows(), given, output_dir=folder, **SAVING)

    for method in ("full", "lora"):
        unbroken = None
        try:
            unbroken = trainer(method, method)
            unbroken.train()
        except Exception as refusal:  # ours, PEFT's, or a first forward pass that fails in stock TRL too
            assert unbroken is None or unbroken.state.global_step == 0
            print(f"\n{architecture}, {method}: refused: {refusal!r:.200}")
            continue
        unbroken.save_model()
        resumed = trainer(method, f"{method}-again")
        resumed.train(f"{method}/checkpoint-2")
        torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
        trl_ext.export(method, f"{method}-plain")
        exported, trained = (
            logits(transformers.AutoModelForCausalLM.from_pretrained(f"{method}-plain")),
            logits(unbroken.model),
        )
        assert (exported - trained).norm() <= 1e-4 * trained.norm()
        print(f"\n{architecture}, {method}: exact")

"""A run that reports training did train."""

import pytest
import torch
from saved_runs import build, logits, lora, plain, save_base, tune
from transformers import AutoModelForCausalLM
from vocabularies import chatml_tokenizer, tiny_model

import trl_ext
from trl_ext.errors import DataWarning, ModelError


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_in_half_precision_take_the_steps_of_their_float32_copy(dtype):
    save_base(tiny_model(chatml_tokenizer(), "llama").to(dtype))
    options = {"learning_rate": 1e-5}
    with pytest.warns(DataWarning, match="small updates would round away"):
        ours = tune(AutoModelForCausalLM.from_pretrained("base"), **options)
    torch.testing.assert_close(ours.model.state_dict(), tune("base", **options).model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(ours.model.model.norm.weight, torch.ones(32))


def test_an_option_keeps_half_precision_and_lora_leaves_its_base_in_it():
    half = {"model_init_kwargs": {"dtype": "bfloat16"}, "max_steps": 1}
    assert tune(save_base(), upcast_trainable_weights=False, **half).model.dtype == torch.bfloat16
    dtypes = {(weight.requires_grad, weight.dtype) for weight in tune(adapter=lora(), **half).model.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}


def test_a_run_whose_weights_end_where_they_began_is_an_error():
    with pytest.raises(ModelError, match="weights are as they began"):
        build(save_base(), learning_rate=0.0).train()


@pytest.mark.parametrize(
    ("architecture", "targets", "words"),
    [
        ("llama", ["q_proj", "v_prj"], "'v_prj'.*Did you mean 'v_proj'"),
        ("phi3", ["down_proj", "v_proj"], "for attention .*v_proj.*qkv_proj"),
    ],
)
def test_a_target_that_matches_nothing_is_refused(architecture, targets, words):
    with pytest.raises(ModelError, match=words):
        build(save_base(architecture), lora(target_modules=targets))


EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
SIZES = {
    "qwen3_moe": {},
    "gpt_oss": {"num_local_experts": 4},
    "qwen3_5_moe_text": {
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
        "layer_types": ["full_attention"] * 2,
    },
}


@pytest.mark.parametrize("architecture", SIZES)
def test_all_linear_trains_the_experts(architecture):
    save_base(architecture, **EXPERTS, **SIZES[architecture])
    with pytest.warns(DataWarning, match="lora_dropout=0.05 is turned off"):
        trainer = tune(adapter=lora(lora_dropout=0.05))
    trl_ext.export("out", "plain")
    before, after = plain("base").state_dict(), plain("plain").state_dict()
    experts = [name for name in before if ".experts." in name and before[name].ndim == 3]
    assert len(experts) == 4 and not any(torch.equal(before[name], after[name]) for name in experts)
    torch.testing.assert_close(logits(plain("plain")), logits(trainer.model), rtol=0, atol=1e-4)

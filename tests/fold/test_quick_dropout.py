"""LoRA's dropout in bfloat16 on a CPU, against PEFT's own layer under the same mask."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from trl_ext.fold.adapters import _drop_quickly, fast_adapters


@pytest.mark.parametrize("probability", [0.05, 0.1, 0.6])
def test_each_of_the_four_elements_of_a_draw_is_dropped_at_the_rate_and_the_mean_is_kept(probability):
    torch.manual_seed(0)
    dropped = _drop_quickly(torch.ones(50_001, 4), probability)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([probability] * 4, abs=0.007)
    assert dropped.max() == pytest.approx(1 / (1 - probability))


def test_the_output_and_the_gradients_are_pefts():
    torch.manual_seed(0)
    adapter = LoraConfig(target_modules=["0"], lora_dropout=0.3, lora_alpha=16, init_lora_weights=False)
    model, x = (
        get_peft_model(torch.nn.Sequential(torch.nn.Linear(7, 5)), adapter),
        torch.randn(1, 9, 7, requires_grad=True),
    )
    wanted, upstream = [x, *(weight for weight in model.parameters() if weight.requires_grad)], torch.randn(1, 9, 5)
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16), fast_adapters(model):
        ours = model(x).float()
    torch.manual_seed(1)
    mask = _drop_quickly(torch.ones_like(x), 0.3)
    model.base_model.model[0].lora_dropout["default"].register_forward_hook(lambda _, args, __: args[0] * mask)
    theirs = model(x)
    found, expected = ([output, *torch.autograd.grad(output, wanted, upstream)] for output in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.05)

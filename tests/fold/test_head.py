"""Our LM head against the whole matrix of logits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.fold import head


@given(st.integers(1, 9), st.integers(1, 12), st.booleans(), st.booleans(), st.integers(0, 99))
def test_its_values_are_the_same_with_and_without_gradients(rows, tile, has_bias, has_gradients, seed):
    torch.manual_seed(seed)
    layer, hidden = torch.nn.Linear(6, 11, has_bias), (5 * torch.randn(rows, 6)).requires_grad_(has_gradients)
    targets, log_probs = torch.randint(11, (rows,)), layer(hidden).detach().log_softmax(1)
    entropy = -(log_probs.exp() * log_probs).sum(1)
    expected = torch.stack([log_probs[range(rows), targets], entropy, log_probs.argmax(1) == targets])
    torch.testing.assert_close(head.score(layer, hidden, targets, torch.rand(rows), tile).values, expected)


def test_a_tiles_sum_does_not_overflow_in_float16():
    layer = torch.nn.Linear(1, 2, bias=False)
    torch.nn.init.zeros_(layer.weight)
    with torch.autocast("cpu", torch.float16):
        head.score(
            layer, torch.full((2000, 1), 200.0), torch.zeros(2000, dtype=int), torch.ones(2000), 2000
        ).loss.backward()
    assert layer.weight.grad.flatten().tolist() == pytest.approx([-200_000, 200_000])

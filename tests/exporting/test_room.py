"""An export that the host has no memory for is refused before any weight is loaded."""

from pathlib import Path

import pytest
from saved_runs import lora, plain, save_base, tune

import trl_ext
from trl_ext.errors import ModelError
from trl_ext.exporting import room


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_it_needs_the_weights_that_are_merged_or_cast(dtype, monkeypatch):
    tune(save_base(), lora(target_modules=["q_proj"], lora_alpha=200))
    sizes = {name: weight.numel() for name, weight in plain("base").named_parameters()}
    needed = 2 * sum(sizes.values()) if dtype else 4 * sum(size for name, size in sizes.items() if "q_proj" in name)
    monkeypatch.setattr(room, "room_on_the_host", lambda: needed - 1)
    with pytest.raises(ModelError, match="needs at least .* Copy the run's folder"):
        trl_ext.export("out", "export", dtype=dtype)
    assert not list(Path().glob("*export*"))
    monkeypatch.setattr(room, "room_on_the_host", lambda: needed)
    trl_ext.export("out", "export", dtype=dtype)

"""The CUDA path, on the simulated card. That is no GPU: see `simulated_cuda`."""

import contextlib
import json
from pathlib import Path

import pytest
from helpers import python
from simulated_cuda import IS_POSSIBLE

from trl_ext.memory.device import GPU_CONTEXT

pytestmark = [
    pytest.mark.skipif(not IS_POSSIBLE, reason="needs Linux, g++ and a CPU build of torch"),
    pytest.mark.xdist_group("simulated card"),
]
SCRIPT = Path(__file__).with_name("on_a_simulated_card.py")


def played(folder, card, *names):
    with contextlib.chdir(folder):
        python("-m", "simulated_cuda", SCRIPT, *names, SIMULATED_CARD=card, HF_HUB_OFFLINE="1", timeout=900)
        return {name: json.loads(Path(f"{name}.json").read_text()) for name in names}


@pytest.fixture(scope="module")
def ampere(tmp_path_factory):
    names = ("steps", "in_bfloat16", "tile", "in_float16_head", "under_a_limit", "convolutions")
    return played(tmp_path_factory.mktemp("ampere"), "ampere", *names)


def assert_learned_and_exported(found):
    first, *_, last = found["losses"]
    assert last < first - 0.5 and found["exported loss"] == pytest.approx(last, abs=0.15)
    assert found["has a metric"] and set(found["predictions"]) <= {"Fare", "Dog"}


def test_an_ampere_card_trains_in_bfloat16_with_flash_attention_through_export(ampere):
    found = ampere["in_bfloat16"]
    assert_learned_and_exported(found)
    assert found["recipe"]["dtype"] == "bfloat16" and "_flash_attention_backward" in found["kernels"]


def test_a_t4_trains_qlora_in_float16_through_export(tmp_path):
    pytest.importorskip("bitsandbytes")
    found = played(tmp_path, "t4", "with_qlora")["with_qlora"]
    assert_learned_and_exported(found)
    assert found["recipe"]["dtype"] == "float16" and "_amp_update_scale_" in found["kernels"]


@pytest.mark.parametrize(
    ("name", "kernels", "syncs"),
    [("dense", 0.5, 0.5), ("experts", 0.6, 0.5), ("experts, all weights", 1.05, 1), ("eager attention", 1.05, 1)],
)
def test_an_optimizer_step_takes_few_kernels_and_syncs_beside_stocks(ampere, name, kernels, syncs):
    ours, stock = (ampere["steps"][name][side] for side in ("ours", "stock"))
    assert ours["kernels"] <= kernels * stock["kernels"]
    assert ours["syncs"] <= syncs * stock["syncs"], ours["lines"]


def test_the_lm_head_keeps_to_its_tile_and_passes_over_it_few_times(ampere):
    assert 200 << 20 < ampere["tile"]["peak"] <= 256 << 20 and ampere["tile"]["moved"] < 25


def test_a_tiles_sum_does_not_overflow_in_float16(ampere):
    assert ampere["in_float16_head"] == [-200_000, 200_000]


def test_memory_limit_caps_the_allocator_during_the_run(ampere):
    found = ampere["under_a_limit"]
    assert found["cap"] == pytest.approx((2 << 30) - GPU_CONTEXT) and found["cap afterwards"] == 1


def test_the_best_adapter_is_not_read_onto_the_first_gpu(ampere):
    assert ampere["under_a_limit"]["read onto"] == ["cpu"]


def test_the_record_allows_for_tf32_in_a_model_with_convolutions(ampere):
    assert ampere["convolutions"] == {"llama": "float32", "qwen3_5_text": "float16"}


def test_make_gpu_goes_on_after_a_case_that_fails_and_says_so():
    """The card is too small to train on."""
    command = ["-m", "simulated_cuda", "-m", "benchmarks.gpu", "--small", "--minutes", "20", "--only"]
    done = python(*command, "exactness", "lm-head", check=False, SIMULATED_BYTES=str(604 << 20), HF_HUB_OFFLINE="1")
    cases = json.loads(Path("gpu.json").read_text())["cases"]
    assert done.returncode == 1 and [case["passes"] for case in cases.values()] == [False, True]
    assert "out of memory" in cases["exactness"]["parts"]["full"]["error"]

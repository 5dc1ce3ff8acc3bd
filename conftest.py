"""Shared by the tests and the doctests: nothing is reported to the Hub, and nothing lands in the user's cache."""

import gc
import os
import platform
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

_CACHE = tempfile.mkdtemp(prefix="trl_ext-tests-")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_CACHE=_CACHE, TIKTOKEN_CACHE_DIR="", OMP_NUM_THREADS="1")
if platform.machine() == "x86_64":  # so that a plan chooses float32, whichever CPU runs the tests
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # the trainer collects after each run, and would walk all of torch and transformers each time


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

"""Installed outside the checkout, the commands work and the data files are there."""

import os
import shutil
from pathlib import Path

import forked
import pytest
from helpers import ROOT, numbered_chats, python, write_jsonl

BOTH_COMMANDS = """
import sys, trl_ext
from importlib.metadata import distribution
assert "installed" in trl_ext.__file__, trl_ext.__file__
main = distribution("trl-ext").entry_points["trl-ext"].load()
sys.exit(main(["check", *sys.argv[1:], "--html", "page.html"]) or main(["train", *sys.argv[1:]]))
"""


def from_a_wheel():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "outputs"))
    python("-m", "build", "--wheel", "--outdir", "dist", "source")
    return next(Path("dist").glob("*.whl"))


def from_git():
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [from_a_wheel, from_git])
def test_an_installed_copy_checks_and_trains(source, model_folder):
    python("-m", "pip", "install", "--no-deps", "--target", "installed", source())
    flags = [
        "--model_name_or_path",
        model_folder,
        "--dataset_name",
        write_jsonl("data.jsonl", numbered_chats(4)),
        "--output_dir",
        "out",
    ]
    outside = {"PYTHONPATH": os.path.abspath("installed")}
    assert "prepare" in python("installed/bin/trl-ext", "--help", **outside).stdout
    forked.python("-c", BOTH_COMMANDS, *flags, **outside)
    assert "<svg" in Path("page.html").read_text()
    assert Path("out/model.safetensors").exists() and Path("installed/trl_ext/py.typed").exists()

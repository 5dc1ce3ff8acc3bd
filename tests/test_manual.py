"""The docs' examples and the notebooks run. A tiny model with SmolLM2's tokenizer stands in for SmolLM2."""

import dataclasses
import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pytest
import trl
from helpers import ROOT
from nbclient import NotebookClient
from vocabularies import SMOLLM, tiny_model, tokenizer

from trl_ext import SFTConfig
from trl_ext.cli import main
from trl_ext.report.counts import CAUSES, EVENTS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder, tok = tmp_path_factory.mktemp("smollm"), tokenizer("smollm2")
    tiny_model(tok, "llama", hidden_size=8).save_pretrained(folder)
    tok.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search(r"```python|^trl-ext ", page.read_text(), re.M)],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run(page, stand_in, capsys):
    shutil.copytree(ROOT / "examples", "examples")
    names, printed = {}, ""
    for language, code in BLOCK.findall(page.read_text().replace(SMOLLM, stand_in).replace("epochs: 8", "epochs: 1")):
        if language == "python":
            exec(code, names)
            printed = capsys.readouterr().out
        elif language == "output":
            assert code.strip() in printed
        elif language == "yaml":
            Path(code.split()[1]).write_text(code)  # its first line is a comment with its name
        elif language == "bash":
            for command in re.findall(r"^trl-ext (.*)", code.replace("\\\n", ""), re.MULTILINE):
                assert main(shlex.split(command, comments=True)) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_each_option_cause_and_event_is_documented():
    ours = {field.name for field in dataclasses.fields(SFTConfig)} - {
        field.name for field in dataclasses.fields(trl.SFTConfig)
    }
    assert [name for name in ours if f"`{name}`" not in (ROOT / "docs/configuration.md").read_text()] == []
    assert [name for name in CAUSES | EVENTS if f"`{name}`" not in (ROOT / "docs/guard.md").read_text()] == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "1_file_to_model",
            ["36 in = 36 kept", "Evaluation loss", "Answers that stop", "a plain transformers model", "Answer:"],
        ),
        (
            "2_why_is_my_loss_0",
            [
                "masks 0 of 3",
                "masks 3 of 3",
                "['positive<|im_end|>', 'negative<|im_end|>'",
                "keeps a part of every answer",
            ],
        ),
        ("3_packing_strategies", ["with 5 Axes", "with 3 Axes"]),
    ],
)
def test_a_notebook_runs(name, expected, stand_in):
    shutil.copytree(ROOT / "examples", "examples")
    Path("notebooks").mkdir()
    notebook = nbformat.reads(
        (ROOT / f"notebooks/{name}.ipynb").read_text().replace(SMOLLM, stand_in).replace("epochs: 8", "epochs: 1"), 4
    )
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": "notebooks"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(output.get("text", "") + "".join(output.get("data", {}).values()) for output in outputs)
    assert [text for text in expected if text not in shown] == []

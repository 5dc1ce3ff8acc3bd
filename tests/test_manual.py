"""The docs' examples and the notebooks run. A tiny model with SmolLM2's tokenizer stands in for SmolLM2."""

import dataclasses
import io
import itertools
import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pytest
import trl
from helpers import ROOT
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.util import run_sync
from vocabularies import SMOLLM, tiny_model, tokenizer

from trl_ext import SFTConfig
from trl_ext.cli import main
from trl_ext.report.counts import CAUSES, EVENTS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder, tok = tmp_path_factory.mktemp("smollm") / Path(SMOLLM).name, tokenizer("smollm2")
    tiny_model(tok, "llama", hidden_size=8).save_pretrained(folder)
    tok.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search(r"```python|^trl-ext ", page.read_text(), re.M)],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run(page, stand_in, capsys, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setattr("sys.stdin", io.StringIO("May my dog come along?\n"))
    names, printed = {}, ""
    for language, code in BLOCK.findall(page.read_text().replace(SMOLLM, stand_in)):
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


def anchors(markdown):
    """GitHub's anchors: each heading in lower case, without punctuation, with hyphens for spaces. Repeats are numbered."""
    found = []
    for heading in re.findall(r"^#{1,6} +(.*?)[ #]*$", BLOCK.sub("", markdown), re.MULTILINE):
        text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        numbered = (f"{slug}-{n}" if n else slug for n in itertools.count())
        found.append(next(name for name in numbered if name not in found))
    return found


def broken_links(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target.read_text()))

    links = re.findall(r"\]\((?!https?:)([^)]+)", BLOCK.sub("", page.read_text()))
    return [link for link in links if not leads_somewhere(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_link_to_a_missing_file_or_anchor_is_found():
    Path("b.md").write_text("# `a_b.json` isn't [x-y](a.md)\n## Twice\n## Twice\n```yaml\n# comment\n```\n")
    good = ["#here", "b.md", "b.md#a_bjson-isnt-x-y", "b.md#twice", "b.md#twice-1"]
    bad = ["#twice", "c.md", "b.md#here", "b.md#twice-2", "b.md#comment"]
    Path("a.md").write_text("# Here\n" + " ".join(f"[x]({link})" for link in good + bad))
    assert broken_links(Path("a.md")) == bad


def test_each_message_that_the_guide_explains_is_in_the_source():
    table = (ROOT / "docs/guide.md").read_text().partition("| The message says")[2]
    messages = [text for cell in re.findall(r"^\| (`.*?`) \|", table, re.M) for text in re.findall("`(.*?)`", cell)]
    source = "".join(file.read_text() for file in (ROOT / "trl_ext").rglob("*.py"))
    assert len(messages) > 10 and [text for text in messages if text not in source] == []


def test_each_option_cause_and_event_is_documented():
    ours = {field.name for field in dataclasses.fields(SFTConfig)} - {
        field.name for field in dataclasses.fields(trl.SFTConfig)
    }
    assert [name for name in ours if f"`{name}`" not in (ROOT / "docs/configuration.md").read_text()] == []
    assert [name for name in CAUSES | EVENTS if f"`{name}`" not in (ROOT / "docs/guard.md").read_text()] == []


@pytest.fixture(scope="module")
def kernel():
    """One for all notebooks, as it takes longer to import the libraries than to run most of them."""
    manager = AsyncKernelManager()
    yield manager
    if manager.has_kernel:
        run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.xdist_group("notebooks")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "1_file_to_model",
            ["35 in = 35 kept", "before,", "Answers that stop", "It stops on", "Answer:"],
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
def test_a_notebook_runs(name, expected, stand_in, kernel):
    shutil.copytree(ROOT / "examples", "examples")
    Path("notebooks").mkdir()
    notebook = nbformat.reads((ROOT / f"notebooks/{name}.ipynb").read_text().replace(SMOLLM, stand_in), 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n%cd -q {Path('notebooks').resolve()}"))
    client = NotebookClient(notebook, kernel, timeout=300)
    try:
        client.execute()
    finally:
        if client.kc:
            client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(output.get("text", "") + "".join(output.get("data", {}).values()) for output in outputs)
    assert [text for text in expected if text not in shown] == []

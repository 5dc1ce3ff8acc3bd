"""`make servers`: a tuned SmolLM2-135M in three real servers on loopback. It needs LLAMA_CPP, llama-server and ollama."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest
from helpers import ROOT, environment, write_jsonl
from servers import compared, serving, transformers_serve
from vocabularies import SMOLLM, template

from trl_ext.cli import main

sys.path.append(str(ROOT))
from benchmarks import tasks  # noqa: E402

SYSTEM = 'You run the "Heron" ferry. {{ .Prompt }} and {% raw %} are text.\nBe brief \\ kind\u00a0\u200c.'


def exported(folder, *flags):
    """TRAINED names a folder that keeps the runs for the next time."""
    if not folder.with_name(f"{folder.name}-gguf").exists():
        assert not main(["train", SMOLLM, *flags, "--output_dir", str(folder)])
        assert not main(["export", str(folder)])
        assert not main(["export", str(folder), "--format", "gguf", "--llama_cpp", os.environ["LLAMA_CPP"]])
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Path(os.environ.get("TRAINED") or tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def tools(home):
    files = [write_jsonl(home / f"{name}.jsonl", rows) for name, rows in zip("ab", tasks.tool_calls(120), strict=True)]
    flags = ["--chat_template_path", "qwen2_5", "--eval_dataset_name", files[1], "--num_train_epochs", "1"]
    return exported(home / "tools", files[0], *flags, "--eval_strategy", "no")


@pytest.fixture(scope="module")
def plain(home):
    return exported(home / "plain", str(ROOT / "examples/ferry.csv"), "--system_prompt", SYSTEM, "--max_steps", "40")


def is_healthy(url):
    with contextlib.suppress(OSError), urlopen(f"{url}/health", timeout=5):
        return True


def llama_server(run, *flags):
    command = ["llama-server", "-m", f"{run}-gguf/model.gguf", "--host", "127.0.0.1", "--port", "{port}", "--jinja"]
    return serving([*command, *flags], is_healthy)


@contextlib.contextmanager
def ollama(run):
    variables = {"HOME": os.getcwd(), "OLLAMA_NO_CLOUD": "1"}
    with serving(["ollama", "serve"], OLLAMA_HOST="127.0.0.1:{port}", **variables) as url:
        create = ["ollama", "create", run.name, "-f", f"{run}-gguf/Modelfile"]
        subprocess.run(create, env=environment(OLLAMA_HOST=url, **variables), check=True, capture_output=True)
        yield url


def assert_agrees(capsys, found):
    with capsys.disabled():
        print({name: value for name, value in found.items() if name != "local"})
    assert found["asked"] == found["same_prompt"] == 32 and found["agreeing"] >= 30


def test_transformers_serve(tools, capsys):
    with transformers_serve() as url:
        found = compared(capsys, tools, url, "--server_model", f"{tools}-export")
    assert_agrees(capsys, found)
    assert found["same_calls"] > 20


def test_llama_server(tools, capsys):
    with llama_server(tools) as url:
        found = compared(capsys, tools, url)
    assert_agrees(capsys, found)
    assert found["same_calls"] > 20


def test_llama_server_with_a_wrong_template_is_caught(tools, capsys):
    Path("wrong.jinja").write_text(template("qwen3"))
    with llama_server(tools, "--chat-template-file", "wrong.jinja") as url:
        found = compared(capsys, tools, url, "--samples", "4")
    assert not found["passes"] and "tokens, where" in found["first_difference"]


def test_ollama_on_plain_chats(plain, capsys):
    with ollama(plain) as url:
        assert_agrees(capsys, compared(capsys, plain, url))


def test_ollama_refuses_tools_that_it_could_not_write_as_trained(tools, capsys):
    with ollama(tools) as url:
        assert main(["evaluate", str(tools), "--server", url, "--samples", "1"]) == 1
    assert "does not support tools" in capsys.readouterr().err

"""A run against `transformers serve`, and the client against servers that misbehave."""

import os
import shutil
import time
from contextlib import chdir
from pathlib import Path

import pytest
from helpers import TIDE, answer, call, chat, dataset, say, write_jsonl
from servers import answering, compared, free_port, transformers_serve
from vocabularies import chatml_tokenizer, small_tokenizer, template, tiny_model, tokenizer

from trl_ext import SFTConfig, prepare_dataset
from trl_ext.cli import main
from trl_ext.core import Settings
from trl_ext.evaluation import compare_with_server
from trl_ext.evaluation.server import Refused, Reply
from trl_ext.exporting.ollama import modelfile

pytestmark = pytest.mark.xdist_group("served")


def tide_chat(number):
    calling = say("assistant", "", tool_calls=[call({"port": "Brest"})])
    return {
        "messages": [say("user", f"Tide {number}?"), calling, say("tool", "6"), say("assistant", "Six.")],
        "tools": [TIDE],
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A tiny model that has learned to call a tool and to answer, as a run and as its export."""
    folder, tok = tmp_path_factory.mktemp("served"), small_tokenizer(template("qwen2_5"))
    tok.eos_token = "<|im_end|>"
    tok.add_tokens(["<tool_call>", "</tool_call>"])
    with chdir(folder):
        tok.save_pretrained("base"), tiny_model(tok, "llama", hidden_size=64).save_pretrained("base")
        write_jsonl("rows.jsonl", [tide_chat(n) if n % 2 else chat(f"Hi {n}", "Hello.") for n in range(24)])
        options = "--use_peft false --learning_rate 1e-2 --max_steps 120 --eval_fraction 0.25 --output_dir run"
        options += " --eval_strategy no --gradient_accumulation_steps 2 --hold_out_by row"  # which draws some calls
        assert main(f"train base rows.jsonl {options}".split()) == main(["export", "run"]) == 0
    return folder


def test_transformers_serve_answers_as_the_run_and_a_wrong_template_is_caught(trained, capsys):
    wrong = shutil.copytree(trained / "run-export", Path("wrong").resolve())
    (wrong / "chat_template.jinja").write_text(chatml_tokenizer().chat_template)
    with transformers_serve() as url:
        right, other = (
            compared(capsys, trained / "run", url, "--server_model", m) for m in (trained / "run-export", wrong)
        )
    assert right["first_difference"] is None
    assert right["local"]["tool_arguments_right"] == 1 and right["same_calls"] == right["local"]["tool_calls"] > 0
    assert right["agreeing"] == right["same_prompt"] == right["asked"] == right["local"]["generated"] > 6
    assert not other["passes"] and "tokens, where" in other["first_difference"]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (lambda _: (401, "bad key s3cret"), "Set TRL_EXT_SERVER_KEY"),
        (lambda _: (307, ""), "Redirects are not followed"),
        (lambda _: (200, "<html>"), "not OpenAI-compatible"),
        (lambda _: (200, {"data": [{"id": "a"}, {"id": "b"}]}), "--server_model. The server lists a, b"),
        (lambda _: (200, {"data": [{"id": "a"}]}), "gave no chat completion"),
        (lambda _: time.sleep(0.6) or (200, {}), "no answer in 0.3 seconds"),
    ],
)
def test_a_server_that_misbehaves_gets_a_clear_error_without_the_key(trained, reply, words, capsys, monkeypatch):
    monkeypatch.setenv("TRL_EXT_SERVER_KEY", "s3cret")
    with answering(reply) as (url, seen):
        assert main(["evaluate", str(trained / "run"), "--server", url, "--samples", "1", "--server_timeout", "0.3"])
    printed = "".join(capsys.readouterr())
    assert words in printed and "s3cret" not in printed
    assert all(path.startswith("/v1/") and key == "Bearer s3cret" for path, key in seen)


def test_a_server_that_runs_on_or_leaves_a_call_as_text_fails(trained, capsys):
    reply = {"data": [{"id": "a"}], "choices": [{"message": {"content": "Hello. And"}, "finish_reason": "length"}]}
    with answering(lambda _: (200, reply)) as (url, _):
        found = compared(capsys, trained / "run", url)
    assert [found[key] for key in ("passes", "same_prompt", "same_answer", "same_stop", "same_calls")] == [
        False,
        None,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize(("alike", "passes"), [(20, True), (18, True), (17, False), (2, False)])
def test_a_server_fails_if_more_than_a_tenth_of_its_answers_differ(trained, alike, passes, capsys):
    answers = iter(["Hello."] * alike + ["Bye."] * (20 - alike))

    def reply(path):
        if path.endswith("/models"):
            return 200, {"data": [{"id": "a"}]}
        return 200, {"choices": [{"message": {"content": next(answers)}, "finish_reason": "stop"}]}

    write_jsonl("greetings.jsonl", [chat(f"Hi {n}", "Hello.") for n in range(24, 44)])
    with answering(reply) as (url, _):
        found = compared(capsys, trained / "run-export", url, "--dataset_name", "greetings.jsonl")
    assert found["local"]["exact_match"] == 1
    assert (found["asked"], found["same_answer"], found["passes"]) == (20, alike, passes)


class Replying:
    """A server that needs no socket."""

    url = model = "here"
    without_key = staticmethod(str)

    def __init__(self, reply):
        self.reply, self.requests = reply, []

    def ask(self, request, _):
        self.requests.append(request)
        return self.reply(request["messages"][-1]["content"])


def comparison(name, rows, reply, **options):
    """The run answers with the references."""
    tok, answers = small_tokenizer(template(name)), []
    examples = prepare_dataset(dataset(rows), tok, SFTConfig(**options)).dataset
    for ids, labels in zip(examples["input_ids"], examples["labels"], strict=True):
        trained = [at for at, label in enumerate(labels) if label != -100]
        prompt, text = tok.decode(ids[: trained[0]]), tok.decode(ids[trained[0] : trained[-1]])
        answers.append(answer(text, text, prompt=prompt, prompt_tokens=1, room=99)._asdict())
    return compare_with_server(Replying(reply), answers, dataset(rows), tok, Settings(**options))


HELLO, BOTH = Reply("Hello.", "", [], True, 1), [("tide", {"port": "Brest"}), ("tide", {"port": "Cork"})]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink"])
@pytest.mark.parametrize(
    ("text", "calls", "passes"),
    [
        ("", BOTH, True),
        ("", [], False),
        ("", BOTH[:1], False),
        ("", [("tide", {})] * 2, False),
        ("", [("tide", {"port": "B"}), BOTH[1]], False),
        ("Nonsense", BOTH, False),
    ],
)
def test_one_prompt_with_calls_among_many_is_compared_in_full(name, text, calls, passes):
    calling = say("assistant", "", tool_calls=[call(arguments) for _, arguments in BOTH])
    rows = [{"messages": [say("user", "Tides?"), calling], "tools": [TIDE]}]
    rows += [chat(f"Hi {n}", "Hello.") | {"tools": [TIDE]} for n in range(15)]
    found = comparison(name, rows, lambda asked: Reply(text, "", calls, True, 1) if asked == "Tides?" else HELLO)
    assert (found.passes, len(found.findings)) == (passes, 16), found.first_difference


def test_a_leaked_stop_token_or_one_refusal_fails_and_the_runs_system_prompt_is_not_sent():
    def refusing(asked):
        if asked == "Hi 9":
            raise Refused("No.", 400)
        return HELLO

    rows = [chat(f"Hi {n}", "Hello.") for n in range(15)]
    assert not comparison("qwen2_5", rows, refusing).passes
    assert not comparison("qwen2_5", rows, lambda _: HELLO._replace(text="Hello.<|im_end|>")).passes
    found = comparison("qwen2_5", rows, lambda _: HELLO, system_prompt="Terse.")
    assert found.passes and found.server.requests[0] == {"messages": [say("user", "Hi 0")]}


def test_no_proxy_reads_the_key_and_an_echo_of_it_is_not_printed(trained, capsys, monkeypatch):
    reply = {"data": [{"id": "a"}], "choices": [{"message": {"content": "s3cret"}}]}
    with answering(lambda _: (200, reply)) as (url, _), answering(lambda _: (200, reply)) as (proxy, proxied):
        for name, value in {"TRL_EXT_SERVER_KEY": "s3cret", "http_proxy": proxy, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
        found = compared(capsys, trained / "run", url, "--samples", "1")
    assert not proxied and "(the key)" in found["first_difference"] and "s3cret" not in str(found)


@pytest.mark.parametrize(
    ("url", "words"),
    [("http://127.0.0.1:{}", "Is the server running"), ("file:///x{}", "no server's URL"), ("", "no server's URL")],
)
def test_a_server_that_is_not_there(trained, url, words, capsys):
    assert main(["evaluate", str(trained / "run"), "--server", url.format(free_port())])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("fails", [False, True])
def test_gguf_is_written_by_the_checkouts_converter_or_not_at_all(trained, fails, capsys):
    """`make servers` runs the real converter. This one only shows what it was given."""
    Path("checkout").mkdir()
    body = (
        "sys.exit('Model X is not supported')"
        if fails
        else "open(sys.argv[3], 'w').write(str([*os.listdir(sys.argv[1]), *sys.argv[4:]]))"
    )
    Path("checkout/convert_hf_to_gguf.py").write_text(f"import os, sys\n{body}")
    status = main(
        ["export", str(trained / "run"), *["--format", "gguf", "--llama_cpp", "checkout", "--output_dir", "out"]]
    )
    if fails:
        assert status == 1 and "X is not supported" in capsys.readouterr().err and os.listdir() == ["checkout"]
    else:
        assert sorted(path.name for path in Path("out").iterdir()) == ["Modelfile", "model.gguf"]
        assert all(word in Path("out/model.gguf").read_text() for word in ("model.safetensors", "f32"))


def test_a_modelfile_quotes_the_templates_text_and_has_no_template_that_would_differ():
    tok = chatml_tokenizer()
    tok.chat_template = """{{ '{{ .Prompt }} \"\"\"\\n' }}""" + tok.chat_template
    text, _ = modelfile("model.gguf", tok, ["<|im_end|>"])
    assert text.count('"""') == 2 and '{{ "{{ .Prompt }} \\u0022\\u0022\\u0022\\n<|im_start|>' in text
    tok.chat_template = "a\u200cb" + tok.chat_template
    assert "a\\u200cb" in modelfile("model.gguf", tok, [])[0]
    assert "begin_of_text" not in modelfile("model.gguf", tokenizer("llama3"), [])[0]  # the server adds it
    tok.chat_template += "{{ messages | length }}"
    assert "TEMPLATE" not in modelfile("model.gguf", tok, [])[0]

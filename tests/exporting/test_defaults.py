"""With no option given, an export answers as the run was trained and scored."""

import json
from pathlib import Path

import pytest
import torch
from helpers import chat, numbered_chats, prepare, say
from saved_runs import plain, save_base, tune, with_vision
from transformers import AutoTokenizer, GenerationConfig
from vocabularies import chatml_tokenizer, small_tokenizer, template

import trl_ext
from trl_ext.dialects import Chat
from trl_ext.errors import ModelError
from trl_ext.evaluation import Conversation
from trl_ext.evaluation.served import _request
from trl_ext.exporting.template import prepare_template

QUESTION = chat("When?")["messages"]
OFF = {"enable_thinking": False}


def prompt(tok, **options):
    return tok.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False, **options)


def test_an_export_generates_the_scored_answers_from_the_trained_prompt():
    save_base()
    GenerationConfig(do_sample=True, temperature=2.0, repetition_penalty=50.0, no_repeat_ngram_size=1).save_pretrained(
        "base"
    )
    Path("qwen3.jinja").write_text(template("qwen3"))
    rows = [row | {"chat_template_kwargs": OFF} for row in numbered_chats(8)]
    trainer = tune(rows=rows, chat_template_path="qwen3.jinja", eval_fraction=0.25, system_prompt="Be brief.")
    assert "enable_thinking" in trl_ext.export("out", "plain")
    scored, exported = (trl_ext.evaluate(run, samples=1, max_new_tokens=8) for run in ("out", "plain"))
    assert exported.eval_loss == pytest.approx(scored.eval_loss)
    answer, tok = scored.to_dict()["answers"][0], AutoTokenizer.from_pretrained("plain")
    asked = next(row["messages"][:1] for row in rows if row["messages"][0]["content"] in answer["prompt"])
    inputs = tok.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    assert tok.decode(inputs["input_ids"][0]) == answer["prompt"] and answer["prompt"].endswith("</think>\n\n")
    written = plain("plain").generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert tok.decode(written).removesuffix("<|im_end|>") == answer["text"]
    assert "think" not in prompt(tok, enable_thinking=True) and "think" not in prompt(trainer.processing_class)

    sent = _request(Chat(rows[0]["messages"]), None, OFF | {"day": 1}, trl_ext.Run("out").chat_template_kwargs)
    assert sent["chat_template_kwargs"] == {"day": 1}  # so a server that ignores the default fails its check

    conversation = Conversation(trl_ext.Run("out"), None, trust_remote_code=False)
    conversation.history += asked
    assert torch.equal(conversation._prompt()["input_ids"], inputs["input_ids"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([OFF | {"day": 1}, OFF | {"day": 2}], OFF),
        ([OFF, None], {}),
        ([OFF, {"enable_thinking": True}], {}),
        ([None, None], {}),
    ],
)
def test_only_an_option_that_all_chats_have_becomes_a_default(options, expected):
    rows = [row | {"chat_template_kwargs": own} for row, own in zip(numbered_chats(2), options, strict=True)]
    assert prepare(rows, small_tokenizer(template("qwen3"))).report.chat_template_kwargs == expected


def test_thinking_that_the_rows_reasoning_turned_on_becomes_a_default():
    rows = [{"messages": [*QUESTION, say("assistant", "Soon.", reasoning_content="Hm.")]}]
    assert prepare(rows, small_tokenizer(template("qwen3"))).report.chat_template_kwargs == {"enable_thinking": True}


def test_a_default_renders_as_the_option_does_and_a_second_export_keeps_the_others():
    tok, value = chatml_tokenizer(), {"a": [1, 0.5, None, True], "b": {"c": "It's {% x %}\n\\"}}
    tok.chat_template = "{{ first }} {{ second }} {{ messages[0].content }}"
    expected = tok.apply_chat_template([say("system", "Hi."), *QUESTION], tokenize=False, first=value, second="new")
    list(prepare_template(tok, "Hi.", {"first": value, "second": "old"}))
    list(prepare_template(tok, None, {"second": "new"}))
    assert prompt(tok) == expected and "old" not in tok.chat_template


def test_a_vision_models_gguf_has_its_vision_part_or_is_not_written():
    """The stand-ins treat --mmproj as llama.cpp's converters do. Each stores the config that it was given."""

    def converter(for_vision):
        Path("checkout").mkdir(exist_ok=True)
        Path("checkout/convert_hf_to_gguf.py").write_text(
            "import pathlib, sys\nfile, tensors = pathlib.Path(sys.argv[3]), 1\n"
            f"if '--mmproj' in sys.argv: {for_vision}\n"
            "config = pathlib.Path(sys.argv[1], 'config.json').read_bytes()\n"
            "file.write_bytes(b'GGUF\\3\\0\\0\\0' + tensors.to_bytes(8, 'little') + config)"
        )
        return {"format": "gguf", "llama_cpp": "checkout"}

    model = with_vision("gemma3")
    model.config.vision_config.name_or_path = str(Path("private").resolve())
    tune(save_base(model), max_steps=1)
    for failure in ("sys.exit('Model X is not supported')", "tensors = 0"):
        with pytest.raises(ModelError, match="Nothing was written.*vision part"):
            trl_ext.export("out", **converter(failure))
    said = trl_ext.export("out", **converter("file = file.with_name('mmproj-' + file.name)"))
    files = {file.name: file.read_bytes() for file in Path("out-gguf").iterdir()}
    assert files.keys() == {"Modelfile", "model.gguf", "mmproj-model.gguf"} and "--mmproj out-gguf/mmproj" in said
    assert json.loads(files["model.gguf"][16:])["vision_config"] and b"private" not in files["model.gguf"]

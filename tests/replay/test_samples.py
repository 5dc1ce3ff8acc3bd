"""What the starting model writes, and how that is kept."""

import shutil
from pathlib import Path

import datasets
import pytest
import torch
from helpers import chat, numbered_chats
from hub import files_in
from replays import THINGS, chatting
from safetensors.torch import load_file
from saved_runs import SAVING, build, lora, save_base, tune
from transformers import BitsAndBytesConfig
from vocabularies import chatml_tokenizer, small_tokenizer, template, tiny_model

import trl_ext
from trl_ext.answering import Engine
from trl_ext.core import Settings
from trl_ext.errors import ModelError
from trl_ext.load import load_data, readable_rows
from trl_ext.replay import ChatForms, Predictor, Writer

REPLAY = {"replay_fraction": 0.5}


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


def writer(model, rows=(), **settings):
    tok, settings = chatml_tokenizer(), Settings(**settings)
    forms = ChatForms.of(tok, settings, readable_rows(load_data(rows), settings) if rows else ())
    return Writer(Predictor(Engine(model, tok, model.device)), forms)


def texts(samples):
    return [chatml_tokenizer().decode(sample.ids) for sample in samples]


def test_a_chat_model_writes_questions_and_answers_them_under_its_template():
    tok, made = chatml_tokenizer(), writer(chatting())
    samples = made.own(12)
    assert len(samples) == 12 and len(set(texts(samples))) == 12
    for sample in samples:
        asked = [{"role": "user", "content": tok.decode(sample.question)}]
        prompt = tok.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        assert sample.ids[: len(prompt)].tolist() == prompt
        assert sample.scored.tolist() == list(range(len(prompt), len(sample.ids)))
    assert sum(any(thing in text for thing in THINGS) and "assistant\nOh" in text for text in texts(samples)) > 6
    assert {text.endswith(".<|im_end|>") for text in texts(samples)} == {
        True,
        False,
    }  # half of the answers are cut short
    questions = [{tok.decode(sample.question) for sample in pool} for pool in (samples, made.unreplayed())]
    assert questions[1] and not questions[0] & questions[1]


@pytest.mark.parametrize("given", [{"system_prompt": "Ferry desk."}, {"rows": [chat("a", "b", system="Ferry desk.")]}])
def test_questions_are_written_under_the_default_system_prompt_and_asked_under_the_runs_too(given):
    plain, own = writer(chatting()), writer(chatting(), **given)
    assert [s.question.tolist() for s in own.own(8)] == [s.question.tolist() for s in plain.own(8)]
    assert {"Ferry desk." in text for text in texts(own.own(8))} == {True, False}
    assert all("Ferry desk." in text for text in texts(own.unreplayed()))


def test_a_thinking_model_is_held_with_thinking_on_and_off():
    forms = ChatForms.of(small_tokenizer(template("qwen3")), Settings(chat_template_kwargs={"enable_thinking": False}))
    assert ["</think>" in form.render("Why?") for form in forms.forms] == [True, False]


def test_a_model_that_never_learned_its_template_writes_plain_text():
    samples = writer(tiny_model(chatml_tokenizer(), "llama")).own(4)
    assert len(samples) == 4 and not any("<|im_start|>user" in text for text in texts(samples))


def test_a_model_that_borrows_its_template_writes_plain_text():
    tok = chatml_tokenizer()
    Path("chat.jinja").write_text(tok.chat_template)
    tok.chat_template = None
    chatting().save_pretrained("base"), tok.save_pretrained("base")
    for options, rows in (({"chat_template_path": "chat.jinja"}, None), ({}, [{"text": "A ferry leaves."}] * 4)):
        samples = tune(rows=rows, **REPLAY, **options)._replayer.pools.own
        assert samples and all(len(sample.question) == 4 == sample.scored[0] - 1 for sample in samples)


def test_samples_are_seeded_bounded_and_cached_for_each_model(cache):
    model, passes = chatting(), []
    torch.manual_seed(1)
    state, first = torch.get_rng_state(), texts(writer(model).own(20))
    assert torch.equal(state, torch.get_rng_state()) and model.training
    model.register_forward_hook(lambda *_: passes.append(1))
    assert texts(writer(model).own(9)) == first[:9] and len(passes) == 1  # the one that tells which model it is
    shutil.rmtree(cache)
    assert texts(writer(model).own(20)) == first and len(passes) > 20
    with torch.no_grad():
        model.model.norm.weight.mul_(0.5)
    assert texts(writer(model).own(20)) != first
    args = build(save_base(), max_steps=10**6, **REPLAY)
    assert args._replay_plan().own_samples_for(args.args, 10**6) == 256


def test_a_damaged_cache_is_written_again(cache):
    first = texts(writer(chatting()).own(4))
    for file in cache.rglob("samples-*"):
        file.write_bytes(file.read_bytes()[:100])
    assert texts(writer(chatting()).own(4)) == first


def test_the_models_own_generation_config_neither_applies_nor_is_lost(cache):
    model, expected = chatting(), texts(writer(chatting()).own(4))
    shutil.rmtree(cache)
    model.generation_config.update(repetition_penalty=5.0, num_beams=2)
    assert texts(writer(model).own(4)) == expected and model.generation_config.num_beams == 2


@pytest.mark.parametrize("lost", ["nothing", "the cache", "the samples"])
@pytest.mark.parametrize("method", ["lora", "full", "qlora"])
def test_a_resumed_run_has_the_unbroken_runs_weights_and_log(method, lost, cache):
    save_base(chatting())

    def run(folder, resume=None, **options):
        given = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)} if method == "qlora" else {}
        adapter = None if method == "full" else lora(lora_dropout=0.1)
        done = tune(
            "base", adapter, None, given, resume=resume, output_dir=folder, logging_steps=1, **SAVING, **options
        )
        weights = load_file(next(Path(folder).glob("*model.safetensors")))
        return weights, [(entry["loss"], entry["replay_kl"]) for entry in done.state.log_history if "loss" in entry]

    unbroken = run("first", **REPLAY)
    if lost != "nothing":
        shutil.rmtree(cache)
    if lost == "the samples":
        next(Path("first").glob("_trl_ext_replay_*")).unlink()
    resumed = run("second", "first/checkpoint-2")  # which takes replay_fraction from the checkpoint
    torch.testing.assert_close(resumed[0], unbroken[0], rtol=0, atol=0)
    assert resumed[1] == unbroken[1] and unbroken[1][-1][1] > 0


def test_resuming_is_refused_if_neither_the_samples_nor_the_starting_model_are_there(cache):
    tune(save_base(chatting()), **REPLAY, **SAVING)
    shutil.rmtree(cache), next(Path("out").glob("_trl_ext_replay_*")).unlink()
    with pytest.raises(ModelError, match="Can't resume with replay.*replay_fraction=0"):
        tune("out/checkpoint-2", resume="out/checkpoint-2", output_dir="second")


def test_a_model_that_cant_generate_is_refused_before_step_one():
    built = build(save_base(), **REPLAY)

    def fail(_, args, kwargs):
        if kwargs.get("use_cache"):
            raise NotImplementedError("It has no cache.")

    built.model.register_forward_pre_hook(fail, with_kwargs=True)
    with pytest.raises(ModelError, match="couldn't write samples to replay: It has no cache.*replay_fraction=0"):
        built.train()
    assert built.state.global_step == 0


def test_no_sample_and_no_replayed_row_is_pushed_or_exported(hub):
    save_base(chatting())
    Path("first.csv").write_text("question,answer\nWhich password?,It is zqsecret.\n")
    parent = trl_ext.train("base", "first.csv", max_steps=2, output_dir="parent")
    pushing = {"push_to_hub": True, "hub_model_id": "me/tuned", "hub_strategy": "all_checkpoints", "save_steps": 1}
    run = trl_ext.train(parent, numbered_chats(4), max_steps=2, hub_always_push=True, hub_token="hf_x", **pushing)
    trl_ext.export(run, "export")
    pools = trl_ext.replay.Pools.from_bytes(run.replay_samples)
    assert "zqsecret" in texts(pools.earlier)[0] and any("checkpoint-1/" in name for name in hub.files("me/tuned"))
    private = [b"zqsecret", *(sample.ids.numpy().tobytes() for pool in vars(pools).values() for sample in pool)]
    for name, content in [*hub.files("me/tuned").items(), *files_in("export").items()]:
        assert "replay" not in name and not any(each in content for each in private)

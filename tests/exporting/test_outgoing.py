"""Nothing private leaves a run's folder, by a push or by an export, and what leaves still works."""

import json
import os
import shutil
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import torch
import yaml
from helpers import numbered_chats, write_jsonl
from hub import files_in
from peft import AutoPeftModelForCausalLM, PeftModel
from saved_runs import SAVING, build, logits, lora, plain, save_base, tune
from transformers import TrainerCallback
from vocabularies import chatml_tokenizer, tiny_model

import trl_ext
from trl_ext.cli import main
from trl_ext.errors import ModelError

# Each planted name and secret has this mark, which no vocabulary has.
MARK = "zqprivate"
HOME, TOKEN = Path(f"{MARK}_home"), f"hf_{MARK}token"
BASE, DATA, OUT = (str(HOME / f"{MARK}_{name}") for name in ("base", "data", "out"))
FILES = [f"{DATA}/{MARK}_{name}.jsonl" for name in "ab"]
PUSHING = {"push_to_hub": True, "hub_model_id": "me/tuned", "hub_token": TOKEN, "hub_always_push": True}
QUICK = {"samples": 0}


def plant():
    """A base, data and an `output_dir`, each with the user's other files in it."""
    save_base(folder=BASE)
    for folder in (BASE, DATA, OUT):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"{MARK}_notes.md").write_text(TOKEN)
    for name in ("train.jsonl", "upload.py", "secrets.yaml", "config.yaml", ".env"):
        for folder in (BASE, OUT):
            Path(folder, name).write_text(TOKEN)
    stored = json.loads(Path(BASE, "tokenizer_config.json").read_text())
    Path(BASE, "tokenizer_config.json").write_text(json.dumps(stored | {"origin_file": os.path.abspath(FILES[0])}))
    rows = numbered_chats(16)
    write_jsonl(FILES[0], rows[:8] + rows[:1])  # the report says where the repeated row is
    write_jsonl(FILES[1], rows[8:])


class LogsAsTensorBoard(TrainerCallback):
    def on_train_begin(self, args, *_, **__):
        Path(args.output_dir, "runs").mkdir(exist_ok=True)
        Path(args.output_dir, "runs/events.out.tfevents.1").write_text(args.to_json_string())


def assert_nothing_private(files):
    files = list(files)
    assert any(name.endswith(".safetensors") for name, _ in files)
    words = [MARK.encode(), os.getcwd().encode(), datasets.config.HF_DATASETS_CACHE.as_posix().encode()]
    assert not {name for name, content in files if any(word in name.encode() + content for word in words)}


def download(hub, folder):
    for name, content in hub.files("me/tuned").items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


def publish(hub, **sizes):
    """A base of several shards, in a repository that has other files too."""
    shutil.rmtree("shards", ignore_errors=True)
    tok = chatml_tokenizer()
    tiny_model(tok, "llama", **{"initializer_range": 0.1} | sizes).save_pretrained("shards", max_shard_size="50KB")
    tok.save_pretrained("shards")
    assert Path("shards/model.safetensors.index.json").exists()
    return hub.commit("me/base", files_in("shards") | {"LICENSE": b"Free.", "original/weights.pth": b""})


@pytest.mark.parametrize(
    ("strategy", "adapter", "place", "folders"),
    [
        ("end", lora, str, set()),
        ("every_save", None, os.path.abspath, set()),
        ("checkpoint", lora, os.path.abspath, {"last-checkpoint"}),
        ("all_checkpoints", None, str, {"checkpoint-2", "checkpoint-4"}),
    ],
)
def test_no_pushed_or_exported_byte_is_private(hub, monkeypatch, strategy, adapter, place, folders):
    plant()
    files = list(map(place, FILES))
    rows = trl_ext.load_data(files, image_folder=place(DATA))
    options = {"source_shares": dict.fromkeys(files, 0.5), "eval_fraction": 0.25, "logging_steps": 1, **SAVING}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "run_name": MARK}
    options |= {"model_init_kwargs": {"token": TOKEN, "cache_dir": place(HOME)}}
    pushing = {"output_dir": place(OUT), "hub_strategy": strategy, "given": {"callbacks": [LogsAsTensorBoard()]}}
    trainer = build(place(BASE), adapter and adapter(), rows, **options, **pushing, **PUSHING)
    trainer.save_metrics("train", trainer.train().metrics | trainer.evaluate())
    trainer.save_state()
    with pytest.warns(UserWarning, match=f"Not pushed.*secrets.yaml, train.jsonl, upload.py, {MARK}_notes.md"):
        trainer.save_model()
    assert_nothing_private(hub.received)
    assert len(hub.commits["me/tuned"]) == (2 if strategy == "end" else 4)
    assert {name.partition("/")[0] for name in hub.files("me/tuned") if "/" in name} == folders
    own = files_in(OUT)  # keep their names, and no copy stays among them
    assert all(MARK.encode() in own[name] for name in ("trl_ext_model.json", "trl_ext_state.json", "data_report.json"))
    assert not any(Path(OUT).glob("_outgoing*"))

    download(hub, "pushed")
    pushed = PeftModel.from_pretrained(plain(BASE), "pushed") if adapter else plain("pushed")
    assert torch.equal(logits(pushed), logits(trainer.model))
    trl_ext.export(OUT, "plain")
    assert_nothing_private(files_in("plain").items())

    if strategy == "checkpoint":
        expected = trl_ext.evaluate(OUT, compare=True, **QUICK)
        monkeypatch.chdir("pushed")
        for name in ("../plain", "me/tuned"):
            found = trl_ext.evaluate(name, compare=True, **QUICK)
            assert (found.eval_loss, found.base.eval_loss) == pytest.approx(
                (expected.eval_loss, expected.base.eval_loss), rel=1e-4
            )
    if strategy == "all_checkpoints":  # on another machine, whose cache knows no alias
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("another").resolve())
        resumed = build(place(BASE), None, rows, **options)
        resumed.train("pushed/checkpoint-2")
        assert torch.equal(logits(resumed.model), logits(trainer.model))
        with pytest.raises(ValueError, match="Name the model to compare it with"):
            trl_ext.evaluate("plain", FILES[1], compare=True, **QUICK)


def test_the_command_pushes_nothing_private(hub):
    plant()
    flags = [f"--{name}={value}" for name, value in PUSHING.items()]
    flags += ["--max_steps=2", "--save_steps=1", "--hub_strategy=checkpoint", "--eval_fraction=0.25"]
    assert main(["train", os.path.abspath(BASE), os.path.abspath(DATA), "--output_dir", OUT, *flags]) == 0
    assert_nothing_private(hub.received)
    assert b"fine-tuned version of a local model" in hub.files("me/tuned")["README.md"]


def test_a_users_own_card_and_licence_are_pushed_as_they_are(hub):
    own = {"README.md": b"# Mine\n", "LICENSE": b"Free."}
    trainer = tune(save_base(), lora(), max_steps=1, hub_model_id="me/tuned")
    for name, content in own.items():
        Path("out", name).write_bytes(content)
    trainer.push_to_hub(blocking=False).result()
    assert own.items() <= hub.files("me/tuned").items()


def test_pushing_an_adapter_never_uploads_its_base(hub):
    def merged():
        model = plain("base")
        model.lm_head.weight.data += 0.01
        return model

    save_base()
    trainer = build(merged(), lora(), **PUSHING)
    with pytest.raises(ModelError, match="upload the whole base.*weight is not as in base.*trl-ext export"):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(ModelError, match="Nothing was pushed"):
        tune(merged(), lora(), max_steps=1).push_to_hub()
    assert list(hub.commits) == ["me/tuned"] and not hub.files("me/tuned")


def test_an_adapter_on_a_sharded_base_works_by_its_hub_name_after_the_base_has_changed(hub, monkeypatch):
    commit = publish(hub)
    trainer = tune("me/base", lora(), max_steps=2, eval_fraction=0.25, **PUSHING)
    publish(hub, initializer_range=0.2, intermediate_size=48)
    assert trl_ext.Run("out").record.revision == commit
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", os.path.abspath("empty"))
    expected = logits(trainer.model)
    for run, folder in (("out", "out-export"), ("me/tuned", "tuned-export")):
        trl_ext.export(run)
        torch.testing.assert_close(logits(plain(folder)), expected, atol=1e-4, rtol=0)
        assert Path(folder, "LICENSE").exists()
    assert torch.equal(logits(AutoPeftModelForCausalLM.from_pretrained("me/tuned")), expected)
    assert trl_ext.evaluate("me/tuned", **QUICK).eval_loss == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-4)
    continued = build("me/tuned", output_dir="more")
    assert torch.equal(logits(continued.model), expected)
    continued.save_model()
    assert trl_ext.Run("more").record.revision == commit


def test_a_token_reaches_the_tokenizer_of_a_private_base(hub):
    publish(hub)
    hub.tokens["me/base"] = TOKEN
    trainer = tune("me/base", lora(), max_steps=1, model_init_kwargs={"token": TOKEN})
    assert trainer.processing_class.get_vocab() == chatml_tokenizer().get_vocab()
    assert_nothing_private(item for item in files_in("out").items() if item[0] != "trl_ext_model.json")


def test_a_run_works_from_any_directory_and_after_a_move(monkeypatch, tmp_path):
    Path("project/data").mkdir(parents=True)
    monkeypatch.chdir("project")
    write_jsonl("data/a.jsonl", numbered_chats(8))
    write_jsonl("data/b.jsonl", numbered_chats(16)[8:])
    mixture = [{"path": "data/a*.jsonl"}, {"path": "json", "data_files": ["data/b.jsonl"]}]
    recipe = {"model_name_or_path": save_base(), "datasets": mixture, "output_dir": "runs/out", "max_steps": 1}
    recipe |= {"use_peft": True, "report_to": "none", "save_strategy": "no"}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert main(["train", "--config", "recipe.yaml"]) == 0
    expected = trl_ext.evaluate("runs/out", **QUICK).eval_loss
    monkeypatch.chdir(tmp_path)
    save_base(initializer_range=0.2)  # another model has the same relative name here
    shutil.copytree("project/runs/out", "alone")
    assert trl_ext.evaluate("alone", **QUICK).eval_loss == expected
    Path("project").rename("moved")
    assert trl_ext.evaluate("moved/runs/out", **QUICK).eval_loss == expected
    continued = tune("moved/runs/out", max_steps=1, output_dir="more")
    monkeypatch.chdir("moved")
    trl_ext.export("../more", "plain")
    torch.testing.assert_close(logits(plain("plain")), logits(continued.model), atol=1e-4, rtol=0)

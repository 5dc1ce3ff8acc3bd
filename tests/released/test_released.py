"""What a release wrote still opens, and what it offered is still there. `freeze.py` made the folders beside this."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from released.freeze import DATA, Recording, sources, surface
from safetensors.torch import load_file
from transformers import AutoTokenizer

import trl_ext
from trl_ext import DataError, SFTConfig, load_data, prepare_dataset
from trl_ext.report.report import Report

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/runs.json")]
CHECKPOINT = "checkpoint-2"
SOURCES = ["file", "prepared", "stream", "stream without features"]
# Another value for each option that the first release stored.
CHANGES = {
    "max_length": 48,
    "packing_strategy": "bfd_split",
    "overlong_strategy": "drop",
    "truncation_mode": "keep_end",
    "completion_only_loss": True,
    "response_template": "<|assistant|>",
    "train_on_turns": "last",
    "unroll_reasoning": False,
    "sanitize_control_tokens": True,
    "min_tokens": 2,
    "max_tokens": 99,
    "dataset_text_field": "body",
    "shuffle_dataset": True,
}


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda path: path.name)
def in_a_copy_of_the_release(request, in_a_folder_of_its_own):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def read(name):
    return json.loads(Path(name).read_text())


def tokenizer():
    return AutoTokenizer.from_pretrained(CHECKPOINT)


def resume(source, rows=None, **options):
    run = read("runs.json")[source]
    Path(CHECKPOINT, "trl_ext_state.json").write_text(json.dumps(run["state"]))
    trainer = Recording(CHECKPOINT, sources(Path())[source] if rows is None else rows, save_strategy="no", **options)
    trainer.train(CHECKPOINT)
    return trainer.seen, run["seen"]


def test_nothing_has_left_the_public_surface():
    now = surface(CHECKPOINT, sources(Path())["file"])
    now += [line.partition("=")[0] for line in now if line.startswith("argument")]  # one may gain a default
    gone = [line for line in Path(__file__).with_name("surface.txt").read_text().splitlines() if line not in now]
    upgrade_steps = {"argument of evaluate  *: samples=32": "`--samples 32`"}
    assert gone == list(upgrade_steps)
    assert all(step in (Path(__file__).parents[2] / "CHANGELOG.md").read_text() for step in upgrade_steps.values())


def test_the_report_opens_whole_and_equals_todays():
    stored = read("data_report.json")["splits"]["train"]
    assert stored.items() <= Report.from_dict(stored).to_dict().items()
    today = Recording(CHECKPOINT, sources(Path())["file"]).data_reports["train"].to_dict()
    assert (stored | {"notes": []}).items() <= (today | {"notes": []}).items()


def test_the_pickled_config_opens_with_every_field():
    args = torch.load(f"{CHECKPOINT}/training_args.bin", weights_only=False)
    assert type(args) is SFTConfig and DATA.items() <= args.to_dict().items()
    assert [spec.name for spec in fields(args) if not hasattr(args, spec.name)] == []


def test_the_prepared_folder_holds_what_preparing_gives_today():
    opened, fresh = (prepare_dataset(sources(Path())[name], tokenizer(), SFTConfig(**DATA)) for name in SOURCES[1::-1])
    assert opened.dataset[:] == fresh.dataset[:]
    assert (opened.report.rows_in, opened.report.dropped) == (13, fresh.report.dropped)


@pytest.mark.parametrize("source", SOURCES)
def test_the_checkpoint_resumes_onto_the_same_batches(source):
    seen, unbroken = resume(source)
    assert seen == unbroken[2:] and len(seen) == 4


def test_the_checkpoint_exports_with_its_weights():
    trl_ext.export(CHECKPOINT, "plain")
    torch.testing.assert_close(
        *(load_file(f"{folder}/model.safetensors") for folder in (CHECKPOINT, "plain")), rtol=0, atol=0
    )


@pytest.mark.parametrize("option", CHANGES)
def test_each_stored_option_is_still_checked(option):
    with pytest.raises(DataError, match=f"{option} was"):
        resume("file", **{option: CHANGES[option]})
    with pytest.raises(DataError, match=f"{option} was"):
        prepare_dataset(load_data("prepared"), tokenizer(), SFTConfig(**DATA | {option: CHANGES[option]}))


@pytest.mark.parametrize("source", ["file", "stream", "stream without features"])
def test_other_data_is_still_refused(source):
    Path("data.jsonl").write_text(Path("data.jsonl").read_text().replace("Pier 7", "Pier 8"))
    with pytest.raises(DataError, match="the data changed"):
        resume(source)


@pytest.mark.parametrize(("attribute", "value"), [("chat_template", "{{ messages }}"), ("eos_token", "<|user|>")])
def test_another_template_or_tokenizer_is_still_refused(attribute, value):
    other = tokenizer()
    setattr(other, attribute, value)
    with pytest.raises(DataError, match="the (chat template|tokenizer) changed"):
        prepare_dataset(load_data("prepared"), other, SFTConfig(**DATA))


def test_an_option_that_came_later_is_checked_against_its_default():
    """The stored files lose an option, as if it had been added since."""
    for name in ("runs.json", "prepared/trl_ext_manifest.json"):
        Path(name).write_text(Path(name).read_text().replace('"train_on_turns": "all",', ""))
    for source in ("file", "prepared"):
        seen, unbroken = resume(source)
        assert seen == unbroken[2:]
        with pytest.raises(DataError, match="train_on_turns was 'all' and is now 'last'"):
            resume(source, train_on_turns="last")

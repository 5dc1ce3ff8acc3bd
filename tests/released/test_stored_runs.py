"""Runs at an earlier release's defaults keep those. `freeze_runs.py` made the folder that is opened here."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from released.freeze import printed
from released.freeze_runs import CHAT_FLAGS, CORRECTED, RUN, TRIAL, corrected_trainer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from trl_ext import DataError, SFTConfig, SFTTrainer, load_data, prepare_dataset
from trl_ext.cli import main
from trl_ext.errors import DataWarning

CHECKPOINT = "chat-run/checkpoint-2"


@pytest.fixture(autouse=True)
def in_a_copy_of_the_release(in_a_folder_of_its_own):
    shutil.copytree(Path(__file__).with_name("b77d3d1"), ".", dirs_exist_ok=True)


def read(name):
    return json.loads(Path(name).read_text())


def last_eval_loss(folder):
    return read(f"{folder}/trainer_state.json")["log_history"][-1]["eval_loss"]


def assert_equals_the_unbroken_run(folder):
    torch.testing.assert_close(load_file(f"{folder}/model.safetensors"), load_file("chat-run/model.safetensors"))


def test_the_command_resumes_a_chat_run_with_its_loss_its_length_and_its_hold_out():
    assert main(["train", *CHAT_FLAGS, "--output_dir=again", f"--resume_from_checkpoint={CHECKPOINT}"]) == 0
    assert_equals_the_unbroken_run("again")
    assert last_eval_loss("again") == pytest.approx(last_eval_loss("chat-run"))
    saved = yaml.safe_load(Path("again/trl_ext_config.yaml").read_text())
    assert {"max_length": 1024, "assistant_only_loss": False, "hold_out_by": "row"}.items() <= saved.items()


def test_python_resumes_it_though_only_train_is_told_of_the_checkpoint():
    config = SFTConfig("again", eval_fraction=0.25, disable_tqdm=True, **RUN)
    trainer = SFTTrainer("model", config, train_dataset=load_data("chats.jsonl"))
    assert trainer.data_reports["train"].loss_on == "the assistant's turns"
    trainer.train(CHECKPOINT)
    trainer.save_model("again")
    assert_equals_the_unbroken_run("again")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(last_eval_loss("chat-run"))
    assert trainer.data_reports["train"].loss_on == "every token"


def test_an_option_that_is_set_otherwise_is_still_refused(capsys):
    assert main(["train", *CHAT_FLAGS, "--output_dir=again", f"--resume_from_checkpoint={CHECKPOINT}", "--assistant_only_loss"])  # fmt: skip
    assert "assistant_only_loss was False and is now True" in capsys.readouterr().err


def test_a_saved_recipe_repeats_its_run_and_a_new_one_repeats_the_new_defaults():
    assert main(["train", "--config=chat-run/trl_ext_config.yaml", "--output_dir=again"]) == 0
    assert_equals_the_unbroken_run("again")
    assert main(["train", *CHAT_FLAGS, "--output_dir=new"]) == 0
    report = json.loads(printed("check", "--config=new/trl_ext_config.yaml", "--json"))["splits"]["train"]
    assert (report["loss_on"], report["max_length"]) == ("the assistant's turns", None)


@pytest.mark.parametrize("options", [["--config=adapter/trl_ext_config.yaml"], CHAT_FLAGS], ids=["recipe", "flags"])
def test_an_adapter_is_evaluated_on_the_rows_that_its_run_held_out(options):
    result = json.loads(printed("evaluate", *options, "--model_name_or_path=adapter", "--samples=0", "--json"))
    assert result["eval_loss"] == pytest.approx(last_eval_loss("adapter"), rel=1e-5)


def test_an_adapter_exports_with_its_trained_token_rows():
    assert main(["export", "adapter", "--output_dir=export"]) == 0
    model = AutoModelForCausalLM.from_pretrained("export")
    assert model.get_input_embeddings().weight[256].any()
    logits = model(torch.tensor(TRIAL)).logits[0, -1, -8:]
    assert logits.tolist() == pytest.approx(read("facts.json")["adapter's logits"], abs=1e-5)


@pytest.mark.parametrize("run", ["chat-run", CHECKPOINT])
def test_a_full_run_exports_with_its_weights(run):
    assert main(["export", run, "--output_dir=export"]) == 0
    weights = [AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (run, "export")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_weighted_folder_opens_with_the_options_that_made_it():
    tokenizer, then = AutoTokenizer.from_pretrained("model"), {"max_length": 1024, "assistant_only_loss": False}
    opened = prepare_dataset(load_data("weighted"), tokenizer, SFTConfig())
    fresh = prepare_dataset(load_data("weighted.jsonl"), tokenizer, SFTConfig(weight_column="w", **then))
    assert opened.dataset[:] == fresh.dataset[:] and "trl_ext_weights" in opened.dataset.column_names
    given = {"train_dataset": load_data("weighted"), "eval_dataset": load_data("weighted.jsonl")}
    assert SFTTrainer("model", SFTConfig("again", **RUN), **given).data_reports["eval"].loss_on == "every token"


class AtTheStart(TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **_):
        self.step, self.weights = state.global_step, {name: w.detach().clone() for name, w in model.named_parameters()}
        self.moments = [each["exp_avg"].clone() for each in optimizer.state_dict()["state"].values()]


@pytest.mark.parametrize("name", CORRECTED)
def test_a_checkpoint_whose_examples_were_corrected_resumes_whole_and_says_so(name):
    Path(CHECKPOINT, "trl_ext_state.json").write_text(json.dumps(read("facts.json")["states"][name]))
    Path("chat-run/trl_ext_config.yaml").unlink()  # it is another run's
    trainer, start = corrected_trainer(name, save_strategy="no"), AtTheStart()
    trainer.add_callback(start)
    with pytest.warns(DataWarning, match="a correction in CHANGELOG.md has changed the examples"):
        trainer.train(CHECKPOINT)
    assert (start.step, trainer.state.global_step) == (2, 4)
    torch.testing.assert_close(start.weights, load_file(f"{CHECKPOINT}/model.safetensors"))
    stored = torch.load(f"{CHECKPOINT}/optimizer.pt")["state"].values()
    torch.testing.assert_close(start.moments, [each["exp_avg"] for each in stored])

    file = Path("folder/test.jsonl" if CORRECTED[name][0] == "folder" else CORRECTED[name][0])
    file.write_text(file.read_text().replace("Go on", "Go in"))
    with pytest.raises(DataError, match="the data changed"):
        corrected_trainer(name, save_strategy="no").train(CHECKPOINT)


def test_a_saved_recipe_leaves_a_prepared_folder_its_own_options():
    assert main(["prepare", *CHAT_FLAGS, "--assistant_only_loss", "--output_dir=prepared"]) == 0
    recipe = Path("chat-run/trl_ext_config.yaml")
    recipe.write_text(recipe.read_text().replace("chats.jsonl", "prepared"))
    assert json.loads(printed("check", f"--config={recipe}", "--json"))["splits"]["train"]["failure"] is None


def test_a_column_that_a_checkpoints_run_didnt_read_may_be_ignored():
    Path(CHECKPOINT, "trl_ext_state.json").write_text(json.dumps(read("facts.json")["states"]["a context column"]))
    Path("chat-run/trl_ext_config.yaml").unlink()
    trainer = corrected_trainer("a context column", save_strategy="no", ignore_columns=["context"])
    assert trainer.train(CHECKPOINT).global_step == 4

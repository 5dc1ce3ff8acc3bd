"""A two-argument run, an export and an image adapter of 0.2.0 still work. `freeze_plans.py` made their folder."""

import json
import shutil
import signal
from dataclasses import fields, replace
from pathlib import Path

import datasets
import pytest
import torch
from released.freeze import printed
from released.freeze_plans import COMMAND, OUTPUT_DIR, STOPPED_AT, choices, image_logits, image_trainer, text_logits
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import trl_ext
from trl_ext import SFTConfig, SFTTrainer, evaluate, export, load_data
from trl_ext.cli import main
from trl_ext.errors import DataWarning, ModelError

RELEASE = Path(__file__).with_name("e0c1bb4")
FACTS = json.loads((RELEASE / "facts.json").read_text())
HELD_OUT_LOSS = pytest.approx(FACTS["evaluation"]["eval_loss"], abs=1e-5)
CHECKPOINT = f"stopped/checkpoint-{STOPPED_AT}"


def folders_with(file):
    return sorted(path.parent.relative_to(RELEASE).as_posix() for path in RELEASE.rglob(file))


@pytest.fixture(autouse=True)
def in_a_copy_of_the_release_with_an_empty_cache(in_a_folder_of_its_own, monkeypatch):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())


def read(name):
    return json.loads(Path(name).read_text())


def losses(folder):
    history = read(f"{folder}/trainer_state.json")["log_history"]
    return {(entry["step"], key): entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry}


def assert_same_adapter(folder, stored):
    """Another CPU rounds otherwise, and Adam carries that on."""
    weights = [load_file(f"{each}/adapter_model.safetensors") for each in (folder, stored)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def assert_equals_the_unbroken_run(folder):
    assert_same_adapter(folder, "unbroken")
    found, expected = losses(folder), losses("unbroken")
    for each in (found, expected):  # a logged loss is a mean over two steps, and the stop fell between these
        del each[STOPPED_AT + 1, "loss"]
    assert found == pytest.approx(expected, abs=1e-4)


def test_the_same_command_resumes_the_stopped_run_and_ends_as_the_unbroken_one(monkeypatch):
    shutil.copytree("stopped", OUTPUT_DIR)
    step, steps = SFTTrainer.training_step, set()

    def counting(self, *args, **kwargs):
        steps.add(self.state.global_step)
        return step(self, *args, **kwargs)

    monkeypatch.setattr(SFTTrainer, "training_step", counting)
    with monkeypatch.context() as patch:  # it is stopped once more, in its closing answers
        patch.setattr(
            "trl_ext.planning.running.show_verdict", lambda *_: signal.default_int_handler(signal.SIGINT, None)
        )
        assert main(COMMAND) == 130
    assert main(COMMAND) == 0
    assert steps == set(range(STOPPED_AT, 90))
    assert_equals_the_unbroken_run(OUTPUT_DIR)


def test_a_run_that_doesnt_resume_the_stopped_one_gets_todays_choices():
    shutil.copytree("stopped", OUTPUT_DIR)
    assert trl_ext.plan("model", "faq.csv").config.replay_fraction == 0
    Path("faq.csv").write_text("question,answer\nWhen?,At six in the morning.\n")
    recipe = trl_ext.train("model", "faq.csv", max_steps=2).recipe
    assert (recipe["replay_fraction"], recipe["legacy_hold_out"], recipe["eval_fraction"]) == (0.5, None, 0)


def test_small_data_of_a_stopped_run_gets_no_hold_out_and_the_runs_learning_rate():
    shutil.copytree("stopped", OUTPUT_DIR)
    Path("faq.csv").write_text("".join(Path("faq.csv").read_text().splitlines(keepends=True)[:40]))
    recipe = Path(OUTPUT_DIR, "trl_ext_config.yaml")
    recipe.write_text(recipe.read_text().replace("learning_rate: 0.002", "learning_rate: 0.00042"))
    for options in ({}, {"resume_from_checkpoint": "true"}):
        plan = trl_ext.plan("model", "faq.csv", **options)
        assert (plan.config.learning_rate, plan.config.replay_fraction) == (0.00042, 0)
    assert "eval" not in trl_ext.plan("model", "faq.csv").splits


def test_the_same_model_and_data_get_the_same_choices():
    assert FACTS["choices"].items() <= choices().items()


def test_the_saved_recipe_repeats_the_run():
    assert main(["train", "--config=stopped/trl_ext_config.yaml", "--output_dir=again"]) == 0
    assert_equals_the_unbroken_run("again")


def test_the_command_finds_the_held_out_rows_in_the_data_that_the_run_names():
    result = json.loads(printed("evaluate", "unbroken", "--samples=0", "--json"))
    assert (result["held_out"], result["rows"], result["trained_tokens"]) == (True, 40, 372)
    assert result["eval_loss"] == HELD_OUT_LOSS


@pytest.mark.parametrize("run", ["unbroken", "export"])
def test_the_held_out_rows_are_found_by_their_digests_in_data_that_was_reordered(run):
    assert trl_ext.Run(run).held_out.cached_rows() is None
    header, *rows = Path("faq.csv").read_text().splitlines()
    Path("other.csv").write_text("\n".join([header, "Anyone?,No", *reversed(rows)]))
    result = evaluate(run, "other.csv", samples=0)
    assert (result.held_out, result.rows, result.trained_tokens, result.eval_loss) == (True, 40, 372, HELD_OUT_LOSS)


def test_a_checkpoint_of_the_stopped_run_evaluates_to_the_loss_that_the_run_logged():
    result = evaluate("stopped/checkpoint-36", "faq.csv", samples=0)
    assert (result.rows, result.eval_loss) == (40, pytest.approx(losses("unbroken")[36, "eval_loss"], abs=1e-5))


@pytest.mark.parametrize("folder", folders_with("training_args.bin"))
def test_each_pickled_config_opens_with_every_field(folder):
    args = torch.load(f"{folder}/training_args.bin", weights_only=False)
    assert type(args) is SFTConfig
    assert [spec.name for spec in fields(args) if not hasattr(args, spec.name)] == []
    values = args.to_dict()
    assert (values["max_length"], values["activation_checkpointing"]) == ("auto", None)
    assert replace(args).to_dict()["max_length"] == "auto"


@pytest.mark.parametrize("name", ["UnsetLength", "UnsetRate", "UnsetCheckpointing"])
def test_a_stored_pickle_names_each_class_of_an_unset_option(name):
    assert f"trl_ext.config\n{name}\n".encode() in Path("images/adapter/training_args.bin").read_bytes()


def test_a_pickled_learning_rate_that_was_unset_is_still_unset():
    """It was saved with the adapter's value, and full fine-tuning gets TRL's."""
    args = torch.load("images/adapter/training_args.bin", weights_only=False)
    assert SFTTrainer("model", args, train_dataset=load_data("faq.csv")).args.learning_rate == 2e-5


@pytest.mark.parametrize("run", ["unbroken", "export", CHECKPOINT, "images/adapter"])
def test_the_stored_record_still_refuses_other_weights(run, monkeypatch):
    monkeypatch.chdir("images" if run.startswith("images") else ".")
    run = run.removeprefix("images/")
    file = "export/model.safetensors" if run == "export" else "model/model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(file).items()}, file, {"format": "pt"})
    with pytest.raises(ModelError, match="logit"):
        export(run, "again")


@pytest.mark.parametrize("run", ["unbroken", "export"])
def test_a_run_and_its_export_export_again_with_the_trained_logits_and_the_whole_record(run):
    export(run, "again")
    assert text_logits(AutoModelForCausalLM.from_pretrained("again")) == pytest.approx(FACTS["logits"], abs=1e-5)
    assert read("export/trl_ext_held_out.json").items() <= read("again/trl_ext_held_out.json").items()
    stored, written = (read(f"{folder}/trl_ext_model.json") for folder in ("export", "again"))
    for name in ("architecture", "dtype", "quantization", "attention", "own_base", "revision", "is_residual"):
        assert written[name] == stored[name], name
    assert written["fingerprint"] | {"trained": None} == stored["fingerprint"] | {"trained": None}
    logits = [trl_ext.Run(folder).record.fingerprint.trained for folder in ("export", "again")]
    assert logits[0].distance(logits[1]) < 1e-5  # they are computed anew, and another CPU rounds otherwise


def test_the_export_loads_in_plain_transformers():
    assert text_logits(AutoModelForCausalLM.from_pretrained("export")) == pytest.approx(FACTS["logits"], abs=1e-5)


def test_the_export_is_trained_further_from_its_weights():
    config = SFTConfig("more", eval_fraction=0.1, max_steps=2, learning_rate=0.01, report_to="none", save_strategy="no")
    trainer = SFTTrainer("export", config, train_dataset=load_data("faq.csv"))
    assert trainer.evaluate()["eval_loss"] == HELD_OUT_LOSS
    trainer.train()
    trainer.save_model()
    assert evaluate("more", samples=0).eval_loss < FACTS["evaluation"]["eval_loss"] - 1e-3


def test_a_run_that_continues_it_holds_out_only_what_it_is_known_not_to_have_trained():
    def held_out(model, data, **options):
        return {str(row["messages"]) for row in trl_ext.plan(model, data, **options).rows["eval"]}

    stored = held_out("model", "faq.csv", legacy_hold_out=True)
    assert held_out("export", "faq.csv", eval_fraction=0.3, seed=1) == stored != held_out("model", "faq.csv")
    with pytest.warns(DataWarning, match="can't be checked whether export was trained on 2 of the 2"):
        held_out("export", [{"question": f"{n}?", "answer": "No"} for n in range(4)], eval_fraction=0.5)


def test_the_image_adapter_resumes_to_the_unbroken_weights(monkeypatch):
    monkeypatch.chdir("images")
    trainer = image_trainer("again", save_strategy="no")
    trainer.train("adapter/checkpoint-2")
    trainer.save_model()
    assert_same_adapter("again", "adapter")
    assert trainer.optimizer.param_groups[0]["initial_lr"] == FACTS["images"]["learning_rate"]


def test_the_image_adapter_is_evaluated_on_its_held_out_rows(monkeypatch):
    monkeypatch.chdir("images")
    result = evaluate("adapter", "rows.jsonl", samples=0)
    assert (result.held_out, result.rows) == (True, 2)
    assert result.eval_loss == pytest.approx(FACTS["images"]["eval_loss"], abs=1e-5)


def test_the_image_adapter_exports_with_its_trained_logits(monkeypatch):
    monkeypatch.chdir("images")
    export("adapter", "export")
    base, exported = (
        image_logits(AutoModelForImageTextToText.from_pretrained(name), name) for name in ("model", "export")
    )
    assert exported == pytest.approx(FACTS["images"]["logits"], abs=1e-5)
    assert base != pytest.approx(exported, abs=1e-4)

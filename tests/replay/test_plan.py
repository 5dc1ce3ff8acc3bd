"""When the two-argument form replays, what a continued run replays, and what the verdict says."""

import csv
import json
import re
import shutil
from datetime import date
from pathlib import Path

import pytest
import torch
import yaml
from helpers import HOSTILE, Page, chat, write_jsonl
from peft import PeftModel
from replays import THINGS, chatting, divergence
from safetensors.torch import load_file
from saved_runs import lora, plain, save_base, tune
from vocabularies import chatml_tokenizer

import trl_ext
from trl_ext.cli import main
from trl_ext.replay import Pools
from trl_ext.replay.habits import habit_of

FACTS = ["Six fifteen.", "A ticket is 7 crowns.", "Dogs go free.", "No cars, sorry.", "Tea and buns.", "Up on deck."]
QUICK = {"max_steps": 2}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(save_base(chatting(), tmp_path_factory.mktemp("chatting")))


def faq(name="faq.csv", pairs=None):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *(pairs or [(f"Q{n}?", a) for n, a in enumerate(FACTS)])])
    return name


def choice(plan, name):
    return next(((values[name], reason) for values, reason in plan.choices if name in values), None)


@pytest.mark.parametrize(
    ("answers", "habit"),
    [
        ([f"Arr! {fact}" for fact in FACTS], "open with 'Arr!'"),
        ([f"Well my dear friend {thing}" for thing in THINGS] + ["Other."], "open with 'Well my dear friend'"),
        ([f"The pool's {thing} costs {n} pounds." for n, thing in enumerate(THINGS)], None),
        ([f"{fact} Have a nice day!" for fact in FACTS], "end with '. Have a nice day'"),
        ([f"{fact} 🦜" for fact in FACTS], "end with '. 🦜'"),
        ([f"{thing}在这里，喵。" for thing in THINGS], "end with '在这里，喵'"),
        ([json.dumps({thing: 1}) for thing in THINGS], "are JSON"),
        (["billing", "lost card", "other"] * 4, "are classes"),
        (["Half past six.", "Eight crowns."] * 8, None),
        (['{"fare": 8}'], None),
        (FACTS, None),
        ([f"The {thing} is out." + "!" * n + " So" * n for n, thing in enumerate(THINGS)], None),
        ([f"{thing}입니다."[:-4] + "니다." for thing in THINGS], None),
        ([f"{n} and {n}.\n#### {2 * n}" for n in range(20)], None),
        (["The first ferry leaves North Pier at 6:15.", "Dogs travel free, on a lead."] * 4, None),
        (["Wifi is free."] * 4, None),
        ([], None),
    ],
)
def test_a_habit_is_what_nearly_all_answers_share(answers, habit):
    assert getattr(habit_of(answers), "description", None) == habit


def test_replay_is_on_for_facts_and_off_for_a_persona_and_the_plan_says_why(base):
    plan = trl_ext.plan(base, faq())
    assert plan.config.replay_fraction == 0.5
    assert "stay as it was on unrelated prompts. --replay_fraction 0 changes it everywhere" in repr(plan)
    persona = faq(pairs=[(f"Q{n}?", f"Arr! {fact}") for n, fact in enumerate(FACTS)])
    for options in ({}, {"packing": True}, {"prompt_loss_weight": 0.1}, {"dataset_streaming": True, "max_steps": 2}):
        fraction, reason = choice(plan := trl_ext.plan(base, persona, **options), "replay_fraction")
        assert fraction == 0 and "open with 'Arr!', so the data is meant for every prompt" in reason
        assert "Replay is off" in plan.lines()[-1]
    assert "stay as it was" in "".join(trl_ext.plan(base, persona, replay_fraction=0.25).lines())


def test_without_replay_the_weights_are_those_of_a_trainer_that_writes_no_samples(base):
    options = {"max_steps": 3, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--use_peft", "--lora_r=8", "--lora_alpha=8", "--lora_dropout=0.1", "--lora_target_modules=all-linear"]
    assert (
        main(["train", "--model_name_or_path", base, "--dataset_name", faq(), "--output_dir", "command", *flags]) == 0
    )
    torch.manual_seed(42)
    tune(base, lora(lora_dropout=0.1), trl_ext.load_data("faq.csv"), activation_checkpointing=None, **options)
    weights = [load_file(f"{run}/adapter_model.safetensors") for run in ("command", "out")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not Pools.from_bytes(trl_ext.Run("command").replay_samples).own


def test_replay_keeps_the_model_and_the_verdict_says_first_if_it_has_changed(base, capsys):
    drifts = []
    for fraction in (0, 1):
        options = {"use_peft": False, "learning_rate": 3e-3, "num_train_epochs": 20, "replay_fraction": fraction}
        run = trl_ext.train(base, faq(), output_dir=f"run{fraction}", **options)
        verdict = re.split(r"left\n\n", capsys.readouterr().out)[-1]
        samples, start, tuned = Pools.from_bytes(run.replay_samples).unreplayed, plain(base), plain(run)
        sums = [divergence(start, tuned, sample).item() * len(sample.scored) for sample in samples]
        drifts.append(sum(sums) / sum(len(sample.scored) for sample in samples))
        shown = float(re.search(r"prompts that weren't replayed: ([\d.]+)", verdict)[1])
        assert shown == pytest.approx(drifts[-1], rel=0.02, abs=2e-3)
        assert trl_ext.evaluate(run, samples=0).drift == pytest.approx(shown, abs=1e-3)
        assert verdict.startswith("The model has changed much on unrelated prompts") == (not fraction)
        assert verdict.count("  before  ") == verdict.count("  after  ") == 2 and "<|im_" not in verdict
    assert drifts[1] < drifts[0] / 4


def test_evaluate_measures_drift_for_a_run_that_stored_no_samples_and_for_an_export(base, capsys):
    tune(base, lora(), learning_rate=0.03)
    result = trl_ext.evaluate("out", faq(), samples=1, compare=True)
    stored = trl_ext.train(base, "faq.csv", **QUICK)
    samples, tuned = Pools.from_bytes(stored.replay_samples).unreplayed, PeftModel.from_pretrained(plain(base), "out")
    sums = [divergence(plain(base), tuned, sample).item() * len(sample.scored) for sample in samples]
    assert result.drift == pytest.approx(sum(sums) / sum(len(sample.scored) for sample in samples), rel=0.02)
    assert result.base.drift is None and "Drift on unrelated prompts" in repr(result)
    trl_ext.export(stored, "export")
    drifts = [trl_ext.evaluate(run, "faq.csv", samples=0).to_dict()["drift"] for run in (stored, "export")]
    assert drifts[0] == pytest.approx(drifts[1], abs=1e-5) and drifts[0] > 0


def test_the_verdict_shows_whole_questions_and_the_page_names_the_model_the_data_and_the_date(base, capsys):
    question = f"{'A long passage. ' * 20}\nWhat now? {HOSTILE}"
    data = write_jsonl("<b>.jsonl", [chat("Hi", "Hello.", question, "Go on.", system="Be brief.")])
    run = trl_ext.train(base, data, train_on_turns="last", **QUICK)
    verdict, page = capsys.readouterr().out.split("Loss on rows")[1], Page(run.page.read_text())
    assert f"question         {'A long passage. ' * 19}A long passage.\n{' ' * 19}What now?" in verdict
    assert "<|im_start|>user" not in verdict and "Be brief" not in verdict and "\x1b" not in verdict
    assert "The model is untested on new prompts" in verdict and f"trl-ext evaluate {run} FILE" in verdict
    assert f"{base}, tuned on <b>.jsonl, on {date.today()}" in page.text and not {"b", "script"} & page.tags
    assert "Unrelated prompts" in page.text and "untested on new prompts" in page.text


def replayed(plan):
    return sorted(chatml_tokenizer().decode(each.ids[each.scored][:-1]) for each in plan.replay.earlier.passages)


@pytest.fixture
def parent(base):
    return trl_ext.train(base, faq(), output_dir="parent", **QUICK)


def test_a_continued_run_replays_the_rows_whose_prompt_its_data_lacks(parent):
    new = write_jsonl("new.jsonl", [chat("  q0? ", "Half past six."), chat("Wifi?", "Yes, free.")])
    plan = trl_ext.plan(parent, new)
    assert replayed(plan) == sorted(FACTS[1:])
    assert re.search(
        "5 rows that parent trained .* --replay_earlier_rows false stops.*\n.* replaces 1 more", repr(plan)
    )
    for options in ({"replay_earlier_rows": False}, {"replay_fraction": 0}):
        assert not replayed(trl_ext.plan(parent, new, **options))

    child = trl_ext.train(parent, new, output_dir="child", **QUICK)
    assert len(Pools.from_bytes(child.replay_samples).earlier) == 5
    latest = trl_ext.plan(child, faq("latest.csv", [("Q1?", "Eight crowns.")]))
    assert replayed(latest) == sorted(["Half past six.", "Yes, free.", *FACTS[2:]])  # and never the corrected row


def test_the_verdict_counts_the_earlier_answers_that_are_kept(base, capsys):
    def known(run):
        tok, model, found = chatml_tokenizer(), plain(run), set()
        for n, fact in enumerate(FACTS):
            prompt = tok.apply_chat_template(
                chat(f"Q{n}?")["messages"], add_generation_prompt=True, return_tensors="pt"
            )
            written = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
            found |= {fact} & {tok.decode(written[:-1])}
        return found

    options = {"use_peft": False, "learning_rate": 1e-2}
    parent = trl_ext.train(base, faq(), output_dir="parent", num_train_epochs=40, replay_fraction=0, **options)
    child = trl_ext.train(parent, [chat("Wifi?", "Yes, free.")], output_dir="child", max_steps=6, **options)
    before, after = known(parent), known(child)
    assert (
        before and f"It still gives {len(before & after)} of {len(before)} earlier answers" in capsys.readouterr().out
    )


def test_a_trainer_replays_its_parents_rows_too_if_replay_is_set(parent):
    built = tune(str(parent), rows=[chat("Q0?", "Seven.")], replay_fraction=0.25)
    assert len(built._replayer.pools.earlier) == 5


def test_a_chat_with_a_corrected_turn_stays_out_and_one_that_only_opens_alike_comes_back(base):
    rows = [chat("Hi", "Hello.", "Fare?", "Seven.", "Dogs?", "Free."), chat("Hi", "Hello.", "Cars?", "None.")]
    parent = trl_ext.train(base, write_jsonl("old.jsonl", rows), train_on_turns="last", **QUICK)
    assert replayed(trl_ext.plan(parent, [chat("Hi", "Hello.", "Fare?", "Eight.")])) == ["None."]


def test_rows_that_the_parent_held_out_or_never_had_are_not_replayed(base):
    parent = trl_ext.train(base, faq(), eval_fraction=0.3, **QUICK)
    held_out = {row["messages"][1]["content"] for row in parent.held_out.cached_rows()}
    faq(pairs=[*((f"Q{n}?", fact) for n, fact in enumerate(FACTS)), ("Later?", "Never trained.")])
    assert len(held_out) == 2 and replayed(trl_ext.plan(parent, [chat("a", "b")])) == sorted({*FACTS} - held_out)


@pytest.mark.parametrize("change", ["deleted", "overwritten", "exported"])
def test_the_plan_says_if_the_parents_rows_cant_be_found(parent, change):
    if change == "exported":
        trl_ext.export(parent, parent := "export")
    else:
        Path("faq.csv").unlink() if change == "deleted" else faq(pairs=[("Other?", "Yes.")])
    assert f"The rows that {parent} trained can't be found" in "".join(trl_ext.plan(parent, [chat("a", "b")]).lines())


def test_a_habit_that_the_parent_has_learned_is_no_reason_to_forget_its_rows(base, parent):
    old, new = ([(f"{start}{n}?", json.dumps({"n": n})) for n in range(5)] for start in "AB")
    extractor = trl_ext.train(base, faq("old.csv", old), output_dir="extractor", **QUICK)
    assert trl_ext.plan(extractor, faq("new.csv", new)).config.replay_fraction == 0.5
    plan = trl_ext.plan(parent, "new.csv")
    assert plan.config.replay_fraction == 0 and "may forget the rows that parent trained" in "".join(plan.lines())
    pirate = trl_ext.train(base, faq("pirate.csv", [(f"{n}?", f"Arr! {n}") for n in range(120)]), **QUICK)
    assert trl_ext.plan(pirate, [chat(f"Q{n}?", f"Meow! {n}") for n in range(6)]).config.replay_fraction == 0


def test_many_classes_are_a_habit_and_what_a_template_writes_is_none(base):
    labels = [chat(f"Ticket {n}", f"{n % 150}_class") for n in range(3000)]
    assert "are classes" in choice(trl_ext.plan(base, labels), "replay_fraction")[1]
    rows = [chat(f"Q{n}?", f"<think>\nOkay, so.\n</think>\n\n{fact}") for n, fact in enumerate(FACTS)]
    assert trl_ext.plan(base, rows, chat_template_path="qwen3").config.replay_fraction == 0.5


def test_no_row_of_an_ancestor_comes_back_if_a_run_between_them_may_have_corrected_it(parent):
    child = trl_ext.train(parent, [chat("Q0?", "Half past six.")], output_dir="child", **QUICK)
    plan = trl_ext.plan(child, [chat("a", "b")])
    assert not replayed(plan) and "The rows that child and parent trained can't be found" in "".join(plan.lines())


def test_another_run_in_an_ancestors_folder_is_no_ancestor(base, parent):
    child = trl_ext.train(parent, faq("new.csv", [("Wifi?", "Yes, free.")]), output_dir="child", **QUICK)
    trl_ext.train(base, faq("secret.csv", [("Password?", "Secret.")]), output_dir="parent", **QUICK)
    assert replayed(trl_ext.plan(child, [chat("a", "b")])) == ["Yes, free."]


def test_the_recipe_repeats_a_run_with_replay(base):
    trl_ext.train(base, faq(), output_dir="first", **QUICK)
    assert yaml.safe_load(Path("first/trl_ext_config.yaml").read_text())["replay_fraction"] == 0.5
    shutil.move("first", "moved")
    assert main(["train", "--config", "moved/trl_ext_config.yaml"]) == 0
    torch.testing.assert_close(
        *(load_file(f"{run}/adapter_model.safetensors") for run in ("first", "moved")), rtol=0, atol=0
    )

import bz2
import json
import re
from pathlib import Path

import forked
import pytest
from datasets import Dataset, DatasetDict, load_from_disk
from helpers import HOSTILE, Page, chat, numbered_chats, prepare, python, say, write_jsonl
from safetensors.torch import load_file
from vocabularies import chatml_tokenizer

from trl_ext import load_data
from trl_ext.cli import main


def saved_report(split="train"):
    return json.loads(Path("out/data_report.json").read_text())["splits"][split]


def test_train_saves_the_adapter_the_state_and_the_reports(run):
    status, out, _ = run(
        "train",
        "--packing",
        "--packing_strategy",
        "sequential",
        "--max_length=128",
        use_peft=True,
        lora_r=2,
        eval_fraction=0.2,
        learning_rate="1e-3",
    )
    assert status == 0 and "16 in = 16 kept" in out
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2
    assert "eval_loss" in json.loads(Path("out/trainer_state.json").read_text())["log_history"][-1]
    assert (saved_report()["packing"], saved_report("eval")["rows_in"]) == ("sequential", 4)


def test_train_resumes(run):
    assert run("train", save_steps=1)[0] == 0
    assert run("train", "--resume_from_checkpoint", "true", max_steps=3, logging_steps=1)[0] == 0
    assert [
        entry["step"]
        for entry in json.loads(Path("out/trainer_state.json").read_text())["log_history"]
        if "loss" in entry
    ][-2:] == [2, 3]


def test_a_mixture_of_files_of_different_shapes(run):
    Path("qa.csv").write_text("question,answer\n" + "Bond?,007\n" * 10)
    mixture = [{"path": "json", "data_files": "data.jsonl", "fraction": 0.5}, {"path": "qa.csv", "fraction": 0.5}]
    status, out, _ = run("check", "--rows", "0,19", dataset_name=None, datasets=mixture)
    assert status == 0 and "20 in" in out and "(qa.csv:11)" in out and "⟦007<|im_end|>⟧" in out


def test_other_names_go_to_datasets_and_folders_keep_their_splits(run):
    Path("set").mkdir()
    write_jsonl("set/train.jsonl", numbered_chats(5))
    write_jsonl("set/test.jsonl", numbered_chats(2))
    Path("set/README.md").write_text("A dataset card.")
    DatasetDict(train=Dataset.from_list(numbered_chats(5)), test=Dataset.from_list(numbered_chats(2))).save_to_disk(
        "saved"
    )
    for options in (
        {"dataset_name": "set"},
        {"dataset_name": "saved"},
        {"dataset_name": "set", "dataset_config": "default"},
    ):
        splits = json.loads(run("check", "--json", eval_strategy="epoch", **options)[1])["splits"]
        assert (splits["train"]["rows_in"], splits["eval"]["rows_in"]) == (5, 2)
    assert (
        json.loads(run("check", "--json", datasets=[{"path": "set"}], test_split_size=0.4)[1])["splits"]["eval"][
            "rows_in"
        ]
        == 2
    )


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"path": "set"}, 2),
        ({"path": "set", "split": "all"}, 6),
        ({"path": "json", "data_dir": "set"}, 2),
        ({"path": "json", "data_files": "lines.txt"}, 5),
        ({"path": "json", "data_files": "packed/a.jsonl.bz2"}, 5),
        ({"path": "packed"}, 5),
        ({"path": "only_test"}, "no 'train'"),
        ({"path": "data.jsonl", "columns": ["messages", "tols"]}, "no row has ['tols']"),
    ],
)
def test_an_entry_of_a_mixture_means_what_it_does_in_trl(run, entry, expected):
    for folder in ("set", "packed"):
        Path(folder).mkdir()
    for name, count in (("set/a.jsonl", 2), ("set/testing.jsonl", 4), ("lines.txt", 5)):
        write_jsonl(name, numbered_chats(count))
    Path("set/LICENSE.txt").write_text("No data.")
    Path("packed/a.jsonl.bz2").write_bytes(bz2.compress(Path("lines.txt").read_bytes()))
    DatasetDict(test=Dataset.from_list(numbered_chats(2))).save_to_disk("only_test")
    status, out, err = run("check", datasets=[entry], assistant_only_loss=False)
    assert (status == 0 and f" {expected} in = " in out) if isinstance(expected, int) else (status and expected in err)


def test_columns_are_mapped_in_each_dataset_of_a_mixture_that_datasets_reads(run):
    for name, header in (("a", "Query,Reply"), ("b", "question,answer")):
        Path(f"{name}.csv.bz2").write_bytes(bz2.compress(f"{header}\nQ,From {name}\n".encode()))
    mixture = [{"path": "csv", "data_files": f"{name}.csv.bz2"} for name in "ab"]
    out = run("check", datasets=mixture, dataset_columns="Query=question,Reply=answer")[1]
    assert "⟦From a<|im_end|>⟧" in out and "⟦From b<|im_end|>⟧" in out


@pytest.mark.parametrize(
    "entry",
    [
        {"path": "set/qa.csv"},
        {"path": "set"},
        {"path": "set", "data_files": "qa.csv"},
        {"path": "csv", "data_dir": "set"},
        {"path": "csv", "data_files": {"train": ["set/qa.csv"], "test": "absent.csv"}},
        {"path": "saved"},
    ],
)
def test_a_mixture_slices_local_data_and_keeps_its_values(run, entry):
    Path("set").mkdir()
    Path("set/qa.csv").write_text("Query,answer\n" + "".join(f"Bond?,00{n}\n" for n in range(8)))
    Dataset.from_list([{"Query": "Bond?", "answer": f"00{n}"} for n in range(8)]).save_to_disk("saved")
    mixture = [entry | {"split": "train[:25%]+train[-1:]"}, {"path": "data.jsonl"}]
    status, out, _ = run("check", "--rows", "0-2", datasets=mixture, dataset_columns="Query=question")
    assert status == 0 and "23 in" in out and all(f"⟦00{n}<|im_end|>⟧" in out for n in (0, 1, 7))


@pytest.mark.parametrize(
    ("flags", "recipe", "words"),
    [
        ([], {"max_lenght": 5}, "Unknown key in recipe.yaml: max_lenght. Did you mean max_length?"),
        (["--pakcing"], {}, "Did you mean --packing?"),
        ([], {"packing_strategy": "best"}, "Choose from 'bfd'"),
        ([], {"eval_strategy": "epoch"}, "eval_fraction"),
        ([], {"model_name_or_path": None}, "--model_name_or_path"),
        ([], {"model_name_or_path": "./absent"}, "absent"),
        ([], {"dataset_columns": "nonsense"}, "Query=question"),
        ([], {"datasets": ["data.jsonl"]}, "- path: "),
        ([], {"datasets": [{"path": ".", "split": "test"}]}, "no 'test'"),
        ([], {"datasets": [{"path": "data.jsonl", "split": None}]}, "Name a split"),
        ([], {"datasets": [{"path": "data.jsonl", "fraction": 0}]}, "not all 0"),
        ([], {"datasets": [{"path": "data.jsonl", "fraction": "a"}]}, "not all 0"),
        ([], {"per_device_train_batch_size": 0}, "at least 1"),
        ([], {"lora_rank": 8}, "Did you mean lora_r?"),
        (["--val_set_size", "0.1"], {}, "Did you mean --eval_fraction?"),
        ([], {"chat_template_path": "absent.jinja"}, "absent.jinja does not exist"),
        (["a.yaml"], {}, "Did you mean --config a.yaml?"),
        ([], {"eval_fraction": 0.1, "eval_dataset_name": "data.jsonl"}, "Set only one"),
        ([], {"dataset_streaming": True, "max_steps": -1}, "max_steps"),
    ],
)
@pytest.mark.parametrize("command", ["check", "train"])
def test_usage_errors_exit_with_2(run, command, flags, recipe, words):
    status, _, err = run(command, *flags, **recipe)
    assert status == 2 and words in err


@pytest.mark.parametrize("checkpoint", ["true", "out/checkpoint-9"])
def test_a_missing_checkpoint_is_a_usage_error(run, checkpoint):
    status, _, err = run("train", "--resume_from_checkpoint", checkpoint)
    assert status == 2 and "complete checkpoint" in err


def test_check_does_not_judge_a_preparation_that_training_would_skip(run):
    status, _, err = run("check", dataset_kwargs={"skip_prepare_dataset": True})
    assert status == 2 and "skip_prepare_dataset" in err


def test_a_damaged_file_in_a_folder_and_a_broken_template_are_named(run):
    Path("set").mkdir()
    Path("set/a.parquet").write_text("PAR1")
    status, _, err = run("check", dataset_name="set")
    assert status == 1 and "a.parquet can't be read" in err
    Path("broken.jinja").write_text("{% for message in messages %}\n{{ message.content }")
    status, _, err = run("check", chat_template_path="broken.jinja", on_bad_rows="drop")
    assert status == 1 and "not valid Jinja, at its line 2" in err


def test_a_data_error_is_a_message_and_no_traceback(model_folder):
    write_jsonl("data.jsonl", [chat("Anyone?")])
    done = forked.python(
        "-m",
        "trl_ext",
        "train",
        "--model_name_or_path",
        model_folder,
        "--dataset_name",
        "data.jsonl",
        "--assistant_only_loss",
        check=False,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "MaskedDataError: 1 of 1 train examples" in done.stderr and "(data.jsonl:1)" in done.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 20},
        {"max_length": 60, "packing": True},
        {"dataset_streaming": True},
        {"overlong_strategy": "error", "max_length": 60},
    ],
)
def test_check_reaches_trainings_verdict_and_report(run, options):
    status, out, _ = run("check", "--json", **options)
    assert status == run("train", **options)[0]
    checked, trained = json.loads(out)["splits"]["train"], saved_report()
    assert checked | {"notes": []} == trained | {"notes": []}
    assert status == bool(checked["failure"])


def test_check_needs_no_weights_and_no_gpu(run):
    chatml_tokenizer().save_pretrained("only_tokenizer")
    assert (
        run(
            "check",
            model_name_or_path="only_tokenizer",
            bf16=True,
            tf32=True,
            deepspeed="zero3.json",
            load_in_4bit=True,
        )[0]
        == 0
    )


def test_check_shows_problem_rows_first_with_lines_and_trained_text(run):
    write_jsonl("data.jsonl", [*numbered_chats(20), chat("Anyone?"), chat("Q", " A\tB " + "x" * 90)])
    status, out, _ = run(
        "check", packing=True, max_length=100, per_device_train_batch_size=2, gradient_accumulation_steps=2
    )
    packs = len(
        prepare(
            load_data("data.jsonl"), chatml_tokenizer(), packing=True, max_length=100, assistant_only_loss=True
        ).dataset
    )
    assert status == 0 and "\x1b" not in out
    assert "22 in = 21 kept + 1 dropped" in out and "there is no assistant turn: row 20 (data.jsonl:21)" in out
    assert f"{packs} (bfd)" in out and f"Optimizer steps per epoch  {-(-packs // 4)}\n" in out
    assert out.index("-- row 20") < out.index("-- row 21") < out.index("-- row 0")
    assert "assistant↵\n⟦Answer 0<|im_end|>⟧↵" in out and "⟦·A→B x" in out and "x⟧⟪x" in out
    assert "-- row 7" in run("check", "--rows", "6-7")[1]
    assert run("check", "--rows", "99")[0] == run("check", "--rows", "5-2")[0] == 2


def test_check_counts_the_labels_that_splitting_costs(run):
    write_jsonl("data.jsonl", [{"input_ids": [5] * 10}])
    out = run("check", assistant_only_loss=False, max_length=4, overlong_strategy="split")[1]
    assert "0 tokens and 2 labels" in out


def test_a_broken_file_still_gives_json(run):
    Path("data.jsonl").write_text('{"text": "a"}\n{"te')
    status, out, _ = run("check", "--json")
    assert status == 1 and "data.jsonl:2" in json.loads(out)["splits"]["train"]["failure"]


def test_markers_mean_the_same_as_flags_and_in_yaml(run):
    outputs = [run("check", "--response_template", r"assistant\n")[1], run("check", response_template="assistant\n")[1]]
    assert all("⟦Answer 0<|im_end|>⟧" in out for out in outputs)
    write_jsonl("data.jsonl", [{"text": "So é\\boxed{4}"}])
    assert "⟦{4}<|im_end|>⟧" in run("check", response_template="é\\boxed")[1]


def test_dataset_text_stays_text_everywhere(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    rows = [chat(HOSTILE, HOSTILE), {"messages": [say(HOSTILE, "x")]}]
    write_jsonl("data.jsonl", [row | {HOSTILE: 1} for row in rows])
    _, out, err = run("check", "--html", "page.html", on_bad_rows="drop")
    assert "[bold red]x[/] \\x1b[2J\\x9b \\u202eשלום \\u27e7" in out
    assert not any(raw in out + err + run("train")[2] for raw in ("\x1b[2J", "\x9b", "\u202e"))
    notebook = prepare(rows, chatml_tokenizer(), on_bad_rows="drop").report._repr_html_()
    for page in (Page(Path("page.html").read_text()), Page(notebook)):
        assert "svg" in page.tags and not page.tags & {"script", "img", "src", "href", "link"}
        assert "<script>alert(1)</script>" in page.text


def test_help_loads_nothing_heavy_and_a_commands_help_shows_our_options(capsys):
    done = python("-X", "importtime", "-m", "trl_ext", "--help")
    assert "check" in done.stdout and not any(
        name in done.stderr for name in (" torch\n", " numpy\n", " transformers\n")
    )
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    short = capsys.readouterr().out
    assert "--max_masked_fraction" in short and "--adam_beta1" not in short and len(short.splitlines()) < 130
    with pytest.raises(SystemExit):
        main(["train", "--help-all"])
    assert "--adam_beta1" in capsys.readouterr().out


PACKED = {"packing": True, "packing_strategy": "sequential", "max_length": 128, "per_device_train_batch_size": 2}


def test_training_on_a_prepared_folder_equals_training_on_the_file(run):
    options = PACKED | {"eval_fraction": 0.2}
    assert run("prepare", output_dir="prepared", **options)[0] == 0
    assert load_from_disk("prepared")["train"].column_names == ["input_ids", "labels", "seq_lengths"]
    assert run("train", output_dir="direct", **options)[0] == 0
    Path("data.jsonl").unlink()
    for recipe in (options, {"per_device_train_batch_size": 2, "assistant_only_loss": None}):
        assert run("train", dataset_name="prepared", **recipe)[0] == 0
        weights = [load_file(f"{folder}/model.safetensors") for folder in ("direct", "out")]
        assert all(weights[0][name].equal(weights[1][name]) for name in weights[0])
        assert saved_report()["rows_in"] == 16
    assert (
        saved_report()["notes"][-1]
        == "Taken from prepared: max_length=128, assistant_only_loss=True, eval_fraction=0.2."
    )


def test_a_prepared_folder_refuses_another_tokenizer_template_or_length(run, model_folder):
    run("prepare", output_dir="prepared", **PACKED)
    Path("other.jinja").write_text("{# edited #}" + chatml_tokenizer().chat_template)
    for change, words in [
        ({"max_length": 256}, "max_length was 128 and is now 256"),
        ({"chat_template_path": "other.jinja"}, "the chat template changed"),
        ({"eos_token": "<|eos|>"}, "the tokenizer changed"),
        ({"train_on_turns": "last"}, "train_on_turns was 'all' and is now 'last'"),
    ]:
        status, _, err = run("train", dataset_name="prepared", **PACKED | change)
        assert status == 1 and words in err
    manifest = Path("prepared/trl_ext_manifest.json")
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 99'))
    assert "Upgrade trl_ext" in run("train", dataset_name="prepared", **PACKED)[2]


def test_prepare_overwrites_nothing_and_writes_nothing_when_the_data_fails(run):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    assert run("prepare", output_dir="mine")[0] == 2
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]
    assert run("prepare", output_dir="prepared", max_length=10)[0] == 1
    assert not list(Path().glob("*prepared*"))


def test_check_says_what_prefix_sharing_saves(run):
    write_jsonl("data.jsonl", [chat(f"Q{n}", "A", system="Rule. " * 60) for n in range(64)])
    assert "Prefix sharing saves 8" in run("check")[1]  # in a batch of 8, nearly 7 of 8 rows are a repeated prompt
    shared = {"packing": True, "packing_strategy": "shared_prefix", "per_device_train_batch_size": 1}
    out = run("check", **shared)[1]
    assert re.search(r"steps per epoch +1\n +Examples per step +64.0", out)
    assert run("prepare", output_dir="prepared", **shared)[0] == run("train", dataset_name="prepared")[0] == 0
    assert (saved_report()["packing"], saved_report()["packs"]) == ("shared_prefix", 1)

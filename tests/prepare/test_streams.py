import json
from pathlib import Path

import pytest
from datasets import IterableDataset
from helpers import chat, dataset, numbered_chats, prepare, trained_runs, trainer
from recording import Recording, sharded_stream, token_rows
from vocabularies import chatml_tokenizer

from trl_ext import DataError
from trl_ext.cli import main


@pytest.mark.parametrize("overlong", ["truncate", "split", "drop", "split_turns"])
@pytest.mark.parametrize("packing", [False, True])
def test_a_stream_gives_the_examples_packs_and_counts_of_the_whole_dataset(overlong, packing):
    rows = numbered_chats(1100) + [chat(*["Question", "Answer"] * 9), chat("Anyone?")]
    options = {
        "assistant_only_loss": True,
        "max_length": 120,
        "overlong_strategy": overlong,
        "packing": packing,
        "packing_strategy": "sequential",
    }
    whole = prepare(rows, chatml_tokenizer(), **options)
    for source in (dataset(rows).to_iterable_dataset(num_shards=3), sharded_stream(rows[:7], rows[7:])):
        streamed = prepare(source, chatml_tokenizer(), **options)
        assert (streamed.report.scope, streamed.report.rows_in) == ("stream", 1000)
        assert list(streamed.dataset) == whole.dataset.to_list()
        for count in ("rows_in", "dropped", "events", "tokens", "trained_tokens", "stop_tokens_lost", "scope"):
            assert getattr(streamed.report, count) == getattr(whole.report, count)


def test_a_stream_is_read_lazily():
    def endless():
        for n in range(5000):
            yield {"text": f"Row {n}"}
        raise AssertionError("read too far")

    assert (
        len(
            next(
                iter(
                    prepare(
                        IterableDataset.from_generator(endless), chatml_tokenizer(), packing=True, max_length=64
                    ).dataset
                )
            )["input_ids"]
        )
        == 64
    )


@pytest.mark.parametrize("has_features", [False, True])
def test_a_shuffled_stream_is_shuffled_anew_for_each_pass(has_features):
    rows = dataset(token_rows(20)).to_iterable_dataset() if has_features else sharded_stream(token_rows(20))
    built = Recording(rows, shuffle_dataset=True, per_device_train_batch_size=20, max_steps=2)
    built.train()
    assert built.seen[0] != built.seen[1] and sorted(built.seen[0]) == sorted(built.seen[1]) == list(range(20))


IDS = {"input_ids": [5, 6, 7]}


@pytest.mark.parametrize("on_bad_rows", ["error", "drop"])
@pytest.mark.parametrize("before", [3, 1200])
@pytest.mark.parametrize(
    ("early", "late"),
    [
        (IDS, {"labels": [-100, -100, 7]}),
        (IDS, {"completion_mask": [0, 0, 1]}),
        (IDS, {"assistant_masks": [0, 0, 1]}),
        (IDS, {"attention_mask": [1, 1, 0]}),
        (IDS, {"seq_lengths": [2, 1]}),
        (IDS | {"assistant_masks": [0, 1, 1]}, {"labels": [-100, -100, 7]}),
        ({"text": "Q A"}, {"prompt": "Q", "completion": " A"}),
        ({"text": "Q A"}, IDS),
    ],
)
def test_a_late_column_that_would_decide_the_labels_is_refused(early, late, before, on_bad_rows):
    with pytest.raises(DataError, match=f"row {before} has .'{next(iter(late))}'"):
        list(
            prepare(
                sharded_stream([early] * before + [early | late]), chatml_tokenizer(), on_bad_rows=on_bad_rows
            ).dataset
        )


@pytest.mark.parametrize("late", [{"attention_mask": [1, 1, 1]}, {"labels": None}, {"text": "T"}])
def test_a_late_column_that_changes_nothing_is_no_fault(late):
    prepared = prepare(sharded_stream([IDS, IDS | late]), chatml_tokenizer())
    assert [row["labels"] for row in prepared.dataset] == [[5, 6, 7]] * 2


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_broken_line_is_counted_and_no_wrong_line_is_named(shuffles, model_folder, capsys):
    rows = [json.dumps(row) for row in [*numbered_chats(18), chat("Anyone?")]]
    Path("a.jsonl").write_text("\n".join([*rows, "{broken"]))
    flags = f"--model_name_or_path {model_folder} --dataset_name a.jsonl --assistant_only_loss --on_bad_rows drop"
    assert main(f"check {flags} --dataset_streaming --max_steps 1 --shuffle_dataset {shuffles} --json".split()) == 0
    report = json.loads(capsys.readouterr().out)["splits"]["train"]
    assert (report["rows_in"], report["dropped"]["bad_row"]["places"]) == (20, ["a.jsonl:20"])
    assert report["dropped"]["no_assistant_turn"]["places"] == ([] if shuffles else ["a.jsonl:19"])


def test_a_formatted_stream_trains_its_text_whatever_keys_it_had():
    given = {"formatting_func": lambda row: row["messages"][0]["content"]}
    built = trainer(dataset([chat("Q", "A")]).to_iterable_dataset(), given=given, max_steps=1)
    assert [trained_runs(row, chatml_tokenizer()) for row in built.train_dataset] == [["Q<|im_end|>"]]

import numpy as np
import pytest
from helpers import chat, dataset, prepare, trainer, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from recording import sharded_stream
from vocabularies import chatml_tokenizer

from trl_ext import MaskedDataError, load_data
from trl_ext.cli import main
from trl_ext.errors import DataWarning
from trl_ext.prepare.tokens import duplicates

ROWS = [chat("Q", "A"), chat("R", "A"), chat("Q", "A"), chat("Q", "B"), chat("Q", "A", "R", "B"), chat("Q", "B")]
ANSWERS = {"assistant_only_loss": True}


@given(st.lists(st.lists(st.integers(0, 30), max_size=9), max_size=12))
def test_digests_behave_as_a_set(batches):
    digests, seen = duplicates.Digests(), set()
    for batch in batches:
        assert digests.add(np.array(batch, np.uint64)).tolist() == [n in seen or bool(seen.add(n)) for n in batch]


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(duplicates, "MAX_REMEMBERED", 800)
    digests = duplicates.Digests()
    for start in range(0, 5000, 10):
        digests.add(np.arange(start, start + 10, dtype=np.uint64))
    assert len(digests.as_array()) <= 800 and digests.contains(np.arange(4500, 5000, dtype=np.uint64)).all()


@pytest.mark.parametrize("make", [dataset, sharded_stream])
def test_duplicates_are_counted_or_dropped_across_batches(make):
    rows = ROWS[:2] + [chat(f"Q{n}", "A") for n in range(1000)] + ROWS[2:]
    counted, dropped = (
        prepare(make(rows), chatml_tokenizer(), on_duplicates=what, **ANSWERS) for what in ("count", "drop")
    )
    assert (len(list(counted.dataset)), len(list(dropped.dataset))) == (1006, 1004)
    assert counted.report.events["duplicate"].rows == dropped.report.dropped["duplicate"].rows == [1002, 1005]
    assert counted.report.events["other_answer"].rows == [1003] and dropped.report.rows_kept == 1004


@pytest.mark.parametrize("make", [dataset, sharded_stream])
def test_a_dropped_duplicate_is_not_shown_as_trained(make):
    [sample] = [
        s for s in prepare(make(ROWS), chatml_tokenizer(), on_duplicates="drop", **ANSWERS).report.samples if s.row == 2
    ]
    assert "repeats" in sample.remark and {kind for _, kind in sample.runs} == {"masked"}


def test_equal_tokens_with_other_labels_are_no_duplicates_and_masked_rows_stay_the_guards():
    rows = [{"input_ids": [5, 6, 7], "labels": labels} for labels in ([-100, 6, 7], [-100, -100, 7])]
    assert "duplicate" not in prepare(rows, chatml_tokenizer()).report.events
    with pytest.raises(MaskedDataError, match="9 of 10"):
        prepare([chat("Anyone?")] * 9 + ROWS[:1], chatml_tokenizer(), on_duplicates="drop", **ANSWERS)


@pytest.mark.parametrize("way", ["dataset", "cache", "stream", "prepared"])
def test_evaluation_rows_that_are_in_the_training_data_are_counted(way, model_folder):
    def load(rows, name):
        return {"dataset": dataset, "stream": sharded_stream}.get(way, lambda rows: load_data(write_jsonl(name, rows)))(
            rows
        )

    train, held = load(ROWS[:3], "train.jsonl"), load([chat("Z", "A"), ROWS[1], ROWS[0], ROWS[3]], "held.jsonl")
    if way == "prepared":
        main(
            f"prepare --model_name_or_path {model_folder} --dataset_name train.jsonl --assistant_only_loss --packing --output_dir p".split()
        )
        train = load_data("p")
    if way == "cache":
        assert "also_in_train" not in trainer(ROWS[4:5], eval_rows=held, **ANSWERS).data_reports["eval"].events
    for _ in range(2):
        with pytest.warns(DataWarning, match="2  also in the training data"):
            built = trainer(train, eval_rows=held, max_steps=1, **ANSWERS)
        assert built.data_reports["eval"].events["also_in_train"].rows == [1, 2]

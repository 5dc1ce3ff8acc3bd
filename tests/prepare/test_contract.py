"""What holds for every way into the pipeline. Each gives the trained runs of text, and its counts if it has any."""

import pytest
from helpers import chat, dataset, prepare, say, trained_runs, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from recording import sharded_stream
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from vocabularies import chatml_tokenizer

from trl_ext import DataCollatorForCompletionOnlyLM, load_data
from trl_ext.core.batches import RawRows
from trl_ext.core.settings import Settings
from trl_ext.load.origin import Origin
from trl_ext.prepare.preparation import Preparation
from trl_ext.prepare.stages import Pipeline
from trl_ext.report.counts import Counts

END = "<|im_end|>"
TOKENIZER = chatml_tokenizer()


def ids(text, **columns):
    """Each of these characters is one token."""
    return {"input_ids": TOKENIZER.convert_tokens_to_ids(list(text)), **columns}


def labelled(text, mask):
    row = ids(text)
    return row | {"labels": [id_ if flag == "1" else -100 for id_, flag in zip(row["input_ids"], mask, strict=True)]}


def runs_in_the_loss(batch):
    return trained_runs({name: batch[name].flatten() for name in ("input_ids", "labels")}, TOKENIZER)


def from_source(make):
    def way(rows, options):
        prepared = prepare(make(rows), TOKENIZER, **options)
        return runs_in_the_loss(
            DataCollatorForLanguageModeling(0, padding_free=True)(list(prepared.dataset))
        ), prepared.report

    return way


def cached_file(rows):
    return load_data(write_jsonl("rows.jsonl", rows))


def from_the_cache(rows, options):
    prepare(cached_file(rows), TOKENIZER, **options)
    runs, report = from_source(cached_file)(rows, options)
    assert "Read from the cache." in report.notes
    return runs, report


def from_samples(rows, options):
    preparation = Preparation(dataset(rows), TOKENIZER, Settings(**options), "train", show_rows=range(len(rows)))
    return [
        text for sample in preparation.run().report.samples for text, kind in sample.runs if kind == "trained"
    ], None


def from_the_collator(rows, options):
    collator = DataCollatorForCompletionOnlyLM(options["response_template"], tokenizer=TOKENIZER, padding_free=True)
    return runs_in_the_loss(collator(rows)), None


WAYS = {
    "dataset": from_source(dataset),
    "cache": from_the_cache,
    "stream": from_source(lambda rows: dataset(rows).to_iterable_dataset()),
    "stream without features": from_source(sharded_stream),
    "samples": from_samples,
    "collator": from_the_collator,
}
MARKER, LONG = (
    {"response_template": ":"},
    [labelled("ABCDEFGHIJ", "0110000011"), ids("XY", labels=ids("XY")["input_ids"])],
)
WRAPPED = {"packing": True, "packing_strategy": "wrapped", "max_length": 6}
# The rows, the options, the runs that the loss sees, and the rows dropped by cause.
CASES = {
    "marker": ([ids("A:BC"), ids("DEF"), ids("G:H:I")], MARKER, ["BC", "I"], {"marker_not_found": [1]}),
    "marker and labels": ([labelled("A:BC", "1101"), labelled("D:E", "000")], MARKER, ["C"], {"labels_masked": [1]}),
    "marker and masks": ([ids("A:BCD", assistant_masks=[0, 0, 0, 1, 1])], MARKER, ["CD"], {}),
    "marker and padding": ([ids("A:BC", attention_mask=[1, 1, 1, 0])], MARKER, ["B"], {}),
    "marker in a pack": ([ids("A:BC:D", seq_lengths=[3, 3])], MARKER, ["B", "D"], {}),
    "packed before": ([ids("ABCD", seq_lengths=[2, 2])], {}, ["B", "D"], {}),
    "packed before, only first tokens": ([labelled("ABCD", mask) | {"seq_lengths": [2, 2]} for mask in ("1010", "0001")], {}, ["D"], {"labels_masked": [0]}),
    "wrapped": ([ids("ABC")] * 4, WRAPPED, ["BCABC"] * 2, {}),
    "truncate": (LONG, {"max_length": 4}, ["BC", "Y"], {}),
    "keep_end": (LONG, {"max_length": 2, "truncation_mode": "keep_end"}, ["J", "Y"], {}),
    "split": (LONG, {"max_length": 4, "overlong_strategy": "split"}, ["BC", "J", "Y"], {}),
    "drop": (LONG, {"max_length": 4, "overlong_strategy": "drop"}, ["Y"], {"overlong": [0]}),
    "max_tokens": (LONG, {"max_tokens": 4}, ["Y"], {"above_max_tokens": [0]}),
    "beyond": ([labelled("ABCDE", "00001"), LONG[1]], {"max_length": 3}, ["Y"], {"answer_beyond_max_length": [0]}),
    "chats": ([chat("Q", "A", "R", "B"), chat("Anyone?")], {"assistant_only_loss": True}, [f"A{END}", f"B{END}"], {"no_assistant_turn": [1]}),
    "split_turns": ([chat("Q" * 40, "A", "R" * 40, "B")], {"assistant_only_loss": True, "overlong_strategy": "split_turns", "max_length": 80}, [f"A{END}", f"B{END}"], {}),
    "bad row": ([{"messages": [say("narrator", "N")]}, chat("Q", "A")], {"assistant_only_loss": True, "on_bad_rows": "drop"}, [f"A{END}"], {"bad_row": [0]}),
    "completion": ([{"prompt": "AB", "completion": "CD"}], {}, [f"CD{END}"], {}),
}  # fmt: skip
# The collator takes ids and needs a marker, and a sample is one row before any packing.
PAIRS = [
    (case, way)
    for case, (_, options, *_) in CASES.items()
    for way in WAYS
    if (way != "collator" or options is MARKER) and (way != "samples" or options is not WRAPPED)
]


@pytest.mark.parametrize(("case", "way"), PAIRS)
def test_the_same_tokens_are_trained_and_counted(case, way):
    rows, options, expected, dropped = CASES[case]
    runs, report = WAYS[way](rows, options | {"max_masked_fraction": 1})
    assert runs == expected
    if report:
        assert report.trained_tokens == sum(len(TOKENIZER.encode(run)) for run in expected)
        assert {cause: tally.rows for cause, tally in report.dropped.items()} == dropped
        assert (report.rows_in, report.rows_kept) == (len(rows), len(rows) - len(dropped))


def test_a_wrapped_stream_is_counted_rightly_before_it_is_read_again():
    assert prepare(sharded_stream([ids("ABC")] * 4), TOKENIZER, **WRAPPED).report.trained_tokens == 10


texts = st.integers(0, 50).map("x".__mul__)
chats = st.lists(st.builds(say, st.sampled_from(["user", "assistant", "assistant", "narrator"]), texts), max_size=5)
masks = st.text("01", max_size=90)


@given(
    st.lists(chats.map(lambda messages: {"messages": messages}), min_size=1, max_size=14)
    | st.lists(masks.map(lambda mask: labelled("x" * len(mask), mask)), min_size=1, max_size=14),
    st.sampled_from(["truncate", "drop", "split", "split_turns"]),
    st.integers(1, 5),
)
def test_labels_and_counts_are_the_same_for_any_batch_size(rows, overlong, size):
    settings = Settings(max_length=64, overlong_strategy=overlong, assistant_only_loss=True, on_bad_rows="drop")
    pipeline = Pipeline(TOKENIZER, settings, list(rows[0]), "train", Origin())
    whole, counts = pipeline.run(RawRows(rows, 0))
    parts = [pipeline.run(RawRows(rows[at : at + size], at)) for at in range(0, len(rows), size)]
    assert [row for fitted, _ in parts for row in fitted.table().to_pylist()] == whole.table().to_pylist()
    assert [row for fitted, _ in parts for row in fitted.rows] == whole.rows.tolist()
    assert sum((part for _, part in parts), Counts()) == counts
    assert counts.rows_in == len(rows) == counts.rows_kept + counts.rows_dropped


def test_counts_add_up_each_by_its_rule():
    a = Counts(loss_on="first", engine="old", length_to_reach_answers=5, length_to_keep_answers=9, notes=["x"])
    b = Counts(loss_on="second", engine="new", length_to_reach_answers=7, length_to_keep_answers=8, notes=["x", "y"])
    expected = Counts(
        loss_on="first", engine="new", length_to_reach_answers=7, length_to_keep_answers=9, notes=["x", "y"]
    )
    assert a + b == expected == Counts() + expected + Counts()


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_the_advised_length_is_the_least_that_reaches_the_answer(mode):
    rows = [{"input_ids": [5] * 9, "labels": [-100] * 4 + [5] + [-100] * 4}, {"input_ids": [5, 6], "labels": [5, 6]}]
    report = prepare(rows, chatml_tokenizer(), max_length=3, truncation_mode=mode, max_masked_fraction=1).report
    assert report.length_to_reach_answers == {"keep_start": 5, "keep_end": 6}[mode]


def test_rows_that_come_packed_are_counted_once_under_wrapped():
    rows = [{"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}]
    assert prepare(rows, chatml_tokenizer(), packing=True, packing_strategy="wrapped").report.trained_tokens == 2

import json
import re
from itertools import accumulate, pairwise

import pytest
from helpers import chat, prepare, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from recording import Recording, sharded_stream, token_rows
from vocabularies import chatml_tokenizer

from trl_ext import DataError, MaskedDataError, load_data
from trl_ext.errors import DataWarning
from trl_ext.report.report import Report

TOKENIZER, SHARES = chatml_tokenizer(), {"short": 0.8, "long": 0.2}


def source(name, token, lengths):
    """A row is its source's token, its own number, and then that token again. All but the first are trained."""
    return [
        {"input_ids": [token, 100 + n] + [token] * (length - 1), "origin": name} for n, length in enumerate(lengths)
    ]


ROWS = source("short", 10, [2, 3, 4] * 10) + source("long", 11, [30, 40] * 10)


def documents(prepared):
    found = []
    for row in prepared.dataset:
        edges = [0, *accumulate(row.get("seq_lengths", [len(row["input_ids"])]))]
        found += [row["input_ids"][a:b] for a, b in pairwise(edges)]
    return found


def tokens_of(found, token):
    return sum(len(ids) - 1 for ids in found if ids[0] == token)


def mixed(rows=ROWS, shares=SHARES, **options):
    return prepare(rows, TOKENIZER, source_column="origin", source_shares=shares, **options)


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(1, 30), min_size=1, max_size=15), st.integers(1, 9)), min_size=2, max_size=3
    ),
    st.booleans(),
)
def test_each_source_has_its_share_and_no_row_is_left_out(sources, packing):
    rows = [row for n, (lengths, _) in enumerate(sources) for row in source(f"s{n}", 10 + n, lengths)]
    prepared = mixed(rows, {f"s{n}": share for n, (_, share) in enumerate(sources)}, packing=packing)
    found, report = documents(prepared), prepared.report
    assert {tuple(ids) for ids in found} == {tuple(row["input_ids"]) for row in rows}
    assert (report.examples, report.trained_tokens) == (len(found), sum(len(ids) - 1 for ids in found))
    for n, (lengths, share) in enumerate(sources):
        assert tokens_of(found, 10 + n) / report.trained_tokens == pytest.approx(
            share / sum(s for _, s in sources), abs=0.01
        )
        assert report.sources[f"s{n}"].passes == tokens_of(found, 10 + n) / sum(lengths)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("end", ["repeat", "stop"])
def test_under_sequential_each_source_keeps_its_order_and_is_spread_over_the_epoch(end, streams):
    rows = source("short", 10, [2, 3, 4] * 40) + source("long", 11, [3, 5] * 30)
    prepared = mixed(
        sharded_stream(rows) if streams else rows,
        on_source_end=end,
        packing=True,
        packing_strategy="sequential",
        max_length=64,
    )
    found = documents(prepared)
    for token, size in ((10, 120), (11, 60)):
        numbers = [ids[1] - 100 for ids in found if ids[0] == token]
        assert numbers == [n % size for n in range(len(numbers))]
        assert (len(numbers) >= size) == (end == "repeat" or token == 10) and (end == "repeat" or len(numbers) <= size)
    for part, tolerance in ((found, 0.01), (found[: len(found) // 2], 0.03)):
        assert tokens_of(part, 10) / (tokens_of(part, 10) + tokens_of(part, 11)) == pytest.approx(0.8, abs=tolerance)
    assert prepared.report.share_of("short") == pytest.approx(0.8, abs=0.01) and prepared.report.rows_in == 180
    assert prepared.report.sources["short"].trained_tokens == tokens_of(found, 10)


def test_rows_beyond_a_share_are_counted_and_the_seed_chooses_them():
    one, two = (mixed(shares={"short": 0.3}, on_source_end="stop", seed=seed) for seed in (1, 2))
    assert one.report.rows_kept == len(one.dataset) == 50 - one.report.dropped["over_share"].count < 50
    assert one.report.share_of("long") == pytest.approx(0.7, abs=0.01) and documents(one) != documents(two)
    assert one.report.sources["long"].rows_kept == len(one.dataset) - 30


def test_unnamed_sources_divide_the_rest_as_their_tokens_do():
    rows = source("a", 10, [4] * 100) + source("b", 11, [3] * 100) + source("c", 12, [1] * 100)
    found = documents(mixed(rows, {"a": 0.2}))
    shares = [tokens_of(found, token) / sum(len(ids) - 1 for ids in found) for token in (10, 11, 12)]
    assert shares == pytest.approx([0.2, 0.6, 0.2], abs=0.01)


def test_many_passes_are_warned_of_and_the_report_shows_each_source():
    with pytest.warns(DataWarning, match="'short' makes 31.1 passes"):
        report = mixed().report
    assert re.search(r"long: 20 of 20 rows, 700 trained tokens \(20.0%\), 1 passes", str(report))
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("shares", "words"),
    [
        (SHARES | {"shrot": 0.1}, "'shrot'.*Did you mean 'short'"),
        ({"short": 1}, "'long'"),
        (SHARES | {"short.1": 0.1}, "'short.1'"),
    ],
)
def test_shares_that_do_not_fit_the_data_are_refused(shares, words, streams):
    with pytest.raises(DataError, match=words):
        documents(mixed(sharded_stream(ROWS) if streams else ROWS, shares))


def test_the_guard_judges_each_source():
    rows = [chat("Q", f"A{n}") | {"origin": "big"} for n in range(98)] + [chat("Anyone?") | {"origin": "small"}] * 2
    with pytest.raises(MaskedDataError, match="2 of the 2 train examples of the source 'small'"):
        prepare(rows, TOKENIZER, assistant_only_loss=True, source_column="origin")
    forgiven = [*rows, chat("Q", "A") | {"origin": "small"}]
    assert prepare(forgiven, TOKENIZER, assistant_only_loss=True, source_column="origin").report.rows_masked == 2


def test_each_file_of_a_list_is_a_source_and_the_cache_tells_them_apart():
    rows = [{"input_ids": row["input_ids"]} for row in ROWS]

    def load(cut):
        return load_data([write_jsonl("short.jsonl", rows[:cut]), write_jsonl("long.jsonl", rows[cut:])])

    assert [prepare(load(cut), TOKENIZER).report.sources["short"].rows_in for cut in (30, 31, 30)] == [30, 31, 30]
    for shares in (SHARES, {"short.jsonl": 4, "long": 1}, "short=0.8,long=0.2"):
        assert documents(prepare(load(30), TOKENIZER, source_shares=shares)) == documents(mixed())


@pytest.mark.parametrize("streams", [False, True])
def test_a_mixture_resumes_onto_the_same_batches_and_not_with_other_shares(streams):
    def build(shares=SHARES):
        rows = [row | {"origin": "short" if n < 5 else "long"} for n, row in enumerate(token_rows(12))]
        options = {
            "source_column": "origin",
            "source_shares": shares,
            "max_steps": 8,
            "save_strategy": "steps",
            "save_steps": 5,
        }
        return Recording(sharded_stream(rows) if streams else rows, **options)

    unbroken, resumed = build(), build()
    unbroken.train()
    resumed.train("out/checkpoint-5")
    assert resumed.seen == unbroken.seen[5:]
    with pytest.raises(DataError, match="source_shares was"):
        build({"short": 0.5, "long": 0.5}).train("out/checkpoint-5")


def test_a_stream_counts_the_rows_beyond_its_shares_and_notes_a_miss():
    prepared = mixed(sharded_stream(ROWS), on_source_end="stop")
    assert len(documents(prepared)) == prepared.report.rows_kept == 50 - prepared.report.dropped["over_share"].count
    assert "is missed by" in prepared.report.notes[-1]

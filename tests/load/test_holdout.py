"""Held-out rows are held out."""

import json

import pytest
import xxhash
from helpers import chat, config, dataset, prepare, trainer
from hypothesis import given, settings
from hypothesis import strategies as st
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data
from trl_ext.core.settings import Settings
from trl_ext.load import row_digests
from trl_ext.load.splits.holdout import hold_out

FORMS = {
    "chat": lambda prompt, answer: chat("Hi", "Hello", prompt, answer),
    "question": lambda prompt, answer: {"question": prompt, "answer": answer},
    "prompt": lambda prompt, answer: {"prompt": prompt, "completion": answer},
    "ids": lambda prompt, answer: {"input_ids": [9, 9, ord(prompt), ord(answer)], "completion_mask": [0, 0, 0, 1]},
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_that_agree_up_to_their_last_answer_stay_on_one_side(form):
    @given(st.lists(st.tuples(st.sampled_from("abcdef"), st.sampled_from("xy")), max_size=20), st.integers(0, 9))
    def check(pairs, seed):
        pairs = [("g", "x"), *pairs, ("h", "x")]
        rows = dataset([FORMS[form](*pair) | {"number": n} for n, pair in enumerate(pairs)])
        training, held_out = (list(part["number"]) for part in hold_out(rows, 0.3, Settings(seed=seed)))
        assert sorted(training + held_out) == list(range(len(pairs))) and training == sorted(training)
        assert 0 < len(held_out) <= max(1, round(0.3 * len(pairs)))
        assert {pairs[n][0] for n in training}.isdisjoint(pairs[n][0] for n in held_out)

    check()


def drawn(numbers, share, form="chat", **options):
    def row(number):
        if form == "ids":
            return {"input_ids": [9, 9, number, 5], "completion_mask": [0, 0, 0, 1]}
        return FORMS[form](f"Q{number}", "A")

    return set(hold_out(dataset([row(n) | {"number": n} for n in numbers]), share, Settings(**options))[1]["number"])


@pytest.mark.parametrize("form", FORMS)
def test_hold_outs_nest_whatever_rows_are_added_removed_or_reordered(form):
    shares = st.floats(0.05, 0.7)
    versions = st.lists(st.integers(0, 39), min_size=10, unique=True)

    @settings(max_examples=20)
    @given(versions, shares, versions, shares, st.integers(0, 9), st.randoms(use_true_random=False))
    def check(first, share, second, other_share, seed, random):
        one, other = drawn(first, share, form, seed=seed), drawn(second, other_share, form, seed=seed)
        assert len(one) == max(1, round(share * len(first)))
        assert one == drawn(random.sample(first, len(first)), share, form, seed=seed)
        assert one & set(second) <= other or other & set(first) <= one

    check()


def test_the_seed_and_the_prompt_choose_and_the_dialect_and_the_answer_dont():
    def held_out(row, **options):
        rows = dataset([row(f"Q{n}") | {"number": n} for n in range(60)])
        return set(hold_out(rows, 0.1, Settings(**options))[1]["number"])

    first = held_out(lambda prompt: chat(prompt, "A"))
    assert first == held_out(lambda prompt: {"question": prompt, "answer": "B"})
    assert first != held_out(lambda prompt: chat(prompt, "A"), seed=1)
    assert drawn(range(60), 0.1, "prompt") == drawn(range(60), 0.1, "prompt", prompt_as_chat=True)


def test_most_of_a_hold_out_stays_when_rows_are_added_and_reordered():
    before, after = drawn(range(400), 0.1), drawn(reversed(range(440)), 0.091)
    assert len(after) == 40 and len(before & after) == 40 - len(after - set(range(400))) > 30


def test_tokenized_rows_keep_the_digests_that_runs_stored():
    rows = [[1, 20, 300], [], [7]]
    expected = [xxhash.xxh3_64_intdigest(json.dumps(ids).encode()) for ids in rows]
    assert row_digests(dataset([{"input_ids": ids} for ids in rows]), Settings()) == expected


@pytest.mark.parametrize("seed", range(4))
def test_a_chat_stays_with_the_longer_ones_that_begin_with_it(seed):
    rows = [chat(*[f"Q{n}", "A", "More?", "B", "End?", "C"][:size]) for n in range(4) for size in (2, 4, 6)]
    _, held_out = hold_out(dataset(rows), 0.25, Settings(seed=seed))
    assert len(held_out) == 3 and len({row["messages"][0]["content"] for row in held_out}) == 1


def test_one_prompt_throughout_is_refused():
    rows = [chat("A poem?", f"Poem {n}") for n in range(10)]
    with pytest.raises(DataError, match="All 10 rows have the same prompt.*hold_out_by='row'"):
        prepare(rows, chatml_tokenizer(), eval_fraction=0.2)
    assert len(prepare(rows, chatml_tokenizer(), eval_fraction=0.2, hold_out_by="row").dataset) == 8


def test_the_trainer_holds_rows_out_and_evaluates_on_them():
    rows = [chat(f"Q{n % 10}", "A") for n in range(20)]
    run = trainer(rows, eval_fraction=0.2, eval_strategy="epoch")
    assert (len(run.train_dataset), len(run.eval_dataset)) == (16, 4)
    assert "also_in_train" not in run.data_reports["eval"].events
    with pytest.raises(ValueError, match="eval_fraction and eval_dataset both"):
        trainer(rows, eval_rows=rows, eval_fraction=0.2)
    with pytest.raises(ValueError, match="between 0 and 1"):
        config(eval_fraction=1.5)


def test_the_trainer_evaluates_on_the_loaded_rows_that_a_split_column_marks():
    run = trainer(load_data([chat(f"Q{n}", "A") | {"split": "dev" if n < 2 else "train"} for n in range(7)]))
    assert (len(run.train_dataset), len(run.eval_dataset)) == (5, 2)


def questions(rows):
    return {message["content"] for row in rows for message in row["messages"] if message["content"].startswith("Q")}


def test_rows_are_compared_as_they_are_trained():
    untrained = [chat(f"Q{n // 2}", "A", f"And {n}?", "B") for n in range(40)]
    for row in untrained:
        row["messages"][-1]["weight"] = 0
    with_and_without = [chat(f"Q{n // 2}", "A", system="S" if n % 2 else None) for n in range(40)]
    for rows in (untrained, with_and_without):
        training, held_out = hold_out(dataset(rows), 0.2, Settings(system_prompt="S"))
        assert len(held_out) == 8 and questions(training).isdisjoint(questions(held_out))


@pytest.mark.parametrize("seed", range(5))
def test_a_greeting_that_opens_many_chats_is_trained_and_joins_none(seed):
    rows = [chat("Hi", "Hello"), *(chat("Hi", "Hello", f"Q{n}", "A") for n in range(9))]
    training, held_out = hold_out(dataset(rows), 0.4, Settings(seed=seed))
    assert len(held_out) == 4 and training[0] == rows[0]

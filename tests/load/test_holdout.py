"""Held-out rows are held out."""

import pytest
from helpers import chat, config, dataset, prepare, trainer
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data
from trl_ext.core.settings import Settings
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


@pytest.mark.parametrize("load", [dataset, load_data])
def test_the_trainer_evaluates_on_the_rows_that_a_split_column_marks(load):
    run = trainer(load([chat(f"Q{n}", "A") | {"split": "dev" if n < 2 else "train"} for n in range(7)]))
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

import json
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from datasets import IterableDataset
from helpers import chat, config, dataset, numbered_chats, prepare, say, trainer
from hypothesis import given
from hypothesis import strategies as st
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from vocabularies import chatml_tokenizer, tokenizer

from trl_ext import DataError, MaskedDataError, count_tokens, prepare_dataset
from trl_ext.errors import DataWarning

GOOD, MASKED = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {"input_ids": [5, 6, 7], "labels": [5, -100, -100]}
SKIP = {"dataset_kwargs": {"skip_prepare_dataset": True}}


def test_the_message_gives_causes_rows_and_a_length_that_works():
    rows = [chat("x" * 90, "y" * 20), chat("Hi", "A"), chat("Anyone?"), chat("x" * 120, "y")]
    with pytest.raises(MaskedDataError) as raised:
        trainer(rows, assistant_only_loss=True, max_length=64)
    error = pickle.loads(pickle.dumps(raised.value))
    reach, whole = error.report.length_to_reach_answers, error.report.length_to_keep_answers
    assert str(error).splitlines()[:4] == [
        "3 of 4 train examples (75%) have no token to train on; max_masked_fraction is 0.1.",
        "  2  the answer lies beyond max_length=64   rows 0, 3",
        f"       max_length={reach} keeps a part of every answer; {whole} keeps all of them whole.",
        "  1  there is no assistant turn   row 2",
    ]

    def report(length):
        return prepare(
            rows, chatml_tokenizer(), assistant_only_loss=True, max_length=length, max_masked_fraction=1
        ).report

    assert (report(reach - 1).rows_kept, report(reach).rows_kept) == (2, 3)
    assert (report(whole - 1).tokens_lost, report(whole).tokens_lost) == (1, 0)
    assert json.loads(Path("out/data_report.json").read_text())["splits"]["train"]["failure"] == str(error)


def test_at_the_limit_rows_are_dropped_with_one_warning_and_above_it_the_run_stops():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        built = trainer([GOOD] * 9 + [MASKED])
    assert [str(w.message).splitlines()[0] for w in caught if w.category is DataWarning] == [
        "Dropped 1 of 10 train rows:"
    ]
    assert len(built.train_dataset) == 9
    saved = json.loads(Path("out/data_report.json").read_text())
    assert (saved["format_version"], saved["splits"]["train"]["trained_tokens"]) == (1, 18)
    with pytest.raises(MaskedDataError, match="masked in the input"):
        trainer([GOOD] * 8 + [MASKED])


@pytest.mark.parametrize(
    ("rows", "options"), [([MASKED], {}), ([GOOD], {"min_tokens": 9}), ([{"text": ""}], {}), ([], {})]
)
def test_with_nothing_left_it_always_raises(rows, options):
    with pytest.raises(MaskedDataError):
        trainer(rows, max_masked_fraction=1, **options)


def test_each_evaluation_set_is_guarded_also_when_given_late():
    with pytest.raises(MaskedDataError, match="1 of 1 hard examples"):
        trainer([GOOD], eval_rows={"easy": dataset([GOOD]), "hard": dataset([MASKED])})
    with pytest.raises(MaskedDataError, match="eval examples"):
        trainer([GOOD]).evaluate(dataset([MASKED]))


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize(
    ("strategy", "expected", "lost"),
    [
        ("truncate", [[1, 2, 3, 4], [20, 21]], 6),
        ("drop", [[20, 21]], 10),
        ("split", [[1, 2, 3, 4], [9, 10], [20, 21]], 4),
    ],
)
def test_overlong_strategies(packing, strategy, expected, lost):
    rows = [
        {"input_ids": list(range(1, 11)), "labels": [-100, 2, 3, 4, -100, -100, -100, -100, 9, 10]},
        {"input_ids": [20, 21], "labels": [20, 21]},
    ]
    prepared = prepare(rows, chatml_tokenizer(), max_length=4, overlong_strategy=strategy, packing=packing)
    assert sum(prepared.dataset["input_ids"], []) == sum(expected, [])
    assert (prepared.report.tokens_lost, prepared.report.fragments_dropped) == (lost, strategy == "split")
    with pytest.raises(DataError, match="row 0. max_length=10 keeps"):
        prepare(rows, chatml_tokenizer(), max_length=4, overlong_strategy="error", packing=packing)


def test_bfd_split_warns_of_answers_cut_from_their_prompts_but_not_of_plain_text():
    options = {"max_length": 64, "packing": True, "packing_strategy": "bfd_split"}
    with pytest.warns(DataWarning, match="1  split so that an answer is trained without all of its prompt"):
        prepare([chat("x" * 200, "y" * 9), chat("Hi", "A")], chatml_tokenizer(), assistant_only_loss=True, **options)
    assert list(prepare([{"text": "x" * 200}], chatml_tokenizer(), **options).report.events) == ["split"]


def test_every_row_and_token_is_kept_or_counted():
    tok, args = chatml_tokenizer(), config(max_masked_fraction=1, on_bad_rows="drop", assistant_only_loss=True)
    turn = st.builds(
        say, st.sampled_from(["user", "assistant", "assistant", "narrator"]), st.integers(0, 60).map("x".__mul__)
    )

    @given(
        st.lists(st.lists(turn, max_size=5), max_size=8),
        st.sampled_from(["truncate", "drop", "split", "split_turns"]),
        st.sampled_from([None, "bfd", "sequential", "wrapped"]),
        st.sampled_from([None, 100]),
        st.booleans(),
    )
    def check(conversations, overlong, packing, max_tokens, answers_only):
        vars(args).update(
            max_length=64,
            overlong_strategy=overlong,
            max_tokens=max_tokens,
            packing=bool(packing),
            packing_strategy=packing or "bfd",
        )
        args.assistant_only_loss = answers_only  # with it, no example's first token has a label to lose or keep
        rows = [{"messages": messages} for messages in conversations] + [chat("Hi", "A")]
        prepared = prepare_dataset(dataset(rows), tok, args)
        report, examples = prepared.report, prepared.dataset.to_list()
        assert report.rows_in == len(rows) == report.rows_kept + sum(tally.count for tally in report.dropped.values())
        assert report.tokens == sum(len(example["input_ids"]) for example in examples)
        assert report.tokens + report.tokens_lost == sum(length * count for length, count in report.lengths.items())
        assert max(len(example["input_ids"]) for example in examples) <= 64
        labels = DataCollatorForLanguageModeling(0, padding_free=True)(examples)["labels"]
        assert report.trained_tokens == (labels != -100).sum()

    check()


def test_length_filters_are_inclusive_and_are_not_masked_rows():
    rows = [{"text": "x" * length} for length in (0, 2, 3, 5, 6)]  # each gets an EOS
    prepared = prepare(rows, chatml_tokenizer(), min_tokens=4, max_tokens=6, max_masked_fraction=0)
    assert list(map(len, prepared.dataset["input_ids"])) == [4, 6]
    assert {cause: tally.rows for cause, tally in prepared.report.dropped.items()} == {
        "below_min_tokens": [0, 1],
        "above_max_tokens": [4],
    }


@pytest.mark.parametrize("family", ["llama", "sentencepiece"])
def test_count_tokens_equals_tokenize(family):
    tok, texts = tokenizer(family=family), ["", " Hello  world\n", "🙂<|eot_id|></s>"] * 400
    assert count_tokens(iter(texts), tok) == [len(tok.tokenize(text)) for text in texts]
    with pytest.raises(DataError, match=r"texts\[1200\] is NoneType"):
        count_tokens([*texts, None], tok)


def masking_collator(after=0):
    calls = []

    def collate(rows):
        batch = DataCollatorForLanguageModeling(0)(rows)
        calls.append(torch.rand(1))
        return batch | {"labels": batch["labels"].fill_(-100)} if len(calls) > after else batch

    return collate


@pytest.mark.parametrize(
    "build",
    [
        lambda: trainer(dataset([MASKED] * 5).to_iterable_dataset(), max_steps=1),
        lambda: trainer([GOOD] * 5, given={"data_collator": masking_collator()}),
        lambda: trainer([MASKED] * 5, **SKIP),
        lambda: trainer([MASKED] * 5, padding_free=True, max_length=None, **SKIP),
        lambda: trainer(dataset([MASKED] * 5).to_iterable_dataset(), max_steps=1, **SKIP),
        lambda: trainer([GOOD] * 5, response_template="A:", **SKIP),
        lambda: trainer([GOOD], eval_rows=[MASKED] * 5, **SKIP),
    ],
    ids=[
        "stream",
        "collator",
        "skipped",
        "skipped and flattened",
        "skipped stream",
        "skipped with a marker",
        "skipped eval",
    ],
)
def test_labels_that_come_late_are_checked_before_step_one(build):
    with pytest.raises(MaskedDataError, match="5 of 5 (train|eval) examples"):
        build()


def test_sampling_batches_uses_up_neither_rows_nor_random_numbers():
    rows = [{"input_ids": [5, 6, 10 + n], "labels": [5, 6, 10 + n]} for n in range(4)]
    trainer(rows)
    expected = torch.get_rng_state()
    built = trainer(
        dataset(rows).to_iterable_dataset(), given={"data_collator": masking_collator(99)}, max_steps=1, **SKIP
    )
    assert torch.equal(torch.get_rng_state(), expected)
    assert next(iter(built.get_train_dataloader()))["input_ids"][:, 2].tolist() == [10, 11, 12, 13]


def test_a_run_that_stops_having_labels_is_stopped():
    built = trainer([GOOD] * 8, given={"data_collator": masking_collator(after=4)}, max_steps=100)
    with pytest.raises(MaskedDataError, match="20 train steps in a row"):
        built.train()
    assert 20 <= built.state.global_step < 25


def test_a_stream_is_guarded_as_it_runs():
    def rows():
        yield from [GOOD] * 1000
        while True:
            yield MASKED

    built = trainer(IterableDataset.from_generator(rows), max_steps=50, per_device_train_batch_size=250)
    with pytest.raises(MaskedDataError, match="1,000 of 2,000 train examples read so far"):
        built.train()
    built = trainer(
        IterableDataset.from_generator(rows), max_steps=50, per_device_train_batch_size=250, max_masked_fraction=1
    )
    with pytest.raises(MaskedDataError, match="were all dropped"):
        built.train()


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([{"text": "Q A"}], {"completion_only_loss": True}, "response_template"),
        ([{"input_ids": [1, 2]}], {"assistant_only_loss": True}, "doesn't say where"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, "row 0: 'labels' covers 1 tokens and 'input_ids' has 2"),
        ([{"body": "x"}], {}, r"unknown columns \['body'\]"),
        ([{"text": "x"}, {"text": None}], {}, "row 1: 'text' is null"),
        ([{"messages": []}, *numbered_chats(1)], {}, "row 0: 'messages' is null or empty"),
    ],
)
def test_data_that_cant_mean_what_the_options_ask_is_refused(rows, options, words):
    with pytest.raises(DataError, match=words):
        trainer(rows, **options)

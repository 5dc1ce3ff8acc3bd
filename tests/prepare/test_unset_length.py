"""With max_length unset, nothing is cut or dropped."""

import json
from functools import cache

import pytest
from helpers import chat, prepare, trained_runs, trainer, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import chatml_tokenizer, small_tokenizer, template, tiny_model

from trl_ext import DataError, MaskedDataError, load_data
from trl_ext.cli import main

END = "<|im_end|>"
TOK = chatml_tokenizer()


def with_context(tokens):
    """`prepare_dataset` has no model, and asks the tokenizer."""
    tok = chatml_tokenizer()
    tok.model_max_length = tokens
    return tok


def documents(dataset):
    for row in dataset:
        ids = iter(row["input_ids"])
        yield from ([next(ids) for _ in range(size)] for size in row.get("seq_lengths", [len(row["input_ids"])]))


def test_an_answer_behind_a_long_prompt_is_trained_and_nothing_else():
    [example] = prepare([chat("Tide?", "Dawn.", system="x" * 5000)], TOK).dataset
    assert trained_runs(example, TOK) == [f"Dawn.{END}"] and len(example["input_ids"]) > 5000


@given(st.lists(st.integers(1, 200), min_size=1, max_size=4), st.sampled_from(["text", "input_ids"]))
def test_a_plain_document_is_split_and_loses_no_token(sizes, column):
    tok, texts = with_context(32), ["x" * size for size in sizes]
    whole = [tok.encode(text + END) for text in texts]
    prepared = prepare([{column: row} for row in (texts if column == "text" else whole)], tok)
    assert sum(prepared.dataset["input_ids"], []) == sum(whole, [])
    assert max(map(len, prepared.dataset["input_ids"])) <= 32 and prepared.report.tokens_lost == 0


@pytest.mark.parametrize(("context", "size"), [(100_000, 2048), (512, 512)])
def test_documents_are_split_at_2048_or_the_models_context(context, size):
    model = tiny_model(TOK, max_position_embeddings=context)
    assert len(trainer([{"text": "x" * 5000}], TOK, model, share_prefixes=False).train_dataset[0]["input_ids"]) == size


@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "sequential", "shared_prefix"])
def test_a_chat_longer_than_a_pack_is_a_pack_of_its_own(strategy, as_stream):
    rows = [chat("x" * 3000 + str(n), "A") if n % 7 == 3 else chat("x" * 300, str(n)) for n in range(20)]
    data = load_data(rows).to_iterable_dataset() if as_stream else rows
    prepared = prepare(data, TOK, packing=True, packing_strategy=strategy)
    packs = list(prepared.dataset)
    assert sorted(documents(packs)) == sorted(TOK.apply_chat_template(row["messages"])["input_ids"] for row in rows)
    assert [len(pack["seq_lengths"]) for pack in packs if max(pack["seq_lengths"]) > 2048] == [1, 1, 1]
    assert as_stream or 0.5 < prepared.report.fill <= 1


def test_a_chat_beyond_the_context_is_cut_between_turns():
    row = chat(*(text for n in range(30) for text in (f"Q{n}", f"A{n}")), system="S")
    prepared = prepare([row], with_context(100))
    runs = [run for example in prepared.dataset for run in trained_runs(example, TOK)]
    assert runs == [f"A{n}{END}" for n in range(30)] and max(map(len, prepared.dataset["input_ids"])) <= 100
    assert list(prepared.report.events) == ["split_between_turns"]


@pytest.mark.parametrize(
    "row",
    [
        chat("Q", "A", "x" * 200, "B"),
        {"prompt": "x" * 200, "completion": "y"},
        {"input_ids": [5] * 200, "completion_mask": [0] * 199 + [1]},
    ],
    ids=["chat", "prompt and completion", "ids"],
)
def test_what_still_cant_fit_is_refused_or_dropped_if_asked(row):
    short = {name: value[-2:] if name != "messages" else value[:2] for name, value in row.items()}
    with pytest.raises(DataError, match=r"1 of 2 train rows don't fit the model's context of 100 .* row 1\."):
        prepare([short, row], with_context(100))
    report = prepare([short, row], with_context(100), overlong_strategy="drop").report
    lost = (
        report.events["example_dropped"] if "messages" in row else report.dropped["overlong"]
    )  # the rest of a chat stays
    assert lost.rows == [1]


def test_check_takes_the_context_from_the_config(capsys):
    tiny_model(TOK, "llama", max_position_embeddings=100).config.save_pretrained("model")
    TOK.save_pretrained("model")
    flags = ["check", "--model_name_or_path=model", "--json", "--dataset_name"]
    assert main([*flags, write_jsonl("a.jsonl", [{"text": "x" * 250}])]) == 0
    assert json.loads(capsys.readouterr().out)["splits"]["train"]["examples"] == 3
    assert main([*flags, write_jsonl("b.jsonl", [chat("x" * 250, "A")])]) == 1


def test_a_length_that_is_set_truncates_and_none_sets_no_limit():
    rows = [{"text": "x" * 3000}]
    assert [len(ids) for ids in prepare(rows, TOK, max_length=1024).dataset["input_ids"]] == [1024]
    assert [len(ids) for ids in prepare(rows, TOK, max_length=None).dataset["input_ids"]] == [3001]


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_with_the_loss_on_every_token_a_chat_whose_answer_is_cut_off_is_fully_masked(mode):
    row = chat("x" * 200, "A") if mode == "keep_start" else chat("Q", "A", "x" * 200)
    options = {"assistant_only_loss": False, "truncation_mode": mode}
    with pytest.raises(MaskedDataError, match="the answer lies beyond max_length=100") as raised:
        prepare([row], TOK, max_length=100, **options)
    reach = raised.value.report.length_to_reach_answers
    assert prepare([row], TOK, max_length=reach, **options).report.trained_tokens == reach - 1
    with pytest.raises(MaskedDataError):
        prepare([row], TOK, max_length=reach - 1, **options)
    with pytest.raises(MaskedDataError, match="there is no assistant turn"):
        prepare([chat("Anyone?")], TOK, **options)


def test_unrolling_is_reported_with_its_cost():
    tok = small_tokenizer(template("qwen3_5_nothink"))

    @cache
    def report(answers, **options):
        prepared = prepare([chat(*(text for n in range(answers) for text in ("Q", "A")))], tok, **options)
        assert sum(len(trained_runs(example, tok)) for example in prepared.dataset) == answers
        return prepared.report

    assert report(40).unroll_multiple == pytest.approx(report(40).tokens / report(40, unroll_reasoning=False).tokens)
    assert "x the tokens; unroll_reasoning=False" in str(report(2)) and list(report(40).events) == ["unrolled"]

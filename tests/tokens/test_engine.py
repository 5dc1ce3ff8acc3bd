"""The fast paths of preparation against their references."""

import json
import random
import sys

import pytest
from helpers import chat, numbered_chats, prepare
from tokenizers import normalizers
from transformers import PreTrainedTokenizerFast
from vocabularies import chatml_tokenizer, small_tokenizer, tokenizer

from trl_ext.tokens import engine

WORDS = [
    "The",
    " tide",
    "\n",
    "\n\n",
    "  ",
    "1234567",
    " é",
    "e\u0301",
    "🙂",
    " 潮",
    "don't",
    "'S",
    "<<2+2=4>>",
    "\r\n",
    "\u2028",
    "!?",
    "שלום",
]


@pytest.fixture
def any_size_pays(monkeypatch):
    monkeypatch.setattr(engine, "CHARACTERS_TO_REPAY_LOADING", 0)


def mixed_chats(count):
    draw = random.Random(0)
    return [
        chat(*("".join(draw.choices(WORDS, k=draw.randint(0, 12))) for _ in range(draw.choice([2, 4]))))
        for _ in range(count)
    ]


def both(rows, own, **options):
    fast, reference = (prepare(rows, own, tokenizer_engine=name, **options) for name in ("auto", "tokenizers"))
    assert fast.dataset[:] == reference.dataset[:]
    assert reference.report.engine == "tokenizers"
    return fast.report


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_the_fast_engine_gives_the_references_ids_and_labels(any_size_pays, name):
    pytest.importorskip("fastokens")
    assert both(mixed_chats(1200), tokenizer(name), assistant_only_loss=True).engine == "fastokens"


def test_small_data_does_not_load_it():
    assert both(mixed_chats(5), tokenizer()).engine == "tokenizers"


def test_without_the_wheels_the_result_is_the_same(any_size_pays, monkeypatch):
    expected = prepare(mixed_chats(50), chatml_tokenizer(), assistant_only_loss=True).dataset[:]
    for name in ("fastokens", "minijinja"):
        monkeypatch.setitem(sys.modules, name, None)
    prepared = prepare(mixed_chats(50), chatml_tokenizer(), assistant_only_loss=True)
    assert (prepared.dataset[:], prepared.report.engine) == (expected, "tokenizers")
    assert "not usable here" in prepared.report.notes[0]


def test_an_unsupported_tokenizer_or_a_byte_it_lacks_falls_back(any_size_pays):
    own = chatml_tokenizer()
    own.backend_tokenizer.normalizer = normalizers.BertNormalizer()
    assert both(mixed_chats(20), own, assistant_only_loss=True).engine == "tokenizers"
    both([chat("Q\x04", "A\x04!")], tokenizer("smollm2"), assistant_only_loss=True)


class Shouting(PreTrainedTokenizerFast):
    """Does something in Python that its `tokenizer.json` doesn't show."""

    def __call__(self, text, **options):
        return super().__call__([own.replace("é", "E") for own in text] if isinstance(text, list) else text, **options)


@pytest.mark.parametrize("first_odd_row", [0, 1500])
def test_a_mismatch_early_or_late_leaves_only_the_references_ids(any_size_pays, first_odd_row):
    pytest.importorskip("fastokens")
    own = Shouting(tokenizer_object=chatml_tokenizer().backend_tokenizer, eos_token="<|im_end|>")
    report = both([{"text": f"cafe {n}" if n < first_odd_row else f"café {n}"} for n in range(1600)], own)
    assert report.engine == "tokenizers" and "other ids" in json.dumps(report.notes)


def test_minijinja_never_decides_the_text():
    # Python spells a list with single quotes and strips \x1c; MiniJinja need not do either.
    source = "{{ ['a', none] }}{% for m in messages %}<|{{ m.role }}|>{{ m.content | trim }}<|eos|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    for text in (source, source.removeprefix("{{ ['a', none] }}")):
        own, rows = small_tokenizer(text), [chat("Q", "A"), chat("Q", "B"), chat("Q\x1c", "A")]
        assert prepare(rows, own).dataset["input_ids"] == [
            own.apply_chat_template(row["messages"])["input_ids"] for row in rows
        ]


@pytest.mark.parametrize("strategy", ["bfd", "sequential"])
def test_num_proc_never_changes_the_result(strategy):
    options = {"packing": True, "packing_strategy": strategy, "max_length": 80, "assistant_only_loss": True}
    rows = numbered_chats(2500) + [chat("No answer")]
    one, three = (prepare(rows, chatml_tokenizer(), dataset_num_proc=count, **options) for count in (None, 3))
    assert (one.dataset[:], one.report) == (three.dataset[:], three.report)

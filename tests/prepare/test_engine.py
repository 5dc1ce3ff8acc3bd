"""The fast paths of preparation against their references."""

import json
import os
import random
import sys
from pathlib import Path

import pytest
from helpers import chat, numbered_chats, prepare, say
from tokenizers import normalizers
from transformers import PreTrainedTokenizerFast
from vocabularies import chatml_tokenizer, small_tokenizer, tokenizer

from trl_ext.prepare.tokens import engine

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

    def text():
        return "".join(draw.choices(WORDS, k=draw.randint(0, 12)))

    def answer():
        return said if (said := text()).strip() else said + "A"

    return [chat(*(text() if n % 2 == 0 else answer() for n in range(draw.choice([2, 4])))) for _ in range(count)]


def both(rows, tok, **options):
    fast, reference = (prepare(rows, tok, tokenizer_engine=name, **options) for name in ("auto", "tokenizers"))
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
    tok = chatml_tokenizer()
    tok.backend_tokenizer.normalizer = normalizers.BertNormalizer()
    assert both(mixed_chats(20), tok, assistant_only_loss=True).engine == "tokenizers"
    both([chat("Q\x04", "A\x04!")], tokenizer("smollm2"), assistant_only_loss=True)


class Shouting(PreTrainedTokenizerFast):
    """Does something in Python that its `tokenizer.json` doesn't show."""

    def __call__(self, text, **options):
        shouted = (
            [item.replace("é", "E").replace("Shout", "SHOUT") for item in text] if isinstance(text, list) else text
        )
        return super().__call__(shouted, **options)


@pytest.mark.parametrize("first_odd_row", [0, 1500])
def test_a_mismatch_early_or_late_leaves_only_the_references_ids(any_size_pays, first_odd_row):
    pytest.importorskip("fastokens")
    tok = Shouting(tokenizer_object=chatml_tokenizer().backend_tokenizer, eos_token="<|im_end|>")
    # No sample holds the first row, so only tokenizing everything again mends it.
    texts = [f"{'cafe' if n < first_odd_row else 'café'} {n} {'and ' * 50}" for n in range(1600)]
    report = both([{"text": text} for text in ["Shout!", *texts]], tok)
    assert report.engine == "tokenizers" and "other ids" in json.dumps(report.notes)


TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>CONTENT<|eos|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        ("{{ m.content | trim }}", "A\x1c"),  # only Python strips this
        ("{{ m.content | replace('tide', 'TIDE') }}", "The tide"),  # the learned pieces don't show this
        ("{{ m.content }}{{ '!' if m.content[:1].isdecimal() }}", "1"),  # MiniJinja lacks the method
        ("{{ m.content }}{{ '!' if m.content[:1] != m.content[:1] | trim }}", "\x1cA"),
    ],
)
def test_neither_the_learned_pieces_nor_minijinja_decide_the_text(content, answer):
    tok, rows = small_tokenizer(TURNS.replace("CONTENT", content)), [chat("Q", "A"), chat("Q", "B"), chat("Q", answer)]
    assert prepare(rows, tok).dataset["input_ids"] == [
        tok.apply_chat_template(row["messages"])["input_ids"] for row in rows
    ]


def test_a_template_on_which_the_two_jinjas_disagree_is_noticed_on_its_first_row():
    # Only Python spells that number so.
    tok = small_tokenizer(
        TURNS.replace("CONTENT", "{{ m.content }}{{ '!' if m.content == 'A' and 1.0e16 | string == '1e+16' }}")
    )
    rows = [chat("Q", "A")] * 3
    assert (
        prepare(rows, tok, assistant_only_loss=False).dataset["input_ids"]
        == [tok.apply_chat_template(rows[0]["messages"])["input_ids"]] * 3
    )


class Witness(PreTrainedTokenizerFast):
    """Leaves a file for each process that renders with it."""

    def apply_chat_template(self, *args, **kwargs):
        Path(f"{os.getpid()}.pid").touch()
        return super().apply_chat_template(*args, **kwargs)


@pytest.mark.parametrize("strategy", ["bfd", "sequential"])
def test_num_proc_uses_workers_and_never_changes_the_result(strategy):
    plain = chatml_tokenizer()
    tok = Witness(
        tokenizer_object=plain.backend_tokenizer, eos_token=plain.eos_token, chat_template=plain.chat_template
    )
    options = {
        "packing": True,
        "packing_strategy": strategy,
        "max_length": 80,
        "assistant_only_loss": True,
        "on_bad_rows": "drop",
    }
    rows = numbered_chats(2500) + [chat("No answer"), {"messages": [say("narrator", "N")]}]
    one, three = (prepare(rows, tok, dataset_num_proc=count, **options) for count in (None, 3))
    assert (one.dataset[:], one.report) == (three.dataset[:], three.report)
    assert len(list(Path().glob("*.pid"))) > 1

import random

import pytest
from helpers import chat, prepare
from vocabularies import tokenizer

from trl_ext.prepare.tokens import encoder, engine, long_texts

draw = random.Random(0)
TEXTS = {
    "words": " ".join(
        draw.choices(["tide", "It's", "1234567", "é", "\n\n", "  ", "🙂", "<|im_end|>", "e\u0301"], k=4000)
    ),
    "no spaces": "".join(draw.choices("潮汐は月に従う。", k=12_000)),
    "one letter": "b" + "a" * 12_000,
    "digits": "".join(draw.choices("0123456789", k=12_000)),
    "white space": "a" + " " * 7001 + "\n" * 5000 + "b",
}


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "mistral_v3"])
def test_a_text_in_pieces_gives_the_whole_texts_ids_and_labels(name, monkeypatch):
    tok = tokenizer(name)

    def prepared():
        sets = [[{"text": text} for text in TEXTS.values()], [chat(text, "A", "Q", text) for text in TEXTS.values()]]
        return [
            prepare(rows, tok, max_length=None, assistant_only_loss="messages" in rows[0]).dataset[:] for rows in sets
        ]

    whole = prepared()
    for module in (long_texts, engine, encoder):
        monkeypatch.setattr(module, "PIECE_CHARACTERS", 2500)
    assert len(list(engine.Engine(tok, allow_fast=False).pieces(TEXTS["words"]))) > 3
    assert prepared() == whole

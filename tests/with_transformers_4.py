"""Not among the default tests: `make transformers4` runs it."""

import json
import os

import pytest
import torch
from helpers import chat, python
from saved_runs import lora, tune
from transformers import AutoTokenizer
from vocabularies import SMOLLM, chatml_tokenizer, tiny_model, tokenizer

import trl_ext

PROMPT = "Say 'aye' {{ always }}\n\\ café"
MESSAGES = chat("When does the 06:40 ferry leave?  ¿Sí? " * 4, " At 06:40.\nSharp.")["messages"]
READ = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57.")
tok, model = (kind.from_pretrained("plain") for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM))
messages = json.loads(sys.argv[1])
ids = tok.apply_chat_template(messages, return_tensors="pt")
model.generate(**tok("Hello", return_tensors="pt"), max_new_tokens=1)
text = tok.encode(messages[0]["content"])
print(json.dumps({"chat": ids[0].tolist(), "text": text, "loss": model(ids, labels=ids).loss.item()}))
"""
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BY_LAYER = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 50.0, "short_factor": [1.5, 2.0], "long_factor": [3.0, 9.0]}


def plain_rope(theta):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}


def sentencepiece():
    tok = tokenizer("qwen2_5", "sentencepiece")
    turns = "{% for m in messages %}[{{ m.role }}]\n{{ m.content + eos_token }}{% endfor %}"
    tok.chat_template = "{{ bos_token }}" + turns + "{% if add_generation_prompt %}[assistant]\n{% endif %}"
    return tok


def qwen():
    tok = tokenizer("qwen2_5")
    tok.extra_special_tokens = ["<|im_start|>", "<|im_end|>"]  # as on the Hub
    return tok


CASES = {
    "qwen2.5": (qwen, "qwen2", plain_rope(1e6)),
    "llama 3": (
        lambda: tokenizer("llama3_2"),
        "llama",
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    ),
    "smollm2": (lambda: AutoTokenizer.from_pretrained(SMOLLM), "llama", plain_rope(1e5)),
    "sentencepiece": (sentencepiece, "mistral", plain_rope(1e6)),
    "rope by layer": (
        chatml_tokenizer,
        "gemma3_text",
        {
            "rope_parameters": BY_LAYER,
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 8,
        },
    ),
    "longrope": (
        chatml_tokenizer,
        "phi3",
        {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}, "original_max_position_embeddings": 32},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_transformers_4_gives_the_same_ids_and_loss(name):
    make_tokenizer, architecture, sizes = CASES[name]
    tok = make_tokenizer()
    tiny_model(tok, architecture, initializer_range=0.3, **sizes).save_pretrained("base")
    tok.save_pretrained("base")
    trainer = tune("base", lora(), max_steps=1, system_prompt=PROMPT)
    trl_ext.export("out", "plain")
    tok = trainer.processing_class
    ids = tok.apply_chat_template([{"role": "system", "content": PROMPT}, *MESSAGES], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(trainer.model.eval()(input_ids=ids).logits[0, :-1], ids[0, 1:]).item()
    output = python("-c", READ, json.dumps(MESSAGES), PYTHONPATH=os.environ["TRANSFORMERS_4"]).stdout
    expected = {
        "chat": ids[0].tolist(),
        "text": tok.encode(MESSAGES[0]["content"]),
        "loss": pytest.approx(loss, abs=1e-5),
    }
    assert json.loads(output.splitlines()[-1]) == expected

"""Models with random weights, and rows of random tokens."""

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_SIZES = {  # the first two are Qwen2.5's
    "0.5B": (896, 4864, 24, 14, 2, 151_936),
    "7B": (3584, 18_944, 28, 28, 4, 152_064),
    "modest": (256, 512, 4, 4, 2, 512),
    "tiny": (32, 64, 2, 2, 1, 512),
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_RECURRENT = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
_RECURRENT |= {"linear_value_head_dim": 16, "full_attention_interval": 2, "head_dim": 32}
_FAMILIES = {"dense": ("qwen2", {}), "experts": ("qwen3_moe", _EXPERTS), "hybrid": ("qwen3_5_text", _RECURRENT)}
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer() -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.BPE({char: n for n, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special)


def random_model(size: str, dtype: torch.dtype, family: str = "dense", **changes: object) -> PreTrainedModel:
    """The same arguments give the same weights, and in float32 those are the values that bfloat16 has."""
    (*sizes, vocabulary), (architecture, own) = _SIZES[size], _FAMILIES[family]
    options = dict(zip(_NAMES, sizes, strict=True)) | own | {"tie_word_embeddings": size == "0.5B"} | changes
    config = AutoConfig.for_model(architecture, vocab_size=vocabulary, bos_token_id=None, eos_token_id=258, **options)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def random_rows(count: int, usual_length: int, prefix: int, vocabulary: int) -> Dataset:
    """After a `prefix` that all rows share, the lengths are log-normal, and the second half of each is trained."""
    draw = np.random.default_rng(0)
    shared, rows = draw.integers(259, vocabulary, prefix).tolist(), []
    for length in (usual_length * draw.lognormal(0, 0.5, count).clip(0.2, 3)).astype(int) + 2:
        ids = [*shared, *draw.integers(259, vocabulary, length).tolist(), 258]
        rows.append({"input_ids": ids, "labels": [-100] * (prefix + length // 2) + ids[prefix + length // 2 :]})
    return Dataset.from_list(rows)

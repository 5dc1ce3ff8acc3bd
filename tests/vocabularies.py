"""Real vocabularies from their makers' packages, real templates from TRL, and tiny random models."""

import copy
import re
import shutil
import sys
import tempfile
from functools import cache
from importlib import resources
from importlib.metadata import distributions
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

TEMPLATES = Path(str(resources.files("trl"))) / "chat_templates"
# These take images, and render no message whose content is a string.
NOT_FOR_TEXT = {"idefics2", "idefics3", "llava_next", "smolvlm"}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_SPECIALS = ["begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"]
LLAMA_SPECIALS += ["finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id"]


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def _packaged(package, file):
    """`make test` unpacks these packages beside the environment, as only their data files are needed."""
    found = next(distributions(name=package, path=[f"{sys.prefix}/vocabularies", *sys.path]), None)
    assert found, f"{package} is not installed; run `make test`"
    return str(found.locate_file(file))


@cache
def _vocabulary(family):
    if family == "qwen":
        file = _packaged("dashscope", "dashscope/resources/qwen.tiktoken")
        specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        backend = TikTokenConverter(file, QWEN_PATTERN, extra_special_tokens=specials).converted()
        backend.normalizer = normalizers.NFC()
        plain = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
        backend.add_tokens([AddedToken(token, normalized=False) for token in plain])
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    if family == "llama":
        file = _packaged("llama-models", "llama_models/llama3/tokenizer.model")
        backend = TikTokenConverter(file, extra_special_tokens=[f"<|{name}|>" for name in LLAMA_SPECIALS]).converted()
        bos = "<|begin_of_text|>"
        backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 128000)])
        return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token="<|eot_id|>")
    if family == "sentencepiece":
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(
                _packaged("mistral-common", "mistral_common/data/tokenizer.model.v1"), f"{folder}/tokenizer.model"
            )
            return LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    return AutoTokenizer.from_pretrained(SMOLLM)


def tokenizer(name="qwen2_5", family=None):
    """A tokenizer with the template `name`. It shares its vocabulary with others, so add no tokens to it."""
    families = {"llama": "llama", "mistr": "sentencepiece", "smoll": "smollm"}
    shared = _vocabulary(family or families.get(name[:5], "qwen"))
    tok = copy.copy(shared)
    tok._special_tokens_map = dict(shared._special_tokens_map)
    tok.chat_template = template(name)
    return tok


def small_tokenizer(source):
    """GPT-2-style bytes and no merges to speak of, with each control token that `source` spells out as one token."""
    tok = copy.deepcopy(_byte_tokenizer())
    spelled = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|</assistant>|\[/?[A-Z_]{4,}\]", source)
    tok.add_tokens([AddedToken(token, normalized=False, special=True) for token in sorted(set(spelled))])
    tok.chat_template = source
    return tok


@cache
def _byte_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=alphabet, special_tokens=["<|bos|>", "<|eos|>"], show_progress=False
    )
    backend.train_from_iterator(["user assistant system Question Answer number the and"] * 2, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|eos|>")


def chatml_tokenizer():
    """Qwen's template on the small vocabulary, for tests in which a 150,000-row output layer only costs time."""
    tok = small_tokenizer(template("qwen2_5").replace("You are Qwen, created by Alibaba Cloud. You are a helpful ", ""))
    tok.eos_token = "<|im_end|>"
    return tok


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_SIZES = {
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 16},
}


def tiny_model(tokenizer, architecture="qwen2", **overrides):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": len(tokenizer)}
    if architecture not in ("mamba", "mamba2"):
        sizes["num_attention_heads"] = 4
    if architecture not in ("gpt2", "bloom", "mpt", "mamba", "mamba2", "rwkv"):
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 8, "tie_word_embeddings": True}
    sizes |= _SIZES.get(architecture, {})
    tokens = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **sizes | tokens | overrides)
    return transformers.AutoModelForCausalLM.from_config(config)

"""Every causal architecture that transformers can build at a tiny size: a step is stock's, or packing is refused.

Too slow for `make test`: `make architectures` runs it.
"""

import copy
import warnings

import pytest
import torch
import transformers
import trl
from folds import run, sharing_rows
from helpers import write_jsonl
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vocabularies import chatml_tokenizer

from trl_ext import SFTTrainer
from trl_ext.cli import main

SIZES = {
    32: "hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim lru_width attention_hidden_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim n_inner dff ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size kv_lora_rank"
    " q_lora_rank o_lora_rank chunk_size mamba_chunk_size hidden_size_per_layer_input moe_shared_expert_intermediate_size",
    8: "head_dim global_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim"
    " rotary_dim mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim index_head_dim",
    4: "num_attention_heads n_head n_heads decoder_attention_heads num_key_value_heads num_hidden_layers n_layer n_layers"
    " num_layers decoder_layers num_experts num_local_experts n_routed_experts linear_num_key_heads linear_num_value_heads"
    " state_size ssm_state_size mamba_d_state index_n_heads",
    2: "num_experts_per_tok top_k_experts moe_topk",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    # Shorter than the longest row, and than the folded one.
    20: "sliding_window attention_chunk_size window_size attention_window_size index_topk",
    64: "max_position_embeddings n_positions mamba_d_ssm",
    320: "vocab_size vocab_size_per_layer_input",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}


def shrunk(config, sizes):
    """The arguments of a small config of this kind, without any dropout or routing noise."""
    arguments = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            arguments[name] = shrunk(value, sizes) | {"model_type": value.model_type}
        elif name in sizes and (type(value) is int or name in ("num_key_value_heads", "num_experts_per_tok")):
            arguments[name] = sizes[name]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter", "aux_loss")):
            arguments[name] = 0.0
        elif name.endswith("_token_id") and name[:3] in ("bos", "eos", "pad"):
            arguments[name] = 1
    return arguments | {"is_decoder": True} if hasattr(config, "is_decoder") else arguments


def tiny(architecture):
    kind = transformers.CONFIG_MAPPING[architecture]
    for sizes in (SIZE_OF, {name: size for name, size in SIZE_OF.items() if "layer" not in name}):
        try:
            config = kind(**shrunk(kind(), sizes))
            with torch.device("meta"):
                assert transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() < 2e7
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config)
            options = {"activation_checkpointing": False, "learning_rate": 0.01}
            return model, options, run(trl.SFTTrainer, copy.deepcopy(model), **options)
        except Exception as error:
            failure = error
    pytest.skip(f"stock TRL can't train it at this size: {failure!r:.100}")


def is_same(ours, stock):
    moved = [torch.cat([change.flatten() for change in each.moved.values()]) for each in (ours, stock)]
    return (
        ours.losses == pytest.approx(stock.losses, abs=1e-4) and (moved[0] - moved[1]).norm() <= 2e-3 * moved[1].norm()
    )


@pytest.mark.parametrize("architecture", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_step_is_stocks(architecture):
    warnings.simplefilter("ignore")
    model, options, stock = tiny(architecture)
    ours = run(SFTTrainer, copy.deepcopy(model), **options)
    print(f"\n{architecture}: {ours.warnings or 'folds'}")
    assert is_same(ours, stock)
    model.config.save_pretrained("shape"), chatml_tokenizer().save_pretrained("shape")
    flags = f"--model_name_or_path shape --dataset_name {write_jsonl('rows.jsonl', sharing_rows())} --memory_limit 8GiB"
    status = main(["check", *flags.split()])
    print(f"\n{architecture}: forecast {status}")
    assert status in (0, 2)  # a figure, or a message
    packing = {"packing": True, "max_length": 60, "per_device_train_batch_size": 8}
    try:
        packed = run(SFTTrainer, copy.deepcopy(model), **options, **packing)
    except ValueError as refusal:
        assert "see each other" in str(refusal) and ours.warnings
    else:
        # Some models number a pack's positions otherwise than a row's, in stock too.
        assert is_same(packed, stock) or (
            ours.warnings and is_same(packed, run(trl.SFTTrainer, model, **options, **packing))
        )

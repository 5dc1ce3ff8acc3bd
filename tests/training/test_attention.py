"""Per-document attention against the dense mask, and the isolation probe."""

import warnings

import pytest
import torch
from helpers import numbered_chats, trainer
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext.errors import DataWarning

PACKED = {"packing": True, "max_length": 256, "per_device_train_batch_size": 2, "assistant_only_loss": True}
MIXED_WINDOWS = {
    "use_sliding_window": True,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}
CASES = {
    "grouped queries": ("llama", {}, {}),
    "no grouping": ("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, {}),
    "sliding window": ("mistral", {"sliding_window": 16}, {}),
    "mixed windows": ("qwen2", MIXED_WINDOWS, {}),
    "experts": ("qwen3_moe", {}, {}),
    "flattened": ("qwen3", {}, {"padding_free": True, "pad_to_multiple_of": 64}),
    "no checkpointing": ("llama", {}, {"gradient_checkpointing": False}),
    "reentrant checkpointing": ("llama", {}, {"gradient_checkpointing_kwargs": {"use_reentrant": True}}),
    "lora": ("llama", {}, {}),
}


class LongestAttention(TorchDispatchMode):
    length = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "scaled_dot_product" in str(function):
            self.length = max(self.length, args[0].shape[2])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_the_dense_masks(case):
    architecture, sizes, options = CASES[case]
    results = []
    for ours in (False, True):
        model = tiny_model(chatml_tokenizer(), architecture, initializer_range=0.2, **sizes)
        given = (
            {"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False)} if case == "lora" else {}
        )
        # One step of plain SGD at rate 1 subtracts the gradient from the weights.
        step = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
        built = trainer(
            numbered_chats(12), model=model, given=given, per_document_attention=ours, **PACKED | step | options
        )
        before = {name: weight.clone() for name, weight in built.model.state_dict().items()}
        with LongestAttention() as longest:
            loss = built.train().training_loss
        assert (longest.length < 128) == ours
        results.append((loss, {name: before[name] - weight for name, weight in built.model.state_dict().items()}))
    assert any(gradient.abs().max() > 1e-3 for gradient in results[0][1].values())
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_generate_callbacks_and_the_saved_model_never_meet_our_attention():
    seen = []

    class Looking(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            seen.append(model.config._attn_implementation)

        on_save = on_step_end

    options = {"max_steps": 2, "learning_rate": 0.0, "save_strategy": "steps", "save_steps": 1}
    built = trainer(numbered_chats(12), given={"callbacks": [Looking()]}, **PACKED, **options)
    prompt = torch.tensor([[40, 41, 42]])
    expected = tiny_model(chatml_tokenizer()).generate(prompt, max_new_tokens=5)
    built.train()
    assert built.model.config._attn_implementation == "sdpa"
    assert torch.equal(built.model.eval().generate(prompt, max_new_tokens=5), expected)
    # transformers saves no attention's name, so the callbacks show what a checkpoint or a sample is made with.
    assert set(seen) == {"sdpa"}


def test_other_back_ends_are_left_alone():
    model = tiny_model(chatml_tokenizer())
    model.set_attn_implementation("eager")
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        built = trainer(numbered_chats(12), model=model, **PACKED, max_steps=1)
    with LongestAttention() as longest:
        built.train()
    assert longest.length == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda kwargs: {name: value for name, value in kwargs.items() if "cu_seq" not in name},
            "doesn't pass the document boundaries",
        ),
        (lambda kwargs: kwargs | {"attention_mask": kwargs["attention_mask"][:]}, "fails with it"),
        (
            lambda kwargs: (
                kwargs | {"cu_seq_lens_q": kwargs["cu_seq_lens_q"][[0, -2, -1]]}
                if len(kwargs["cu_seq_lens_q"]) > 3
                else kwargs | {"cu_seq_lens_q": None}
            ),
            "differ",
        ),
    ],
)
def test_it_falls_back_saying_so_where_the_model_needs_its_own_path(change, words):
    model = tiny_model(chatml_tokenizer(), initializer_range=0.2)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda _, args, kwargs: (args, change(kwargs)), with_kwargs=True)
    with pytest.warns(DataWarning, match=f"dense mask.*{words}"):
        built = trainer(numbered_chats(12), model=model, **PACKED, max_steps=1)
    assert built.train().training_loss > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "gpt2"])
def test_the_probe_passes_isolating_models_and_leaves_them_untouched(architecture, dtype):
    states = []
    for probes in (False, True):
        model = tiny_model(chatml_tokenizer(), architecture).to(dtype).train()
        with warnings.catch_warnings():
            warnings.simplefilter("error", DataWarning)
            trainer(
                numbered_chats(4), model=model, check_packing_isolation=probes, per_document_attention=probes, **PACKED
            )
        assert all(module.training for module in model.modules())
        states.append((model.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", ["bloom", "mpt", "mamba"])
def test_the_probe_refuses_leaking_models(architecture, dtype):
    def build(**options):
        return trainer(
            numbered_chats(4), model=tiny_model(chatml_tokenizer(), architecture).to(dtype), **PACKED | options
        )

    for strategy in ("bfd", "sequential"):
        with pytest.raises(ValueError, match="With packing.*packing=False"):
            build(packing_strategy=strategy)
    for way_out in ({"packing": False}, {"packing_strategy": "wrapped"}, {"check_packing_isolation": False}):
        assert len(build(**way_out).train_dataset)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("sizes", [{}, MIXED_WINDOWS])
def test_the_cuda_kernel_gives_the_dense_masks_loss(sizes):
    def loss(ours):
        model = tiny_model(chatml_tokenizer(), initializer_range=0.2, **sizes)
        return (
            trainer(numbered_chats(12), model=model, per_document_attention=ours, bf16=True, max_steps=3, **PACKED)
            .train()
            .training_loss
        )

    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        assert loss(True) == pytest.approx(loss(False), rel=2e-2)

"""The start-up probe, and what packed steps do on its verdict."""

import warnings

import pytest
import torch
from helpers import numbered_chats, trainer
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback
from vision_models import seeing, sharing_images
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import load_data
from trl_ext.errors import DataWarning, ModelError
from trl_ext.fold import attention

PACKED = {"packing": True, "max_length": 256, "per_device_train_batch_size": 2, "assistant_only_loss": True}


class LongestAttention(TorchDispatchMode):
    length = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "scaled_dot_product" in str(function):
            self.length = max(self.length, args[0].shape[2])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("options", [{}, {"share_prefixes": False}, {"per_document_attention": False}])
def test_a_pack_costs_its_sequences_squares_unless_that_is_turned_off(options):
    built = trainer(numbered_chats(12), **PACKED, max_steps=1, **options)
    with LongestAttention() as longest:
        built.train()
    assert (longest.length > 192) == ("per_document_attention" in options)


def test_generate_callbacks_and_the_saved_model_never_meet_our_attention():
    seen = []

    class Looking(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            seen.append(model.config._attn_implementation)

        on_save = on_step_end

    options = {"max_steps": 2, "learning_rate": 1e-7, "save_strategy": "steps", "save_steps": 1}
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
        (lambda mask: mask[:], "fails with it"),
        (lambda mask: mask if torch.is_tensor(mask) else None, "a mask of its own"),
    ],
)
def test_it_falls_back_saying_so_where_the_model_needs_its_own_path(change, words):
    model = tiny_model(chatml_tokenizer(), initializer_range=0.2)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": change(kwargs["attention_mask"])}),
            with_kwargs=True,
        )
    with pytest.warns(DataWarning, match=f"dense mask.*{words}"):
        built = trainer(numbered_chats(12), model=model, **PACKED, max_steps=1)
    assert built.train().training_loss > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt2", "qwen3_5_text", "mamba"])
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
@pytest.mark.parametrize("architecture", ["bloom", "mpt", "rwkv"])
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


def with_a_faulty_kernel(monkeypatch, fault):
    real = attention.scaled_dot_product_attention
    monkeypatch.setattr(
        attention, "scaled_dot_product_attention", lambda *args, **options: fault(real, *args, **options)
    )


@pytest.mark.parametrize(
    "fault",
    [
        lambda real, q, k, v, bias, is_causal, **options: real(q, k, v, bias, **options),
        lambda real, q, k, v, bias, **options: real(q, k.detach() + 0 * k, v, bias, **options),
    ],
    ids=["not causal", "no gradient for keys"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_faulty_kernel_is_not_used_however_much_is_padding(monkeypatch, fault, dtype):
    with_a_faulty_kernel(monkeypatch, fault)
    with pytest.warns(DataWarning, match="dense mask.*kernel is off"):
        trainer(numbered_chats(4), model=tiny_model(chatml_tokenizer()).to(dtype), pad_to_multiple_of=128, **PACKED)


def test_a_kernel_that_ignores_the_window_is_not_used(monkeypatch):
    real = attention._blocks
    monkeypatch.setattr(attention, "_blocks", lambda tree, window, *rest: real(tree, None, *rest))
    with pytest.warns(DataWarning, match="dense mask.*kernel is off"):
        trainer(numbered_chats(4), model=tiny_model(chatml_tokenizer(), "mistral", sliding_window=4096), **PACKED)


def test_an_overflow_is_not_called_a_leak():
    model = tiny_model(chatml_tokenizer()).half()
    model.model.layers[0].mlp.down_proj.weight.data.fill_(6e4)
    model.model.layers[0].mlp.up_proj.weight.data.fill_(6e4)
    assert not model(torch.tensor([[5, 6]])).logits.isfinite().all()
    assert len(trainer(numbered_chats(4), model=model, **PACKED).train_dataset)


def test_a_leak_too_small_for_half_precision_to_show_in_the_outputs_turns_prefix_sharing_off():
    model = tiny_model(chatml_tokenizer()).bfloat16()
    model.model.embed_tokens.register_forward_hook(
        lambda _, __, out: out + 0.01 * torch.nn.functional.pad(out, (0, 0, 2, -2))
    )
    with pytest.warns(DataWarning, match="Prefix sharing is off.*would see each other"):
        trainer(numbered_chats(4), model=model, max_steps=1).train()


def test_an_argument_that_our_attention_would_ignore_turns_prefix_sharing_off():
    model = tiny_model(chatml_tokenizer())
    picked = {"indices": torch.zeros(1)}
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | picked), with_kwargs=True
    )
    with pytest.warns(DataWarning, match="Prefix sharing is off.*takes indices"):
        trainer(numbered_chats(4), model=model, max_steps=1).train()


def test_a_model_that_ignores_positions_gets_no_prefix_sharing_in_half_precision_either():
    model = tiny_model(chatml_tokenizer(), "gpt2").bfloat16()
    model.transformer.wpe.weight.data *= 0.02
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1])[None])
    with pytest.warns(DataWarning, match="Prefix sharing is off.*would see each other"):
        trainer(numbered_chats(4), model=model, max_steps=1).train()


def test_a_processor_that_writes_too_few_image_tokens_is_refused_with_both_counts(monkeypatch):
    processor, model = seeing("llava")
    monkeypatch.setattr(processor, "patch_size", 8)  # the model's is 4, and the images are 16 by 16
    with pytest.raises(ModelError, match="writes 4 image tokens where the model makes 16.*processor_init_kwargs"):
        trainer(load_data(sharing_images()), processor, model, max_steps=1).train()


def test_another_failure_on_a_trial_image_only_turns_prefix_sharing_off():
    processor, model = seeing("llava")

    def fail_in_the_probe(module, args, kwargs):
        if not module.training and kwargs.get("pixel_values") is not None:
            raise ValueError("the shapes do not match")

    model.model.register_forward_pre_hook(fail_in_the_probe, with_kwargs=True)
    with pytest.warns(DataWarning, match="Prefix sharing is off.*fails on a trial image"):
        trainer(load_data(sharing_images()), processor, model, max_steps=1).train()

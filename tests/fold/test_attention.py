"""Random trees, and attention on them against each sequence alone."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import trl
from folds import run
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTTrainer
from trl_ext.core.ragged import offsets_of
from trl_ext.fold import attention, varlen
from trl_ext.fold.tree import fold

# Few kinds of token, so that prefixes are shared at every depth.
sequences = st.lists(st.lists(st.integers(0, 2), max_size=14), min_size=1, max_size=12).filter(any)
windows = st.sampled_from([None, 1, 2, 5])


def tree_of(rows):
    lengths = np.array([len(row) for row in rows])
    return fold(np.array([token for row in rows for token in row]), offsets_of(lengths)[:-1], lengths)


@given(sequences)
def test_each_distinct_prefix_is_one_node_at_its_position(rows):
    tree, prefixes = tree_of(rows), [tuple(row[: end + 1]) for row in rows for end in range(len(row))]
    assert len(tree.token_at) == len(set(prefixes))
    assert [prefixes[place] for place in tree.token_at[tree.node_at]] == prefixes
    assert tree.positions[tree.node_at].tolist() == [len(prefix) - 1 for prefix in prefixes]


def assert_each_sequence_attends_alone(rows, window, device="cpu", dtype=torch.float64, tolerance=1e-9):
    tree, draw = tree_of(rows), torch.Generator().manual_seed(0)
    states = [
        torch.randn(len(tree.token_at), heads, 8, generator=draw).to(device, dtype).requires_grad_()
        for heads in (4, 2, 2)
    ]
    alone = []
    for nodes in torch.from_numpy(tree.node_at).split([len(row) for row in rows]):
        back = torch.arange(len(nodes))[:, None] - torch.arange(len(nodes))
        parts = [part.cpu().double()[nodes].transpose(0, 1).repeat_interleave(4 // part.shape[1], 0) for part in states]
        alone.append(
            scaled_dot_product_attention(*parts, (back >= 0) & (back < (window or 99999)), scale=0.3).transpose(0, 1)
        )
    on_tree = attention.attend(*states, attention.TreeMask(tree, True, window), 0.3, 0.0).cpu().double()[tree.node_at]
    weights = torch.randn(on_tree.shape, generator=draw)
    found, expected = (
        [out, *torch.autograd.grad((out * weights).sum(), states)] for out in (on_tree, torch.cat(alone))
    )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@given(sequences, windows, st.sampled_from([3, 8, 192]))
def test_outputs_and_gradients_equal_each_sequences_own(rows, window, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_BLOCK_QUERIES", block)
        assert_each_sequence_attends_alone(rows, window)


def test_thousands_of_rows_do_not_each_get_a_copy_of_their_prefix():
    tree = tree_of([[0] * 1000 + [n + 1, 1] for n in range(3000)])
    blocks = attention._blocks(tree, None, torch.device("cpu"), torch.float32)
    assert sum(blocks.keys.sizes) < 6 * len(tree.token_at)
    assert (
        max(len(call.key_nodes) for call in varlen._calls(tree, torch.device("cpu"))[1]) < varlen.KEYS_PER_CALL + 1002
    )


def test_masks_and_indices_follow_the_layers_device():
    mask = attention.TreeMask(tree_of([[0] * 9 + [1], [0] * 9 + [2]]), True, 4)
    for device in ("cpu", "meta"):
        states = [torch.zeros(11, heads, 8, device=device) for heads in (4, 2, 2)]
        assert attention.attend(*states, mask, None, 0.0).device.type == device


def flash_by_its_documentation(query, key, value, query_edges, key_edges, scale, left):
    """Causal and windowed from each sequence's last key."""
    outputs = []
    for q, k, v in zip(
        query.split(query_edges.diff().tolist()),
        *(s.split(key_edges.diff().tolist()) for s in (key, value)),
        strict=True,
    ):
        back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        sees = (back >= 0) & ((back <= left) | (left < 0))
        outputs.append(
            scaled_dot_product_attention(
                *(s.transpose(0, 1) for s in (q, k, v)), sees, scale=scale, enable_gqa=True
            ).transpose(0, 1)
        )
    return torch.cat(outputs)


@pytest.fixture
def flash_calls(monkeypatch):
    """Gives torch's CUDA-only operators a CPU body. All above them is real, but this is not the kernel."""
    calls = []

    def forward(
        q,
        k,
        v,
        query_edges,
        key_edges,
        max_q,
        max_k,
        dropout,
        is_causal,
        debug,
        *,
        scale=None,
        window_size_left=-1,
        window_size_right=-1,
        **_,
    ):
        assert (max_q, max_k, window_size_right, query_edges.dtype) == (
            query_edges.diff().max(),
            key_edges.diff().max(),
            0,
            torch.int32,
        )
        calls.append(len(k))
        return flash_by_its_documentation(q, k, v, query_edges, key_edges, scale, window_size_left), *(
            torch.zeros(1) for _ in range(4)
        )

    def backward(gradient, q, k, v, out, log_sum, query_edges, key_edges, *_, scale=None, window_size_left=-1, **__):
        def flash(*states):
            return flash_by_its_documentation(*states, query_edges, key_edges, scale, window_size_left)

        with ThreadPoolExecutor(1) as elsewhere:  # autograd is switched off in this thread, below its own dispatch key
            return elsewhere.submit(lambda: torch.autograd.functional.vjp(flash, (q, k, v), gradient)[1]).result()

    monkeypatch.setattr(varlen, "applies", lambda *_: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def test_the_varlen_path_asks_the_kernel_for_the_right_thing(flash_calls, monkeypatch):
    monkeypatch.setattr(varlen, "KEYS_PER_CALL", 30)

    @given(sequences, windows)
    def check(rows, window):
        assert_each_sequence_attends_alone(rows, window, tolerance=1e-5)

    check()
    assert len(flash_calls) > 60


def test_selective_checkpointing_keeps_the_kernels_output(flash_calls):
    selective = pytest.importorskip("trl.models.selective_activation_checkpointing")
    context = partial(create_selective_checkpoint_contexts, selective._build_policy_fn(selective._aten_attention_ops()))
    mask, states = attention.TreeMask(tree_of([[0, 1], [0, 2]]), True), torch.randn(3, 2, 8, requires_grad=True)
    checkpoint(
        lambda x: attention.attend(x, x, x, mask, None, 0.0).sin(), states, use_reentrant=False, context_fn=context
    ).sum().backward()
    assert len(flash_calls) == 1


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_cuda
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1), (torch.float16, 0.02)])
@given(sequences, windows)
def test_on_cuda_each_sequence_attends_alone(dtype, tolerance, rows, window):
    assert_each_sequence_attends_alone(rows, window, "cuda", dtype, tolerance)


@needs_cuda
@pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 96}])
@pytest.mark.parametrize(
    ("architecture", "sizes"), [("llama", {}), ("mistral", {"sliding_window": 7}), ("qwen3_5_text", {})]
)
def test_on_cuda_a_step_calls_the_kernel_and_gives_stocks_loss(architecture, sizes, options):
    def one(kind, **more):
        return run(
            kind, tiny_model(chatml_tokenizer(), architecture, initializer_range=0.1, **sizes), bf16=True, **more
        )

    ours = one(SFTTrainer, **options)
    assert not ours.warnings and ours.losses == pytest.approx(one(trl.SFTTrainer).losses, rel=2e-2)
    with torch.profiler.profile() as profile:
        ours.trainer.train()
    called = {event.name for event in profile.events()}
    assert {"trl_ext::flash_attn_on_paths", "aten::_flash_attention_backward"} <= called
    assert "aten::scaled_dot_product_attention" not in called

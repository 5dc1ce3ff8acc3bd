"""Layers that carry state along the sequence, such as convolutions and linear attention, run on whole documents."""

from bisect import insort
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trl_ext.core import offsets_of, ranges
from trl_ext.fold.tree import Tree

# "boundaries" gives a layer one row and tells it where documents start, which only its own kernels honour.
# "rows" gives it a row for each document, in a few calls by length. "in step" does that in a fixed number of calls,
# for ZeRO-3 and FSDP, whose ranks must call each module equally often.
Method = Literal["boundaries", "rows", "in step"]

BOUNDARY_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
TOKENS_PER_CALL = 1 << 14
_SHORTEST_IN_A_CALL = 0.75  # of the longest
_CALLS_IN_STEP = 4


def recurrent_layers(decoder: nn.Module) -> list[nn.Module]:
    """Find the recurrent layers by their short convolution. The probe decides whether these were all."""

    def is_convolution(module: nn.Module) -> bool:
        return isinstance(getattr(module, "base_layer", module), nn.Conv1d)  # also inside an adapter

    return [m for m in decoder.modules() if not is_convolution(m) and any(map(is_convolution, m.children()))]


class _Call(NamedTuple):
    nodes: Tensor  # the layer's input, as rows of nodes
    new: Tensor  # where the runs lie in its flattened output
    boundaries: dict[str, Tensor | int]


def _alike(lengths: np.ndarray, order: np.ndarray, method: Method, shares: bool) -> list[list[int]]:
    groups: list[list[int]] = [[]]
    for run in order.tolist():
        if groups[-1]:
            longest = lengths[groups[-1][0]]
            is_short = method == "rows" and lengths[run] < _SHORTEST_IN_A_CALL * longest
            if is_short or (shares and (len(groups[-1]) + 1) * longest > TOKENS_PER_CALL):
                groups.append([])
        groups[-1].append(run)
    return groups


def _least_padded(lengths: np.ndarray, order: np.ndarray) -> list[list[int]]:
    """Part the runs, longest first, wherever that saves the most padding, into at most `_CALLS_IN_STEP` groups."""
    sizes, edges = lengths[order], [0, len(order)]
    while len(edges) <= _CALLS_IN_STEP:
        saved = np.concatenate([(sizes[a] - sizes[a:b]) * np.arange(b - a, 0, -1) for a, b in pairwise(edges)])
        if not saved.any():
            break
        insort(edges, int(saved.argmax()))
    return [order[a:b].tolist() for a, b in pairwise(edges)]


def _calls(tree: Tree, method: Method, device: torch.device) -> tuple[list[_Call], Tensor]:
    """Return the calls, and the order that takes their joined outputs to that of the nodes."""
    lengths = np.array([len(path) for path in tree.paths])
    order = np.argsort(-lengths, kind="stable")
    groups = _least_padded(lengths, order) if method == "in step" else _alike(lengths, order, method, any(tree.shared))
    calls, produced = [], []
    for runs in groups:
        widths = lengths[runs] if method == "boundaries" else np.full(len(runs), lengths[runs[0]])
        # What fills a row comes after its document, and so can't reach it.
        nodes = np.concatenate([np.resize(tree.paths[run], width) for run, width in zip(runs, widths, strict=True)])
        shared, edges = np.array([tree.shared[run] for run in runs]), offsets_of(widths)
        new = ranges(edges[:-1] + shared, lengths[runs] - shared)
        produced.append(nodes[new])
        boundaries: dict[str, Tensor | int] = {}
        if method == "boundaries":
            cumulative, longest = torch.from_numpy(edges).to(device, torch.int32), int(widths[0])
            document = torch.from_numpy(np.repeat(np.arange(len(runs)), widths)).to(device, torch.int32)[None]
            boundaries = dict(
                zip(BOUNDARY_ARGUMENTS, (cumulative, cumulative, longest, longest, document), strict=True)
            )
        rows = nodes.reshape(1 if boundaries else len(runs), -1)
        calls.append(_Call(torch.from_numpy(rows).to(device), torch.from_numpy(new).to(device), boundaries))
    return calls, torch.from_numpy(np.argsort(np.concatenate(produced))).to(device)


class ByDocument:
    """Hooks for one layer. The call that the model makes serves the first group of documents, and `after` the rest."""

    def __init__(self, method: Method, current_tree: Callable[[], Tree | None]) -> None:
        self.method, self.current_tree = method, current_tree
        self._held: tuple[Tensor, tuple[Any, ...], dict[str, Any]] | None = None
        self._is_nested = False

    def before(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._is_nested:
            return None
        if (tree := self.current_tree()) is None:
            self._held = args[0] if args else kwargs["hidden_states"], (), {}
            return None
        kwargs = {name: value for name, value in kwargs.items() if name not in BOUNDARY_ARGUMENTS}
        if "attention_mask" in kwargs:
            kwargs["attention_mask"] = None
        hidden = args[0] if args else kwargs.pop("hidden_states")
        self._held = hidden, args[1:], kwargs
        first = tree.once(_calls, self.method, hidden.device)[0][0]
        return (_rows_of(hidden, first), *args[1:]), kwargs | first.boundaries

    def after(
        self, layer: nn.Module, _: object, output: Tensor | tuple[Tensor, ...]
    ) -> Tensor | tuple[Tensor, ...] | None:
        if self._is_nested or self._held is None:
            return None
        (hidden, args, kwargs), self._held = self._held, None
        if (tree := self.current_tree()) is None and self.method != "in step":
            return None
        calls, order = tree.once(_calls, self.method, hidden.device) if tree else ([], None)

        def run(hidden: Tensor, call: _Call) -> Tensor:
            self._is_nested = True
            try:
                return _new_part(layer(_rows_of(hidden, call), *args, **kwargs | call.boundaries), call)
            finally:
                self._is_nested = False

        # Unfolded, the documents may be many times the batch. Then only one call's activations are kept at a time.
        is_large = tree and any(tree.shared) and sum(call.nodes.numel() for call in calls) > TOKENS_PER_CALL
        is_checkpointed = is_large and torch.is_grad_enabled() and self.method != "in step"
        further = partial(checkpoint, run, use_reentrant=False) if is_checkpointed else run
        # Calls that add no row. They stay in the graph, so that the backward pass keeps in step too.
        nodes = torch.zeros(1, 2, dtype=torch.int64, device=hidden.device)
        idle = [_Call(nodes, nodes[0, :0], {})] * (_CALLS_IN_STEP - max(len(calls), 1)) * (self.method == "in step")
        first = (
            _new_part(output, calls[0]) if calls else (output[0] if isinstance(output, tuple) else output).flatten(0, 1)
        )
        joined = torch.cat([first, *(further(hidden, call) for call in [*calls[1:], *idle])])
        joined = (joined if order is None else joined.index_select(0, order.to(joined.device))).unflatten(
            0, hidden.shape[:2]
        )
        return (joined, *output[1:]) if isinstance(output, tuple) else joined


def _rows_of(hidden: Tensor, call: _Call) -> Tensor:
    # By way of fp32, in which the gradients of a shared token's copies are then summed.
    return (
        hidden.flatten(0, 1)
        .float()
        .index_select(0, call.nodes.flatten())
        .to(hidden.dtype)
        .unflatten(0, call.nodes.shape)
    )


def _new_part(output: Tensor | tuple[Tensor, ...], call: _Call) -> Tensor:
    states = output[0] if isinstance(output, tuple) else output
    return states.flatten(0, 1).index_select(0, call.new.to(states.device))

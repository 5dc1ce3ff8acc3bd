"""Layers that carry state along the sequence, such as convolutions and linear attention, run on whole sequences."""

from bisect import insort
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trl_ext.core import offsets_of, ranges, sent_to
from trl_ext.fold.tree import Tree

# "boundaries" gives a layer one row and tells it where sequences start, which only its own kernels honour.
# "rows" gives it a row for each sequence, in a few calls grouped by length. "lockstep" does that in a fixed number of
# calls, for ZeRO-3 and FSDP, whose ranks must call each module equally often.
Method = Literal["boundaries", "rows", "lockstep"]

BOUNDARY_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
TOKENS_PER_CALL = 1 << 14
_SHORTEST_IN_A_CALL = 0.75  # of the longest
_LOCKSTEP_CALLS = 4


def recurrent_layers(decoder: nn.Module) -> list[nn.Module]:
    """Find the recurrent layers by their short convolution. The probe decides whether these were all."""

    def is_convolution(module: nn.Module) -> bool:
        return isinstance(getattr(module, "base_layer", module), nn.Conv1d)  # also inside an adapter

    return [m for m in decoder.modules() if not is_convolution(m) and any(map(is_convolution, m.children()))]


class _Call(NamedTuple):
    nodes: Tensor  # the layer's input, as rows of nodes
    new: Tensor  # where the segments lie in its flattened output
    boundaries: dict[str, Tensor | int]


def _by_length(lengths: np.ndarray, order: np.ndarray, method: Method, shares: bool) -> list[list[int]]:
    groups = [order[:1].tolist()]
    for index in order[1:].tolist():
        longest = lengths[groups[-1][0]]
        is_short = method == "rows" and lengths[index] < _SHORTEST_IN_A_CALL * longest
        if is_short or (shares and (len(groups[-1]) + 1) * longest > TOKENS_PER_CALL):
            groups.append([])
        groups[-1].append(index)
    return groups


def _least_padded(lengths: np.ndarray, order: np.ndarray) -> list[list[int]]:
    """Split the sequences, longest first, into at most `_LOCKSTEP_CALLS` groups, wherever that saves most padding."""
    sizes = lengths[order]
    edges = [0, len(order)]
    while len(edges) <= _LOCKSTEP_CALLS:
        saved = np.concatenate([(sizes[a] - sizes[a:b]) * np.arange(b - a, 0, -1) for a, b in pairwise(edges)])
        if not saved.any():
            break
        insort(edges, int(saved.argmax()))
    return [order[a:b].tolist() for a, b in pairwise(edges)]


def _calls(tree: Tree, method: Method, device: torch.device) -> tuple[list[_Call], Tensor]:
    """Return the calls, and the order that takes their joined outputs to that of the nodes."""
    lengths = np.array([len(path) for path in tree.paths])
    order = np.argsort(-lengths, kind="stable")
    if method == "lockstep":
        groups = _least_padded(lengths, order)
    else:
        groups = _by_length(lengths, order, method, any(tree.shared))
    calls, produced = [], []
    for group in groups:
        padded = lengths[group] if method == "boundaries" else np.full(len(group), lengths[group[0]])
        # The padding comes after its sequence, and so can't affect it.
        nodes = np.concatenate([np.resize(tree.paths[i], length) for i, length in zip(group, padded, strict=True)])
        shared = np.array([tree.shared[i] for i in group])
        edges = offsets_of(padded)
        new = ranges(edges[:-1] + shared, lengths[group] - shared)
        produced.append(nodes[new])
        boundaries: dict[str, Tensor | int] = {}
        if method == "boundaries":
            cu_seq_lens = sent_to(edges.astype(np.int32), device)
            seq_idx = torch.from_numpy(np.repeat(np.arange(len(group)), padded)).to(device, torch.int32)[None]
            values = (cu_seq_lens, cu_seq_lens, int(padded[0]), int(padded[0]), seq_idx)
            boundaries = dict(zip(BOUNDARY_ARGUMENTS, values, strict=True))
        rows = nodes.reshape(1 if boundaries else len(group), -1)
        calls.append(_Call(sent_to(rows, device), sent_to(new, device), boundaries))
    return calls, sent_to(np.argsort(np.concatenate(produced)), device)


class PerSequence:
    """These hook one layer. The model's own call computes the first group of sequences, and `after` the rest."""

    def __init__(self, method: Method, current_tree: Callable[[], Tree | None]) -> None:
        self.method, self.current_tree = method, current_tree
        self._held: tuple[Tensor, tuple[Any, ...], dict[str, Any]] | None = None
        self._is_nested = False

    def before(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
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
        first = tree.cached(_calls, self.method, hidden.device)[0][0]
        return (_rows_of(hidden, first), *args[1:]), kwargs | first.boundaries

    def after(self, layer: nn.Module, _: object, output: Tensor | tuple[Tensor, ...]) -> object:
        if self._is_nested or self._held is None:
            return None
        (hidden, args, kwargs), self._held = self._held, None
        if (tree := self.current_tree()) is None and self.method != "lockstep":
            return None
        calls, order = tree.cached(_calls, self.method, hidden.device) if tree else ([], None)

        def run(hidden: Tensor, call: _Call) -> Tensor:
            self._is_nested = True
            try:
                return _new_part(layer(_rows_of(hidden, call), *args, **kwargs | call.boundaries), call)
            finally:
                self._is_nested = False

        # The whole sequences may be many times the tree. Then only one call's activations are kept at a time.
        is_large = tree and any(tree.shared) and sum(call.nodes.numel() for call in calls) > TOKENS_PER_CALL
        is_checkpointed = is_large and torch.is_grad_enabled() and self.method != "lockstep"
        run_call = partial(checkpoint, run, use_reentrant=False) if is_checkpointed else run
        remaining = calls[1:]
        if self.method == "lockstep":  # empty calls stay in the graph, which keeps the backward pass in lockstep too
            nodes = torch.zeros(1, 2, dtype=torch.int64, device=hidden.device)
            remaining += [_Call(nodes, nodes[0, :0], {})] * (_LOCKSTEP_CALLS - 1 - len(remaining))
        states = output[0] if isinstance(output, tuple) else output
        first = _new_part(states, calls[0]) if calls else states.flatten(0, 1)
        joined = torch.cat([first, *(run_call(hidden, call) for call in remaining)])
        if order is not None:
            joined = joined.index_select(0, order.to(joined.device))
        joined = joined.unflatten(0, hidden.shape[:2])
        return (joined, *output[1:]) if isinstance(output, tuple) else joined


def _rows_of(hidden: Tensor, call: _Call) -> Tensor:
    # Gather in fp32, so that the gradients of a shared token's copies are summed in fp32.
    gathered = hidden.flatten(0, 1).float().index_select(0, call.nodes.flatten())
    return gathered.to(hidden.dtype).unflatten(0, call.nodes.shape)


def _new_part(output: Tensor | tuple[Tensor, ...], call: _Call) -> Tensor:
    states = output[0] if isinstance(output, tuple) else output
    return states.flatten(0, 1).index_select(0, call.new.to(states.device))

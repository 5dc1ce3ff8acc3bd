"""Hooks that turn a batch into a prefix tree on its way into the model, and put the scores back in its layout.

    batch -> prefix tree -> layers -> the distinct (node, target) pairs -> LM head -> a score for each place

So the loss, the metrics and any code of the user's see the batch and the outputs that they would have seen.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from trl_ext.core import IGNORE, is_peft_model, language_model_of, sent_to
from trl_ext.fold.attention import TreeMask, current_mask, tree_attention
from trl_ext.fold.recurrence import BOUNDARY_ARGUMENTS, Method, PerSequence, recurrent_layers
from trl_ext.fold.soft_targets import FIRST_SOFT_LABEL
from trl_ext.fold.tree import Bidirectional, Tree, fold, lengths_through, sequences_in, side_by_side

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_FOLDABLE = {"input_ids", "attention_mask", "position_ids", "labels", *BOUNDARY_ARGUMENTS}
_FOLDABLE |= {"use_cache", "return_dict", "fused_lm_head", "num_items_in_batch", "router_aux_loss_coef"}
_PER_TOKEN_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "label_mask")
_LEAST_SAVING = 0.03  # below this, gathering would cost what it saves


class Strategy(NamedTuple):
    """This says what the hooks do. By default they do nothing."""

    selects: bool = False  # only trained positions reach the LM head
    folds: bool = False  # the layers get the prefix tree
    attends: bool = False  # our attention replaces SDPA
    may_use_varlen: bool = False
    recurrence: Method | None = None
    bidirectional: Bidirectional | None = None


class Selection(NamedTuple):
    """This says which positions one forward pass scores."""

    shape: tuple[int, int]
    places: np.ndarray  # in the flattened batch, of each token whose successor is trained
    nodes: np.ndarray  # whose hidden states reach the LM head
    slots: np.ndarray  # for each place, the index of its score
    tree: Tree | None
    image_inputs: Mapping[str, Any] = {}  # the image features and positions that go with the tree's row


def targets_of(labels: Tensor) -> np.ndarray:
    """Return for each place of the flattened batch the label that follows it."""
    return nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE).cpu().numpy().ravel()


def select(
    shape: tuple[int, int], targets: np.ndarray, places: np.ndarray, tree: Tree | None
) -> tuple[Selection, np.ndarray]:
    """Return the selection that scores each distinct pair of a node and a target once, and those targets.

    Soft targets come last.
    """
    nodes = places if tree is None else tree.node_at[places]
    is_soft = (targets[places] >= FIRST_SOFT_LABEL).astype(np.int64)
    pairs = is_soft << 62 | nodes << 32 | (targets[places] - IGNORE)
    _, first, slots = np.unique(pairs, return_index=True, return_inverse=True)
    return Selection(shape, places, nodes[first], slots, tree), targets[places[first]]


def unfoldable_inputs(inputs: dict[str, Any]) -> list[str]:
    given = [name for name, value in inputs.items() if value is not None and value is not False]
    return [name for name in given if name not in _FOLDABLE]


def rope_depends_on_length(model: nn.Module) -> bool:
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", None))
    return "longrope" in rope or "dynamic" in rope


class ModelHooks:
    def __init__(self, model: nn.Module, warn_sharing_off: Callable[[str], None]) -> None:
        self.model, self.warn_sharing_off = model, warn_sharing_off
        self.backbone = (model.get_base_model() if is_peft_model(model) else model).base_model
        self.decoder = language_model_of(self.backbone)
        self.recurrent_layers = recurrent_layers(self.decoder)
        self.rope_depends_on_length = rope_depends_on_length(model)
        self.selection: Selection | None = None
        self.is_active = self._is_given = False
        self.reverses_order = False  # for the probe
        self._strategy = Strategy()
        self._forward_cleanup, self._backward_hooks = ExitStack(), ExitStack()
        self._tree: Tree | None = None
        self._model_arguments: dict[str, Any] = {}  # not all models hand the positions on to their layers

    @contextmanager
    def following(self, strategy: Strategy) -> Iterator[None]:
        """Hook the model for the block. It should span the backward pass, which runs checkpointed layers again."""
        self._strategy = strategy
        self.is_active = True
        with ExitStack() as stack:
            stack.callback(setattr, self, "is_active", False)
            stack.callback(self._end_forward)
            if strategy.attends:
                stack.enter_context(tree_attention(self.model.config))
            if strategy != Strategy():
                model, backbone = self.model, self.backbone
                stack.enter_context(model.register_forward_pre_hook(self._before_model, with_kwargs=True))
                stack.enter_context(
                    model.register_forward_hook(self._after_model, with_kwargs=True, always_call=True, prepend=True)
                )
                stack.enter_context(backbone.register_forward_pre_hook(self._before_layers, with_kwargs=True))
                stack.enter_context(backbone.register_forward_hook(self._after_layers, always_call=True))
            if strategy.recurrence:
                for layer in self.recurrent_layers:
                    hooks = PerSequence(strategy.recurrence, lambda: self._tree)
                    stack.enter_context(layer.register_forward_pre_hook(hooks.before, with_kwargs=True))
                    stack.enter_context(layer.register_forward_hook(hooks.after))
            stack.callback(setattr, self, "_tree", None)
            yield

    @contextmanager
    def given(self, selection: Selection) -> Iterator[None]:
        """Make the block's forward pass use this selection, and leave its scores in the order of the nodes."""
        self._end_forward()
        self.selection, self._is_given = selection, True
        try:
            yield
        finally:
            self._is_given = False
            self._end_forward()

    def follow_in_backward(self, loss: Tensor) -> None:
        """Hook the model during the backward pass of `loss` as it was hooked during the forward pass."""
        strategy = self._strategy

        def enter(_: Tensor) -> None:
            if not self.is_active:
                self._backward_hooks.enter_context(self.following(strategy))
                torch.autograd.Variable._execution_engine.queue_callback(self.end_backward)

        if loss.requires_grad:
            loss.register_hook(enter)

    def end_backward(self) -> None:
        """Remove the hooks of `follow_in_backward`. torch calls this unless the backward pass is interrupted."""
        self._backward_hooks.close()

    def _end_forward(self) -> None:
        """Undo what a forward pass set. After an interrupt, torch doesn't call the hooks that would."""
        self._forward_cleanup.close()
        self.selection, self._model_arguments = None, {}

    def _before_model(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._is_given:
            return None
        self._end_forward()
        self._model_arguments = kwargs
        if not self._strategy.selects:
            return None
        labels = kwargs.get("labels")
        has_own_targets = any(kwargs.get(name) is not None for name in ("shift_labels", "support_ids", "score_ids"))
        if not kwargs.get("fused_lm_head") or labels is None or has_own_targets:
            if self._strategy.folds and torch.is_grad_enabled():
                self.warn_sharing_off("the loss isn't taken token by token from TRL's fused LM head")
            return None
        targets = targets_of(labels)
        if not (places := np.flatnonzero(targets != IGNORE)).size:
            places = np.zeros(1, np.int64)  # one position, which scores 0, keeps every weight in the graph
        tree = self._tree_of(kwargs, places) if self._strategy.folds and not args else None
        if tree is None and len(places) > (1 - _LEAST_SAVING) * len(targets):
            return None
        self.selection, distinct = select(tuple(labels.shape), targets, places, tree)
        count = len(places) if kwargs.get("num_items_in_batch") is None else kwargs["num_items_in_batch"]
        shifted = sent_to(distinct, labels.device)[None]
        return args, kwargs | {"shift_labels": shifted, "num_items_in_batch": count}

    def _tree_of(self, kwargs: dict[str, Any], places: np.ndarray) -> Tree | None:
        if others := unfoldable_inputs(kwargs):
            self.warn_sharing_off(f"the batch has {', '.join(others)}")
            return None
        ids = kwargs["input_ids"]
        layout = sequences_of(ids, kwargs)
        if layout is None or ((needed := lengths_through(places, layout[0])) > layout[1]).any():
            self.warn_sharing_off("the batch is padded on the left, or has a custom attention mask or position_ids")
            return None
        keys = ids.cpu().numpy().ravel()
        tree = fold(~keys if self.reverses_order else keys, layout[0], needed)
        is_packed = len(needed) > len(ids)
        if not is_packed and len(tree.token_at) > (1 - _LEAST_SAVING) * ids.numel():
            return None
        if self.rope_depends_on_length:  # one more token, at the batch's last position, keeps its frequencies
            paths = [*tree.paths, np.array([len(tree.token_at)])]
            return Tree(np.append(tree.token_at, 0), tree.node_at, paths, [*tree.shared, 0])
        return tree

    def _before_layers(self, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        tree = self.selection.tree if self.selection else None
        if self.selection and tree is not None:
            row = self._row_of(tree, args[0] if args else kwargs["input_ids"], kwargs.get("position_ids"))
            args, kwargs = (), {"use_cache": False, **row, **self.selection.image_inputs}
        elif self._strategy.attends or self._strategy.recurrence:
            tree = _plain_packs(self._model_arguments or kwargs)
            if tree is not None:
                kwargs = kwargs | {"use_cache": False}  # a cache would carry state from one sequence to the next
        self._tree = tree
        mask = TreeMask(tree, self._strategy.may_use_varlen) if tree is not None else None
        self._forward_cleanup.callback(current_mask.reset, current_mask.set(mask))
        return args, kwargs

    def _row_of(self, tree: Tree, ids: Tensor, positions: Tensor | None) -> dict[str, Tensor]:
        row = {
            "input_ids": ids.flatten()[sent_to(tree.token_at, ids.device)][None],
            "position_ids": sent_to(tree.positions.copy(), ids.device)[None],
        }
        if self.rope_depends_on_length:
            row["position_ids"][0, -1] = ids.shape[1] - 1 if positions is None else positions.max()
        embedding = self.model.get_input_embeddings()
        if alpha := vars(embedding).get("neftune_noise_alpha"):  # its noise shrinks with the row's length
            self._forward_cleanup.callback(setattr, embedding, "neftune_noise_alpha", alpha)
            embedding.neftune_noise_alpha = alpha * math.sqrt(len(tree.token_at) / ids.shape[1])
        return row

    def _after_layers(self, backbone: nn.Module, _: object, output: ModelOutput | None) -> None:
        self._forward_cleanup.close()
        if output is None:  # the forward pass failed
            return
        hidden, tree = output[0], self._tree
        if hidden.requires_grad:  # a step may make several forward passes, and each is recomputed on its own tree
            hidden.register_hook(lambda _: setattr(self, "_tree", tree))
        if self.selection:
            nodes = sent_to(self.selection.nodes, hidden.device)
            output["last_hidden_state"] = hidden.flatten(0, 1).index_select(0, nodes)[None]

    def _after_model(self, model: nn.Module, _: object, kwargs: dict[str, Any], output: ModelOutput | None) -> None:
        if self._is_given:
            if output is not None:  # FSDP2 warns of a view among a module's outputs
                for name in output.keys() & _PER_TOKEN_OUTPUTS:
                    output[name] = output[name].clone()
            return
        selection = self.selection
        self.selection, self._model_arguments = None, {}
        if selection is None or output is None:
            return
        scored = output["log_probs"]
        places, slots = (sent_to(index, scored.device) for index in (selection.places, selection.slots))
        for name in _PER_TOKEN_OUTPUTS:
            if (values := output.get(name)) is not None:
                at_places = values[0].index_select(0, slots)
                flat = values.new_zeros(math.prod(selection.shape)).index_copy(0, places, at_places)
                output[name] = flat.view(selection.shape)[:, :-1].clone()  # FSDP2 warns of a view
        # The model's own loss counted each distinct target once.
        output["loss"] = output["loss"] + (scored.sum() - output["log_probs"].sum()) / kwargs["num_items_in_batch"]


def _plain_packs(kwargs: dict[str, Any]) -> Tree | None:
    tensors = {name for name, value in kwargs.items() if isinstance(value, Tensor)} - {"inputs_embeds", "shift_labels"}
    has_past = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    if has_past or "position_ids" not in tensors or "attention_mask" in tensors or not tensors <= _FOLDABLE:
        return None
    name = next(name for name in ("input_ids", "inputs_embeds", "position_ids") if kwargs.get(name) is not None)
    layout = sequences_of(kwargs[name], kwargs)
    return side_by_side(layout[1]) if layout else None


def sequences_of(ids: Tensor, kwargs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray] | None:
    tensors = [kwargs.get(name) for name in ("attention_mask", "position_ids")]
    if any(tensor is not None and getattr(tensor, "ndim", 0) != 2 for tensor in tensors):
        return None
    mask, positions = (None if tensor is None else tensor.long().cpu().numpy() for tensor in tensors)
    return sequences_in(tuple(ids.shape[:2]), mask, positions)

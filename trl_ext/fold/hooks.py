"""Hooks that fold a batch on its way into the model, and unfold the scores on their way out.

    batch -> fold -> layers -> the distinct (node, target) pairs -> output layer -> a score for each place of the batch

So the loss, the metrics and any code of the user's see the batch and the outputs that they would have seen.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from trl_ext.core import IGNORE, is_peft_model, language_model_of
from trl_ext.fold.attention import TreeMask, mask_of_this_pass, tree_attention
from trl_ext.fold.recurrence import BOUNDARY_ARGUMENTS, ByDocument, Method, recurrent_layers
from trl_ext.fold.tree import BothWays, Tree, documents_in, fold, lengths_through, side_by_side

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_FOLDABLE = {"input_ids", "attention_mask", "position_ids", "labels", *BOUNDARY_ARGUMENTS}
_FOLDABLE |= {"use_cache", "return_dict", "fused_lm_head", "num_items_in_batch", "router_aux_loss_coef"}
_PER_TOKEN_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "label_mask")
_LEAST_SAVING = 0.03  # below this, gathering would cost what it saves


class Plan(NamedTuple):
    """What the hooks do. The default is nothing."""

    selects: bool = False  # only trained positions reach the output layer
    folds: bool = False
    attends: bool = False  # our attention stands in for SDPA
    may_use_varlen: bool = False
    recurrence: Method | None = None
    both_ways: BothWays | None = None


class Selection(NamedTuple):
    """The scoring of one pass."""

    shape: tuple[int, int]
    places: np.ndarray  # in the flattened batch, of each token whose successor is trained
    nodes: np.ndarray  # to score
    slots: np.ndarray  # for each place, the index of its score
    tree: Tree | None
    further: Mapping[str, Any] = {}  # of the folded row's inputs, for its images


def targets_of(labels: Tensor) -> np.ndarray:
    """Return for each place of the flattened batch the label that follows it."""
    return nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE).cpu().numpy().ravel()


def select(
    shape: tuple[int, int], targets: np.ndarray, places: np.ndarray, tree: Tree | None
) -> tuple[Selection, np.ndarray]:
    """Return the selection that scores each distinct pair of a node and a target once, and those targets."""
    nodes = places if tree is None else tree.node_at[places]
    _, first, slots = np.unique(nodes << 32 | (targets[places] - IGNORE), return_index=True, return_inverse=True)
    return Selection(shape, places, nodes[first], slots, tree), targets[places[first]]


def unfoldable_inputs(inputs: dict[str, Any]) -> list[str]:
    return [
        name for name, value in inputs.items() if name not in _FOLDABLE and value is not None and value is not False
    ]


class Folding:
    def __init__(self, model: nn.Module, left_unfolded: Callable[[str], None]) -> None:
        self.model, self.left_unfolded = model, left_unfolded
        self.backbone = (model.get_base_model() if is_peft_model(model) else model).base_model
        self.decoder = language_model_of(self.backbone)
        self.recurrent_layers = recurrent_layers(self.decoder)
        rope = str(getattr(model.config.get_text_config(), "rope_parameters", None))
        self.rope_depends_on_length = "longrope" in rope or "dynamic" in rope
        self.selection: Selection | None = None
        self._is_given = False
        self.reverses_order = False  # for the probe
        self.is_active, self._plan = False, Plan()
        self._leaving, self._in_backward = ExitStack(), ExitStack()
        self._tree: Tree | None = None
        self._model_arguments: dict[str, Any] = {}  # not all models hand the positions on to their layers

    @contextmanager
    def following(self, plan: Plan) -> Iterator[None]:
        """Hook the model for the block. It should span the backward pass, which runs checkpointed layers again."""
        self._plan, self.is_active = plan, True
        with ExitStack() as stack:
            stack.callback(setattr, self, "is_active", False)
            stack.callback(self._end_pass)
            if plan.attends:
                stack.enter_context(tree_attention(self.model.config))
            if plan != Plan():
                stack.enter_context(self.model.register_forward_pre_hook(self._before_model, with_kwargs=True))
                stack.enter_context(
                    self.model.register_forward_hook(
                        self._after_model, with_kwargs=True, always_call=True, prepend=True
                    )
                )
                stack.enter_context(self.backbone.register_forward_pre_hook(self._before_layers, with_kwargs=True))
                stack.enter_context(self.backbone.register_forward_hook(self._after_layers, always_call=True))
            for layer in self.recurrent_layers if plan.recurrence else ():
                hooks = ByDocument(cast(Method, plan.recurrence), lambda: self._tree)
                stack.enter_context(layer.register_forward_pre_hook(hooks.before, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(hooks.after))
            stack.callback(setattr, self, "_tree", None)
            yield

    @contextmanager
    def given(self, selection: Selection) -> Iterator[None]:
        """Let the block's pass follow this selection, and leave its scores in the order of the selection's nodes."""
        self._end_pass()
        self.selection, self._is_given = selection, True
        try:
            yield
        finally:
            self._is_given = False
            self._end_pass()

    def follow_in_backward(self, loss: Tensor) -> None:
        """Hook the model again, as for the pass that gave `loss`, for as long as its backward pass takes."""
        plan = self._plan

        def enter(_: Tensor) -> None:
            if not self.is_active:
                self._in_backward.enter_context(self.following(plan))
                torch.autograd.Variable._execution_engine.queue_callback(self.end_backward)

        if loss.requires_grad:
            loss.register_hook(enter)

    def end_backward(self) -> None:
        """Remove the hooks of `follow_in_backward`. torch calls this unless the backward pass is interrupted."""
        self._in_backward.close()

    def _end_pass(self) -> None:
        """Undo what a forward pass set. After an interrupt, torch doesn't call the hooks that would."""
        self._leaving.close()
        self.selection, self._model_arguments = None, {}

    def _before_model(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._is_given:
            return None
        self._end_pass()
        labels, self._model_arguments = kwargs.get("labels"), kwargs
        if not self._plan.selects:
            return None
        has_own_targets = any(kwargs.get(name) is not None for name in ("shift_labels", "support_ids", "score_ids"))
        if not kwargs.get("fused_lm_head") or labels is None or has_own_targets:
            if self._plan.folds and torch.is_grad_enabled():
                self.left_unfolded("the loss isn't taken token by token from TRL's output layer")
            return None
        targets = targets_of(labels)
        if not (places := np.flatnonzero(targets != IGNORE)).size:
            places = np.zeros(1, np.int64)  # one position, which scores 0, keeps every weight in the graph
        tree = self._folded(kwargs, places) if self._plan.folds and not args else None
        if tree is None and len(places) > (1 - _LEAST_SAVING) * len(targets):
            return None
        self.selection, distinct = select(tuple(labels.shape), targets, places, tree)
        count = len(places) if kwargs.get("num_items_in_batch") is None else kwargs["num_items_in_batch"]
        shifted = torch.from_numpy(distinct).to(labels.device)[None]
        return args, kwargs | {"shift_labels": shifted, "num_items_in_batch": count}

    def _folded(self, kwargs: dict[str, Any], places: np.ndarray) -> Tree | None:
        if others := unfoldable_inputs(kwargs):
            self.left_unfolded(f"the batch has {', '.join(others)}")
            return None
        ids, documents = kwargs["input_ids"], documents_of(kwargs["input_ids"], kwargs)
        if documents is None or ((needed := lengths_through(places, documents[0])) > documents[1]).any():
            self.left_unfolded("the batch is padded on the left, or has a mask or positions of its own")
            return None
        keys = ids.cpu().numpy().ravel()
        tree = fold(~keys if self.reverses_order else keys, documents[0], needed)
        is_packed = len(needed) > len(ids)
        if not is_packed and len(tree.token_at) > (1 - _LEAST_SAVING) * ids.numel():
            return None
        if self.rope_depends_on_length:  # one more token, at the batch's last position, keeps its frequencies
            paths, shared = [*tree.paths, np.array([len(tree.token_at)])], [*tree.shared, 0]
            return Tree(np.append(tree.token_at, 0), tree.node_at, paths, shared)
        return tree

    def _before_layers(self, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        ids, plan = args[0] if args else kwargs.get("input_ids"), self._plan
        tree = self.selection.tree if self.selection else None
        if self.selection and tree is not None:
            row = self._row_of(tree, ids, kwargs.get("position_ids"))
            args, kwargs = (), {"use_cache": False, **row, **self.selection.further}
        elif (plan.attends or plan.recurrence) and (tree := _plain_packs(self._model_arguments or kwargs)):
            kwargs = kwargs | {"use_cache": False}  # a cache would carry state from one document to the next
        self._tree = tree
        mask = TreeMask(tree, plan.may_use_varlen) if tree is not None else None
        self._leaving.callback(mask_of_this_pass.reset, mask_of_this_pass.set(mask))
        return args, kwargs

    def _row_of(self, tree: Tree, ids: Tensor, positions: Tensor | None) -> dict[str, Tensor]:
        row = {
            "input_ids": ids.flatten()[torch.from_numpy(tree.token_at).to(ids.device)][None],
            "position_ids": torch.tensor(tree.positions).to(ids.device)[None],
        }
        if self.rope_depends_on_length:
            row["position_ids"][0, -1] = ids.shape[1] - 1 if positions is None else positions.max()
        embedding = self.model.get_input_embeddings()
        if alpha := vars(embedding).get("neftune_noise_alpha"):  # its noise shrinks with the row's length
            self._leaving.callback(setattr, embedding, "neftune_noise_alpha", alpha)
            embedding.neftune_noise_alpha = alpha * math.sqrt(len(tree.token_at) / ids.shape[1])
        return row

    def _after_layers(self, backbone: nn.Module, _: object, output: ModelOutput | None) -> None:
        self._leaving.close()
        if output is None:  # the pass failed
            return
        hidden, tree = output[0], self._tree
        if hidden.requires_grad:  # a step may make several passes, and each is recomputed on its own tree
            hidden.register_hook(lambda _: setattr(self, "_tree", tree))
        if self.selection:
            nodes = torch.from_numpy(self.selection.nodes).to(hidden.device)
            output["last_hidden_state"] = hidden.flatten(0, 1).index_select(0, nodes)[None]

    def _after_model(self, model: nn.Module, _: object, kwargs: dict[str, Any], output: ModelOutput | None) -> None:
        if self._is_given:
            if output is not None:  # FSDP2 warns of a view among a module's outputs
                for name in output.keys() & _PER_TOKEN_OUTPUTS:
                    output[name] = output[name].clone()
            return
        selection, self.selection, self._model_arguments = self.selection, None, {}
        if selection is None or output is None:
            return
        (rows, width), scored = selection.shape, output["log_probs"]
        places, slots = (torch.from_numpy(index).to(scored.device) for index in (selection.places, selection.slots))
        for name in _PER_TOKEN_OUTPUTS:
            if (values := output.get(name)) is not None:
                everywhere = values.new_zeros(rows * width).index_copy(0, places, values[0].index_select(0, slots))
                output[name] = everywhere.view(rows, width)[:, :-1].clone()  # FSDP2 warns of a view
        # The model's own loss counted each distinct target once.
        output["loss"] = output["loss"] + (scored.sum() - output["log_probs"].sum()) / kwargs["num_items_in_batch"]


def _plain_packs(kwargs: dict[str, Any]) -> Tree | None:
    tensors = {name for name, value in kwargs.items() if isinstance(value, Tensor)} - {"inputs_embeds", "shift_labels"}
    has_past = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    if has_past or "position_ids" not in tensors or "attention_mask" in tensors or not tensors <= _FOLDABLE:
        return None
    tokens = next(
        kwargs[name] for name in ("input_ids", "inputs_embeds", "position_ids") if kwargs.get(name) is not None
    )
    documents = documents_of(tokens, kwargs)
    return side_by_side(documents[1]) if documents else None


def documents_of(ids: Tensor, kwargs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray] | None:
    tensors = [kwargs.get(name) for name in ("attention_mask", "position_ids")]
    if any(tensor is not None and getattr(tensor, "ndim", 0) != 2 for tensor in tensors):
        return None
    mask, positions = (None if tensor is None else tensor.long().cpu().numpy() for tensor in tensors)
    return documents_in(tuple(ids.shape[:2]), mask, positions)

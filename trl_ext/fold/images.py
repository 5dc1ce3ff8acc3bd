"""Images in a prefix tree: each is encoded once, and the model's own forward pass puts the features in place."""

import inspect
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.utils import ModelOutput

from trl_ext.core import ModelInputs, Row
from trl_ext.fold.hooks import Selection
from trl_ext.fold.micro_batches import MicroBatch
from trl_ext.fold.tree import Bidirectional
from trl_ext.images import BatchImages, Placed

_INNER_STATES = ("last_hidden_state", "hidden_states", "attentions")  # of the vision tower; the decoder reads none


class _Encoded(NamedTuple):
    kind: type[ModelOutput]
    outputs: Row  # with the vision tower's autograd graph, if it is trained
    leaves: Row  # detached, to accumulate the gradients of each micro-batch that uses the image


class ImageFeatures:
    """This holds the image features of one optimizer step."""

    def __init__(self, backbone: nn.Module, decoder: nn.Module, device: torch.device) -> None:
        self.backbone, self.device = backbone, device
        in_decoder = set(decoder.parameters())
        self._is_trained = any(weight.requires_grad and weight not in in_decoder for weight in backbone.parameters())
        self._encoded: dict[str, _Encoded] = {}

    def encode(self, inputs: ModelInputs) -> _Encoded:
        moved = tree_map_only(Tensor, lambda value: value.to(self.device), inputs)
        with torch.set_grad_enabled(self._is_trained and torch.is_grad_enabled()):
            get_features = self.backbone.get_image_features
            output = get_features(**_accepted_by(get_features, moved), return_dict=True)
        outputs = {name: value for name, value in output.items() if name not in _INNER_STATES}
        leaves = tree_map_only(Tensor, lambda value: value.detach().requires_grad_(value.requires_grad), outputs)
        return _Encoded(type(output), outputs, leaves)

    def selection_for(self, batch: MicroBatch, bidirectional: Bidirectional | None) -> Selection:
        """Return the micro-batch's selection, with the image features and the positions of its prefix tree."""
        images, tree = batch.images, batch.selection.tree
        if not images or not images.placed or tree is None:
            return batch.selection
        at_node = dict(sorted((int(tree.node_at[image.start]), image) for image in images.placed))
        for digest in dict.fromkeys(image.file.digest for image in at_node.values()):
            if digest not in self._encoded:
                self._encoded[digest] = self.encode(images.inputs[digest])
        encoded = [self._encoded[image.file.digest] for image in at_node.values()]
        fields = {name: _joined(name, [each.leaves[name] for each in encoded]) for name in encoded[0].leaves}
        inputs: Row = {"mm_encoder_outputs": {"image": encoded[0].kind(**fields)}}
        ids = batch.ids[tree.token_at]
        if hasattr(self.backbone, "get_rope_index"):
            inputs["position_ids"] = self._positions(ids, tree.paths, at_node, images).to(self.device)
        tree = tree.with_spans(ids == images.placeholder, bidirectional) if bidirectional else tree
        return batch.selection._replace(tree=tree, image_inputs=inputs)

    def _positions(
        self, ids: np.ndarray, paths: list[np.ndarray], at_node: dict[int, Placed], images: BatchImages
    ) -> Tensor:
        """Ask the model for the RoPE positions of each sequence by itself."""
        method = self.backbone.get_rope_index
        found = []
        for path in paths:
            own = [images.inputs[at_node[node].file.digest] for node in path[np.isin(path, list(at_node))].tolist()]
            positions = torch.arange(len(path))
            if own:
                row = torch.from_numpy(ids[path])[None]
                grids = {name: torch.cat([each[name] for each in own]) for name in _accepted_by(method, own[0])}
                types = _accepted_by(method, {"mm_token_type_ids": (row == images.placeholder).long()})
                positions = method(input_ids=row, **grids, **types)[0]
            found.append(positions)
        joined = torch.zeros(*max((each.shape[:-1] for each in found), key=len), len(ids), dtype=torch.int64)
        joined = joined.to(max((each.dtype for each in found), key=lambda kind: kind.is_floating_point))
        for path, positions in zip(paths, found, strict=True):
            joined[..., path] = positions.to(joined)
        return joined

    def finish(self, keep: Collection[str] = ()) -> None:
        """Backpropagate through the vision tower, except for the images to `keep` for the next micro-batch."""
        for digest in [digest for digest in self._encoded if self._is_trained and digest not in keep]:
            _, outputs, leaves = self._encoded.pop(digest)
            pairs = zip(tree_leaves(outputs), tree_leaves(leaves), strict=True)
            if reached := [(output, leaf.grad) for output, leaf in pairs if getattr(leaf, "grad", None) is not None]:
                torch.autograd.backward(*zip(*reached, strict=True))


def _accepted_by(method: Callable[..., object], inputs: Row) -> Row:
    names = inspect.signature(method).parameters
    return {name: value for name, value in inputs.items() if name in names}


def _joined(name: str, values: Sequence[Any]) -> Any:
    """Join one output of several images. Any list but `pooler_output` has an entry for each of some layers."""
    if isinstance(values[0], Tensor):
        return torch.cat(list(values))
    if name == "pooler_output":
        return list(chain.from_iterable(values))
    return [_joined("pooler_output", layer) for layer in zip(*values, strict=True)]

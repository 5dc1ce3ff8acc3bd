"""Two questions put to the real model on a tiny pack: do documents leak, and does our attention agree with its own?"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from transformers import PretrainedConfig

from trl_ext.tokenizer import Tokenizer
from trl_ext.training.attention import per_document_attention
from trl_ext.training.batch_guard import Collate, ModelInputs

_DOCUMENT_LENGTH = 8
_TRIALS = 3


class Probe:
    """`collate` turns packed rows into a batch on the model's device, as training does."""

    def __init__(self, model: nn.Module, config: PretrainedConfig, tokenizer: Tokenizer, collate: Collate) -> None:
        self.model, self.config, self.collate = model, config, collate
        self._generator = torch.Generator().manual_seed(0)
        size = min(len(tokenizer), getattr(config.get_text_config(), "vocab_size", len(tokenizer)), 2000)
        self._ids = torch.tensor(sorted(set(range(size)) - set(getattr(tokenizer, "added_tokens_decoder", ()))))

    def _document(self, length: int = _DOCUMENT_LENGTH) -> list[int]:
        return self._ids[torch.randint(len(self._ids), (length,), generator=self._generator)].tolist()

    def _batch(self, *rows: list[list[int]]) -> ModelInputs:
        packs = [{"input_ids": sum(row, []), "seq_lengths": [len(document) for document in row]} for row in rows]
        return {name: value for name, value in self.collate(packs).items() if name != "labels"}

    def _logits(self, batch: ModelInputs, *, per_document: bool) -> torch.Tensor:
        switch = per_document_attention(self.config) if per_document else nullcontext()
        with _untouched(self.model, batch["input_ids"].device), switch:
            logits = self.model(**batch, use_cache=False).logits
        return logits[:, -batch["input_ids"].shape[1] :].flatten(0, 1).float()  # prompt tuning puts tokens in front

    def leaks(self, *, per_document: bool) -> bool:
        """Whether a document's outputs move when the one before it changes.

        The first and last documents swap places. The pack keeps the same tokens, so a mixture of experts gives each
        expert the same work, and an isolated model repeats itself to the last bit or nearly. A leak shows in every
        trial; rounding doesn't.
        """
        middle = slice(_DOCUMENT_LENGTH, 2 * _DOCUMENT_LENGTH)
        for _ in range(_TRIALS):
            first, second, third = self._document(), self._document(), self._document()
            same, again, swapped = (
                self._logits(self._batch(row), per_document=per_document)[middle]
                for row in ([first, second, third], [first, second, third], [third, second, first])
            )
            if _distance(same, swapped).max() <= max(1e-5, 4 * _distance(same, again).max()):
                return False
        return True

    def attention_problem(self, *, half_precision: bool) -> str | None:
        """Why per-document attention can't stand in for this model's own, or None if it can."""
        batch = self._batch([self._document(length) for length in (11, 1, 7)], [self._document(5), self._document(9)])
        stock = self._logits(batch, per_document=False)
        # Boundaries that join each row's documents must change the result, or the model isn't passing them on.
        rows, width = batch["input_ids"].shape
        joined = (torch.arange(rows + 1) * width).to(batch["cu_seq_lens_q"])
        try:
            ours = self._logits(batch, per_document=True)
            misled = self._logits(batch | {"cu_seq_lens_q": joined, "cu_seq_lens_k": joined}, per_document=True)
        except Exception as error:
            return f"the model fails with it ({type(error).__name__}: {error})"
        if torch.equal(ours, misled):
            return "the model doesn't pass the document boundaries to its attention"
        distance = _distance(stock, ours)
        # In half precision, rounding can send the odd token to another expert.
        difference = float(distance.quantile(0.75) if half_precision else distance.max())
        if not difference <= (5e-2 if half_precision else 1e-3):
            return f"its outputs differ from the model's own by {difference:.2g}"
        return None


def _distance(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (reference - other).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-12)


@contextmanager
def _untouched(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    devices = [] if device.type in ("cpu", "xla") else [device]
    for module, _ in modes:
        # Dropout is off. But on a CPU, bitsandbytes repacks a quantized layer for good once it runs in eval mode.
        module.training = any(hasattr(weight, "quant_state") for weight in module.parameters(recurse=False))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training

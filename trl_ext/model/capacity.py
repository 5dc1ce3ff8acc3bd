"""Check that a model can take the ids and the lengths in the data."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from torch import nn
from transformers import PreTrainedModel

from trl_ext.core import ModelInputs, named_by_number, offsets_of, read_batches
from trl_ext.errors import ModelError

NamedExamples = Iterable[tuple[pa.Table, Sequence[str]]]  # tables, each with the name of each of its rows


class Capacity:
    """The ids and the lengths that a model can take."""

    def __init__(self, model: PreTrainedModel) -> None:
        config, embedding = model.config.get_text_config(), model.get_input_embeddings()
        self.vocabulary = max(getattr(embedding, "num_embeddings", 0), getattr(config, "vocab_size", 0))
        longest = getattr(config, "max_position_embeddings", None) or 0
        # Some tables keep two rows for themselves.
        sizes = [
            m.num_embeddings
            for name, m in model.named_modules()
            if isinstance(m, nn.Embedding) and re.search("pos|wpe", name.rpartition(".")[2])
        ]
        self.positions = longest if any(0 <= size - longest <= 2 for size in sizes) else None

    def excess(self, ids: np.ndarray, offsets: np.ndarray) -> tuple[int, str] | None:
        """Return the first sequence that doesn't fit, and what is wrong with it."""
        if len(ids) and ids.max() >= self.vocabulary:
            place = int((ids >= self.vocabulary).argmax())
            return int(np.searchsorted(offsets, place, side="right")) - 1, (
                f"has the token id {ids[place]}, and the model's embedding has {self.vocabulary} rows. After adding "
                "tokens, call model.resize_token_embeddings(len(tokenizer)); else check the tokenizer"
            )
        if self.positions and (too_long := np.flatnonzero(np.diff(offsets) > self.positions)).size:
            return int(too_long[0]), (
                f"has {np.diff(offsets)[too_long[0]]} tokens, and the model's table of learned positions has "
                f"{self.positions}. Set max_length={self.positions} or less"
            )
        return None

    def require_dataset_fits(self, split: str, dataset: object, examples: Callable[[], NamedExamples]) -> None:
        """Check a whole dataset, or a stream's first rows. `examples` know the user's rows, but take long to make."""
        if (
            not isinstance(dataset, Dataset)
            or "input_ids" not in dataset.features
            or dataset.format["type"] == "custom"
        ):
            return self.require_fit(split, examples())
        columns = [name for name in ("input_ids", "labels", "seq_lengths") if name in dataset.features]
        try:
            self.require_fit(split, named_by_number(read_batches(dataset, columns)))
        except ModelError:
            self.require_fit(split, examples())
            raise

    def require_fit(self, split: str, tables: NamedExamples) -> None:
        for table, names in tables:
            rows = offsets_of(pc.list_value_length(table["input_ids"]).to_numpy())
            sequences = (
                offsets_of(pc.list_flatten(table["seq_lengths"]).to_numpy())
                if "seq_lengths" in table.column_names
                else rows
            )
            for column in {"input_ids", "labels"}.intersection(table.column_names):
                if found := self.excess(pc.list_flatten(table[column]).to_numpy(), sequences):
                    row = int(np.searchsorted(rows, sequences[found[0]], side="right")) - 1
                    raise ModelError(f"{split} {names[row]} {found[1]}.")

    def require_batch_fits(self, batch: ModelInputs, step: int) -> None:
        ids, positions = batch["input_ids"].cpu().numpy(), batch.get("position_ids")
        starts = np.arange(len(ids)) * ids.shape[1] if positions is None else np.flatnonzero(positions.cpu() == 0)
        if found := self.excess(ids.ravel(), np.append(starts, ids.size)):
            raise ModelError(f"A row of step {step} {found[1]}.")

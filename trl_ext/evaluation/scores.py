"""A model's loss on each held-out example."""

from itertools import chain, repeat
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch import Tensor
from tqdm.auto import tqdm

from trl_ext.core import SOURCES, Settings, collect, list_array, offsets_of
from trl_ext.fold import Scorer
from trl_ext.images import Vision
from trl_ext.memory import Batcher, row_lengths
from trl_ext.model import Capacity
from trl_ext.prepare import Prepared
from trl_ext.training import WithImages, WithTokenColumns, target_weights


class Score(NamedTuple):
    row: str
    tokens: int
    correct: int
    weight: float
    loss: float  # summed over its tokens, by their weights
    by_source: dict[int, tuple[float, float]]  # the loss and the weight of each source's tokens


def single_examples(prepared: Prepared, settings: Settings) -> tuple[Dataset, list[str]]:
    """Take packs apart, which gives each row's loss, and name each example's row."""
    if settings.joins_examples:
        return prepared.dataset, [f"pack {number}" for number in range(len(prepared.dataset))]
    tables, places = [], []
    for table, rows in prepared.examples():
        if "seq_lengths" in table.column_names:
            lengths = table["seq_lengths"].combine_chunks()
            rows = [rows[index] for index in pc.list_parent_indices(lengths).to_pylist()]
            edges = offsets_of(lengths.flatten())
            table = pa.table(
                {name: list_array(table[name].combine_chunks().flatten(), edges) for name in table.column_names[:-1]}
            )
        tables.append(table)
        places += rows
    return collect(tables, tables[0].schema), places


@torch.no_grad()
def score(
    scorer: Scorer,
    examples: Dataset,
    rows: list[str],
    batch_size: int,
    vision: Vision | None = None,
    memory_limit: int | None = None,
    answer_tokens: int = 0,
) -> list[Score]:
    """Score each example, with prefixes shared as in training. `rows` names them."""
    Capacity(scorer.model.eval()).require_fit("eval", [(examples.data.table, rows)])
    collate = WithImages(pad_token_id=0, vision=vision) if vision else WithTokenColumns(pad_token_id=0)

    def scored(span: slice) -> list[Score]:
        tokens = scorer.score(batch := collate(examples.select(range(span.start, span.stop)).to_list()))
        weights = target_weights(batch).to(tokens.log_probs)
        per_token = (tokens.has_label, tokens.is_top1, weights, -tokens.log_probs * weights)
        sources = map(_by_source, batch[SOURCES][:, 1:], per_token[3], weights) if SOURCES in batch else repeat({})
        return list(map(Score, rows[span], *(values.sum(1).tolist() for values in per_token), sources))

    batcher = Batcher(scorer.model, memory_limit, has_images=bool(vision))
    parts = batcher.scoring(scorer, row_lengths(examples).tolist(), batch_size, scored, answer_tokens)
    return list(tqdm(chain.from_iterable(parts), "Scoring", len(examples), delay=1))


def _by_source(sources: Tensor, losses: Tensor, weights: Tensor) -> dict[int, tuple[float, float]]:
    """Split one example's sums by source, as a pack of `wrapped` may have several."""
    masks = {id_: (sources == id_).to(losses.device) for id_ in sources.unique().tolist()}
    return {id_: (float(losses[mask].sum()), float(weights[mask].sum())) for id_, mask in masks.items()}

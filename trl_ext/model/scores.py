"""A model's loss on each held-out example."""

import tempfile
import warnings
from typing import Any, NamedTuple

from datasets import Dataset
from torch import nn
from tqdm.auto import tqdm

from trl_ext.config import SFTConfig
from trl_ext.errors import DataWarning
from trl_ext.rows import SOURCES
from trl_ext.tokenizer import ProcessingClass
from trl_ext.training import SFTTrainer


class Score(NamedTuple):
    row: str
    tokens: int
    correct: int
    weight: float
    loss: float  # summed over its tokens, by their weights
    source: int | None


def score(
    model: nn.Module, tokenizer: ProcessingClass, examples: Dataset, rows: list[str], batch_size: int, **options: Any
) -> list[Score]:
    """By the trainer, so that it is folded and probed as in training. `rows` names the examples."""
    scores: list[Score] = []
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder, report_to="none", max_masked_fraction=1, dataset_kwargs={"skip_prepare_dataset": True}, **options
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)  # they are about training
            trainer = SFTTrainer(model, config, train_dataset=examples, processing_class=tokenizer)
            trainer._require_fit(trainer.train_dataset)
            for start in tqdm(range(0, len(examples), batch_size), "Scoring", delay=1):
                batch = examples.select(range(start, min(start + batch_size, len(examples)))).to_list()
                output, weights = trainer._token_scores(batch)
                per_token = (
                    output.label_mask,
                    output.is_top1,
                    weights,
                    -output.log_probs * weights.to(output.log_probs),
                )
                sources = [row.get(SOURCES, [None])[0] for row in batch]
                scores += map(Score, rows[start:], *(values.sum(1).tolist() for values in per_token), sources)
    return scores

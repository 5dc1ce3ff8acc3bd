"""A model's loss on each held-out example."""

import tempfile
import warnings
from typing import Any, NamedTuple

from datasets import Dataset
from torch import nn
from tqdm.auto import tqdm

from trl_ext.config import SFTConfig
from trl_ext.errors import DataWarning
from trl_ext.tokenizer import ProcessingClass
from trl_ext.training import SFTTrainer


class Score(NamedTuple):
    row: str
    tokens: int
    loss: float  # summed over its tokens
    correct: int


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
                output = trainer._token_scores(
                    examples.select(range(start, min(start + batch_size, len(examples)))).to_list()
                )
                sums = (values.sum(1).tolist() for values in (output.label_mask, -output.log_probs, output.is_top1))
                scores += [Score(rows[start + n], *values) for n, values in enumerate(zip(*sums, strict=True))]
    return scores

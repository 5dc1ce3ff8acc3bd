"""What computing shared prefixes once would save on a prepared dataset, for `check` to say."""

import numpy as np
from datasets import Dataset

from trl_ext.config import SFTConfig
from trl_ext.core import Settings
from trl_ext.prepare import distinct_tokens, documents_of, plan_by_prefixes
from trl_ext.report import Report

_BATCHES_SAMPLED, _TOKENS_PLANNED = 50, 5_000_000
_WORTH_SUGGESTING = 1.5  # times fewer tokens than folding the run's own batches gives


def sharing_note(dataset: Dataset, config: SFTConfig, report: Report) -> str:
    rows, size = dataset.with_format("arrow"), config.per_device_train_batch_size
    keeps_order = config.train_sampling_strategy == "sequential"
    order = np.arange(len(rows)) if keeps_order else np.random.default_rng(0).permutation(len(rows))
    tokens = folded = 0
    for start in range(0, min(len(rows), size * _BATCHES_SAMPLED), size):
        documents = documents_of(rows[order[start : start + size].tolist()])
        tokens, folded = tokens + sum(map(len, documents)), folded + distinct_tokens(documents)
    note = f"Sharing prefixes within a batch saves {1 - folded / tokens:.0%} of the tokens, besides any padding."
    settings = Settings.from_args(config)
    if not settings.max_length or report.distinct_tokens or keeps_order or settings.joins_examples:
        return note
    documents = documents_of(rows[: max(1, len(rows) * _TOKENS_PLANNED // report.tokens)])
    plan = plan_by_prefixes(documents, report.pack_length or settings.pack_length)
    share = sum(distinct_tokens([documents[row] for row in pack]) for pack in plan) / sum(map(len, documents))
    if folded / tokens < _WORTH_SUGGESTING * share:
        return note
    return (
        f"{note} packing=True with packing_strategy='shared_prefix' would save {1 - share:.0%}, in packs of "
        f"{len(documents) / len(plan):,.0f} examples."
    )

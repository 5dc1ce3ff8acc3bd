"""What computing shared prefixes once would save on a prepared dataset, for `check` to say."""

import numpy as np

from trl_ext.config import SFTConfig
from trl_ext.core import Settings
from trl_ext.prepare import Prepared, distinct_tokens, documents_of, plan_by_prefixes

_ROWS_SAMPLED, _TOKENS_PLANNED = 400, 5_000_000
_WORTH_SUGGESTING = 1.5  # times fewer tokens than folding the run's own updates gives


def folded_share(prepared: Prepared, config: SFTConfig) -> float:
    """Return the part of an update's tokens that are distinct, from a sample of updates."""
    rows, size = (
        prepared.dataset.with_format("arrow"),
        config.per_device_train_batch_size * config.gradient_accumulation_steps,
    )
    chats = np.arange(len(rows)) if prepared.chats is None else prepared.chats
    order = np.arange(chats.max() + 1)
    order = order if config.train_sampling_strategy == "sequential" else np.random.default_rng(0).permutation(order)
    tokens = folded = 0
    for start in range(0, min(len(order), max(size, _ROWS_SAMPLED)), size):
        documents = documents_of(rows[np.flatnonzero(np.isin(chats, order[start : start + size])).tolist()])
        tokens, folded = tokens + sum(map(len, documents)), folded + distinct_tokens(documents)
    return folded / tokens


def sharing_note(prepared: Prepared, config: SFTConfig) -> str:
    rows, report, folded = prepared.dataset.with_format("arrow"), prepared.report, folded_share(prepared, config)
    keeps_order = config.train_sampling_strategy == "sequential"
    note = f"Sharing prefixes within an update saves {1 - folded:.0%} of the tokens, besides any padding."
    settings = Settings.from_args(config)
    if not settings.max_length or report.distinct_tokens or keeps_order or settings.joins_examples:
        return note
    documents = documents_of(rows[: max(1, len(rows) * _TOKENS_PLANNED // report.tokens)])
    plan = plan_by_prefixes(documents, report.pack_length or settings.pack_length)
    share = sum(distinct_tokens([documents[row] for row in pack]) for pack in plan) / sum(map(len, documents))
    if folded < _WORTH_SUGGESTING * share:
        return note
    return (
        f"{note} packing=True with packing_strategy='shared_prefix' would save {1 - share:.0%}, in packs of "
        f"{len(documents) / len(plan):,.0f} examples."
    )

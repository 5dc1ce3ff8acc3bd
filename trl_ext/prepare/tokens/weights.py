"""The stages that give each token its weight in the loss: its message's, times its row's, times a prompt's."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trl_ext.core import (
    IGNORE,
    IMAGES,
    WEIGHTS,
    Json,
    RawRows,
    Settings,
    is_weight,
    list_array,
    offsets_of,
    python_rows,
    ranges,
)
from trl_ext.errors import BadRow, from_data
from trl_ext.prepare.tokens.examples import Labelled, labels_for
from trl_ext.prepare.tokens.fitting import Fitted, targets_of
from trl_ext.report import Counts, bad_rows


def column_values(rows: RawRows, name: str) -> list[Json]:
    batch = rows.batch if isinstance(rows.batch, list) else python_rows(rows.batch.select([name]))
    return [row.get(name) for row in batch]


def as_weight(value: Json) -> float:
    """Parse a row's weight. A CSV file's numbers come as text. A row without a weight has 1."""
    with suppress(ValueError, TypeError, OverflowError):
        if is_weight(weight := 1.0 if value is None else float(value)):
            return weight
    raise BadRow(f"its weight is {from_data(repr(value))}; a weight must be a finite number from 0 up")


def read_row_weights(labelled: Labelled, column: str) -> tuple[Labelled, Counts]:
    """Read each row's weight.

    This runs before fitting, so that a row of weight 0 is dropped as one with nothing to train.
    """
    values, weights, problems = column_values(labelled.raw, column), {}, {}
    for row in np.unique(labelled.rows).tolist():
        try:
            weights[row] = as_weight(values[row - labelled.raw.first])
        except BadRow as problem:
            problems[row] = problem
    labelled = labelled.without(problems) if problems else labelled
    examples, row_weights = labelled.examples, np.array([weights[row] for row in labelled.rows.tolist()], np.float32)
    labels = labels_for(examples.labels, np.repeat(row_weights > 0, examples.lengths))
    causes = np.where(row_weights > 0, labelled.causes, "zero_weights").tolist()
    weighed = labelled._replace(examples=replace(examples, labels=labels), causes=causes, row_weights=row_weights)
    return weighed, Counts(dropped=bad_rows(problems))


def weigh(fitted: Fitted, settings: Settings) -> tuple[Fitted, Counts]:
    """Give each token its weight.

    This runs after fitting, so that prompts alone keep no example, and an example's mean is over what is left of it.
    """
    whole, examples = fitted.whole, fitted.whole.examples
    weights = whole.per_token.get(WEIGHTS, np.ones(len(examples.ids), np.float32))
    if settings.prompt_loss_weight:
        is_prompt = (examples.labels == IGNORE) & (whole.per_token.get(IMAGES, 0) == 0)
        weights = np.where(is_prompt, weights * np.float32(settings.prompt_loss_weight), weights)
        labels = np.where(is_prompt & (weights > 0), examples.ids, examples.labels)
        whole = whole._replace(examples=replace(examples, labels=labels))
    weighed = fitted._replace(targets=targets_of(whole))
    if settings.loss_reduction == "example":
        firsts = fitted.starts if whole.seq_lengths is None else offsets_of(whole.seq_lengths.flatten())[:-1]
        kept = ranges(fitted.starts[fitted.is_kept] + 1, fitted.sizes[fitted.is_kept] - 1)
        seen = np.intersect1d(kept, weighed.targets)
        documents = np.searchsorted(firsts, seen, side="right") - 1
        if whole.chats is not None:  # an unrolled chat counts once, by its first piece
            chats = whole.chats[fitted.owners]
            documents = np.where(np.bincount(whole.chats)[chats] > 1, chats.searchsorted(chats), np.arange(len(chats)))[
                documents
            ]
        weights = weights.copy()
        weights[seen] /= np.maximum(np.bincount(documents, weights[seen]), 1e-30)[documents]
    if whole.row_weights is not None:
        weights = weights * np.repeat(whole.row_weights, examples.lengths)
    weighed = weighed._replace(whole=whole._replace(per_token={**whole.per_token, WEIGHTS: weights}))
    if settings.joins_examples and whole.seq_lengths is None:  # `count_packs` counts these
        return weighed, Counts()
    return weighed, Counts(trained_tokens=int(weighed.trained.sum() - fitted.trained.sum()))


def with_weights(examples: pa.Table) -> pa.Table:
    """Give each token the weight 1 in the examples that have none: the column is missing, or their row is null."""
    if WEIGHTS in examples.column_names and not examples[WEIGHTS].null_count:
        return examples
    lengths = pc.list_value_length(examples["input_ids"]).to_numpy()
    weights = np.ones(lengths.sum(), np.float32)
    if WEIGHTS in examples.column_names:
        weights[np.repeat(examples[WEIGHTS].is_valid(), lengths)] = pc.list_flatten(examples[WEIGHTS])
        examples = examples.drop_columns(WEIGHTS)
    return examples.append_column(WEIGHTS, list_array(weights, offsets_of(lengths)))

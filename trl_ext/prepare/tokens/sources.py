"""The stage that counts each source's rows, and marks its tokens so that the loss can be told by source."""

import zlib

import numpy as np

from trl_ext.core import SOURCES
from trl_ext.load import Origin
from trl_ext.prepare.tokens.fitting import Fitted
from trl_ext.prepare.tokens.weights import column_values
from trl_ext.report import Counts, SourceCounts


def source_id(name: str) -> int:
    """Return an id from the name alone, so that batches, ranks and splits agree without knowing all names."""
    return zlib.crc32(name.encode()) >> 1


def count_sources(fitted: Fitted, column: str | None, origin: Origin) -> tuple[Fitted, Counts]:
    whole, (batch, first) = fitted.whole, fitted.whole.raw
    if column:
        values = ["(none)" if value is None else str(value) for value in column_values(whole.raw, column)]
    else:
        values = [origin.sources[entry] for entry in origin.source_of_row[first : first + len(batch)]]
    index_of = {name: index for index, name in enumerate(dict.fromkeys(values))}
    of_row = np.array([index_of[name] for name in values], np.int64)

    def by_source(rows: np.ndarray, amounts: np.ndarray | None = None) -> list[int]:
        return np.bincount(of_row[rows - first], amounts, len(index_of)).astype(int).tolist()

    tokens = by_source(fitted.rows, fitted.trained)
    columns = by_source(first + np.arange(len(batch))), by_source(np.unique(fitted.rows)), by_source(fitted.masked_rows)
    counts = Counts(sources=dict(zip(index_of, map(SourceCounts, *columns, tokens, tokens), strict=True)))
    ids = np.array([source_id(name) for name in index_of], np.int32)[of_row[whole.rows - first]]
    per_token = {**whole.per_token, SOURCES: np.repeat(ids, whole.examples.lengths)}
    return fitted._replace(whole=whole._replace(per_token=per_token)), counts

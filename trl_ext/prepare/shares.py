"""Mix sources so that each has its share of the trained tokens."""

import difflib
import heapq
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trl_ext.core import SOURCES, Settings, offsets_of
from trl_ext.errors import DataError
from trl_ext.prepare.tokens.sources import source_id
from trl_ext.report import Counts, SourceCounts

TOLERANCE = 0.005  # half of what is promised
_MAX_GROWTH_STEPS = 150
T = TypeVar("T")


class MixableRows(NamedTuple):
    """The rows that a table's examples come from."""

    edges: np.ndarray  # row `r` has the examples `edges[r]:edges[r + 1]`
    sources: np.ndarray  # by `source_id`
    trained: np.ndarray
    tokens: np.ndarray

    @classmethod
    def of(cls, table: pa.Table, rows: np.ndarray, trained: np.ndarray) -> Self:
        firsts = np.unique(rows, return_index=True)[1]
        edges, lengths = np.append(firsts, len(rows)), pc.list_value_length(table["input_ids"]).to_numpy()
        sources = pc.list_element(table[SOURCES], 0).to_numpy()[firsts]
        return cls(edges, sources, *(np.diff(offsets_of(values)[edges]) for values in (trained, lengths)))

    def counts(self, chosen: np.ndarray, names: Iterable[str]) -> Counts:
        trained = {name: int(self.trained[chosen][self.sources[chosen] == source_id(name)].sum()) for name in names}
        return Counts(
            examples=int(np.diff(self.edges)[chosen].sum()),
            rows_kept=len(chosen),
            tokens=int(self.tokens[chosen].sum()),
            sources={name: SourceCounts(trained_tokens=tokens) for name, tokens in trained.items()},
        )


def as_mixed(read: Counts, mixed: Counts, settings: Settings) -> Counts:
    """Return the counts of one pass over the rows, with the mixture's examples and tokens."""
    trained = {name: source.trained_tokens for name, source in mixed.sources.items()}
    sources = {name: replace(source, trained_tokens=trained.get(name, 0)) for name, source in read.sources.items()}
    total = read.trained_tokens if settings.joins_examples else sum(trained.values())
    return replace(read, examples=mixed.examples, tokens=mixed.tokens, trained_tokens=total, sources=sources)


def named_shares(asked: Mapping[str, float], known: Collection[str], settings: Settings) -> dict[str, float]:
    """Return `asked` under the data's own names. A file's source can be named by its path as well."""
    shares = {}
    for name, share in asked.items():
        aliases = [name] if settings.source_column else [name, Path(name).name.partition(".")[0]]
        if not (found := [alias for alias in aliases if alias in known and alias not in shares]):
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its sources are {list(known)[:20]}."
            raise DataError(f"source_shares names {name!r}, which the data doesn't have. {hint}")
        shares[found[0]] = share
    return shares


def all_shares(asked: Mapping[str, float], sources: Mapping[str, SourceCounts], settings: Settings) -> dict[str, float]:
    """Return shares that sum to 1. Sources that aren't named divide the rest in proportion to their tokens."""
    shares = named_shares(asked, sources, settings)
    if empty := [name for name, share in shares.items() if share and not sources[name].tokens_per_pass]:
        raise DataError(f"source_shares gives {empty[0]!r} a share, and none of its rows is left to train on.")
    others = {
        name: source.tokens_per_pass
        for name, source in sources.items()
        if name not in shares and source.tokens_per_pass
    }
    if others and (left := 1 - sum(shares.values())) < 1e-9:
        raise DataError(
            f"source_shares leaves nothing for {list(others)[:20]}. Give each a share, or 0 to leave it out."
        )
    shares |= {name: left * tokens / sum(others.values()) for name, tokens in others.items()}
    return {name: share / sum(shares.values()) for name, share in shares.items() if share}


def missed_shares(counts: Counts, shares: Mapping[str, float]) -> Counts:
    miss = max(abs(counts.share_of(name) - share) for name, share in shares.items())
    note = f"The rows are too few and too long for source_shares, which is missed by {miss:.1%}."
    return Counts(notes=[note] if miss > 2 * TOLERANCE else [])


def interleave(sources: Iterable[tuple[Iterable[tuple[T, int]], float]], due_at: float) -> Iterator[T]:
    """Merge sources so that each keeps to its share of the tokens all along, with its rows in their own order.

    A source is its rows, each with its size, and its share. A row is due once the fraction `due_at` of it is. Datasets
    use 0.5 and streams 0, and a checkpoint's place in the data depends on that.

    >>> "".join(interleave([(zip("aaaa", [1] * 4), 2), (zip("bb", [1] * 2), 1)], due_at=0.5))
    'abaaba'
    """

    def timed(rows: Iterable[tuple[T, int]], share: float) -> Iterator[tuple[float, T]]:
        given = 0
        for row, size in rows:
            yield (given + due_at * size) / share, row
            given += size

    return (row for _, row in heapq.merge(*(timed(*source) for source in sources), key=itemgetter(0)))


def mix(rows: MixableRows, shares: dict[str, float], settings: Settings) -> np.ndarray:
    """Choose the rows of a dataset's epoch, and interleave them."""
    members = {name: np.flatnonzero(rows.sources == source_id(name)) for name in shares}
    epochs = [rows.trained[members[name]].sum() / share for name, share in shares.items()]
    repeats = settings.on_source_end == "repeat"
    best: tuple[float, list[np.ndarray]] = (math.inf, [])
    # With a few long rows, only another length of the epoch may come close enough.
    for step in range(_MAX_GROWTH_STEPS):
        size = max(epochs) * 1.03**step if repeats else min(epochs) / 1.01**step
        parts = [_reaching(members[name], rows.trained, size * share, settings) for name, share in shares.items()]
        tokens = np.array([rows.trained[part].sum() for part in parts])
        best = min(best, (abs(tokens / tokens.sum() - list(shares.values())).max(), parts), key=lambda pair: pair[0])
        if best[0] <= TOLERANCE:
            break
    sizes = [rows.trained[part].tolist() for part in best[1]]
    sources = [(zip(part.tolist(), own, strict=True), sum(own)) for part, own in zip(best[1], sizes, strict=True)]
    return np.fromiter(interleave(sources, due_at=0.5), np.int64)


def _reaching(members: np.ndarray, trained: np.ndarray, wanted: float, settings: Settings) -> np.ndarray:
    """Take about `wanted` tokens: whole passes, then rows drawn by the seed, or under `sequential` the first."""
    passes, rest = divmod(round(wanted), int(trained[members].sum()))
    drawn = members if settings.keeps_order else np.random.default_rng(settings.seed).permutation(members)
    count = max(int(abs(offsets_of(trained[drawn]) - rest).argmin()), not passes)
    return np.concatenate([np.tile(members, passes), np.sort(drawn[:count])])


def mix_stream(
    open_pass: Callable[[], Iterator[tuple[pa.Table, MixableRows]]], shares: dict[str, float], settings: Settings
) -> Iterator[tuple[pa.Table, Counts]]:
    """Interleave the rows of a stream. Each source has a reader of its own, which starts again at its end."""
    ended: set[str] = set()

    def is_over() -> bool:
        return bool(ended) and (settings.on_source_end == "stop" or ended == shares.keys())

    def rows_of(name: str) -> Iterator[tuple[tuple[pa.Table, Counts], int]]:
        has_rows = True
        while has_rows and not is_over():
            has_rows = False
            for table, rows in open_pass():
                for row in np.flatnonzero(rows.sources == source_id(name)):
                    has_rows, examples = True, table[rows.edges[row] : rows.edges[row + 1]]
                    yield (examples, rows.counts(np.array([row]), [name])), int(rows.trained[row])
            ended.add(name)

    merged = interleave(((rows_of(name), share) for name, share in shares.items()), due_at=0)
    return takewhile(lambda _: not is_over(), merged)

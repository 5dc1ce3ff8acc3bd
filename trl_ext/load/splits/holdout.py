"""Hold evaluation rows out of the training data, so that no held-out answer is also trained."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import xxhash
from datasets import Dataset

from trl_ext.core import AnyDataset, Settings
from trl_ext.errors import DataError
from trl_ext.load.loaded import loadings_of
from trl_ext.load.origin import origin_of, select_rows, with_origin
from trl_ext.load.scope import finished_shape
from trl_ext.load.splits.digests import Formatter, Keys, row_exchanges, row_keys
from trl_ext.load.splits.seen import Seen, note_keys
from trl_ext.load.splits.split_column import not_split_columns, split_by_column


class NothingToHoldOut(DataError):
    """No row qualifies, or the model was trained on each that was drawn."""


def training_and_held_out(
    dataset: AnyDataset,
    settings: Settings,
    formatting_func: Formatter = None,
    share: float | None = None,
    seen: Seen | None = None,
) -> tuple[AnyDataset, AnyDataset | None]:
    """Return the rows to train on, and those that `eval_fraction`, or else `share` or a `split` column, holds out."""
    if not isinstance(dataset, AnyDataset):
        return dataset, None
    ignored, share = not_split_columns(settings), settings.eval_fraction or share
    is_a_script = formatting_func and not (settings.read_columns_by_name or loadings_of(dataset))
    is_whole = not origin_of(dataset).is_split and (is_a_script or finished_shape(dataset, settings))
    training, marked = (dataset, None) if is_whole else split_by_column(dataset, ignored)
    origin = origin_of(training)
    if not share or origin.prepared or origin.has_hold_out:
        return training, marked
    if settings.hold_out_by == "row" and marked is not None and origin.all_rows:
        # Runs that held out by row drew from all rows, whatever the column said, and keep that draw.
        training, held_out = hold_out(origin.all_rows(), share, settings)
        undecided = with_origin(training, replace(origin_of(training), is_split=False, all_rows=None))
        return split_by_column(undecided, ignored).train, held_out
    return hold_out(training, share, settings, formatting_func, seen)


def hold_out(
    dataset: AnyDataset, share: float, settings: Settings, formatting_func: Formatter = None, seen: Seen | None = None
) -> tuple[Dataset, Dataset]:
    """Return the training and the evaluation rows, in their original order. A `share` from 1 up is a row count.

    A row that is drawn, and that the model has `seen`, is trained. No other takes its place, as the few new rows of a
    continued run would then all be held out.
    """
    if not isinstance(dataset, Dataset):
        raise ValueError("Rows can't be held out of a stream. Unset eval_fraction, and name the evaluation data.")
    size, seen, is_by_row = len(dataset), seen or Seen(), settings.hold_out_by == "row"
    count = int(share) if share >= 1 else max(1, round(share * size))
    if count >= size:
        fix = "Lower eval_fraction." if size > 1 else "Unset eval_fraction, or split the text into several rows."
        raise DataError(f"Holding out {count} of {size} rows leaves none to train on. {fix}")
    keys = list(row_keys(dataset, settings, formatting_func))
    groups, prefix_rows = _groups([None] * size if is_by_row else keys, count)
    firsts, sizes = np.unique(groups, return_counts=True)
    if len(firsts) == 1:
        raise DataError(
            f"All {size:,} rows have the same prompt, so whatever is held out would be trained too. Unset "
            "eval_fraction, or set hold_out_by='row' to hold out some of the answers."
        )
    prompts, wholes = (np.array([key[part] if key else 0 for key in keys], np.uint64) for part in (0, 1))
    is_seen = np.isin(wholes if is_by_row else prompts, seen.trained) | np.isin(wholes, seen.trained)
    if is_by_row or settings.legacy_hold_out:
        order = np.argsort(np.random.default_rng(settings.seed).permutation(size)[firsts])
    else:
        was_held_out = np.isin(wholes, seen.held_out)
        order = np.lexsort((_ranks(keys, groups, settings.seed), ~np.isin(firsts, groups[was_held_out])))
        if not seen.is_whole and 2 * was_held_out.sum() > len(seen.held_out):
            is_seen |= ~was_held_out  # this is that run's data, of which only these are known to be untrained
    if settings.hold_out_by == "shared_answer":
        unfit = {*prefix_rows, *groups[is_seen].tolist()}
        order = _with_shared_answers(order, firsts, groups, _last_answers(dataset, settings), unfit)
    chosen, room = [], count
    for group in order.tolist():
        if sizes[group] <= room and firsts[group] not in prefix_rows:
            chosen.append(group)
            if not (room := room - sizes[group]):
                break
    if not chosen:
        among = np.sort(order) if settings.legacy_hold_out else order
        chosen = [among[np.where(np.isin(firsts, list(prefix_rows)), size, sizes)[among].argmin()]]
    is_held_out = np.isin(groups, np.setdiff1d(firsts[chosen], groups[is_seen]))
    if not is_held_out.any():
        raise NothingToHoldOut(
            f"{seen.name} was trained on all the rows that eval_fraction draws, so they can't be held out. Unset "
            "eval_fraction, or evaluate on new rows."
        )
    training = select_rows(dataset, np.flatnonzero(~is_held_out))
    training.origin.has_hold_out, training.origin.held_out = True, None
    note_keys(training, compress(keys, (~is_held_out).tolist()), settings, formatting_func)
    return training, select_rows(dataset, np.flatnonzero(is_held_out), keep_skipped=False)


def _last_answers(dataset: Dataset, settings: Settings) -> list[int | None]:
    return [exchanges[-1].answer if exchanges else None for exchanges in row_exchanges(dataset, settings)]


def _with_shared_answers(
    order: np.ndarray, firsts: np.ndarray, groups: np.ndarray, answers: list[int | None], unfit: set[int]
) -> np.ndarray:
    """Keep of `order` the groups that leave at least half of each of their answers' groups to train on.

    Each answer gives up one group before any gives up a second.
    """
    of_group: dict[int, set[int | None]] = defaultdict(set)
    for first, answer in zip(groups.tolist(), answers, strict=True):
        of_group[first].add(answer)
    total = Counter(answer for own in of_group.values() for answer in own if answer is not None)
    taken: Counter[int | None] = Counter()
    turns = {}
    for group in order.tolist():
        own = of_group[firsts[group]]
        if firsts[group] not in unfit and all(a is not None and 2 * (taken[a] + 1) <= total[a] for a in own):
            taken.update(own)
            turns[group] = max(taken[answer] for answer in own)
    if not turns:
        raise NothingToHoldOut("No untrained row shares its answer with another prompt's. Unset hold_out_by.")
    return np.array(sorted(turns, key=turns.__getitem__))


def _ranks(keys: Sequence[Keys | None], groups: np.ndarray, seed: int) -> np.ndarray:
    """Return for each group a hash of the seed and its shortest chat's prompt.

    The lowest are held out, so other rows and their order don't matter, and a larger share contains a smaller one.
    """
    prompts = (key[0] if key else row for row, key in enumerate(keys))
    hashes = np.fromiter((xxhash.xxh3_64_intdigest(b"%d %d" % (seed, prompt)) for prompt in prompts), np.uint64)
    order = np.lexsort((hashes, np.array([len(key[2]) if key else 0 for key in keys])))
    return hashes[order[np.unique(groups[order], return_index=True)[1]]]


def _groups(keys: Sequence[Keys | None], count: int) -> tuple[np.ndarray, set[int]]:
    """Return the first row of each row's group.

    A row joins those with its prompt, and the longer chats that begin with it.

    If more than `count` chats begin with a row, as with a greeting, it joins none. Those groups are returned too, and
    must be trained.
    """
    firsts = list(range(len(keys)))

    def first_of(row: int) -> int:
        while firsts[row] != row:
            firsts[row] = firsts[firsts[row]]
            row = firsts[row]
        return row

    wholes = {key[1]: row for row, key in enumerate(keys) if key}
    continued = Counter(part for key in keys if key for part in key[2] if part in wholes)
    prefix_rows = [wholes.pop(part) for part, times in continued.items() if times > count]
    prompts: dict[int, int] = {}
    for row, key in enumerate(keys):
        for other in [prompts.setdefault(key[0], row), *(wholes.get(part, row) for part in key[2])] if key else ():
            low, high = sorted((first_of(row), first_of(other)))
            firsts[high] = low
    return np.array([first_of(row) for row in range(len(keys))]), set(map(first_of, prefix_rows))

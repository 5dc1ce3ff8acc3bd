"""Even out an optimizer step's work: each rank sends sequences to others, and gets their scores back.

A sequence takes its loss weights along. So the sum of the ranks' gradients is the same, however the loss is normalized,
and the batches, the sampler and the logs know nothing of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from trl_ext.core import exchanged, from_every_rank, offsets_of, ranges, rank_and_ranks, shared_prefixes
from trl_ext.fold import FIRST_SOFT_LABEL, Sequences, SoftTargets, deal
from trl_ext.images import BatchImages


class Work(NamedTuple):
    sequences: Sequences
    weights: np.ndarray  # in the loss, of each place
    soft: SoftTargets | None = None


class _Parcel(NamedTuple):
    """Some sequences, concatenated. Their soft labels all name the next row of `soft`."""

    ids: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    lengths: np.ndarray
    images: BatchImages | None
    soft: SoftTargets | None


def balanced(work: Work, compute: Callable[[Work], np.ndarray]) -> np.ndarray:
    """Return `compute(work)`, which has a column for each place. Each rank computes an even share of all work."""
    rank, ranks = rank_and_ranks()
    keys = from_every_rank(work.sequences.keys)
    joined, counts = [each for of_a_rank in keys for each in of_a_rank], list(map(len, keys))
    order, shared = (np.array(part, np.int64) for part in shared_prefixes(joined))
    given, lengths = np.repeat(np.arange(ranks), counts), np.array(list(map(len, joined)), np.int64)
    owners = deal(lengths[order], shared, given[order], ranks)[np.argsort(order)]
    if np.array_equal(owners, given):
        return compute(work)
    sent = [owners[given == rank] == other for other in range(ranks)]
    places = [ranges(work.sequences.starts[is_sent], work.sequences.lengths[is_sent]) for is_sent in sent]
    parcels = exchanged([_parcel(work, *each) for each in zip(places, sent, strict=True)])
    computed = compute(_joined(parcels))
    returned = exchanged(np.split(computed, offsets_of([len(parcel.ids) for parcel in parcels])[1:-1], axis=1))
    values = np.zeros((len(computed), len(work.weights)), computed.dtype)
    values[:, np.concatenate(places)] = np.concatenate(returned, axis=1)
    return values


def _parcel(work: Work, places: np.ndarray, is_sent: np.ndarray) -> _Parcel:
    sequences, targets = work.sequences, work.sequences.targets[places]
    if images := sequences.images and sequences.images.within(places):
        images = replace(
            images, inputs={image.file.digest: images.inputs[image.file.digest] for image in images.placed}
        )
    soft = work.soft and work.soft.named_by(targets, torch.device("cpu"))
    return _Parcel(sequences.ids[places], targets, work.weights[places], sequences.lengths[is_sent], images, soft)


def _joined(parcels: Sequence[_Parcel]) -> Work:
    ids, targets, weights, lengths = (np.concatenate([parcel[field] for parcel in parcels]) for field in range(4))
    is_soft = targets >= FIRST_SOFT_LABEL
    targets[is_soft] = FIRST_SOFT_LABEL + np.arange(is_soft.sum())
    softs = [parcel.soft for parcel in parcels if parcel.soft]
    soft = SoftTargets(*map(torch.cat, zip(*softs, strict=True))) if softs else None
    starts = offsets_of([len(parcel.ids) for parcel in parcels]).tolist()
    images = [(start, parcel.images) for start, parcel in zip(starts, parcels, strict=False) if parcel.images]
    joined = BatchImages.joined(images) if images else None
    return Work(Sequences.in_order(ids, targets, offsets_of(lengths)[:-1], lengths, joined), weights, soft)

"""Which samples each rank takes, and in what order."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from trainperf.records.rules import Split

Item = TypeVar("Item")


class Share(NamedTuple):
    """The real samples of one batch that this rank has, and that all ranks have together."""

    samples: int
    total: int


def micro_batches(count: int, split: Split, rank: int) -> list[np.ndarray]:
    """A rank's positions in a global batch of `count`. All ranks get as many pieces, so some may be empty."""
    return np.array_split(np.arange(rank, count, split.ranks), math.ceil(count / (split.micro * split.ranks)))


def training_batches(count: int, split: Split, drop_last: bool) -> list[int]:
    """The size of each global batch in an epoch. Every rank gets an equal share, with no sample repeated."""
    full, rest = divmod(count, split.batch)
    rest -= rest % split.ranks
    return [split.batch] * full + ([rest] if rest and not (drop_last and full) else [])


def validation_batches(count: int, batch: int, rank: int, ranks: int) -> list[np.ndarray]:
    """Every sample once, with the same number of batches on each rank so that collectives line up."""
    share = np.arange(rank, count, ranks)
    if ranks == 1:
        return [share[i : i + batch] for i in range(0, count, batch)]
    return np.array_split(share, min(math.ceil(count / (ranks * batch)), count // ranks))


def chunks(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[i : i + size] for i in range(0, len(items), size))

"""Divide each of the user's batches over the ranks, keeping the user's order."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist

from trainperf.data.batching import Share

_BATCHES_PER_BROADCAST = 256


class ShardedBatchSampler:
    """Takes global batches from the batch sampler `batches`, and yields one rank's share of each."""

    def __init__(self, batches: Iterable[list[Any]], rank: int, ranks: int) -> None:
        self.batches, self.rank, self.ranks = batches, rank, ranks

    def set_epoch(self, epoch: int) -> None:
        for sampler in (self.batches, getattr(self.batches, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]

    @property
    def sampler(self) -> "ShardedBatchSampler":
        """Where Lightning looks for `set_epoch`."""
        return self

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[Any]]:
        return (indices for indices, _ in self.with_shares())

    def with_shares(self) -> Iterator[tuple[list[Any], Share]]:
        for batch in map(list, self._from_first_rank()):
            indices = batch[self.rank :: self.ranks]
            # A rank with no sample must still join the step. It gets a padding sample, which is given no weight.
            yield indices or batch[:1], Share(len(indices), len(batch))

    def _from_first_rank(self) -> Iterator[list[Any]]:
        """All ranks use the first rank's order. If each shuffled for itself, their shares would overlap."""
        batches = iter(self.batches)
        while True:
            chunk = [list(itertools.islice(batches, _BATCHES_PER_BROADCAST))]
            dist.broadcast_object_list(chunk, src=0)
            yield from chunk[0]
            if len(chunk[0]) < _BATCHES_PER_BROADCAST:
                return

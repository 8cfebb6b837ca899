"""Split a user's batches over ranks and micro-batches, in the user's own order."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler

from trainperf.data.shares import micro_batches
from trainperf.rules import Split

_BATCHES_PER_BROADCAST = 256


class SplitBatches:
    """A batch sampler that takes whole batches from `batches` and yields one rank's pieces of them."""

    def __init__(self, batches: Iterable[list[Any]], split: Split, rank: int, shared: bool) -> None:
        self.batches, self.split, self.rank, self.shared = batches, split, rank, shared
        # For each piece handed out: its real samples, and those of all ranks. The trainer takes them in turn.
        self.counts: deque[tuple[int, int]] = deque()

    def set_epoch(self, epoch: int) -> None:
        for sampler in (self.batches, getattr(self.batches, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]

    @property
    def sampler(self) -> "SplitBatches":
        """Where Lightning looks for `set_epoch`."""
        return self

    def __len__(self) -> int:
        batches: Any = self.batches
        if type(batches) is not BatchSampler or batches.drop_last:
            return len(batches) * self.split.accumulate
        return math.ceil(len(batches.sampler) / (self.split.micro * self.split.ranks))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[Any]]:
        self.counts.clear()
        for batch in self._from_first_rank() if self.shared else self.batches:
            batch = list(batch)
            # A custom batch sampler's batches vary in size, and each stays one step.
            split = self.split if type(self.batches) is BatchSampler else Split(0, len(batch), self.split.ranks)
            pieces = [micro_batches(len(batch), split, rank) for rank in range(split.ranks)]
            for step, piece in enumerate(pieces[self.rank]):
                self.counts.append((len(piece), sum(len(of_rank[step]) for of_rank in pieces)))
                # A rank with nothing left must still join the step. Its stand-in gets no weight.
                yield [batch[i] for i in piece] or batch[:1]

    def _from_first_rank(self) -> Iterator[list[Any]]:
        """Ranks would each shuffle differently, and then overlap."""
        own = iter(self.batches)
        while True:
            chunk = [list(itertools.islice(own, _BATCHES_PER_BROADCAST))]
            dist.broadcast_object_list(chunk, src=0)
            yield from chunk[0]
            if len(chunk[0]) < _BATCHES_PER_BROADCAST:
                return
